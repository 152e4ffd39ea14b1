// The host's twin of cuda/prelude.cuh, name for name, and the parts of CUDA C++ that emitted code
// uses. It follows prelude_calls.h. No #include: it is compiled with every kernel.
using i8 = signed char;
using i16 = short;
using i32 = int;
using i64 = long long;
using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
using f32 = float;
using f64 = double;

struct alignas(64) TensorMap {
  u64 opaque[16];
};

// The library fills this in when it loads the kernel.
extern "C" {
deuteron::cuda::emulator::Calls deuteron_calls;
}

using deuteron::cuda::emulator::Operands;

#define DEVICE static inline
#define __device__
#define __forceinline__ inline
#define __global__
#define __grid_constant__
#define __align__(bytes) __attribute__((aligned(bytes)))

// These stand between `void` and the kernel's name. Each ends that declaration, exports its
// numbers, and begins the declaration again.
#define DEUTERON_EXPORT(name, ...)              \
  deuteron_unused();                            \
  extern "C" const int name[3] = {__VA_ARGS__}; \
  extern "C" void
#define __cluster_dims__(...) DEUTERON_EXPORT(deuteron_cluster_dims, __VA_ARGS__)
#define __launch_bounds__(...) DEUTERON_EXPORT(deuteron_launch_bounds, __VA_ARGS__)

namespace deuteron {

template <int... Index, typename... Parameters>
void call(void (*kernel)(Parameters...), void** addresses) {
  if constexpr (sizeof...(Index) == sizeof...(Parameters)) {
    kernel(*static_cast<Parameters*>(addresses[Index])...);
  } else {
    call<Index..., sizeof...(Index)>(kernel, addresses);
  }
}
// 0 just past the last parameter.
template <typename... Parameters>
int parameter_bytes(void (*)(Parameters...), int index) {
  const int bytes[] = {sizeof(Parameters)..., 0};
  return bytes[index];
}

template <typename To, typename From>
To same_bits(From from) {
  To to = {};
  __builtin_memcpy(&to, &from, sizeof(To) < sizeof(From) ? sizeof(To) : sizeof(From));
  return to;
}
template <Operands Type>
f32 widen(u16 bits) {
  return Type == Operands::bf16 ? same_bits<f32>(u32(bits) << 16) : deuteron_calls.widen_f16(bits);
}
inline f32 flush(f32 x) { return __builtin_fabsf(x) < 0x1p-126f ? __builtin_copysignf(0, x) : x; }

}  // namespace deuteron

// CUDA's mathematical library.

#define DEUTERON_UNARY(name)   \
  extern "C" f32 name##f(f32); \
  extern "C" f64 name(f64)
#define DEUTERON_BINARY(name)       \
  extern "C" f32 name##f(f32, f32); \
  extern "C" f64 name(f64, f64)
DEUTERON_UNARY(exp);
DEUTERON_UNARY(exp2);
DEUTERON_UNARY(expm1);
DEUTERON_UNARY(log);
DEUTERON_UNARY(log2);
DEUTERON_UNARY(log1p);
DEUTERON_UNARY(sin);
DEUTERON_UNARY(cos);
DEUTERON_UNARY(tan);
DEUTERON_UNARY(asin);
DEUTERON_UNARY(acos);
DEUTERON_UNARY(atan);
DEUTERON_UNARY(sinh);
DEUTERON_UNARY(cosh);
DEUTERON_UNARY(asinh);
DEUTERON_UNARY(acosh);
DEUTERON_UNARY(atanh);
DEUTERON_UNARY(erfc);
DEUTERON_UNARY(lgamma);
DEUTERON_UNARY(tanh);
DEUTERON_UNARY(sqrt);
DEUTERON_UNARY(fabs);
DEUTERON_UNARY(erf);
DEUTERON_UNARY(floor);
DEUTERON_UNARY(ceil);
DEUTERON_UNARY(trunc);
DEUTERON_UNARY(rint);
DEUTERON_BINARY(pow);
DEUTERON_BINARY(fmod);
DEUTERON_BINARY(fmax);
DEUTERON_BINARY(fmin);
DEUTERON_BINARY(atan2);
DEUTERON_BINARY(copysign);
extern "C" int printf(const char*, ...);
extern "C" int fflush(void*);
extern "C" f32 fmaf(f32, f32, f32);
extern "C" f64 fma(f64, f64, f64);
DEVICE f32 rsqrtf(f32 x) { return 1 / sqrtf(x); }
DEVICE f64 rsqrt(f64 x) { return 1 / sqrt(x); }
template <typename T>
DEVICE bool isnan(T x) {
  return __builtin_isnan(x);
}
template <typename T>
DEVICE bool isinf(T x) {
  return __builtin_isinf(x);
}
template <typename T>
DEVICE bool isfinite(T x) {
  return __builtin_isfinite(x);
}
DEVICE i32 abs(i32 x) { return x < 0 ? -x : x; }
DEVICE i64 abs(i64 x) { return x < 0 ? -x : x; }
// For integers: `a | b` keeps floats out, whose NaNs these would treat wrongly.
template <typename A, typename B>
DEVICE auto min(A a, B b) -> decltype(a | b) {
  return a < b ? a : b;
}
template <typename A, typename B>
DEVICE auto max(A a, B b) -> decltype(a | b) {
  return a < b ? b : a;
}
DEVICE f32 __uint_as_float(u32 bits) { return deuteron::same_bits<f32>(bits); }
DEVICE u32 __float_as_uint(f32 x) { return deuteron::same_bits<u32>(x); }
DEVICE f64 __longlong_as_double(i64 bits) { return deuteron::same_bits<f64>(bits); }
DEVICE i64 __double_as_longlong(f64 x) { return deuteron::same_bits<i64>(x); }

