#include "ir/parser.h"

#include <algorithm>
#include <charconv>
#include <map>
#include <utility>

#include "ir/builder.h"
#include "ir/scanner.h"
#include "ir/spelling.h"
#include "ir/verifier.h"

namespace deuteron::ir {
namespace {

using Kind = Token::Kind;

constexpr int kMaxNesting = 100;  // Keeps every recursive walk well within the stack.

template <typename T>
using Table = std::map<std::string_view, T*>;

/// `%x.1` and `x.1` are named "x", and `%7` has no name.
std::string stem_of(const Token& token) {
  const std::string_view text = token.text.substr(token.kind == Kind::Value ? 1 : 0);
  return text[0] >= '0' && text[0] <= '9' ? "" : std::string(text.substr(0, text.find('.')));
}

template <typename T>
void define(Table<T>& table, const Token& name, T* object) {
  if (!table.emplace(name.text, object).second) {
    throw Error(Code::Name, name.loc, fmt("{} is defined already", name.text));
  }
}

template <typename T>
T* look_up(const Table<T>& table, const Token& name, std::string_view what) {
  const auto found = table.find(name.text);
  if (found != table.end()) return found->second;
  throw Error(Code::Name, name.loc, fmt("no {} named {} is visible here", what, name.text));
}

template <typename T>
T number_in(const Token& token) {
  T number{};
  const char* end = token.text.data() + token.text.size();
  const auto [stop, problem] = std::from_chars(token.text.data(), end, number);
  if (problem == std::errc{} && stop == end) return number;
  throw Error(Code::Syntax, token.loc, "this number is malformed or out of range");
}

std::string unquoted(std::string_view text) {
  std::string plain;
  for (size_t i = 1; i + 1 < text.size(); ++i) {
    const bool is_escape = text[i] == '\\';
    if (is_escape) ++i;
    plain += is_escape && text[i] == 'n' ? '\n' : text[i];
  }
  return plain;
}

/// Whether the word means something else where an op's first attribute stands.
bool is_reserved(std::string_view word) {
  return word == "true" || word == "false" || word == "if" || word == "carry";
}

/// A value about to be defined, with its type if that is spelt.
struct Definition {
  Token name;
  std::optional<Type> type;
};

/// An index, whose dimension may be spelt as an axis of a type that is not known yet.
struct SpeltIndex {
  Index index;
  Axis* axis = nullptr;
  Loc loc;
};

/// The type of a load or an extract that spells none: that of a gather's indices, or else the axes
/// in order.
Type implied_tile_type(DType dtype, const std::vector<SpeltIndex>& indices) {
  Type type{dtype};
  for (const SpeltIndex& spelt : indices) {
    if (!spelt.index.base->is_scalar()) return {dtype, spelt.index.base->type.axes};
    if (spelt.axis != nullptr && !only_place_of(spelt.axis, type.axes)) {
      type.axes.push_back(spelt.axis);
    }
  }
  return type;
}

/// Makes `indices` the first operands of `op`, whose tile has the type `type`.
void set_indices(Op* op, const std::vector<SpeltIndex>& indices, const Type& type) {
  Ints dims;
  Ints steps;
  for (const auto& [index, axis, loc] : indices) {
    const auto dim = axis != nullptr ? only_place_of(axis, type.axes) : index.dim;
    if (!dim) {
      throw Error(Code::Syntax, loc, fmt("the tile must have the axis {} exactly once", axis->name))
          .help("name a dimension by its number, as in #0");
    }
    op->operands.push_back(index.base);
    dims.push_back(*dim);
    steps.push_back(index.step);
  }
  op->attrs = {{"dims", dims}, {"steps", steps}};
}

/// The type that the first result spells, which `implied` becomes if it spells none.
Type settle_type(std::vector<Definition>& results, const Type& implied) {
  if (results.empty()) return implied;
  std::optional<Type>& type = results[0].type;
  if (!type) type = implied;
  return *type;
}

std::optional<Type> implied_reduction_type(const Op* op, size_t result) {
  const auto found = op->attrs.find("dim");
  const auto* dim = found == op->attrs.end() ? nullptr : std::get_if<int64_t>(&found->second);
  const bool is_fold = op->kind == OpKind::Fold;
  const Value* tile = op->operands[is_fold ? std::min(result, op->operands.size() - 1) : 0];
  Type type{tile->dtype(), tile->type.axes};
  if (dim == nullptr || *dim < 0 || *dim >= type.rank()) return std::nullopt;
  const bool is_weights = !is_fold && result == 2;
  if (!is_weights) type.axes.erase(type.axes.begin() + *dim);
  return type;
}

/// The type of a result that spells none. The verifier judges it later.
std::optional<Type> implied_type(const Op* op, size_t result) {
  if (op->operands.empty() || is_conversion(op->kind)) return std::nullopt;
  if (op->kind == OpKind::Dot || op->kind == OpKind::Atomic) return op->operands.back()->type;
  if (op->kind == OpKind::Scan && result < op->operands.size()) return op->operands[result]->type;
  if (op->kind == OpKind::Sort) {
    return result == 0 ? op->operands[0]->type : op->operands[0]->type.with(DType::I32);
  }
  if (op->kind == OpKind::Reduce || op->kind == OpKind::Fold || op->kind == OpKind::LogSumExp) {
    return implied_reduction_type(op, result);
  }
  if (op->kind == OpKind::For || op->kind == OpKind::If) {
    const auto& yields = op->regions[0].yields;
    return result < yields.size() ? std::optional(yields[result]->type) : std::nullopt;
  }
  if (!is_pointwise(op->kind)) return std::nullopt;
  Type type;
  for (const Value* operand : op->operands) {
    if (!operand->is_scalar()) type = operand->type;
  }
  return type.with(is_comparison(op->kind) ? DType::Bool : op->operands.back()->dtype());
}

class Parser {
 public:
  explicit Parser(std::string_view text) : in_(text) {}

