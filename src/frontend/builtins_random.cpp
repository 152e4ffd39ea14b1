// Random numbers: Philox4x32-10 (Salmon et al., "Parallel random numbers: as easy as 1, 2, 3") in
// integer ops, so that all back ends give the same bits.
#include <algorithm>
#include <array>
#include <initializer_list>
#include <numbers>
#include <utility>

#include "frontend/creation.h"
#include "frontend/device_builtins.h"
#include "frontend/reductions.h"

namespace deuteron::frontend {
namespace {

constexpr int kRounds = 10;
constexpr std::array<int64_t, 2> kMultipliers{0xD2511F53, 0xCD9E8D57};
constexpr std::array<int64_t, 2> kKeySteps{0x9E3779B9, 0xBB67AE85};

/// Just under 2^-31, so that a float32 product stays below 1.
constexpr double kUnitScale = 4.6566127342e-10;

/// The extent of a jagged axis, whose loop ends where the longest row of its tile does.
constexpr int64_t kJaggedExtent = int64_t{1} << 31;

using Words = std::array<Term, 4>;  // Of uint32.

Term low_word(const Term& x) { return x.to(DType::U32); }
Term high_word(const Term& x) { return low_word(x >> 32); }

/// The arguments are int64 tensors: the key, and the two halves of the counter.
Words philox(const Term& seed, const Term& offset, const Term& stream) {
  Words words{low_word(offset), high_word(offset), low_word(stream), high_word(stream)};
  std::array key{low_word(seed), high_word(seed)};
  for (int round = 0; round < kRounds; ++round) {
    const Term first = words[0].to(DType::U64) * kMultipliers[0];
    const Term second = words[2].to(DType::U64) * kMultipliers[1];
    words = {high_word(second) ^ words[1] ^ key[0], low_word(second),
             high_word(first) ^ words[3] ^ key[1], low_word(first)};
    key = {key[0] + kKeySteps[0], key[1] + kKeySteps[1]};
  }
  return words;
}

Term uniform(const Term& word) {
  const Term number = word.to(DType::I32);
  return (number ^ (number >> 31)).to(DType::F32) * kUnitScale;
}

Term int64_of(Call& call, const Value& value, std::string_view what) {
  const Value number = call.context.numeric(value);
  const DType dtype = number.is<Expr>() ? number.get<Expr>().type : number.get<Tensor>().dtype();
  if (!ir::is_int(dtype)) call.context.wrong_type(what, "an int or a tensor of integers", value);
  return input_of(call, call.context.tensor(number, DType::I64));
}

/// A tensor with one element is a scalar, whatever its rank, and also if it is on the host.
Term seed_of(Call& call, Value seed) {
  Device& device = *call.context.device;
  if (const auto* held = seed.as<HostTensor>()) {
    HostTensor element = *held;
    if (call.context.host.decide(equal(product(element.sizes), integer(1))).value_or(false)) {
      element.sizes.clear();
      element.strides.clear();
    }
    seed = element;
  }
  const Term number = int64_of(call, seed, "the seed");
  return number.lift(as_scalar(device, number.tensor()).value_or(number.tensor()));
}

/// The length of the whole range that `loop` covers a part of.
Term extent_of_loop(Call& call, const ir::Range& loop) {
  const Device& device = *call.context.device;
  if (device.jagged.contains(loop.axis)) return {&call.context, integer(kJaggedExtent)};
  for (const ir::Range& outer : device.loops) {
    if (outer.position == loop.begin && outer.stop == loop.end) return extent_of_loop(call, outer);
  }
  return int64_of(call, weak_scalar(loop.end), "") - int64_of(call, weak_scalar(loop.begin), "");
}

Term int64_constant(Call& call, int64_t number) { return int64_of(call, integer(number), ""); }

/// The row-major position of each element within the full extents of the tiles of `shape`.
Term positions(Call& call, const Shape& shape) {
  Context& context = call.context;
  Device& device = *context.device;
  check_allocation(context, shape);
  Term offset{&context, splat(device.kernel.constant(DType::I64, int64_t{0}), shape)};
  for (int dim = 0; dim < static_cast<int>(shape.size()); ++dim) {
    ir::Axis* axis = shape[dim];
    if (!is_real(axis)) continue;
    const auto append = [&](const ir::Axis* part, const Term& lane, const Term& lanes) {
      const ir::Range* loop = device.loop_over(part);
      offset = loop == nullptr
                   ? offset * lanes + lane
                   : offset * extent_of_loop(call, *loop) + lane + weak_scalar(loop->position);
    };
    const Term lanes = offset.lift(lanes_along(device, shape, dim));
    Term stride{&context, context.size_of(axis)};
    if (axis->factors.empty()) append(axis, lanes, stride);
    for (ir::Axis* factor : axis->factors) {
      const Term size{&context, context.size_of(factor)};
      stride = stride.floor_div(size);
      append(factor, lanes.floor_div(stride) % size, size);
    }
  }
  return offset;
}

Words seeded_words(Call& call, const Value& seed, const Term& offsets) {
  return philox(seed_of(call, seed), offsets, int64_constant(call, 0));
}

Value seeded_uniform(Call& call) {
  const Values a = call.bind("shape seed device? offsets?");
  // The offsets may take the device's place.
  const Value& given = a[2].is<Tensor>() ? a[2] : a[3];
  const Term offsets = given.is<None>() ? positions(call, call.context.shape(a[0]))
                                        : int64_of(call, given, "offsets");
  return uniform(seeded_words(call, a[1], offsets)[0]).value;
}

Value seeded_uniforms(Call& call) {
  const Values a = call.bind("seed offsets device?");
  Values draws;
  for (const Term& word : seeded_words(call, a[0], int64_of(call, a[1], "offsets"))) {
    draws.push_back(uniform(word).value);
  }
  return make_sequence(draws);
}

/// `low + number % (high - low)`.
Term within(Call& call, const Term& number, const Value& low, const Value& high) {
  const Term least = int64_of(call, low, "low");
  const Term span = int64_of(call, high, "high") - least;
  if (low.is<Expr>() && high.is<Expr>()) {
    const Expr is_ordered = less(low.get<Expr>(), high.get<Expr>());
    if (!call.context.host.decide(is_ordered).value_or(true)) {
      throw call.context.error(Code::Argument, "low must be less than high")
          .help("the range includes low, and excludes high");
    }
  }
  return least + number % span;
}

Value seeded_integers(Call& call) {
  const Values a = call.bind("shape low high seed device?");
  const Term word = seeded_words(call, a[3], positions(call, call.context.shape(a[0])))[0];
  return within(call, word.to(DType::I32).to(DType::I64).abs(), a[1], a[2]).to(DType::I32).value;
}

/// `Device::launch` draws it, since what is emitted here may be undone with an attempt at a loop.
const HostTensor& launch_seed(Device& device) {
  if (device.seed) return *device.seed;
  device.seed = device.host.adopt(DType::I64, {}, {});
  device.seed->name = "seed";
  return *device.seed;
}

/// The upper half of the counter tells apart the calls, and the iterations that `shape` does not.
Words fresh_words(Call& call, const Shape& shape) {
  constexpr int64_t kMixer = 0x2545F4914F6CDD1D;
  Device& device = *call.context.device;
  Shape spanned = real_axes(shape);
  for (const ir::Axis* axis : real_axes(shape)) {
    spanned.insert(spanned.end(), axis->factors.begin(), axis->factors.end());
  }
  Term stream = int64_constant(call, ++device.draws);
  const auto mix = [&](ir::Value* number) { stream = stream * kMixer + weak_scalar(number); };
  for (const ir::Range& loop : device.loops) {
    if (std::find(spanned.begin(), spanned.end(), loop.axis) == spanned.end()) {
      mix(loop.position);
    } else {
      // Positions are unique only among tiles of the same range.
      mix(loop.begin);
      mix(loop.end);
    }
  }
  return philox(seed_of(call, launch_seed(device)), positions(call, shape), stream);
}

/// Uniform in [0, 1) with as many bits as `dtype` holds, so that none rounds up to 1.
Term fresh_uniform(const Term& high, const Term& low, DType dtype) {
  const int bits = dtype == DType::F64    ? 53
                   : dtype == DType::F32  ? 24
                   : dtype == DType::F16  ? 11
                   : dtype == DType::BF16 ? 8
                   : dtype == DType::E4M3 ? 4
                                          : 3;
  const Term number = bits > 32 ? ((high.to(DType::U64) << 32) | low.to(DType::U64)) >> (64 - bits)
                                : high >> (32 - bits);
  return number.to(compute_type(dtype)) / static_cast<double>(int64_t{1} << bits);
}

Value fresh_floats(Call& call, const Shape& shape, DType dtype, bool is_normal) {
  require_floats(call, dtype);
  const Words words = fresh_words(call, shape);
  if (!is_normal) return fresh_uniform(words[0], words[1], dtype).to(dtype).value;
  // Box and Muller's transform.
  const Term length = fresh_uniform(words[0], words[1], compute_type(dtype));
  const Term turn = fresh_uniform(words[2], words[3], compute_type(dtype));
  const Term radius = ((-length).log1p() * -2).sqrt();
  return (radius * (turn * (2 * std::numbers::pi)).apply(OpKind::Cos)).to(dtype).value;
}

Value fresh_integers(Call& call) {
  const bool names_low = std::any_of(call.keywords.begin(), call.keywords.end(),
                                     [](const auto& keyword) { return keyword.first == "low"; });
  const bool names_high = std::any_of(call.keywords.begin(), call.keywords.end(),
                                      [](const auto& keyword) { return keyword.first == "high"; });
  const auto bounds = std::count_if(call.arguments.begin(), call.arguments.end(),
                                    [](const Value& x) { return !x.is<Sequence>(); });
  if (!names_low && bounds + (names_high ? 1 : 0) < 2) {
    call.arguments.insert(call.arguments.begin(), integer(0));
  }
  const Values a = call.bind("low high size * dtype? device?");
  check_device(call.context, a[4]);
  const Words words = fresh_words(call, call.context.shape(a[2]));
  const Term number = (words[0].to(DType::I64) << 31) ^ words[1].to(DType::I64);
  return within(call, number, a[0], a[1]).to(call.context.dtype(a[3], DType::I64)).value;
}

Value dropout(Call& call) {
  const Values a = call.bind("input p? training|train? inplace?");
  const Term x = input_of(call, a[0]);
  if (!a[2].is<None>() && !call.context.static_bool(a[2], "training")) return x.value;
  const Term rate = or_default(call, a[1], 0.5);
  const Term draw{&call.context, fresh_floats(call, x.tensor().shape, DType::F32, false)};
  return (draw < rate).select(0, x / (x.number(1) - rate)).value;
}

}  // namespace

void add_random_builtins(BuiltinTable& table) {
  table.add("dl.rand", on_device(seeded_uniform));
  table.add("dl.rand4x", on_device(seeded_uniforms));
  table.add("dl.randint", on_device(seeded_integers));
  table.add("torch.randint", on_device(fresh_integers));
  table.add("F.dropout torch.dropout", on_device(dropout));
  for (const bool is_normal : {false, true}) {
    const std::string name = is_normal ? "torch.randn" : "torch.rand";
    table.add(name, on_device([is_normal](Call& call) {
                Context& context = call.context;
                const Values a = call.pack(0).bind("size * dtype? device? requires_grad?");
                check_device(context, a[2]);
                return fresh_floats(call, context.shape(a[0]),
                                    context.dtype(a[1], context.host.options.default_dtype),
                                    is_normal);
              }));
    table.add(name + "_like", on_device([is_normal](Call& call) {
                const Values a = call.bind("input * dtype? device? requires_grad?");
                check_device(call.context, a[2]);
                const Tensor like = call.context.tensor(a[0]);
                return fresh_floats(call, like.shape, call.context.dtype(a[1], like.dtype()),
                                    is_normal);
              }));
  }
}

}  // namespace deuteron::frontend
