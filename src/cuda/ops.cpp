#include "cuda/ops.h"

#include <algorithm>

#include "support/math.h"

namespace deuteron::cuda {
namespace {

int64_t product(const std::vector<Spread::Run>& runs) {
  int64_t count = 1;
  for (const Spread::Run& run : runs) count *= run.size;
  return count;
}

void add_run(Spread& spread, int64_t stride, int64_t size) {
  const int64_t in_warp = std::clamp<int64_t>(kWarpThreads / stride, 1, size);
  if (in_warp > 1) spread.lanes.push_back({stride, in_warp});
  if (size > in_warp) spread.warps.push_back({stride * in_warp, size / in_warp});
}

}  // namespace

Spread Spread::over(const ir::Layout& layout, int dim) {
  Spread spread;
  int64_t stride = 1;
  for (const ir::Digit& digit : layout.threads) {
    if (digit.dim == dim) add_run(spread, stride, digit.size);
    stride *= digit.size;
  }
  for (const ir::Digit& digit : layout.blocks) spread.cluster *= digit.dim == dim ? digit.size : 1;
  return spread;
}

Spread Spread::of(const ir::Op* op) {
  Spread spread;
  const auto& pairs = op->get<ir::Ints>("spread");
  for (size_t i = 0; i < pairs.size(); i += 2) add_run(spread, pairs[i], pairs[i + 1]);
  spread.cluster = op->get("cluster");
  return spread;
}

ir::Attributes Spread::attributes() const {
  ir::Ints pairs;
  for (const auto* runs : {&lanes, &warps}) {
    for (const Run& run : *runs) pairs.insert(pairs.end(), {run.stride, run.size});
  }
  return {{"spread", pairs}, {"cluster", cluster}};
}

int64_t Spread::lane_count() const { return product(lanes); }

int64_t Spread::warp_count() const { return product(warps) * cluster; }

int64_t exchange_bytes(ir::DType dtype) { return std::max(size_bytes(dtype), 4); }

int64_t shared_bytes(const ir::Type& type) {
  return round_up(type.layout->slot_count() * size_bytes(type.dtype), kPanelRowBytes);
}

bool synchronizes(const ir::Op* op) {
  using enum ir::OpKind;
  return op->kind == ToShared || op->kind == Sync ||
         (op->kind == ReduceThreads && Spread::of(op).warp_count() > 1);
}

}  // namespace deuteron::cuda