  Kernel parse() {
    parse_header();
    while (parse_declaration()) end_line();
    for (const auto& [axis, names] : factors_) {
      for (const Token& name : names) axis->factors.push_back(look_up(axes_, name, "axis"));
    }
    for (const auto& [axis, name] : lengths_) axis->length = look_up(values_, name, "scalar");
    if (!in_.at("parallel")) in_.fail("'axis', 'scalar', 'tensor' or 'parallel'");
    kernel_.root = parse_op();
    in_.expect(Kind::End, "the end of the text");
    verify(kernel_);
    return std::move(kernel_);
  }

 private:
  void end_line() { in_.expect(Kind::LineEnd, "the end of the line"); }

  /// `item`, as often as commas ask for it.
  template <typename Parse>
  auto parse_some(Parse item) {
    std::vector<decltype(item())> items;
    do {
      items.push_back(item());
    } while (in_.accept(","));
    return items;
  }

  template <typename Parse>
  auto parse_list(std::string_view open, std::string_view close, Parse item) {
    in_.expect(open);
    auto items = in_.at(close) ? std::vector<decltype(item())>{} : parse_some(item);
    in_.expect(close);
    return items;
  }

  template <typename T = int64_t>
  T parse_integer() {
    return number_in<T>(in_.expect(Kind::Integer, "an integer"));
  }

  bool accept_key(std::string_view key) {
    if (!in_.accept(key)) return false;
    in_.expect("=");
    return true;
  }

  template <typename T>
  bool accept_option(std::string_view key, T& value) {
    const bool found = accept_key(key);
    if (found) value = parse_integer<T>();
    return found;
  }

  void parse_header() {
    kernel_.loc = in_.peek().loc;
    in_.expect("kernel");
    kernel_.name = in_.expect(Kind::Word, "the kernel's name").text;
    if (accept_key("index")) kernel_.index_dtype = parse_dtype_name();
    kernel_.fast_math = in_.accept("fast_math");
    end_line();
  }

  bool parse_declaration() {
    if (in_.accept("axis")) {
      parse_axis_declaration();
    } else if (in_.accept("scalar")) {
      parse_scalar_declaration();
    } else if (in_.accept("tensor")) {
      parse_tensor_declaration();
    } else {
      return false;
    }
    return true;
  }

