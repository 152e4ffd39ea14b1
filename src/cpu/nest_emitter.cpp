#include "cpu/nest_emitter.h"

#include <functional>

#include "cpu/expressions.h"
#include "cpu/nest.h"
#include "ir/views.h"
#include "support/math.h"

namespace deuteron::cpu {

using namespace ir;

namespace {

using Action = std::function<void()>;
using Texts = std::vector<std::string>;

/// Independent sums hide the latency of an addition; a body with more work hides it by itself.
constexpr int kAccumulators = 4;
constexpr int kMostUnrolledCycles = 8;

/// A long row of floats has as many running sums with narrow vectors as with the widest, and so
/// rounds no worse.
constexpr int kRunningSums = 64;
constexpr int64_t kLongRow = 4096;

/// Rows are summed in groups, and then the groups, since rounding errors grow with a sum's length.
constexpr int64_t kRowsInGroup = 256;

constexpr int64_t kCacheLineBytes = 64;

Nest nest_over(const Scope& scope, const Value* value) {
  return {value->type.axes, [&scope](const Value* x) { return scope.has(x); }};
}

std::string sum_of(const Texts& terms) { return terms.empty() ? "0" : join(terms, " + "); }

Place whole_buffer(const Type& type) {
  return Place::in_buffer(row_major_strides(type.axes), dims_without(type.rank(), -1));
}

/// Prints one nest: plain loops outside, and a loop over vectors along `dim` inside. Nodes that do
/// not vary along `dim` are scalars, computed just outside that loop.
///
/// Memory that runs across the vectors is not collected lane by lane. The last plain loop then goes
/// in strips of a vector's width, and each strip is first transposed into a buffer.
class NestEmitter {
 public:
  /// `dim` is -1 in a nest with no axes.
  NestEmitter(Scope& scope, const Nest& nest, int dim, DType output)
      : scope_(scope),
        out_(scope.out),
        nest_(nest),
        dim_(dim),
        lanes_(dim < 0 ? 1 : nest.lanes(scope.target, dim, output)),
        names_(nest.nodes().size()) {
    for (const Axis* axis : nest.axes())
      coordinates_.push_back(out_.fresh_name(axis->name + "_lane"));
    for (size_t i = 0; i < names_.size(); ++i) {
      const Node& node = nest.nodes()[i];
      if (node.op == nullptr && !node.place) names_[i] = scope.text(node.value);
      if (dim >= 0 && strip_dim_ < 0) strip_dim_ = nest.crosswise_dim(node, dim, lanes_);
    }
  }

  int lanes() const { return lanes_; }
  const std::string& coordinate(int dim) const { return coordinates_[dim]; }

  /// The mask of a row's last, partial vector; empty while vectors are full.
  const std::string& tail() const { return tail_; }

  /// Runs `body` in the outer loops.
  void rows(const Action& body, int level = 0) {
    if (level == std::ssize(coordinates_)) return strip_dim_ < 0 ? row(body) : strips(body);
    if (level == dim_ || level == strip_dim_) return rows(body, level + 1);
    const std::string& i = coordinates_[level];
    out_.block(fmt("for (i64 {} = 0; {} < {}; ++{})", i, i, extent(level).text, i),
               [&] { rows(body, level + 1); });
  }

  /// Runs `body` for each vector of a row, in groups of `group` where the row is long enough.
  /// `body` is given the vector's number in its group.
  void vectors(int group, const std::function<void(int)>& body) {
    const Extent length = extent(dim_);
    const std::string& i = coordinates_[dim_];
    const auto one = [&](int number) {
      define_nodes(true);
      body(number);
    };
    const auto may_hold = [&](int64_t count, int64_t after) {
      const int64_t most = length.constant.value_or(nest_.axes()[dim_]->block);
      return (length.constant && after > 0 ? most % after : most) >= count;
    };
    out_.line("i64 {} = 0;", i);
    if (group > 1) {
      out_.block(fmt("while ({} + {} <= {})", i, group * lanes_, length.text), [&] {
        for (int number = 0; number < group; ++number) {
          one(number);
          out_.line("{} += {};", i, lanes_);
        }
      });
    }
    if (may_hold(lanes_, group > 1 ? group * lanes_ : 0)) {
      out_.block(fmt("for (; {} + {} <= {}; {} += {})", i, lanes_, length.text, i, lanes_),
                 [&] { one(0); });
    }
    if (may_hold(1, lanes_)) {
      out_.block(fmt("if ({} < {})", i, length.text), [&] {
        tail_ = out_.fresh_name("tail");
        out_.line("const Mask<{}> {} = first_lanes<{}>({} - {});", lanes_, tail_, lanes_,
                  length.text, i);
        one(0);
        tail_.clear();
      });
    }
  }

