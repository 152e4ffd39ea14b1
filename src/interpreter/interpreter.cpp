#include "interpreter/interpreter.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <unordered_map>
#include <utility>

#include "ir/evaluate.h"
#include "ir/views.h"
#include "passes/bind_block_sizes.h"
#include "passes/pass_runner.h"
#include "schedule/configured_blocks.h"
#include "support/math.h"

namespace deuteron {
namespace {

using namespace ir;

/// Every lane, in row-major order. A scalar has one.
using Tile = std::vector<Number>;
using Axes = std::vector<Axis*>;

constexpr int64_t kMostLanes = int64_t{1} << 28;

int64_t whole(const Number& number) { return std::get<int64_t>(number); }
double real(const Number& number) { return std::get<double>(number); }
Number zero_of(DType dtype) { return identity_of(OpKind::Add, dtype); }

/// Sums and products of floats are kept in double, and rounded once.
DType accumulator_of(DType dtype) { return is_float(dtype) ? DType::F64 : dtype; }

/// A scalar stands for each lane of a tile.
const Number& lane_of(const Tile& tile, size_t lane) { return tile[tile.size() == 1 ? 0 : lane]; }

int64_t lane_count(const Axes& axes) {
  int64_t count = 1;
  for (const Axis* axis : axes) {
    expect(axis->block > 0, "the interpreter met an axis with no block size");
    count = axis->block > kMostLanes / count ? kMostLanes + 1 : count * axis->block;
  }
  return count;
}

/// Calls `visit(lane, coordinates)` in row-major order.
template <typename Visit>
void for_each_lane(const Axes& axes, const Visit& visit) {
  Ints at(axes.size());
  for (int64_t lane = 0, count = lane_count(axes); lane < count; ++lane) {
    visit(lane, at);
    for (size_t dim = at.size(); dim-- > 0 && ++at[dim] == axes[dim]->block;) at[dim] = 0;
  }
}

/// The lane at the coordinates `at`, in a tile that has only the dimensions `dims` of `axes`.
int64_t project(const Axes& axes, const Ints& at, const Ints& dims) {
  int64_t lane = 0;
  for (const int64_t dim : dims) lane = lane * axes[dim]->block + at[dim];
  return lane;
}

template <typename T>
T read_as(const char* address) {
  T value;
  std::memcpy(&value, address, sizeof value);
  return value;
}

template <typename T>
void write_as(char* address, T value) {
  std::memcpy(address, &value, sizeof value);
}

Number read(DType dtype, const char* address) {
  if (dtype == DType::F64) return read_as<double>(address);
  if (dtype == DType::F32) return double{read_as<float>(address)};
  if (is_narrow_float(dtype)) return double{narrow_value(dtype, read_as<uint16_t>(address))};
  static_assert(std::endian::native == std::endian::little);
  int64_t bits = 0;
  std::memcpy(&bits, address, size_bytes(dtype));
  return wrap_to(dtype, bits);
}

void write(DType dtype, char* address, const Number& number) {
  if (dtype == DType::F64) return write_as(address, real(number));
  if (dtype == DType::F32) return write_as(address, static_cast<float>(real(number)));
  if (is_narrow_float(dtype)) return write_as(address, narrow_bits(dtype, real(number)));
  std::memcpy(address, &std::get<int64_t>(number), size_bytes(dtype));
}

class Interpreter {
 public:
  Interpreter(const Kernel& kernel, const Arguments& arguments) {
    expect(arguments.tensors.size() == kernel.tensors.size() &&
               arguments.scalars.size() == kernel.scalars.size(),
           "a launch's arguments do not match the kernel's parameters");
    for (size_t i = 0; i < kernel.tensors.size(); ++i) {
      addresses_[kernel.tensors[i]] = static_cast<char*>(arguments.tensors[i]);
    }
    for (size_t i = 0; i < kernel.scalars.size(); ++i) {
      const Number& number = arguments.scalars[i];
      const DType given = std::holds_alternative<double>(number) ? DType::F64 : DType::I64;
      values_[kernel.scalars[i]] = {convert(number, given, kernel.scalars[i]->dtype())};
    }
  }

