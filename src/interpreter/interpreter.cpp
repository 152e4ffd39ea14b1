#include "interpreter/interpreter.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstdio>
#include <cstring>
#include <unordered_map>
#include <utility>

#include "interpreter/lanes.h"
#include "interpreter/store_log.h"
#include "ir/evaluate.h"
#include "ir/rewrite.h"
#include "ir/views.h"
#include "passes/bind_block_sizes.h"
#include "passes/masked_lanes.h"
#include "passes/pass_runner.h"
#include "schedule/configured_blocks.h"
#include "support/math.h"

namespace deuteron {
namespace {

using namespace ir;
using namespace interpreter;

using Axes = std::vector<Axis*>;

/// Of all the tiles of a kernel together: 2 GiB.
constexpr int64_t kMostLanes = (int64_t{1} << 31) / sizeof(Number);

Number zero_of(DType dtype) { return from_bits(dtype, 0); }

/// Sums and products of floats are kept in double, and rounded once.
DType accumulator_of(DType dtype) { return is_float(dtype) ? DType::F64 : dtype; }

bool is_unbounded(const Axis* axis) {
  return axis->length != nullptr && axis->block == Axis::kUnbounded;
}

/// If the kernel's tiles are too large, the op with the largest.
template <typename LanesOf>
const Op* find_oversized(const Kernel& kernel, const LanesOf& lanes_of) {
  const Op* largest = nullptr;
  double most = 0;
  double total = 0;
  walk(kernel.root, [&](const Op* op) {
    for (const Value* result : op->results) {
      double count = 1;
      for (const Axis* axis : result->type.axes) count *= static_cast<double>(lanes_of(axis));
      total += count;
      if (count > most) largest = op;
      most = std::max(most, count);
    }
  });
  return total > kMostLanes ? largest : nullptr;
}

/// Before `bind_block_sizes`, and with a guess for a length that is not known yet.
int64_t likely_lanes(const Axis* axis) {
  if (is_unbounded(axis)) return std::max<int64_t>(axis->length->hint, 1);
  int64_t lanes = axis->factors.empty() ? axis->block : 1;
  for (const Axis* factor : axis->factors) {
    lanes = std::min(lanes * std::min(likely_lanes(factor), Axis::kUnbounded), Axis::kUnbounded);
  }
  return lanes;
}

static_assert(std::endian::native == std::endian::little);

uint64_t read_bits(DType dtype, const char* address) {
  uint64_t bits = 0;
  std::memcpy(&bits, address, size_bytes(dtype));
  return bits;
}

std::string printed(DType dtype, const Number& number) {
  if (dtype == DType::Bool) return whole(number) != 0 ? "True" : "False";
  if (dtype == DType::U64) return std::to_string(static_cast<uint64_t>(whole(number)));
  if (!is_float(dtype)) return std::to_string(whole(number));
  if (std::isnan(real(number))) return "nan";
  std::array<char, 32> text{};
  std::snprintf(text.data(), text.size(), "%g", real(number));
  return text.data();
}

/// The order of `Sort`.
bool is_below(DType dtype, const Number& a, const Number& b) {
  if (is_float(dtype) && std::isnan(real(b))) return !std::isnan(real(a));
  return whole(evaluate(OpKind::Lt, dtype, a, b)) != 0;
}

bool same_bits(const Tile& a, const Tile& b, DType dtype) {
  return std::equal(a.begin(), a.end(), b.begin(), [&](const Number& x, const Number& y) {
    return to_bits(dtype, x) == to_bits(dtype, y);
  });
}

/// Whether every valid lane of the op's result is sure to show in memory. Elsewhere an extract may
/// read outside its source on purpose, as each half of a concatenation does.
bool reaches_memory(const Op* op, const Uses& uses) {
  std::vector<const Value*> reached{op->result()};
  for (size_t i = 0; i < reached.size(); ++i) {
    for (Op* user : uses.of(reached[i])) {
      if (uses.parent(user) != uses.parent(op)) continue;
      const Access access{user};
      if (access.is_store() && access.value() == reached[i] && !access.has_mask()) return true;
      const bool shows = user->kind <= OpKind::Sub || user->kind == OpKind::Broadcast;
      if (shows && std::count(reached.begin(), reached.end(), user->result()) == 0) {
        reached.push_back(user->result());
      }
    }
  }
  return false;
}

class Interpreter {
 public:
  Interpreter(const Kernel& kernel, const Arguments& arguments, StoreLog* log)
      : kernel_(kernel), log_(log) {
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
    if (const Op* op = find_oversized(kernel, [&](const Axis* axis) { return lanes(axis); })) {
      throw Error(Code::Config, op->loc, "this tile is too large for the interpreter")
          .help("use smaller block sizes, or loop over the long dimension with dl.tile");
    }
  }

