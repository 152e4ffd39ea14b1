#include "triton/typing.h"

#include <algorithm>
#include <charconv>
#include <numeric>

#include "ir/views.h"
#include "triton/scanner.h"

namespace deuteron::triton {
namespace {

using Types = std::vector<Type>;

const Type kBool{.dtype = DType::Bool};
const Type kInt{.dtype = DType::I32};

bool is_integer(const Type& type) { return type.is_number() && !ir::is_float(type.dtype); }
bool is_real(const Type& type) { return type.is_number() && ir::is_float(type.dtype); }
int bits_of(const Type& type) {
  return type.dtype == DType::Bool ? 1 : 8 * ir::size_bytes(type.dtype);
}

int64_t count_of(const Ints& shape) {
  return std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies{});
}

bool is_one_of(std::string_view word, std::initializer_list<std::string_view> words) {
  return std::ranges::find(words, word) != words.end();
}

Error mismatch(const Op& op, std::string_view problem) {
  return Error(Code::Type, op.loc, fmt("{}: {}", op.name(), problem))
      .help("give TTIR as Triton prints it, or correct this op");
}

class Checker {
 public:
  Checker(const Function& function, Op& op, const Spelling& spelling)
      : function_(function), op_(op), spelling_(spelling), x_(types_of(function, op.operands)) {}

  Types run() {
    const Form form = op_.form();
    require(form == Form::Branch || op_.successors.empty(), "cannot branch");
    const bool has_regions =
        form == Form::Reduce || form == Form::Scan || (form >= Form::For && form <= Form::If);
    require(has_regions || op_.regions.empty(), "has no region");
    Types results = form < Form::Splat  ? arithmetic()
                    : form < Form::Load ? tiles()
                    : form < Form::For  ? effects()
                                        : control();
    if (spelling_.outputs) require_types(op_, "its results", *spelling_.outputs, results);
    for (const Type& type : spelling_.inputs) {
      const bool is_known = std::ranges::count(x_, type) + std::ranges::count(results, type) > 0;
      require(is_known, fmt("its text says {}, but its operands are ({})", type, join(x_)));
    }
    return results;
  }

 private:
  void require(bool holds, std::string_view problem) const {
    if (!holds) throw mismatch(op_, problem);
  }

  void takes(size_t least, size_t most) const {
    require(x_.size() >= least && x_.size() <= most, fmt("cannot take {} operands", x_.size()));
  }

  void takes(size_t count) const { takes(count, count); }

  void fits(bool holds) const { require(holds, fmt("cannot take ({})", join(x_))); }

  void gives(bool holds) const {
    require(holds, fmt("cannot make {} from ({})", stated(), join(x_)));
  }

  void is(size_t i, const Type& wanted) const {
    require(i >= x_.size() || x_[i] == wanted,
            fmt("operand {} is {}, but must be {}", i, i < x_.size() ? x_[i] : wanted, wanted));
  }

  void are_alike(size_t count) const {
    takes(count);
    for (size_t i = 1; i < count; ++i) is(i, x_[0]);
  }

  /// The result's type, for the ops whose operands do not imply it.
  const Type& stated() const {
    const Types& listed = spelling_.outputs ? *spelling_.outputs : spelling_.inputs;
    require(!listed.empty(), "lacks the type of its result");
    return listed.back();
  }

  void has_word(size_t i, std::initializer_list<std::string_view> words) const {
    require(i < op_.words.size() && is_one_of(op_.words[i], words),
            fmt("needs one of the keywords {}", join(words)));
  }

  /// The integers of an attribute: `3`, or `array<i32: 1, 0>`.
  Ints integers(std::string_view key) const {
    std::string_view text = op_.attribute(key);
    text.remove_prefix(text.find(':') + 1);
    Ints numbers;
    while (!text.empty()) {
      text.remove_prefix(std::min(text.find_first_not_of(", "), text.size()));
      int32_t number = 0;
      const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
      require(error == std::errc{}, fmt("'{}' must hold integers", key));
      numbers.push_back(number);
      text.remove_prefix(end - text.data());
    }
    return numbers;
  }

  int64_t number(std::string_view key, int64_t least, int64_t most) {
    const Ints all = integers(key);
    require(all.size() == 1 && all[0] >= least && all[0] <= most,
            fmt("needs '{}', from {} to {}", key, least, most));
    return op_.numbers.emplace_back(all[0]);
  }

