#include "passes/version_slice.h"

#include <algorithm>
#include <utility>

#include "ir/rewrite.h"
#include "passes/tile_slice.h"

namespace deuteron {

using namespace ir;

void version_slice(Kernel& kernel, Axis* slice, const Ints& capacities) {
  std::vector<std::vector<Op*>> versions(capacities.size());
  for (std::vector<Op*>& ops : versions) {
    Builder builder(kernel, ops);
    ValueMap map;
    for (const Op* op : kernel.body().ops) clone(builder, op, map);
  }
  Axis* tiles = tile_slice(kernel, slice);
  expect(tiles != nullptr, "a slice without a bound can be tiled");
  tiles->block = capacities.back();

  for (size_t i = capacities.size(); i-- > 0;) {
    Axis* bounded = kernel.add_axis(*slice);
    bounded->block = capacities[i];
    for (Op* op : versions[i]) replace_axis(op, slice, bounded);
    const std::vector<Op*> longer = std::exchange(kernel.body().ops, {});
    Builder builder(kernel, kernel.body().ops, kernel.root->loc);
    Op* branch = builder.begin_if(
        builder.pointwise(OpKind::Le, {slice->length, kernel.index(capacities[i])}));
    branch->regions[0].ops = versions[i];
    branch->regions[1].ops = longer;
  }
}

}  // namespace deuteron
