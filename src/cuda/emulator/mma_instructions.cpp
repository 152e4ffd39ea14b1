// `mma.sync` and `ldmatrix`, which a warp runs together and at once.
#include <cstring>

#include "cuda/emulator/cluster.h"
#include "cuda/emulator/fragments.h"
#include "cuda/emulator/instructions.h"

namespace deuteron::cuda::emulator {
namespace {

constexpr int kColumns = 8;

/// Word m of lane 4r + c is elements 2c and 2c + 1 of row r of matrix m, or of its column r.
void load_matrices(u32* words, u32 address, bool transposed) {
  struct Request {
    u32* words;
    u32 address;
  } own{words, address};
  Warp& warp = Cluster::running().warp();
  Cluster::running().as_warp("load_matrices", &own, [&] {
    u16 rows[kLanes][8];
    for (int lane = 0; lane < kLanes; ++lane) {
      warp.block->memory.load(rows[lane], warp.operands_of<Request>(lane).address, sizeof rows[0],
                              warp.access("load_matrices"));
    }
    for (int i = 0; i < 4 * kLanes; ++i) {
      const int lane = i / 4;
      const auto element = [&](int c) -> u32 {
        return transposed ? rows[i % 4 * 8 + c][lane / 4] : rows[i % 4 * 8 + lane / 4][c];
      };
      warp.operands_of<Request>(lane).words[i % 4] =
          element(lane % 4 * 2) | element(lane % 4 * 2 + 1) << 16;
    }
  });
}

void mma(Operands type, void* d, const u32* a, const u32* b) {
  struct Request {
    u32* d;
    const u32* a;
    const u32* b;
  } own{static_cast<u32*>(d), a, b};
  Warp& warp = Cluster::running().warp();
  Cluster::running().as_warp("mma", &own, [&] {
    const Format format(type);
    const int run = 4 / format.bytes;
    float left[kDepthBytes * kRows];
    float right[kDepthBytes * kColumns];
    u32 sums[kRows * kColumns];
    const auto sum_of = [&](int lane, int i) -> u32& {
      return sums[fragment_row(lane, i) * kColumns + fragment_column(lane, i)];
    };
    for (int lane = 0; lane < kLanes; ++lane) {
      const Request& request = warp.operands_of<Request>(lane);
      read_left_fragment(left, request.a, lane, format);
      for (int i = 0; i < 2 * run; ++i) {
        right[((i / run * 4 + lane % 4) * run + i % run) * kColumns + lane / 4] =
            format.decode(request.b, i);
      }
      for (int i = 0; i < 4; ++i) sum_of(lane, i) = request.d[i];
    }
    multiply(sums, left, right, format, kColumns, true);
    for (int i = 0; i < 4 * kLanes; ++i)
      warp.operands_of<Request>(i / 4).d[i % 4] = sum_of(i / 4, i % 4);
  });
}

}  // namespace

void add_mma_instructions(Calls& calls) {
  calls.load_matrices = load_matrices;
  calls.mma = mma;
}

}  // namespace deuteron::cuda::emulator
