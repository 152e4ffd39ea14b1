#include "ir/printer.h"

#include <algorithm>
#include <set>
#include <unordered_map>
#include <unordered_set>

#include "ir/rewrite.h"
#include "ir/spelling.h"
#include "ir/views.h"

namespace deuteron::ir {
namespace {

bool is_digit(char c) { return c >= '0' && c <= '9'; }

/// The nearest word to `name` that the parser reads as a plain name.
std::string word_for(std::string name) {
  for (char& c : name) {
    if (!is_digit(c) && (c < 'a' || c > 'z') && (c < 'A' || c > 'Z')) c = '_';
  }
  if (name.empty() || name == "_") return "unnamed";
  const bool is_literal = name == "true" || name == "false" || name == "inf" || name == "nan";
  return is_literal || is_digit(name[0]) ? "_" + name : name;
}

std::string spell_float(double value) {
  const std::string text = deuteron::to_text(value);
  return text.find_first_of(".en") == std::string::npos ? text + ".0" : text;
}

std::string spell_string(const std::string& text) {
  if (word_for(text) == text) return text;
  std::string quoted = "\"";
  for (const char c : text) {
    if (c == '"' || c == '\\' || c == '\n') quoted += '\\';
    quoted += c == '\n' ? 'n' : c;
  }
  return quoted + '"';
}

template <typename NameAxis>
std::string spell_type(const Type& type, NameAxis name_axis) {
  return to_text(type.dtype) +
         (type.is_scalar() ? "" : fmt("[{}]", join(type.axes, ", ", name_axis))) +
         (type.layout ? to_text(*type.layout) : "");
}

/// Names in order of first sight: `x`, `x.1`, `x.2`. Numbers stand in for a missing name.
class Names {
 public:
  const std::string& of(const void* object, const std::string& stem) {
    const auto [entry, is_new] = names_.try_emplace(object);
    if (is_new) {
      const int seen = counts_[stem]++;
      entry->second = stem.empty() ? fmt("{}", seen) : seen == 0 ? stem : fmt("{}.{}", stem, seen);
    }
    return entry->second;
  }

 private:
  std::unordered_map<const void*, std::string> names_;
  std::unordered_map<std::string, int> counts_;
};

template <typename T>
const T* find_attribute(const Op* op, std::string_view name) {
  const auto found = op->attrs.find(name);
  return found == op->attrs.end() ? nullptr : std::get_if<T>(&found->second);
}

// A malformed op is printed in the generic form, which assumes nothing.

bool has_indices(const Op* op, size_t rank) {
  const auto* dims = find_attribute<Ints>(op, "dims");
  const auto* steps = find_attribute<Ints>(op, "steps");
  return dims && steps && dims->size() == rank && steps->size() == rank;
}

bool has_access_form(const Op* op) {
  const auto* tensor = find_attribute<Tensor*>(op, "tensor");
  if (!is_access(op->kind) || !tensor) return false;
  const size_t rank = (*tensor)->sizes.size();
  if (!has_indices(op, rank)) return false;
  if (op->kind != OpKind::Load) return op->operands.size() > rank + 1;
  return op->operands.size() == rank + 1 && op->results.size() == 1;
}

bool has_extract_form(const Op* op) {
  return op->kind == OpKind::Extract && !op->operands.empty() && op->results.size() == 1 &&
         has_indices(op, op->operands.size() - 1);
}

bool has_loop_form(const Op* op) {
  const auto* axes = find_attribute<std::vector<Axis*>>(op, "axes");
  const auto* steps = find_attribute<Ints>(op, "steps");
  return (op->kind == OpKind::For || op->kind == OpKind::Parallel) && axes && steps &&
         axes->size() == steps->size() && op->operands.size() >= 2 * axes->size() &&
         op->regions.size() == 1 && op->regions[0].args.size() == op->operands.size();
}

class Printer {
 public:
  explicit Printer(const Kernel& kernel) : kernel_(kernel) {}

