// `wgmma`. Each warp computes its 16 rows at issue, out of the kernel's sight; the accumulator's
// registers hold poison until the wait that retires the last product on them.
#include <bit>
#include <cstring>
#include <tuple>
#include <utility>

#include "cuda/emulator/cluster.h"
#include "cuda/emulator/fragments.h"
#include "cuda/emulator/instructions.h"

namespace deuteron::cuda::emulator {
namespace {

// A signalling NaN, so that even arithmetic in place changes its bits.
constexpr u32 kPoison = 0x7FA0DEAD;

void require(bool holds, const char* problem) {
  if (!holds) throw Fault{Code::Launch, problem};
}

/// A matrix in shared memory, indexed by M or N and by K.
class Operand {
 public:
  Operand(u64 descriptor, Format format, bool transposed, int extent)
      : format_(format),
        start_(field(descriptor, 0)),
        leading_bytes_(field(descriptor, 16)),
        stride_bytes_(field(descriptor, 32)),
        transposed_(transposed) {
    require(descriptor >> 62 == 1 && (descriptor >> 49 & 7) == 0,
            "gives wgmma a descriptor with a base offset or without the 128-byte swizzle, which "
            "the emulator does not model");
    require(!transposed || format.bytes == 2,
            "has wgmma transpose an operand that is not of 16 bits");
    const u32 row_bytes =
        transposed ? std::min<u32>(extent * format.bytes, kSwizzleBytes) : kDepthBytes;
    require(start_ % kSwizzleBytes + row_bytes <= kSwizzleBytes,
            "gives wgmma a descriptor whose rows cross a multiple of 128 bytes");
  }

  /// Sets `values[k * count + i]` to the element (first + i, k).
  void read(float* values, int first, int count, Block& block, const Access& access) const {
    const int chunk_elements = static_cast<int>(kChunkBytes) / format_.bytes;
    const int step = transposed_ ? 1 : count;
    for (int i = 0; i < count; i += transposed_ ? chunk_elements : 1) {
      for (int k = 0; k < format_.depth; k += transposed_ ? 1 : chunk_elements) {
        const u32 address = address_in(block.rank, swizzled(start_ + offset(first + i, k)));
        const void* chunk = block.memory.begin_async_read(address, kChunkBytes, access);
        for (int j = 0; j < chunk_elements; ++j)
          values[k * count + i + j * step] = format_.decode(chunk, j);
      }
    }
  }

 private:
  static u32 field(u64 descriptor, int shift) { return (descriptor >> shift & 0x3FFF) * 16; }

  /// Rows of 128 bytes come in groups of 8, a stride apart.
  u32 offset(u32 outer, u32 k) const {
    const u32 row = transposed_ ? k : outer, column = (transposed_ ? outer : k) * format_.bytes;
    return row / 8 * stride_bytes_ + row % 8 * kSwizzleBytes +
           column / kSwizzleBytes * leading_bytes_ + column % kSwizzleBytes;
  }