  Types arithmetic() {
    using enum Form;
    const Form form = op_.form();
    if (form <= Range) return {source()};
    if (form >= Convert) return {conversion()};
    if (form == Select) {
      takes(3);
      is(2, x_[1]);
      is(0, x_[0].shape.empty() ? kBool : x_[1].with(DType::Bool));
      return {x_[1]};
    }
    are_alike(form == Clamp ? 3 : form > Clamp ? 2 : ir::arity(op_.info->kind));
    const bool needs_floats = form == FloatArithmetic || form == Clamp || form == CompareFloats;
    fits(needs_floats ? is_real(x_[0]) : is_integer(x_[0]));
    if (form == MultiplyHigh) fits(bits_of(x_[0]) >= 32);
    if (form == CompareInts) {
      has_word(0, {"eq", "ne", "slt", "sle", "sgt", "sge", "ult", "ule", "ugt", "uge"});
    } else if (form == CompareFloats) {
      has_word(0, {"oeq", "one", "olt", "ole", "ogt", "oge", "ord", "ueq", "une", "ult", "ule",
                   "ugt", "uge", "uno"});
    }
    return {form >= CompareInts ? x_[0].with(DType::Bool) : x_[0]};
  }

  Type source() {
    takes(0);
    const Type& type = stated();
    if (op_.form() == Form::Constant) {
      const auto value = type.is_number() ? to_number(op_.words[0], type.dtype) : std::nullopt;
      require(value.has_value(), fmt("{} is no value of {}", op_.words[0], type));
      op_.constant = *value;
    } else if (op_.form() == Form::Range) {
      const int64_t start = number("start", INT32_MIN, INT32_MAX);
      gives(type == kInt.shaped({number("end", INT32_MIN, INT32_MAX) - start}));
    }
    return type;
  }

  Type conversion() const {
    const Form form = op_.form();
    if (form == Form::AddPointer) {
      takes(2);
      fits(x_[0].kind == Type::Kind::Pointer && is_integer(x_[1]) && x_[0].shape == x_[1].shape);
      return x_[0];
    }
    const Type& to = stated();
    if (form == Form::Extern) {
      takes(1, 4);
      for (const Type& type : x_) gives(type.is_number() && to == type.with(to.dtype));
      return to;
    }
    takes(1);
    const Type& from = x_[0];
    gives(from.shape == to.shape);
    const std::string_view name = op_.name();
    if (form == Form::PointerToInt) {
      gives(from.kind == Type::Kind::Pointer && to == from.with(DType::I64));
    } else if (form == Form::IntToPointer) {
      gives(to.kind == Type::Kind::Pointer && from == to.with(DType::I64));
    } else if (form == Form::Bitcast) {
      gives(from.kind == to.kind &&
            (from.is_number() ? bits_of(from) == bits_of(to) : from.kind == Type::Kind::Pointer));
    } else {
      const bool takes_floats = name.ends_with('f') || name.find(".fp") != std::string_view::npos;
      const bool gives_floats = name.ends_with('f') || name.ends_with("fp");
      gives((takes_floats ? is_real(from) : is_integer(from)) &&
            (gives_floats ? is_real(to) : is_integer(to)));
      if (name.starts_with("arith.ext")) gives(bits_of(from) < bits_of(to));
      if (name.starts_with("arith.trunc")) gives(bits_of(from) > bits_of(to));
    }
    return to;
  }

  Types tiles() {
    using enum Form;
    const Form form = op_.form();
    if (form == Assembly) return assembly();
    if (form == Reduce || form == Scan) return combination();
    takes(1, 3);
    fits(std::ranges::count(x_, Type::Kind::Descriptor, &Type::kind) == 0);
    if (form == Dot) return {dot()};
    if (form == Gather || form == Histogram) return {lookup()};
    are_alike(form == Join || form == Concatenate ? 2 : 1);
    if (form == Unsplat) {
      fits(count_of(x_[0].shape) == 1);
      return {x_[0].shaped({})};
    }
    Type to = stated();
    gives(to == x_[0].shaped(to.shape) && is_rearrangement(x_[0].shape, to.shape));
    if (form != Split) return {to};
    // One type stands for both halves.
    if (spelling_.outputs && spelling_.outputs->size() == 1) spelling_.outputs->push_back(to);
    return {to, to};
  }

  bool is_rearrangement(Ints from, Ints to) {
    const auto rank = std::ssize(from);
    switch (op_.form()) {
      case Form::Splat:
        return from.empty();
      case Form::Broadcast:
        return std::ranges::equal(from, to, [](int64_t a, int64_t b) { return a == b || a == 1; });
      case Form::ExpandDims:
        from.insert(from.begin() + number("axis", 0, rank), 1);
        return from == to;
      case Form::Transpose:
        op_.numbers = integers("order");
        return std::ranges::is_permutation(op_.numbers,
                                           ir::dims_without(static_cast<int>(rank), -1)) &&
               std::ranges::equal(op_.numbers, to, {}, [&](int64_t dim) { return from[dim]; });
      case Form::Reshape:
        return count_of(from) == count_of(to);
      case Form::Concatenate:
        return rank == 1 && to == Ints{2 * from[0]};
      default:
        (op_.form() == Form::Join ? from : to).push_back(2);
        return from == to;
    }
  }

