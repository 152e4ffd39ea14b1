#include "cuda/mapping.h"

#include <algorithm>
#include <numeric>

#include "cuda/ops.h"
#include "passes/access_facts.h"
#include "passes/integer_facts.h"
#include "schedule/dot_chains.h"
#include "support/math.h"

namespace deuteron::cuda {

using namespace ir;

namespace {

// Up to this many elements a thread, repeating a tile in each block costs less than an exchange.
constexpr int64_t kMostRepeatedSlots = 8;

const Axis* longest_axis(const Type& type) {
  return *std::ranges::max_element(type.axes, {}, &Axis::block);
}

}  // namespace

int64_t vector_width(Access access, const Uses& uses) {
  const int dim = contiguous_dim(access);
  if (dim < 0) return 1;
  const Tensor* tensor = access.tensor();
  int64_t width =
      std::max(std::min(tensor->alignment_bytes, kVectorBytes) / size_bytes(tensor->dtype), 1);
  const auto limit = [&](int64_t multiple) { width = std::gcd(width, multiple); };

  const std::vector<Index> indices = access.indices();
  for (size_t i = 0; i < indices.size(); ++i) {
    int64_t multiple = std::gcd(known_multiple(indices[i].base), kVectorBytes);
    if (indices[i].dim >= 0 && indices[i].dim != dim)
      multiple = std::gcd(multiple, indices[i].step);
    limit(multiple * std::gcd(known_multiple(tensor->strides[i]), kVectorBytes));
  }
  // A vector must be valid or masked as a whole.
  const Axis* axis = access.value()->type.axes[dim];
  limit(equal_run(access.mask(), dim));
  limit(axis->block);
  if (const auto range = uses.range_of(axis, access.op); range && !is_always_full(*range)) {
    limit(known_multiple(range->begin));
    limit(known_multiple(range->end));
  }
  return width;
}

Mapping::Mapping(const Kernel& kernel, const CudaSchedule& schedule)
    : threads_(schedule.threads),
      cluster_(schedule.cluster),
      tensor_cores_(schedule.tensor_cores),
      transposed_(schedule.transposed),
      may_split_columns_(schedule.wgmma && !schedule.transposed),
      votes_(contiguity_votes(kernel)) {
  choose_vectors(kernel);
  if (ops_of_kind(kernel.root, OpKind::Dot).empty()) {
    pad_long_axes(kernel);
  } else {
    pad_for_wgmma(kernel);
  }
  pad_for_butterflies(kernel);
}

void Mapping::pad_for_butterflies(const Kernel& kernel) {
  walk(kernel.root, [&](const Op* op) {
    if (!is_butterfly(op->kind)) return;
    const Axis* axis = op->operands[0]->type.axes[op->get("dim")];
    const int64_t padded = next_power_of_two(lanes(axis));
    lanes_[axis] = padded;
  });
}

void Mapping::choose_vectors(const Kernel& kernel) {
  const Uses uses(kernel);
  std::map<const Axis*, int> widest_bytes;
  for (const Access access : accesses_under(kernel.root)) {
    const int dim = contiguous_dim(access);
    if (dim < 0) continue;
    const Axis* axis = access.value()->type.axes[dim];
    vectors_[axis] = std::max(vectors_[axis], vector_width(access, uses));
    widest_bytes[axis] = std::max(widest_bytes[axis], size_bytes(access.tensor()->dtype));
  }
  // Past two vectors a thread, neighbouring threads no longer share memory sectors.
  for (auto& [axis, width] : vectors_) {
    width = std::min<int64_t>(width, 2 * kVectorBytes / widest_bytes[axis]);
  }
}

void Mapping::pad_for_wgmma(const Kernel& kernel) {
  const int64_t rows = int64_t{kWgmmaRows} * threads_ / kWarpgroupThreads;
  std::vector<const Op*> dots;
  for (const Op* dot : ops_of_kind(kernel.root, OpKind::Dot)) {
    if (on_tensor_cores(dot)) dots.push_back(dot);
  }
  for (const Op* dot : dots) {
    const auto pad = [&](const Axis* axis, int64_t unit) {
      lanes_[axis] = std::max(lanes_[axis], round_up(axis->block, unit));
    };
    const Axis* columns = dot->result()->type.axes[1 - row_dim()];
    const Axis* own_rows = dot->result()->type.axes[row_dim()];
    const bool is_split =
        may_split_columns_ && splits_columns(dot, dots, own_rows->block, threads_);
    pad(own_rows, is_split ? kWgmmaRows : rows);
    // Neither half may start within a panel and end in the next.
    if (is_split) pad(columns, std::max<int64_t>(next_power_of_two(columns->block), 32));
    pad(columns, columns->block > 8 || !transposed_ ? 16 : 8);
    pad(dot->operands[0]->type.axes[1], std::max(wgmma_depth(dot->operands[0]->dtype()), 16));
  }
}

// A cluster shares out the largest tile, and the other large ones that have no axis in a tile with
// it, such as those of a second loop. Else each block would compute all of them.
void Mapping::pad_long_axes(const Kernel& kernel) {
  std::vector<const Type*> tiles;
  std::set<std::vector<Axis*>> seen;
  walk(kernel.root, [&](const Op* op) {
    for (const Value* result : op->results) {
      if (element_count(result->type) > 1 && seen.insert(result->type.axes).second)
        tiles.push_back(&result->type);
    }
  });
  if (tiles.empty()) return;
  std::ranges::stable_sort(tiles, std::greater{}, [](const Type* t) { return element_count(*t); });
  pad_longest_axis(*tiles[0]);
  for (const Type* tile : tiles) {
    if (cluster_ == 1 || element_count(*tile) <= kMostRepeatedSlots * threads_) break;
    const auto forbids = [&](const Type* other) {
      const auto own = std::ranges::count(other->axes, longest_axis(*tile));
      return own > 0 && own + count_shared_out(other->axes) > 1;
    };
    if (std::ranges::none_of(tiles, forbids)) pad_longest_axis(*tile);
  }
}

// A power of two would waste up to half of the registers that hold a long row.
void Mapping::pad_longest_axis(const Type& type) {
  const Axis* axis = longest_axis(type);
  const int64_t others = next_power_of_two(element_count(type) / axis->block);
  const int64_t threads_along = std::max<int64_t>(threads_ / others, kWarpThreads);
  const int64_t unit = vector(axis) * threads_along * cluster_;
  lanes_[axis] = std::min(round_up(axis->block, unit), round_up(lanes(axis), cluster_));
  if (cluster_ > 1) shared_out_.insert(axis);
}

int64_t Mapping::count_shared_out(const std::vector<Axis*>& axes) const {
  return std::ranges::count_if(axes, [&](const Axis* axis) { return shared_out_.contains(axis); });
}

int64_t Mapping::lanes(const Axis* axis) const {
  const auto found = lanes_.find(axis);
  return found != lanes_.end() ? found->second : next_power_of_two(axis->block);
}

int64_t Mapping::vector(const Axis* axis) const {
  const auto found = vectors_.find(axis);
  return found != vectors_.end() ? found->second : 1;
}

bool Mapping::on_tensor_cores(const Op* dot) const {
  const Type& type = dot->result()->type;
  return tensor_cores_ && has_wgmma_types(dot) && type.rank() == 2;
}

std::vector<int> Mapping::order(const std::vector<Axis*>& axes, int fast_dim) const {
  std::vector<int> dims(axes.size());
  std::iota(dims.rbegin(), dims.rend(), 0);
  const auto weight = [&](int dim) {
    if (dim == fast_dim) return INT64_MAX;
    const auto found = votes_.find(axes[dim]);
    return found != votes_.end() ? found->second : 0;
  };
  std::ranges::stable_sort(dims, std::greater{}, weight);
  return dims;
}

Layout Mapping::blocked(const std::vector<Axis*>& axes, int fast_dim) const {
  const std::vector<int> dims = order(axes, fast_dim);
  Layout layout;
  std::vector<int64_t> left;                     // The lanes of one block that no digit covers yet,
  std::vector<int64_t> covered(axes.size(), 1);  // and the stride of the next digit.
  for (const Axis* axis : axes) left.push_back(lanes(axis));
  const auto found = std::ranges::find_first_of(axes, shared_out_);
  const int cluster_dim =
      found == axes.end() ? Digit::kCopies : static_cast<int>(found - axes.begin());
  if (cluster_dim >= 0) left[cluster_dim] /= cluster_;
  const auto take = [&](Digits& digits, int dim, int64_t most) {
    const int64_t size = std::gcd(most, left[dim]);
    digits.push_back({size, dim, covered[dim]});
    left[dim] /= size;
    covered[dim] *= size;
    return size;
  };

  take(layout.slots, dims[0], vector(axes[dims[0]]));
  int64_t spare = kWarpThreads;
  for (const int dim : dims) spare /= take(layout.threads, dim, spare);
  layout.threads.push_back({spare});

  // Warps are shared out from the slowest dimension, but numbered from the fastest. Where all
  // accesses gather, they too start at the fastest, so that no two work out the same indices.
  std::vector<int> by_claim = dims;
  if (!votes_.empty()) std::ranges::reverse(by_claim);
  spare = threads_ / kWarpThreads;
  std::vector<int64_t> warps(axes.size());
  for (const int dim : by_claim) spare /= warps[dim] = std::gcd(spare, left[dim]);
  for (const int dim : dims) take(layout.threads, dim, warps[dim]);
  layout.threads.push_back({spare});

  // Blocks interleave below a thread's further slots, so that only the last slots can be masked.
  layout.blocks = {{cluster_, cluster_dim, cluster_dim >= 0 ? covered[cluster_dim] : 0}};
  if (cluster_dim >= 0) covered[cluster_dim] *= cluster_;
  for (const int dim : dims) take(layout.slots, dim, left[dim]);
  return layout.canonical();
}

int64_t Mapping::column_parts(const std::vector<Axis*>& axes) const {
  const int64_t warpgroups = threads_ / kWarpgroupThreads;
  return lanes(axes[row_dim()]) % (kWgmmaRows * warpgroups) == 0 ? 1 : warpgroups;
}

/// A thread holds `run` neighbouring columns at a time, of two rows in every 64.
Layout Mapping::fragments(const std::vector<Axis*>& axes, int64_t run) const {
  const int row = row_dim();
  const int column = 1 - row;
  const int64_t parts = column_parts(axes);
  const int64_t row_parts = threads_ / kWarpgroupThreads / parts;
  const int64_t group_rows = lanes(axes[row]) / row_parts;
  const int64_t group_columns = lanes(axes[column]) / parts;
  const int64_t blocks = group_rows / kWgmmaRows;
  const int64_t step = interleaved_ ? 2 * blocks : 1;
  const Layout layout{.slots = {{run, column, 1},
                                {2, row, interleaved_ ? 1 : 8},
                                {group_columns / (4 * run), column, 4 * run},
                                {blocks, row, interleaved_ ? 2 : kWgmmaRows}},
                      .threads = {{4, column, run},
                                  {8, row, step},
                                  {4, row, interleaved_ ? 8 * step : kWarpRows},
                                  {row_parts, row, group_rows},
                                  {parts, column, group_columns}}};
  return layout.canonical();
}

Layout Mapping::accumulator(const std::vector<Axis*>& axes) const { return fragments(axes, 2); }

Layout Mapping::left_operand(const Type& type) const {
  return fragments(type.axes, 4 / size_bytes(type.dtype));
}

bool Mapping::is_accumulator(const Layout& layout) {
  const Digits& slots = layout.slots;
  const int column = slots.empty() ? 0 : slots[0].dim;
  return slots.size() > 1 && slots[0] == Digit{2, column, 1} && slots[1].dim == 1 - column &&
         layout.threads.size() > 1 && layout.threads[0] == Digit{4, column, 2} &&
         layout.threads[1].dim == 1 - column;
}

Layout Mapping::shared(const Type& type, int fast_dim, bool whole_panels) const {
  const int64_t panel = panel_columns(type.dtype);
  const int64_t row = lanes(type.axes[fast_dim]);
  const int64_t width = whole_panels || row % panel == 0 ? panel : row;
  Layout layout{.slots = {{width, fast_dim, 1}}, .shared = true};
  for (int dim = type.rank(); dim-- > 0;) {
    if (dim != fast_dim) layout.slots.push_back({lanes(type.axes[dim]), dim, 1});
  }
  layout.slots.push_back({ceil_div(row, width), fast_dim, width});
  return layout;
}

}  // namespace deuteron::cuda
