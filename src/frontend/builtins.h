// The functions and methods that the front end implements.
#pragma once

#include <functional>
#include <map>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "frontend/context.h"

namespace deuteron::frontend {

inline constexpr std::string_view kSeeManual = "docs/language.md lists what a kernel may use";

using Keywords = std::vector<std::pair<std::string, Value>>;

struct Call {
  Context& context;
  std::string name;
  Values arguments;  // A method's object comes first.
  Keywords keywords;

  /// The arguments in the order of `signature`, such as "input dim|axis? * keepdim?": `|` separates
  /// spellings, `?` makes a parameter default to None, and those after `*` take only keywords.
  Values bind(std::string_view signature) const;

  /// Makes one tuple of the arguments from `first` on, unless they are one sequence already.
  Call& pack(size_t first);

  /// The name as a user would write it: "dl.tile".
  std::string title() const;
};

bool is_builtin(const std::string& name);
Value invoke(Call& call);

/// The dotted paths of the builtins that are no methods.
std::vector<std::string> builtin_paths();

class BuiltinTable {
 public:
  using Implementation = std::function<Value(Call&)>;

  /// `names` are separated by spaces. One without a dot stands for the function of `torch` and the
  /// method of tensors; "dl." and "F." abbreviate the paths of their modules.
  void add(std::string_view names, const Implementation& implementation);

  std::map<std::string, Implementation> entries;
};

void add_python_builtins(BuiltinTable& table);
void add_language_builtins(BuiltinTable& table);
void add_tunable_builtins(BuiltinTable& table);
void add_creation_builtins(BuiltinTable& table);
void add_view_builtins(BuiltinTable& table);
void add_part_builtins(BuiltinTable& table);
void add_pointwise_builtins(BuiltinTable& table);
void add_reduction_builtins(BuiltinTable& table);
void add_atomic_builtins(BuiltinTable& table);
void add_piece_builtins(BuiltinTable& table);
void add_scan_builtins(BuiltinTable& table);
void add_random_builtins(BuiltinTable& table);
void add_format_builtins(BuiltinTable& table);
void add_inline_builtins(BuiltinTable& table);
void add_triton_builtins(BuiltinTable& table);
void add_triton_launch_builtins(BuiltinTable& table);
void add_collection_builtins(BuiltinTable& table);

/// Comes last: it extends the others' builtins to host tensors.
void add_numpy_builtins(BuiltinTable& table);
void add_host_builtins(BuiltinTable& table);

/// Of a host tensor or a device tensor.
int rank_of(Context& context, const Value& tensor);
DType dtype_of(Context& context, const Value& tensor);

/// `range(begin_or_end, end, step)`, where the last two may be None.
Iteration make_range(Context& context, const Values& arguments);

}  // namespace deuteron::frontend
