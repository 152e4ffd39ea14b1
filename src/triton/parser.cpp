#include "triton/parser.h"

#include <algorithm>
#include <cctype>
#include <map>
#include <utility>

#include "triton/places.h"
#include "triton/scanner.h"
#include "triton/typing.h"

namespace deuteron::triton {
namespace {

constexpr size_t kMostNesting = 48;

/// `%name`, or `%name:count`.
struct ResultName {
  std::string name;
  int64_t count = 1;
};

/// An argument of a region that its op names, as a loop does its carried values.
struct Binding {
  std::string name;
  Type type;
};

/// "rows_21" and "21" are Triton's ways to tell values apart.
std::string stem_of(std::string name) {
  const size_t last = name.find_last_not_of("0123456789");
  if (last == std::string::npos) return "";
  if (name[last] == '_') name.resize(last);
  std::ranges::replace_if(
      name, [](unsigned char c) { return std::isalnum(c) == 0; }, '_');
  return name;
}

class Parser {
 public:
  Parser(const std::shared_ptr<const Source>& text, const Sources& origins)
      : in_(text), places_(*text, origins) {}

  Module parse() {
    Module module;
    const Loc start = in_.loc();
    skip_aliases();
    const bool is_wrapped = in_.accept("module");
    if (is_wrapped) {
      if (in_.accept("attributes")) in_.bracketed();
      in_.expect("{");
    }
    while (in_.sees("tt.func")) module.functions.push_back(function());
    if (module.functions.empty()) in_.fail("'tt.func'");
    if (is_wrapped) in_.expect("}");
    location();
    skip_aliases();
    if (!in_.at_end()) in_.fail("the end of the module");
    if (std::ranges::none_of(module.functions, &Function::is_public)) {
      throw Error(Code::Syntax, start, "this TTIR has no public function")
          .help("mark the kernel as 'tt.func public'");
    }
    return module;
  }

 private:
  void skip_aliases() {
    while (in_.peek() == '#') {
      in_.word("an alias", '#');
      in_.expect("=");
      attribute_value();
    }
  }

  std::optional<Loc> location() {
    return in_.accept("loc") ? places_.find(in_.bracketed()) : std::nullopt;
  }

  /// Calls `item` for each of a list in brackets.
  template <typename Item>
  void list(std::string_view open, std::string_view close, const Item& item) {
    in_.expect(open);
    for (bool is_first = true; !in_.accept(close); is_first = false) {
      if (!is_first) in_.expect(",");
      item();
    }
  }

  std::string attribute_value() {
    const char c = in_.peek();
    if (c == '"') return in_.string();
    if (c == '@') return in_.symbol();
    if (c == '[' || c == '{') return std::string(in_.bracketed());
    std::string text = c == '#' ? in_.word("an attribute", '#') : in_.number();
    if (!in_.starts_line() && (in_.peek() == '<' || in_.peek() == '(')) text = in_.bracketed();
    return text;
  }

  void dictionary(Op& op) {
    list("{", "}", [&] {
      std::string& value = op.attributes[in_.peek() == '"' ? in_.string() : in_.word("a key")];
      if (!in_.accept("=")) return;
      value = attribute_value();
      if (in_.accept(":")) in_.type();
    });
  }

  void skip_dictionary() {
    if (in_.peek() == '{' && !in_.starts_line()) in_.bracketed();
  }

  std::vector<Type> types() {
    std::vector<Type> all;
    if (in_.peek() == '(') {
      list("(", ")", [&] {
        all.push_back(in_.type());
        skip_dictionary();
      });
      return all;
    }
    do {
      all.push_back(in_.type());
    } while (in_.accept(",") || in_.accept("*"));
    return all;
  }

  // Values.

  void define(const Loc& loc, const std::string& name, Ids ids) {
    if (!scopes_.back().emplace(name, std::move(ids)).second) {
      throw Error(Code::Name, loc, fmt("%{} is defined twice", name)).help("rename one of them");
    }
  }

  Id define(const Loc& loc, const Binding& binding) {
    const Id id = function_.add_value(binding.type, stem_of(binding.name));
    define(loc, binding.name, {id});
    return id;
  }

  Id operand() {
    const Loc loc = in_.loc();
    const std::string name = in_.word("a value", '%');
    const int64_t part = !in_.starts_line() && in_.accept("#") ? in_.integer() : 0;
    for (auto scope = scopes_.rbegin(); scope != scopes_.rend(); ++scope) {
      const auto found = scope->find(name);
      if (found != scope->end() && part >= 0 && part < std::ssize(found->second))
        return found->second[part];
    }
    throw Error(Code::Name, loc, fmt("%{} is not defined here", name))
        .help("a value must stand before its uses, in their region or in one round it");
  }

