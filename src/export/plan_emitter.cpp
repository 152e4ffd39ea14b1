#include "export/plan_emitter.h"

#include <utility>

#include "export/cpp_text.h"
#include "ir/plan_arithmetic.h"
#include "runtime/cuda_kernel.h"

namespace deuteron::exporter {
namespace {

using ir::DType;

std::string tensor(plan::TensorSlot slot) { return fmt("frame.tensors[{}]", slot); }

std::string list_of(const std::vector<plan::Expr>& exprs) {
  return fmt("Ints{{}}", join(exprs, ", ", expression));
}

std::string host_int(const cuda::HostInt& it) {
  return it.scalar < 0 ? to_text(it.constant) : fmt("words[{}]", it.scalar);
}

std::string tensor_map(const cuda::TensorMapSpec& map) {
  return fmt("{{}, {}, {}, {}, {{}}, {{}}, {{}}}", map.tensor, tensor_map_dtype(map.dtype),
             ir::size_bytes(map.dtype), map.sizes.size(), join(map.sizes, ", ", host_int),
             join(map.strides, ", ", host_int), join(map.box));
}

[[noreturn]] void refuse_python(const Loc& loc) {
  throw Error(Code::HostCode, loc, "this host code needs Python, which an exported kernel lacks")
      .help("compute it before the call, and pass it as an argument");
}

class PlanEmitter {
 public:
  PlanEmitter(CodeWriter& out, Specialization& code, KernelTable& kernels, bool keeps_none)
      : out_(out), code_(code), kernels_(kernels), keeps_none_(keeps_none) {}

  void emit(const plan::Block& block) {
    for (const plan::Statement& statement : block) {
      loc_ = statement.loc;
      out_.block("", [&] {
        out_.line("const Place place = {};", place_text(loc_));
        std::visit([&](const auto& action) { emit(action); }, statement.action);
      });
    }
  }

 private:
  void emit(const plan::Assign& it) {
    out_.line("{}", assignment(it.slot, it.value.type, expression(it.value)));
  }

  void emit(const plan::Check& check) {
    std::string message = "std::string()";
    for (const auto& piece : check.message) {
      const auto* field = std::get_if<plan::Field>(&piece);
      message += " + " + (field != nullptr ? fmt("text_of({})", expression(field->value))
                                           : string_literal(std::get<std::string>(piece)));
    }
    out_.line("if (!{}) place.fail({});", expression(check.condition), message);
  }

  void emit(const plan::Allocate& it) {
    out_.line("{} = Tensor();", tensor(it.slot));
    out_.line("{} = frame.allocate({}, {}, {});", tensor(it.slot), type_text(it.dtype),
              list_of(it.sizes), list_of(it.strides));
  }

  void emit(const plan::View& it) {
    const std::string base =
        it.dtype ? fmt("retyped({}, {})", tensor(it.base), type_text(*it.dtype)) : tensor(it.base);
    out_.line("{} = view_of({}, {}, {}, {});", tensor(it.slot), base, list_of(it.sizes),
              list_of(it.strides), expression(it.offset));
  }

  void emit(const plan::Rebind& it) { out_.line("{} = {};", tensor(it.slot), tensor(it.base)); }
  void emit(const plan::Release& it) { out_.line("{} = Tensor();", tensor(it.slot)); }

  void emit(const plan::Read& it) {
    out_.line("const Tensor& it = {};", tensor(it.tensor));
    out_.line(
        "const int64_t bits = it.bits == 8 ? read_element<uint8_t>(frame, it) != 0 : "
        "read_element<int64_t>(frame, it);");
    out_.line("frame.scalars[{}] = {bits, real_of(bits)};", it.slot);
  }

  void emit(const plan::Address& it) {
    out_.line("{}", assignment(it.slot, DType::I64, fmt("address_of({})", tensor(it.tensor))));
  }

  void emit(const plan::Launch& launch) {
    const NativeProgram program = code_.generated()[launch.kernel]->program();
    const auto* for_gpu = std::get_if<cuda::Program>(&program);
    std::vector<std::string> tensors;
    for (const plan::TensorSlot slot : launch.tensors)
      tensors.push_back(slot < 0 ? "nullptr" : tensor(slot) + ".data");
    for (const int place : code_.repeated_tensors(launch.kernel))
      tensors.push_back(std::string(tensors[place]));
    std::vector<std::string> words;
    for (size_t i = 0; i < launch.scalars.size(); ++i) {
      const bool is_f32 = for_gpu != nullptr && for_gpu->scalar_dtypes[i] == DType::F32;
      words.push_back(fmt(is_f32                                 ? "f32_word({})"
                          : launch.scalars[i].type == DType::F64 ? "bits_of({})"
                                                                 : "{}",
                          expression(launch.scalars[i])));
    }
    out_.line("const int64_t words[{}] = {{}};", words.size() + 1, join(words));
    const std::string kernel = KernelTable::name_of(kernels_.add(program));
    if (for_gpu == nullptr)
      return out_.line("launch_on_cpu({}, {{}}, words);", kernel, join(tensors));
    count_clusters(*for_gpu);
    out_.line("{}.launch(frame, clusters * {}, {{}}, words, {}, {{}});", kernel, for_gpu->cluster,
              join(tensors), words.size(), join(for_gpu->tensor_maps, ", ", tensor_map));
  }

