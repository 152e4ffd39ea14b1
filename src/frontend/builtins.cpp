#include "frontend/builtins.h"
#include "frontend/gradients.h"

#include <algorithm>
#include <array>

namespace deuteron::frontend {
namespace {

constexpr std::array<std::pair<std::string_view, std::string_view>, 2> kModules{
    {{"dl.", "deuteron.language."}, {"F.", "torch.nn.functional."}}};

std::vector<std::string_view> split(std::string_view text, char separator) {
  std::vector<std::string_view> words;
  while (!text.empty()) {
    words.push_back(text.substr(0, text.find(separator)));
    text.remove_prefix(std::min(words.back().size() + 1, text.size()));
  }
  return words;
}

const BuiltinTable& table() {
  static const BuiltinTable all = [] {
    BuiltinTable made;
    add_python_builtins(made);
    add_language_builtins(made);
    add_creation_builtins(made);
    add_view_builtins(made);
    add_part_builtins(made);
    add_pointwise_builtins(made);
    add_reduction_builtins(made);
    add_atomic_builtins(made);
    add_piece_builtins(made);
    add_scan_builtins(made);
    add_random_builtins(made);
    add_format_builtins(made);
    add_inline_builtins(made);
    add_triton_builtins(made);
    add_collection_builtins(made);
    add_numpy_builtins(made);
    add_host_builtins(made);
    return made;
  }();
  return all;
}

}  // namespace

Values Call::bind(std::string_view signature) const {
  std::vector<std::string_view> parameters = split(signature, ' ');
  const auto star = std::find(parameters.begin(), parameters.end(), "*");
  const size_t positional = star - parameters.begin();
  if (star != parameters.end()) parameters.erase(star);
  const auto misuse = [&](const std::string& what) {
    return context.error(Code::Argument, fmt("{} {}", title(), what))
        .help(fmt("in a kernel it takes: {}", signature));
  };
  if (arguments.size() > positional) throw misuse("is given too many arguments");
  Values bound = arguments;
  bound.resize(parameters.size(), Unbound{});
  for (const auto& keyword : keywords) {
    const auto found =
        std::find_if(parameters.begin(), parameters.end(), [&](std::string_view names) {
          const auto spellings = split(names.substr(0, names.find('?')), '|');
          return std::find(spellings.begin(), spellings.end(), keyword.first) != spellings.end();
        });
    if (found == parameters.end()) {
      throw NeedsPython(misuse(fmt("does not support the argument '{}'", keyword.first)));
    }
    Value& value = bound[found - parameters.begin()];
    if (!value.is<Unbound>()) throw misuse(fmt("is given '{}' twice", keyword.first));
    value = keyword.second;
  }
  for (size_t i = 0; i < bound.size(); ++i) {
    if (!bound[i].is<Unbound>()) continue;
    if (!parameters[i].ends_with('?'))
      throw misuse(fmt("lacks the argument '{}'", split(parameters[i], '|')[0]));
    bound[i] = None{};
  }
  return bound;
}

Call& Call::pack(size_t first) {
  if (arguments.size() <= first ||
      (arguments.size() == first + 1 && arguments[first].is<Sequence>())) {
    return *this;
  }
  const Value packed =
      make_sequence({arguments.begin() + static_cast<int>(first), arguments.end()});
  arguments.resize(first);
  arguments.push_back(packed);
  return *this;
}

std::string Call::title() const {
  for (const auto& [brief, path] : kModules) {
    if (name.starts_with(path)) return fmt("{}{}", brief, name.substr(path.size()));
  }
  return name.starts_with("builtins.") ? name.substr(name.find('.') + 1) : name;
}

void BuiltinTable::add(std::string_view names, const Implementation& implementation) {
  for (const std::string_view word : split(names, ' ')) {
    std::string name(word);
    for (const auto& [brief, path] : kModules) {
      if (name.starts_with(brief)) name.replace(0, brief.size(), path);
    }
    if (name.find('.') == std::string::npos) {
      entries["Tensor." + name] = implementation;
      name.insert(0, "torch.");
    }
    entries[name] = implementation;
  }
}

bool is_builtin(const std::string& name) { return table().entries.contains(name); }

Value invoke(Call& call) {
  const auto run = [&] { return table().entries.at(call.name)(call); };
  if (!call.context.host.is_without_grad) return run();
  Values operands = call.arguments;
  const bool is_method = call.name.starts_with("Tensor.") && !operands.empty();
  if (is_method && call.name.ends_with('_'))
    return changed_in_place(call.context, run(), operands[0]);
  for (const auto& keyword : call.keywords) operands.push_back(keyword.second);
  return computed_from(call.context, operands, run);
}

std::vector<std::string> builtin_paths() {
  std::vector<std::string> paths;
  for (const auto& entry : table().entries) {
    for (const char* root :
         {"builtins.", "contextlib.", "dataclasses.", "deuteron.", "functools.", "itertools.",
          "math.", "numpy.", "operator.", "torch.", "triton.", "typing."}) {
      if (entry.first.starts_with(root)) paths.push_back(entry.first);
    }
  }
  return paths;
}

int rank_of(Context& context, const Value& tensor) {
  if (const auto* x = tensor.as<HostTensor>()) return x->rank();
  if (!tensor.is<Tensor>()) context.wrong_type("the input", "a tensor", tensor);
  return tensor.get<Tensor>().rank();
}

DType dtype_of(Context& context, const Value& tensor) {
  if (const auto* x = tensor.as<HostTensor>()) return x->dtype;
  if (!tensor.is<Tensor>()) context.wrong_type("the input", "a tensor", tensor);
  return tensor.get<Tensor>().dtype();
}

}  // namespace deuteron::frontend