  Format format_;
  u32 start_;
  u32 leading_bytes_;
  u32 stride_bytes_;
  bool transposed_;
};

/// Calls `visit(register, its true value)`.
template <typename Visit>
void each_register(Accumulator& accumulator, const Visit& visit) {
  for (int lane = 0; lane < kLanes; ++lane) {
    for (int i = 0; i < accumulator.columns / 2; ++i) {
      visit(accumulator.registers[lane][i],
            accumulator
                .values[fragment_row(lane, i) * accumulator.columns + fragment_column(lane, i)]);
    }
  }
}

/// The accumulator that earlier products are working on, or else a new one.
std::list<Accumulator>::iterator claim_accumulator(Warp& warp) {
  const Wgmma& first = warp.operands_of<Wgmma>(0);
  for (auto busy = warp.accumulators.begin(); busy != warp.accumulators.end(); ++busy) {
    const u32* start = busy->registers[0];
    const auto* own = static_cast<const u32*>(first.d);
    if (start == own && busy->columns == first.n) return busy;
    require(own >= start + busy->columns / 2 || start >= own + first.n / 2,
            "starts a wgmma on part of an accumulator that is in flight");
  }
  require(warp.fenced_for_wgmma,
          "starts a wgmma on new registers with no wgmma_fence since the last wait");
  Accumulator& accumulator = warp.accumulators.emplace_front();
  accumulator.columns = first.n;
  accumulator.values.resize(size_t{kRows} * first.n);
  for (int lane = 0; lane < kLanes; ++lane)
    accumulator.registers[lane] = static_cast<u32*>(warp.operands_of<Wgmma>(lane).d);
  each_register(accumulator,
                [](u32& visible, u32& value) { value = std::exchange(visible, kPoison); });
  return warp.accumulators.begin();
}

void read_registers(float* a, Warp& warp, Format format, Product& product) {
  require(warp.fenced_for_wgmma, "gives wgmma registers with no wgmma_fence since the last wait");
  for (int lane = 0; lane < kLanes; ++lane) {
    const u32* words = product.a_registers[lane] = warp.operands_of<Wgmma>(lane).a_registers;
    std::copy_n(words, 4, product.a_words[lane].begin());
    read_left_fragment(a, words, lane, format);
  }
}

std::span<const Warp> warpgroup_of(const Warp& warp) {
  const size_t first = warp.index - warp.index % kWarpsPerGroup;
  require(first + kWarpsPerGroup <= warp.block->warps.size(),
          "uses wgmma in a warpgroup of under 128 threads");
  return warp.block->warps.subspan(first, kWarpsPerGroup);
}

const Wgmma& agreed_operands(Warp& warp) {
  const auto common = [](const Wgmma& w) {
    return std::tuple(w.a_registers == nullptr, w.a, w.b, w.n, w.type, w.transpose_a, w.transpose_b,
                      w.add);
  };
  const Wgmma& first = warp.operands_of<Wgmma>(0);
  for (int lane = 1; lane < kLanes; ++lane) {
    require(common(warp.operands_of<Wgmma>(lane)) == common(first),
            "is in a warp whose lanes give wgmma different operands");
  }
  require(first.n >= 8 && first.n <= kMostColumns && first.n % 8 == 0,
          "gives wgmma an N that is not a multiple of 8 up to 256");
  return first;
}

void issue(Warp& warp) {
  const Wgmma& operands = agreed_operands(warp);
  const Moment moment{++warp.products_issued,
                      Agents::of(Agents::Products, warpgroup_of(warp)[0].number)};
  const Access access{"wgmma", moment, warp.clock};
  const Format format(operands.type);
  Product product{moment, claim_accumulator(warp)};

  float a[kDepthBytes * kRows];
  thread_local std::vector<float> b(size_t{kDepthBytes} *
                                    kMostColumns);  // Kept off the many stacks.
  if (operands.a_registers != nullptr) {
    read_registers(a, warp, format, product);
    warp.release_to(warp.registers_filled);
  } else {
    Operand(operands.a, format, operands.transpose_a, kWarpsPerGroup * kRows)
        .read(a, warp.index % kWarpsPerGroup * kRows, kRows, *warp.block, access);
  }
  Operand(operands.b, format, operands.transpose_b, operands.n)
      .read(b.data(), 0, operands.n, *warp.block, access);
  multiply(product.accumulator->values.data(), a, b.data(), format, operands.n, operands.add);

  ++product.accumulator->in_flight;
  warp.products.add(product);
  wake(warp.block->product_waiters);
}

void retire(Warp& warp, const Product& product) {
  for (int lane = 0; lane < kLanes && product.a_registers[lane] != nullptr; ++lane) {
    require(std::ranges::equal(product.a_words[lane], std::span(product.a_registers[lane], 4)),
            "is in a warp that changed a register operand of a wgmma in flight");
  }
  if (product.a_registers[0] !=
      nullptr) {  // The loads that fed it are over too, in all four warps.
    for (const Warp& other : warpgroup_of(warp)) warp.clock.merge(other.registers_filled);
  }
  warp.clock.pass(product.moment);
  warp.fenced_for_wgmma = false;
  if (--product.accumulator->in_flight > 0) return;
  each_register(*product.accumulator, [](u32& visible, const u32& value) {
    require(visible == kPoison, "is in a warp that changed the accumulator of a wgmma in flight");
    visible = value;
  });
  warp.accumulators.erase(product.accumulator);
}

void wgmma(const Wgmma& operands) {
  Cluster& cluster = Cluster::running();
  Wgmma own = operands;
  cluster.as_warp("wgmma", &own, [&] { issue(cluster.warp()); });
}

void wgmma_fence() {
  Cluster& cluster = Cluster::running();
  cluster.as_warp("wgmma_fence", nullptr, [&] { cluster.warp().fenced_for_wgmma = true; });
}

void wgmma_commit() {
  Cluster& cluster = Cluster::running();
  cluster.as_warp("wgmma_commit", nullptr, [&] { cluster.warp().products.commit(); });
}

/// A product is the whole warpgroup's: once one warp has waited, all four have read its operands.
void wgmma_wait(int pending) {
  Cluster& cluster = Cluster::running();
  Warp& warp = cluster.warp();
  cluster.as_warp("wgmma_wait", nullptr, [&] {
    for (; const Product* product = warp.products.due(pending); warp.products.retire()) {
      const auto has_issued = [&](const Warp& other) {
        return other.products_issued >= product->moment.time;
      };
      cluster.wait(
          warp.block->product_waiters,
          [&] { return std::ranges::all_of(warpgroup_of(warp), has_issued); },
          [] { return std::string("for a wgmma that part of its warpgroup has not issued"); });
      retire(warp, *product);
    }
  });
}

}  // namespace

void add_wgmma_instructions(Calls& calls) {
  calls.wgmma = wgmma;
  calls.wgmma_fence = wgmma_fence;
  calls.wgmma_commit = wgmma_commit;
  calls.wgmma_wait = wgmma_wait;
}

}  // namespace deuteron::cuda::emulator
