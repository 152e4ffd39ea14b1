#include "cpu/line_emitter.h"

#include <utility>
#include "cpu/expressions.h"
#include "cpu/nest.h"

namespace deuteron::cpu {

using namespace ir;

namespace {

using Texts = std::vector<std::string>;

/// Twice the size of the prelude's largest `Ranked`, in i64.
constexpr int64_t kSortWordsPerLane = 4;

/// Runs `body` in a loop over each of `extents`, with their counters.
void loop_over(Scope& scope, const std::vector<Extent>& extents,
               const std::function<void(const Texts&)>& body, Texts counters = {}) {
  if (counters.size() == extents.size()) return scope.out.block("", [&] { body(counters); });
  const std::string& end = extents[counters.size()].text;
  const std::string i = counters.emplace_back(scope.out.fresh_name("lane"));
  scope.out.line("for (i64 {} = 0; {} < {}; ++{})", i, i, end, i);
  loop_over(scope, extents, body, counters);
}

std::string offset_of(const Texts& counters, const Ints& strides) {
  Texts terms;
  for (size_t i = 0; i < counters.size(); ++i) {
    terms.push_back(fmt("{} * {}", counters[i], strides[i]));
  }
  return terms.empty() ? "0" : join(terms, " + ");
}

/// One line of a tile's buffer: the valid lanes along one dimension.
struct Line {
  std::string first;
  int64_t stride;
  std::string count;
  std::string row;  // Its offset in a buffer without that dimension.
};

void for_each_line(Scope& scope, const Type& type, int dim,
                   const std::function<void(const Line&)>& body) {
  Ints strides = row_major_strides(type.axes);
  const int64_t stride = strides[dim];
  strides.erase(strides.begin() + dim);
  std::vector<Axis*> others = type.axes;
  others.erase(others.begin() + dim);
  std::vector<Extent> extents;
  extents.reserve(others.size());
  for (const Axis* axis : others) extents.push_back(scope.extent(axis));
  loop_over(scope, extents, [&](const Texts& counters) {
    body({offset_of(counters, strides), stride, scope.valid_lanes(type.axes[dim]).text,
          offset_of(counters, row_major_strides(others))});
  });
}

/// Defines the function that combines two of the struct `lanes`, and gives its name.
std::string define_combiner(Scope& scope, Combination view, const std::string& lanes,
                            const std::function<void()>& emit_body) {
  CodeWriter& out = scope.out;
  const std::string name = out.fresh_name("combine");
  out.block(fmt("const auto {} = [&]({} earlier, {} later)", name, lanes, lanes), [&] {
    for (size_t i = 0; i < view.op->operands.size(); ++i) {
      scope.values[view.earlier(i)] = fmt("earlier.v{}", i);
      scope.values[view.later(i)] = fmt("later.v{}", i);
    }
    emit_body();
    out.line("return {}{{}};", lanes,
             join(view.body().yields, ", ", [&](const Value* x) { return scope.text(x); }));
  });
  out.line(";");
  return name;
}

/// A C string literal.
std::string c_literal(std::string_view text) {
  std::string literal = "\"";
  for (const char c : text) {
    const auto byte = static_cast<unsigned char>(c);
    const bool is_plain = byte >= ' ' && byte <= '~' && c != '"' && c != '\\' && c != '?';
    literal += is_plain ? std::string(1, c) : fmt("\\{}{}{}", byte / 64, byte / 8 % 8, byte % 8);
  }
  return literal + '"';
}

/// printf's conversion and argument.
std::pair<std::string, std::string> printed(DType dtype, const std::string& x) {
  if (dtype == DType::Bool) return {"%s", fmt(R"({} ? "True" : "False")", x)};
  if (is_float(dtype)) return {"%g", fmt("printable({})", x)};
  if (dtype == DType::U64) return {"%llu", fmt("(unsigned long long){}", x)};
  return {"%lld", fmt("(long long){}", x)};
}

}  // namespace

void emit_combination(Scope& scope, Combination view, const Texts& results,
                      const std::function<void()>& emit_body) {
  CodeWriter& out = scope.out;
  const std::vector<Value*>& tiles = view.op->operands;
  const std::string lanes = out.fresh_name("Lanes");
  Texts members;
  for (size_t i = 0; i < tiles.size(); ++i) members.push_back(fmt("{} v{};", tiles[i]->dtype(), i));
  out.line("struct {} { {} };", lanes, join(members, " "));
  const std::string combine = define_combiner(scope, view, lanes, emit_body);

  for_each_line(scope, tiles[0]->type, view.dim(), [&](const Line& line) {
    const std::string lane = view.is_reverse() ? fmt("({} - 1 - i)", line.count) : "i";
    const std::string at = fmt("{} + {} * {}", line.first, lane, line.stride);
    Texts reads;
    Texts writes;
    for (size_t i = 0; i < tiles.size(); ++i) {
      reads.push_back(from_memory(tiles[i]->dtype(), fmt("{}[{}]", scope.text(tiles[i]), at)));
      const std::string place = fmt("[{}]", view.op->kind == OpKind::Scan ? at : line.row);
      const bool is_scalar = view.op->results[i]->is_scalar();
      writes.push_back(fmt("{}{} = total.v{};", results[i], is_scalar ? "" : place, i));
    }
    out.line("const auto read = [&](i64 i) { return {}{{}}; };", lanes, join(reads));
    out.line("const auto write = [&](i64 i, {} total) { {} };", lanes, join(writes, " "));
    out.line("scan_line({}, read, {}, write);", line.count, combine);
  });
}

void emit_sort(Scope& scope, const Op* sort, const Texts& results) {
  const Value* keys = sort->operands[0];
  const auto dim = static_cast<int>(sort->get("dim"));
  const std::string work =
      scope.new_buffer("ranked", DType::I64, kSortWordsPerLane * keys->type.axes[dim]->block);
  for_each_line(scope, keys->type, dim, [&](const Line& line) {
    scope.out.line("const i64 line = {};", line.first);
    scope.out.line("sort_line<{}>({} + line, {} + line, {} + line, {}, {}, {});",
                   sort->get("descending") != 0 ? "true" : "false", scope.text(keys), results[0],
                   results[1], line.stride, line.count, work);
  });
}

void emit_print(Scope& scope, const Op* print) {
  std::vector<Axis*> axes;
  for (const Value* value : print->operands) {
    if (!value->is_scalar()) axes = value->type.axes;
  }
  std::vector<Extent> extents;
  extents.reserve(axes.size());
  for (const Axis* axis : axes) extents.push_back(scope.valid_lanes(axis));
  const auto& prefix = print->get<std::string>("prefix");
  // One call prints a whole line, so that threads do not mix theirs.
  loop_over(scope, extents, [&](const Texts& counters) {
    const std::string lane = fmt("[{}]", offset_of(counters, row_major_strides(axes)));
    std::string pattern = "%s";
    Texts arguments{c_literal(prefix)};
    for (const Value* value : print->operands) {
      const auto [conversion, argument] =
          printed(value->dtype(), scope.text(value) + (value->is_scalar() ? "" : lane));
      pattern += (prefix.empty() && arguments.size() == 1 ? "" : " ") + conversion;
      arguments.push_back(argument);
    }
    scope.out.line("__builtin_printf({}, {});", c_literal(pattern + '\n'), join(arguments));
  });
  scope.out.line("dl_flush(nullptr);");
}

}  // namespace deuteron::cpu