  void run(Op* op) {
    if (is_pointwise(op->kind)) return set(op->result(), pointwise(op));
    // clang-format off
    switch (op->kind) {
      case OpKind::BlockSize: return set(op->result(), block_size(op));
      case OpKind::Iota: return set(op->result(), iota(op));
      case OpKind::Broadcast: return set(op->result(), broadcast(op));
      case OpKind::Reshape: return set(op->result(), get(op->operands[0]));
      case OpKind::Load: return set(op->result(), load({op}));
      case OpKind::Store: return store({op});
      case OpKind::Atomic: return set(op->result(), atomic({op}));
      case OpKind::Extract: return set(op->result(), extract({op}));
      case OpKind::Scan: case OpKind::Fold: return combine({op});
      case OpKind::Sort: return sort(op);
      case OpKind::Print: return print(op);
      case OpKind::Assembly: throw needs_gpu(op);
      case OpKind::Reduce: return set(op->result(), reduce(op));
      case OpKind::LogSumExp: return log_sum_exp({op});
      case OpKind::Dot: return set(op->result(), dot(op));
      case OpKind::Parallel: return parallel(op, 0);
      case OpKind::For: return Loop{op}.is_endless() ? endless_loop({op}) : loop({op});
      case OpKind::If: return branch(op);
      default: internal_error(fmt("the interpreter cannot run {}", op->kind));
    }
    // clang-format on
  }

 private:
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

  int64_t lanes(const Axis* axis) {
    expect(axis->block > 0, "the interpreter met an axis with no block size");
    return is_unbounded(axis) ? std::max<int64_t>(integer(axis->length), 1) : axis->block;
  }

  int64_t valid_lanes(const Axis* axis) {
    const auto found = valid_lanes_.find(axis);
    if (found != valid_lanes_.end()) return found->second;
    return axis->length != nullptr ? std::min(integer(axis->length), axis->block) : axis->block;
  }

  Shape shape_of(const Value* value) {
    Shape shape;
    for (const Axis* axis : value->type.axes) {
      shape.sizes.push_back(lanes(axis));
      shape.valid.push_back(valid_lanes(axis));
    }
    return shape;
  }

  Tile zeros_like(const Value* value) {
    Tile zeros(shape_of(value).count(), zero_of(value->dtype()));
    return zeros;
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
    const DType to = op->result()->dtype();
    Tile result(std::max({a.size(), b.size(), c.size()}));
    for (size_t i = 0; i < result.size(); ++i) {
      if (op->kind == OpKind::Cast) {
        result[i] = convert(a[i], dtype, to);
      } else if (op->kind == OpKind::Bitcast) {
        result[i] = from_bits(to, to_bits(dtype, a[i]));
      } else {
        result[i] = evaluate(op->kind, dtype, lane_of(a, i), lane_of(b, i), lane_of(c, i));
      }
    }
    return result;
  }

  static Tile block_size(const Op* op) {
    return {wrap_to(op->result()->dtype(), op->get<Axes>("axis")[0]->block)};
  }

  Tile iota(const Op* op) {
    Tile result = zeros_like(op->result());
    for (int64_t i = 0; i < std::ssize(result); ++i) result[i] = wrap_to(op->result()->dtype(), i);
    return result;
  }

