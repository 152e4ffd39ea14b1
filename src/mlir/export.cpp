#include "mlir/export.h"

#include <algorithm>
#include <map>

#include "interpreter/interpreter.h"
#include "ir/plan_arithmetic.h"
#include "ir/rewrite.h"
#include "mlir/kernel_writer.h"
#include "mlir/scalars.h"
#include "passes/expand_fp8_casts.h"
#include "passes/optimize.h"
#include "passes/pass_runner.h"
#include "passes/spell_log_sum_exp.h"
#include "passes/tile_slice.h"

namespace deuteron::mlir {
namespace {

using ir::OpKind;
using plan::Expr;
using plan::ExprKind;
using Exprs = std::vector<Expr>;

/// Leaves no log-sum-exp, and no dot of 8-bit floats.
void expand_ops(ir::Kernel& kernel) {
  ir::rewrite(kernel, [](ir::Op* op, ir::Builder& builder, ir::ValueMap& map) {
    if (op->kind == OpKind::LogSumExp) expand_log_sum_exp({op}, builder, map);
    if (op->kind == OpKind::Dot && ir::is_fp8(op->operands[0]->dtype())) {
      for (const int i : {0, 1}) op->operands[i] = builder.cast(op->operands[i], DType::F32);
    }
    return op->kind == OpKind::LogSumExp;
  });
}

ir::Kernel prepared(const ir::Kernel& original, const std::vector<int64_t>& block_sizes) {
  ir::Kernel kernel = original.clone();
  optimize(kernel);
  const PassRunner run{kernel};
  for (ir::Axis* axis : std::vector(kernel.axes)) {
    if (axis->block == ir::Axis::kUnbounded) run("tile_slice", tile_slice, axis);
  }
  bind_for_interpreter(kernel, {.block_sizes = block_sizes});
  run("expand_ops", expand_ops);
  run("expand_fp8_casts", expand_fp8_casts);
  return kernel;
}

/// A tensor of the plan: where it lies, and what a caller would see of it.
struct Memory {
  Text flat;
  DType stored = DType::F32;
  DType dtype = DType::F32;
  Exprs sizes;
  Exprs strides;
  Expr offset;

  Text flat_type() const { return shaped("memref", {-1}, stored); }

  Text type() const {
    ir::Ints extents;
    for (const Expr& size : sizes) extents.push_back(as_int(size).value_or(-1));
    const auto spell = [](const Expr& x) { return as_int(x) ? to_text(*as_int(x)) : "?"; };
    const bool is_plain = as_int(offset) == 0 && std::ranges::all_of(strides, plan::is_constant) &&
                          strides == contiguous_strides(sizes);
    return shaped(
        "memref", extents, stored,
        is_plain ? ""
                 : fmt("strided<[{}], offset: {}>", join(strides, ", ", spell), spell(offset)));
  }
};

class PlanWriter {
 public:
  PlanWriter(const plan::Plan& plan, const std::vector<int64_t>& block_sizes)
      : plan_(plan), block_sizes_(block_sizes) {}

  Text run() {
    Texts parameters;
    for (const plan::Input& input : plan_.tensor_inputs) {
      const Memory& memory = tensors_[input.slot] = {out_.fresh(input.name), in_memory(input.dtype),
                                                     input.dtype, input.sizes, input.strides};
      parameters.push_back(fmt("{}: {}", memory.flat, memory.type()));
    }
    for (const plan::Input& input : plan_.scalar_inputs) {
      if (input.name.empty()) continue;
      parameters.push_back(
          fmt("{}: {}", scalars_[input.slot] = out_.fresh(input.name), type_name(input.dtype)));
    }
    out_.indented([&] {
      open();
      for (const plan::Statement& statement : plan_.body) {
        loc_ = statement.loc;
        if (const auto* last = std::get_if<plan::Return>(&statement.action))
          return finish(last->value);
        write(statement);
      }
    });
    return fmt("{}func.func @{}({}) -> ({}) {\n{}}\n", kernels_.text(), string_literal(plan_.name),
               join(parameters), join(result_types_), out_.text());
  }

