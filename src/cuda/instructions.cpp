#include "cuda/instructions.h"

#include <vector>

#include "schedule/gpu.h"
#include "support/text.h"

namespace deuteron::cuda {
namespace {

/// `pattern` for each number of [first, first + count), between commas.
std::string listed(std::string_view pattern, int64_t first, int64_t count) {
  std::vector<std::string> items;
  for (int64_t i = first; i < first + count; ++i) items.push_back(fmt(pattern, i));
  return join(items);
}

Instruction define(const std::string& name, const std::string& parameters, const std::string& ptx,
                   const std::string& constraints) {
  return {name, fmt("template <> __device__ __forceinline__ void {}({}) {\n"
                    "  asm volatile(\"{}\"\n      {});\n}\n",
                    name, parameters, ptx, constraints)};
}

Instruction tma_fetch(std::string_view name, int rank, std::string_view option,
                      std::string_view operand) {
  return define(
      fmt("{}<{}>", name, rank),
      fmt("u32 to, const TensorMap& map, u32 barrier, const i32 (&at)[{}]", rank),
      fmt("cp.async.bulk.tensor.{}d.shared::cluster.global.mbarrier::complete_tx::bytes{} "
          "[%0], [%1, {{}}], [%2]{};",
          rank, option, listed("%{}", 3, rank), operand),
      fmt(R"(:: "r"(to), "l"(&map), "r"(barrier), {} : "memory")",
          listed(R"("r"(at[{}]))", 0, rank)));
}

}  // namespace

Instruction tma_load_instruction(int rank) { return tma_fetch("tma_load", rank, "", ""); }

Instruction tma_load_once_instruction(int rank) {
  // What `createpolicy.fractional.L2::evict_first` gives.
  return tma_fetch("tma_load_once", rank, ".L2::cache_hint", ", 0x12F0000000000000");
}

Instruction tma_multicast_instruction(int rank) {
  return tma_fetch("tma_multicast", rank, ".multicast::cluster",
                   fmt(", {}", (1 << kPairedBlocks) - 1));
}

Instruction tma_store_instruction(int rank, bool adds) {
  return define(
      fmt(adds ? "tma_add<{}>" : "tma_store<{}>", rank),
      fmt("const TensorMap& map, u32 from, const i32 (&at)[{}]", rank),
      fmt("cp{}.async.bulk.tensor.{}d.global.shared::cta{}.bulk_group [%0, {{}}], [%1];",
          adds ? ".reduce" : "", rank, adds ? ".add" : "", listed("%{}", 2, rank)),
      fmt(R"(:: "l"(&map), "r"(from), {} : "memory")", listed(R"("r"(at[{}]))", 0, rank)));
}

Instruction vector_sum_instruction(ir::DType dtype, int64_t words) {
  const bool is_single = dtype == ir::DType::F32;
  const std::string type = is_single ? "f32" : fmt("{}x2", dtype);
  const std::string vector = words > 1
                                 ? fmt("v{}.{} [%0], {{}}", words, type, listed("%{}", 1, words))
                                 : type + " [%0], %1";
  return define(is_single ? fmt("atomic_add_floats<{}>", words)
                          : fmt("atomic_add_halves<Operands::{}, {}>", dtype, words),
                fmt("void* address, const {}* from", is_single ? "f32" : "u32"),
                fmt("red.global.add.{}{};", is_single ? "" : "noftz.", vector),
                fmt(R"(:: "l"(address), {} : "memory")",
                    listed(is_single ? R"("f"(from[{}]))" : R"("r"(from[{}]))", 0, words)));
}

std::string operand_name(ir::DType dtype) {
  return is_int(dtype) ? "s8" : dtype == ir::DType::F32 ? "tf32" : to_text(dtype);
}

Instruction mma_instruction(ir::DType dtype) {
  const std::string type = operand_name(dtype);
  const std::string sum = is_int(dtype) ? "s32" : "f32";
  return define(
      fmt("mma<Operands::{}>", type),
      fmt("{}* d, const u32* a, const u32* b", is_int(dtype) ? "i32" : "f32"),
      fmt("mma.sync.aligned.m16n8k{}.row.col.{}.{}.{}.{} {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, "
          "%9}, {%0, %1, %2, %3};",
          wgmma_depth(dtype), sum, type, type, sum),
      fmt(": {} : {}, {}", listed(is_int(dtype) ? R"("+r"(d[{}]))" : R"("+f"(d[{}]))", 0, 4),
          listed(R"("r"(a[{}]))", 0, 4), listed(R"("r"(b[{}]))", 0, 2)));
}

Instruction wgmma_instruction(ir::DType dtype, int64_t columns, bool a_in_registers,
                              bool transpose_a, bool transpose_b) {
  const int64_t count = columns / 2;
  const bool is_integer = is_int(dtype);
  const std::string type = operand_name(dtype);
  const std::string transposes = a_in_registers ? fmt("{}", int{transpose_b})
                                                : fmt("{}, {}", int{transpose_a}, int{transpose_b});
  const std::string options = is_integer ? "" : is_half(dtype) ? ", 1, 1, " + transposes : ", 1, 1";
  const std::string a =
      a_in_registers ? fmt("{{}}", listed("%{}", count + 2, 4)) : fmt("%{}", count + 2);
  return define(
      fmt("wgmma_{}<Operands::{}, {}, {}>", a_in_registers ? "registers" : "shared", type, columns,
          transposes),
      fmt("{}* d, {} a, u64 b, bool add", is_integer ? "i32" : "f32",
          a_in_registers ? "const u32*" : "u64"),
      fmt("{.reg .pred p; setp.ne.b32 p, %{}, 0; wgmma.mma_async.sync.aligned.m64n{}k{}.{}.{}.{} "
          "{{}}, {}, %{}, p{};}",
          count + 1, columns, wgmma_depth(dtype), is_integer ? "s32" : "f32", type, type,
          listed("%{}", 0, count), a, count, options),
      fmt(R"(: {} : "l"(b), "r"(i32(add)), {})",
          listed(is_integer ? R"("+r"(d[{}]))" : R"("+f"(d[{}]))", 0, count),
          a_in_registers ? listed(R"("r"(a[{}]))", 0, 4) : R"("l"(a))"));
}

}  // namespace deuteron::cuda
