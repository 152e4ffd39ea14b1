#include "runtime/plan_executor.h"

#include <utility>

namespace deuteron {
namespace {

template <typename T>
void take_back(std::vector<T>& tape, const std::vector<int>& slots, std::vector<T>& contents) {
  expect(tape.size() >= slots.size(), "a backward found too little on its tape");
  for (auto slot = slots.rbegin(); slot != slots.rend(); ++slot) {
    contents[*slot] = std::move(tape.back());
    tape.pop_back();
  }
}

/// Each `run` gives the plan's result if the plan has returned, and null if it goes on.
class Executor {
 public:
  Executor(const Specialization& specialization, Host& host, Frame& frame)
      : specialization_(specialization), host_(host), frame_(frame) {}

  const plan::Result* run(const plan::Block& block) {
    for (const plan::Statement& statement : block) {
      const auto visit = [&](const auto& action) { return run(action, statement.loc); };
      if (const plan::Result* result = std::visit(visit, statement.action)) return result;
    }
    return nullptr;
  }

 private:
  int64_t integer(const plan::Expr& expr, const Loc& loc) const {
    if (expr.kind == plan::ExprKind::Constant) return std::get<int64_t>(expr.constant);
    return evaluate_int(expr, frame_.scalars, loc);
  }

  void fill(ir::Ints& values, const std::vector<plan::Expr>& exprs, const Loc& loc) const {
    values.resize(exprs.size());
    for (size_t i = 0; i < exprs.size(); ++i) values[i] = integer(exprs[i], loc);
  }

  const plan::Result* run(const plan::Assign& assign, const Loc& loc) {
    frame_.scalars[assign.slot] = evaluate(assign.value, frame_.scalars, loc);
    return nullptr;
  }

  const plan::Result* run(const plan::Check& check, const Loc& loc) {
    if (integer(check.condition, loc) != 0) return nullptr;
    throw error_of(check, frame_.scalars, loc);
  }

  const plan::Result* run(const plan::Allocate& allocate, const Loc& loc) {
    fill(frame_.sizes, allocate.sizes, loc);
    fill(frame_.strides, allocate.strides, loc);
    // In a loop, this lets the last round's memory be reused.
    frame_.tensors[allocate.slot].base.reset();
    frame_.tensors[allocate.slot] = host_.allocate(allocate.dtype, frame_.sizes, frame_.strides);
    return nullptr;
  }

  const plan::Result* run(const plan::View& view, const Loc& loc) {
    HostTensor tensor = frame_.tensors[view.base];
    tensor.is_view = true;
    tensor.is_detached = view.is_detached;
    tensor.dtype = view.dtype.value_or(tensor.dtype);
    fill(tensor.sizes, view.sizes, loc);
    fill(tensor.strides, view.strides, loc);
    tensor.offset = integer(view.offset, loc);
    // An empty base has no address, and a view of it no elements.
    if (tensor.data != nullptr) {
      tensor.data = static_cast<char*>(tensor.data) + tensor.offset * ir::size_bytes(tensor.dtype);
    }
    frame_.tensors[view.slot] = std::move(tensor);
    return nullptr;
  }

  template <typename T>
  T element_of(const HostTensor& tensor) const {
    T element{};
    host_.read_element(tensor.data, &element, sizeof element);
    return element;
  }

  const plan::Result* run(const plan::Read& read, const Loc& /*loc*/) {
    const HostTensor& tensor = frame_.tensors[read.tensor];
    ir::Number& number = frame_.scalars[read.slot];
    if (tensor.dtype == ir::DType::F64) {
      number = element_of<double>(tensor);
    } else if (tensor.dtype == ir::DType::Bool) {
      number = int64_t{element_of<uint8_t>(tensor) != 0};
    } else {
      number = element_of<int64_t>(tensor);
    }
    return nullptr;
  }

  const plan::Result* run(const plan::Address& address, const Loc& /*loc*/) {
    frame_.scalars[address.slot] =
        int64_t{reinterpret_cast<intptr_t>(frame_.tensors[address.tensor].data)};
    return nullptr;
  }

