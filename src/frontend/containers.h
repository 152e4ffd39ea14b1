// Tuples, lists, dicts and strings. Their lengths and keys are known at compile time.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string_view>

#include "frontend/context.h"

namespace deuteron::frontend {

inline bool is_container(const Value& value) {
  return value.is<Sequence>() || value.is<std::string>() || value.is<Message>();
}

inline bool is_iterator(const Value& value) {
  return value.is<Sequence>() && value.get<Sequence>().is_iterator;
}

/// Refuses a container of `count` times `each` items or characters, if that is too many.
void check_length(const Context& context, int64_t count, int64_t each = 1);

/// The number of values within `value`. Refuses too many, and too deep a nest of them.
int64_t weight_of(const Context& context, const Value& value);

/// What a loop over `value` yields: as `Context::items`, and the characters of a string.
Values items_of(Context& context, const Value& value);

/// A binary operator, of which an operand is a container.
Value combine_containers(Context& context, std::string_view op, const Value& a, const Value& b);

/// `a == b`.
Value sequences_equal(Context& context, const Sequence& a, const Sequence& b);

/// `item in container`.
Value contains(Context& context, const Value& container, const Value& item);

/// `a < b` or `a <= b`, of two strings or two sequences.
Value precedes(Context& context, const Value& a, const Value& b, bool or_equal);

Value container_item(Context& context, const Value& container, const Value& index);
void set_container_item(Context& context, const Value& container, const Value& index,
                        const Value& item);

/// Removes an item from a list or a dict, and gives it.
Value remove_item(Context& context, const Value& container, const Value& index);

/// The place of a key of a dict, or of a field of a named tuple.
std::optional<size_t> find_key(Context& context, const Sequence& sequence, const Value& key);

/// The items of a list or a dict that is about to take in `added`.
Values& mutable_items(Context& context, const Value& container, const Value& added = {});

/// Sets an item of a dict, or an attribute of an instance.
void set_entry(Context& context, const Value& container, const Value& key, const Value& item);

/// A set is a tuple of distinct constants.
Value make_set(Context& context, const Values& items);

/// The entries of a dict with string keys.
Keywords keywords_of(Context& context, const Value& dict);

/// Adds the entries of a dict, or a sequence of pairs.
void update_dict(Context& context, const Value& dict, const Value& entries);

/// The contents of lists, dicts and instances, to be put back when an attempt is undone.
class Contents {
 public:
  void save(const Value& value);
  void restore() const;

 private:
  std::map<std::shared_ptr<Values>, Values> saved_;
};

}  // namespace deuteron::frontend