  std::string print() {
    text_ = fmt("kernel {}{}{}\n", word_for(kernel_.name),
                kernel_.index_dtype == DType::I32 ? "" : fmt(" index={}", kernel_.index_dtype),
                kernel_.fast_math ? " fast_math" : "");
    for (const Axis* axis : kernel_.axes) name(axis);
    for (const Value* scalar : kernel_.scalars) name(scalar);
    for (const Axis* axis : kernel_.axes) declare(*axis);
    for (const Value* scalar : kernel_.scalars) {
      text_ += fmt("scalar {}{}{}\n", typed(scalar), option("multiple_of", scalar->multiple_of, 1),
                   option("hint", scalar->hint, 0));
    }
    for (size_t i = 0; i < kernel_.tensors.size(); ++i) {
      declare(*kernel_.tensors[i], static_cast<int>(i));
    }
    if (kernel_.root != nullptr) {
      for_each_use(kernel_.root, [&](Value*& use) { used_.insert(use); });
      print(kernel_.root, "");
    }
    return std::move(text_);
  }

 private:
  static std::string option(std::string_view key, int64_t value, int64_t usual) {
    return value == usual ? "" : fmt(" {}={}", key, value);
  }

  void declare(const Axis& axis) {
    text_ += fmt("axis {}{}{}{}{}{}{}{}{}\n", name(&axis), option("block", axis.block, 0),
                 option("tunable", axis.tunable, -1), option("min_block", axis.min_block, 1),
                 option("max_block", axis.max_block, 0), option("size_hint", axis.size_hint, 0),
                 axis.observable ? " observable" : "",
                 axis.factors.empty() ? "" : " factors=" + spell(axis.factors),
                 axis.length == nullptr ? "" : " length=" + name(axis.length));
  }

  void declare(const Tensor& tensor, int place) {
    const auto usual = row_major_strides(tensor.sizes);
    const bool is_usual =
        usual && std::equal(usual->begin(), usual->end(), tensor.strides.begin(),
                            tensor.strides.end(), [&](int64_t stride, const Value* given) {
                              return given->as_int() == stride &&
                                     given->dtype() == kernel_.index_dtype;
                            });
    text_ += fmt("tensor {}: {}[{}]", name(&tensor), tensor.dtype, names(tensor.sizes));
    if (!is_usual) text_ += fmt(" strides=[{}]", names(tensor.strides));
    text_ += option("align", tensor.alignment_bytes, 1) + option("storage", tensor.storage, place);
    text_ += tensor.is_address_space ? " address_space\n" : "\n";
  }

  std::string name(const Axis* axis) {
    return axis == nullptr ? "_" : axis_names_.of(axis, word_for(axis->name));
  }
  std::string name(const Tensor* tensor) {
    return tensor_names_.of(tensor, word_for(tensor->name));
  }

  std::string name(const Value* value) {
    if (value == nullptr) return "%?";
    if (!value->constant) {
      return "%" + value_names_.of(value, value->name.empty() ? "" : word_for(value->name));
    }
    const DType dtype = value->dtype();
    if (dtype == DType::Bool) return value->as_int() != 0 ? "true" : "false";
    const bool is_usual = dtype == DType::F32 || dtype == kernel_.index_dtype;
    return (is_float(dtype) ? spell_float(*value->as_float()) : fmt("{}", *value->as_int())) +
           (is_usual ? "" : fmt(":{}", dtype));
  }

  std::string names(const std::vector<Value*>& values) {
    return join(values, ", ", [&](const Value* value) { return name(value); });
  }

  std::string typed(const Value* value) {
    return fmt("{}: {}", name(value),
               spell_type(value->type, [&](Axis* axis) { return name(axis); }));
  }

  std::string typed(const std::vector<Value*>& values) {
    return join(values, ", ", [&](const Value* value) { return typed(value); });
  }

  static std::string spell(int64_t number) { return fmt("{}", number); }
  static std::string spell(double number) { return spell_float(number); }
  static std::string spell(const std::string& text) { return spell_string(text); }
  static std::string spell(const Ints& numbers) { return fmt("[{}]", join(numbers)); }
  std::string spell(const Tensor* tensor) { return "@" + name(tensor); }
  std::string spell(const std::vector<Axis*>& axes) {
    return fmt("({})", join(axes, ", ", [&](const Axis* axis) { return name(axis); }));
  }

  std::string attributes(const Op* op, const std::set<std::string_view>& spelt_already) {
    std::string text;
    for (const auto& [key, attribute] : op->attrs) {
      if (spelt_already.contains(key)) continue;
      text +=
          fmt(" {}={}", key, std::visit([&](const auto& a) { return this->spell(a); }, attribute));
    }
    return text;
  }