  void run(Op* op) {
    for (const Value* result : op->results) check_size(result, op->loc);
    if (is_pointwise(op->kind)) return set(op->result(), pointwise(op));
    // clang-format off
    switch (op->kind) {
      case OpKind::BlockSize: return set(op->result(), block_size(op));
      case OpKind::Iota: return set(op->result(), iota(op));
      case OpKind::Broadcast: return set(op->result(), broadcast(op));
      case OpKind::Reshape: return set(op->result(), get(op->operands[0]));
      case OpKind::Load: return set(op->result(), load({op}));
      case OpKind::Store: return store({op});
      case OpKind::Reduce: return set(op->result(), reduce(op));
      case OpKind::LogSumExp: return log_sum_exp({op});
      case OpKind::Dot: return set(op->result(), dot(op));
      case OpKind::Parallel: return parallel(op, 0);
      case OpKind::For: return loop({op});
      case OpKind::If: return branch(op);
      default: internal_error(fmt("the interpreter cannot run {}", op->kind));
    }
    // clang-format on
  }

 private:
  static void check_size(const Value* value, const Loc& loc) {
    if (lane_count(value->type.axes) <= kMostLanes) return;
    throw Error(Code::Config, loc, "this tile is too large for the interpreter")
        .help("use smaller block sizes, or loop over the long dimension with dl.tile");
  }

  const Tile& get(const Value* value) {
    if (value->constant) return values_.try_emplace(value, 1, *value->constant).first->second;
    return values_.at(value);
  }

  std::vector<Tile> get(const std::vector<Value*>& values) {
    std::vector<Tile> tiles;
    tiles.reserve(values.size());
    for (const Value* value : values) tiles.push_back(get(value));
    return tiles;
  }

  int64_t integer(const Value* value) { return whole(get(value)[0]); }
  void set(const Value* value, Tile tile) { values_[value] = std::move(tile); }

  int64_t valid_lanes(const Axis* axis) const {
    const auto found = valid_lanes_.find(axis);
    return found == valid_lanes_.end() ? axis->block : found->second;
  }

  /// Gives the region's yields.
  std::vector<Tile> run(const Region& region) {
    for (Op* op : region.ops) run(op);
    return get(region.yields);
  }

  Tile pointwise(const Op* op) {
    const Tile& a = get(op->operands[0]);
    const Tile& b = arity(op->kind) > 1 ? get(op->operands[1]) : a;
    const Tile& c = arity(op->kind) > 2 ? get(op->operands[2]) : a;
    const DType dtype = op->operands.back()->dtype();
    Tile result(lane_count(op->result()->type.axes));
    for (size_t i = 0; i < result.size(); ++i) {
      result[i] = op->kind == OpKind::Cast
                      ? convert(lane_of(a, i), dtype, op->result()->dtype())
                      : evaluate(op->kind, dtype, lane_of(a, i), lane_of(b, i), lane_of(c, i));
    }
    return result;
  }

  static Tile block_size(const Op* op) {
    return {wrap_to(op->result()->dtype(), op->get<Axes>("axis")[0]->block)};
  }

  static Tile iota(const Op* op) {
    Tile result(lane_count(op->result()->type.axes));
    for (int64_t i = 0; i < std::ssize(result); ++i) result[i] = wrap_to(op->result()->dtype(), i);
    return result;
  }

  Tile broadcast(const Op* op) {
    const Tile& x = get(op->operands[0]);
    const Axes& axes = op->result()->type.axes;
    const Ints& dims = op->get<Ints>("dims");
    Tile result;
    for_each_lane(axes,
                  [&](int64_t, const Ints& at) { result.push_back(x[project(axes, at, dims)]); });
    return result;
  }

  /// Calls `visit(lane, address)` for each lane that no mask switches off.
  template <typename Visit>
  void for_each_address(Access access, const Visit& visit) {
    const Tensor* tensor = access.tensor();
    const Axes& axes = access.value()->type.axes;
    const std::vector<Index> indices = access.indices();
    const Tile& mask = get(access.mask());
    std::vector<const Tile*> bases;
    Ints sizes;
    Ints strides;
    for (int i = 0; i < tensor->rank(); ++i) {
      bases.push_back(&get(indices[i].base));
      sizes.push_back(integer(tensor->sizes[i]));
      strides.push_back(integer(tensor->strides[i]) * size_bytes(tensor->dtype));
    }
    Ints limits;
    for (const Axis* axis : axes) limits.push_back(valid_lanes(axis));
    char* const first = addresses_.at(tensor);
    Ints element(indices.size());
    for_each_lane(axes, [&](int64_t lane, const Ints& at) {
      if (whole(lane_of(mask, lane)) == 0) return;
      if (!std::equal(at.begin(), at.end(), limits.begin(), std::less<>())) return;
      for (size_t i = 0; i < indices.size(); ++i) {
        const int64_t along = indices[i].dim < 0 ? 0 : indices[i].step * at[indices[i].dim];
        element[i] = whole(evaluate(OpKind::Add, DType::I64, lane_of(*bases[i], lane), along));
      }
      char* address = first;
      for (size_t i = 0; i < indices.size(); ++i) {
        if (element[i] < 0 || element[i] >= sizes[i]) throw out_of_bounds(access, element, sizes);
        address += element[i] * strides[i];
      }
      visit(lane, address);
    });
  }