  Tile broadcast(const Op* op) {
    const Tile& x = get(op->operands[0]);
    const Shape shape = shape_of(op->result());
    const Ints& dims = op->get<Ints>("dims");
    Tile result(shape.count());
    shape.for_each_lane(
        [&](int64_t lane, const Ints& at) { result[lane] = x[shape.project(at, dims)]; });
    return result;
  }

  /// With only the masks that `op` heeds.
  Shape shape_in(const Op* op, const Value* tile) {
    const Shape masked = shape_of(tile);
    Shape shape = masked;
    shape.valid = shape.sizes;
    for (const int64_t dim : skipped_dims(op, tile)) shape.valid[dim] = masked.valid[dim];
    return shape;
  }

  /// Calls `visit(lane, element)` with the indices of each lane of `tile` that `op` does not skip.
  template <typename Visit>
  void for_each_element(const Op* op, const Value* tile, const Visit& visit) {
    const std::vector<Index> indices = indices_of(op);
    std::vector<const Tile*> bases;
    bases.reserve(indices.size());
    for (const Index& index : indices) bases.push_back(&get(index.base));
    const Shape shape = shape_in(op, tile);
    Ints element(indices.size());
    shape.for_each_lane([&](int64_t lane, const Ints& at) {
      if (!shape.is_valid(at)) return;
      for (size_t i = 0; i < indices.size(); ++i) {
        const int64_t along = indices[i].dim < 0 ? 0 : indices[i].step * at[indices[i].dim];
        element[i] = whole(evaluate(OpKind::Add, DType::I64, lane_of(*bases[i], lane), along));
      }
      visit(lane, element);
    });
  }

  /// Calls `visit(lane, element, address)` for each lane that no mask switches off.
  template <typename Visit>
  void for_each_address(Access access, const Visit& visit) {
    const Tensor* tensor = access.tensor();
    const Tile& mask = get(access.mask());
    Ints sizes;
    Ints strides;
    for (int i = 0; i < tensor->rank(); ++i) {
      sizes.push_back(integer(tensor->sizes[i]));
      strides.push_back(integer(tensor->strides[i]) * size_bytes(tensor->dtype));
    }
    const auto first = reinterpret_cast<uintptr_t>(addresses_.at(tensor));
    for_each_element(access.op, access.value(), [&](int64_t lane, const Ints& element) {
      if (whole(lane_of(mask, lane)) == 0) return;
      uintptr_t address = first;
      for (size_t i = 0; i < element.size(); ++i) {
        const bool is_inside = element[i] >= 0 && element[i] < sizes[i];
        if (!is_inside && !tensor->is_address_space) throw out_of_bounds(access, element, sizes);
        address += static_cast<uintptr_t>(element[i]) * strides[i];
      }
      visit(lane, element, reinterpret_cast<char*>(address));  // NOLINT(performance-no-int-to-ptr)
    });
  }

  static Error out_of_bounds(Access access, const Ints& element, const Ints& sizes) {
    const std::string& name = access.tensor()->name;
    const char* verb = access.is_atomic() ? "updates" : access.is_store() ? "writes" : "reads";
    return Error(Code::OutOfBounds, access.op->loc,
                 fmt("this {} {}[{}], but {} has shape [{}]", verb, name, join(element), name,
                     join(sizes)))
        .help(access.is_atomic()
                  ? "correct the index or the loop's range, or clamp the index with torch.where"
                  : "correct the index or the loop's range, or switch such lanes off with "
                    "extra_mask");
  }

  void write_bits(DType dtype, char* address, uint64_t bits) {
    if (read_bits(dtype, address) != bits) ++changes_;
    std::memcpy(address, &bits, size_bytes(dtype));
  }

  Tile load(Access access) {
    const DType dtype = access.value()->dtype();
    Tile result = zeros_like(access.value());
    for_each_address(access, [&](int64_t lane, const Ints&, char* address) {
      result[lane] = from_bits(dtype, read_bits(dtype, address));
    });
    return result;
  }

