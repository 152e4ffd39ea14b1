// Helpers of emitted CUDA that are plain C++. They follow the device's prelude and the emulator's.

DEVICE f32 infinity() { return f32_from_bits(0x7F800000u); }
DEVICE f32 not_a_number() { return f32_from_bits(0x7FFFFFFFu); }

// A NaN loses its sign, which `printf` would show.
DEVICE f64 printable(f64 x) { return x == x ? x : not_a_number(); }

// The low bits of `x`, or all of them and then zeros.
template <typename To, typename From>
DEVICE To bit_cast(From x) {
  union {
    u64 all;
    From from;
    To to;
  } cell = {};
  cell.from = x;
  return cell.to;
}

// Narrow floats, and the words that hold two.

DEVICE f32 widen_bf16(u16 bits) { return f32_from_bits(static_cast<u32>(bits) << 16); }
DEVICE f32 widen_e5m2(u8 bits) { return widen_f16(bits << 8); }
DEVICE u16 half(u32 word, int which) { return static_cast<u16>(word >> (16 * which)); }
// Halves are set in order, so the low one starts the word afresh.
DEVICE void set_half(u32& word, int which, u16 bits) {
  word = which == 0 ? bits : word | static_cast<u32>(bits) << 16;
}

DEVICE void set_bytes(u8* to, u16 pair) {
  to[0] = pair;
  to[1] = pair >> 8;
}
DEVICE u32 pack_bytes(u8 a, u8 b, u8 c, u8 d) { return a | b << 8 | c << 16 | u32(d) << 24; }
// From an accumulator's bytes (2 columns of 2 rows, twice) to a left operand's (4 columns of a row,
// twice), over the 16 columns that the four lanes of a quad hold.
DEVICE void regroup_bytes(u32* words, u32 thread) {
  const u32 source = (thread & 28) + thread % 2 * 2 + thread / 2 % 2;
  const u32 first = shuffle(thread % 2 == 0 ? words[0] : words[1], source);
  const u32 second = shuffle(thread % 2 == 0 ? words[1] : words[0], source ^ 1);
  words[0] = pick_bytes(first, second, thread % 4 < 2 ? 0x5410 : 0x1054);
  words[1] = pick_bytes(first, second, thread % 4 < 2 ? 0x7632 : 0x3276);
}

// By way of the low bits of a fraction, since the instructions that convert narrow integers are
// slow.
DEVICE f32 short_to_f32(i32 x) { return f32_from_bits(0x4B400000 + x) - 12582912.0f; }

// Integers wrap, which in C++ only unsigned ones may.

template <typename T, bool Wide = sizeof(T) == 8>
struct Bits {
  using Type = u32;
};
template <typename T>
struct Bits<T, true> {
  using Type = u64;
};
template <typename T>
DEVICE typename Bits<T>::Type bits_of(T a) {
  return a;
}
template <typename T>
DEVICE T add(T a, T b) {
  return bits_of(a) + bits_of(b);
}
template <typename T>
DEVICE T subtract(T a, T b) {
  return bits_of(a) - bits_of(b);
}
template <typename T>
DEVICE T multiply(T a, T b) {
  return bits_of(a) * bits_of(b);
}
template <typename T>
DEVICE T negate(T a) {
  return subtract(T(0), a);
}
template <typename T>
DEVICE T absolute(T a) {
  return a < T(1) ? negate(a) : a;
}
template <typename T>
DEVICE T shift_left(T a, T count) {
  return bits_of(count) < 8 * sizeof(T) ? T(bits_of(a) << count) : T(0);
}
template <typename T>
DEVICE T shift_right(T a, T count) {
  return bits_of(count) < 8 * sizeof(T) ? T(a >> count) : T(a != 0 && a < T(1) ? -1 : 0);
}
template <typename T>
DEVICE T maximum(T a, T b) {
  return a > b || a != a ? a : b;
}
template <typename T>
DEVICE T minimum(T a, T b) {
  return a < b || a != a ? a : b;
}
// As for f32, +0 is above -0, so both sides of a shuffle agree on the result.
DEVICE f64 maximum(f64 a, f64 b) {
  return a == b ? bit_cast<f64>(bit_cast<u64>(a) & bit_cast<u64>(b)) : maximum<f64>(a, b);
}
DEVICE f64 minimum(f64 a, f64 b) { return -maximum(-a, -b); }

// Python's // and %.

template <typename T>
DEVICE bool rounds_up(T rest, T b) {
  return T(-1) < T(1) && rest != 0 && (rest > 0) != (b > 0);
}
template <typename T>
DEVICE T floor_divide(T a, T b) {
  if (b == 0) return 0;
  if (b < T(1) && b == T(-1)) return negate(a);
  return a / b - rounds_up(T(a % b), b);
}
template <typename T>
DEVICE T modulo(T a, T b) {
  if (b == 0 || (b < T(1) && b == T(-1))) return 0;
  return a % b + (rounds_up(T(a % b), b) ? b : 0);
}
DEVICE f32 remainder_of(f32 a, f32 b) { return fmodf(a, b); }
DEVICE f64 remainder_of(f64 a, f64 b) { return fmod(a, b); }
template <typename T>
DEVICE T float_modulo(T a, T b) {
  const T rest = remainder_of(a, b);
  return rounds_up(rest, b) ? rest + b : rest;
}
template <typename T>
DEVICE T float_floor_divide(T a, T b) {
  if (b == 0) return a / b;
  const T rest = remainder_of(a, b);
  // The quotient is a whole number but for rounding.
  return T(rint(f64((a - rest) / b - T(rounds_up(rest, b)))));
}