 private:
  void open() {
    for (const plan::Input& input : plan_.tensor_inputs) open(tensors_[input.slot]);
    for (size_t i = 0; i < plan_.tunables.size(); ++i) {
      const plan::Tunable& tunable = plan_.tunables[i];
      if (tunable.slot >= 0)
        scalars_[tunable.slot] =
            out_.constant(DType::I64, block_sizes_[i] != 0 ? block_sizes_[i] : tunable.fallback);
    }
    declare_variables(plan_.body);
    for (const Expr& guard : plan_.guards) {
      // The types of the parameters say what a size was pinned to.
      const bool is_pin = guard.op == OpKind::Eq && guard.operands.size() == 2 &&
                          guard.operands[0].kind == ExprKind::Slot &&
                          !scalars_.contains(guard.operands[0].slot);
      if (!is_pin && std::ranges::count(plan_.speed_guards, guard) == 0)
        require(guard, "the kernel was exported for other arguments");
    }
  }

  /// Reads the sizes and the strides that come at run time, and flattens the memref.
  void open(Memory& memory) {
    const size_t rank = memory.sizes.size();
    Exprs numbers = memory.sizes;
    numbers.insert(numbers.end(), memory.strides.begin(), memory.strides.end());
    if (!std::ranges::all_of(numbers, plan::is_constant)) {
      Texts found;
      out_.line("{}memref.extract_strided_metadata {} : {} -> {}, {}",
                out_.results(2 + 2 * rank, found), memory.flat, memory.type(),
                shaped("memref", {}, memory.stored), join(Texts(1 + 2 * rank, "index")));
      for (size_t i = 0; i < numbers.size(); ++i) {
        if (numbers[i].kind == ExprKind::Slot)
          scalars_[numbers[i].slot] = out_.from_index(found[2 + i], DType::I64);
      }
    }
    memory.flat = out_.value(
        "memref.reinterpret_cast {} to offset: [0], sizes: [{}], strides: [1] : {} to {}",
        memory.flat, index(span_of(memory)), memory.type(), memory.flat_type());
  }

  static Expr span_of(const Memory& memory) {
    Expr span = plan::integer(1);
    for (size_t i = 0; i < memory.sizes.size(); ++i)
      span = span + (memory.sizes[i] - plan::integer(1)) * memory.strides[i];
    return larger(span, plan::integer(0));
  }

  void declare_variables(const plan::Block& block) {
    for (const plan::Statement& statement : block) {
      std::visit(
          [&](const auto& action) {
            using Action = std::decay_t<decltype(action)>;
            if constexpr (std::is_same_v<Action, plan::Assign>) {
              if (!variables_.contains(action.slot))
                variables_[action.slot] =
                    out_.value("memref.alloca() : memref<{}>", type_name(action.value.type));
            } else if constexpr (std::is_same_v<Action, plan::If>) {
              declare_variables(action.then_body);
              declare_variables(action.else_body);
            } else if constexpr (requires { action.body; }) {
              declare_variables(action.body);
            }
          },
          statement.action);
    }
  }

  Text scalar(const Expr& expr, DType dtype) {
    if (expr.type != dtype) return convert(out_, scalar(expr, expr.type), expr.type, dtype);
    if (plan::is_constant(expr)) return out_.constant(dtype, expr.constant);
    if (expr.kind == ExprKind::Cast) return scalar(expr.operands[0], dtype);
    if (expr.kind == ExprKind::Apply) return applied(expr);
    if (expr.kind != ExprKind::Slot) return bit_function(expr);
    if (variables_.contains(expr.slot))
      return out_.value("memref.load {}[] : memref<{}>", variables_[expr.slot], type_name(dtype));
    // Only an address is left, of which guards test the alignment. Nothing here needs any.
    return scalars_.contains(expr.slot) ? scalars_[expr.slot] : out_.constant(dtype, int64_t{0});
  }

