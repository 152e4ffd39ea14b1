#include "frontend/triton_calls.h"

#include <algorithm>
#include <iterator>
#include <utility>

#include "frontend/checked_launch.h"
#include "frontend/containers.h"
#include "frontend/evaluator.h"
#include "frontend/operators.h"
#include "frontend/triton_import.h"
#include "triton/dimensions.h"
#include "triton/flow.h"

namespace deuteron::frontend {
namespace {

using Typing = TritonArguments::Typing;
using Changes = TritonArguments::Changes;

constexpr const char* kIndexed = "triton.indexed";  // No module has it, so only `[]` gives it.
constexpr size_t kGridRank = 3;

/// The arguments by name, as Triton gives them to a grid or a heuristic.
Value named_arguments(const TritonSignature& signature, const Values& bound) {
  Keywords named;
  for (size_t i = 0; i < bound.size(); ++i) {
    if (!bound[i].is<Unbound>()) named.emplace_back(signature.parameters[i].name, bound[i]);
  }
  return make_dict(named);
}

/// Adds what a heuristic or an autotuner would. Of an autotuner's configs, the first counts.
void add_meta_parameters(Context& context, const TritonFunction& wrapper, const Values& arguments,
                         Keywords& keywords) {
  const auto field = [&](const Value& object, const char* name) {
    return get_attribute(context, object, name);
  };
  if (wrapper.signature.kind == TritonSignature::Kind::Heuristics) {
    for (const auto& entry : keywords_of(context, field(wrapper.value, "values"))) {
      const Values bound = bind_triton(context, wrapper.signature, arguments, keywords, true);
      const Value value =
          context.call(entry.second, {named_arguments(wrapper.signature, bound)}, {});
      std::erase_if(keywords, [&](const auto& keyword) { return keyword.first == entry.first; });
      keywords.emplace_back(entry.first, value);
    }
    return;
  }
  const Value config = context.items(field(wrapper.value, "configs")).at(0);
  if (!field(config, "pre_hook").is<None>()) {
    throw context
        .error(Code::Unsupported,
               fmt("a kernel cannot run the pre_hook in a config of {}", wrapper.signature.name))
        .help("launch it outside the kernel, with deuteron.from_triton");
  }
  for (auto& keyword : keywords_of(context, field(config, "kwargs")))
    keywords.push_back(std::move(keyword));
}

/// A call that is typed as a launch is.
struct Program {
  Values bound;
  TritonImport import;
};

Program program_of(Context& context, TritonFunction function, const Values& arguments,
                   Keywords keywords, bool narrows = false) {
  while (function.signature.kind != TritonSignature::Kind::Function) {
    add_meta_parameters(context, function, arguments, keywords);
    function = as_triton_function(context, get_attribute(context, function.value, "fn")).value();
  }
  const TritonSignature& signature = function.signature;
  const Values bound = bind_triton(context, signature, arguments, keywords);
  const auto debug = std::ranges::find(keywords, "debug", &Keywords::value_type::first);
  const bool debugs =
      debug != keywords.end() &&
      std::ranges::count(signature.parameters, "debug", &TritonParameter::name) == 0 &&
      context.static_bool(debug->second, "debug");
  const auto typed = [&](bool fixes_ones) {
    return TritonArguments(context, signature, bound, Typing::Launch, {narrows, fixes_ones});
  };
  TritonArguments values = typed(false);
  const size_t count = values.operands.size();
  try {
    return {bound, {context, function, std::move(values), debugs}};
  } catch (const Error&) {
    // Triton makes a constexpr of an argument that is 1, as a descriptor's last stride must be.
    TritonArguments fewer = typed(true);
    if (fewer.operands.size() == count) throw;
    return {bound, {context, function, std::move(fewer), debugs}};
  }
}

Values up_to_three(Context& context, const Value& numbers, std::string_view what) {
  Values all = context.one_or_more(numbers);
  if (all.empty() || all.size() > kGridRank) {
    throw context
        .error(Code::Argument, fmt("{} must be one to three integers, not {}", what, all.size()))
        .help("a grid has up to three dimensions");
  }
  return all;
}

void launch_program(Context& context, Program& program, const Value& grid, bool pins,
                    bool is_whole_plan) {
  Host& host = context.host;
  pins = program.import.specialize(pins);
  std::vector<Expr> counts;
  for (const Value& size : up_to_three(context, grid, "a grid")) {
    const Expr count = context.host_int(size, "a grid's size");
    host.check(both(at_most(integer(0), count), at_most(count, integer(INT32_MAX))), Code::Launch,
               {{"a grid cannot have the size ", count}}, "give a size from 0 to 2**31 - 1");
    if (pins) host.specialize(count);
    host.admit_index(count);
    counts.push_back(host.resolve(count));
  }
  counts.resize(kGridRank, integer(1));

  Device device(host, program.import.function().name);
  if (is_whole_plan) host.plan.name = device.kernel.name;
  const Override on_device(context.device, &device);
  // Programs that differ in their first id alone are neighbours.
  std::vector<size_t> dims;
  std::vector<ir::Range> ranges;
  for (size_t dim = kGridRank; dim-- > 0;) {
    if (dim > 0 && as_int(counts[dim]) == 1) continue;
    dims.push_back(dim);
    ranges.push_back(
        {device.kernel.index(0), device.parameter(counts[dim], device.kernel.index_dtype)});
  }
  device.open(ranges);
  triton::Invocation invocation;
  for (size_t dim = 0; dim < kGridRank; ++dim) {
    invocation.ids.at(dim) = device.kernel.constant(DType::I32, int64_t{0});
    invocation.counts.at(dim) = device.parameter(counts[dim], DType::I32);
  }
  for (size_t i = 0; i < dims.size(); ++i) {
    device.loops[i].position->name = fmt("pid{}", dims[i]);
    invocation.ids.at(dims[i]) = device.cast(device.loops[i].position, DType::I32);
  }
  program.import.run(std::move(invocation));
  ++host.launch_count;
  launch_checked(context, device);
}

void launch(Context& context, const TritonFunction& function, Value grid, const Values& arguments,
            const Keywords& keywords, bool pins, bool is_whole_plan = false) {
  Host& host = context.host;
  Program program = program_of(context, function, arguments, keywords);
  if (!grid.is<Sequence>() && !grid.is<Expr>())
    grid = context.call(grid, {named_arguments(function.signature, program.bound)}, {});
  plan::If branch{program.import.arguments().all_fit};
  if (is_constant(branch.condition))
    return launch_program(context, program, grid, pins, is_whole_plan);
  // Triton types an integer by its value, which only the running plan knows.
  Program narrow = program_of(context, function, arguments, keywords, true);
  const auto fill = [&](plan::Block& arm, Program& own) {
    const Override inside(host.block, &arm);
    launch_program(context, own, grid, pins, is_whole_plan);
  };
  fill(branch.then_body, narrow);
  fill(branch.else_body, program);
  host.emit(std::move(branch));
}

/// Triton counts programs in 32 bits. What may not fit is checked as the kernel runs.
ir::Value* program_number(Context& context, const Value& number, triton::Invocation& invocation) {
  Device& device = *context.device;
  const std::optional<Tensor> x = number.is_numeric() || number.is<HostTensor>()
                                      ? as_scalar(device, context.tensor(number))
                                      : std::nullopt;
  if (!x || !ir::is_int(x->dtype()))
    context.wrong_type("a program's id or a grid's size", "an integer", number);
  ir::Value* narrow =
      x->dtype() == DType::I32 && !x->weak ? x->value : narrowest(context, *x).value;
  if (narrow->dtype() == DType::I32) return narrow;
  ir::Value* wide = std::exchange(narrow, device.cast(narrow, DType::I32));
  invocation.conditions.emplace_back(
      device.emit(OpKind::Eq, {device.cast(narrow, DType::I64), wide}),
      "a program's id or a grid's size does not fit in 32 bits");
  return narrow;
}

Value run_program(Context& context, const TritonFunction& function, Value ids,
                  const Values& arguments, const Keywords& keywords) {
  Program program = program_of(context, function, arguments, keywords);
  program.import.specialize(!context.host.has_run_time_shapes());
  triton::Invocation invocation;
  const auto fill = [&](std::array<ir::Value*, kGridRank>& numbers, const Value& given,
                        int64_t rest, std::string_view what) {
    Values all = up_to_three(context, given, what);
    all.resize(kGridRank, integer(rest));
    for (size_t i = 0; i < kGridRank; ++i)
      numbers.at(i) = program_number(context, all[i], invocation);
  };
  const auto* record = ids.as<Sequence>();
  if (record != nullptr && record->keys != nullptr &&
      find_key(context, *record, std::string("grid"))) {
    const Value grid = get_attribute(context, ids, "grid");
    if (!grid.is<None>()) fill(invocation.counts, grid, 1, "a grid");
    ids = get_attribute(context, ids, "ids");
  }
  fill(invocation.ids, ids, 0, "a program's ids");
  const triton::Op* counts =
      triton::find_first(program.import.function(), triton::Form::ProgramCount);
  if (counts != nullptr && invocation.counts[0] == nullptr) {
    throw context
        .error(Code::Argument,
               fmt("{} asks for the size of its grid, which this call does not give",
                   function.signature.name))
        .note(counts->loc, "it does so here")
        .help(fmt("write {}[dl.program(i, grid=(n,))](...)", function.signature.name));
  }
  return program.import.run(std::move(invocation));
}

/// A function that cannot tell the size of a tile leaves the block sizes to the schedule.
std::optional<TritonImport> import_for_any_size(Context& context, const TritonFunction& function,
                                                const Values& bound, const Changes& changes = {}) {
  std::optional<TritonImport> import;
  try {
    import.emplace(context, function,
                   TritonArguments(context, function.signature, bound, Typing::AnySize, changes),
                   false);
  } catch (const Error&) {
    return std::nullopt;  // It may need the true sizes. If not, they will provoke the same error.
  }
  if (import->may_read_shapes() || !triton::ignores_sizes(import->function())) return std::nullopt;
  if (changes.taken_sizes.empty() && triton::has_loose_size(import->function())) {
    // The code may spell that size out. Stand-ins that occur nowhere in it tell which it is.
    Changes next;
    for (const triton::Value& value : import->function().values)
      std::ranges::copy(value.type.shape, std::back_inserter(next.taken_sizes));
    return import_for_any_size(context, function, bound, next);
  }
  if (import->arguments().stand_ins.empty()) return std::nullopt;
  return import;
}

Value indexed(Call& call) {
  Context& context = call.context;
  const TritonFunction function = as_triton_function(context, call.arguments.at(0)).value();
  const Values arguments(call.arguments.begin() + 2, call.arguments.end());
  if (context.device != nullptr)
    return run_program(context, function, call.arguments[1], arguments, call.keywords);
  launch(context, function, call.arguments[1], arguments, call.keywords,
         !context.host.has_run_time_shapes());
  return None{};
}

Value launch_for_python(Call& call) {
  Context& context = call.context;
  const Values a = call.bind("function grid arguments debug pins");
  const Keywords debug{{"debug", a[3]}};
  launch(context, as_triton_function(context, a[0]).value(), a[1], context.items(a[2]),
         context.static_bool(a[3], "debug") ? debug : Keywords{}, context.static_bool(a[4], "pins"),
         true);
  return None{};
}

}  // namespace

Value index_triton_function(const TritonFunction& function, const Value& index) {
  return Builtin{kIndexed, {function.value, index}};
}

Value call_device_function(Context& context, const TritonFunction& function,
                           const Values& arguments, const Keywords& keywords) {
  const std::string& name = function.signature.name;
  if (context.device == nullptr || function.signature.kind != TritonSignature::Kind::Function) {
    throw context.error(Code::Type, fmt("{} needs a grid or a program's ids here", name))
        .help(fmt("write {}[grid](...) in host code, and {}[i](...) in device code", name, name));
  }
  const Values bound = bind_triton(context, function.signature, arguments, keywords);
  std::optional<TritonImport> import = import_for_any_size(context, function, bound);
  if (!import)
    import.emplace(context, function,
                   TritonArguments(context, function.signature, bound, Typing::Call, {}), false);
  for (const triton::Form form : {triton::Form::ProgramId, triton::Form::ProgramCount}) {
    if (const triton::Op* op = triton::find_first(import->function(), form)) {
      throw context
          .error(Code::Argument,
                 fmt("{} asks which program it is, but is called as a function", name))
          .note(op->loc, "it does so here")
          .help(fmt("write {}[i](...), or pass the number as an argument", name));
    }
  }
  import->specialize(!context.host.has_run_time_shapes());
  return import->run({});
}

Value call_triton_function(Context& context, const TritonFunction& function,
                           const Values& arguments, const Keywords& keywords) {
  const size_t count = function.signature.parameters.size();
  if (context.device == nullptr || !keywords.empty() || arguments.size() <= count ||
      arguments.size() > count + kGridRank)
    return call_device_function(context, function, arguments, keywords);
  const auto ids = arguments.begin() + static_cast<ptrdiff_t>(count);
  const Values own(arguments.begin(), ids);
  // What takes tiles or gives results is no program, and has been given too many arguments.
  const bool takes_tiles = std::ranges::any_of(
      arguments, [](const Value& x) { return x.is<Tensor>() && x.get<Tensor>().rank() > 0; });
  if (takes_tiles || !program_of(context, function, own, {}).import.function().results.empty())
    return call_device_function(context, function, arguments, keywords);
  return run_program(context, function, make_sequence({ids, arguments.end()}), own, {});
}

void add_triton_launch_builtins(BuiltinTable& table) {
  table.add(kIndexed, indexed);
  table.add("deuteron._triton.launcher.launch", launch_for_python);
  table.add("dl.program", [](Call& call) {
    const Value ids = make_sequence(std::exchange(call.arguments, {}));
    return make_record({{"ids", ids}, {"grid", call.bind("* grid?")[0]}});
  });
  const std::string descriptor = "triton.tools.tensor_descriptor.TensorDescriptor";
  table.add(descriptor, [](Call& call) {
    return make_descriptor(call.bind("base shape strides block_shape padding?"));
  });
  table.add(descriptor + ".from_tensor", [](Call& call) {
    const Values a = call.bind("tensor block_shape padding?");
    const Value strides = call.context.call(Builtin{"Tensor.stride"}, {a[0]}, {});
    return make_descriptor({a[0], get_attribute(call.context, a[0], "shape"), strides, a[1], a[2]});
  });
}

}  // namespace deuteron::frontend