  Ids arguments() {
    Ids ids;
    list("(", ")", [&] {
      const Loc loc = in_.loc();
      const std::string name = in_.word("an argument", '%');
      in_.expect(":");
      ids.push_back(define(loc, {name, in_.type()}));
      if (scopes_.size() == 1) function_.values.back().name = name;  // Callers may pass by name.
      skip_dictionary();
      location();
    });
    return ids;
  }

  // Functions and blocks.

  Function function() {
    function_ = {.loc = in_.loc()};
    labels_.clear();
    scopes_.assign(1, {});
    in_.expect("tt.func");
    function_.is_public = !in_.accept("private");
    in_.accept("public");
    function_.name = in_.symbol();
    function_.blocks.push_back({arguments()});
    if (in_.accept("->")) function_.results = types();
    if (in_.accept("attributes")) in_.bracketed();
    in_.expect("{");
    std::map<int, Block> later;
    operations(function_.blocks[0].ops);
    while (in_.peek() == '^') {
      const Loc loc = in_.loc();
      const auto [block, is_new] = later.try_emplace(label());
      if (!is_new) throw Error(Code::Name, loc, "this block is defined twice").help("rename it");
      if (in_.peek() == '(') block->second.args = arguments();
      in_.expect(":");
      operations(block->second.ops);
    }
    in_.expect("}");
    function_.loc = location().value_or(function_.loc);
    function_.blocks.resize(labels_.size() + 1);
    for (auto& [number, block] : later) function_.blocks[number] = std::move(block);
    check_exits(function_);
    return std::move(function_);
  }

  int label() {
    const int next = static_cast<int>(labels_.size()) + 1;
    return labels_.try_emplace(in_.word("a label", '^'), next).first->second;
  }

  /// Up to the end of a block.
  void operations(std::vector<Op>& ops) {
    while (in_.peek() != '}' && in_.peek() != '^') {
      if (!ops.empty() && is_terminator(ops.back().form())) in_.fail("the end of the block");
      ops.push_back(operation());
    }
  }

  Block region(const std::vector<Binding>& bindings = {}) {
    if (scopes_.size() > kMostNesting) {
      throw Error(Code::Limit, in_.loc(), "regions are nested too deeply")
          .help(fmt("use {} levels at most", kMostNesting));
    }
    scopes_.emplace_back();
    Block block;
    for (const Binding& binding : bindings) block.args.push_back(define(in_.loc(), binding));
    in_.expect("{");
    if (bindings.empty() && in_.peek() == '^') {
      in_.word("a label", '^');
      if (in_.peek() == '(') block.args = arguments();
      in_.expect(":");
    }
    operations(block.ops);
    if (!block.ops.empty() && is_terminator(block.ops.back().form())) {
      if (block.ops.back().form() != Form::Yield) {
        throw Error(Code::Syntax, block.ops.back().loc, "a region cannot branch or return")
            .help("end it with scf.yield");
      }
      block.yields = block.ops.back().operands;
      block.ops.pop_back();
    }
    in_.expect("}");
    scopes_.pop_back();
    return block;
  }

  // Ops.

  std::vector<ResultName> result_names() {
    std::vector<ResultName> names;
    if (in_.peek() != '%') return names;
    do {
      names.push_back({in_.word("a result", '%')});
      if (in_.accept(":")) names.back().count = in_.integer();
    } while (in_.accept(","));
    in_.expect("=");
    return names;
  }

  Op operation() {
    const std::vector<ResultName> names = result_names();
    Op op{.loc = in_.loc()};
    const bool is_generic = in_.peek() == '"';
    const std::string name = is_generic ? in_.string() : in_.word("an op");
    op.info = find_op(name);
    if (op.info == nullptr) refuse(name, op.loc);

    Spelling spelling;
    if (op.form() == Form::Constant) {
      constant(op, spelling);
    } else if (op.form() >= Form::For && op.form() <= Form::If) {
      control(op, spelling);
    } else {
      head(op, is_generic);
      if (in_.accept(":")) signature(op, spelling);
      if (in_.accept("->") || in_.accept("to")) spelling.outputs = types();
    }
    op.loc = location().value_or(op.loc);
    name_results(op, names, infer_results(function_, op, spelling));
    return op;
  }

  [[noreturn]] void refuse(const std::string& name, const Loc& own) {
    while (!in_.starts_line() && !in_.sees("loc")) {
      const char c = in_.peek();
      if (c == '"') {
        in_.string();
      } else if (c == '(' || c == '{' || c == '<' || c == '[') {
        in_.bracketed();
      } else if (!in_.accept("->") && (std::isalpha(static_cast<unsigned char>(c)) != 0 ||
                                       !in_.accept(std::string(1, c)))) {
        in_.word("the end of the op");
      }
    }
    if (in_.at_end()) in_.fail("the rest of the function");
    throw Error(Code::Unsupported, location().value_or(own),
                fmt("the Triton op '{}' is not supported", name))
        .help("docs/triton.md lists the ops that can be imported");
  }