  /// Runs `body` for every vector, or once in a nest with no axes.
  void sweep(const Action& body) {
    if (dim_ < 0) return rows(body);
    out_.block("", [&] { rows([&] { vectors(1, [&](int) { body(); }); }); });
  }

  /// A node as a vector, or as a scalar.
  std::string text(int node, bool as_vector) const {
    return as_vector && !is_vector(node) ? fmt("splat<{}>({})", lanes_, names_[node])
                                         : names_[node];
  }

  /// Gives an expression, perhaps after printing statements.
  std::string read(const std::string& pointer, const Place& place, DType dtype, bool as_vector) {
    const std::string mask = mask_of(place, as_vector);
    if (!as_vector) {
      const std::string element = from_memory(dtype, fmt("{}[{}]", pointer, offset(place, false)));
      return mask.empty() ? element : fmt("{} ? {} : {}(0)", mask, element, dtype);
    }
    if (!is_gather(place)) {
      return from_memory(dtype, fmt("load<{}>({}{})", lanes_, address(pointer, place),
                                    mask.empty() ? "" : ", " + mask));
    }
    const std::string gathered = out_.fresh_name("gathered");
    out_.line("Vec<{}, {}> {} = {0};", memory_type(dtype), lanes_, gathered);
    each_lane(mask, fmt("{}[lane] = {}[{}];", gathered, pointer, offset(place, true)));
    return from_memory(dtype, gathered);
  }

  void write(const std::string& pointer, const Place& place, DType dtype, const std::string& x,
             bool as_vector) {
    const std::string mask = mask_of(place, as_vector);
    const std::string bits = to_memory(dtype, x);
    if (!as_vector) {
      out_.line("{}{}[{}] = {};", mask.empty() ? "" : fmt("if ({}) ", mask), pointer,
                offset(place, false), bits);
    } else if (is_gather(place)) {
      each_lane(mask, fmt("{}[{}] = {}[lane];", pointer, offset(place, true), bits));
    } else {
      out_.line("store({}, {}{});", address(pointer, place), bits, mask.empty() ? "" : ", " + mask);
    }
  }

  void write(const std::string& pointer, const Place& place, int node) {
    write(pointer, place, nest_.nodes()[node].value->dtype(), text(node, dim_ >= 0), dim_ >= 0);
  }

  /// Applies an atomic with the nodes `values`, and gives a variable that has the old values.
  std::string update(const Op* atomic, const Place& place, const std::vector<int>& values) {
    const bool as_vector = dim_ >= 0;
    Texts operands;
    for (const int node : values)
      operands.push_back(names_[node] + (is_vector(node) ? "[lane]" : ""));
    const std::string& pointer = scope_.tensors.at(atomic->get<Tensor*>("tensor"));
    const std::string call =
        atomic_expression(atomic, fmt("{} + ({})", pointer, offset(place, as_vector)), operands);
    const std::string mask = mask_of(place, as_vector);
    const std::string old = out_.fresh_name("old");
    out_.quote(atomic->loc);
    out_.line("{} {} = {0};", register_type(atomic->result()->dtype(), lanes_), old);
    if (as_vector) {
      each_lane(mask, fmt("{}[lane] = {};", old, call));
    } else {
      out_.line("{}{} = {};", mask.empty() ? "" : fmt("if ({}) ", mask), old, call);
    }
    return old;
  }

  /// The element's offset: that of a vector's first lane, or of the lane `lane`.
  std::string offset(const Place& place, bool of_lane) const {
    Texts terms;
    for (const auto& [node, factor, stride] : place.bases) {
      terms.push_back(
          scaled(fmt("i64({}{})", names_[node], is_vector(node) ? "[lane]" : ""), factor, stride));
    }
    for (const auto& [dim, factor, stride] : place.steps) {
      const std::string& i = coordinates_[dim];
      terms.push_back(scaled(of_lane && dim == dim_ ? fmt("({} + lane)", i) : i, factor, stride));
    }
    return place.limit > 0 ? fmt("within({}, {})", sum_of(terms), place.limit) : sum_of(terms);
  }

 private:
  Extent extent(int dim) const { return scope_.extent(nest_.axes()[dim]); }
  bool is_vector(int node) const { return nest_.nodes()[node].varies_along(dim_); }

  const std::string& pointer_of(const Node& node) const {
    if (node.op == nullptr) return scope_.values.at(node.value);
    if (node.op->kind == OpKind::Extract) return scope_.values.at(node.op->operands.back());
    return scope_.tensors.at(node.op->get<Tensor*>("tensor"));
  }