DEVICE i32 thread_index() { return deuteron_calls.thread_index(); }
DEVICE i32 block_index() { return deuteron_calls.block_index(); }
DEVICE i32 block_count() { return deuteron_calls.block_count(); }
DEVICE bool follow_earlier_kernels() { return true; }

// Numbers.

DEVICE f32 f32_from_bits(u32 bits) { return __uint_as_float(bits); }
DEVICE f64 f64_from_bits(u64 bits) { return __longlong_as_double(bits); }
DEVICE f32 widen_f16(u16 bits) { return deuteron_calls.widen_f16(bits); }
DEVICE u32 pack_f16(f32 low, f32 high) { return deuteron_calls.pack(false, low, high); }
DEVICE u32 pack_bf16(f32 low, f32 high) { return deuteron_calls.pack(true, low, high); }
DEVICE u16 pack_e4m3(f32 low, f32 high) { return deuteron_calls.pack_fp8(false, low, high); }
DEVICE u16 pack_e5m2(f32 low, f32 high) { return deuteron_calls.pack_fp8(true, low, high); }
DEVICE u32 pack_pairs(u16 low, u16 high) { return low | u32{high} << 16; }
DEVICE u32 pick_bytes(u32 low, u32 high, u32 picks) {
  const u64 bytes = low | u64{high} << 32;
  u32 word = 0;
  for (int i = 0; i < 4; ++i) word |= (bytes >> 8 * (picks >> 4 * i & 7) & 0xFF) << 8 * i;
  return word;
}
DEVICE f32 widen_e4m3(u16 bits) { return deuteron_calls.widen_e4m3(bits); }
DEVICE u32 mask_and_flip(u32 x, u32 mask, u32 flips) { return (x & mask) ^ flips; }
template <Operands Type>
DEVICE u32 fma_pairs(u32 a, u32 b, u32 c) {
  const auto half = [&](int shift) {
    const auto widen = deuteron::widen<Type>;
    return fmaf(widen(a >> shift), widen(b >> shift), widen(c >> shift));
  };
  return deuteron_calls.pack(Type == Operands::bf16, half(0), half(16));
}
DEVICE f32 maximum(f32 a, f32 b) {
  if (a == b) return __builtin_signbit(a) ? b : a;
  return a > b ? a : b > a ? b : __builtin_nanf("");
}
DEVICE f32 minimum(f32 a, f32 b) { return -maximum(-a, -b); }
DEVICE f32 approx_exp2(f32 a) { return deuteron::flush(exp2f(a)); }
DEVICE f32 approx_log2(f32 a) { return log2f(deuteron::flush(a)); }
// The instruction promises 11 bits, and a test should feel that.
DEVICE f32 approx_tanh(f32 a) {
  return isnan(a) ? a : __uint_as_float((__float_as_uint(tanhf(a)) + 0x800) & ~0xFFFu);
}
DEVICE f32 approx_reciprocal(f32 a) { return deuteron::flush(1 / deuteron::flush(a)); }

// Memory.