  Text applied(const Expr& expr) {
    DType dtype = expr.type;
    for (const Expr& operand : expr.operands) dtype = std::max(dtype, operand.type);
    Texts operands;
    for (const Expr& operand : expr.operands)
      operands.push_back(
          scalar(operand, expr.op == OpKind::Select && operands.empty() ? DType::Bool : dtype));
    const Text result = apply(out_, expr.op, dtype, operands, loc_);
    return ir::is_comparison(expr.op) ? result : convert(out_, result, dtype, expr.type);
  }

  Text bit_function(const Expr& expr) {
    const Expr one = plan::integer(1);
    const bool is_length = expr.kind == ExprKind::BitLength;
    const Expr x =
        is_length ? plan::apply(OpKind::Abs, expr.operands) : larger(expr.operands[0], one) - one;
    const Text zeros = out_.value("math.ctlz {} : i64", scalar(x, DType::I64));
    const Text length =
        apply(out_, OpKind::Sub, DType::I64, {out_.constant(DType::I64, int64_t{64}), zeros});
    return is_length ? length
                     : apply(out_, OpKind::Shl, DType::I64, {scalar(one, DType::I64), length});
  }

  Text index(const Expr& expr) { return out_.to_index(scalar(expr, DType::I64), DType::I64); }

  void require(const Expr& condition, const std::string& message) {
    out_.line("cf.assert {}, {}", scalar(condition, DType::Bool), string_literal(message));
  }

  void write(const plan::Statement& statement) {
    loc_ = statement.loc;
    std::visit([&](const auto& action) { step(action); }, statement.action);
  }

  void write(const plan::Block& block) {
    for (const plan::Statement& statement : block) write(statement);
  }

  void step(const plan::Assign& assign) {
    const DType dtype = assign.value.type;
    out_.line("memref.store {}, {}[] : memref<{}>", scalar(assign.value, dtype),
              variables_[assign.slot], type_name(dtype));
  }

  void step(const plan::Check& check) {
    const auto spell = [](const auto& piece) {
      return std::holds_alternative<std::string>(piece) ? std::get<std::string>(piece) : "...";
    };
    require(check.condition, join(check.message, "", spell));
  }

  void step(const plan::Allocate& allocate) {
    Memory& memory = tensors_[allocate.slot] = {"", in_memory(allocate.dtype), allocate.dtype,
                                                allocate.sizes, allocate.strides};
    memory.flat =
        out_.value("memref.alloc({}) : {}", index(product(allocate.sizes)), memory.flat_type());
  }

  void step(const plan::View& view) {
    const Memory base = tensors_.at(view.base);
    const DType dtype = view.dtype.value_or(base.dtype);
    if (ir::size_bytes(dtype) != ir::size_bytes(base.stored))
      throw refusal(loc_, fmt("a view of {} as {}", base.dtype, dtype));
    tensors_[view.slot] = {base.flat, base.stored, dtype, view.sizes, view.strides, view.offset};
  }

  void step(const plan::Read& read) {
    const Memory& memory = tensors_.at(read.tensor);
    const Text x = out_.value("memref.load {}[{}] : {}", memory.flat, index(memory.offset),
                              memory.flat_type());
    const DType bytes = in_memory(memory.dtype);
    scalars_[read.slot] =
        convert(out_, reinterpret(out_, x, memory.stored, bytes), bytes, memory.dtype);
  }

  void step(const plan::Launch& launch) {
    const ir::Kernel kernel = prepared(plan_.kernels[launch.kernel], block_sizes_);
    std::vector<DType> stored;
    Texts arguments;
    Texts types;
    for (const plan::TensorSlot slot : launch.tensors) {
      if (slot < 0) throw refusal(loc_, "a pointer that is made from an integer");
      const Memory& memory = tensors_.at(slot);
      stored.push_back(memory.stored);
      arguments.insert(arguments.end(), {memory.flat, index(memory.offset)});
      types.insert(types.end(), {memory.flat_type(), "index"});
    }
    for (size_t i = 0; i < launch.scalars.size(); ++i) {
      arguments.push_back(scalar(launch.scalars[i], kernel.scalars[i]->dtype()));
      types.push_back(type_name(kernel.scalars[i]->dtype()));
    }
    const Text name = string_literal(fmt("{}.launch{}", plan_.name, launches_++));
    KernelWriter(kernels_, kernel, stored).write(name);
    out_.line("func.call @{}({}) : ({}) -> ()", name, join(arguments), join(types));
  }