  const plan::Result* run(const plan::While& loop, const Loc& loc) {
    while (integer(loop.condition, loc) != 0) {
      host_.check_interrupt();
      if (const plan::Result* result = run(loop.body)) return result;
    }
    return nullptr;
  }

  const plan::Result* run(const plan::Rebind& rebind, const Loc& /*loc*/) {
    frame_.tensors[rebind.slot] = frame_.tensors[rebind.base];
    return nullptr;
  }

  const plan::Result* run(const plan::Launch& launch, const Loc& loc) {
    ir::Arguments& arguments = frame_.arguments;
    arguments.tensors.clear();
    arguments.scalars.clear();
    for (const plan::TensorSlot slot : launch.tensors) {
      arguments.tensors.push_back(slot < 0 ? nullptr : frame_.tensors[slot].data);
    }
    for (const int tensor : specialization_.repeated_tensors(launch.kernel))
      arguments.tensors.push_back(arguments.tensors[tensor]);
    for (const plan::Expr& scalar : launch.scalars) {
      arguments.scalars.push_back(evaluate(scalar, frame_.scalars, loc));
    }
    host_.launch(specialization_.executable(launch.kernel), arguments);
    return nullptr;
  }

  const plan::Result* run(const plan::For& loop, const Loc& loc) {
    int64_t index = integer(loop.begin, loc);
    const int64_t end = integer(loop.end, loc);
    const int64_t step = integer(loop.step, loc);
    while (step > 0 ? index < end : index > end) {
      frame_.scalars[loop.slot] = index;
      host_.check_interrupt();
      if (const plan::Result* result = run(loop.body)) return result;
      if (__builtin_add_overflow(index, step, &index)) break;
    }
    return nullptr;
  }

  const plan::Result* run(const plan::If& branch, const Loc& loc) {
    return run(integer(branch.condition, loc) != 0 ? branch.then_body : branch.else_body);
  }

  const plan::Result* run(const plan::Callback& callback, const Loc& loc) {
    host_.call_back(callback, loc, frame_);
    return nullptr;
  }

  const plan::Result* run(const plan::Push& push, const Loc& /*loc*/) {
    for (const int slot : push.scalars) frame_.tape.scalars.push_back(frame_.scalars[slot]);
    for (const int slot : push.tensors) frame_.tape.tensors.push_back(frame_.tensors[slot]);
    return nullptr;
  }

  const plan::Result* run(const plan::Pop& pop, const Loc& /*loc*/) {
    take_back(frame_.tape.scalars, pop.scalars, frame_.scalars);
    take_back(frame_.tape.tensors, pop.tensors, frame_.tensors);
    return nullptr;
  }

  const plan::Result* run(const plan::Release& release, const Loc& /*loc*/) {
    frame_.tensors[release.slot] = {};
    return nullptr;
  }

  static const plan::Result* run(const plan::Return& statement, const Loc& /*loc*/) {
    return &statement.value;
  }

  const Specialization& specialization_;
  Host& host_;
  Frame& frame_;
};

HostTensor borrow(const Input& input, bool written) {
  if (written && input.read_only) {
    throw Error(Code::Argument, fmt("the kernel writes to {}, which is read-only", input.name))
        .help("pass a copy of it");
  }
  return {.data = input.data,
          .dtype = input.dtype,
          .base = std::shared_ptr<void>(std::shared_ptr<void>(), input.object),  // Owns nothing.
          .is_input = true};
}

}  // namespace

const plan::Result& execute(const Specialization& specialization, const Signature& signature,
                            Host& host, Frame& frame) {
  const plan::Plan& plan = specialization.plan();
  frame.scalars = specialization.initial_scalars(signature.inputs());
  frame.tensors.resize(plan.tensor_slots);
  for (const plan::Input& input : plan.tensor_inputs) {
    frame.tensors[input.slot] = borrow(signature.inputs()[input.input], input.written);
  }
  const plan::Result* result = Executor(specialization, host, frame).run(plan.body);
  expect(result != nullptr, "a launch plan ended without returning");
  return *result;
}

}  // namespace deuteron