  void store(Access access) {
    const Tile& value = get(access.value());
    const DType dtype = access.value()->dtype();
    for_each_address(access, [&](int64_t lane, const Ints& element, char* address) {
      const uint64_t bits = to_bits(dtype, value[lane]);
      if (log_ != nullptr) log_->note_store(access, element, address, bits);
      write_bits(dtype, address, bits);
    });
  }

  Tile atomic(Access access) {
    const DType dtype = access.value()->dtype();
    const auto& update = access.op->get<std::string>("update");
    const std::optional<OpKind> combiner = parse_op_kind(update);
    const Tile& value = get(access.value());
    const Tile* expected = update == "cas" ? &get(access.op->operands.end()[-2]) : nullptr;
    Tile old = zeros_like(access.value());
    for_each_address(access, [&](int64_t lane, const Ints&, char* address) {
      const uint64_t bits = read_bits(dtype, address);
      old[lane] = from_bits(dtype, bits);
      if (expected != nullptr && to_bits(dtype, lane_of(*expected, lane)) != bits) return;
      const Number next =
          combiner ? evaluate(*combiner, dtype, old[lane], value[lane]) : value[lane];
      write_bits(dtype, address, to_bits(dtype, next));
    });
    if (log_ != nullptr) log_->note_atomic(access);
    return old;
  }

  Tile extract(Extract view) {
    const Tile& source = get(view.source());
    const Shape shape = shape_in(view.op, view.source());
    const Shape masked = shape_of(view.source());
    const Ints skipped = skipped_dims(view.op, view.source());
    const Ints dims = dims_without(view.source()->type.rank(), -1);
    Tile result = zeros_like(view.op->result());
    for_each_element(view.op, view.op->result(), [&](int64_t lane, const Ints& element) {
      const bool is_inside =
          shape.is_valid(element) &&
          std::all_of(element.begin(), element.end(), [](int64_t i) { return i >= 0; });
      const auto is_unmasked = [&](int64_t dim) {
        return element[dim] < masked.valid[dim] || std::ranges::count(skipped, dim) > 0;
      };
      if (is_inside) {
        result[lane] = source[shape.project(element, dims)];
      } else if (std::ranges::all_of(dims, is_unmasked) && is_shown(view)) {
        throw Error(Code::OutOfBounds, view.op->loc,
                    fmt("this reads element [{}] of a tile whose valid lanes have shape [{}]",
                        join(element), join(masked.valid)))
            .help("correct the index, or replace such lanes with torch.where");
      }
    });
    return result;
  }

  bool is_shown(Extract view) {
    const auto [found, is_new] = shown_.try_emplace(view.op);
    if (is_new) found->second = reaches_memory(view.op, Uses(kernel_));
    return found->second;
  }

  /// Gives the combination of `earlier` and one lane of `tiles`.
  std::vector<Tile> apply(Combination view, std::vector<Tile> earlier,
                          const std::vector<Tile>& tiles, int64_t lane) {
    const bool is_first = earlier.empty();
    earlier.resize(tiles.size());
    for (size_t i = 0; i < tiles.size(); ++i) {
      set(view.earlier(i), std::exchange(earlier[i], {tiles[i][lane]}));
      set(view.later(i), earlier[i]);
    }
    return is_first ? earlier : run(view.body());
  }

  void combine(Combination view) {
    const std::vector<Tile> tiles = get(view.op->operands);
    const bool is_scan = view.op->kind == OpKind::Scan;
    std::vector<Tile> results;
    for (const Value* result : view.op->results) results.push_back(zeros_like(result));
    shape_of(view.op->operands[0]).for_each_line(view.dim(), [&](int64_t row, Ints line) {
      if (view.is_reverse()) std::reverse(line.begin(), line.end());
      std::vector<Tile> totals;
      for (const int64_t lane : line) {
        totals = apply(view, std::move(totals), tiles, lane);
        for (size_t i = 0; i < tiles.size(); ++i) results[i][is_scan ? lane : row] = totals[i][0];
      }
    });
    set_results(view.op, std::move(results));
  }