  Type lookup() {
    if (op_.form() == Form::Histogram) {
      takes(1, 2);
      fits(is_integer(x_[0]) && x_[0].rank() == 1);
      is(1, x_[0].with(DType::Bool));
      gives(is_integer(stated()) && stated().rank() == 1 && stated().dtype != DType::Bool);
      return stated();
    }
    takes(2);
    fits(is_integer(x_[1]) && x_[1].dtype != DType::Bool && x_[0].rank() == x_[1].rank());
    const int64_t axis = number("axis", 0, x_[0].rank() - 1);
    for (int dim = 0; dim < x_[0].rank(); ++dim)
      fits(dim == axis || x_[0].shape[dim] == x_[1].shape[dim]);
    return x_[0].shaped(x_[1].shape);
  }

  Type dot() const {
    takes(3);
    const Ints& a = x_[0].shape;
    const int rank = x_[0].rank();
    fits((rank == 2 || rank == 3) && x_[1].rank() == rank && x_[2].rank() == rank);
    Ints b = x_[2].shape;
    b[rank - 2] = a.back();
    Ints product = a;
    product.back() = b.back();
    fits(x_[1].shape == b && x_[2].shape == product);
    fits(std::ranges::all_of(x_, is_real) ||
         (std::ranges::all_of(x_, is_integer) && x_[0].dtype == x_[1].dtype &&
          x_[0].dtype != DType::Bool && x_[2].dtype == DType::I32));
    return x_[2];
  }

  Types combination() {
    require(!x_.empty() && op_.regions.size() == 1, "needs tiles and a region");
    const int64_t axis = number("axis", 0, x_[0].rank() - 1);
    Types scalars;
    Types results;
    for (const Type& type : x_) {
      fits(type.is_number() && type.shape == x_[0].shape);
      scalars.push_back(type.shaped({}));
      Ints& shape = results.emplace_back(type).shape;
      if (op_.form() == Form::Reduce) shape.erase(shape.begin() + axis);
    }
    Types pairs = scalars;
    pairs.insert(pairs.end(), scalars.begin(), scalars.end());
    has_region(0, pairs, scalars);
    return results;
  }

  Types assembly() {
    if (!spelling_.outputs) spelling_.outputs = std::exchange(spelling_.inputs, {});
    require(op_.words.size() == 1, "needs its text");
    number("packed_element", 1, 64);
    for (const Type& type : x_) gives(type.kind != Type::Kind::Descriptor);
    for (const Types* types : {&x_, &*spelling_.outputs}) {
      for (const Type& type : *types) gives(type.shape == stated().shape);
    }
    gives(std::ranges::all_of(*spelling_.outputs, &Type::is_number));
    return *spelling_.outputs;
  }

  Types effects() {
    using enum Form;
    const Form form = op_.form();
    if (form <= CompareAndSwap) return access();
    if (form <= DescriptorStore) return descriptor();
    if (form <= ProgramCount) {
      takes(0);
      has_word(0, {"x", "y", "z"});
      op_.numbers = {op_.words[0][0] - 'x'};
      return {kInt};
    }
    if (form == Hint) return {};
    require(op_.words.size() == 1, "needs its text");
    fits(std::ranges::count(x_, Type::Kind::Descriptor, &Type::kind) == 0);
    if (form == Print) {
      if (!x_.empty()) op_.numbers = integers("isSigned");
      op_.numbers.resize(x_.size(), 1);
    } else {
      takes(1);
      is(0, x_[0].with(DType::Bool));
    }
    return {};
  }

  Types access() const {
    const Form form = op_.form();
    takes(form == Form::Load ? 1 : form == Form::CompareAndSwap ? 3 : 2, 3);
    fits(x_[0].kind == Type::Kind::Pointer);
    const Type value = x_[0].with(x_[0].dtype);
    const Type mask = x_[0].with(DType::Bool);
    is(1, form == Form::Load ? mask : value);
    is(2, form == Form::Load || form == Form::CompareAndSwap ? value : mask);
    if (form == Form::Store) return {};
    if (form == Form::Load) return {value};
    if (form == Form::Atomic) {
      has_word(0, {"add", "fadd", "and", "or", "xor", "max", "min", "umax", "umin", "exch"});
    }
    has_word(form == Form::Atomic ? 1 : 0, {"relaxed", "acquire", "release", "acq_rel"});
    check_update(value.dtype, form == Form::Atomic ? op_.words[0] : "cas");
    return {value};
  }