  void step(const plan::For& loop) {
    const Text begin = scalar(loop.begin, DType::I64);
    const Text stride = scalar(loop.step, DType::I64);
    const Text first = out_.index(0);
    out_.count(first, index(trip_count(loop.begin, loop.end, loop.step)), [&](const Text& round) {
      const Text moved =
          apply(out_, OpKind::Mul, DType::I64, {out_.from_index(round, DType::I64), stride});
      scalars_[loop.slot] = apply(out_, OpKind::Add, DType::I64, {begin, moved});
      write(loop.body);
    });
  }

  void step(const plan::While& loop) {
    out_.line("scf.while : () -> () {");
    out_.indented([&] { out_.line("scf.condition({})", scalar(loop.condition, DType::Bool)); });
    out_.block("} do", [&] {
      write(loop.body);
      out_.line("scf.yield");
    });
  }

  void step(const plan::If& branch) {
    out_.line("scf.if {} {", scalar(branch.condition, DType::Bool));
    out_.indented([&] { write(branch.then_body); });
    out_.block("} else", [&] { write(branch.else_body); });
  }

  static void step(const plan::Release& /*release*/) {}
  void step(const plan::Rebind& /*rebind*/) {
    throw refusal(loc_, "a tensor that depends on the path taken");
  }
  void step(const plan::Address& /*address*/) { throw refusal(loc_, "the address of a tensor"); }
  void step(const plan::Callback& /*callback*/) {
    throw refusal(loc_, "host code that only Python can run");
  }
  void step(const plan::Push& /*push*/) { throw refusal(loc_, "the tape of a derivative"); }
  void step(const plan::Pop& /*pop*/) { throw refusal(loc_, "the tape of a derivative"); }
  void step(const plan::Return& /*value*/) {
    throw refusal(loc_, "a return within a loop or a branch");
  }

  void finish(const plan::Result& result) {
    Texts values;
    collect(result, values);
    out_.line("return{}", values.empty() ? "" : fmt(" {} : {}", join(values), join(result_types_)));
  }

  void collect(const plan::Result& result, Texts& values) {
    using Kind = plan::Result::Kind;
    if (result.kind == Kind::Python || result.kind == Kind::Object)
      throw refusal(loc_, "a result that Python makes");
    for (const plan::Result& item : result.items) collect(item, values);
    if (result.kind == Kind::Scalar) {
      values.push_back(scalar(result.scalar, result.scalar.type));
      result_types_.push_back(type_name(result.scalar.type));
    }
    if (result.kind != Kind::Tensor) return;
    const Memory& memory = tensors_.at(result.tensor);
    if (type_name(in_memory(memory.dtype)) != type_name(memory.stored))
      throw refusal(loc_, fmt("a result that views {} as {}", memory.stored, memory.dtype));
    const auto spell = [&](const Expr& x) { return as_int(x) ? to_text(*as_int(x)) : index(x); };
    const Text offset = spell(memory.offset);
    const Text sizes = join(memory.sizes, ", ", spell);
    values.push_back(out_.value(
        "memref.reinterpret_cast {} to offset: [{}], sizes: [{}], strides: [{}] : {} to {}",
        memory.flat, offset, sizes, join(memory.strides, ", ", spell), memory.flat_type(),
        result_types_.emplace_back(memory.type())));
  }

  const plan::Plan& plan_;
  const std::vector<int64_t>& block_sizes_;
  Writer kernels_;
  Writer out_;
  Loc loc_;
  std::map<plan::TensorSlot, Memory> tensors_;
  std::map<plan::ScalarSlot, Text> scalars_;
  std::map<plan::ScalarSlot, Text> variables_;  // Those that are assigned to live in memrefs.
  Texts result_types_;
  int launches_ = 0;
};

}  // namespace

std::string export_plan(const plan::Plan& plan, const std::vector<int64_t>& block_sizes) {
  return fmt("module {\n{}}\n", PlanWriter(plan, block_sizes).run());
}

}  // namespace deuteron::mlir
