// Helion's ways to call Triton code: `dl.triton_kernel` and `dl.inline_triton`.
#include <algorithm>

#include "frontend/containers.h"
#include "frontend/device_builtins.h"
#include "frontend/triton_calls.h"

namespace deuteron::frontend {
namespace {

/// deuteron.exc tells these errors by how they start.
Error misuse(const Call& call, std::string_view problem, std::string_view help) {
  return call.context.error(Code::Argument, fmt("{} {}", call.title(), problem)).help(help);
}

Call arguments_of(const Call& call, const Value& args) {
  Call inner{call.context};
  const auto* given = args.as<Sequence>();
  if (given == nullptr || given->kind == Sequence::Kind::Instance) {
    throw misuse(call, fmt("takes a tuple, a list or a dict of arguments, not {}", describe(args)),
                 "write (x,) for one");
  }
  if (given->kind == Sequence::Kind::Dict) {
    inner.keywords = keywords_of(call.context, args);
  } else {
    inner.arguments = *given->items;
  }
  return inner;
}

void check_output_like(const Call& call, const Value& like) {
  const auto is_tensor = [](const Value& x) { return x.is<Tensor>() || x.is<HostTensor>(); };
  const auto* several = like.as<Sequence>();
  if (like.is<None>() || is_tensor(like) ||
      (several != nullptr && several->kind <= Sequence::Kind::List && !several->items->empty() &&
       std::ranges::all_of(*several->items, is_tensor)))
    return;
  throw misuse(
      call,
      fmt("takes a tensor, a sequence of tensors or None as output_like, not {}", describe(like)),
      "give tensors with the dtypes and the shapes of the results");
}

Value fitted(const Call& call, const Value& result, const Value& like) {
  Context& context = call.context;
  Tensor model = like.is<Tensor>() ? like.get<Tensor>() : Tensor{};
  if (const auto* host = like.as<HostTensor>()) {
    const Values sizes(host->sizes.begin(), host->sizes.end());
    model = splat(context.device->kernel.constant(host->dtype, int64_t{0}),
                  context.shape(make_sequence(sizes)));
  }
  Tensor x = result.is<Tensor>() ? result.get<Tensor>() : Tensor{};
  const auto agree = [&](ir::Axis* own, ir::Axis* wanted) {
    if (own != wanted) context.device->pin(wanted);
    return own == wanted || (fixed_lanes(own) == fixed_lanes(wanted) && fixed_lanes(own) > 0);
  };
  if (x.value == nullptr || x.dtype() != model.dtype() ||
      !std::ranges::equal(x.shape, model.shape, agree)) {
    throw misuse(call, fmt("gives {}, but output_like is {}", describe(result), describe(model)),
                 "convert or reshape the result, or correct output_like");
  }
  for (int dim = 0; dim < x.rank(); ++dim) retag(*context.device, x, dim, model.shape[dim]);
  return x;
}

Value run(const Call& call, const Value& callee, const Call& inner, const Value& like) {
  const std::optional<TritonFunction> function = as_triton_function(call.context, callee);
  if (!function) {
    throw misuse(
        call, fmt("takes a @triton.jit function, its name or its source, not {}", describe(callee)),
        "decorate the function with @triton.jit");
  }
  const Value result =
      call_device_function(call.context, *function, inner.arguments, inner.keywords);
  if (like.is<None>()) return like;
  if (!like.is<Sequence>()) return fitted(call, result, like);
  const Values& models = *like.get<Sequence>().items;
  Values results = result.is<None>() ? Values{} : call.context.one_or_more(result);
  if (results.size() != models.size()) {
    throw misuse(call,
                 fmt("gives {} results, but output_like has {}", results.size(), models.size()),
                 "give one tensor for each result");
  }
  for (size_t i = 0; i < results.size(); ++i) results[i] = fitted(call, results[i], models[i]);
  return make_sequence(std::move(results));
}

Value defined(const Call& call, const TritonSnippet& snippet) {
  Context& context = call.context;
  if (context.triton == nullptr) return snippet.text;  // Only Python can make a function of it.
  return Foreign{
      context.host.keep(context.triton->define(snippet, *context.scope(), context.host.loc))};
}

Value triton_kernel(Call& call) {
  const Values a = call.bind("triton_source_or_fn args output_like");
  const Call inner = arguments_of(call, a[1]);
  check_output_like(call, a[2]);
  const auto* text = a[0].as<std::string>();
  return run(call, text == nullptr ? a[0] : defined(call, {.text = *text}), inner, a[2]);
}

Value inline_triton(Call& call) {
  const Values a = call.bind("triton_source args output_like");
  if (!a[0].is<std::string>())
    throw misuse(call, fmt("takes its source as a string, not {}", describe(a[0])),
                 "write the Triton code in quotes");
  Call inner = arguments_of(call, a[1]);
  check_output_like(call, a[2]);
  TritonSnippet snippet{
      a[2].is<None>() ? TritonSnippet::Kind::Statements : TritonSnippet::Kind::Expression,
      a[0].get<std::string>()};
  for (size_t i = 0; i < inner.arguments.size(); ++i) snippet.parameters.push_back(to_text(i));
  for (const auto& [name, value] : std::exchange(inner.keywords, {})) {
    snippet.parameters.push_back(name);
    inner.arguments.push_back(value);
  }
  return run(call, defined(call, snippet), inner, a[2]);
}

}  // namespace

void add_triton_builtins(BuiltinTable& table) {
  table.add("dl.triton_kernel", on_device(triton_kernel));
  table.add("dl.inline_triton", on_device(inline_triton));
  table.entries["triton.cdiv"] = table.entries.at("deuteron.language.cdiv");
  table.entries["triton.next_power_of_2"] = table.entries.at("deuteron.language.next_power_of_2");
  add_triton_launch_builtins(table);
}

}  // namespace deuteron::frontend
