// Python's functions of sequences, and the methods of tuples, lists and dicts.
#include <algorithm>
#include <span>
#include <utility>

#include "frontend/arithmetic.h"
#include "frontend/budget.h"
#include "frontend/builtins_python.h"
#include "frontend/containers.h"
#include "frontend/operators.h"
#include "frontend/special_methods.h"
#include "frontend/strings.h"

namespace deuteron::frontend {
namespace {

using Kind = Sequence::Kind;

Value iterator_of(const Call& call, Values items) {
  return make_iterator(std::move(items), call.context.host.region);
}

bool is_so(Context& context, const Value& condition, std::string_view what) {
  return context.static_bool(truth(context, condition), what);
}

Value length(Call& call) {
  Context& context = call.context;
  const Value value = call.bind("object")[0];
  if (is_instance(value)) {
    if (const auto answer = call_special(context, value, "len")) return *answer;
  } else if (const auto* sequence = value.as<Sequence>()) {
    return integer(std::ssize(*sequence->items));
  }
  if (value.is<Tensor>() || value.is<HostTensor>()) {
    Call size{context, "Tensor.size", {value, integer(0)}};
    return invoke(size);
  }
  if (const auto* tile = value.as<Tile>()) return context.size_of(tile->range.axis);
  const auto* range = value.as<Iteration>();
  if (range == nullptr || range->kind != Iteration::Kind::Range) {
    return integer(std::ssize(items_of(context, value)));
  }
  const auto bound = [&](const Values& bounds) { return context.host_int(bounds[0], "a bound"); };
  if (context.static_int(range->steps[0], "the step") == 0) {
    throw context.error(Code::Loop, "a range's step cannot be 0")
        .help("use another step, or leave it out");
  }
  return context.host.resolve(
      trip_count(bound(range->begins), bound(range->ends), bound(range->steps)));
}

/// The places that hold one iterator take its items in turn, as in `zip(it, it)`.
Values column_of(Context& context, const Values& sequences, size_t place) {
  Values items = items_of(context, sequences[place]);
  if (!is_iterator(sequences[place])) return items;
  const auto is_shared = [&](const Value& other) {
    return is_iterator(other) &&
           other.get<Sequence>().items == sequences[place].get<Sequence>().items;
  };
  const auto turn = std::ranges::count_if(std::span(sequences).first(place), is_shared);
  const auto turns = std::ranges::count_if(sequences, is_shared);
  Values column;
  for (auto i = turn; i < std::ssize(items); i += turns) column.push_back(items[i]);
  return column;
}

std::vector<Values> rows_of(Context& context, const Values& sequences, bool is_strict) {
  std::vector<Values> columns;
  for (size_t i = 0; i < sequences.size(); ++i) columns.push_back(column_of(context, sequences, i));
  size_t count = columns.empty() ? 0 : columns[0].size();
  for (const Values& column : columns) {
    if (is_strict && column.size() != count) {
      throw context.error(Code::Argument, "the sequences of this zip differ in length")
          .help("give them one length, or drop strict=True");
    }
    count = std::min(count, column.size());
    check_length(context, std::ssize(column), std::ssize(columns));
  }
  std::vector<Values> rows(count);
  for (size_t i = 0; i < count; ++i) {
    for (const Values& column : columns) rows[i].push_back(column[i]);
  }
  return rows;
}

Value tuples_of(const Call& call, const std::vector<Values>& rows) {
  Values tuples;
  for (const Values& row : rows) tuples.push_back(make_sequence(row));
  return iterator_of(call, tuples);
}

Value zip(Call& call) {
  const Values sequences = std::exchange(call.arguments, {});
  const bool is_strict = call.context.static_bool(call.bind("* strict?")[0], "strict");
  return tuples_of(call, rows_of(call.context, sequences, is_strict));
}

Value enumerate(Call& call) {
  const Values a = call.bind("iterable start?");
  std::vector<Values> rows;
  for (const Value& item : items_of(call.context, a[0])) {
    const Value number = integer(std::ssize(rows));
    rows.push_back({a[1].is<None>() ? number : binary(call.context, "+", a[1], number), item});
  }
  return tuples_of(call, rows);
}

Value map_items(Call& call) {
  const Values all = call.arguments;
  call.arguments.resize(std::min<size_t>(all.size(), 2));
  const Values a = call.bind("function iterable");
  Values results;
  for (const Values& row : rows_of(call.context, {all.begin() + 1, all.end()}, false)) {
    results.push_back(call.context.call(a[0], row, {}));
  }
  return iterator_of(call, results);
}

Value filter_items(Call& call) {
  const Values a = call.bind("function iterable");
  Values kept;
  for (const Value& item : items_of(call.context, a[1])) {
    const Value verdict = a[0].is<None>() ? item : call.context.call(a[0], {item}, {});
    if (is_so(call.context, verdict, "a filter's condition")) kept.push_back(item);
  }
  return iterator_of(call, kept);
}

Values sorted(Context& context, const Values& items, const Value& key, bool is_reversed) {
  // By insertion, which unlike std::sort needs no consistent order: NaN has none.
  std::vector<std::pair<Value, Value>> order;
  for (const Value& item : items) {
    const Value own = key.is<None>() ? item : context.call(key, {item}, {});
    size_t low = 0;
    for (size_t high = order.size(); low < high;) {
      const size_t middle = (low + high) / 2;
      const Value earlier = compare(context, is_reversed ? ">" : "<", own, order[middle].first);
      is_so(context, earlier, "the order of what is sorted") ? high = middle : low = middle + 1;
    }
    order.emplace(order.begin() + static_cast<ptrdiff_t>(low), own, item);
    check_length(context, std::ssize(order), 64);
  }
  Values result;
  for (const auto& entry : order) result.push_back(entry.second);
  return result;
}

Value sorted_list(Call& call) {
  const Values a = call.bind("iterable * key? reverse?");
  return make_sequence(sorted(call.context, items_of(call.context, a[0]), a[1],
                              call.context.static_bool(a[2], "reverse")),
                       Kind::List, call.context.host.region);
}

/// Combines `items` from the left.
Value fold_items(Context& context, const Values& items, OpKind kind, Value result) {
  for (const Value& item : items)
    result = shortened(context, arithmetic(context, kind, {result, item}));
  return result;
}

Value extremum(Call& call, OpKind kind) {
  Context& context = call.context;
  if (call.arguments.size() > 1) call.pack(0);
  const Values a = call.bind("iterable * key? default?");
  const Values items = items_of(context, a[0]);
  if (items.empty()) {
    const auto is_default = [](const auto& keyword) { return keyword.first == "default"; };
    if (std::any_of(call.keywords.begin(), call.keywords.end(), is_default)) return a[2];
    throw context.error(Code::Argument, "this sequence is empty").help("pass default=");
  }
  if (!a[1].is<None>() || is_container(items[0])) {
    return sorted(context, items, a[1], kind == OpKind::Max)[0];
  }
  // Python compares the numbers, so an int must not wrap into the dtype of a tensor.
  const auto is_too_narrow = [&](const Value& x) {
    return x.is<Tensor>() && std::ranges::any_of(items, [&](const Value& other) {
             return would_wrap(other, x.get<Tensor>().dtype());
           });
  };
  Values operands;
  for (const Value& x : items)
    operands.push_back(is_too_narrow(x) ? context.tensor(x, DType::I64) : x);
  return fold_items(context, {operands.begin() + 1, operands.end()}, kind, operands[0]);
}

Value fold_truth(Call& call, OpKind kind) {
  Values flags = items_of(call.context, call.bind("iterable")[0]);
  for (Value& flag : flags) flag = truth(call.context, flag);
  return fold_items(call.context, flags, kind, boolean(kind == OpKind::And));
}

Value sum(Call& call) {
  const Values a = call.bind("iterable start?");
  Value total = a[1].is<None>() ? integer(0) : a[1];
  for (const Value& item : call.context.items(a[0])) {
    total = shortened(call.context, binary(call.context, "+", total, item));
    if (total.is<Sequence>()) check_length(call.context, weight_of(call.context, total), 64);
  }
  return total;
}

/// Every intermediate result. A `function` of None adds.
Values accumulate(Context& context, const Value& function, const Value& iterable,
                  const Value& initial) {
  Values results = initial.is<None>() ? Values{} : Values{initial};
  for (const Value& item : items_of(context, iterable)) {
    results.push_back(results.empty()       ? item
                      : function.is<None>() ? binary(context, "+", results.back(), item)
                                            : context.call(function, {results.back(), item}, {}));
    results.back() = shortened(context, results.back());
  }
  return results;
}

Value product(Call& call) {
  Context& context = call.context;
  const Value once = make_sequence(std::exchange(call.arguments, {}));
  const Value repeat = call.bind("* repeat?")[0];
  std::vector<Values> rows(1);
  for (const Value& factor :
       context.items(repeat.is<None>() ? once : binary(context, "*", once, repeat))) {
    const Values items = items_of(context, factor);
    std::vector<Values> longer;
    for (const Values& row : rows) {
      check_length(context, std::ssize(rows) * std::ssize(items), std::ssize(row) + 1);
      check_length(context, std::ssize(row), 1024);
      for (const Value& item : items) longer.emplace_back(row).push_back(item);
    }
    rows = std::move(longer);
  }
  return tuples_of(call, rows);
}

Value chain(const Call& call, const Values& sequences) {
  Values all;
  for (const Value& sequence : sequences) {
    for (const Value& item : items_of(call.context, sequence)) all.push_back(item);
    check_length(call.context, std::ssize(all));
  }
  return iterator_of(call, all);
}

Value next(Call& call) {
  const Values a = call.bind("iterator default?");
  if (!mutable_items(call.context, a[0]).empty())
    return remove_item(call.context, a[0], integer(0));
  if (call.arguments.size() > 1) return a[1];
  throw call.context.error(Code::Argument, "this iterator has no more items")
      .help("pass a default");
}

Value dict_from(Call& call) {
  Value dict = make_dict({}, {}, call.context.host.region);
  const Keywords keywords = std::exchange(call.keywords, {});
  const Value entries = call.bind("iterable?")[0];
  if (!entries.is<None>()) update_dict(call.context, dict, entries);
  update_dict(call.context, dict, make_dict(keywords));
  return dict;
}

void add_constructors(BuiltinTable& table) {
  const auto add_class = [&](std::string_view name, Kind kind) {
    table.add(name, [kind](Call& call) {
      const Value from = call.bind("iterable?")[0];
      return make_sequence(from.is<None>() ? Values{} : items_of(call.context, from), kind,
                           call.context.host.region);
    });
  };
  add_class("builtins.tuple", Kind::Tuple);
  add_class("builtins.list list.copy", Kind::List);
  add_class("torch.Size", Kind::Size);
  table.add("builtins.dict dict.copy", dict_from);
  table.add("builtins.set builtins.frozenset", [](Call& call) {
    const Value from = call.bind("iterable?")[0];
    return make_set(call.context, from.is<None>() ? Values{} : items_of(call.context, from));
  });
  table.add("builtins.range",
            [](Call& call) { return make_range(call.context, call.bind("start stop? step?")); });
  table.add("builtins.slice", [](Call& call) {
    if (call.arguments.size() == 1) call.arguments.insert(call.arguments.begin(), None{});
    return Slice{call.bind("start stop step?")};
  });
}

void add_iterators(BuiltinTable& table) {
  table.add("builtins.zip", zip);
  table.add("builtins.enumerate", enumerate);
  table.add("builtins.map", map_items);
  table.add("builtins.filter", filter_items);
  table.add("builtins.sorted", sorted_list);
  table.add("builtins.next", next);
  table.add("builtins.iter", [](Call& call) {
    const Value from = call.bind("iterable")[0];
    return is_iterator(from) ? from : iterator_of(call, items_of(call.context, from));
  });
  table.add("builtins.reversed", [](Call& call) {
    const Values items = items_of(call.context, call.bind("sequence")[0]);
    return iterator_of(call, {items.rbegin(), items.rend()});
  });
  table.add("itertools.product", product);
  table.add("itertools.chain", [](Call& call) { return chain(call, call.arguments); });
  table.add("itertools.chain.from_iterable",
            [](Call& call) { return chain(call, call.context.items(call.bind("iterable")[0])); });
  table.add("itertools.pairwise", [](Call& call) {
    const Values items = items_of(call.context, call.bind("iterable")[0]);
    std::vector<Values> rows;
    for (size_t i = 1; i < items.size(); ++i) rows.push_back({items[i - 1], items[i]});
    return tuples_of(call, rows);
  });
  table.add("itertools.accumulate", [](Call& call) {
    const Values a = call.bind("iterable func? * initial?");
    return iterator_of(call, accumulate(call.context, a[1], a[0], a[2]));
  });
}

void add_folds(BuiltinTable& table) {
  table.add("builtins.len", length);
  table.add("builtins.min", [](Call& call) { return extremum(call, OpKind::Min); });
  table.add("builtins.max", [](Call& call) { return extremum(call, OpKind::Max); });
  table.add("builtins.sum", sum);
  table.add("builtins.all", [](Call& call) { return fold_truth(call, OpKind::And); });
  table.add("builtins.any", [](Call& call) { return fold_truth(call, OpKind::Or); });
  table.add("math.prod Size.numel", [](Call& call) {
    const Values a = call.bind("iterable * start?");
    return fold_items(call.context, call.context.items(a[0]), OpKind::Mul,
                      a[1].is<None>() ? integer(1) : a[1]);
  });
  table.add("functools.reduce", [](Call& call) {
    const Values a = call.bind("function iterable initial?");
    const Values results = accumulate(call.context, a[0], a[1], a[2]);
    if (!results.empty()) return results.back();
    throw call.context.error(Code::Argument, "this sequence is empty")
        .help("pass an initial value");
  });
}

Value index_in(Call& call) {
  const Values a = call.bind("self value");
  const Values items = call.context.items(a[0]);
  for (size_t i = 0; i < items.size(); ++i) {
    if (is_so(call.context, compare(call.context, "==", items[i], a[1]), "what is sought")) {
      return integer(static_cast<int64_t>(i));
    }
  }
  throw call.context.error(Code::Index, fmt("{} is not in this sequence", repr(a[1])))
      .help("test for it with 'in'");
}

/// A copy of a named tuple or an instance, with some fields changed.
Value replace_fields(Call& call) {
  const Keywords changes = std::exchange(call.keywords, {});
  const Value old = call.bind("self")[0];
  if (!old.is<Sequence>() || old.get<Sequence>().keys == nullptr) {
    call.context.wrong_type("what is copied", "a named tuple, or a dataclass made in the kernel",
                            old);
  }
  Sequence copy = old.get<Sequence>();
  copy.items = std::make_shared<Values>(*copy.items);
  copy.keys = std::make_shared<Values>(*copy.keys);
  copy.region = call.context.host.region;
  for (const auto& [name, value] : changes) {
    const std::optional<size_t> field = find_key(call.context, copy, name);
    if (!field) {
      throw call.context.error(Code::Argument, fmt("there is no field '{}'", name))
          .help(fmt("the fields are {}", repr(make_sequence(*copy.keys))));
    }
    (*copy.items)[*field] = value;
  }
  return copy;
}

void add_tuple_methods(BuiltinTable& table) {
  table.add("tuple.index Size.index list.index", index_in);
  table.add("tuple.count Size.count list.count", [](Call& call) {
    const Values a = call.bind("self value");
    Values flags = call.context.items(a[0]);
    for (Value& flag : flags) flag = truth(call.context, compare(call.context, "==", flag, a[1]));
    return fold_items(call.context, flags, OpKind::Add, integer(0));
  });
  table.add("tuple._replace", replace_fields);
  table.add("tuple._asdict", [](Call& call) {
    const Sequence self = call.bind("self")[0].get<Sequence>();
    if (self.keys == nullptr) call.context.wrong_type("this", "a named tuple", self);
    return make_dict(*self.keys, *self.items, call.context.host.region);
  });
}

void add_list_methods(BuiltinTable& table) {
  // `change` takes the arguments, of which the list comes first.
  const auto add = [&](std::string_view name, const char* signature, auto change) {
    table.add(name, [=](Call& call) {
      change(call, call.bind(signature));
      return None{};
    });
  };
  const auto splice = [](const Call& call, const Value& list, const Value& at, const Value& items) {
    set_container_item(call.context, list, Slice{{at, at, None{}}}, items);
  };
  add("list.append", "self item",
      [](Call& call, const Values& a) { mutable_items(call.context, a[0], a[1]).push_back(a[1]); });
  add("list.extend", "self iterable",
      [=](Call& call, const Values& a) { splice(call, a[0], integer(INT32_MAX), a[1]); });
  add("list.insert", "self index item",
      [=](Call& call, const Values& a) { splice(call, a[0], a[1], make_sequence({a[2]})); });
  add("list.remove", "self value",
      [](Call& call, const Values& a) { remove_item(call.context, a[0], index_in(call)); });
  add("list.reverse", "self", [](Call& call, const Values& a) {
    Values& items = mutable_items(call.context, a[0]);
    std::reverse(items.begin(), items.end());
  });
  add("list.sort", "self * key? reverse?", [](Call& call, const Values& a) {
    const Values items = call.context.items(sorted_list(call));
    mutable_items(call.context, a[0]) = items;
  });
  add("list.clear dict.clear", "self", [](Call& call, const Values& a) {
    mutable_items(call.context, a[0]).clear();
    if (const auto& keys = a[0].get<Sequence>().keys) keys->clear();
  });
  table.add("list.pop", [](Call& call) {
    const Values a = call.bind("self index?");
    return remove_item(call.context, a[0], a[1].is<None>() ? integer(-1) : a[1]);
  });
}

void add_dict_methods(BuiltinTable& table) {
  const auto has_key = [](const Call& call, const Values& a) {
    return find_key(call.context, a[0].get<Sequence>(), a[1]).has_value();
  };
  table.add("dict.keys", [](Call& call) {
    return make_set(call.context, call.context.items(call.bind("self")[0]));
  });
  table.add("dict.values",
            [](Call& call) { return make_sequence(*call.bind("self")[0].get<Sequence>().items); });
  table.add("dict.items", [](Call& call) {
    const Value self = call.bind("self")[0];
    return make_sequence(call.context.items(tuples_of(
        call, rows_of(call.context, {self, make_sequence(*self.get<Sequence>().items)}, true))));
  });
  table.add("dict.get", [=](Call& call) {
    const Values a = call.bind("self key default?");
    return has_key(call, a) ? container_item(call.context, a[0], a[1]) : a[2];
  });
  table.add("dict.pop", [=](Call& call) {
    const Values a = call.bind("self key default?");
    return has_key(call, a) || call.arguments.size() < 3 ? remove_item(call.context, a[0], a[1])
                                                         : a[2];
  });
  table.add("dict.setdefault", [=](Call& call) {
    const Values a = call.bind("self key default?");
    if (!has_key(call, a)) set_entry(call.context, a[0], a[1], a[2]);
    return container_item(call.context, a[0], a[1]);
  });
  table.add("dict.update", [](Call& call) {
    const Value self = call.arguments[0];
    call.arguments.erase(call.arguments.begin());
    update_dict(call.context, self, dict_from(call));
    return None{};
  });
}

}  // namespace

void add_collection_builtins(BuiltinTable& table) {
  add_constructors(table);
  add_iterators(table);
  add_folds(table);
  add_tuple_methods(table);
  add_list_methods(table);
  add_dict_methods(table);
  add_string_methods(table);
}

}  // namespace deuteron::frontend
