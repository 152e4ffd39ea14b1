// A part of a host tensor or a device tensor, and splitting one into several.
#include <optional>

#include "frontend/builtins.h"
#include "frontend/host_views.h"
#include "frontend/pieces.h"

namespace deuteron::frontend {
namespace {

/// One dimension of a tensor.
class Dimension {
 public:
  Dimension(Call& call, const Value& input, const Value& dim)
      : context_(call.context),
        dim_(context_.dim(dim.is<None>() ? integer(0) : dim, rank_of(context_, input))) {
    if (input.is<HostTensor>()) {
      x_ = input.get<HostTensor>();
    } else {
      lanes_.emplace(context_, input.get<Tensor>(), dim_,
                     call.name.substr(call.name.find('.') + 1));
    }
  }

  Expr size() const { return lanes_ ? integer(lanes_->size()) : x_.sizes[dim_]; }

  Value at(const Value& index) const {
    if (lanes_) return lanes_->at(context_.static_int(index, "the index"));
    return select(context_.host, x_, dim_, context_.host_int(index, "the index"));
  }

  /// A number that says where to cut.
  Expr number(const Value& value, std::string_view what) const {
    return lanes_ ? integer(context_.static_int(value, what)) : context_.host_int(value, what);
  }

  Value part(const Expr& start, const Expr& length) const {
    const Expr zero = integer(0);
    const Expr begin = choose(less(start, zero), start + size(), start);
    context_.host.check(
        both(at_most(zero, smaller(begin, length)), at_most(begin + length, size())), Code::Index,
        {{length, " elements from ", start, " on are outside a dimension of size ", size()}},
        "keep the start and the length within the size");
    if (lanes_) return lanes_->part(*as_int(begin), *as_int(length));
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
    throw context_.error(Code::Argument, fmt("{} must be positive", what)).help("pass 1 or more");
  }

 private:
  Context& context_;
  int dim_;
  HostTensor x_;
  std::optional<Lanes> lanes_;  // Instead, of a device tensor.
};

Value split(Call& call) {
  Context& context = call.context;
  const Values a = call.bind("tensor split_size|split_size_or_sections dim?");
  const Dimension whole(call, a[0], a[2]);
  if (!a[1].is<Sequence>()) return whole.parts_of(whole.number(a[1], "the size of a part"));
  Values parts;
  Expr total = integer(0);
  for (const Value& size : context.items(a[1])) {
    const Expr length = whole.number(size, "the size of a part");
    parts.emplace_back(whole.part(total, length));
    total = total + length;
  }
  context.host.check(equal(total, whole.size()), Code::Shape,
                     {{"these sizes add up to ", total, ", not to ", whole.size()}},
                     "give sizes that cover the dimension exactly");
  return make_sequence(std::move(parts));
}

Value chunk(Call& call) {
  const Values a = call.bind("input chunks dim?");
  const Dimension whole(call, a[0], a[2]);
  const Expr count = whole.number(a[1], "the number of chunks");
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
    const Dimension whole(call, a[0], a[1]);
    const Expr start = whole.number(a[2], "the start");
    return whole.part(start, whole.number(a[3], "the length"));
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
