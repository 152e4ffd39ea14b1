// `dl.register_tunable`, and the fragments that say which values it may take.
#include <algorithm>

#include "frontend/arithmetic.h"
#include "frontend/attributes.h"
#include "frontend/builtins.h"
#include "frontend/containers.h"
#include "frontend/operators.h"
#include "frontend/strings.h"

namespace deuteron::frontend {
namespace {

/// The value of a tunable that the config does not name.
Value default_of(Context& context, const Value& fragment) {
  if (const std::optional<Value> value = find_attribute(context, fragment, "default_val"))
    return *value;
  throw context.error(Code::Type, fmt("a tunable needs a fragment, not {}", describe(fragment)))
      .help(
          "use PowerOfTwoFragment, IntegerFragment, EnumFragment or BooleanFragment, from "
          "deuteron.autotuner");
}

/// Of a constant number or a string.
std::optional<plan::Setting> setting_of(const std::optional<Value>& value) {
  if (const auto* text = value ? value->as<std::string>() : nullptr) return *text;
  const Expr* number = value ? value->as<Expr>() : nullptr;
  if (number == nullptr || !is_constant(*number)) return std::nullopt;
  if (number->type == DType::Bool) return as_int(*number) != 0;
  return std::visit([](auto it) { return plan::Setting(it); }, number->constant);
}

/// Both ends, and evenly spaced values or the powers of two between them.
std::vector<plan::Setting> choices_between(int64_t low, int64_t high, bool powers_of_two) {
  constexpr int kSteps = 16;
  std::vector<plan::Setting> choices;
  if (powers_of_two) {
    for (int shift = 0; shift < 63; ++shift) {
      const int64_t power = int64_t{1} << shift;
      if (power >= low && power <= high) choices.emplace_back(power);
    }
  } else if (low <= high) {
    const uint64_t length = static_cast<uint64_t>(high) - static_cast<uint64_t>(low);
    for (uint64_t i = 0; i <= kSteps; ++i) {
      const uint64_t offset = length / kSteps * i + length % kSteps * i / kSteps;
      choices.emplace_back(static_cast<int64_t>(static_cast<uint64_t>(low) + offset));
    }
    choices.erase(std::unique(choices.begin(), choices.end()), choices.end());
  }
  return choices;
}

/// What the tuner may try. Bounds that are known only at run time leave it nothing.
std::vector<plan::Setting> choices_of(Context& context, const Value& fragment) {
  const auto field = [&](const char* name) { return find_attribute(context, fragment, name); };
  for (const char* name : {"search_choices", "choices"}) {
    const std::optional<Value> listed = field(name);
    if (!listed || !listed->is<Sequence>()) continue;
    std::vector<plan::Setting> choices;
    for (const Value& item : context.items(*listed)) {
      if (const auto setting = setting_of(item)) choices.push_back(*setting);
    }
    return choices;
  }
  const auto low = setting_of(field("low"));
  const auto high = setting_of(field("high"));
  if (!low || !high || !holds_alternative<int64_t>(*low) || !holds_alternative<int64_t>(*high))
    return {};
  return choices_between(get<int64_t>(*low), get<int64_t>(*high),
                         setting_of(field("powers_of_two")) == plan::Setting(true));
}

Value range(Call& call, bool powers_of_two) {
  const Values a = call.bind("low high default_val?");
  const Term wanted{&call.context, a[2].is<None>() ? a[0] : a[2]};
  const Term clamped =
      wanted.apply(OpKind::Min, {&call.context, a[1]}).apply(OpKind::Max, {&call.context, a[0]});
  return make_record({{"low", a[0]},
                      {"high", a[1]},
                      {"default_val", clamped.value},
                      {"powers_of_two", boolean(powers_of_two)}});
}

Value register_tunable(Call& call) {
  Context& context = call.context;
  const Values a = call.bind("name fragment");
  const Value fallback = default_of(context, a[1]);
  const std::string name = static_text(context, a[0]);
  context.host.plan.tunable_choices[name] = choices_of(context, a[1]);
  const auto found = context.host.options.tunables.find(name);
  if (found == context.host.options.tunables.end()) {
    if (!fallback.is_scalar()) return fallback;
    const std::optional<Expr> known = context.try_constant(fallback);
    const Expr constant =
        known ? *known : integer(context.static_int(fallback, "what is specialised"));
    context.host.plan.tunable_defaults[name] = constant;
    return constant;
  }
  const Object& chosen = found->second;
  if (chosen.kind >= Object::Kind::Bool && chosen.kind <= Object::Kind::Float) {
    return context.host.scalar_input(chosen, name);
  }
  if (chosen.kind == Object::Kind::Text && find_attribute(context, a[1], "choices"))
    return chosen.text;
  throw context.error(Code::Config, fmt("the config's '{}' is no number", name))
      .help("give it one of the fragment's values");
}

}  // namespace

void add_tunable_builtins(BuiltinTable& table) {
  table.add("dl.register_tunable", register_tunable);
  table.add("deuteron.autotuner.PowerOfTwoFragment", [](Call& call) { return range(call, true); });
  table.add("deuteron.autotuner.IntegerFragment", [](Call& call) { return range(call, false); });
  table.add("deuteron.autotuner.EnumFragment", [](Call& call) {
    const Values a = call.bind("choices search_choices?");
    return make_record({{"choices", a[0]},
                        {"search_choices", a[1]},
                        {"default_val", container_item(call.context, a[0], integer(0))}});
  });
  table.add("deuteron.autotuner.BooleanFragment", [](Call& call) {
    call.bind("");
    return make_record({{"search_choices", make_sequence({boolean(false), boolean(true)})},
                        {"default_val", boolean(false)}});
  });
}

}  // namespace deuteron::frontend
