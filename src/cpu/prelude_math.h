// What generated CPU code builds on, part 2 of 4: the pointwise ops that are not C++ operators.
// ir/op_kind.h defines them. Signed integers wrap, since kernels are built with -fwrapv.

namespace dl {

constexpr f32 kInfinity = __builtin_inff();

template <typename V, typename Function, typename... More>
DL_INLINE V each_lane(Function function, V x, More... more) {
  if constexpr (kLanes<V> == 1) {
    return function(x, more...);
  } else {
    V result{};
    for (int lane = 0; lane < kLanes<V>; ++lane) result[lane] = function(x[lane], more[lane]...);
    return result;
  }
}

/// `libm_<name>` calls the C library once for each lane.
#define DL_LIBM(name)                          \
  template <typename V, typename... More>      \
  DL_INLINE V libm_##name(V x, More... more) { \
    const auto one = [](auto... lane) {        \
      if constexpr (sizeof(Lane<V>) == 4) {    \
        return __builtin_##name##f(lane...);   \
      } else {                                 \
        return __builtin_##name(lane...);      \
      }                                        \
    };                                         \
    return each_lane(one, x, more...);         \
  }
// clang-format off
DL_LIBM(exp) DL_LIBM(exp2) DL_LIBM(expm1) DL_LIBM(log) DL_LIBM(log2) DL_LIBM(log1p) DL_LIBM(sqrt)
DL_LIBM(tanh) DL_LIBM(erf) DL_LIBM(floor) DL_LIBM(ceil) DL_LIBM(rint) DL_LIBM(trunc)

template <typename V> DL_INLINE V add(V a, V b) { return a + b; }
template <typename V> DL_INLINE V mul(V a, V b) { return a * b; }
template <typename V> DL_INLINE V max(V a, V b) { return (a > b) | (a != a) ? a : b; }
template <typename V> DL_INLINE V min(V a, V b) { return (a < b) | (a != a) ? a : b; }
template <typename V> DL_INLINE V fmax(V a, V b) { return (a > b) | (b != b) ? a : b; }
template <typename V> DL_INLINE V fmin(V a, V b) { return (a < b) | (b != b) ? a : b; }

