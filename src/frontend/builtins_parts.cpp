// Views of a part of a host tensor, and splitting one into several.
#include "frontend/builtins.h"
#include "frontend/host_views.h"

namespace deuteron::frontend {
namespace {

/// One dimension of a host tensor.
class Dimension {
 public:
  Dimension(Call& call, const Value& input, const Value& dim) : context_(call.context) {
    if (!input.is<HostTensor>()) {
      context_.wrong_type(fmt("the input of {}", call.title()), "a host tensor", input);
    }
    x_ = input.get<HostTensor>();
    dim_ = context_.dim(dim.is<None>() ? integer(0) : dim, x_.rank());
  }

  const Expr& size() const { return x_.sizes[dim_]; }

  HostTensor at(const Value& index) const {
    return select(context_.host, x_, dim_, context_.host_int(index, "the index"));
  }

  HostTensor part(const Expr& start, const Expr& length) const {
    const Expr zero = integer(0);
    const Expr begin = choose(less(start, zero), start + size(), start);
    context_.host.check(
        both(at_most(zero, smaller(begin, length)), at_most(begin + length, size())), Code::Index,
        {{length, " elements from ", start, " on are outside a dimension of size ", size()}});
    return narrow(x_, dim_, {begin, length, integer(1)});
  }

  /// 0, `step`, ..., below `end`.
  Values steps_to(const Expr& end, const Expr& step) const {
    return context_.items(Iteration{Iteration::Kind::Range, false, {integer(0)}, {end}, {step}});
  }

  /// An empty dimension has one part.
  Value parts_of(const Expr& length) const {
    require_positive(length, "the size of a part");
    Values parts;
    for (const Value& start : steps_to(larger(size(), integer(1)), length)) {
      const Expr& begin = start.get<Expr>();
      parts.emplace_back(part(begin, smaller(length, size() - begin)));
    }
    return make_sequence(std::move(parts));
  }

  void require_positive(const Expr& number, std::string_view what) const {
    if (context_.static_int(number, what) > 0) return;
    throw context_.error(Code::Argument, fmt("{} must be positive", what));
  }

 private:
  Context& context_;
  HostTensor x_;
  int dim_ = 0;
};

Value split(Call& call) {
  Context& context = call.context;
  const Values a = call.bind("tensor split_size|split_size_or_sections dim?");
  const Dimension whole(call, a[0], a[2]);
  if (!a[1].is<Sequence>()) return whole.parts_of(context.host_int(a[1], "the size of a part"));
  Values parts;
  Expr total = integer(0);
  for (const Expr& length : context.host_ints(a[1], "the size of a part")) {
    parts.emplace_back(whole.part(total, length));
    total = total + length;
  }
  context.host.check(equal(total, whole.size()), Code::Shape,
                     {{"these sizes add up to ", total, ", not to ", whole.size()}});
  return make_sequence(std::move(parts));
}

Value chunk(Call& call) {
  const Values a = call.bind("input chunks dim?");
  const Dimension whole(call, a[0], a[2]);
  const Expr count = call.context.host_int(a[1], "the number of chunks");
  whole.require_positive(count, "the number of chunks");
  if (call.context.static_int(whole.size(), "the size that is split") > 0) {
    return whole.parts_of(trip_count(integer(0), whole.size(), count));
  }
  return make_sequence(Values(whole.steps_to(count, integer(1)).size(), a[0]));
}

}  // namespace

void add_part_builtins(BuiltinTable& table) {
  table.add("split", split);
  table.add("chunk", chunk);
  table.add("select", [](Call& call) {
    const Values a = call.bind("input dim index");
    return Dimension(call, a[0], a[1]).at(a[2]);
  });
  table.add("narrow", [](Call& call) {
    const Values a = call.bind("input dim start length");
    const Expr start = call.context.host_int(a[2], "the start");
    return Dimension(call, a[0], a[1]).part(start, call.context.host_int(a[3], "the length"));
  });
  table.add("unbind", [](Call& call) {
    const Values a = call.bind("input dim?");
    const Dimension whole(call, a[0], a[1]);
    Values parts = whole.steps_to(whole.size(), integer(1));
    for (Value& part : parts) part = whole.at(part);
    return make_sequence(std::move(parts));
  });
}

}  // namespace deuteron::frontend