  void row(const Action& body) {
    define_nodes(false);
    body();
  }

  void strips(const Action& body) {
    const std::string& i = coordinates_[strip_dim_];
    const std::string length = extent(strip_dim_).text;
    out_.block(fmt("for (i64 {} = 0; {} < {};)", i, i, length), [&] {
      const std::string first = out_.fresh_name("strip");
      const std::string count = out_.fresh_name("rows");
      out_.line("const i64 {} = {}, {} = min<i64>({}, {} - {});", first, i, count, lanes_, length,
                i);
      for (const Node& node : nest_.nodes()) {
        if (nest_.crosswise_dim(node, dim_, lanes_) == strip_dim_)
          transpose_strip(node, first, count);
      }
      out_.block(fmt("for (; {} < {} + {}; ++{})", i, first, count, i), [&] { row(body); });
    });
  }

  void transpose_strip(const Node& node, const std::string& first, const std::string& count) {
    // Rows a power of two apart would compete for a few sets of the cache.
    const int64_t pitch = round_up(nest_.axes()[dim_]->block, int64_t{2} * lanes_) + lanes_;
    const std::string buffer = scope_.new_buffer("turned", node.value->dtype(), pitch * lanes_);
    out_.block("", [&] {
      out_.line("const i64 {} = 0;", coordinates_[dim_]);
      out_.line("transpose_strip<{}>({}, {}, {}, {}, {});", lanes_,
                address(pointer_of(node), *node.place), buffer, pitch, count, extent(dim_).text);
    });
    strip_rows_[&node] = fmt("{} + ({} - {}) * {}", buffer, coordinates_[strip_dim_], first, pitch);
  }

  bool is_gather(const Place& place) const {
    for (const Place::Base& base : place.bases) {
      if (is_vector(base.node)) return true;
    }
    return place.limit > 0;
  }

  /// `x` is an i64, or empty for 1.
  std::string scaled(const std::string& x, int64_t factor, const Value* stride) const {
    Texts factors;
    if (!x.empty()) factors.push_back(x);
    if (stride != nullptr && !stride->constant) {
      factors.push_back(fmt("i64({})", scope_.text(stride)));
    } else if (stride != nullptr) {
      factor *= *stride->as_int();
    }
    if (factor != 1 || factors.empty()) factors.push_back(to_text(factor));
    return join(factors, " * ");
  }

  /// A vector's pointer and stride, as two arguments.
  std::string address(const std::string& pointer, const Place& place) const {
    Texts strides;
    for (const auto& [dim, factor, stride] : place.steps) {
      if (dim == dim_) strides.push_back(scaled("", factor, stride));
    }
    return fmt("{} + ({}), {}", pointer, offset(place, false), sum_of(strides));
  }

  std::string mask_of(const Place& place, bool as_vector) const {
    Texts masks;
    if (place.mask >= 0) masks.push_back(text(place.mask, as_vector));
    if (as_vector && !tail_.empty()) masks.push_back(tail_);
    return join(masks, " & ");
  }

  void each_lane(const std::string& mask, const std::string& statement) {
    out_.block(fmt("for (int lane = 0; lane < {}; ++lane)", lanes_), [&] {
      out_.line("{}{}", mask.empty() ? "" : fmt("if (({})[lane]) ", mask), statement);
    });
  }

  std::string expression(const Node& node, bool as_vector) {
    const DType dtype = node.value->dtype();
    if (const auto found = strip_rows_.find(&node); found != strip_rows_.end()) {
      return read(found->second, Place::in_buffer({1}, {dim_}), dtype, true);
    }
    if (node.place) return read(pointer_of(node), *node.place, dtype, as_vector);
    if (node.op->kind == OpKind::Iota) {
      return fmt("iota<{}, {}>({})", dtype, as_vector ? lanes_ : 1, coordinates_[node.dims[0]]);
    }
    Texts operands;
    for (const int operand : node.operands) operands.push_back(text(operand, as_vector));
    return pointwise_expression(node.op, operands);
  }

  void define_nodes(bool vectors) {
    for (int i = 0; i < std::ssize(names_); ++i) {
      const Node& node = nest_.nodes()[i];
      if (is_vector(i) != vectors || (node.op == nullptr && !node.place)) continue;
      if (node.op != nullptr) out_.quote(node.op->loc);
      const std::string value = expression(node, vectors);
      names_[i] = out_.fresh_name(node.value->name);
      out_.line("const {} {} = {};", register_type(node.value->dtype(), vectors ? lanes_ : 1),
                names_[i], value);
    }
  }