  void check_update(DType dtype, std::string_view update) const {
    const bool takes_floats = is_one_of(update, {"add", "fadd", "max", "min", "exch", "cas"});
    fits(ir::is_int(dtype) || (takes_floats && ir::is_float(dtype) && !ir::is_fp8(dtype)));
  }

  Types descriptor() const {
    require(!x_.empty(), "needs operands");
    if (op_.form() == Form::MakeDescriptor) {
      const Type& type = stated();
      takes(1 + 2 * type.block.size());
      gives(type.kind == Type::Kind::Descriptor && x_[0].kind == Type::Kind::Pointer &&
            x_[0].shape.empty() && ir::size_bytes(x_[0].dtype) == ir::size_bytes(type.dtype));
      for (size_t i = 1; i < x_.size(); ++i)
        is(i, kInt.with(i <= type.block.size() ? DType::I32 : DType::I64));
      return {type};
    }
    const Type& type = x_[0];
    const bool is_load = op_.form() == Form::DescriptorLoad;
    fits(type.kind == Type::Kind::Descriptor);
    takes(type.block.size() + (is_load ? 1 : 2));
    for (size_t i = 1; i <= type.block.size(); ++i) is(i, kInt);
    const Type& tile = is_load ? stated() : x_.back();
    const bool is_same_number = tile.dtype == type.dtype ||
                                (ir::is_int(tile.dtype) && ir::bits_type(tile.dtype) == type.dtype);
    require(tile.is_number() && is_same_number && real_sizes(tile.shape) == real_sizes(type.block),
            fmt("{} does not hold {}", type, tile));
    if (op_.name() == "tt.descriptor_reduce") {
      has_word(0, {"add", "and", "or", "xor", "max", "min"});
      check_update(type.dtype, op_.words[0]);
    }
    return is_load ? Types{tile} : Types{};
  }

  void has_region(size_t i, const Types& args, const Types& yields) const {
    require_types(op_, "its region's arguments", types_of(function_, op_.regions[i].args), args);
    require_types(op_, "what its region yields", types_of(function_, op_.regions[i].yields),
                  yields);
  }

  Types control() const {
    const Form form = op_.form();
    if (form == Form::Branch) {
      const size_t conditions = op_.name() == "cf.br" ? 0 : 1;
      takes(conditions);
      is(0, kBool);
      require(op_.successors.size() == conditions + 1, "has the wrong number of targets");
    }
    if (is_terminator(form)) return {};
    Types results = spelling_.outputs.value_or(Types{});
    if (form == Form::Call) {
      require(op_.words.size() == 1, "needs a function's name");
    } else if (form == Form::If) {
      is(0, kBool);
      for (const int i : {0, 1}) has_region(i, {}, results);
    } else if (form == Form::While) {
      Types tested = results;
      tested.insert(tested.begin(), kBool);
      has_region(0, x_, tested);
      has_region(1, results, x_);
    } else {
      fits(is_integer(x_[0]) && x_[0].shape.empty() && x_[0].dtype != DType::Bool);
      for (const int i : {1, 2}) is(i, x_[0]);
      require_types(op_, "its results", results, {x_.begin() + 3, x_.end()});
      has_region(0, {x_.begin() + 2, x_.end()}, results);
    }
    return results;
  }

  const Function& function_;
  Op& op_;
  Spelling spelling_;
  Types x_;  // Of the operands.
};

}  // namespace

Types types_of(const Function& function, const Ids& ids) {
  Types types;
  for (const Id id : ids) types.push_back(function.type(id));
  return types;
}

void require_types(const Op& op, std::string_view what, const Types& found, const Types& wanted) {
  if (found != wanted)
    throw mismatch(op, fmt("{} must be ({}), not ({})", what, join(wanted), join(found)));
}

Types infer_results(const Function& function, Op& op, const Spelling& spelling) {
  return Checker(function, op, spelling).run();
}

void check_exits(const Function& function) {
  for (const Block& block : function.blocks) {
    if (block.ops.empty() || block.ops.back().form() < Form::Branch) {
      throw Error(Code::Syntax, block.ops.empty() ? function.loc : block.ops.back().loc,
                  fmt("a block of {} is missing, or ends in no branch or return", function.name))
          .help("end each with tt.return, cf.br or cf.cond_br");
    }
  }
  for (const Block& block : function.blocks) {
    const Op& exit = block.ops.back();
    if (exit.form() == Form::Return)
      require_types(exit, "its operands", types_of(function, exit.operands), function.results);
    for (const Successor& next : exit.successors) {
      require_types(exit, "what it passes", types_of(function, next.operands),
                    types_of(function, function.blocks[next.block].args));
    }
  }
}

}  // namespace deuteron::triton
