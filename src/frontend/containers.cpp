#include "frontend/containers.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "frontend/arithmetic.h"
#include "frontend/budget.h"
#include "frontend/operators.h"
#include "frontend/special_methods.h"
#include "frontend/strings.h"

namespace deuteron::frontend {
namespace {

using Kind = Sequence::Kind;

constexpr int64_t kMaxLength = 65536;
constexpr int kMaxNesting = 32;

bool is_text(const Value& value) { return value.is<std::string>() || value.is<Message>(); }
bool is_dict(const Value& value) {
  return value.is<Sequence>() && value.get<Sequence>().kind == Kind::Dict;
}

/// One string for each code point.
Values characters_of(const std::string& text) {
  std::vector<std::string> characters;
  for (const char byte : text) {
    if (characters.empty() || (byte & 0xC0) != 0x80) characters.emplace_back();
    characters.back() += byte;
  }
  return {characters.begin(), characters.end()};
}

/// `items`, in a container of the same class as `like`.
Value rebuild(Context& context, const Value& like, Values items) {
  if (const auto* sequence = like.as<Sequence>()) {
    return make_sequence(std::move(items), sequence->kind, context.host.region);
  }
  return join(items, "", [](const Value& item) { return item.get<std::string>(); });
}

Value repeat(Context& context, const Value& container, const Value& times) {
  const Values once = items_of(context, container);
  const int64_t count = context.static_int(times, "the number of repetitions");
  check_length(context, count, std::ssize(once));
  Values items;
  for (int64_t i = 0; i < count && !once.empty(); ++i) {
    items.insert(items.end(), once.begin(), once.end());
  }
  return rebuild(context, container, std::move(items));
}

/// Keys that Python takes for equal, such as 1, 1.0 and True, become the same value.
Value canonical_key(Context& context, const Value& key) {
  if (const auto* tuple = key.as<Sequence>(); tuple != nullptr && tuple->kind <= Kind::Size) {
    Values parts;
    for (const Value& part : *tuple->items) parts.push_back(canonical_key(context, part));
    return make_sequence(std::move(parts));
  }
  if (key.is<std::string>() || key.is<DType>() || key.is<None>() || key.is<DeviceName>() ||
      key.is<Builtin>() || key.is<Function>() || key.is<Foreign>()) {
    return key;
  }
  const std::optional<Expr> number = context.try_constant(key);
  if (!number) {
    throw context
        .error(Code::Type,
               fmt("a dict's key must be known at compile time, but this is {}", describe(key)))
        .help("use a string, a constant number, a dtype, or a tuple of these");
  }
  if (number->type != DType::F64) return cast(*number, DType::I64);
  const double value = std::get<double>(number->constant);
  const bool is_whole = std::abs(value) < 0x1p63 && value == std::trunc(value);
  return is_whole ? integer(static_cast<int64_t>(value)) : *number;
}

size_t position_in(Context& context, const Value& container, size_t length, const Value& index) {
  if (is_instance(container))
    context.wrong_type("what has items", "a sequence or a dict", container);
  if (is_dict(container)) {
    if (const auto found = find_key(context, container.get<Sequence>(), index)) return *found;
    throw context.error(Code::Index, fmt("this dict has no key {}", repr(index)))
        .help("test for the key with 'in', or use the method get");
  }
  const auto size = static_cast<int64_t>(length);
  const int64_t at = context.static_int(index, "the index of a tuple or list");
  if (at < -size || at >= size) {
    throw context.error(Code::Index, fmt("the index {} is outside {}", at, describe(container)))
        .help("use an index below its length");
  }
  return at < 0 ? at + size : at;
}

Values slice_items(Context& context, const Values& all, const Slice& slice) {
  const int64_t size = std::ssize(all);
  const int64_t step =
      slice.bounds[2].is<None>() ? 1 : context.static_int(slice.bounds[2], "a step");
  if (step == 0)
    throw context.error(Code::Index, "a slice's step cannot be 0")
        .help("use another step, or leave it out");
  const int64_t lowest = step > 0 ? 0 : -1;
  const auto bound = [&](int i) {
    if (slice.bounds[i].is<None>()) return lowest + ((i == 0) == (step > 0) ? 0 : size);
    const int64_t at = context.static_int(slice.bounds[i], "a bound of a slice");
    return std::clamp(at < 0 ? at + size : at, lowest, lowest + size);
  };
  const int64_t begin = bound(0);
  const int64_t count = *as_int(trip_count(integer(begin), integer(bound(1)), integer(step)));
  Values items;
  for (int64_t i = 0; i < count; ++i) items.push_back(all[begin + i * step]);
  return items;
}

bool holds(const Value& value, const Sequence& list) {
  const auto* sequence = value.as<Sequence>();
  if (sequence == nullptr) return false;
  return sequence->items == list.items ||
         std::any_of(sequence->items->begin(), sequence->items->end(),
                     [&](const Value& item) { return holds(item, list); });
}

int64_t count_items(const Context& context, const Value& value, int depth) {
  if (const auto* text = value.as<std::string>()) return 1 + std::ssize(*text) / 64;
  if (const auto* message = value.as<Message>()) return std::ssize(message->pieces);
  if (const auto* expr = value.as<Expr>()) return 1 + node_count(*expr) / 4;
  const Values* parts = value.is<Sequence>()    ? value.get<Sequence>().items.get()
                        : value.is<Slice>()     ? &value.get<Slice>().bounds
                        : value.is<Builtin>()   ? &value.get<Builtin>().self
                        : value.is<Function>()  ? &value.get<Function>().defaults
                        : value.is<Iteration>() ? &value.get<Iteration>().ends
                                                : nullptr;
  if (parts == nullptr) return 1;
  if (depth == kMaxNesting) {
    throw context.error(Code::Limit, fmt("containers are nested more than {} deep", kMaxNesting))
        .help("keep the items in one flat list");
  }
  int64_t count = 1;
  for (const Value& part : *parts) {
    count += count_items(context, part, depth + 1);
    check_length(context, count);
  }
  return count;
}

Value is_equal(Context& context, const Value& a, const Value& b) {
  return truth(context, compare(context, "==", a, b));
}

}  // namespace

void check_length(const Context& context, int64_t count, int64_t each) {
  if (each == 0 || count <= kMaxLength / each) return;
  throw context.error(Code::Limit, fmt("a container cannot hold more than {} items", kMaxLength))
      .help("keep so much data in a tensor");
}

int64_t weight_of(const Context& context, const Value& value) {
  const int64_t count = count_items(context, value, 0);
  check_length(context, count);
  return count;
}

Values items_of(Context& context, const Value& value) {
  return value.is<std::string>() ? characters_of(value.get<std::string>()) : context.items(value);
}

Value combine_containers(Context& context, std::string_view op, const Value& a, const Value& b) {
  if (op == "%" && a.is<std::string>()) return percent_format(context, a.get<std::string>(), b);
  if (op == "+" && is_text(a) && is_text(b)) {
    Message message;
    append_text(message, a);
    append_text(message, b);
    return simplest_form(message);
  }
  if (op == "|" && is_dict(a) && is_dict(b)) {
    Value merged = make_dict({}, {}, context.host.region);
    update_dict(context, merged, a);
    update_dict(context, merged, b);
    return merged;
  }
  if (!is_dict(a) && !is_dict(b) && !is_instance(a) && !is_instance(b)) {
    if (op == "*") return is_container(a) ? repeat(context, a, b) : repeat(context, b, a);
    if (op == "+" && a.is<Sequence>() && b.is<Sequence>()) {
      Values items = context.items(a);
      for (const Value& item : context.items(b)) items.push_back(item);
      return rebuild(context, a, std::move(items));
    }
  }
  throw context
      .error(Code::Type, fmt("'{}' does not apply to {} and {}", op, describe(a), describe(b)))
      .help("sequences and strings take + and *; for their items, write a comprehension");
}

namespace {

Value is_subset(Context& context, const Sequence& a, const Sequence& b) {
  Value all = boolean(true);
  for (const Value& item : *a.items)
    all = arithmetic(context, OpKind::And, {all, contains(context, b, item)});
  return all;
}

}  // namespace

Value sequences_equal(Context& context, const Sequence& a, const Sequence& b) {
  if (a.is_set != b.is_set || std::max(a.kind, Kind::Size) != std::max(b.kind, Kind::Size) ||
      a.items->size() != b.items->size()) {
    return boolean(false);
  }
  if (a.is_set) return is_subset(context, a, b);
  Value all = boolean(true);
  for (size_t i = 0; i < a.items->size(); ++i) {
    const std::optional<size_t> at = a.kind == Kind::Dict ? find_key(context, b, (*a.keys)[i]) : i;
    if (!at) return boolean(false);
    all =
        arithmetic(context, OpKind::And, {all, is_equal(context, (*a.items)[i], (*b.items)[*at])});
  }
  return all;
}

Value contains(Context& context, const Value& container, const Value& item) {
  if (const auto* text = container.as<std::string>()) {
    if (!item.is<std::string>()) context.wrong_type("what is sought in a string", "a string", item);
    return boolean(text->find(item.get<std::string>()) != std::string::npos);
  }
  if (const auto answer = call_special(context, container, "contains", {item})) {
    return truth(context, *answer);
  }
  Value any = boolean(false);
  for (const Value& other : context.items(container)) {
    any = arithmetic(context, OpKind::Or, {any, is_equal(context, item, other)});
  }
  return any;
}

Value precedes(Context& context, const Value& a, const Value& b, bool or_equal) {
  if (a.is<std::string>() && b.is<std::string>()) {
    const int order = a.get<std::string>().compare(b.get<std::string>());
    return boolean(order < 0 || (or_equal && order == 0));
  }
  const auto is_set = [](const Value& x) { return x.is<Sequence>() && x.get<Sequence>().is_set; };
  if (is_set(a) && is_set(b)) {
    const auto& part = a.get<Sequence>();
    const auto& whole = b.get<Sequence>();
    return or_equal || part.items->size() < whole.items->size() ? is_subset(context, part, whole)
                                                                : Value(boolean(false));
  }
  if (!a.is<Sequence>() || !b.is<Sequence>() || is_dict(a) || is_dict(b) || is_set(a) ||
      is_set(b)) {
    throw context.error(Code::Type, fmt("{} and {} have no order", describe(a), describe(b)))
        .help("compare two numbers, two strings or two tuples");
  }
  const Values left = *a.get<Sequence>().items;
  const Values right = *b.get<Sequence>().items;
  Value holds = boolean(left.size() < right.size() || (or_equal && left.size() == right.size()));
  for (size_t i = std::min(left.size(), right.size()); i-- > 0;) {
    const Value ties = is_equal(context, left[i], right[i]);
    if (same(ties, boolean(true))) continue;
    const Value is_less = truth(context, compare(context, "<", left[i], right[i]));
    holds =
        arithmetic(context, OpKind::Or, {is_less, arithmetic(context, OpKind::And, {ties, holds})});
  }
  return holds;
}

Value container_item(Context& context, const Value& container, const Value& index) {
  if (const auto* slice = index.as<Slice>(); slice != nullptr && !is_dict(container)) {
    return rebuild(context, container, slice_items(context, items_of(context, container), *slice));
  }
  if (const auto* sequence = container.as<Sequence>()) {
    return (*sequence->items)[position_in(context, container, sequence->items->size(), index)];
  }
  const Values items = items_of(context, container);
  return items[position_in(context, container, items.size(), index)];
}

void set_container_item(Context& context, const Value& container, const Value& index,
                        const Value& item) {
  if (is_dict(container)) return set_entry(context, container, index, item);
  Values& items = mutable_items(context, container, item);
  const auto* slice = index.as<Slice>();
  if (slice == nullptr) {
    items[position_in(context, container, items.size(), index)] = item;
    return;
  }
  if (!slice->bounds[2].is<None>())
    context.wrong_type("the step of this slice", "None", slice->bounds[2]);
  Values spliced =
      slice_items(context, items,
                  {{None{}, slice->bounds[0].is<None>() ? integer(0) : slice->bounds[0], None{}}});
  const auto kept = std::ssize(spliced) + std::ssize(slice_items(context, items, *slice));
  for (const Value& added : items_of(context, item)) spliced.push_back(added);
  spliced.insert(spliced.end(), items.begin() + kept, items.end());
  check_length(context, std::ssize(spliced));
  items = std::move(spliced);
}

void set_entry(Context& context, const Value& container, const Value& key, const Value& item) {
  Values& items = mutable_items(context, container, item);
  const Sequence& sequence = container.get<Sequence>();
  if (const std::optional<size_t> found = find_key(context, sequence, key)) {
    items[*found] = item;
    return;
  }
  constexpr int64_t kMaxKeys = 1024;  // Keys are searched one by one.
  if (std::ssize(items) == kMaxKeys) {
    throw context.error(Code::Limit, fmt("a dict cannot have more than {} keys", kMaxKeys))
        .help("keep so much data in a tensor");
  }
  sequence.keys->push_back(key.is_scalar() ? *context.try_constant(key) : key);
  items.push_back(item);
}

Value make_set(Context& context, const Values& items) {
  const Value dict = make_dict({}, {}, context.host.region);
  for (const Value& item : items) set_entry(context, dict, item, None{});
  Sequence set = make_sequence(context.items(dict)).get<Sequence>();
  set.is_set = true;
  return set;
}

Keywords keywords_of(Context& context, const Value& dict) {
  if (!is_dict(dict)) context.wrong_type("what follows **", "a dict", dict);
  Keywords keywords;
  for (const Value& key : context.items(dict)) {
    if (!key.is<std::string>()) context.wrong_type("a keyword", "a string", key);
    keywords.emplace_back(key.get<std::string>(), (*dict.get<Sequence>().items)[keywords.size()]);
  }
  return keywords;
}

Value remove_item(Context& context, const Value& container, const Value& index) {
  Values& items = mutable_items(context, container);
  const auto at = static_cast<ptrdiff_t>(position_in(context, container, items.size(), index));
  Value removed = items[at];
  items.erase(items.begin() + at);
  if (const auto& keys = container.get<Sequence>().keys) keys->erase(keys->begin() + at);
  return removed;
}

std::optional<size_t> find_key(Context& context, const Sequence& sequence, const Value& key) {
  if (sequence.keys == nullptr) return std::nullopt;
  const Value wanted = canonical_key(context, key);
  for (size_t i = 0; i < sequence.keys->size(); ++i) {
    const Value& own = (*sequence.keys)[i];
    if (same(own, wanted)) return i;
    const bool is_canonical =
        own.is<std::string>() || (own.is<Expr>() && own.get<Expr>().type == DType::I64);
    if (!is_canonical && same(canonical_key(context, own), wanted)) return i;
  }
  return std::nullopt;
}

Values& mutable_items(Context& context, const Value& container, const Value& added) {
  const auto* sequence = container.as<Sequence>();
  if (sequence == nullptr || sequence->kind < Kind::List) {
    context.wrong_type("what is changed in place", "a list, a dict or a host tensor", container);
  }
  const char* noun = sequence->kind == Kind::List   ? "list"
                     : sequence->kind == Kind::Dict ? "dict"
                                                    : "class's instance";
  if (sequence->region != context.host.region) {
    throw context.error(Code::Unsupported, fmt("this {} cannot be changed here", noun))
        .help(fmt("a {} may change only in the run-time loop or branch that made it; build a new "
                  "one",
                  noun));
  }
  if (holds(added, *sequence)) {
    throw context.error(Code::Unsupported, fmt("a {} cannot hold itself", noun))
        .help("put a copy in it");
  }
  check_length(context, std::ssize(*sequence->items));
  return *sequence->items;
}

void update_dict(Context& context, const Value& dict, const Value& entries) {
  for (const Value& entry : context.items(entries)) {
    const Values pair = is_dict(entries) ? Values{entry, container_item(context, entries, entry)}
                                         : context.items(entry);
    if (pair.size() != 2) context.wrong_type("an entry of a dict", "a key and a value", entry);
    set_container_item(context, dict, pair[0], pair[1]);
  }
}

void Contents::save(const Value& value) {
  const auto* sequence = value.as<Sequence>();
  if (sequence == nullptr || !saved_.emplace(sequence->items, *sequence->items).second) return;
  if (sequence->keys != nullptr) saved_.emplace(sequence->keys, *sequence->keys);
  for (const Value& item : *sequence->items) save(item);
}

void Contents::restore() const {
  for (const auto& [place, items] : saved_) *place = items;
}

}  // namespace deuteron::frontend