// Merges another (top, total) of a log-sum-exp into one. `gain` is in powers of two.

DEVICE f32 power_of_two(f32 a) { return approx_exp2(a); }
DEVICE f64 power_of_two(f64 a) { return exp2(a); }
template <typename T>
DEVICE void merge_totals(T& top, T& total, T other_top, T other_total, T gain) {
  const T highest = maximum(top, other_top);
  const T shift = highest == -T(infinity()) ? T(0) : highest;
  const T factor = power_of_two((minimum(top, other_top) - shift) * gain);
  // Both sides of a shuffle round alike, so all threads agree on the result.
  const bool leads = top >= other_top;
  total = (leads ? total : other_total) + (leads ? other_total : total) * factor;
  top = highest;
}

// Single elements of memory.

template <typename T>
DEVICE T global_get(const T* address) {
  T x;
  global_load<1>(&x, address);
  return x;
}
template <typename T>
DEVICE void global_put(T* address, T x) {
  global_store<1>(address, &x);
}
template <typename T>
DEVICE T shared_get(u32 address) {
  T x;
  shared_load<1>(&x, address);
  return x;
}
template <typename T>
DEVICE void shared_put(u32 address, T x) {
  shared_store<1>(address, &x);
}
template <typename B, typename T>
DEVICE T swap_as(T* address, T expected, T x) {
  return bit_cast<T>(
      atomic_swap_bits(reinterpret_cast<B*>(address), bit_cast<B>(expected), bit_cast<B>(x)));
}
template <typename T>
DEVICE T compare_and_swap(T* address, T expected, T x) {
  if constexpr (sizeof(T) == 1) {
    return swap_as<u8>(address, expected, x);
  } else if constexpr (sizeof(T) == 2) {
    return swap_as<u16>(address, expected, x);
  } else {
    return swap_as<typename Bits<T>::Type>(address, expected, x);
  }
}
// Any update of global memory, made atomic. It gives the old value.
template <typename T, typename Function>
DEVICE T atomic_apply(T* address, Function next) {
  for (T old = atomic_get(address);;) {
    const T seen = compare_and_swap(address, old, next(old));
    if (bit_cast<u64>(seen) == bit_cast<u64>(old)) return old;
    old = seen;
  }
}
// Writes whole words to a block of the cluster, and counts them on its barrier.
template <typename T>
DEVICE void send(u32 address, T x, u32 barrier, u32 rank) {
  const u64 bits = bit_cast<u64>(x);
  send_word(address, bits, barrier, rank);
  if (sizeof(T) == 8) send_word(address + 4, bits >> 32, barrier, rank);
}

template <typename T>
DEVICE void send_vector(u32 address, const T* from, u32 barrier, u32 rank) {
  const u32 words[] = {bit_cast<u32>(from[0]), bit_cast<u32>(from[1]), bit_cast<u32>(from[2]),
                       bit_cast<u32>(from[3])};
  send_words(address, words, barrier, rank);
}

// Of the 16 bytes from element `column` on, those that lie in a row of `size`.
template <int ElementBytes>
DEVICE u32 chunk_bytes(i32 column, i64 size) {
  return column < 0 || column >= size
             ? 0
             : minimum<u32>(size - column, 16 / ElementBytes) * ElementBytes;
}

// The 128-byte swizzle: 16-byte chunks trade places by the row's number modulo 8.
DEVICE u32 swizzle(u32 offset) { return offset ^ (offset >> 3 & 0x70); }

// `swizzle(varying + fixed)`, for offsets with no bits in common. Most of `fixed` stays a constant.
DEVICE u32 swizzle(u32 varying, u32 fixed) {
  return (swizzle(varying) ^ (swizzle(fixed) & 0x70)) + (fixed & ~0x70u);
}

// The same for a `varying` below 32, which leaves still more of `fixed` a constant.
DEVICE u32 swizzle_near(u32 varying, u32 fixed) {
  return (varying ^ (swizzle(fixed) & 0x10)) + (swizzle(fixed) & ~0x10u);
}

DEVICE u32 pinned(u32 x) {
  pin(x);
  return x;
}

// Tells `wgmma` of swizzled panels `panel_bytes` apart. Adding n moves its start by 16n bytes.
DEVICE u64 matrix_descriptor(u32 address, u32 panel_bytes) {
  const u64 row_group_bytes = 1024;
  return (address & 0x3FFFF) >> 4 | static_cast<u64>(panel_bytes >> 4) << 16 |
         row_group_bytes >> 4 << 32 | 1ull << 62;
}

// A place in a ring, with the parity of the barriers' phase on this lap.
template <int Stages>
struct RingCursor {
  u32 slot = 0;
  u32 phase = 0;
};
template <int Stages>
DEVICE void advance(RingCursor<Stages>& cursor) {
  const bool wraps = cursor.slot == Stages - 1;
  cursor.slot = wraps ? 0 : cursor.slot + 1;
  cursor.phase ^= wraps;
}
