#include "cuda/ops.h"

#include <algorithm>
#include <bit>
#include <numeric>

#include "passes/access_facts.h"
#include "support/math.h"

namespace deuteron::cuda {
namespace {

constexpr int64_t kMostScratchBytes = 32768;

/// The weight, in an index read in `digits`, of the bit that adds `distance` to `dim`; or 0.
int64_t place_of(const ir::Digits& digits, int64_t dim, int64_t distance) {
  int64_t place = 1;
  for (const ir::Digit& digit : digits) {
    if (digit.dim == dim && digit.stride <= distance && distance < digit.stride * digit.size) {
      return place * distance / digit.stride;
    }
    place *= digit.size;
  }
  return 0;
}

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

Partner Partner::of(const ir::Op* op) {
  const ir::Type& type = op->result()->type;
  const ir::Layout& layout = *type.layout;
  const int64_t dim = op->get("dim");
  Partner partner{place_of(layout.slots, dim, op->get("distance")),
                  place_of(layout.threads, dim, op->get("distance")),
                  std::gcd(layout.run_length(static_cast<int>(dim)), op->get("equal"))};
  const auto most =
      static_cast<uint64_t>(kMostScratchBytes / size_of(layout.threads) / size_bytes(type.dtype));
  partner.slots_a_round =
      std::gcd(layout.slot_count(), partner.run * static_cast<int64_t>(std::bit_floor(most)));
  return partner;
}

int64_t scratch_bytes(const ir::Op* op) {
  if (op->has("shares")) {
    const ir::Type& type = op->result()->type;
    int64_t bytes = size_bytes(type.dtype);
    for (int dim = 0; dim < type.rank(); ++dim) bytes *= type.layout->extent(dim);
    return bytes;
  }
  if (op->kind != ir::OpKind::Exchange) return 0;
  const ir::Type& type = op->result()->type;
  const Partner partner = Partner::of(op);
  if (partner.threads < kWarpThreads) return 0;
  return partner.slots_a_round / partner.run * size_of(type.layout->threads) *
         size_bytes(type.dtype);
}

ir::Ints neighbours(const ir::Layout& layout, int dim, int64_t most) {
  ir::Ints slots{0};
  while (most % (2 * std::ssize(slots)) == 0) {
    const int64_t count = std::ssize(slots);
    const auto doubles = [&](ir::Digit digit) {
      return digit.dim == dim && count % digit.stride == 0 &&
             digit.stride * digit.size % (2 * count) == 0;
    };
    if (std::ranges::none_of(layout.slots, doubles)) break;
    const int64_t place = place_of(layout.slots, dim, count);
    for (int64_t i = 0; i < count; ++i) slots.push_back(slots[i] + place);
  }
  return slots;
}

int64_t access_width(ir::Access access) {
  const int dim = contiguous_dim(access);
  return dim < 0 ? 1
                 : std::gcd(access.op->get("vector"), access.value()->type.layout->run_length(dim));
}

bool has_copies(const ir::Value* value) {
  return value->is_scalar() ||
         std::ranges::any_of(value->type.layout->threads, [](ir::Digit digit) {
           return digit.dim == ir::Digit::kCopies && digit.size > 1;
         });
}

int64_t exchange_bytes(ir::DType dtype) { return std::max(size_bytes(dtype), 4); }

int64_t handover_width(const ir::Value* value) {
  return size_bytes(value->dtype()) == 4 && slot_count(value) % 4 == 0 ? 4 : 1;
}

int64_t handover_threads(const ir::Value* value, int64_t threads) {
  if (value->is_scalar() || value->type.layout->threads.empty()) return threads;
  const ir::Digit last = value->type.layout->threads.back();
  if (last.dim == ir::Digit::kCopies || !value->type.axes[last.dim]->factors.empty())
    return threads;
  const int64_t used = ceil_div(value->type.axes[last.dim]->block, last.stride);
  return threads / last.size * std::min(used, last.size);
}

int64_t shared_bytes(const ir::Type& type) {
  return round_up(type.layout->slot_count() * size_bytes(type.dtype), kPanelAlignment);
}

bool synchronizes(const ir::Op* op) {
  using enum ir::OpKind;
  return op->kind == ToShared || op->kind == Sync || scratch_bytes(op) > 0 ||
         (op->kind == ReduceThreads && Spread::of(op).warp_count() > 1);
}

}  // namespace deuteron::cuda