  /// As `cuda::Program::block_count`.
  void count_clusters(const cuda::Program& program) {
    out_.line("int64_t clusters = 1;");
    for (const cuda::GridRange& range : program.grid) {
      out_.line("clusters = multiply(clusters, trips({}, {}, {}), place);", host_int(range.begin),
                host_int(range.end), range.stride);
    }
    if (program.max_clusters == 0) return;
    out_.line("if (clusters > {}) clusters = {};", program.fills_grid ? 0 : program.max_clusters,
              program.max_clusters);
  }

  void emit(const plan::For& loop) {
    out_.line("int64_t index = {};", expression(loop.begin));
    out_.line("const int64_t end = {}, step = {};", expression(loop.end), expression(loop.step));
    out_.block("while (step > 0 ? index < end : index > end)", [&] {
      out_.line("{}", assignment(loop.slot, DType::I64, "index"));
      emit(loop.body);
      out_.line("if (__builtin_add_overflow(index, step, &index)) break;");
    });
  }

  void emit(const plan::While& loop) {
    out_.block(fmt("while ({})", expression(loop.condition)), [&] { emit(loop.body); });
  }

  void emit(const plan::If& branch) {
    out_.block(fmt("if ({})", expression(branch.condition)), [&] { emit(branch.then_body); });
    out_.block("else", [&] { emit(branch.else_body); });
  }

  void emit(const plan::Callback& /*callback*/) const { refuse_python(loc_); }

  void emit(const plan::Push& push) {
    for (const int slot : push.scalars)
      out_.line("frame.tape.scalars.push_back(frame.scalars[{}]);", slot);
    for (const int slot : push.tensors)
      out_.line("frame.tape.tensors.push_back({});", tensor(slot));
  }

  void emit(const plan::Pop& pop) {
    for (auto slot = pop.scalars.rbegin(); slot != pop.scalars.rend(); ++slot)
      out_.line("frame.scalars[{}] = pop(frame.tape.scalars);", *slot);
    for (auto slot = pop.tensors.rbegin(); slot != pop.tensors.rend(); ++slot)
      out_.line("{} = pop(frame.tape.tensors);", tensor(*slot));
  }

  void collect(const plan::Result& result, std::vector<std::string>& tensors) const {
    using Kind = plan::Result::Kind;
    if (result.kind == Kind::Python || result.kind == Kind::Object) refuse_python(loc_);
    if (result.kind == Kind::Scalar && !is_constant(result.scalar)) {
      throw Error(Code::Unsupported, loc_, "an exported kernel gives only tensors, not numbers")
          .help("return the number in a tensor");
    }
    for (const plan::Result& item : result.items) collect(item, tensors);
    if (result.kind == Kind::Tensor) tensors.push_back(tensor(result.tensor));
    if (result.kind == Kind::None && keeps_none_) tensors.emplace_back("Tensor()");
  }

  void emit(const plan::Return& statement) {
    std::vector<std::string> tensors;
    collect(statement.value, tensors);
    out_.line("return {{}};", join(tensors));
  }

  CodeWriter& out_;
  Specialization& code_;
  KernelTable& kernels_;
  const bool keeps_none_;
  Loc loc_;
};

}  // namespace

int KernelTable::add(NativeProgram program) {
  const auto [entry, is_new] = numbers_.emplace(identity_of(program), programs_.size());
  if (is_new) programs_.push_back(std::move(program));
  return entry->second;
}

void emit_plan(CodeWriter& out, const std::string& name, Specialization& code, KernelTable& kernels,
               bool keeps_none) {
  const plan::Plan& plan = code.plan();
  const std::vector<int64_t> block_sizes = code.block_sizes();
  out.block(fmt("std::vector<Tensor> {}(Frame& frame)", name), [&] {
    for (size_t i = 0; i < plan.tunables.size(); ++i) {
      const plan::Tunable& it = plan.tunables[i];
      if (it.slot < 0) continue;
      out.line("{}", assignment(it.slot, DType::I64,
                                to_text(block_sizes[i] != 0 ? block_sizes[i] : it.fallback)));
    }
    PlanEmitter(out, code, kernels, keeps_none).emit(plan.body);
  });
}

}  // namespace deuteron::exporter
