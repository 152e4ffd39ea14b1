// The kernel's frame, and control flow.
#include <algorithm>

#include "cuda/emitter.h"
#include "passes/effects.h"

namespace deuteron::cuda {

using namespace ir;

void emit(const Kernel& kernel, Lowering& lowering) { Emitter(kernel, lowering).emit_kernel(); }

void Emitter::emit_kernel() {
  Program& program = lowering_.program;
  program.cluster = lowering_.multicast_maps.empty() ? lowering_.schedule.cluster : kPairedBlocks;
  const bool has_roles = lowering_.produced_rings() > 0;
  program.threads = lowering_.schedule.threads + (has_roles ? kWarpgroupThreads : 0);
  program.starts_early = lowering_.target.capability >= 90 && lowering_.schedule.early_start;
  out_.block(signature(), [&] {
    start_block();
    if (program.starts_early) out_.line("if (!follow_earlier_kernels()) return;");
    if (!has_roles) declare_thread(0);
    emit(kernel_.body());
    if (!has_roles) finish_thread();
  });
  program.source = out_.text();
}

Emitter::Text Emitter::signature() {
  Program& program = lowering_.program;
  program.entry = out_.fresh_name(kernel_.name);
  const std::set<int> written = storages_written(kernel_.root);
  std::vector<Text> parameters;
  for (const Tensor* tensor : kernel_.tensors) {
    const bool is_written = written.contains(tensor->storage);
    pointers_[tensor] = out_.fresh_name(tensor->name);
    parameters.push_back(fmt(is_written ? "{}* {}" : "const {}* __restrict__ {}",
                             c_type(tensor->dtype), pointers_[tensor]));
  }
  for (const Value* scalar : kernel_.scalars) {
    names_[scalar] = out_.fresh_name(scalar->name);
    parameters.push_back(fmt("{} {}", c_type(scalar->dtype()), names_[scalar]));
    program.scalar_dtypes.push_back(scalar->dtype());
  }
  if (lowering_.target.is_hopper()) program.tensor_maps = lowering_.maps;
  for (const TensorMapSpec& map : program.tensor_maps) {
    maps_.push_back(out_.fresh_name(kernel_.tensors[map.tensor]->name + "_map"));
    parameters.push_back(fmt("const __grid_constant__ TensorMap {}", maps_.back()));
  }
  const Text cluster =
      program.cluster > 1 ? fmt("__cluster_dims__({}, 1, 1) ", program.cluster) : "";
  return fmt("extern \"C\" __global__ void {}__launch_bounds__({}, {})\n{}({})", cluster,
             program.threads, lowering_.schedule.resident, program.entry, join(parameters));
}

void Emitter::start_block() {
  const Program& program = lowering_.program;
  if (program.smem_bytes > 0) out_.line("const u32 smem = shared_base();");
  if (program.cluster > 1) out_.line("const i32 rank = u32(block_index()) % {};", program.cluster);
  if (!maps_.empty()) {
    // The first warp is busy with the barriers.
    out_.block(fmt("if (thread_index() == {})", kWarpThreads), [&] {
      for (const Text& map : maps_) out_.line("prefetch_map({});", map);
    });
  }
  if (!lowering_.rings.empty()) init_rings();

  std::vector<const Op*> exchanges;
  walk(kernel_.root, [&](const Op* op) {
    if (op->has("barrier")) exchanges.push_back(op);
  });
  if (exchanges.empty()) return;
  out_.block("if (thread_index() == 0)", [&] {
    for (const Op* op : exchanges) {
      for (int set = 0; set < (op->has("repeats") ? 2 : 1); ++set) {
        const int64_t barrier = op->get("barrier") + set * kBarrierBytes;
        out_.line("barrier_init(smem + {}, 1);", barrier);
        out_.line("barrier_expect(smem + {}, {});", barrier, op->get("bytes"));
      }
    }
    out_.line("fence_barrier_init();");
  });
  out_.line("cluster_arrive();");
  for (const Op* op : exchanges) {
    if (op->has("repeats")) out_.line("u32 {} = 0;", rounds_[op] = out_.fresh_name("round"));
  }
  if (!rounds_.empty()) await_cluster();
}

void Emitter::declare_thread(int first_thread) {
  out_.line("const u32 thread = thread_index(){};",
            first_thread > 0 ? fmt(" - {}", first_thread) : "");
  if (ops_of_kind(kernel_.root, OpKind::Wgmma).empty()) return;
  out_.line("const u32 group = warp_uniform(thread / {});", kWarpgroupThreads);
  if (lowering_.staging_buffers > 0) out_.line("u32 staged = 0;");
  for (const Op* op : ops_of_kind(kernel_.root, OpKind::ToShared)) {
    if (op->has("alternates")) out_.line("u32 {} = 0;", buffers_[op] = out_.fresh_name("buffer"));
  }
}

void Emitter::finish_thread() {
  // Shared memory must outlast the stores that read it.
  if (lowering_.staging_buffers > 0) out_.line("if (thread % 32 == 0) tma_store_wait<0>();");
}

void Emitter::sync_tile_threads() {
  out_.line("named_sync({}, {});", lowering_.rings.empty() ? kBlockBarrier : kTileBarrier,
            lowering_.schedule.threads);
}

void Emitter::emit(const Region& region) {
  for (Op* op : region.ops) emit(op);
}

void Emitter::emit(Op* op) {
  if (is_pointwise(op->kind)) return emit_pointwise(op);
  if (op->kind == OpKind::Iota) return emit_iota(op);
  if (op->kind == OpKind::Broadcast) return emit_broadcast(op);
  out_.quote(op->loc);
  const auto per_cluster = [&](std::string_view call) {
    define(op->result(),
           [&](const Text&) { return fmt("u32({}()) / {}", call, lowering_.program.cluster); });
  };
  switch (op->kind) {
    case OpKind::Load:
    case OpKind::Store:
    case OpKind::Atomic:
      return emit_access({op});
    case OpKind::Extract:
      return emit_extract({op});
    case OpKind::Exchange:
      return emit_exchange(op);
    case OpKind::Assembly:
      return emit_assembly(op);
    case OpKind::Print:
      return emit_print(op);
    case OpKind::Break:
      return out_.line("if ({}) break;", scalar(op->operands[0]));
    case OpKind::Dot:
      return emit_dot(op);
    case OpKind::For:
      return emit_loop({op});
    case OpKind::If:
      return emit_if(op);
    case OpKind::Reshape:
      return emit_reshape(op);
    case OpKind::ToShared:
      return emit_to_shared(op);
    case OpKind::FromShared:
      return move_shared(op->result(), op->operands[0], false);
    case OpKind::ReduceSlots:
      return emit_reduce_slots(op);
    case OpKind::ReduceThreads:
      return emit_reduce_threads(op);
    case OpKind::IsFirstPart:
      return emit_is_first_part(op);
    case OpKind::Sync:
      if (op->has("async")) fence_async_proxy();
      return sync_tile_threads();
    case OpKind::ClusterIndex:
      return per_cluster("block_index");
    case OpKind::ClusterCount:
      return per_cluster("block_count");
    case OpKind::ClusterRank:
      return define(op->result(), [](const Text&) { return "rank"; });
    case OpKind::WarpLane:
      return define(op->result(),
                    [](const Text&) { return fmt("u32(thread_index()) % {}", kWarpThreads); });
    case OpKind::Shuffle:
      return define(op->result(), [&](const Text&) {
        return fmt("shuffle({}, {})", scalar(op->operands[0]), scalar(op->operands[1]));
      });
    case OpKind::Handover:
      return emit_handover(op);
    case OpKind::Fetch:
      return emit_fetch(op);
    case OpKind::AwaitFetches:
      return out_.line("await_fetches<{}>();", op->get("pending"));
    case OpKind::Fetched:
      return emit_fetched(op);
    case OpKind::Pack:
      return emit_pack(op);
    case OpKind::Roles:
      return emit_roles(op);
    case OpKind::RingLead:
      return emit_ring_lead(op);
    case OpKind::RingFill:
      return emit_ring_fill(op);
    case OpKind::RingTake:
      return emit_ring_take(op);
    case OpKind::RingRelease:
      return emit_ring_release(op);
    case OpKind::ClearTail:
      return emit_clear_tail(op);
    case OpKind::Wgmma:
      return lowering_.schedule.wgmma ? emit_wgmma(op) : emit_mma(op);
    case OpKind::WgmmaWait:
      return emit_wgmma_wait(op);
    case OpKind::Turn:
      return emit_turn(op);
    case OpKind::TmaStore:
      return emit_tma_store(op);
    default:
      internal_error(fmt("{} reached the CUDA emitter", op->kind));
  }
}

/// Assigns all at once: a value that is, or may read, one of the targets is copied aside first.
void Emitter::yield(const std::vector<Value*>& targets, const std::vector<Value*>& values) {
  std::vector<Text> sources;
  for (size_t i = 0; i < values.size(); ++i) {
    const auto name = names_.find(values[i]);
    sources.push_back(name != names_.end() ? name->second : "");
    const auto is_source = [&](const Value* target) { return names_.at(target) == sources[i]; };
    if (is_source(targets[i])) continue;
    if (sources[i].empty() || std::ranges::any_of(targets, is_source)) {
      sources[i] = declare(values[i]->type, "next", is_packed(values[i]));
      copy(sources[i], values[i]);
    }
  }
  for (size_t i = 0; i < values.size(); ++i) {
    const Text& target = names_.at(targets[i]);
    if (target == sources[i]) continue;
    if (values[i]->is_scalar()) {
      out_.line("{} = {};", target, sources[i]);
    } else {
      each(vector_length(values[i], slot_count(values[i])), 1, [&](const Text& slot) {
        out_.line("{}[{}] = {}[{}];", target, slot, sources[i], slot);
      });
    }
  }
}

void Emitter::emit_loop(Loop loop) {
  for (size_t i = 0; i < loop.carry_count(); ++i) {
    names_[loop.op->results[i]] = declare(loop.carried(i));
    copy(names_.at(loop.carried(i)), loop.init(i));
  }
  lowering_.program.may_spin |= loop.is_endless();
  const Range range = loop.range();
  // If the loop may be empty, the compiler sets the first sums again on the way round it, and ptxas
  // then serialises every wgmma. Within a loop over items it does not.
  if (!lowering_.schedule.persistent && !(range.begin->constant && range.end->constant)) {
    for (size_t i = 0; i < loop.carry_count(); ++i) {
      const Value* sums = loop.carried(i);
      const auto adds_to_sums = [&](const Op* op) {
        return op->kind == OpKind::Wgmma && op->operands[2] == sums;
      };
      if (std::ranges::any_of(loop.body().ops, adds_to_sums)) pin(sums, names_.at(sums));
    }
  }
  const Text type = c_type(kernel_.index_dtype);
  const Text position = names_[range.position] = out_.fresh_name(range.position->name);
  const Text end = scalar(range.end);
  out_.line("#pragma unroll 1");
  const Text head = loop.is_endless()
                        ? "for (;;)"
                        : fmt("for ({} {} = {}; {} < {}; {} += {})", type, position,
                              scalar(range.begin), position, end, position, range.stride());
  out_.block(head, [&] {
    if (!uses_.of(range.stop).empty()) {
      define(range.stop, [&](const Text&) {
        return fmt("minimum<{}>({} + {}, {})", type, position, range.stride(), end);
      });
    }
    emit(loop.body());
    yield(loop.op->results, loop.body().yields);
  });
}

void Emitter::emit_if(const Op* op) {
  for (const Value* result : op->results) declare(result);
  const auto branch = [&](const Text& head, const Region& region) {
    out_.block(head, [&] {
      emit(region);
      for (size_t i = 0; i < op->results.size(); ++i)
        copy(names_.at(op->results[i]), region.yields[i]);
    });
  };
  branch(fmt("if ({})", scalar(op->operands[0])), op->regions[0]);
  if (!op->regions[1].ops.empty() || !op->results.empty()) branch("else", op->regions[1]);
}

}  // namespace deuteron::cuda