  void parse_axis_declaration() {
    const Token& name = in_.expect(Kind::Word, "the axis's name");
    Axis* axis = kernel_.add_axis({stem_of(name)});
    define(axes_, name, axis);
    while (true) {
      if (in_.accept("observable")) {
        axis->observable = true;
      } else if (accept_key("factors")) {
        const auto word = [&] { return in_.expect(Kind::Word, "an axis"); };
        factors_.emplace_back(axis, parse_list("(", ")", word));
      } else if (accept_key("length")) {
        lengths_.emplace_back(axis, in_.expect(Kind::Value, "a scalar such as %n"));
      } else if (!accept_option("block", axis->block) && !accept_option("tunable", axis->tunable) &&
                 !accept_option("min_block", axis->min_block) &&
                 !accept_option("max_block", axis->max_block) &&
                 !accept_option("size_hint", axis->size_hint)) {
        return;
      }
    }
  }

  void parse_scalar_declaration() {
    const Token& name = in_.expect(Kind::Value, "a name such as %n");
    in_.expect(":");
    Value* scalar = kernel_.add_scalar(stem_of(name), parse_dtype_name());
    define(values_, name, scalar);
    while (accept_option("multiple_of", scalar->multiple_of) ||
           accept_option("hint", scalar->hint)) {
    }
  }

  void parse_tensor_declaration() {
    const auto value = [&] { return parse_value(); };
    const Token& name = in_.expect(Kind::Word, "the tensor's name");
    in_.expect(":");
    Tensor tensor{stem_of(name), parse_dtype_name(), parse_list("[", "]", value)};
    tensor.storage = static_cast<int>(kernel_.tensors.size());
    if (accept_key("strides")) {
      tensor.strides = parse_list("[", "]", value);
    } else if (const auto strides = row_major_strides(tensor.sizes)) {
      for (const int64_t stride : *strides) tensor.strides.push_back(kernel_.index(stride));
    } else {
      in_.fail("'strides', as the sizes do not imply them");
    }
    while (accept_option("align", tensor.alignment_bytes) ||
           accept_option("storage", tensor.storage)) {
    }
    tensor.is_address_space = in_.accept("address_space");
    define(tensors_, name, kernel_.add_tensor(std::move(tensor)));
  }

  DType parse_dtype_name() {
    const auto dtype = parse_dtype(in_.peek().text);
    if (!dtype) in_.fail("a dtype such as f32");
    in_.take();
    return *dtype;
  }

  Axis* parse_axis() { return look_up(axes_, in_.expect(Kind::Word, "an axis"), "axis"); }
  Tensor* parse_tensor() { return look_up(tensors_, in_.expect(Kind::Word, "a tensor"), "tensor"); }

  Type parse_type() {
    Type type{parse_dtype_name()};
    if (in_.at("[")) type.axes = parse_list("[", "]", [&] { return parse_axis(); });
    if (in_.at(Kind::Layout)) {
      type.layout = parse_layout(in_.peek().text);
      if (!type.layout) in_.fail("a layout such as <4:1*1 | 32:0*1 4:copies | >");
      in_.take();
    }
    return type;
  }

  bool at_value() const {
    return in_.at(Kind::Value) || in_.at(Kind::Integer) || in_.at(Kind::Float) || in_.at("true") ||
           in_.at("false");
  }

  Value* parse_value() {
    if (!at_value()) in_.fail("a value");
    const Token& token = in_.take();
    if (token.kind == Kind::Value) return look_up(values_, token, "value");
    if (token.kind == Kind::Word)
      return kernel_.constant(DType::Bool, int64_t{token.text == "true"});
    const bool is_real = token.kind == Kind::Float;
    const DType usual = is_real ? DType::F32 : kernel_.index_dtype;
    const DType dtype = in_.accept(":") ? parse_dtype_name() : usual;
    if (is_float(dtype)) return kernel_.constant(dtype, number_in<double>(token));
    const auto whole = number_in<int64_t>(token);
    if (wrap_to(dtype, whole) != whole) {
      throw Error(Code::Syntax, token.loc, fmt("{} cannot hold {}", dtype, whole));
    }
    return kernel_.constant(dtype, whole);
  }

  std::vector<Value*> parse_values() {
    return at_value() ? parse_some([&] { return parse_value(); }) : std::vector<Value*>{};
  }

  Definition parse_definition() {
    Definition definition{in_.expect(Kind::Value, "a name such as %x")};
    if (in_.accept(":")) definition.type = parse_type();
    return definition;
  }