#define DL_LIBRARY(name) DL_LIBM(name) \
  template <typename V, typename... More> DL_INLINE V name(V x, More... y) { return libm_##name(x, y...); }
DL_LIBRARY(sin) DL_LIBRARY(cos) DL_LIBRARY(tan) DL_LIBRARY(asin) DL_LIBRARY(acos) DL_LIBRARY(atan)
DL_LIBRARY(sinh) DL_LIBRARY(cosh) DL_LIBRARY(asinh) DL_LIBRARY(acosh) DL_LIBRARY(atanh)
DL_LIBRARY(erfc) DL_LIBRARY(lgamma) DL_LIBRARY(pow) DL_LIBRARY(atan2) DL_LIBRARY(fmod)
    // clang-format on

    template <typename V>
    constexpr bool kIsX86Floats = DL_AVX2 && kIsFloat<V> && kLanes<V> != 1;

#define DL_PACKED(instruction, operands, ...)                                        \
  if constexpr (sizeof(Lane<V>) == 4) asm(instruction "ps " operands : __VA_ARGS__); \
  if constexpr (sizeof(Lane<V>) == 8) asm(instruction "pd " operands : __VA_ARGS__)

template <typename V>
DL_INLINE V fma(V a, V b, V c) {
  if constexpr (kIsX86Floats<V>) {
    DL_PACKED("vfmadd231", "%2, %1, %0", "+v"(c) : "v"(a), "v"(b));
    return c;
  } else {
    return a * b + c;
  }
}

template <typename V>
DL_INLINE V sqrt(V x) {
  if constexpr (kIsX86Floats<V>) {
    DL_PACKED("vsqrt", "%0, %0", "+v"(x));
    return x;
  } else {
    return libm_sqrt(x);
  }
}

template <typename V>
DL_INLINE V rsqrt(V x) {
  return 1 / sqrt(x);
}

/// `Mode` is x86's: to even, down, up, or toward zero.
template <int Mode, typename V>
DL_INLINE V round_by(V x) {
  if constexpr (kIsX86Floats<V> && DL_AVX512) {
    DL_PACKED("vrndscale", "%1, %0, %0", "+v"(x) : "i"(Mode));
    return x;
  } else if constexpr (kIsX86Floats<V>) {
    DL_PACKED("vround", "%1, %0, %0", "+x"(x) : "i"(Mode));
    return x;
  } else {
    return Mode == 0   ? libm_rint(x)
           : Mode == 1 ? libm_floor(x)
           : Mode == 2 ? libm_ceil(x)
                       : libm_trunc(x);
  }
}

// clang-format off
template <typename V> DL_INLINE V round(V x) { return round_by<0>(x); }
template <typename V> DL_INLINE V floor(V x) { return round_by<1>(x); }
template <typename V> DL_INLINE V ceil(V x) { return round_by<2>(x); }
template <typename V> DL_INLINE V trunc(V x) { return round_by<3>(x); }
// clang-format on

template <typename V>
DL_INLINE V copy_sign(V magnitude, V sign) {
  using U = Like<UnsignedLane<V>, V>;
  const U top = bit_cast<U>(all<V>(-0.0));
  return bit_cast<V>((bit_cast<U>(magnitude) & ~top) | (bit_cast<U>(sign) & top));
}

template <typename V>
DL_INLINE V abs(V x) {
  if constexpr (kIsFloat<V>) {
    return copy_sign(x, V{});
  } else {
    return x < 0 ? -x : x;
  }
}

template <typename V>
DL_INLINE V shl(V x, V count) {
  using U = Like<UnsignedLane<V>, V>;
  constexpr UnsignedLane<V> last = 8 * sizeof(Lane<V>) - 1;
  const U by = bit_cast<U>(count);
  return by <= last ? bit_cast<V>(U(bit_cast<U>(x) << (by & last))) : V{};
}

template <typename V>
DL_INLINE V shr(V x, V count) {
  using U = Like<UnsignedLane<V>, V>;
  constexpr Lane<V> last = 8 * sizeof(Lane<V>) - 1;
  return bit_cast<U>(count) <= all<U>(last) ? V(x >> (count & last)) : V(x >> last >> 1);
}

/// Whether C's remainder has the wrong sign for Python, whose quotient is then one less.
template <typename V>
DL_INLINE auto rounds_down(V rest, V b) {
  return (rest != 0) & ((rest < 0) != (b < 0));
}

/// The integer divisors that can trap: 0, and -1 under the lowest value.
template <typename V>
DL_INLINE auto can_trap(V b) {
  return (b == 0) | (b == all<V>(kIsSigned<V> ? -1 : 0));
}

template <typename V>
DL_INLINE V mod(V a, V b) {
  V rest;
  if constexpr (kIsFloat<V>) {
    rest = libm_fmod(a, b);
  } else {
    rest = a % (can_trap(b) ? all<V>(1) : b);
  }
  return rounds_down(rest, b) ? rest + b : rest;
}

template <typename V>
DL_INLINE V floor_div(V a, V b) {
  if constexpr (kIsFloat<V>) {
    const V rest = libm_fmod(a, b);
    const V quotient = (a - rest) / b - (rounds_down(rest, b) ? all<V>(1) : V{});
    return b == 0 ? a / b : quotient == 0 ? copy_sign(V{}, a / b) : round(quotient);
  } else {
    const V divisor = can_trap(b) ? all<V>(1) : b;
    const V quotient = a / divisor;
    const V rest = a - quotient * divisor;
    return can_trap(b) ? a * b : rounds_down(rest, b) ? quotient - 1 : quotient;
  }
}

// Vectors of f32 have their own transcendental functions, within 4 ulp (tests/cpu/math_test.cpp).
// Polynomials that are not series are minimax fits.

template <typename V>
constexpr bool kIsF32Vector = sizeof(Lane<V>) == 4 && kLanes<V> != 1;

constexpr f32 kLog2E = 1.44269504f;
constexpr f32 kLn2 = 0.693147181f;
constexpr f32 kLn2High = 0x1.62ep-1f;  // Short, so that its product with an exponent is exact.
constexpr f32 kLn2Low = f32(0.69314718055994531 - 0x1.62ep-1);

/// Coefficients go from the constant term up.
template <typename V, typename... More>
DL_INLINE V polynomial(V x, f32 first, More... more) {
  if constexpr (sizeof...(More) == 0) {
    return all<V>(first);
  } else {
    return fma(polynomial(x, more...), x, all<V>(first));
  }
}

/// Keeps NaN.
template <typename V>
DL_INLINE V clamp(V x, f32 low, f32 high) {
  x = all<V>(low) > x ? all<V>(low) : x;
  return all<V>(high) < x ? all<V>(high) : x;
}

/// The whole number nearest to `x * factor`, for products under 2^22.
template <typename V>
DL_INLINE V nearest_whole(V x, f32 factor) {
  return fma(x, all<V>(factor), all<V>(0x1.8p23f)) - 0x1.8p23f;
}

/// `x * 2^n`, for a whole `n` between -252 and 254.
template <typename V>
DL_INLINE V times_power_of_two(V x, V n) {
  if constexpr (DL_AVX512) {
    asm("vscalefps %1, %0, %0" : "+v"(x) : "v"(n));
    return x;
  } else {
    const auto whole = convert<i32>(n);
    const auto half = whole >> 1;
    return x * bit_cast<V>((half + 127) << 23) * bit_cast<V>((whole - half + 127) << 23);
  }
}

/// For |r| <= ln(2) / 2.
template <typename V>
DL_INLINE V small_expm1(V r) {
  return fma(r * r,
             polynomial(r, 0.5f, 0.166665435f, 0.0416662805f, 0.00836660154f, 0.00139464787f), r);
}

/// `x - n ln 2`.
template <typename V>
DL_INLINE V exp_remainder(V x, V n) {
  return fma(n, all<V>(-kLn2Low), fma(n, all<V>(-kLn2High), x));
}

/// `2^n e^r`. What must round to 0 starts as 0: -inf is common in masked scores, and an underflow
/// costs some processors a hundred cycles.
template <typename V>
DL_INLINE V exp_of_parts(V n, V r) {
  return times_power_of_two(n < -150.0f ? V{} : small_expm1(r) + 1.0f, n);
}

template <typename V>
DL_INLINE V exp(V x) {
  if constexpr (kIsF32Vector<V>) {
    x = clamp(x, -105, 89);
    const V n = nearest_whole(x, kLog2E);
    return exp_of_parts(n, exp_remainder(x, n));
  } else {
    return libm_exp(x);
  }
}

template <typename V>
DL_INLINE V exp2(V x) {
  if constexpr (kIsF32Vector<V>) {
    x = clamp(x, -151, 129);
    const V n = nearest_whole(x, 1);
    return exp_of_parts(n, (x - n) * kLn2);
  } else {
    return libm_exp2(x);
  }
}

template <typename V>
DL_INLINE V expm1(V x) {
  if constexpr (kIsF32Vector<V>) {
    x = clamp(x, -20, 89);
    const V n = nearest_whole(x, kLog2E);
    // Half of the result, since 2^n may overflow where the result does not.
    const V scale = times_power_of_two(all<V>(0.5f), n);
    const V rest = small_expm1(exp_remainder(x, n));
    return copy_sign(n == 0.0f ? rest : fma(scale, rest, scale - 0.5f) * 2.0f, x);
  } else {
    return libm_expm1(x);
  }
}

template <typename V>
DL_INLINE V tanh(V x) {
  if constexpr (kIsF32Vector<V>) {
    const V t = expm1(abs(x) * -2.0f);
    return copy_sign(t / (t + 2.0f), x);
  } else {
    return libm_tanh(x);
  }
}

template <typename V>
DL_INLINE V erf(V x) {
  if constexpr (kIsF32Vector<V>) {
    const V a = clamp(abs(x), 0, 4);
    const V near = fma(a,
                       polynomial(a * a, 0.128379166f, -0.37612626f, 0.112836003f, -0.0268544443f,
                                  0.00518953521f, -0.000802084105f, 7.8891193e-05f),
                       a);
    const V log_erfc = polynomial(a - 1.0f, -1.84960556f, -2.63896561f, -0.843135357f,
                                  -0.0414245799f, 0.00974940229f, -0.00171366229f, 0.000154241716f);
    return copy_sign(a < 1.0f ? near : 1.0f - exp(log_erfc), x);
  } else {
    return libm_erf(x);
  }
}

/// Splits a positive `x` into 2^exponent * m with m near 1, and gives ln m = 2 atanh(s).
template <typename V>
DL_INLINE V log_of_fraction(V x, V& exponent) {
  using I = Like<i32, V>;
  const auto subnormal = x < 0x1p-126f;
  const I bits = bit_cast<I>(subnormal ? x * 0x1p24f : x);
  const I whole = (bits - bit_cast<i32>(0.707106781f)) >> 23;
  exponent = convert<f32>(subnormal ? whole - 24 : whole);
  const V f = bit_cast<V>(bits - (whole << 23)) - 1.0f;
  const V s = f / (f + 2.0f);
  const V tail = s * s * polynomial(s * s, 2.0f / 3, 2.0f / 5, 2.0f / 7, 2.0f / 9);
  return fma(s, tail - f, f);  // 2s is f - sf.
}

/// `result` where `x` is positive and finite, and the logarithm's special values elsewhere.
template <typename V>
DL_INLINE V log_or_special(V x, V result) {
  const V not_positive = x == 0.0f ? all<V>(-kInfinity) : all<V>(__builtin_nanf(""));
  return x > 0.0f ? (x < kInfinity ? result : x) : not_positive;
}

template <typename V>
DL_INLINE V log(V x) {
  if constexpr (kIsF32Vector<V>) {
    V n;
    const V fraction = log_of_fraction(x, n);
    return log_or_special(x, fma(n, all<V>(kLn2High), fma(n, all<V>(kLn2Low), fraction)));
  } else {
    return libm_log(x);
  }
}

template <typename V>
DL_INLINE V log2(V x) {
  if constexpr (kIsF32Vector<V>) {
    V n;
    const V fraction = log_of_fraction(x, n);
    return log_or_special(x, fma(fraction, all<V>(kLog2E), n));
  } else {
    return libm_log2(x);
  }
}

template <typename V>
DL_INLINE V log1p(V x) {
  if constexpr (kIsF32Vector<V>) {
    const V sum = x + 1.0f;
    const V lost = x - (sum - 1.0f);
    return copy_sign(log_or_special(sum, log(sum) + lost / sum), x);
  } else {
    return libm_log1p(x);
  }
}

}  // namespace dl