  void sort(const Op* op) {
    const Tile& keys = get(op->operands[0]);
    const DType dtype = op->operands[0]->dtype();
    const bool is_descending = op->get("descending") != 0;
    Tile sorted = zeros_like(op->results[0]);
    Tile origins = zeros_like(op->results[1]);
    const auto dim = static_cast<int>(op->get("dim"));
    shape_of(op->operands[0]).for_each_line(dim, [&](int64_t, const Ints& line) {
      Ints order = dims_without(static_cast<int>(line.size()), -1);
      std::stable_sort(order.begin(), order.end(), [&](int64_t a, int64_t b) {
        if (is_descending) std::swap(a, b);
        return is_below(dtype, keys[line[a]], keys[line[b]]);
      });
      for (size_t i = 0; i < line.size(); ++i) {
        sorted[line[i]] = keys[line[order[i]]];
        origins[line[i]] = order[i];
      }
    });
    set_results(op, {std::move(sorted), std::move(origins)});
  }

  void print(const Op* op) {
    Shape shape;
    for (const Value* value : op->operands) {
      if (!value->is_scalar()) shape = shape_of(value);
    }
    const auto& prefix = op->get<std::string>("prefix");
    shape.for_each_lane([&](int64_t lane, const Ints& at) {
      if (!shape.is_valid(at)) return;
      std::string line = prefix;
      for (const Value* value : op->operands) {
        line += (line.empty() ? "" : " ") + printed(value->dtype(), lane_of(get(value), lane));
      }
      std::puts(line.c_str());
    });
    std::fflush(stdout);
  }

  Tile combine_along(OpKind combiner, const Tile& x, const Value* like, int dim) {
    const DType wide = accumulator_of(like->dtype());
    const Shape shape = shape_of(like);
    Tile result(shape.count() / shape.sizes[dim]);
    shape.for_each_line(dim, [&](int64_t row, const Ints& line) {
      Number total = identity_of(combiner, wide);
      for (const int64_t lane : line) total = evaluate(combiner, wide, total, x[lane]);
      result[row] = convert(total, wide, like->dtype());
    });
    return result;
  }

