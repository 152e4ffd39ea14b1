#include "frontend/host_views.h"

#include <algorithm>
#include <numeric>

#include "frontend/context.h"

namespace deuteron::frontend {
namespace {

bool surely(Host& host, const Expr& condition) { return host.decide(condition).value_or(false); }
bool is_one(Host& host, const Expr& size) { return surely(host, equal(size, integer(1))); }

Expr settled(Host& host, const Expr& condition) {
  return host.specialize(condition).value_or(condition);
}

Expr either(const Expr& a, const Expr& b) {
  if (is_constant(b)) return as_int(b) != 0 ? b : a;
  return choose(a, boolean(true), b);
}

std::string describe_sizes(const Host& host, const Sizes& sizes) {
  return fmt("[{}]", join(sizes, ", ", [&](const Expr& x) { return to_text(host.example(x)); }));
}

Message with_sizes(const std::string& before, const Sizes& sizes) {
  Message message{{before + "["}};
  for (size_t i = 0; i < sizes.size(); ++i) {
    message.pieces.insert(message.pieces.end(), {i > 0 ? ", " : "", sizes[i]});
  }
  message.pieces.emplace_back("]");
  return message;
}

/// The dimensions from the innermost to the outermost. A stride of 0 says nothing about its place.
std::vector<int> memory_order(Host& host, const HostTensor& x) {
  std::vector<int> order(x.rank());
  std::iota(order.rbegin(), order.rend(), 0);
  if (x.strides == contiguous_strides(x.sizes)) return order;
  for (int i = 1; i < x.rank(); ++i) {
    for (int moving = i, other = i - 1; other >= 0; --other) {
      const int inner = order[other];
      const int outer = order[moving];
      // The place of a dimension of size 1 is not worth a guard.
      const bool matters = as_int(x.sizes[inner]) != 1 && as_int(x.sizes[outer]) != 1;
      const auto holds = [&](const Expr& condition) {
        return host.example(matters ? settled(host, condition) : condition) != 0;
      };
      if (holds(equal(x.strides[inner], integer(0))) || holds(equal(x.strides[outer], integer(0))))
        continue;
      if (holds(less(x.strides[inner], x.strides[outer]))) break;
      if (holds(less(x.strides[outer], x.strides[inner])) ||
          holds(less(x.sizes[outer], x.sizes[inner]))) {
        std::swap(order[other], order[moving]);
        moving = other;
      }
    }
  }
  return order;
}

/// The rule of `view`, as expressions for the plan to evaluate.
View view_at_run_time(Host& host, const HostTensor& x, const Sizes& sizes) {
  const Expr one = integer(1);
  // How many elements one step along each dimension passes.
  const Sizes old_steps = contiguous_strides(x.sizes);
  const Sizes steps = contiguous_strides(sizes);
  View result{x, boolean(true)};
  result.tensor.sizes = sizes;
  result.tensor.strides.clear();
  for (const Expr& step : steps) {
    Expr stride = step;
    for (int dim = 0; dim < x.rank(); ++dim) {
      const Expr within =
          apply(OpKind::FloorDiv, {step * x.strides[dim], larger(old_steps[dim], one)});
      stride = choose(less(step, old_steps[dim] * x.sizes[dim]), within, stride);
    }
    if (!is_constant(stride)) {  // Or each view of a view would multiply its length.
      const Expr slot = host.variable(stride, "stride");
      host.emit(plan::Assign{slot.slot, stride});
      stride = slot;
    }
    result.tensor.strides.push_back(stride);
  }
  Expr even_stride = one;
  for (int dim = x.rank() - 1; dim >= 0; --dim) {
    const Expr is_single = equal(x.sizes[dim], one);
    Expr fits = either(is_single, equal(x.strides[dim], even_stride));
    for (const Expr& step : steps) fits = either(fits, equal(step, old_steps[dim]));
    result.is_possible = both(result.is_possible, fits);
    even_stride = choose(is_single, even_stride, x.sizes[dim] * x.strides[dim]);
  }
  if (as_int(result.is_possible) != 0)
    result.is_possible = either(result.is_possible, equal(product(sizes), integer(0)));
  return result;
}

}  // namespace

Sizes strides_like(Host& host, const HostTensor& x) {
  if (as_int(product(x.sizes)) == 0) return contiguous_strides(x.sizes);
  Sizes strides(x.rank());
  Expr stride = integer(1);
  bool is_dense = true;
  for (const int dim : memory_order(host, x)) {
    is_dense = is_dense && (as_int(x.sizes[dim]) == 1 || x.strides[dim] == stride);
    strides[dim] = stride;
    stride = stride * x.sizes[dim];
  }
  return is_dense ? x.strides : strides;
}

bool is_at_most_one(const Expr& size) {
  return size.kind == ExprKind::Apply && size.op == OpKind::Min && as_int(size.operands[1]) == 1;
}

Expr is_contiguous(Host& host, const HostTensor& x) {
  Expr all = boolean(true);
  if (as_int(product(x.sizes)) == 0) return all;
  const Sizes wanted = contiguous_strides(x.sizes);
  for (int i = 0; i < x.rank() && as_int(all) != 0; ++i) {
    const Expr fits = settled(host, equal(x.strides[i], wanted[i]));
    if (as_int(fits) == 1) continue;
    all = both(all, either(fits, settled(host, equal(x.sizes[i], integer(1)))));
  }
  return all;
}

Expr is_contiguous_or_empty(Host& host, const HostTensor& x) {
  Expr is_packed = is_contiguous(host, x);
  if (as_int(is_packed) == 1) return is_packed;
  return either(is_packed, settled(host, equal(product(x.sizes), integer(0))));
}

void require_layout(Host& host, const Expr& condition, const std::string& message,
                    const std::string& help) {
  if (as_int(condition) == 0) throw host.error(Code::Shape, message).help(help);
  host.check(condition, Code::Shape, {{message}}, help);
}

HostTensor permute(const HostTensor& x, const std::vector<int>& order) {
  HostTensor result = x;
  for (int i = 0; i < x.rank(); ++i) {
    result.sizes[i] = x.sizes[order[i]];
    result.strides[i] = x.strides[order[i]];
  }
  return result;
}

HostTensor unsqueeze(HostTensor x, int dim) {
  const Expr stride = dim < x.rank() ? x.sizes[dim] * x.strides[dim] : integer(1);
  x.sizes.insert(x.sizes.begin() + dim, integer(1));
  x.strides.insert(x.strides.begin() + dim, stride);
  return x;
}

HostTensor select(Host& host, HostTensor x, int dim, const Expr& index) {
  const Expr size = x.sizes[dim];
  host.check(both(at_most(integer(0) - size, index), less(index, size)), Code::Index,
             {{"the index ", index, " is outside a dimension of size ", size}},
             "count from 0, or backwards from -1");
  x.offset = x.offset + choose(less(index, integer(0)), index + size, index) * x.strides[dim];
  x.sizes.erase(x.sizes.begin() + dim);
  x.strides.erase(x.strides.begin() + dim);
  return x;
}

Span clamp_slice(Host& host, const Slice& slice, const Expr& size) {
  const auto part = [&](int i) -> std::optional<Expr> {
    const Value& value = slice.bounds[i];
    if (value.is<None>()) return std::nullopt;
    if (value.is<Expr>() && value.get<Expr>().type == DType::I64) return value.get<Expr>();
    const Error error =
        host.error(Code::Index, fmt("a slice's bounds are ints, not {}", describe(value)))
            .help("convert them with int()");
    if (value.is<HostTensor>()) throw NeedsPython(error);
    throw Error(error);
  };
  const auto clamp = [&](const Expr& bound) {
    return choose(less(bound, integer(0)), larger(bound + size, integer(0)), smaller(bound, size));
  };
  const Expr step = part(2).value_or(integer(1));
  host.check(less(integer(0), step), Code::Index,
             {{"the step of a tensor's slice must be positive, not ", step}},
             "reverse a tensor with torch.flip");
  if (!part(0) && !part(1) && as_int(step) == 1) return {integer(0), size, step};
  const Expr begin = part(0) ? clamp(*part(0)) : integer(0);
  const Expr end = part(1) ? clamp(*part(1)) : size;
  return {begin, trip_count(begin, end, as_int(step) == 0 ? integer(1) : step), step};
}

HostTensor narrow(HostTensor x, int dim, const Span& span) {
  x.offset = x.offset + span.begin * x.strides[dim];
  x.sizes[dim] = span.length;
  x.strides[dim] = x.strides[dim] * span.step;
  return x;
}

Sizes infer_sizes(Host& host, const HostTensor& x, Sizes sizes) {
  const Expr count = product(x.sizes);
  Message message = with_sizes(" elements cannot take the shape ", sizes);
  message.pieces.insert(message.pieces.begin(), count);
  const std::string help = "give sizes whose product is the number of elements; one may be -1";
  const auto open = std::find_if(sizes.begin(), sizes.end(), [&](const Expr& size) {
    return surely(host, equal(size, integer(-1)));
  });
  if (open != sizes.end()) {
    *open = integer(1);
    const Expr rest = product(sizes);
    host.check(less(integer(0), rest), Code::Shape, message, help);
    *open = apply(OpKind::FloorDiv, {count, larger(rest, integer(1))});
  }
  for (const Expr& size : sizes) host.check(at_most(integer(0), size), Code::Shape, message, help);
  host.check(equal(product(sizes), count), Code::Shape, message, help);
  return sizes;
}

View view(Host& host, const HostTensor& x, const Sizes& sizes) {
  HostTensor result = x;
  result.sizes = sizes;
  result.strides = contiguous_strides(sizes);
  if (as_int(is_contiguous(host, x)) == 1) return {result, boolean(true)};
  bool is_sure = true;
  const auto are_equal = [&](const Expr& a, const Expr& b) {
    const std::optional<bool> known = host.decide(equal(a, b));
    is_sure = is_sure && known.has_value();
    return known == true;
  };
  // Each run of dimensions that is evenly spaced in memory must be a run of the new dimensions.
  int next = static_cast<int>(sizes.size()) - 1;
  for (int dim = x.rank() - 1; dim >= 0;) {
    const Expr stride = x.strides[dim];
    Expr count = x.sizes[dim--];
    if (are_equal(count, integer(1))) continue;
    while (dim >= 0 &&
           (are_equal(x.sizes[dim], integer(1)) || are_equal(x.strides[dim], count * stride))) {
      count = count * x.sizes[dim--];
    }
    for (Expr taken = integer(1); !are_equal(taken, count); --next) {
      if (next < 0)
        return is_sure ? View{result, boolean(false)} : view_at_run_time(host, x, sizes);
      result.strides[next] = taken * stride;
      taken = taken * sizes[next];
    }
  }
  return {result, boolean(true)};
}

HostTensor view_as_dtype(Host& host, HostTensor x, DType dtype) {
  const int from_bytes = ir::size_bytes(x.dtype);
  const int to_bytes = ir::size_bytes(dtype);
  const std::string refusal =
      fmt("this {} tensor cannot be viewed as {}: ", torch_name(x.dtype), torch_name(dtype));
  x.dtype = dtype;
  if (from_bytes == to_bytes) return x;
  const Expr is_packed =
      x.rank() == 0 ? boolean(false) : settled(host, equal(x.strides.back(), integer(1)));
  require_layout(host, is_packed, refusal + "it needs a last dimension of stride 1",
                 "call .contiguous() first");
  x.strides.back() = integer(1);
  const auto rescale = [&](Expr& count, const char* what) {
    if (from_bytes > to_bytes) {
      count = count * integer(from_bytes / to_bytes);
      return;
    }
    const Expr ratio = integer(to_bytes / from_bytes);
    host.check(equal(apply(OpKind::Mod, {count, ratio}), integer(0)), Code::Shape,
               {{refusal + what, count, " is no multiple of ", ratio}},
               "view a part with whole elements");
    count = apply(OpKind::FloorDiv, {count, ratio});
  };
  rescale(x.sizes.back(), "its last size ");
  for (int i = 0; i + 1 < x.rank(); ++i) rescale(x.strides[i], "its stride ");
  rescale(x.offset, "its offset ");
  if (from_bytes > to_bytes) host.admit_elements(x);
  host.require_alignment(x, refusal);
  return x;
}

HostTensor expand(Host& host, const HostTensor& x, const Sizes& sizes) {
  const Message message = with_sizes(
      fmt("a tensor of shape {} cannot expand to ", describe_sizes(host, x.sizes)), sizes);
  const std::string help = "only a dimension of size 1 broadcasts";
  const int extra = static_cast<int>(sizes.size()) - x.rank();
  if (extra < 0)
    throw host.error(Code::Shape, "a tensor cannot expand to fewer dimensions")
        .help("give a size for each of its dimensions");
  HostTensor result = x;
  result.sizes.insert(result.sizes.begin(), extra, integer(1));
  result.strides.insert(result.strides.begin(), extra, integer(0));
  for (int i = 0; i < result.rank(); ++i) {
    if (result.sizes[i] == sizes[i] || (i >= extra && as_int(sizes[i]) == -1)) continue;
    if (is_one(host, result.sizes[i])) {
      host.check(at_most(integer(0), sizes[i]), Code::Shape, message, help);
      result.strides[i] = integer(0);
    } else if (!host.depends_on_inputs_alone(result.sizes[i]) && is_at_most_one(result.sizes[i])) {
      const Expr fits = choose(equal(result.sizes[i], integer(1)), at_most(integer(0), sizes[i]),
                               equal(sizes[i], integer(0)));
      host.check(fits, Code::Shape, message, help);
      result.strides[i] = integer(0);
    } else {
      host.check(equal(result.sizes[i], sizes[i]), Code::Shape, message, help);
    }
    result.sizes[i] = sizes[i];
  }
  return result;
}

Sizes broadcast_sizes(Host& host, Sizes a, Sizes b) {
  if (a.size() < b.size()) std::swap(a, b);
  for (size_t i = 0; i < b.size(); ++i) {
    Expr& size = a[a.size() - b.size() + i];
    if (is_one(host, size) || (is_at_most_one(size) && !is_one(host, b[i]))) size = b[i];
  }
  return a;
}

}  // namespace deuteron::frontend
