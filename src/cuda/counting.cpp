#include "cuda/counting.h"

#include <algorithm>

#include "support/math.h"

namespace deuteron::cuda {

using namespace ir;
using enum OpKind;

Value* Counting::operator()(OpKind kind, Value* a, Value* b) const {
  const auto x = a->as_int();
  const auto y = b->as_int();
  if (x && y && kind == Mul) return builder_.kernel().constant(a->dtype(), *x * *y);
  if (x && y > 0 && kind == FloorDiv) return builder_.kernel().constant(a->dtype(), *x / *y);
  if (y == 1 && kind == Mod) return number(0);
  if (y == 1 && (kind == Mul || kind == FloorDiv)) return a;
  if (y == 0 && (kind == Add || kind == Sub)) return a;
  return builder_.pointwise(kind, {a, b});
}

Value* Counting::trips(const Range& range, bool may_be_empty) const {
  const Counting& count = *this;
  const auto begin = range.begin->as_int();
  const auto end = range.end->as_int();
  if (begin && end) return number(ceil_div(std::max<int64_t>(*end - *begin, 0), range.stride()));
  Kernel& kernel = builder_.kernel();
  if (may_be_empty) {
    Value* extent = count(Max, count(Sub, range.end, range.begin), kernel.index(0));
    extent = count(Add, builder_.cast(extent, DType::U64),
                   kernel.constant(DType::U64, range.stride() - 1));
    return builder_.cast(count(FloorDiv, extent, kernel.constant(DType::U64, range.stride())),
                         DType::U32);
  }
  Value* last = count(Sub, count(Sub, range.end, range.begin), kernel.index(1));
  last = builder_.cast(count(FloorDiv, last, kernel.index(range.stride())), DType::U32);
  return count(Add, last, number(1));
}

WarpSums::WarpSums(Builder& builder, int64_t width)
    : builder_(builder),
      count_(builder),
      width_(width),
      lane_(count_(Mod, builder.value(WarpLane, {}, {DType::U32}), count_.number(width))) {}

Value* WarpSums::add_up(Value* own) {
  sum_ = own;
  for (int64_t step = 1; step < width_; step *= 2) {
    Value* distance = count_.number(step);
    Value* joined = count_(Add, sum_, sum_up_to(count_(Sub, lane_, distance)));
    sum_ = builder_.pointwise(Select, {count_(Lt, lane_, distance), sum_, joined});
  }
  return sum_up_to(count_.number(width_ - 1));
}

std::pair<Value*, Value*> WarpSums::find(Value* number) const {
  Value* lane = count_.number(0);
  Value* before = lane;
  for (int64_t step = width_ / 2; step > 0; step /= 2) {
    Value* sum = sum_up_to(count_(Add, lane, count_.number(step - 1)));
    Value* is_within = count_(Lt, number, sum);
    lane = builder_.pointwise(Select, {is_within, lane, count_(Add, lane, count_.number(step))});
    before = builder_.pointwise(Select, {is_within, before, sum});
  }
  return {lane, count_(Sub, number, before)};
}

Value* WarpSums::sum_up_to(Value* lane) const {
  return width_ == 1 ? sum_ : builder_.value(Shuffle, {sum_, lane}, {DType::U32});
}

}  // namespace deuteron::cuda