  Tile reduce(const Op* op) {
    const Value* x = op->operands[0];
    return combine_along(combiner_of(op), get(x), x, static_cast<int>(op->get("dim")));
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
    Tile top = combine_along(OpKind::Max, weights, view.scores(), view.dim());
    for (size_t row = 0; view.is_running() && row < top.size(); ++row) {
      top[row] = evaluate(OpKind::Max, type.dtype, get(view.old_top())[row], top[row]);
    }
    const Ints kept = dims_without(type.rank(), view.dim());
    const Shape shape = shape_of(view.scores());
    shape.for_each_lane([&](int64_t lane, const Ints& at) {
      weights[lane] = weight(weights[lane], top[shape.project(at, kept)]);
    });
    Tile total = combine_along(OpKind::Add, weights, view.scores(), view.dim());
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
      std::vector<Sum> terms;
      for (const Number& lane : get(value)) terms.push_back(static_cast<Sum>(std::get<Held>(lane)));
      return terms;
    };
    const std::vector<Sum> a = unpack(op->operands[0]);
    const std::vector<Sum> b = unpack(op->operands[1]);
    const Type& type = op->result()->type;
    const Shape shape = shape_of(op->result());
    const int64_t m = shape.sizes.end()[-2];
    const int64_t n = shape.sizes.back();
    const int64_t k = lanes(op->operands[0]->type.axes.back());
    const int64_t batches = type.rank() == 3 ? shape.valid[0] : 1;
    const int64_t depth = valid_lanes(op->operands[0]->type.axes.back());
    const DType wide = is_float(type.dtype) ? DType::F64 : DType::I64;
    Tile result = get(op->operands[2]);
    for (int64_t batch = 0; batch < batches; ++batch) {
      for (int64_t row = batch * m, end = row + shape.valid.end()[-2]; row < end; ++row) {
        for (int64_t column = 0; column < shape.valid.back(); ++column) {
          const Sum* left = &a[row * k];
          const Sum* right = &b[batch * k * n + column];
          Number& lane = result[row * n + column];
          auto sum = static_cast<Sum>(std::get<Held>(lane));
          for (int64_t i = 0; i < depth; ++i) sum += left[i] * right[i * n];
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
      return;
    }
    if (log_ != nullptr) log_->begin_iteration(positions_of(all));
    run(op->regions[0]);
  }

  /// As in "tile_m = 0:32, i = 3".
  std::string positions_of(const std::vector<Range>& all) {
    return join(all, ", ", [&](const Range& range) {
      const std::string begin = fmt("{} = {}", range.position->name, integer(range.position));
      return range.axis == nullptr ? begin : fmt("{}:{}", begin, integer(range.stop));
    });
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

  void endless_loop(Loop loop) {
    const std::vector<Value*> carried(loop.body().args.begin() + 2, loop.body().args.end());
    std::vector<Tile> carries = get({loop.op->operands.begin() + 2, loop.op->operands.end()});
    set(loop.range().position, {int64_t{0}});
    set(loop.range().stop, {int64_t{1}});
    while (true) {
      for (size_t i = 0; i < carries.size(); ++i) set(carried[i], std::move(carries[i]));
      const int64_t changes_before = changes_;
      for (Op* op : loop.body().ops) {
        if (op->kind != OpKind::Break) {
          run(op);
        } else if (integer(op->operands[0]) != 0) {
          return set_results(loop.op, get(carried));
        }
      }
      carries = get(loop.body().yields);
      bool is_stuck = changes_ == changes_before;
      for (size_t i = 0; is_stuck && i < carries.size(); ++i) {
        is_stuck = same_bits(carries[i], get(carried[i]), carried[i]->dtype());
      }
      if (is_stuck) throw never_ends(loop);
    }
  }

  static Error never_ends(Loop loop) {
    return Error(Code::Deadlock, loop.op->loc,
                 "this loop never ends: a round of it changes nothing")
        .help(
            "change what its condition reads; top-level iterations may run one after another, so "
            "none may wait for a later one: split the loop in two at dl.barrier()");
  }

  void branch(const Op* op) {
    set_results(op, run(op->regions[integer(op->operands[0]) != 0 ? 0 : 1]));
  }

  void set_results(const Op* op, std::vector<Tile> tiles) {
    for (size_t i = 0; i < tiles.size(); ++i) set(op->results[i], std::move(tiles[i]));
  }

  const Kernel& kernel_;
  std::unordered_map<const Op*, bool> shown_;
  std::unordered_map<const Value*, Tile> values_;
  std::unordered_map<const Tensor*, char*> addresses_;
  std::unordered_map<const Axis*, int64_t> valid_lanes_;
  int64_t changes_ = 0;  // Writes that changed memory.
  StoreLog* log_;
};

}  // namespace

std::vector<int64_t> bind_for_interpreter(Kernel& kernel, const Config& config) {
  const std::vector<Axis*> open = apply_block_sizes(kernel, config);
  for (int64_t most = 32; most >= 1; most /= 2) {
    for (Axis* axis : open) {
      int64_t block = std::min(std::max<int64_t>(next_power_of_two(axis->size_hint) / 4, 2), most);
      if (axis->max_block > 0) block = std::min(block, axis->max_block);
      axis->block = std::max(block, next_power_of_two(axis->min_block));
    }
    if (find_oversized(kernel, likely_lanes) == nullptr) break;
  }
  std::vector<int64_t> sizes = block_sizes_of(kernel);
  PassRunner{kernel}("bind_block_sizes", bind_block_sizes);
  return sizes;
}

void interpret(const Kernel& kernel, const Arguments& arguments) {
  Interpreter(kernel, arguments, nullptr).run(kernel.root);
}

std::optional<Error> interpret_checking_races(const Kernel& kernel, const Arguments& arguments) {
  StoreLog log;
  Interpreter(kernel, arguments, &log).run(kernel.root);
  return log.harmless_collision();
}

Error needs_gpu(const Op* assembly) {
  return Error(Code::Unsupported, assembly->loc, "inline assembly needs a GPU")
      .help("run the kernel on CUDA tensors, or write this step with torch operators");
}

}  // namespace deuteron
