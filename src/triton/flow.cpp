#include "triton/flow.h"

#include <algorithm>
#include <numeric>

namespace deuteron::triton {
namespace {

/// Visits each value that an op defines, with each that it is directly computed from.
void for_each_flow(const Function& function, const std::function<void(Id from, Id to)>& visit) {
  const auto pair = [&](const Ids& from, size_t first, const Ids& to, size_t to_first) {
    for (size_t i = 0; first + i < from.size(); ++i) visit(from[first + i], to[to_first + i]);
  };
  walk(function.body(), [&](const Op& op) {
    if (op.form() == Form::For) {
      const Block& body = op.regions[0];
      for (const int bound : {0, 2}) visit(op.operands[bound], body.args[0]);
      pair(op.operands, 3, body.args, 1);
      pair(body.yields, 0, body.args, 1);
      pair(body.args, 1, op.results, 0);
    } else if (op.form() == Form::While) {
      pair(op.operands, 0, op.regions[0].args, 0);
      pair(op.regions[1].yields, 0, op.regions[0].args, 0);
      pair(op.regions[0].yields, 1, op.regions[1].args, 0);
      pair(op.regions[0].yields, 1, op.results, 0);
    } else if (op.form() == Form::If) {
      for (const Block& arm : op.regions) pair(arm.yields, 0, op.results, 0);
    } else {
      for (const Id to : op.results) {
        for (const Id from : op.operands) visit(from, to);
      }
    }
  });
}

}  // namespace

std::vector<Origin> find_origins(const Function& function) {
  Ids parents(function.values.size());
  std::iota(parents.begin(), parents.end(), 0);
  const auto root_of = [&](Id id) {
    while (parents[id] != id) id = parents[id] = parents[parents[id]];
    return id;
  };
  const auto points = [&](Id id) { return !function.type(id).is_number(); };
  for_each_flow(function, [&](Id from, Id to) {
    if (points(from) && points(to)) parents[root_of(to)] = root_of(from);
  });
  std::vector<Origin> origins(parents.size());
  const Ids& parameters = function.body().args;
  for (size_t i = 0; i < parameters.size(); ++i)
    origins[root_of(parameters[i])].parameters.push_back(static_cast<int>(i));

  std::vector<int> exposed;  // An integer can point into what has given its address to one.
  Ids forged;
  walk(function.body(), [&](const Op& op) {
    if (op.form() == Form::IntToPointer) forged.push_back(root_of(op.results[0]));
    if (op.form() != Form::PointerToInt) return;
    for (const int parameter : origins[root_of(op.operands[0])].parameters) {
      if (std::ranges::count(exposed, parameter) == 0) exposed.push_back(parameter);
    }
  });
  for (const Id id : forged) {
    Origin& origin = origins[id];
    if (origin.is_relative)
      origin.parameters.insert(origin.parameters.end(), exposed.begin(), exposed.end());
    origin.is_relative = false;
  }
  const auto element_bytes = [&](Id id) { return ir::size_bytes(function.type(id).dtype); };
  for (Id id = 0; id < std::ssize(parents); ++id) {
    Origin& origin = origins[root_of(id)];
    origin.is_relative &=
        origin.parameters.size() == 1 && element_bytes(id) == element_bytes(root_of(id));
  }
  for (Id id = 0; id < std::ssize(parents); ++id) origins[id] = origins[root_of(id)];
  return origins;
}

std::vector<bool> find_shaping_parameters(const Function& function) {
  std::vector<Ids> sources(function.values.size());
  for_each_flow(function, [&](Id from, Id to) { sources[to].push_back(from); });
  Ids pending;
  walk(function.body(), [&](const Op& op) {
    const Form form = op.form();
    const bool is_access = form >= Form::Load && form <= Form::DescriptorStore;
    for (size_t i = 0; i < op.operands.size() && (is_access || (form == Form::For && i < 3)); ++i) {
      const Type& type = function.type(op.operands[i]);
      const bool is_data = form <= Form::CompareAndSwap
                               ? type.is_number() && type.dtype != DType::Bool
                               : !type.shape.empty();
      if (!is_data) pending.push_back(op.operands[i]);
    }
  });
  std::vector<bool> shapes(function.values.size());
  while (!pending.empty()) {
    const Id id = pending.back();
    pending.pop_back();
    const Type& type = function.type(id);
    if (shapes[id] || (type.is_number() && ir::is_float(type.dtype))) continue;
    shapes[id] = true;
    pending.insert(pending.end(), sources[id].begin(), sources[id].end());
  }
  std::vector<bool> found;
  size_t described = 0;  // The sizes and strides that are still to follow a descriptor.
  for (const Id id : function.body().args) {
    found.push_back(shapes[id] || described > 0);
    described = described > 0 ? described - 1 : 2 * function.type(id).block.size();
  }
  return found;
}

bool needs_wide_indices(const Function& function) {
  const std::vector<Origin> origins = find_origins(function);
  bool needs = false;
  walk(function.body(), [&](const Op& op) {
    if (op.form() == Form::For) needs |= function.type(op.operands[0]).dtype == DType::I64;
    if (op.form() >= Form::Load && op.form() <= Form::DescriptorStore)
      needs |= !origins[op.operands[0]].is_relative;
  });
  return needs;
}

bool ignores_sizes(const Function& function) {
  bool ignores = true;
  walk(function.body(), [&](const Op& op) {
    const Form form = op.form();
    if (form == Form::Reshape) {
      ignores &= real_sizes(function.type(op.operands[0]).shape) ==
                 real_sizes(function.type(op.results[0]).shape);
    } else {
      ignores &= form != Form::Range && (form < Form::Join || form > Form::Histogram) &&
                 (form < Form::DescriptorLoad || form > Form::DescriptorStore);
    }
  });
  return ignores;
}

const Op* find_lane_user(const Function& function) {
  const Op* found = nullptr;
  walk(function.body(), [&](const Op& op) {
    const bool takes_tiles = std::ranges::any_of(
        op.operands, [&](Id id) { return !real_sizes(function.type(id).shape).empty(); });
    if (found == nullptr && takes_tiles && !is_lanewise(op.form()) && op.form() < Form::For &&
        op.form() != Form::Assembly)
      found = &op;
  });
  return found;
}

}  // namespace deuteron::triton