template <typename T, int N>
struct alignas(sizeof(T) * N) Vector {
  T at[N];
};
template <int N, typename T>
DEVICE void global_load(T* to, const void* address) {
  deuteron_calls.global_load(to, address, sizeof(Vector<T, N>));
}
template <typename T>
DEVICE T* pinned_address(T* address) {
  return address;
}
template <int N, typename T>
DEVICE void global_load_once(T* to, const void* address) {
  global_load<N>(to, address);
}
template <int N, typename T>
DEVICE void global_store(void* address, const T* from) {
  deuteron_calls.global_store(address, from, sizeof(Vector<T, N>));
}
template <int N, typename T>
DEVICE void global_store_once(void* address, const T* from) {
  global_store<N>(address, from);
}
DEVICE u32 shared_base() { return deuteron_calls.shared_base(); }
template <int N, typename T>
DEVICE void shared_load(T* to, u32 address) {
  deuteron_calls.shared_load(to, address, sizeof(Vector<T, N>));
}
template <int N, typename T>
DEVICE void shared_store(u32 address, const T* from) {
  deuteron_calls.shared_store(address, from, sizeof(Vector<T, N>));
}
DEVICE void store_matrices(u32 address, const u32* words) {
  deuteron_calls.store_matrices(address, words);
}

// Atomics.

template <typename T>
DEVICE T atomic_swap_bits(T* address, T expected, T x) {
  deuteron_calls.check_update(address, sizeof(T));
  __atomic_compare_exchange(address, &expected, &x, false, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST);
  return expected;
}
template <typename T>
DEVICE T atomic_get(const T* address) {
  T x;
  global_load<1>(&x, address);
  __atomic_load(address, &x, __ATOMIC_SEQ_CST);
  return x;
}
template <typename T, typename Function>
DEVICE T atomic_apply(T* address, Function next);
enum class Update { add_, min_, max_, and_, or_, xor_, xchg_ };
template <Update Kind, typename T>
DEVICE T atomic(T* address, T x) {
  return atomic_apply(address, [&](T old) -> T {
    if constexpr (Kind == Update::xchg_) {
      return x;
    } else if constexpr (Kind == Update::min_ || Kind == Update::max_) {
      return (x < old) == (Kind == Update::min_) ? x : old;
    } else if constexpr (T(0.5) != 0) {
      return old + x;
    } else {
      return Kind == Update::add_   ? u64(old) + u64(x)
             : Kind == Update::and_ ? old & x
             : Kind == Update::or_  ? old | x
                                    : old ^ x;
    }
  });
}
template <Operands Type>
DEVICE u16 atomic_add_half(u16* address, u16 x) {
  const auto widen = deuteron::widen<Type>;
  return atomic_apply(address, [&](u16 old) -> u16 {
    return deuteron_calls.pack(Type == Operands::bf16, widen(old) + widen(x), 0);
  });
}
template <int N>
DEVICE void atomic_add_floats(void* address, const f32* from) {
  deuteron_calls.check_update(address, 4 * N);
  for (int i = 0; i < N; ++i) atomic<Update::add_>(static_cast<f32*>(address) + i, from[i]);
}
template <Operands Type, int Words>
DEVICE void atomic_add_halves(void* address, const u32* from) {
  deuteron_calls.check_update(address, 4 * Words);
  for (int i = 0; i < 2 * Words; ++i)
    atomic_add_half<Type>(static_cast<u16*>(address) + i, from[i / 2] >> (i % 2 * 16));
}
DEVICE void fence_release() { __atomic_thread_fence(__ATOMIC_RELEASE); }
DEVICE void fence_acquire() { __atomic_thread_fence(__ATOMIC_ACQUIRE); }

template <typename... Values>
DEVICE void print(const char* format, Values... values) {
  printf(format, values...);
  fflush(nullptr);
}

// Threads.

template <typename T>
DEVICE T shuffle_xor(T x, int lanes) {
  const u64 bits = deuteron::same_bits<u64>(x);
  return deuteron::same_bits<T>(deuteron_calls.shuffle(bits, thread_index() ^ lanes));
}
DEVICE u32 shuffle(u32 x, int lane) { return static_cast<u32>(deuteron_calls.shuffle(x, lane)); }
DEVICE i32 warp_uniform(i32 x) { return static_cast<i32>(deuteron_calls.shuffle(x, 0)); }
DEVICE void sync_warp() { deuteron_calls.sync_warp(); }
DEVICE void named_sync(u32 id, u32 threads) { deuteron_calls.named_barrier(id, threads, true); }
DEVICE void named_arrive(u32 id, u32 threads) { deuteron_calls.named_barrier(id, threads, false); }
DEVICE void cluster_arrive() { deuteron_calls.cluster_arrive(); }
DEVICE void cluster_wait() { deuteron_calls.cluster_wait(); }
template <int Count>
DEVICE void grow_registers() {
  deuteron_calls.set_registers(Count, true);
}
template <int Count>
DEVICE void shrink_registers() {
  deuteron_calls.set_registers(Count, false);
}

// Barriers in shared memory.

