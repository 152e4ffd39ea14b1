// The tensor cores and the copies that every GPU from sm_80 on has: `mma.sync` and `cp.async`. They
// use the layouts of `wgmma` and TMA, so the rest of the back end need not know.
#include <algorithm>
#include <numeric>

#include "cuda/emitter.h"

namespace deuteron::cuda {

using namespace ir;

/// Loads 16 lanes by 32 bytes of a shared operand as four matrices. `first` and `depth` say where,
/// and `own` is the warp's part of `first`.
void Emitter::load_fragment(const Text& words, const Value* shared, int k, bool is_left,
                            const Text& own, const Text& first, const Text& depth) {
  const bool is_across = shared->type.layout->slots[0].dim != k;
  const bool has_16_lanes = lowering_.mapping.lanes(shared->type.axes[1 - k]) > 8;
  const Text lane_half = !has_16_lanes ? "0" : is_left ? "thread / 8 % 2" : "thread / 16 % 2";
  const Text depth_half = is_left ? "thread / 16 % 2" : "thread / 8 % 2";
  std::vector<Text> varying{
      sum_text({own, times_text(lane_half, 8), is_across ? "0" : "thread % 8"}),
      sum_text({times_text(depth_half, wgmma_depth(shared->dtype()) / 2),
                is_across ? "thread % 8" : "0"})};
  std::vector<Text> fixed{first, depth};
  if (k == 0) {
    std::swap(varying[0], varying[1]);
    std::swap(fixed[0], fixed[1]);
  }
  out_.line("load_matrices<{}>({}, {} + swizzle({}, {}));", int{is_across}, words,
            names_.at(shared), shared_offset(shared, varying), shared_offset(shared, fixed));
}

/// Each warp multiplies its own rows by all columns, and is done when this is.
void Emitter::emit_mma(const Op* op) {
  const Value* a = op->operands[0];
  const Value* b = op->operands[1];
  const Value* result = op->result();
  const auto b_k = static_cast<int>(op->get("b_k"));
  const int64_t columns = result->type.layout->extent(1 - lowering_.mapping.row_dim());
  const int64_t depth = lowering_.mapping.lanes(b->type.axes[b_k]);
  const int64_t step = wgmma_depth(b->dtype());
  const int64_t row_blocks = slot_count(result) / (columns / 2);

  // With few columns, several sums keep the tensor cores from waiting for their own results.
  const int64_t chains = std::gcd(depth / step, std::max<int64_t>(16 / slot_count(result), 1));
  const Text sums = out_.fresh_name("sums");
  out_.line("{} {}[{}][{}] = {{}};", c_type(result->dtype()), sums, chains, slot_count(result), "");
  each(slot_count(result), 1,
       [&](const Text& i) { out_.line("{}[0][{}] = {};", sums, i, read(op->operands[2], i)); });
  const Text held = is_shared(a) ? "" : array_of(a);
  const Text own_rows =
      fmt("thread / 128 * {} + thread / 32 % 4 * {}", row_blocks * kWgmmaRows, kWarpRows);

  const auto multiply = [&](const Text& k, const Text& j) {
    out_.line("u32 right[4];");
    load_fragment("right", b, b_k, false, "0", j, k);
    each(row_blocks, 1, [&](const Text& i) {
      const Text left = held.empty() ? fmt("left[{}]", i)
                                     : fmt("&{}[({} * {} + {}) / {} * 4]", held, i, depth, k, step);
      for (int64_t half = 0; half < std::min<int64_t>(columns / 8, 2); ++half) {
        out_.line("{}(&{}[{} / {} % {}][{} * {} + {} / 2 + {}], {}, &right[{}]);",
                  use(mma_instruction(b->dtype())), sums, k, step, chains, i, columns / 2, j,
                  4 * half, left, 2 * half);
      }
    });
  };
  const auto step_in_depth = [&](const Text& k) {
    if (held.empty()) {
      out_.line("u32 left[{}][4];", row_blocks);
      each(row_blocks, 1, [&](const Text& i) {
        load_fragment(fmt("left[{}]", i), a, static_cast<int>(op->get("a_k")), true, own_rows,
                      times_text(i, kWgmmaRows), k);
      });
    }
    each(
        columns, 16, [&](const Text& j) { multiply(k, j); }, "j");
  };
  out_.block("", [&] { each(depth, step, step_in_depth, "k"); });
  define(result, [&](const Text& i) {
    Text total = fmt("{}[0][{}]", sums, i);
    for (int64_t chain = 1; chain < chains; ++chain) {
      total = apply(OpKind::Add, result->dtype(), {total, fmt("{}[{}][{}]", sums, chain, i)});
    }
    return total;
  });
}

void Emitter::copy_load(Access load, const Value* shared) {
  const Value* tile = load.value();
  const int64_t width = access_width(load);
  const int64_t bytes = width * size_bytes(tile->dtype());
  const Formula address = address_of(load);
  each(slot_count(tile), width, [&](const Text& i) {
    out_.line("copy_async<{}>({}, {}, {});", bytes, shared_address(shared, tile, i), address(i),
              load.has_mask() ? fmt("{} ? {} : 0", read(load.mask(), i), bytes) : to_text(bytes));
  });
}

/// What a TMA load of the tile would do, by a warpgroup: eight threads to a row of a panel.
void Emitter::copy_tile(const Type& tile, const TensorMapSpec& map, const Text& to,
                        const std::vector<Text>& at) {
  const auto number = [&](HostInt x) {
    return x.scalar < 0 ? to_text(x.constant) : scalar(kernel_.scalars[x.scalar]);
  };
  const int bytes = size_bytes(tile.dtype);
  const int64_t rows = map.box[1];
  const int64_t rows_at_once = kWarpgroupThreads / 8;
  out_.block("", [&] {
    out_.line("const i32 column = {} + thread_index() % 8 * {};", at[0], kVectorBytes / bytes);
    out_.line("const i32 row = thread_index() / 8;");
    std::vector<Text> terms{pointers_.at(kernel_.tensors[map.tensor]), "column"};
    std::vector<Text> inside{fmt("u32({} + row + i) < {}", at[1], number(map.sizes[1]))};
    for (size_t dim = 1; dim < at.size(); ++dim) {
      terms.push_back(
          fmt("i64({}{}) * {}", at[dim], dim == 1 ? " + row" : "", number(map.strides[dim])));
      if (dim > 1) inside.push_back(fmt("u32({}) < {}", at[dim], number(map.sizes[dim])));
    }
    out_.line("const auto from = {};", join(terms, " + "));
    const auto panel = [&](const Text& j) {
      out_.line("const u32 bytes = chunk_bytes<{}>(column + {}, {});", bytes, j,
                number(map.sizes[0]));
      out_.line("#pragma unroll");
      out_.block(fmt("for (int i = 0; i < {}; i += {})", rows, rows_at_once), [&] {
        if (rows % rows_at_once != 0) out_.line("if (row + i >= {}) break;", rows);
        const Text offset = fmt("{} * {} + i * {}", j, rows * bytes, kPanelRowBytes);
        out_.line(
            "copy_async<16>({} + swizzle(thread_index() * 16{} {}), from + {} + i64(i) * {}, {} ? "
            "bytes : 0);",
            to, rows % 8 == 0 ? "," : " +", offset, j, number(map.strides[1]),
            join(inside, " && "));
      });
    };
    each(tile.layout->extent(tile.layout->slots[0].dim), panel_columns(tile.dtype), panel, "j");
  });
}

}  // namespace deuteron::cuda
