// What generated CPU code builds on, part 4 of 4: the ops that go one lane at a time.

extern "C" int sched_yield() noexcept;
extern "C" int dl_flush(void* stream) noexcept __asm__("fflush");

namespace dl {

/// Whatever order the user asks for: it costs x86 nothing more, and keeps the compiler from moving
/// loads and stores out of a lock.
constexpr int kOrder = __ATOMIC_SEQ_CST;

/// Atomics give the old value. This one stores `update(old)`.
template <typename T, typename Update>
DL_INLINE T atomic_update(T* at, Update update) {
  using Bits = UnsignedLane<T>;
  Bits old = __atomic_load_n(reinterpret_cast<Bits*>(at), __ATOMIC_RELAXED);
  while (!__atomic_compare_exchange_n(reinterpret_cast<Bits*>(at), &old,
                                      bit_cast<Bits>(T(update(bit_cast<T>(old)))), true, kOrder,
                                      __ATOMIC_RELAXED)) {
  }
  return bit_cast<T>(old);
}

template <typename T>
DL_INLINE T atomic_xchg(T* at, T x) {
  using Bits = UnsignedLane<T>;
  return bit_cast<T>(__atomic_exchange_n(reinterpret_cast<Bits*>(at), bit_cast<Bits>(x), kOrder));
}

template <typename T>
DL_INLINE T atomic_cas(T* at, T expected, T x) {
  using Bits = UnsignedLane<T>;
  Bits old = bit_cast<Bits>(expected);
  __atomic_compare_exchange_n(reinterpret_cast<Bits*>(at), &old, bit_cast<Bits>(x), false, kOrder,
                              kOrder);
  return bit_cast<T>(old);
}

/// In a loop that may be waiting for a thread that has no core.
DL_INLINE void take_turns(u64 round) {
  if (round % 256 == 255) sched_yield();
}

/// An extract's index may lie outside its source, and must not fault.
DL_INLINE i64 within(i64 offset, i64 limit) { return u64(offset) < u64(limit) ? offset : 0; }

/// Long lines are combined in groups, and then the groups, since rounding errors grow with a
/// chain's length.
constexpr i64 kLanesInGroup = 128;

/// Calls `write(i, total)` with the combination of the first i + 1 of `count` lanes.
template <typename Read, typename Combine, typename Write>
DL_INLINE void scan_line(i64 count, Read read, Combine combine, Write write) {
  decltype(read(0)) before{}, part{}, total{};
  for (i64 i = 0; i < count; ++i) {
    const bool starts_group = i % kLanesInGroup == 0;
    if (starts_group) before = total;
    part = starts_group ? read(i) : combine(part, read(i));
    total = i < kLanesInGroup ? part : combine(before, part);
    write(i, total);
  }
}

template <typename T>
struct Ranked {
  T key;
  i32 lane;
};

/// NaN is the largest key.
template <bool Descending, typename T>
DL_INLINE bool comes_before(T a, T b) {
  if constexpr (Descending) return comes_before<false>(b, a);
  return (a < b) | ((a == a) & (b != b));
}

/// A merge sort of `count` lanes that are `stride` apart. `work` has room for twice as many
/// `Ranked`.
template <bool Descending, typename T>
DL_NOINLINE void sort_line(const T* keys, T* sorted, i32* order, i64 stride, i64 count,
                           void* work) {
  Ranked<T>* from = static_cast<Ranked<T>*>(work);
  Ranked<T>* to = from + count;
  for (i64 i = 0; i < count; ++i) from[i] = {keys[i * stride], i32(i)};
  for (i64 run = 1; run < count; run *= 2, swap(from, to)) {
    for (i64 first = 0; first < count; first += 2 * run) {
      const i64 middle = min(first + run, count), end = min(middle + run, count);
      i64 left = first, right = middle, out = first;
      while (left < middle && right < end) {
        const bool overtakes = comes_before<Descending>(from[right].key, from[left].key);
        to[out++] = from[left + (right - left) * overtakes];  // No branch to mispredict.
        right += overtakes;
        left += !overtakes;
      }
      while (left < middle) to[out++] = from[left++];
      while (right < end) to[out++] = from[right++];
    }
  }
  for (i64 i = 0; i < count; ++i) {
    sorted[i * stride] = from[i].key;
    order[i * stride] = from[i].lane;
  }
}

/// Spares printf a NaN's sign.
DL_INLINE f64 printable(f64 x) { return x == x ? x : __builtin_nan(""); }

}  // namespace dl