  static Error out_of_bounds(Access access, const Ints& element, const Ints& sizes) {
    const std::string& name = access.tensor()->name;
    return Error(
               Code::OutOfBounds, access.op->loc,
               fmt("this {} {}[{}], but {} has shape [{}]", access.is_store() ? "writes" : "reads",
                   name, join(element), name, join(sizes)))
        .help("correct the index or the loop's range, or switch such lanes off with extra_mask");
  }

  Tile load(Access access) {
    const Type& type = access.value()->type;
    Tile result(lane_count(type.axes), zero_of(type.dtype));
    for_each_address(
        access, [&](int64_t lane, char* address) { result[lane] = read(type.dtype, address); });
    return result;
  }

  void store(Access access) {
    const Tile& value = get(access.value());
    const DType dtype = access.value()->dtype();
    for_each_address(access,
                     [&](int64_t lane, char* address) { write(dtype, address, value[lane]); });
  }

  Tile combine_along(OpKind combiner, const Tile& x, const Type& type, int dim) const {
    const DType wide = accumulator_of(type.dtype);
    const Ints kept = dims_without(type.rank(), dim);
    const int64_t valid = valid_lanes(type.axes[dim]);
    Tile result(x.size() / type.axes[dim]->block, identity_of(combiner, wide));
    for_each_lane(type.axes, [&](int64_t lane, const Ints& at) {
      Number& total = result[project(type.axes, at, kept)];
      if (at[dim] < valid) total = evaluate(combiner, wide, total, x[lane]);
    });
    for (Number& total : result) total = convert(total, wide, type.dtype);
    return result;
  }

  Tile reduce(const Op* op) {
    const Value* x = op->operands[0];
    return combine_along(combiner_of(op), get(x), x->type, static_cast<int>(op->get("dim")));
  }

  void log_sum_exp(LogSumExp view) {
    const Type& type = view.scores()->type;
    const auto rounded = [&](double x) { return round_to(type.dtype, x); };
    const double scale = rounded(view.scale());
    const double gain = rounded(view.gain());
    const auto weight = [&](const Number& x, const Number& top) {
      const double from = view.is_running() && real(top) == -HUGE_VAL ? 0 : real(top);
      return rounded(std::exp(gain * (real(x) - from)));
    };

    Tile weights = get(view.scores());
    for (Number& score : weights) score = rounded(scale * real(score));
    Tile top = combine_along(OpKind::Max, weights, type, view.dim());
    for (size_t row = 0; view.is_running() && row < top.size(); ++row) {
      top[row] = evaluate(OpKind::Max, type.dtype, get(view.old_top())[row], top[row]);
    }
    const Ints kept = dims_without(type.rank(), view.dim());
    for_each_lane(type.axes, [&](int64_t lane, const Ints& at) {
      weights[lane] = weight(weights[lane], top[project(type.axes, at, kept)]);
    });
    Tile total = combine_along(OpKind::Add, weights, type, view.dim());
    if (view.is_running()) {
      Tile rescale = get(view.old_top());
      for (size_t row = 0; row < top.size(); ++row) {
        rescale[row] = weight(rescale[row], top[row]);
        total[row] =
            evaluate(OpKind::Fma, type.dtype, get(view.old_total())[row], rescale[row], total[row]);
      }
      set(view.rescale(), std::move(rescale));
    }
    set(view.top(), std::move(top));
    set(view.total(), std::move(total));
    set(view.weights(), std::move(weights));
  }

