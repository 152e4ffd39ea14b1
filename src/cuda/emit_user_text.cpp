// The ops that carry text of the user's: inline assembly and printing.
#include <algorithm>
#include <cctype>

#include "cuda/emitter.h"

namespace deuteron::cuda {

using namespace ir;

namespace {

std::string string_literal(std::string_view text) {
  std::string quoted = "\"";
  for (const char c : text) {
    const auto code = static_cast<unsigned char>(c);
    const bool is_plain = code >= ' ' && code < 127 && c != '"' && c != '\\' && c != '?';
    quoted += is_plain ? std::string(1, c) : fmt("\\{}{}{}", code / 64, code / 8 % 8, code % 8);
  }
  return quoted + '"';
}

/// From LLVM's spelling (`$1`, `${1}`, `$$`, `%tid`) to CUDA's (`%1`, `$`, `%%tid`).
std::string with_cuda_operands(std::string_view text) {
  std::string converted;
  for (size_t i = 0; i < text.size(); ++i) {
    const std::string_view rest = text.substr(i);
    if (rest.starts_with("${:uid}")) {
      converted += "%=";
      i += rest.find('}');
    } else if (rest.starts_with("${") && rest.find('}') != std::string_view::npos) {
      converted += fmt("%{}", rest.substr(2, rest.find('}') - 2));
      i += rest.find('}');
    } else if (rest.starts_with("$$")) {
      converted += text[i++];
    } else {
      converted += rest[0] == '$' ? "%" : rest[0] == '%' ? "%%" : rest.substr(0, 1);
    }
  }
  return converted;
}

/// One operand of an `asm` statement: `count` elements of a tile, from the pack's `first` on.
struct Register {
  const Value* tile;
  int64_t first;
  int64_t count;
  std::string constraint;
  DType dtype = DType::U32;
  std::string name;
};

DType dtype_of(char letter) {
  if (letter == 'f') return DType::F32;
  if (letter == 'd') return DType::F64;
  if (letter == 'l') return DType::U64;
  return letter == 'r' ? DType::U32 : DType::U16;
}

/// Those of the results, then those of the operands.
std::vector<Register> registers_of(const Op* op) {
  std::vector<std::string> constraints(1);
  for (const char c : op->get<std::string>("constraints")) {
    if (c == ',') constraints.emplace_back();
    if (c != ',' && std::isspace(static_cast<unsigned char>(c)) == 0) constraints.back() += c;
  }
  std::erase_if(constraints,
                [](const std::string& text) { return text.empty() || text[0] == '~'; });
  std::vector<Register> registers;
  const int64_t pack = op->get("pack");
  for (const auto* tiles : {&op->results, &op->operands}) {
    for (const Value* tile : *tiles) {
      const int64_t count = std::clamp<int64_t>(4 / size_bytes(tile->dtype()), 1, pack);
      for (int64_t first = 0; first < pack; first += count) {
        Register next{tile, first, count, constraints.at(registers.size())};
        char& letter = next.constraint.back();
        const bool is_tied = std::isdigit(static_cast<unsigned char>(letter)) != 0;
        next.dtype = is_tied ? registers.at(std::stoul(next.constraint)).dtype : dtype_of(letter);
        if (letter == 'c') letter = 'h';
        registers.push_back(next);
      }
    }
  }
  return registers;
}

}  // namespace

void Emitter::emit_assembly(const Op* op) {
  lowering_.program.assembly = op->loc;
  const int64_t slots = slot_count(op->results[0]);
  const int64_t pack = op->get("pack");
  for (const Value* result : op->results) declare(result);
  std::vector<Register> registers = registers_of(op);
  const auto shift = [](const Register& held, int64_t k) {
    return 8 * k * size_bytes(held.tile->dtype());
  };
  // A last pack that is short repeats the last slot.
  const auto slot = [&](const Text& i, int64_t offset) {
    return slots % pack == 0 ? fmt("({} + {})", i, offset)
                             : fmt("minimum({} + {}, {})", i, offset, slots - 1);
  };
  each(slots, pack, [&](const Text& i) {
    std::vector<Text> outputs;
    std::vector<Text> inputs;
    for (Register& held : registers) {
      held.name = out_.fresh_name("operand");
      const bool is_output = held.tile->def == op;
      (is_output ? outputs : inputs).push_back(fmt("\"{}\"({})", held.constraint, held.name));
      std::vector<Text> parts{"u64(0)"};
      for (int64_t k = 0; k < held.count && !is_output; ++k) {
        parts.push_back(fmt("bit_cast<u64>({}) << {}", read(held.tile, slot(i, held.first + k)),
                            shift(held, k)));
      }
      out_.line("{} {} = bit_cast<{}>({});", held.dtype, held.name, held.dtype, join(parts, " | "));
    }
    const bool is_pure = op->get("pure") != 0;
    out_.line("asm{}({} : {} : {}{});", is_pure ? "" : " volatile",
              string_literal(with_cuda_operands(op->get<std::string>("text"))), join(outputs),
              join(inputs), is_pure ? "" : " : \"memory\"");
    for (const Register& held : registers) {
      for (int64_t k = 0; k < held.count && held.tile->def == op; ++k) {
        const Text bits = fmt("bit_cast<u64>({}) >> {}", held.name, shift(held, k));
        const Text inside = fmt("{} + {} < {}", i, held.first + k, slots);
        guarded(slots % pack == 0 ? std::vector<Text>{} : std::vector{inside}, [&] {
          write(held.tile, slot(i, held.first + k),
                fmt("bit_cast<{}>({})", c_type(held.tile->dtype()), bits));
        });
      }
    }
  });
}

void Emitter::emit_print(const Op* op) {
  std::vector<Value*> values = op->operands;
  const Value* mask = values.back();
  values.pop_back();
  const auto tile = std::ranges::find_if_not(values, &Value::is_scalar);
  const Value* lanes = tile != values.end() ? *tile : mask;
  const auto& prefix = op->get<std::string>("prefix");
  guarded(owner_tests(lanes), [&] {
    each(slot_count(lanes), 1, [&](const Text& i) {
      Text format = "%s";
      std::vector<Text> arguments{string_literal(prefix)};
      for (const Value* value : values) {
        const DType dtype = value->dtype();
        if (!prefix.empty() || arguments.size() > 1) format += ' ';
        format += dtype == DType::Bool  ? "%s"
                  : is_float(dtype)     ? "%g"
                  : dtype == DType::U64 ? "%llu"
                                        : "%lld";
        arguments.push_back(fmt(dtype == DType::Bool ? R"({} ? "True" : "False")"
                                : is_float(dtype)    ? "printable({})"
                                                     : "i64({})",
                                read(value, i)));
      }
      guarded({read(mask, i)},
              [&] { out_.line("print(\"{}\\n\", {});", format, join(arguments)); });
    });
  });
}

}  // namespace deuteron::cuda
