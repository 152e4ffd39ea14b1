// The functions of `deuteron.language` that have no counterpart in PyTorch.
#include <algorithm>

#include "frontend/arithmetic.h"
#include "frontend/builtins.h"
#include "frontend/containers.h"
#include "frontend/creation.h"
#include "frontend/indexing.h"
#include "frontend/operators.h"
#include "frontend/strings.h"

namespace deuteron::frontend {
namespace {

Value make_iteration(Call& call, Iteration::Kind kind, std::string_view signature) {
  Context& context = call.context;
  const Values a = call.bind(signature);
  const Value& ends = a[1].is<None>() ? a[0] : a[1];
  Iteration iteration{kind, ends.is<Sequence>()};
  iteration.ends = context.one_or_more(ends);
  const size_t rank = iteration.ends.size();
  if (rank == 0)
    throw context.error(Code::Loop, fmt("{} needs at least one bound", call.title()))
        .help("give the size of each dimension to loop over");
  const auto spread = [&](const Value& value, std::string_view what) {
    const Values all = value.is<Sequence>() ? context.items(value) : Values(rank, value);
    if (all.size() == rank) return all;
    throw context.error(Code::Loop, fmt("this loop has {} ends, but {} {}", rank, all.size(), what))
        .help("give one for each dimension, or one number for all");
  };
  iteration.begins = spread(a[1].is<None>() ? integer(0) : a[0], "starts");
  iteration.steps = spread(a[2], kind == Iteration::Kind::Tile ? "block sizes" : "steps");
  for (size_t i = 0; i < rank; ++i) {
    if (iteration.begins[i].is<Tile>() || iteration.ends[i].is<Tile>()) {
      throw context.error(Code::Loop, "a tile cannot be the bound of a loop")
          .help(fmt("write {}(t.begin, t.end)", call.title()));
    }
    if (kind == Iteration::Kind::Grid && iteration.steps[i].is<None>())
      iteration.steps[i] = integer(1);
  }
  return iteration;
}

Value jagged_tile(Call& call) {
  Context& context = call.context;
  const Value lengths = call.bind("parent")[0];
  if (context.device == nullptr || lengths.is<Tile>() ||
      (lengths.is<HostTensor>() && lengths.get<HostTensor>().rank() > 0)) {
    throw context
        .error(Code::Loop, "dl.jagged_tile stands inside a dl.tile loop, and takes loaded lengths")
        .help("write: for b in dl.tile(n): for k in dl.jagged_tile(lengths[b])");
  }
  if (!lengths.is<Tensor>() || lengths.get<Tensor>().rank() == 0) {
    return Iteration{Iteration::Kind::Tile, false, {integer(0)}, {lengths}, {None{}}};
  }
  Device& device = *context.device;
  if (!ir::is_int(lengths.get<Tensor>().dtype())) {
    context.wrong_type("the lengths", "integers", lengths);
  }
  Tensor x = context.tensor(lengths, device.kernel.index_dtype);
  for (int dim = x.rank(); dim-- > 0;) {
    if (x.shape[dim] == nullptr) {
      x = squeeze(device, x, dim);
    } else if (device.loop_over(x.shape[dim]) == nullptr ||
               std::count(x.shape.begin(), x.shape.end(), x.shape[dim]) > 1) {
      throw context
          .error(Code::Loop, fmt("each dimension of the lengths must be another enclosing tile, "
                                 "but their shape is {}",
                                 describe(lengths.get<Tensor>().shape)))
          .help("load the lengths with the tiles of the loops round this one: lengths[tile]");
    }
  }
  for (int dim = 0; dim < x.rank(); ++dim) x = fill_masked(device, x, dim, int64_t{0});
  return Iteration{Iteration::Kind::Jagged, false, {integer(0)}, {x}, {None{}}};
}

Value register_block_size(Call& call) {
  Context& context = call.context;
  context.require_host("dl.register_block_size");
  const Values a = call.bind("min_or_max max?");
  const int64_t least = a[1].is<None>() ? 1 : context.static_int(a[0], "the least block size");
  constexpr int64_t kLargestBlock = int64_t{1} << 30;
  if (least < 1 || least > kLargestBlock) {
    throw context.error(Code::Argument, fmt("a block size cannot be at least {}", least))
        .help("give a least block size from 1 to 2**30");
  }
  const Expr most = context.host_int(a[a[1].is<None>() ? 0 : 1], "the largest block size");
  return context.host.register_block_size(least, std::min(context.host.hint(most), kLargestBlock));
}

Value specialize(Context& context, const Value& value) {
  if (const auto* sequence = value.as<Sequence>()) {
    Sequence copy = *sequence;
    copy.items = std::make_shared<Values>(*copy.items);
    if (copy.keys != nullptr) copy.keys = std::make_shared<Values>(*copy.keys);
    copy.region = context.host.region;
    for (Value& item : *copy.items) item = specialize(context, item);
    return copy;
  }
  const std::optional<Expr> known = context.try_constant(value);
  return known ? *known : integer(context.static_int(value, "what is specialised"));
}

Value arange(Call& call) {
  Context& context = call.context;
  Device& device = context.require_device(call.title());
  const Values a = call.bind("start end? step? * dtype? device?");
  const Iteration range = make_range(context, {a[0], a[1], a[2]});
  const int64_t step = context.static_int(range.steps[0], "the step");
  if (step == 0)
    throw context.error(Code::Argument, "a range's step cannot be 0")
        .help("use another step, or leave it out");
  ir::Axis* axis = range_axis(context, range.begins[0], range.ends[0], step);
  check_allocation(context, {axis});
  if (is_real(axis) && !is_slice(axis)) axis->observable = true;
  const DType dtype =
      context.dtype(a[3], call.name == "torch.arange" ? DType::I64 : device.kernel.index_dtype);
  const Term lanes{&context,
                   iota(device, axis, dtype == DType::I64 ? dtype : device.kernel.index_dtype)};
  return context.tensor(
      (Term{&context, range.begins[0]} + lanes * Term{&context, integer(step)}).value, dtype);
}

void add_accesses(BuiltinTable& table) {
  for (const std::string name : {"index", "begin", "end", "block_size", "id", "count"}) {
    table.add("dl.tile_" + name, [name](Call& call) {
      const Value tile = call.bind("tile")[0];
      if (!tile.is<Tile>()) call.context.wrong_type("the argument", "a tile", tile);
      return get_attribute(call.context, tile, name);
    });
  }
}

}  // namespace

void add_language_builtins(BuiltinTable& table) {
  table.add("dl.tile", [](Call& call) {
    return make_iteration(call, Iteration::Kind::Tile, "begin_or_end end? block_size?");
  });
  table.add("dl.grid", [](Call& call) {
    return make_iteration(call, Iteration::Kind::Grid, "begin_or_end end? step?");
  });
  table.add("dl.jagged_tile", jagged_tile);
  table.add("dl.barrier", [](Call& call) {
    call.bind("");
    // Each top-level loop is a launch of its own, so it already waits for those before it.
    call.context.require_host("dl.barrier");
    return None{};
  });
  table.add("dl.static_range", [](Call& call) {
    return make_sequence(
        call.context.items(make_range(call.context, call.bind("begin_or_end end? step?"))));
  });
  table.add("dl.register_block_size", register_block_size);
  add_tunable_builtins(table);
  table.add("dl.specialize",
            [](Call& call) { return specialize(call.context, call.bind("value")[0]); });
  table.add("dl.constexpr", [](Call& call) { return call.bind("value")[0]; });
  table.add("dl.arange torch.arange", arange);
  table.add("dl.cdiv", [](Call& call) {
    const Values a = call.bind("a b");
    const Term count{&call.context, a[0]};
    const Term size{&call.context, a[1]};
    const bool is_unsigned =
        a[0].is<Tensor>() && ir::is_int(count.dtype()) && !ir::is_signed_int(count.dtype());
    if (is_unsigned) return (count.floor_div(size) + (count % size).differs(0)).value;
    return (-(-count).floor_div(size)).value;
  });
  table.add("dl.next_power_of_2", [](Call& call) {
    return apply(ExprKind::NextPowerOfTwo, call.context.host_int(call.bind("n")[0], "the number"),
                 call.context.host.loc);
  });
  table.add("deuteron.runtime.get_num_sm", [](Call& call) {
    const Value reserved = call.bind("device * reserved_sms?")[1];
    const Expr all = integer(call.context.host.options.processor_count);
    return reserved.is<None>()
               ? all
               : larger(all - call.context.host_int(reserved, "reserved_sms"), integer(1));
  });
  table.add("dl.make_async_remote_copy dl.remote_barrier", [](Call& call) -> Value {
    throw call.context.error(Code::Unsupported, fmt("{} needs several devices", call.title()))
        .help("a kernel runs on one device; communicate between kernels, with torch.distributed");
  });
  add_accesses(table);
}

}  // namespace deuteron::frontend