  Scope& scope_;
  CodeWriter& out_;
  const Nest& nest_;
  int dim_;
  int lanes_;
  int strip_dim_ = -1;
  std::unordered_map<const Node*, std::string> strip_rows_;  // Pointers into transposed strips.
  Texts coordinates_;
  Texts names_;  // Of the nodes, as last defined.
  std::string tail_;
};

void emit_write(Scope& scope, const Nest& nest, int node, const std::string& pointer,
                const Place& place) {
  const int dim = nest.axes().empty() ? -1 : nest.best_dim(scope.target, {place});
  NestEmitter emitter(scope, nest, dim, nest.nodes()[node].value->dtype());
  emitter.sweep([&] { emitter.write(pointer, place, node); });
}

class ReduceEmitter {
 public:
  ReduceEmitter(Scope& scope, const Op* op, std::string result, std::string operand_pointer)
      : scope_(scope),
        op_(op),
        type_(op->operands[0]->type),
        dim_(static_cast<int>(op->get("dim"))),
        combiner_(combiner_of(op)),
        identity_(literal(type_.dtype, identity_of(combiner_, type_.dtype))),
        nest_(nest_over(scope, op->operands[0])),
        node_(nest_.add(op->operands[0])),
        result_(std::move(result)),
        result_place_(Place::in_buffer(row_major_strides(op->result()->type.axes),
                                       dims_without(type_.rank(), dim_))),
        operand_pointer_(std::move(operand_pointer)),
        operand_place_(whole_buffer(type_)) {}

  void run() {
    std::vector<Place> outputs{result_place_};
    if (!operand_pointer_.empty()) outputs.push_back(operand_place_);
    const int dim = nest_.best_dim(scope_.target, outputs);
    NestEmitter emitter(scope_, nest_, dim, type_.dtype);
    if (dim == dim_) {
      scope_.out.block("", [&] { emitter.rows([&] { fold_row(emitter); }); });
    } else {
      accumulate_rows(emitter);
    }
  }

 private:
  std::string operand(NestEmitter& emitter) {
    if (!operand_pointer_.empty()) emitter.write(operand_pointer_, operand_place_, node_);
    scope_.out.quote(op_->loc);
    return emitter.text(node_, true);
  }

  /// Vectors run along the reduced dimension, and their lanes are combined at the end.
  void fold_row(NestEmitter& emitter) {
    CodeWriter& out = scope_.out;
    const int lanes = emitter.lanes();
    const bool unroll = nest_.cycles(dim_) <= kMostUnrolledCycles &&
                        type_.axes[dim_]->block >= int64_t{4} * kAccumulators * lanes;
    const bool is_long_sum = combiner_ == OpKind::Add && type_.dtype == DType::F32 && lanes >= 4 &&
                             type_.axes[dim_]->block > kLongRow;
    const int count = !unroll       ? 1
                      : is_long_sum ? std::max(kAccumulators, kRunningSums / lanes)
                                    : kAccumulators;
    const std::string partial = out.fresh_name("partial");
    const std::string identity = fmt("splat<{}>({})", lanes, identity_);
    out.line("{} {}[] = {{}};", register_type(type_.dtype, lanes), partial,
             join(Texts(count, identity)));
    emitter.vectors(count, [&](int number) {
      std::string x = operand(emitter);
      if (!emitter.tail().empty()) x = fmt("select({}, {}, {})", emitter.tail(), x, identity);
      out.line("{}[{}] = {}({}[{}], {});", partial, number, combiner_, partial, number, x);
    });
    const std::string total = fmt("reduce({}, DL_COMBINER({}))", partial, combiner_);
    if (op_->result()->is_scalar()) return out.line("{} = {};", result_, total);
    emitter.write(result_, result_place_, type_.dtype, total, false);
  }

  /// Vectors run along a dimension that stays, and are combined into the result's buffer.
  void accumulate_rows(NestEmitter& emitter) {
    CodeWriter& out = scope_.out;
    const int64_t size = element_count(op_->result()->type);
    const bool rounds = combiner_ == OpKind::Add && is_float(type_.dtype);
    const int64_t groups = rounds ? ceil_div(type_.axes[dim_]->block, kRowsInGroup) : 1;
    const std::string buffer =
        groups > 1 ? scope_.new_buffer("partial", type_.dtype, groups * size) : result_;
    const std::string group =
        groups > 1 ? fmt("{} + {} / {} * {}", buffer, emitter.coordinate(dim_), kRowsInGroup, size)
                   : buffer;
    out.line("fill<{}>({}, {}, {});", emitter.lanes(), buffer, groups * size, identity_);
    emitter.sweep([&] {
      const std::string x = operand(emitter);
      const std::string so_far = emitter.read(group, result_place_, type_.dtype, true);
      emitter.write(group, result_place_, type_.dtype, fmt("{}({}, {})", combiner_, so_far, x),
                    true);
    });
    if (groups > 1)
      out.line("add_rows<{}>({}, {}, {}, {});", emitter.lanes(), buffer, result_, groups, size);
  }

