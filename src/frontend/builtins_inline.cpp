// Inline assembly and printing in device code.
#include <algorithm>
#include <cctype>
#include <charconv>
#include <utility>

#include "frontend/device_builtins.h"
#include "frontend/strings.h"

namespace deuteron::frontend {
namespace {

constexpr int64_t kMaxPack = 64;

/// The constraints that stand for operands, without blanks; clobbers do not.
std::vector<std::string> operand_constraints(const std::string& text) {
  std::vector<std::string> constraints(1);
  for (const char c : text) {
    if (c == ',') {
      constraints.emplace_back();
    } else if (std::isspace(static_cast<unsigned char>(c)) == 0) {
      constraints.back() += c;
    }
  }
  std::erase_if(constraints, [](const std::string& one) { return one.starts_with('~'); });
  return constraints;
}

/// The number that `text` starts with, or -1.
int64_t leading_number(std::string_view text) {
  uint16_t number = 0;
  const auto read = std::from_chars(text.data(), text.data() + text.size(), number);
  return read.ec == std::errc{} ? number : -1;
}

/// One operand of the assembly.
struct Register {
  DType dtype;
  int bytes;  // Of the elements in it.
};

void add_registers(std::vector<Register>& registers, DType dtype, int64_t pack) {
  const int bytes = ir::size_bytes(dtype);
  const int64_t together = std::clamp<int64_t>(4 / bytes, 1, pack);
  registers.insert(registers.end(), (pack + together - 1) / together,
                   {dtype, static_cast<int>(together) * bytes});
}

int register_bytes(std::string_view letter) {
  if (letter == "c" || letter == "b") return 1;
  if (letter == "h") return 2;
  if (letter == "r" || letter == "f") return 4;
  return letter == "l" || letter == "d" ? 8 : 0;
}

void check_constraints(const Context& context, const std::string& text,
                       const std::vector<Register>& registers, size_t outputs) {
  std::vector<std::string> letters = operand_constraints(text);
  const auto refusal = [&](const std::string& what) {
    return context.error(Code::Argument, fmt("the constraints '{}' {}", text, what));
  };
  bool fits = letters.size() == registers.size();
  for (size_t i = 0; fits && i < letters.size(); ++i)
    fits = letters[i].starts_with('=') == (i < outputs);
  if (!fits) {
    throw refusal(
        fmt("must name {} outputs and then {} inputs", outputs, registers.size() - outputs))
        .help(
            "each tensor takes `pack` operands, but narrow elements share 32-bit ones; outputs "
            "start with '='");
  }
  for (size_t i = 0; i < letters.size(); ++i) {
    std::string& letter = letters[i];
    letter.erase(0, letter.find_first_not_of("=&"));
    // An input may share the register of an output.
    const int64_t tied = leading_number(letter);
    if (i >= outputs && tied >= 0 && std::cmp_less(tied, outputs)) letter = letters[tied];
    if (register_bytes(letter) >= registers[i].bytes) continue;
    throw refusal(fmt("give ${} no register for {} bits of {}", i, 8 * registers[i].bytes,
                      torch_name(registers[i].dtype)))
        .help("use h for 16 bits, r or f for 32, and l or d for 64");
  }
}

void check_operand_numbers(const Context& context, std::string_view text, size_t count) {
  for (size_t at = text.find('$'); at != std::string_view::npos; at = text.find('$', at + 1)) {
    std::string_view rest = text.substr(++at);
    if (rest.starts_with('$')) continue;
    if (rest.starts_with('{')) rest.remove_prefix(1);
    const int64_t number = leading_number(rest);
    if (number >= 0 && std::cmp_less(number, count)) continue;
    throw context
        .error(Code::Argument, fmt("the assembly names '${}', but its operands are $0 to ${}",
                                   rest.substr(0, rest.find_first_of(",;} \n")), count - 1))
        .help("operands count from the first output; write $$ for a dollar sign");
  }
}

Value inline_assembly(Call& call) {
  Context& context = call.context;
  Device& device = *context.device;
  const Values a = call.bind("asm constraints args dtype is_pure pack");
  const std::string& text = text_of(context, a[0], "the assembly");
  const std::string& constraints = text_of(context, a[1], "the constraints");
  const int64_t pack = context.static_int(a[5], "pack");
  if (pack < 1 || pack > kMaxPack) {
    throw context.error(Code::Argument, fmt("pack must be from 1 to {}, not {}", kMaxPack, pack))
        .help("it is the number of elements that the assembly takes at a time");
  }
  std::vector<DType> dtypes;
  for (const Value& dtype : context.one_or_more(a[3])) {
    if (!dtype.is<DType>()) context.wrong_type("the dtype", "a torch.dtype", dtype);
    dtypes.push_back(dtype.get<DType>());
  }
  if (dtypes.empty()) context.wrong_type("the dtype", "one or more torch.dtype", a[3]);
  Tensors inputs;
  for (const Value& argument : context.items(a[2])) inputs.push_back(context.tensor(argument));
  inputs = broadcast(device, inputs);
  const Shape shape = inputs.empty() ? Shape{nullptr} : inputs[0].shape;
  std::vector<ir::Value*> operands;
  for (const Tensor& x : inputs) operands.push_back(materialize(device, x));
  const int64_t is_pure = context.static_bool(a[4], "is_pure") ? 1 : 0;
  ir::Op* op = device.builder().op(
      OpKind::Assembly, operands,
      {{"text", text}, {"constraints", constraints}, {"pack", pack}, {"pure", is_pure}});
  Values results;
  for (const DType dtype : dtypes) {
    results.emplace_back(dense(device.kernel.add_result(op, {dtype, real_axes(shape)}), shape));
  }
  check_assembly(context, op);
  return a[3].is<Sequence>() ? make_sequence(results) : results[0];
}

/// The IR prints a text and then values of one shape, so what does not fit starts another line.
class Printer {
 public:
  explicit Printer(Context& context) : context_(context), device_(*context.device) {}

