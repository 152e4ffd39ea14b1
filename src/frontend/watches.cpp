#include "frontend/watches.h"

#include <algorithm>
#include <map>
#include <set>
#include <tuple>
#include <utility>

#include "frontend/host.h"

namespace deuteron::frontend {
namespace {

using Subject = std::tuple<std::string, int64_t, std::string>;

std::vector<plan::Block*> blocks_in(plan::Statement& statement) {
  if (auto* loop = std::get_if<plan::For>(&statement.action)) return {&loop->body};
  if (auto* loop = std::get_if<plan::While>(&statement.action)) return {&loop->body};
  if (auto* branch = std::get_if<plan::If>(&statement.action))
    return {&branch->then_body, &branch->else_body};
  return {};
}

/// The first at or under `statement`, or null.
const plan::Statement* call_back_in(plan::Statement& statement) {
  if (const auto* callback = std::get_if<plan::Callback>(&statement.action))
    return is_watch(*callback) ? nullptr : &statement;
  for (plan::Block* block : blocks_in(statement)) {
    for (plan::Statement& inner : *block) {
      if (const plan::Statement* found = call_back_in(inner)) return found;
    }
  }
  return nullptr;
}

/// `checked` has what was watched since the latest call back, if there has been one.
void prune(plan::Block& block, std::optional<std::set<Subject>> checked,
           std::map<Subject, plan::Statement>& kept) {
  for (plan::Statement& statement : std::exchange(block, {})) {
    const auto* callback = std::get_if<plan::Callback>(&statement.action);
    if (callback != nullptr && is_watch(*callback)) {
      const Subject subject{callback->expression, callback->operands[0].handle,
                            callback->operands[1].text};
      if (!checked || !checked->insert(subject).second) continue;
      kept.emplace(subject, statement);
    }
    if (call_back_in(statement) != nullptr) checked.emplace();
    for (plan::Block* inner : blocks_in(statement)) prune(*inner, checked, kept);
    block.push_back(std::move(statement));
  }
}

}  // namespace

void expect_call_backs(const Host& host) {
  Assumptions found = host.options.assumptions;
  if (!std::exchange(found.calls_back, true)) throw Recompile{found};
}

void watch(Host& host, std::string_view kind, const Object& owner, const std::string& name,
           const Value& value) {
  using Kind = plan::Result::Kind;
  if (!host.options.assumptions.calls_back || value.is<Builtin>()) return;
  host.emit(plan::Callback{
      std::string(kind),
      {{.kind = Kind::Handle, .handle = owner.handle}, {.kind = Kind::Text, .text = name}}});
}

void settle_watches(plan::Block& body) {
  std::map<Subject, plan::Statement> kept;
  prune(body, std::nullopt, kept);
  if (kept.empty()) return;
  // Whoever cannot run Python refuses the first of these, and should name the cause.
  const Loc cause = call_back_in(*std::ranges::find_if(body, call_back_in))->loc;
  for (auto& entry : kept) body.insert(body.begin(), std::move(entry.second))->loc = cause;
}

}  // namespace deuteron::frontend