  std::string spell(const Index& index, const std::vector<Axis*>& axes) {
    if (index.dim < 0) return name(index.base);
    const bool by_name = index.dim < std::ssize(axes) && only_place_of(axes[index.dim], axes);
    const std::string base = name(index.base);
    return fmt("{}{}{}", base == "0" ? "" : base + " + ",
               index.step == 1 ? "" : fmt("{}*", index.step),
               by_name ? name(axes[index.dim]) : fmt("#{}", index.dim));
  }

  std::string spell_indices(const Op* op, const Value* tile) {
    return join(indices_of(op), ", ",
                [&](const Index& index) { return spell(index, tile->type.axes); });
  }

  std::string spell(const Access& access) {
    const auto& operands = access.op->operands;
    const std::vector<Value*> values(operands.begin() + access.tensor()->rank() + 1,
                                     operands.end());
    const bool has_mask = access.has_mask() || access.mask()->dtype() != DType::Bool;
    return fmt(" {}[{}]{}{}{}", name(access.tensor()), spell_indices(access.op, access.value()),
               access.writes() ? " = " + names(values) : "",
               has_mask ? " if " + name(access.mask()) : "",
               attributes(access.op, {"tensor", "dims", "steps"}));
  }

  std::string spell_extract(const Op* op) {
    return fmt(" {}[{}]{}", name(op->operands.back()), spell_indices(op, op->result()),
               attributes(op, {"dims", "steps"}));
  }

  std::string spell(const Range& range) {
    return fmt("{} = {} to {} by {}",
               used_.contains(range.stop) ? fmt("({}, {})", name(range.position), name(range.stop))
                                          : name(range.position),
               name(range.begin), name(range.end),
               range.axis != nullptr ? name(range.axis) : spell(range.step));
  }

  std::string spell_loop(const Op* op) {
    const std::vector<Range> all = ranges(op);
    std::string text = " " + join(all, ", ", [&](const Range& range) { return spell(range); });
    for (size_t i = 2 * all.size(); i < op->operands.size(); ++i) {
      const Value* carried = op->regions[0].args[i];
      text += fmt("{} {} = {}", i == 2 * all.size() ? " carry" : ",",
                  carried->type == op->operands[i]->type ? name(carried) : typed(carried),
                  name(op->operands[i]));
    }
    return text + attributes(op, {"axes", "steps"});
  }

  std::string spell_generic(const Op* op) {
    const std::string operands = op->operands.empty() ? "" : " " + names(op->operands);
    const auto* dims = find_attribute<Ints>(op, "dims");
    if (op->kind == OpKind::Broadcast && dims && op->operands.size() == 1 &&
        op->results.size() == 1 &&
        dims_by_identity(op->operands[0]->type.axes, op->result()->type.axes) == *dims) {
      return operands + attributes(op, {"dims"});
    }
    return operands + attributes(op, {});
  }

  void print(const Op* op, const std::string& indent) {
    text_ += indent + (op->results.empty() ? "" : typed(op->results) + " = ") + to_text(op->kind);
    const bool is_loop = has_loop_form(op);
    if (is_loop) {
      text_ += spell_loop(op);
    } else if (has_extract_form(op)) {
      text_ += spell_extract(op);
    } else {
      text_ += has_access_form(op) ? spell(Access{const_cast<Op*>(op)}) : spell_generic(op);
    }
    for (size_t i = 0; i < op->regions.size(); ++i) {
      const Region& region = op->regions[i];
      if (op->kind == OpKind::If && i == 1) {
        if (region.ops.empty() && region.yields.empty()) break;
        text_ += " else";
      }
      if (!is_loop && !region.args.empty()) text_ += fmt(" ({})", typed(region.args));
      text_ += " {\n";
      for (const Op* inner : region.ops) print(inner, indent + "  ");
      if (!region.yields.empty()) text_ += fmt("{}  yield {}\n", indent, names(region.yields));
      text_ += indent + "}";
    }
    text_ += '\n';
  }

  const Kernel& kernel_;
  std::string text_;
  Names value_names_;
  Names axis_names_;
  Names tensor_names_;
  std::unordered_set<const Value*> used_;
};

}  // namespace

std::string print(const Kernel& kernel) { return Printer(kernel).print(); }

std::string to_text(const Type& type) {
  return spell_type(type, [](const Axis* axis) { return axis == nullptr ? "_" : axis->name; });
}

}  // namespace deuteron::ir
