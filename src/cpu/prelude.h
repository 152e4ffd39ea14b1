// What generated CPU code builds on, part 1 of 4: vectors, conversions and memory.
//
// It is C++17 with GCC's vector extension, which Clang shares. It includes nothing, since parsing
// <immintrin.h> alone takes longer than building most kernels; the few x86 instructions that the
// extension cannot express are inline assembly, each beside a portable form. Most functions take
// scalars and vectors alike.

#define DL_INLINE static inline __attribute__((always_inline))
#define DL_NOINLINE static __attribute__((noinline))
#define DL_UNROLL _Pragma("GCC unroll 64")

namespace dl {

using i8 = __INT8_TYPE__;
using i16 = __INT16_TYPE__;
using i32 = __INT32_TYPE__;
using i64 = __INT64_TYPE__;
using u8 = __UINT8_TYPE__;
using u16 = __UINT16_TYPE__;
using u32 = __UINT32_TYPE__;
using u64 = __UINT64_TYPE__;
using f16 = u16;  // Narrow floats are held as their bits.
using bf16 = u16;
using e4m3 = u8;
using e5m2 = u8;
using f4x2 = u8;
using f32 = float;
using f64 = double;

#if defined(__AVX512F__) && defined(__AVX512VL__) && defined(__AVX512BW__) && defined(__AVX512DQ__)
#define DL_AVX512 1
#else
#define DL_AVX512 0
#endif
#if defined(__AVX2__) && defined(__FMA__) && defined(__F16C__)
#define DL_AVX2 1
#else
#define DL_AVX2 0
#endif

template <typename T, int W>
struct VecOf {
  typedef T Type __attribute__((vector_size(sizeof(T) * W)));
};
template <typename T>
struct VecOf<T, 1> {
  using Type = T;
};

/// `W` lanes of `T`. One lane is a plain scalar.
template <typename T, int W>
using Vec = typename VecOf<T, W>::Type;

/// A vector of bools: -1 for true and 0 for false. In memory, a bool is a u8.
template <int W>
using Mask = Vec<i32, W>;

template <typename T>
T by_value(T);

template <typename V, typename = void>
struct LaneOf {
  using Type = V;
};
template <typename V>
struct LaneOf<V, decltype(void(V{}[0]))> {
  using Type = decltype(by_value(V{}[0]));
};

template <typename V>
using Lane = typename LaneOf<V>::Type;
template <typename V>
constexpr int kLanes = sizeof(V) / sizeof(Lane<V>);
template <typename V>
constexpr bool kIsFloat = Lane<V>(0.5) != Lane<V>(0);
template <typename V>
constexpr bool kIsSigned = Lane<V>(-1) < Lane<V>(0);

/// As many lanes of `T` as `V` has.
template <typename T, typename V>
using Like = Vec<T, kLanes<V>>;

// clang-format off
template <int Bytes> struct Integers;
template <> struct Integers<1> { using Signed = i8; using Unsigned = u8; };
template <> struct Integers<2> { using Signed = i16; using Unsigned = u16; };
template <> struct Integers<4> { using Signed = i32; using Unsigned = u32; };
template <> struct Integers<8> { using Signed = i64; using Unsigned = u64; };

template <int... I> struct Indices {};
template <int N, int... I> struct CountTo : CountTo<N - 1, N - 1, I...> {};
template <int... I> struct CountTo<0, I...> : Indices<I...> {};
// clang-format on

template <typename V>
using SignedLane = typename Integers<sizeof(Lane<V>)>::Signed;
template <typename V>
using UnsignedLane = typename Integers<sizeof(Lane<V>)>::Unsigned;

template <typename To, typename From>
DL_INLINE To bit_cast(From from) {
  To to;
  __builtin_memcpy(&to, &from, sizeof to);
  return to;
}

template <typename T, typename V>
DL_INLINE Like<T, V> bitcast(V x) {
  return bit_cast<Like<T, V>>(x);
}

template <int W, typename T>
DL_INLINE auto splat(T x) {
  return x - Vec<T, W>{};  // Adding 0 would lose the sign of -0.
}

template <int W>
DL_INLINE Mask<W> splat(bool x) {
  return splat<W>(-i32(x));
}

/// `x` in every lane of a `V`.
template <typename V, typename T>
DL_INLINE V all(T x) {
  return splat<kLanes<V>>(Lane<V>(x));
}

template <typename T, int... I>
DL_INLINE Vec<T, sizeof...(I)> lane_numbers(Indices<I...>) {
  return Vec<T, sizeof...(I)>{T(I)...};
}

template <typename T, int W>
DL_INLINE Vec<T, W> iota(i64 first) {
  return lane_numbers<T>(CountTo<W>{}) + T(first);
}

template <int W>
DL_INLINE Mask<W> first_lanes(i64 count) {
  return iota<i32, W>(0) < i32(count);
}

/// Between integers, f32 and f64. It takes small steps, as GCC takes large ones lane by lane.
template <typename T, typename V>
DL_INLINE Like<T, V> convert(V x) {
  constexpr int from = sizeof(Lane<V>);
  constexpr int to = sizeof(T);
  if constexpr ((kIsFloat<V> && to < 4) || (kIsFloat<T> && from < 4)) {
    return convert<T>(convert<i32>(x));
  } else if constexpr (kLanes<V> == 1) {
    return T(x);
  } else if constexpr (to > 2 * from) {
    return convert<T>(convert<typename Integers<2 * from>::Signed>(x));
  } else if constexpr (from > 2 * to) {
    return convert<T>(convert<typename Integers<from / 2>::Signed>(x));
  } else {
    return __builtin_convertvector(x, Like<T, V>);
  }
}

/// What a comparison gives, as a bool or a `Mask`.
template <typename V>
DL_INLINE auto mask(V truth) {
  if constexpr (kLanes<V> == 1) {
    return truth;
  } else {
    return convert<i32>(truth);
  }
}

template <typename V>
DL_INLINE auto to_bool(V x) {
  return mask(x != V{});
}

template <typename T, typename M>
DL_INLINE Like<T, M> from_bool(M x) {
  return convert<T>(x & 1);
}

template <typename M, typename V>
DL_INLINE V select(M condition, V a, V b) {
  if constexpr (kLanes<M> == 1) {
    return condition ? a : b;
  } else {
    return convert<SignedLane<V>>(condition) < 0 ? a : b;
  }
}

template <typename V>
DL_INLINE Like<f32, V> bf16_to_f32(V x) {
  if constexpr (DL_AVX2 && kLanes<V> >= 8) {
    Like<u32, V> wide;
    asm("vpmovzxwd %1, %0" : "=v"(wide) : "v"(x));
    return bit_cast<Like<f32, V>>(wide << 16);
  } else {
    return bit_cast<Like<f32, V>>(convert<u32>(x) << 16);
  }
}

template <typename V>
DL_INLINE Like<bf16, V> f32_to_bf16(V x) {
  using U = Like<u32, V>;
  const U bits = bit_cast<U>(x);
  const U rounded = x == x ? (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16 : all<U>(0x7FFF);
  if constexpr (DL_AVX512 && kLanes<V> >= 8) {
    Like<bf16, V> narrow;
    asm("vpmovdw %1, %0" : "=v"(narrow) : "v"(rounded));
    return narrow;
  } else {
    return convert<bf16>(rounded);
  }
}

template <typename V>
DL_INLINE Like<f32, V> f16_to_f32(V x) {
  using F = Like<f32, V>;
  using U = Like<u32, V>;
  if constexpr (DL_AVX2 && kLanes<V> >= 8) {
    F wide;
    asm("vcvtph2ps %1, %0" : "=v"(wide) : "v"(x));
    return wide;
  } else {
    const U bits = convert<u32>(x);
    const U magnitude = bits & 0x7FFF;
    const U normal = (magnitude << 13) + ((127 - 15) << 23);
    const U subnormal = bit_cast<U>(convert<f32>(convert<i32>(magnitude)) * 0x1p-24f);
    const U finite = magnitude < 0x400 ? subnormal : normal;
    return bit_cast<F>((magnitude < 0x7C00 ? finite : normal | 0x7F800000) | (bits >> 15 << 31));
  }
}

template <typename V>
DL_INLINE Like<f16, V> f32_to_f16(V x) {
  using U = Like<u32, V>;
  if constexpr (DL_AVX2 && kLanes<V> >= 8) {
    Like<f16, V> narrow;
    asm("vcvtps2ph $0, %1, %0" : "=v"(narrow) : "v"(x));
    return narrow;
  } else {
    const U bits = bit_cast<U>(x);
    const U magnitude = bits & 0x7FFFFFFF;
    const U normal = (magnitude - ((127 - 15) << 23) + 0xFFF + ((magnitude >> 13) & 1)) >> 13;
    // An ulp of 0.5 is the smallest f16, so the addition does the rounding.
    const U subnormal = bit_cast<U>(bit_cast<V>(magnitude) + 0.5f) - bit_cast<u32>(0.5f);
    const U finite = magnitude < bit_cast<u32>(0x1p-14f) ? subnormal : normal;
    const U beyond = x == x ? all<U>(0x7C00) : all<U>(0x7FFF);
    return convert<f16>((magnitude < bit_cast<u32>(0x1p16f) ? finite : beyond) |
                        (bits >> 31 << 15));
  }
}

// Loads and stores of consecutive elements. The masked forms touch no memory in the lanes that are
// off, and load 0 there.

template <int W, typename T>
DL_INLINE Vec<T, W> load(const T* from) {
  Vec<T, W> x;
  __builtin_memcpy(&x, from, sizeof x);
  return x;
}

template <typename T, typename V>
DL_INLINE void store(T* to, V x) {
  __builtin_memcpy(to, &x, sizeof x);
}

#if DL_AVX512
template <typename V>
constexpr bool kHasMaskedMoves = sizeof(V) >= 16;

#define DL_MASKED_MOVE(operands, ...)                                     \
  if constexpr (sizeof(T) == 1) asm("vmovdqu8 " operands : __VA_ARGS__);  \
  if constexpr (sizeof(T) == 2) asm("vmovdqu16 " operands : __VA_ARGS__); \
  if constexpr (sizeof(T) == 4) asm("vmovdqu32 " operands : __VA_ARGS__); \
  if constexpr (sizeof(T) == 8) asm("vmovdqu64 " operands : __VA_ARGS__)

template <typename M>
DL_INLINE u16 lane_bits(M on) {
  u16 bits;
  asm("vpmovd2m %1, %0" : "=k"(bits) : "v"(on));
  return bits;
}

template <int W, typename T>
DL_INLINE Vec<T, W> masked_load(const T* from, Mask<W> on) {
  Vec<T, W> x;
  DL_MASKED_MOVE("%1, %0%{%2%}%{z%}", "=v"(x) : "m"(*(const T(*)[W])from), "Yk"(lane_bits(on)));
  return x;
}

template <typename T, typename V>
DL_INLINE void masked_store(T* to, V x, Like<i32, V> on) {
  DL_MASKED_MOVE("%1, %0%{%2%}", "+m"(*(T(*)[kLanes<V>])to) : "v"(x), "Yk"(lane_bits(on)));
}
#else
template <typename V>
constexpr bool kHasMaskedMoves = DL_AVX2 && sizeof(Lane<V>) >= 4;

template <int W, typename T>
DL_INLINE Vec<T, W> masked_load(const T* from, Mask<W> on) {
  Vec<T, W> x;
  asm("vpmaskmovd %1, %2, %0"
      : "=x"(x)
      : "m"(*(const T(*)[W])from), "x"(convert<SignedLane<T>>(on)));
  return x;
}

template <typename T, typename V>
DL_INLINE void masked_store(T* to, V x, Like<i32, V> on) {
  asm("vpmaskmovd %1, %2, %0"
      : "+m"(*(T(*)[kLanes<V>])to)
      : "x"(x), "x"(convert<SignedLane<T>>(on)));
}
#endif

template <int W, typename T>
DL_NOINLINE Vec<T, W> load_lanes(const T* from, i64 stride, Mask<W> on) {
  Vec<T, W> x{};
  for (int lane = 0; lane < W; ++lane) {
    if (on[lane]) x[lane] = from[lane * stride];
  }
  return x;
}

template <typename T, typename V>
DL_NOINLINE void store_lanes(T* to, i64 stride, V x, Like<i32, V> on) {
  for (int lane = 0; lane < kLanes<V>; ++lane) {
    if (on[lane]) to[lane * stride] = x[lane];
  }
}

// The same with any stride. A stride that is known to be 1 leaves only the code above.

template <typename T, int... I>
DL_INLINE Vec<T, sizeof...(I)> load_apart(const T* from, i64 stride, Indices<I...>) {
  return Vec<T, sizeof...(I)>{from[I * stride]...};
}

template <int W, typename T>
DL_INLINE Vec<T, W> load(const T* from, i64 stride) {
  return stride == 1 ? load<W>(from) : load_apart(from, stride, CountTo<W>{});
}

template <int W, typename T>
DL_INLINE Vec<T, W> load(const T* from, i64 stride, Mask<W> on) {
  if constexpr (kHasMaskedMoves<Vec<T, W>>) {
    if (stride == 1) return masked_load<W>(from, on);
  }
  return load_lanes<W>(from, stride, on);
}

template <typename T, typename V>
DL_INLINE void store(T* to, i64 stride, V x) {
  if (stride == 1) return store(to, x);
  for (int lane = 0; lane < kLanes<V>; ++lane) to[lane * stride] = x[lane];
}

template <typename T, typename V>
DL_INLINE void store(T* to, i64 stride, V x, Like<i32, V> on) {
  if constexpr (kHasMaskedMoves<V>) {
    if (stride == 1) return masked_store(to, x, on);
  }
  store_lanes(to, stride, x, on);
}

}  // namespace dl