  Attribute parse_attribute() {
    if (in_.at(Kind::Integer)) return parse_integer();
    if (in_.at(Kind::Float)) return number_in<double>(in_.take());
    if (in_.at(Kind::String)) return unquoted(in_.take().text);
    if (in_.at(Kind::Word)) return std::string(in_.take().text);
    if (in_.accept("@")) return parse_tensor();
    if (in_.at("[")) return parse_list("[", "]", [&] { return parse_integer(); });
    if (!in_.at("(")) in_.fail("an attribute's value");
    return parse_list("(", ")", [&] { return in_.accept("_") ? nullptr : parse_axis(); });
  }

  void parse_attributes(Op* op) {
    while (in_.at(Kind::Word)) {
      const Token& key = in_.take();
      in_.expect("=");
      if (is_reserved(key.text)) {
        throw Error(Code::Syntax, key.loc, fmt("'{}' cannot name an attribute", key.text));
      }
      if (!op->attrs.emplace(key.text, parse_attribute()).second) {
        throw Error(Code::Syntax, key.loc, fmt("'{}' is given twice", key.text));
      }
    }
  }

  SpeltIndex parse_index() {
    SpeltIndex spelt{{kernel_.index(0)}, nullptr, in_.peek().loc};
    if (at_value() && in_.peek(1).text != "*") {
      spelt.index.base = parse_value();
      if (!in_.accept("+")) return spelt;
    }
    if (in_.at(Kind::Integer)) {
      spelt.index.step = parse_integer();
      in_.expect("*");
    }
    if (in_.accept("#")) {
      spelt.index.dim = parse_integer<int>();
    } else {
      spelt.axis = parse_axis();
    }
    return spelt;
  }

  void parse_access(Op* op, std::vector<Definition>& results) {
    Tensor* tensor = parse_tensor();
    const auto indices = parse_list("[", "]", [&] { return parse_index(); });
    std::vector<Value*> values;
    if (op->kind == OpKind::Load) {
      set_indices(op, indices, settle_type(results, implied_tile_type(tensor->dtype, indices)));
    } else {
      in_.expect("=");
      values = parse_some([&] { return parse_value(); });
      set_indices(op, indices, values.back()->type);
    }
    op->operands.push_back(in_.accept("if") ? parse_value()
                                            : kernel_.constant(DType::Bool, int64_t{1}));
    op->operands.insert(op->operands.end(), values.begin(), values.end());
    op->attrs["tensor"] = tensor;
    if (std::ssize(indices) != tensor->rank()) {
      throw Error(Code::InvalidIr, op->loc,
                  fmt("{}: needs {} indices, not {}", op->kind, tensor->rank(), indices.size()));
    }
    parse_attributes(op);
  }

  void parse_extract(Op* op, std::vector<Definition>& results) {
    Value* source = parse_value();
    const auto indices = parse_list("[", "]", [&] { return parse_index(); });
    set_indices(op, indices, settle_type(results, implied_tile_type(source->dtype(), indices)));
    op->operands.push_back(source);
    parse_attributes(op);
  }

  /// Adds its position and stop to `args`, and gives the rest.
  Range parse_range(std::vector<Definition>& args) {
    const auto name = [&] { return in_.expect(Kind::Value, "a name such as %i"); };
    const bool has_stop = in_.accept("(");
    args.push_back({name(), Type{kernel_.index_dtype}});
    args.push_back({{}, Type{kernel_.index_dtype}});
    if (has_stop) {
      in_.expect(",");
      args.back().name = name();
      in_.expect(")");
    }
    Range range;
    in_.expect("=");
    range.begin = parse_value();
    in_.expect("to");
    range.end = parse_value();
    in_.expect("by");
    if (in_.at(Kind::Integer)) {
      range.step = parse_integer();
    } else {
      range.axis = parse_axis();
    }
    return range;
  }