  void name_results(Op& op, const std::vector<ResultName>& names, const std::vector<Type>& types) {
    size_t next = 0;
    for (const ResultName& name : names) {
      Ids ids;
      for (int64_t i = 0; i < name.count && next <= types.size(); ++i, ++next) {
        if (next < types.size())
          ids.push_back(function_.add_value(types[next], stem_of(name.name)));
      }
      op.results.insert(op.results.end(), ids.begin(), ids.end());
      define(op.loc, name.name, std::move(ids));
    }
    if (names.empty()) {
      for (; next < types.size(); ++next) op.results.push_back(function_.add_value(types[next]));
    }
    if (next != types.size()) {
      throw Error(Code::Type, op.loc, fmt("{} has {} results here", op.name(), types.size()))
          .help("name each of them once");
    }
  }

  void constant(Op& op, Spelling& spelling) {
    skip_dictionary();
    const bool is_dense = in_.accept("dense<");
    op.words.push_back(in_.number());
    if (is_dense) in_.expect(">");
    skip_dictionary();
    spelling.inputs = {in_.accept(":") ? in_.type() : Type{.dtype = DType::Bool}};
  }

  /// All that stands between an op's name and its types. Ops differ in their punctuation, which
  /// means nothing, and their operands keep their order.
  void head(Op& op, bool is_generic) {
    for (int depth = 0;
         depth > 0 || !(in_.starts_line() || in_.sees(":") || in_.sees("->") || in_.sees("loc"));) {
      const char c = in_.peek();
      if (c == '%') {
        op.operands.push_back(operand());
      } else if (is_generic && in_.sees("({")) {
        list("(", ")", [&] { op.regions.push_back(region()); });
      } else if (in_.accept("(") || in_.accept("[")) {
        ++depth;
      } else if (depth > 0 && (in_.accept(")") || in_.accept("]"))) {
        --depth;
      } else if (c == '{' || in_.accept("<")) {
        dictionary(op);
        if (c == '<') in_.expect(">");
      } else if (c == '^') {
        successor(op);
      } else if (c == '"' || c == '@') {
        op.words.push_back(c == '"' ? in_.string() : in_.symbol());
      } else if (c == '}') {
        break;
      } else if (!in_.accept(",") && !in_.accept("|")) {
        keyword(op);
      }
    }
  }

  void keyword(Op& op) {
    std::string word = in_.word("an operand, a keyword or ':'");
    if (in_.accept("=")) {
      op.attributes[word] = attribute_value();
    } else if (!in_.starts_line() && in_.peek() == '<') {
      in_.bracketed();  // Such as `overflow<nsw>`.
    } else {
      op.words.push_back(std::move(word));
    }
  }

  void successor(Op& op) {
    Successor& next = op.successors.emplace_back(Successor{label()});
    if (in_.starts_line() || !in_.accept("(")) return;
    do {
      next.operands.push_back(operand());
    } while (in_.accept(","));
    in_.expect(":");
    types();
    in_.expect(")");
  }

  void signature(Op& op, Spelling& spelling) {
    if (op.form() == Form::Print && in_.peek() == '%') {
      head(op, false);
      in_.expect(":");
    }
    spelling.inputs = types();
  }

  /// `(%name = %value, ...)`
  void carried(Op& op, std::vector<Binding>& bindings) {
    list("(", ")", [&] {
      const std::string name = in_.word("a name", '%');
      in_.expect("=");
      bindings.push_back({name, function_.type(op.operands.emplace_back(operand()))});
    });
  }

  void control(Op& op, Spelling& spelling) {
    std::vector<Binding> bindings;
    if (op.form() == Form::For) {
      if (in_.accept("unsigned")) op.words.emplace_back("unsigned");
      const std::string index = in_.word("the loop's index", '%');
      for (const char* word : {"=", "to", "step"}) {
        in_.expect(word);
        op.operands.push_back(operand());
      }
      bindings.push_back({index, function_.type(op.operands[0])});
      if (in_.accept("iter_args")) carried(op, bindings);
    } else if (op.form() == Form::While) {
      if (in_.peek() == '(') carried(op, bindings);
      in_.expect(":");
      spelling.inputs = types();
    } else {
      op.operands.push_back(operand());
    }
    spelling.outputs = in_.accept("->") ? types() : std::vector<Type>{};
    if (op.form() == Form::For && in_.accept(":")) spelling.inputs = {in_.type()};
    op.regions.push_back(region(bindings));
    if (op.form() == Form::While) {
      in_.expect("do");
      op.regions.push_back(region());
    } else if (op.form() == Form::If) {
      op.regions.push_back(in_.accept("else") ? region() : Block{});
    }
    in_.accept("attributes");
    skip_dictionary();
  }

  Scanner in_;
  Places places_;
  Function function_;
  std::vector<std::map<std::string, Ids>> scopes_;
  std::map<std::string, int> labels_;
};

}  // namespace

Module parse_module(const std::shared_ptr<const Source>& text, const Sources& origins) {
  return Parser(text, origins).parse();
}

}  // namespace deuteron::triton