  Scope& scope_;
  const Op* op_;
  const Type& type_;
  int dim_;
  OpKind combiner_;
  std::string identity_;
  Nest nest_;
  int node_;
  std::string result_;
  Place result_place_;
  std::string operand_pointer_;
  Place operand_place_;
};

}  // namespace

std::string Scope::text(const Value* value) const {
  return value->constant ? literal(value->dtype(), *value->constant) : values.at(value);
}

Extent Scope::extent(const Axis* axis) const {
  return whole_axes.contains(axis) ? Extent::of(axis->block) : valid_lanes(axis);
}

Extent Scope::valid_lanes(const Axis* axis) const {
  const auto found = extents.find(axis);
  return found != extents.end() ? found->second : Extent::of(axis->block);
}

std::string Scope::new_buffer(std::string_view hint, DType dtype, int64_t lanes) {
  const std::string name = out.fresh_name(hint);
  const std::string type = memory_type(dtype);
  out.line("{}* {} = ({}*)(scratch + {});", type, name, type, scratch_bytes);
  scratch_bytes += round_up(lanes * size_bytes(dtype), kCacheLineBytes);
  return name;
}

void emit_fill(Scope& scope, const Value* value, const std::string& pointer) {
  Nest nest = nest_over(scope, value);
  const int node = nest.add(value);
  emit_write(scope, nest, node, pointer, whole_buffer(value->type));
}

void emit_pack(Scope& scope, const Value* value, const std::string& pointer,
               int64_t panel_columns) {
  Nest nest = nest_over(scope, value);
  const int node = nest.add(value);
  const std::vector<Axis*>& axes = value->type.axes;
  const int last = value->type.rank() - 1;
  const int64_t depth = axes[last - 1]->block;
  Place row = Place::in_buffer({panel_columns}, {last - 1});
  if (last == 2) row.steps.push_back({0, depth * round_up(axes[last]->block, panel_columns)});
  NestEmitter emitter(scope, nest, last, value->dtype());
  const std::string& column = emitter.coordinate(last);
  // Panels are whole vectors wide, so even a tail is stored whole.
  emitter.sweep([&] {
    scope.out.line("store({} + ({}) + u64({}) / {} * {} + u64({}) % {}, {});", pointer,
                   emitter.offset(row, false), column, panel_columns, depth * panel_columns, column,
                   panel_columns, emitter.text(node, true));
  });
}

std::string emit_scalar(Scope& scope, const Value* value) {
  Nest nest = nest_over(scope, value);
  const int node = nest.add(value);
  NestEmitter emitter(scope, nest, -1, value->dtype());
  emitter.rows([] {});
  return emitter.text(node, false);
}

void emit_store(Scope& scope, Op* store) {
  const Access access{store};
  Nest nest = nest_over(scope, access.value());
  const int node = nest.add(access.value());
  const Place place = nest.add_store(store);
  emit_write(scope, nest, node, scope.tensors.at(access.tensor()), place);
}

void emit_atomic(Scope& scope, Op* atomic, const std::string& result) {
  const Access access{atomic};
  const Type& type = access.value()->type;
  Nest nest = nest_over(scope, access.value());
  std::vector<int> values;
  for (size_t i = access.tensor()->rank() + 1; i < atomic->operands.size(); ++i) {
    values.push_back(nest.add(atomic->operands[i]));
  }
  const Place place = nest.add_store(atomic);
  NestEmitter emitter(scope, nest, type.is_scalar() ? -1 : nest.best_dim(scope.target, {place}),
                      type.dtype);
  emitter.sweep([&] {
    const std::string old = emitter.update(atomic, place, values);
    if (result.empty()) return;
    if (type.is_scalar()) return scope.out.line("{} = {};", result, old);
    emitter.write(result, whole_buffer(type), type.dtype, old, true);
  });
}

void emit_reduce(Scope& scope, const Op* reduce, const std::string& result,
                 const std::string& operand_pointer) {
  ReduceEmitter(scope, reduce, result, operand_pointer).run();
}

}  // namespace deuteron::cpu