  void add(const Value& value) {
    if (value.is<Tensor>() || value.is<HostTensor>()) return add_tensor(context_.tensor(value));
    if (const auto* tuple = value.as<Sequence>(); tuple != nullptr && holds_tensor(*tuple)) {
      for (const Value& item : *tuple->items) add(item);
      return;
    }
    if (value.is<Expr>() && !values_.empty()) return add_tensor(context_.tensor(value));
    Message message;
    append_text(message, value);
    bool continues = false;
    for (const auto& piece : message.pieces) {
      const Value text = simplest_form(Message{{piece}});
      if (text.is<std::string>()) {
        add_text(text.get<std::string>(), std::exchange(continues, true));
      } else {
        add_tensor(context_.tensor(std::get<plan::Field>(piece).value));
      }
    }
  }

  void end_line() {
    std::vector<ir::Value*> operands;
    for (const Tensor& x : values_) operands.push_back(materialize(device_, x));
    device_.builder().op(OpKind::Print, operands, {{"prefix", std::exchange(prefix_, "")}});
    values_.clear();
  }

 private:
  static bool holds_tensor(const Sequence& sequence) {
    return std::any_of(sequence.items->begin(), sequence.items->end(),
                       [](const Value& item) { return item.is<Tensor>(); });
  }

  void add_text(const std::string& text, bool continues) {
    if (!values_.empty()) end_line();
    prefix_ += (continues || prefix_.empty() ? "" : " ") + text;
  }

  void add_tensor(const Tensor& x) {
    if (is_empty(x.shape)) return;
    const Shape axes = real_axes(x.shape);
    const bool clashes = std::any_of(values_.begin(), values_.end(), [&](const Tensor& earlier) {
      return !axes.empty() && !real_axes(earlier.shape).empty() && real_axes(earlier.shape) != axes;
    });
    if (clashes) {
      const std::string prefix = prefix_;
      end_line();
      prefix_ = prefix;
    }
    const Term number{&context_, x};
    values_.push_back(
        (x.dtype() == DType::F4x2 ? number.bits_as(DType::U8) : number.to(compute_type(x.dtype())))
            .tensor());
  }

  Context& context_;
  Device& device_;
  std::string prefix_;
  Tensors values_;
};

Value print(Call& call) {
  const Values items = std::exchange(call.arguments, {});
  call.bind("* flush?");
  Printer printer(call.context);
  for (const Value& item : items) printer.add(item);
  printer.end_line();
  return None{};
}

Value refuse_breakpoint(Call& call) {
  throw call.context.error(Code::Unsupported, fmt("{} cannot stop a compiled kernel", call.title()))
      .help("look at values with print, and find stray accesses with DEUTERON_INTERPRET=1");
}

}  // namespace

void check_assembly(const Context& context, const ir::Op* op) {
  std::vector<Register> registers;
  for (const ir::Value* result : op->results)
    add_registers(registers, result->dtype(), op->get("pack"));
  const size_t outputs = registers.size();
  for (const ir::Value* input : op->operands)
    add_registers(registers, input->dtype(), op->get("pack"));
  check_constraints(context, op->get<std::string>("constraints"), registers, outputs);
  check_operand_numbers(context, op->get<std::string>("text"), registers.size());
}

void add_inline_builtins(BuiltinTable& table) {
  table.add("dl.inline_asm_elementwise", on_device(inline_assembly));
  table.add("builtins.print dl.device_print", on_device(print));
  table.add("dl.breakpoint", refuse_breakpoint);
  table.add("builtins.breakpoint", on_device(refuse_breakpoint));
}

}  // namespace deuteron::frontend
