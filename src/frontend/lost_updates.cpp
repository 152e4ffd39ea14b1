#include "frontend/lost_updates.h"

#include <utility>

namespace deuteron::frontend {
namespace {

/// Whether `statement` is `name += ...`, or a chain such as `name.mul_(2).add_(1)`.
bool changes(const Node& statement, const std::string& name) {
  if (statement.kind != Syntax::Update && statement.kind != Syntax::Expression) return false;
  const Node* target = &statement[0];
  while (target->kind == Syntax::Call && (*target)[0].kind == Syntax::Attribute &&
         (*target)[0].text.ends_with('_')) {
    target = &(*target)[0][0];
  }
  return target->kind == Syntax::Name && target->text == name &&
         (statement.kind == Syntax::Update || target != &statement[0]);
}

/// Whether `node` mentions `name` other than to change it. Notes a change in `change`.
bool uses(const Node& node, const std::string& name, const Node*& change) {
  if (changes(node, name)) {
    change = &node;
    return false;
  }
  if (node.kind == Syntax::Name) return node.text == name;
  for (const Node& child : node.children) {
    if (uses(child, name, change)) return true;
  }
  return false;
}

}  // namespace

void warn_of_lost_update(Context& context, const Node& body, const std::string& name,
                         const Value& value) {
  if (!value.is<Tensor>() || value.is_scalar() || body.kind != Syntax::Block) return;
  for (size_t i = body.children.size(); i-- > 0;) {
    const Node* change = nullptr;
    if (uses(body[i], name, change)) return;
    if (change == nullptr) continue;
    const Loc outer = std::exchange(context.host.loc, change->loc);
    context.host.warn("LostUpdate",
                      fmt("this only rebinds '{}', which is not read again: device tensors are "
                          "immutable, so return the result or assign it to its place",
                          name));
    context.host.loc = outer;
    return;
  }
}

}  // namespace deuteron::frontend