  void parse_loop(Op* op) {
    std::vector<Definition> args;
    std::vector<Axis*> axes;
    Ints steps;
    for (const Range& range : parse_some([&] { return parse_range(args); })) {
      op->operands.insert(op->operands.end(), {range.begin, range.end});
      axes.push_back(range.axis);
      steps.push_back(range.step);
    }
    for (bool more = in_.accept("carry"); more; more = in_.accept(",")) {
      Definition& carried = args.emplace_back(parse_definition());
      in_.expect("=");
      carried.type = carried.type.value_or(op->operands.emplace_back(parse_value())->type);
    }
    op->attrs = {{"axes", axes}, {"steps", steps}};
    parse_attributes(op);
    parse_region(op, args);
  }

  void parse_generic(Op* op) {
    op->operands = parse_values();
    parse_attributes(op);
    if (op->kind == OpKind::If) {
      parse_region(op, {});
      if (in_.accept("else")) parse_region(op, {});
      op->regions.resize(2);
    }
    while (in_.at("(") || in_.at("{")) {
      const auto arg = [&] { return parse_definition(); };
      parse_region(op, in_.at("(") ? parse_list("(", ")", arg) : std::vector<Definition>{});
    }
  }

  void parse_region(Op* op, const std::vector<Definition>& args) {
    if (++depth_ > kMaxNesting) throw Error(Code::Syntax, op->loc, "regions nest too deeply");
    const size_t outer_count = scoped_.size();
    const int number = static_cast<int>(op->regions.size());
    op->regions.emplace_back();
    for (const auto& [name, type] : args) {
      if (!type) throw needs_type(name);
      const bool is_named = !name.text.empty();
      Value* arg = kernel_.add_arg(op, number, *type, is_named ? stem_of(name) : "");
      if (is_named) define_scoped(name, arg);
    }
    in_.expect("{");
    end_line();
    while (!in_.at("}") && !in_.at("yield")) op->regions[number].ops.push_back(parse_op());
    if (in_.accept("yield")) {
      op->regions[number].yields = parse_values();
      end_line();
    }
    in_.expect("}");
    for (; scoped_.size() > outer_count; scoped_.pop_back()) values_.erase(scoped_.back());
    --depth_;
  }

  void define_scoped(const Token& name, Value* value) {
    define(values_, name, value);
    scoped_.push_back(name.text);
  }

  static Error needs_type(const Token& name) {
    return Error(Code::Syntax, name.loc, fmt("the type of {} cannot be worked out", name.text))
        .help(fmt("spell it, as in {}: f32[m, n]", name.text));
  }

  void add_result(Op* op, const Definition& definition) {
    auto type = definition.type ? definition.type : implied_type(op, op->results.size());
    if (!type) throw needs_type(definition.name);
    if (op->operands.size() == 1) {
      const Type& from = op->operands[0]->type;
      if (is_conversion(op->kind) && type->is_scalar() && !from.is_scalar()) {
        type = from.with(type->dtype);
      }
      if (op->kind == OpKind::Broadcast) {
        if (const auto dims = dims_by_identity(from.axes, type->axes))
          op->attrs.emplace("dims", *dims);
      }
    }
    define_scoped(definition.name, kernel_.add_result(op, *type, stem_of(definition.name)));
  }

  Op* parse_op() {
    std::vector<Definition> results;
    if (in_.at(Kind::Value)) {
      results = parse_some([&] { return parse_definition(); });
      in_.expect("=");
    }
    const auto kind = parse_op_kind(in_.peek().text);
    if (!kind) in_.fail("an op");
    Op* op = kernel_.new_op(*kind, {}, {}, in_.take().loc);
    if (is_access(*kind)) {
      parse_access(op, results);
    } else if (kind == OpKind::Extract) {
      parse_extract(op, results);
    } else if (kind == OpKind::For || kind == OpKind::Parallel) {
      parse_loop(op);
    } else {
      parse_generic(op);
    }
    end_line();
    for (const Definition& result : results) add_result(op, result);
    return op;
  }

  Scanner in_;
  Kernel kernel_;
  Table<Axis> axes_;
  Table<Tensor> tensors_;
  Table<Value> values_;
  std::vector<std::pair<Axis*, std::vector<Token>>> factors_;  // They may name later axes.
  std::vector<std::pair<Axis*, Token>> lengths_;               // And these later scalars.
  std::vector<std::string_view> scoped_;  // The values that regions define, innermost last.
  int depth_ = 0;
};

}  // namespace

Kernel parse_kernel(std::string_view text) { return Parser(text).parse(); }

}  // namespace deuteron::ir
