// Making, filling, copying and converting tensors, on the host and on the device.
#include <algorithm>

#include "frontend/arithmetic.h"
#include "frontend/builtins.h"
#include "frontend/creation.h"
#include "frontend/device_builtins.h"
#include "frontend/gradients.h"
#include "frontend/host_views.h"
#include "frontend/transfers.h"

namespace deuteron::frontend {
namespace {

ir::Value* device_fill(Context& context, const Value& fill, DType dtype) {
  const Tensor x = context.tensor(fill, dtype);
  const std::optional<Tensor> scalar = as_scalar(*context.device, x);
  if (!scalar) context.wrong_type("the fill value", "a scalar", fill);
  return scalar->value;
}

/// `fill` is None for a tensor that is left empty.
Value create(Call& call, const Value& sizes, const Value& fill, DType dtype,
             const std::optional<Sizes>& strides = std::nullopt) {
  Context& context = call.context;
  if (call.name.starts_with("deuteron.")) context.require_device(call.title());
  if (fill.is<None>()) context.require_host(call.title());
  if (context.device != nullptr) {
    const Shape shape = context.shape(sizes);
    check_allocation(context, shape);
    return splat(device_fill(context, fill, dtype), shape);
  }
  const Sizes all = context.host_ints(sizes, "a size");
  const HostTensor made =
      context.host.allocate(dtype, all, strides.value_or(contiguous_strides(all)));
  if (!fill.is<None>()) transfer(context, made, fill);
  return made;
}

/// Whether a `memory_format` asks for a contiguous tensor.
bool wants_contiguous(Context& context, const Value& format) {
  const std::string name = format.is<Builtin>() ? format.get<Builtin>().name : "";
  if (format.is<None>() || name == "torch.preserve_format") return false;
  if (name == "torch.contiguous_format") return true;
  context.wrong_type("memory_format", "torch.contiguous_format or torch.preserve_format", format);
}

Sizes strides_for(Context& context, const HostTensor& x, const Value& format) {
  return wants_contiguous(context, format) ? contiguous_strides(x.sizes)
                                           : strides_like(context.host, x);
}

Value create_like(Call& call, const Values& a, const Value& fill) {
  Context& context = call.context;
  const auto options = a.end() - 3;
  check_device(context, options[1]);
  const DType dtype = context.dtype(options[0], dtype_of(context, a[0]));
  if (a[0].is<Tensor>() && !fill.is<None>()) {
    return splat(device_fill(context, fill, dtype), a[0].get<Tensor>().shape);
  }
  Call size{context, "Tensor.size", {a[0]}};
  std::optional<Sizes> strides;
  if (context.device == nullptr) strides = strides_for(context, a[0].get<HostTensor>(), options[2]);
  return create(call, invoke(size), fill, dtype, strides);
}

void add_filled(BuiltinTable& table, const std::string& word, const Value& fill) {
  table.add("torch." + word, [fill](Call& call) {
    const Values a = call.pack(0).bind("size * dtype? device?");
    check_device(call.context, a[2]);
    return create(call, a[0], fill,
                  call.context.dtype(a[1], call.context.host.options.default_dtype));
  });
  table.add("Tensor.new_" + word, [fill](Call& call) {
    const Values a = call.pack(1).bind("self size * dtype? device?");
    check_device(call.context, a[3]);
    return create(call, a[1], fill, call.context.dtype(a[2], dtype_of(call.context, a[0])));
  });
  table.add(fmt("torch.{}_like", word), [fill](Call& call) {
    return create_like(call, call.bind("input * dtype? device? memory_format?"), fill);
  });
}

Value fill_value(Context& context, const Value& fill) {
  if (fill.is<None>()) context.wrong_type("the fill value", "a number", fill);
  return fill;
}

Value create_filled(Call& call, const Value& sizes, const Value& value, const Value& dtype,
                    const Value& device) {
  check_device(call.context, device);
  const Value fill = call.context.numeric(value);
  const DType inferred = default_type(
      call.context, fill.is<Expr>() ? fill.get<Expr>().type : fill.get<Tensor>().dtype());
  return create(call, sizes, fill, call.context.dtype(dtype, inferred));
}

void add_full(BuiltinTable& table) {
  table.add("torch.tensor", [](Call& call) {
    const Values a = call.bind("data * dtype? device?");
    if (!a[0].is_scalar()) {
      call.context.require_device(call.title());
      call.context.wrong_type("the data", "a number", a[0]);
    }
    return create_filled(call, make_sequence({}), a[0], a[1], a[2]);
  });
  table.add("torch.scalar_tensor", [](Call& call) {
    const Values a = call.bind("s * dtype? device?");
    return create_filled(call, make_sequence({}), a[0],
                         call.context.dtype(a[1], call.context.host.options.default_dtype), a[2]);
  });
  table.add("torch.full", [](Call& call) {
    const Values a = call.bind("size fill_value * dtype? device?");
    return create_filled(call, a[0], a[1], a[2], a[3]);
  });
  table.add("Tensor.new_full", [](Call& call) {
    const Values a = call.bind("self size fill_value * dtype? device?");
    check_device(call.context, a[4]);
    return create(call, a[1], fill_value(call.context, a[2]),
                  call.context.dtype(a[3], dtype_of(call.context, a[0])));
  });
  table.add("torch.full_like", [](Call& call) {
    const Values a = call.bind("input fill_value * dtype? device? memory_format?");
    return create_like(call, a, fill_value(call.context, a[1]));
  });
  table.add("dl.full", [](Call& call) {
    const Values a = call.bind("shape value dtype? device?");
    return create(call, a[0], fill_value(call.context, a[1]), call.context.dtype(a[2], DType::F32));
  });
  table.add("dl.zeros", [](Call& call) {
    const Values a = call.bind("shape dtype? device?");
    return create(call, a[0], integer(0), call.context.dtype(a[1], DType::F32));
  });
}

Value convert(Context& context, const Value& x, DType dtype) {
  if (const auto* tensor = x.as<HostTensor>(); tensor != nullptr && context.device == nullptr) {
    if (tensor->dtype == dtype) return x;
    return copy_of(context, *tensor, dtype, strides_like(context.host, *tensor));
  }
  Tensor result = context.tensor(x, dtype);
  result.weak = false;
  return result;
}

Value to(Call& call) {
  Context& context = call.context;
  Values a = call.bind("self dtype? other? * device? non_blocking?");
  if (a[1].is<DeviceName>() || a[1].is<std::string>()) {
    a[3] = a[1];
    a[1] = a[2];
  }
  check_device(context, a[3]);
  const bool follows_tensor = a[1].is<Tensor>() || a[1].is<HostTensor>();
  return convert(
      context, a[0],
      follows_tensor ? dtype_of(context, a[1]) : context.dtype(a[1], dtype_of(context, a[0])));
}

Value overwrite(Call& call, const Value& target, const Value& source) {
  if (const auto* x = target.as<Tensor>()) {
    const Tensor converted = call.context.tensor(source, x->dtype());
    return broadcast_to(*call.context.device, converted, x->shape);
  }
  if (!target.is<HostTensor>()) {
    call.context.wrong_type("what is changed in place", "a tensor", target);
  }
  transfer(call.context, target.get<HostTensor>(), source);
  return target;
}

void add_copies(BuiltinTable& table) {
  table.add("Tensor.to Tensor.type_as", to);
  table.add("Tensor.type", on_device([](Call& call) {
              const Values a = call.bind("self dtype non_blocking?");
              return convert(call.context, a[0], call.context.dtype(a[1], DType::F32));
            }));
  for (const auto& [name, dtype] :
       std::initializer_list<std::pair<const char*, DType>>{{"bool", DType::Bool},
                                                            {"byte", DType::U8},
                                                            {"char", DType::I8},
                                                            {"short", DType::I16},
                                                            {"int", DType::I32},
                                                            {"long", DType::I64},
                                                            {"half", DType::F16},
                                                            {"bfloat16", DType::BF16},
                                                            {"float", DType::F32},
                                                            {"double", DType::F64}}) {
    table.add(fmt("Tensor.{}", name), [wanted = dtype](Call& call) {
      return convert(call.context, call.bind("self")[0], wanted);
    });
  }
  table.add("clone", [](Call& call) -> Value {
    const Values a = call.bind("input * memory_format?");
    const auto* x = a[0].as<HostTensor>();
    if (x == nullptr) return call.context.tensor(a[0]);
    return copy_of(call.context, *x, x->dtype, strides_for(call.context, *x, a[1]));
  });
  table.add("Tensor.contiguous", [](Call& call) -> Value {
    const Value self = call.bind("self")[0];
    const auto* x = self.as<HostTensor>();
    if (x == nullptr) return self;
    const Expr is_packed = is_contiguous(call.context.host, *x);
    HostTensor packed = *x;
    if (!is_constant(is_packed)) packed.strides = contiguous_strides(x->sizes);
    return view_or_copy(call.context, *x, packed, is_packed);
  });
  table.add("detach", [](Call& call) { return detach(call.context, call.bind("input")[0]); });
  table.add("Tensor.zero_",
            [](Call& call) { return overwrite(call, call.bind("self")[0], integer(0)); });
  table.add("Tensor.fill_ Tensor.copy_", [](Call& call) {
    const Values a = call.bind("self value|src");
    return overwrite(call, a[0], a[1]);
  });
}

void add_dtypes(BuiltinTable& table) {
  table.add("torch.promote_types", [](Call& call) {
    const Values a = call.bind("type1 type2");
    return promote(call.context.dtype(a[0], DType::Bool), call.context.dtype(a[1], DType::Bool));
  });
  table.add("torch.finfo torch.iinfo", [](Call& call) {
    const DType dtype = call.context.dtype(call.bind("type")[0], DType::F32);
    if (call.name == "torch.finfo" ? !ir::is_float(dtype) : !ir::is_int(dtype)) {
      throw call.context
          .error(Code::Type, fmt("{} does not apply to {}", call.name, torch_name(dtype)))
          .help("torch.finfo takes floats, and torch.iinfo integers");
    }
    return Limits{dtype};
  });
  table.add("torch.device", [](Call& call) {
    check_device(call.context, call.bind("device")[0]);
    return DeviceName{call.context.host.options.device};
  });
  table.add("torch.Tensor torch.contiguous_format torch.preserve_format", [](Call& call) -> Value {
    throw call.context.error(Code::Unsupported, fmt("{} cannot be called in a kernel", call.name))
        .help("make tensors with torch.empty, torch.zeros or torch.full");
  });
}

}  // namespace

void check_device(Context& context, const Value& device) {
  if (device.is<None>()) return;
  if (!device.is<DeviceName>() && !device.is<std::string>()) {
    context.wrong_type("the device", "a torch.device or a string", device);
  }
  const std::string& name =
      device.is<DeviceName>() ? device.get<DeviceName>().text : device.get<std::string>();
  const std::string& own = context.host.options.device;
  if (name != own && name != own.substr(0, own.find(':'))) {
    throw context.error(Code::Device, fmt("this kernel runs on {}, so it cannot use {}", own, name))
        .help("take the device from an argument, as in device=x.device");
  }
}

void check_allocation(const Context& context, const Shape& shape) {
  double lanes = 1;
  for (ir::Axis* axis : shape) {
    if (is_real(axis) && axis->length != nullptr) continue;
    const Extent extent = extent_of({axis});
    lanes *= static_cast<double>(extent.factor);
    for (const ir::Axis* tile : extent.tiles) {
      if (tile->length == nullptr) lanes *= static_cast<double>(std::max<int64_t>(tile->block, 1));
    }
  }
  if (lanes <= kMaxAllocatedLanes) return;
  throw context
      .error(Code::Limit, fmt("a device tensor of shape {} has more than {} elements",
                              describe(shape), kMaxAllocatedLanes))
      .help("cover the long dimensions with a dl.tile loop");
}

void add_creation_builtins(BuiltinTable& table) {
  add_filled(table, "empty", None{});
  add_filled(table, "zeros", integer(0));
  add_filled(table, "ones", integer(1));
  add_full(table);
  add_copies(table);
  add_dtypes(table);
}

}  // namespace deuteron::frontend