DEVICE void barrier_init(u32 barrier, u32 count) { deuteron_calls.barrier_init(barrier, count); }
DEVICE void fence_barrier_init() {}
DEVICE void barrier_expect(u32 barrier, u32 bytes) {
  deuteron_calls.barrier_arrive(barrier, bytes);
}
DEVICE void barrier_arrive(u32 barrier) { deuteron_calls.barrier_arrive(barrier, 0); }
DEVICE u32 remote_address(u32 address, u32 rank) {
  return deuteron_calls.remote_address(address, rank);
}
DEVICE void barrier_arrive_in(u32 barrier, u32 rank) {
  barrier_arrive(remote_address(barrier, rank));
}
DEVICE void barrier_wait(u32 barrier, u32 parity) { deuteron_calls.barrier_wait(barrier, parity); }
DEVICE void send_word(u32 address, u32 word, u32 barrier, u32 rank) {
  deuteron_calls.send_word(address, word, barrier, rank);
}

DEVICE void send_words(u32 address, const u32* words, u32 barrier, u32 rank) {
  for (int i = 0; i < 4; ++i) send_word(address + 4 * i, words[i], barrier, rank);
}

// TMA.

DEVICE void fence_async_proxy() { deuteron_calls.fence_async_proxy(); }
DEVICE void prefetch_map(const TensorMap&) {}
template <int Rank>
DEVICE void tma_load(u32 to, const TensorMap& map, u32 barrier, const i32 (&at)[Rank]) {
  deuteron_calls.tma_load(to, &map, barrier, at, Rank);
}
template <int Rank>
DEVICE void tma_load_once(u32 to, const TensorMap& map, u32 barrier, const i32 (&at)[Rank]) {
  tma_load(to, map, barrier, at);
}
template <int Rank>
DEVICE void tma_multicast(u32 to, const TensorMap& map, u32 barrier, const i32 (&at)[Rank]) {
  for (u32 rank = 0; rank < 2; ++rank)
    tma_load(remote_address(to, rank), map, remote_address(barrier, rank), at);
}
template <int Rank>
DEVICE void tma_store(const TensorMap& map, u32 from, const i32 (&at)[Rank]) {
  deuteron_calls.tma_store(&map, from, at, Rank, false);
}
template <int Rank>
DEVICE void tma_add(const TensorMap& map, u32 from, const i32 (&at)[Rank]) {
  deuteron_calls.tma_store(&map, from, at, Rank, true);
}
DEVICE void tma_store_commit() { deuteron_calls.tma_store_commit(); }
template <int Pending>
DEVICE void tma_store_wait() {
  deuteron_calls.tma_store_wait(Pending);
}

// cp.async and mma.sync. A copy is made at once, and the checks for races see that it is waited
// for.

template <int Size>
DEVICE void copy_async(u32 to, const void* from, u32 bytes) {
  u8 chunk[Size] = {};
  if (bytes == Size) global_load<Size>(chunk, from);
  for (u32 i = 0; i < bytes % Size; ++i)
    global_load<1>(chunk + i, static_cast<const u8*>(from) + i);
  shared_store<Size>(to, chunk);
}
template <int Size>
DEVICE void copy_async_once(u32 to, const void* from, u32 bytes) {
  copy_async<Size>(to, from, bytes);
}
template <int Pending>
DEVICE void await_fetches() {}
DEVICE void arrive_after_copies(u32 barrier) { barrier_arrive(barrier); }
template <bool Transposed>
DEVICE void load_matrices(u32* words, u32 address) {
  deuteron_calls.load_matrices(words, address, Transposed);
}
template <Operands Type, typename Sum>
DEVICE void mma(Sum* d, const u32* a, const u32* b) {
  deuteron_calls.mma(Type, d, a, b);
}

// wgmma.

template <Operands Type, int N, bool TransposeA, bool TransposeB, typename Sum>
DEVICE void wgmma_shared(Sum* d, u64 a, u64 b, bool add) {
  deuteron_calls.wgmma({d, nullptr, a, b, N, Type, TransposeA, TransposeB, add});
}
template <Operands Type, int N, bool TransposeB, typename Sum>
DEVICE void wgmma_registers(Sum* d, const u32* a, u64 b, bool add) {
  deuteron_calls.wgmma({d, a, 0, b, N, Type, false, TransposeB, add});
}
DEVICE void wgmma_fence() { deuteron_calls.wgmma_fence(); }
DEVICE void wgmma_commit() { deuteron_calls.wgmma_commit(); }
template <int Pending>
DEVICE void wgmma_wait() {
  deuteron_calls.wgmma_wait(Pending);
}
DEVICE void pin(f32&) {}
DEVICE void pin(i32&) {}
DEVICE void pin(u32&) {}
