#include "triton/ttir.h"

#include <algorithm>

namespace deuteron::triton {
namespace {

std::vector<OpInfo> list_ops() {
  using enum Form;
  using K = OpKind;
  // clang-format off
  return {
      {"arith.constant", Constant}, {"ub.poison", Poison}, {"tt.make_range", Range},

      {"arith.addf", FloatArithmetic, K::Add}, {"arith.subf", FloatArithmetic, K::Sub},
      {"arith.mulf", FloatArithmetic, K::Mul}, {"arith.divf", FloatArithmetic, K::Div},
      {"arith.remf", FloatArithmetic, K::Fmod}, {"arith.negf", FloatArithmetic, K::Neg},
      {"arith.maxnumf", FloatArithmetic, K::Fmax}, {"arith.minnumf", FloatArithmetic, K::Fmin},
      {"arith.maximumf", FloatArithmetic, K::Max}, {"arith.minimumf", FloatArithmetic, K::Min},
      {"math.absf", FloatArithmetic, K::Abs}, {"math.exp", FloatArithmetic, K::Exp},
      {"math.exp2", FloatArithmetic, K::Exp2}, {"math.log", FloatArithmetic, K::Log},
      {"math.log2", FloatArithmetic, K::Log2}, {"math.sqrt", FloatArithmetic, K::Sqrt},
      {"math.rsqrt", FloatArithmetic, K::Rsqrt}, {"math.sin", FloatArithmetic, K::Sin},
      {"math.cos", FloatArithmetic, K::Cos}, {"math.erf", FloatArithmetic, K::Erf},
      {"math.tanh", FloatArithmetic, K::Tanh}, {"math.floor", FloatArithmetic, K::Floor},
      {"math.ceil", FloatArithmetic, K::Ceil}, {"math.fma", FloatArithmetic, K::Fma},
      {"tt.precise_sqrt", FloatArithmetic, K::Sqrt}, {"tt.precise_divf", FloatArithmetic, K::Div},

      {"arith.addi", SignedArithmetic, K::Add}, {"arith.subi", SignedArithmetic, K::Sub},
      {"arith.muli", SignedArithmetic, K::Mul}, {"arith.divsi", SignedArithmetic, K::FloorDiv},
      {"arith.remsi", SignedArithmetic, K::Mod}, {"arith.maxsi", SignedArithmetic, K::Max},
      {"arith.minsi", SignedArithmetic, K::Min}, {"arith.andi", SignedArithmetic, K::And},
      {"arith.ori", SignedArithmetic, K::Or}, {"arith.xori", SignedArithmetic, K::Xor},
      {"arith.shli", SignedArithmetic, K::Shl}, {"arith.shrsi", SignedArithmetic, K::Shr},
      {"math.absi", SignedArithmetic, K::Abs},
      {"arith.divui", UnsignedArithmetic, K::FloorDiv}, {"arith.remui", UnsignedArithmetic, K::Mod},
      {"arith.maxui", UnsignedArithmetic, K::Max}, {"arith.minui", UnsignedArithmetic, K::Min},
      {"arith.shrui", UnsignedArithmetic, K::Shr},

      {"tt.clampf", Clamp}, {"tt.mulhiui", MultiplyHigh}, {"arith.cmpi", CompareInts},
      {"arith.cmpf", CompareFloats}, {"arith.select", Select},
      {"arith.extf", Convert}, {"arith.truncf", Convert}, {"tt.fp_to_fp", Convert},
      {"arith.extsi", Convert}, {"arith.extui", Convert}, {"arith.trunci", Convert},
      {"arith.sitofp", Convert}, {"arith.uitofp", Convert}, {"arith.fptosi", Convert},
      {"arith.fptoui", Convert}, {"tt.bitcast", Bitcast}, {"arith.bitcast", Bitcast},
      {"tt.extern_elementwise", Extern}, {"tt.elementwise_inline_asm", Assembly},
      {"tt.addptr", AddPointer}, {"tt.ptr_to_int", PointerToInt}, {"tt.int_to_ptr", IntToPointer},

      {"tt.splat", Splat}, {"tt.unsplat", Unsplat}, {"tt.broadcast", Broadcast},
      {"tt.expand_dims", ExpandDims}, {"tt.trans", Transpose}, {"tt.reshape", Reshape},
      {"tt.join", Join}, {"tt.split", Split}, {"tt.cat", Concatenate}, {"tt.gather", Gather},
      {"tt.histogram", Histogram}, {"tt.reduce", Reduce}, {"tt.scan", Scan}, {"tt.dot", Dot},

      {"tt.load", Load}, {"tt.store", Store}, {"tt.atomic_rmw", Atomic},
      {"tt.atomic_cas", CompareAndSwap}, {"tt.make_tensor_descriptor", MakeDescriptor},
      {"tt.descriptor_load", DescriptorLoad}, {"tt.descriptor_store", DescriptorStore},
      {"tt.descriptor_reduce", DescriptorStore},

      {"tt.get_program_id", ProgramId}, {"tt.get_num_programs", ProgramCount},
      {"tt.print", Print}, {"tt.assert", Assert},
      // A program's accesses take effect in order, whether or not barriers stand between them.
      {"gpu.barrier", Hint}, {"ttg.barrier", Hint}, {"llvm.intr.assume", Hint},

      {"scf.for", For}, {"scf.while", While}, {"scf.if", If}, {"tt.call", Call},
      {"scf.yield", Yield}, {"scf.condition", Yield}, {"tt.reduce.return", Yield},
      {"tt.scan.return", Yield}, {"cf.br", Branch}, {"cf.cond_br", Branch}, {"tt.return", Return},
  };
  // clang-format on
}

std::string element_name(DType dtype) {
  if (dtype == DType::Bool) return "i1";
  if (ir::is_fp8(dtype)) return dtype == DType::E4M3 ? "f8E4M3FN" : "f8E5M2";
  if (!ir::is_int(dtype) || ir::is_signed_int(dtype)) return to_text(dtype);
  return fmt("ui{}", 8 * ir::size_bytes(dtype));
}

std::string with_sizes(const Ints& sizes, const std::string& element) {
  return sizes.empty() ? element : fmt("tensor<{}x{}>", join(sizes, "x"), element);
}

}  // namespace

std::string to_text(const Type& type) {
  const std::string element = element_name(type.dtype);
  if (type.kind == Type::Kind::Descriptor)
    return fmt("!tt.tensordesc<{}>", with_sizes(type.block, element));
  return with_sizes(type.shape, type.is_number() ? element : fmt("!tt.ptr<{}>", element));
}

const OpInfo* find_op(std::string_view name) {
  static const std::vector<OpInfo> ops = list_ops();
  const auto found = std::ranges::find(ops, name, &OpInfo::name);
  return found == ops.end() ? nullptr : &*found;
}

std::string_view Op::attribute(std::string_view key) const {
  const auto found = attributes.find(key);
  return found == attributes.end() ? std::string_view() : found->second;
}

Id Function::add_value(Type type, std::string name) {
  values.push_back({std::move(type), std::move(name)});
  return static_cast<Id>(values.size()) - 1;
}

const Function& Module::entry() const {
  const auto found = std::ranges::find(functions, true, &Function::is_public);
  expect(found != functions.end(), "a TTIR module has no public function");
  return *found;
}

const Function* Module::find(std::string_view name) const {
  const auto found = std::ranges::find(functions, name, &Function::name);
  return found == functions.end() ? nullptr : &*found;
}

void walk(const Block& block, const std::function<void(const Op&)>& visit) {
  for (const Op& op : block.ops) {
    visit(op);
    for (const Block& region : op.regions) walk(region, visit);
  }
}

const Op* find_first(const Function& function, Form form) {
  const Op* found = nullptr;
  walk(function.body(), [&](const Op& op) {
    if (found == nullptr && op.form() == form) found = &op;
  });
  return found;
}

Ints real_sizes(Ints shape) {
  std::erase(shape, 1);
  return shape;
}

}  // namespace deuteron::triton