  Tile dot(const Op* op) {
    if (is_float(op->result()->dtype())) return dot_in<double, double>(op);
    return dot_in<int64_t, uint64_t>(op);
  }

  /// Lanes are held as `Held`, and summed as `Sum`, which may wrap.
  template <typename Held, typename Sum>
  Tile dot_in(const Op* op) {
    const auto unpack = [&](const Value* value) {
      std::vector<Sum> lanes;
      for (const Number& lane : get(value)) lanes.push_back(static_cast<Sum>(std::get<Held>(lane)));
      return lanes;
    };
    const std::vector<Sum> a = unpack(op->operands[0]);
    const std::vector<Sum> b = unpack(op->operands[1]);
    const Type& type = op->result()->type;
    const Axis* m = type.axes[type.rank() - 2];
    const Axis* n = type.axes.back();
    const Axis* k = op->operands[0]->type.axes.back();
    const int64_t batches = type.rank() == 3 ? valid_lanes(type.axes[0]) : 1;
    const int64_t depth = valid_lanes(k);
    const DType wide = is_float(type.dtype) ? DType::F64 : DType::I64;
    Tile result = get(op->operands[2]);
    for (int64_t batch = 0; batch < batches; ++batch) {
      for (int64_t row = batch * m->block, end = row + valid_lanes(m); row < end; ++row) {
        for (int64_t column = 0; column < valid_lanes(n); ++column) {
          const Sum* left = &a[row * k->block];
          const Sum* right = &b[batch * k->block * n->block + column];
          Number& lane = result[row * n->block + column];
          auto sum = static_cast<Sum>(std::get<Held>(lane));
          for (int64_t i = 0; i < depth; ++i) sum += left[i] * right[i * n->block];
          lane = convert(static_cast<Held>(sum), wide, type.dtype);
        }
      }
    }
    return result;
  }

  template <typename Body>
  void iterate(const Range& range, const Body& body) {
    const int64_t end = integer(range.end);
    const int64_t outer_lanes = range.axis != nullptr ? valid_lanes(range.axis) : 0;
    expect(range.stride() > 0, "the interpreter met a loop that does not advance");
    for (int64_t position = integer(range.begin); position < end;) {
      const int64_t length = std::min(range.stride(), end - position);
      set(range.position, {position});
      set(range.stop, {position + length});
      if (range.axis != nullptr) valid_lanes_[range.axis] = length;
      body();
      position += length;
    }
    if (range.axis != nullptr) valid_lanes_[range.axis] = outer_lanes;
  }

  void parallel(const Op* op, size_t level) {
    const std::vector<Range> all = ranges(op);
    if (level < all.size()) {
      iterate(all[level], [&] { parallel(op, level + 1); });
    } else {
      run(op->regions[0]);
    }
  }

  void loop(Loop loop) {
    std::vector<Tile> carries;
    for (size_t i = 0; i < loop.carry_count(); ++i) carries.push_back(get(loop.init(i)));
    iterate(loop.range(), [&] {
      for (size_t i = 0; i < carries.size(); ++i) set(loop.carried(i), std::move(carries[i]));
      carries = run(loop.body());
    });
    set_results(loop.op, std::move(carries));
  }

  void branch(const Op* op) {
    set_results(op, run(op->regions[integer(op->operands[0]) != 0 ? 0 : 1]));
  }

  void set_results(const Op* op, std::vector<Tile> tiles) {
    for (size_t i = 0; i < tiles.size(); ++i) set(op->results[i], std::move(tiles[i]));
  }

  std::unordered_map<const Value*, Tile> values_;
  std::unordered_map<const Tensor*, char*> addresses_;
  std::unordered_map<const Axis*, int64_t> valid_lanes_;
};

}  // namespace

std::vector<int64_t> bind_for_interpreter(Kernel& kernel, const Config& config) {
  for (Axis* axis : apply_block_sizes(kernel, config)) {
    const int64_t block = std::clamp<int64_t>(next_power_of_two(axis->size_hint) / 4, 2, 32);
    axis->block = std::max(block, next_power_of_two(axis->min_block));
  }
  std::vector<int64_t> sizes = block_sizes_of(kernel);
  PassRunner{kernel}("bind_block_sizes", bind_block_sizes);
  return sizes;
}

void interpret(const Kernel& kernel, const Arguments& arguments) {
  Interpreter(kernel, arguments).run(kernel.root);
}

}  // namespace deuteron
