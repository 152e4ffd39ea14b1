// The instructions that emitted CUDA calls, a small function each. The emulator has a twin of every
// name here. No #include: parsing headers is what makes NVRTC slow.
#pragma nv_diag_suppress 177, 186, 550  // What is unused, and tests that a template decides.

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

enum class Operands { f16, bf16, tf32, e4m3, e5m2, s8 };

#define DEVICE static __device__ __forceinline__

DEVICE i32 thread_index() { return threadIdx.x; }
DEVICE i32 block_index() { return blockIdx.x; }
DEVICE i32 block_count() { return gridDim.x; }

// Waits until the kernels before this one in the stream are done.
// Needs sm_90. It gives true, but the compiler cannot tell, and so moves no load of read-only
// memory before it.
DEVICE bool follow_earlier_kernels() {
  u64 time;
  asm volatile("griddepcontrol.wait; mov.u64 %0, %clock64;" : "=l"(time)::"memory");
  return time != ~0ull;
}

// Numbers. A narrow float travels as its bits, and two neighbours as one word, the first one low.

DEVICE f32 f32_from_bits(u32 bits) { return __uint_as_float(bits); }
DEVICE f64 f64_from_bits(u64 bits) { return __longlong_as_double(bits); }
DEVICE f32 widen_f16(u16 bits) {
  f32 x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
  return x;
}
DEVICE u32 pack_f16(f32 low, f32 high) {
  u32 word;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  return word;
}
DEVICE u32 pack_bf16(f32 low, f32 high) {
  u32 word;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  return word;
}
// The 8-bit floats saturate. These three need sm_89.
DEVICE u16 pack_e4m3(f32 low, f32 high) {
  u16 pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  return pair;
}
DEVICE u16 pack_e5m2(f32 low, f32 high) {
  u16 pair;
  asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  return pair;
}
DEVICE u32 pack_pairs(u16 low, u16 high) {
  u32 word;
  asm("mov.b32 %0, {%1, %2};" : "=r"(word) : "h"(low), "h"(high));
  return word;
}
// Each hexadecimal digit of `picks` names one of the eight bytes.
DEVICE u32 pick_bytes(u32 low, u32 high, u32 picks) {
  u32 word;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(word) : "r"(low), "r"(high), "r"(picks));
  return word;
}
DEVICE f32 widen_e4m3(u16 bits) {
  u32 halves;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(bits));
  return widen_f16(halves);
}
// (x & mask) ^ flips. The compiler would spend two instructions on two constants.
DEVICE u32 mask_and_flip(u32 x, u32 mask, u32 flips) {
  asm("lop3.b32 %0, %0, %1, %2, 0x6A;" : "+r"(x) : "r"(mask), "r"(flips));
  return x;
}
// a * b + c on both halves of words.
template <Operands Type>
DEVICE u32 fma_pairs(u32 a, u32 b, u32 c) {
  if constexpr (Type == Operands::f16) {
    asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  } else {
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  }
  return a;
}
DEVICE f32 maximum(f32 a, f32 b) {
  f32 x;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(x) : "f"(a), "f"(b));
  return x;
}
DEVICE f32 minimum(f32 a, f32 b) {
  f32 x;
  asm("min.NaN.f32 %0, %1, %2;" : "=f"(x) : "f"(a), "f"(b));
  return x;
}
DEVICE f32 approx_exp2(f32 a) {
  f32 x;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(a));
  return x;
}
DEVICE f32 approx_log2(f32 a) {
  f32 x;
  asm("lg2.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(a));
  return x;
}
DEVICE f32 approx_tanh(f32 a) {
  f32 x;
  asm("tanh.approx.f32 %0, %1;" : "=f"(x) : "f"(a));
  return x;
}
DEVICE f32 approx_reciprocal(f32 a) {
  f32 x;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(a));
  return x;
}

// Memory. `N` elements move in one instruction, so their address is a multiple of their size.
// Shared memory has 32-bit addresses.

template <typename T, int N>
struct alignas(sizeof(T) * N) Vector {
  T at[N];
};
template <int N, typename T>
DEVICE void global_load(T* to, const void* address) {
  // Left to itself, the compiler takes signed bytes apart by way of 16-bit halves.
  if constexpr (sizeof(T) == 1 && T(-1) < T(0) && N >= 4) {
    u32 words[N / 4];
    global_load<N / 4>(words, address);
#pragma unroll
    for (int i = 0; i < N; ++i) to[i] = T(words[i / 4] >> (i % 4 * 8));
  } else {
    const Vector<T, N> vector = *static_cast<const Vector<T, N>*>(address);
#pragma unroll
    for (int i = 0; i < N; ++i) to[i] = vector.at[i];
  }
}
// What `createpolicy.fractional.L2::evict_first` gives.
constexpr u64 kEvictFirst = 0x12F0000000000000;
template <typename T>
DEVICE T* pinned_address(T* address) {
  asm volatile("" : "+l"(address));
  return address;
}
// A load of 8 or 16 read-only bytes that the L2 cache should give up first.
template <int N, typename T>
DEVICE void global_load_once(T* to, const void* address) {
  u32 words[4];
  if constexpr (N * sizeof(T) == 16) {
    asm volatile("ld.global.nc.L2::cache_hint.v4.u32 {%0, %1, %2, %3}, [%4], %5;"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "l"(address), "l"(kEvictFirst));
  } else {
    asm volatile("ld.global.nc.L2::cache_hint.v2.u32 {%0, %1}, [%2], %3;"
                 : "=r"(words[0]), "=r"(words[1])
                 : "l"(address), "l"(kEvictFirst));
  }
  if constexpr (sizeof(T) < 4) {
#pragma unroll
    for (int i = 0; i < N; ++i) to[i] = T(words[i * sizeof(T) / 4] >> (i * sizeof(T) % 4 * 8));
  } else {
    memcpy(to, words, N * sizeof(T));
  }
}
template <int N, typename T>
DEVICE void global_store(void* address, const T* from) {
  Vector<T, N> vector;
#pragma unroll
  for (int i = 0; i < N; ++i) vector.at[i] = from[i];
  *static_cast<Vector<T, N>*>(address) = vector;
}
// The same, for 16 bytes that the L2 cache should give up first.
template <int N, typename T>
DEVICE void global_store_once(void* address, const T* from) {
  static_assert(N * sizeof(T) == 16);
  u32 words[4];
  memcpy(words, from, 16);
  asm volatile("st.global.cs.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(address), "r"(words[0]),
               "r"(words[1]), "r"(words[2]), "r"(words[3])
               : "memory");
}
// The start of the block's dynamic shared memory: a multiple of 1024.
DEVICE u32 shared_base() {
  extern __shared__ __align__(1024) char shared_memory[];
  return static_cast<u32>(__cvta_generic_to_shared(shared_memory));
}
template <int N, typename T>
DEVICE void shared_load(T* to, u32 address) {
  global_load<N>(to, __cvta_shared_to_generic(address));
}
template <int N, typename T>
DEVICE void shared_store(u32 address, const T* from) {
  global_store<N>(__cvta_shared_to_generic(address), from);
}
// Four 8 x 8 matrices of 16-bit elements; lane 8m + r gives the address of matrix m's row r.
DEVICE void store_matrices(u32 address, const u32* words) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address),
               "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
               : "memory");
}

// Atomics on global memory, all relaxed. They give the old value.

enum class Update { add_, min_, max_, and_, or_, xor_, xchg_ };
// For integers of 32 and 64 bits; add and xchg for f32 and f64 too.
template <Update Kind, typename T>
DEVICE T atomic(T* address, T x) {
  constexpr bool is_integer = T(0.5) == 0;
  if constexpr (Kind == Update::min_) {
    return atomicMin(address, x);
  } else if constexpr (Kind == Update::max_) {
    return atomicMax(address, x);
  } else if constexpr (sizeof(T) == 8 && is_integer && T(-1) < T(1)) {
    return atomic<Kind, u64>(reinterpret_cast<u64*>(address), x);
  } else if constexpr (Kind == Update::add_) {
    return atomicAdd(address, x);
  } else if constexpr (sizeof(T) == 8 && !is_integer) {
    return f64_from_bits(atomicExch(reinterpret_cast<u64*>(address), __double_as_longlong(x)));
  } else if constexpr (Kind == Update::xchg_) {
    return atomicExch(address, x);
  } else {
    return Kind == Update::and_  ? atomicAnd(address, x)
           : Kind == Update::or_ ? atomicOr(address, x)
                                 : atomicXor(address, x);
  }
}
// For unsigned integers. A byte is swapped by way of its word.
template <typename T>
DEVICE T atomic_swap_bits(T* address, T expected, T x) {
  if constexpr (sizeof(T) > 1) {
    return atomicCAS(address, expected, x);
  } else {
    const u64 at = reinterpret_cast<u64>(address);
    u32* word = reinterpret_cast<u32*>(at & ~3ull);
    const u32 shift = at % 4 * 8;
    for (u32 old = *static_cast<volatile u32*>(word);;) {
      if (T(old >> shift) != expected) return old >> shift;
      const u32 seen = atomicCAS(word, old, old ^ u32(expected ^ x) << shift);
      if (seen == old) return expected;
      old = seen;
    }
  }
}
template <typename T>
DEVICE T atomic_get(const T* address) {
  return *static_cast<const volatile T*>(address);
}
// For bf16 it needs sm_90, as do the generated forms for vectors, which give nothing.
template <Operands Type>
DEVICE u16 atomic_add_half(u16* address, u16 x) {
  u16 old;
  if constexpr (Type == Operands::f16) {
    asm volatile("atom.global.add.noftz.f16 %0, [%1], %2;"
                 : "=h"(old)
                 : "l"(address), "h"(x)
                 : "memory");
  } else {
    asm volatile("atom.global.add.noftz.bf16 %0, [%1], %2;"
                 : "=h"(old)
                 : "l"(address), "h"(x)
                 : "memory");
  }
  return old;
}
template <int N>
DEVICE void atomic_add_floats(void* address, const f32* from);
template <Operands Type, int Words>
DEVICE void atomic_add_halves(void* address, const u32* from);
// An acquire alone only empties the L1 cache, and does not wait for earlier stores.
#if __CUDA_ARCH__ >= 900 && __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1208
DEVICE void fence_release() { asm volatile("fence.release.gpu;" ::: "memory"); }
DEVICE void fence_acquire() { asm volatile("fence.acquire.gpu;" ::: "memory"); }
#else
DEVICE void fence_release() { asm volatile("fence.acq_rel.gpu;" ::: "memory"); }
DEVICE void fence_acquire() { fence_release(); }
#endif

template <typename... Values>
DEVICE void print(const char* format, Values... values) {
  printf(format, values...);
}

// Threads. All 32 lanes of a warp call these together.

template <typename T>
DEVICE T shuffle_xor(T x, int lanes) {
  return static_cast<T>(__shfl_xor_sync(~0u, x, lanes));
}
DEVICE u32 shuffle(u32 x, int lane) { return __shfl_sync(~0u, x, lane); }
// Lane 0's value, which tells the compiler that the whole warp agrees on it.
DEVICE i32 warp_uniform(i32 x) { return __shfl_sync(~0u, x, 0); }
DEVICE void sync_warp() { __syncwarp(); }
DEVICE void named_sync(u32 id, u32 threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}
DEVICE void named_arrive(u32 id, u32 threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}
DEVICE void cluster_arrive() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }
DEVICE void cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }
template <int Count>
DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Count));
}
template <int Count>
DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Count));
}

// Barriers in shared memory (mbarrier). `rank` names a block of the cluster.

DEVICE void barrier_init(u32 barrier, u32 count) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(count) : "memory");
}
DEVICE void fence_barrier_init() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}
// Arrives, and makes the phase wait for this many more bytes.
DEVICE void barrier_expect(u32 barrier, u32 bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
               : "memory");
}
DEVICE void barrier_arrive(u32 barrier) {
  asm volatile("{.reg .b64 state; mbarrier.arrive.shared::cta.b64 state, [%0];}" ::"r"(barrier)
               : "memory");
}
DEVICE u32 remote_address(u32 address, u32 rank) {
  u32 remote;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(remote) : "r"(address), "r"(rank));
  return remote;
}
DEVICE void barrier_arrive_in(u32 barrier, u32 rank) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(remote_address(barrier, rank))
               : "memory");
}
// Returns once the phase of this parity is complete; parity 1 passes at once on a fresh barrier.
DEVICE void barrier_wait(u32 barrier, u32 parity) {
#if __CUDA_ARCH__ >= 900
  asm volatile(
      "{.reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra "
      "again;}" ::"r"(barrier),
      "r"(parity)
      : "memory");
#else
  asm volatile(
      "{.reg .pred p; again: mbarrier.test_wait.parity.shared.b64 p, [%0], %1; @!p nanosleep.u32 "
      "20; @!p bra again;}" ::"r"(barrier),
      "r"(parity)
      : "memory");
#endif
}
// Writes a word to another block's shared memory and counts its 4 bytes on that block's barrier.
DEVICE void send_word(u32 address, u32 word, u32 barrier, u32 rank) {
  asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.u32 [%0], %1, [%2];" ::"r"(
                   remote_address(address, rank)),
               "r"(word), "r"(remote_address(barrier, rank))
               : "memory");
}

// The same for four words, at a multiple of 16 bytes.
DEVICE void send_words(u32 address, const u32* words, u32 barrier, u32 rank) {
  asm volatile(
      "st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.u32 [%0], {%2, %3, %4, %5}, "
      "[%1];" ::"r"(remote_address(address, rank)),
      "r"(remote_address(barrier, rank)), "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
      : "memory");
}

// TMA. Coordinates run from the contiguous dimension outwards. The forms for each rank are
// generated.

// Orders this thread's ordinary accesses to shared memory before later ones by TMA or `wgmma`.
DEVICE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
// Starts to fetch a map, for which the first copy would otherwise wait.
DEVICE void prefetch_map(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}
template <int Rank>
DEVICE void tma_load(u32 to, const TensorMap& map, u32 barrier, const i32 (&at)[Rank]);
// The same, for data that the L2 cache should give up first.
template <int Rank>
DEVICE void tma_load_once(u32 to, const TensorMap& map, u32 barrier, const i32 (&at)[Rank]);
// The same, to that address and that barrier of both blocks of a pair.
template <int Rank>
DEVICE void tma_multicast(u32 to, const TensorMap& map, u32 barrier, const i32 (&at)[Rank]);
template <int Rank>
DEVICE void tma_store(const TensorMap& map, u32 from, const i32 (&at)[Rank]);
// As a store, but it adds f32 atomically.
template <int Rank>
DEVICE void tma_add(const TensorMap& map, u32 from, const i32 (&at)[Rank]);
DEVICE void tma_store_commit() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }
// Returns once all but the last `Pending` committed groups have been read from shared memory.
template <int Pending>
DEVICE void tma_store_wait() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(Pending) : "memory");
}

// cp.async and mma.sync, for every GPU.

// Copies `bytes` of 4, 8 or 16, and fills the rest with zeros.
template <int Size>
DEVICE void copy_async(u32 to, const void* from, u32 bytes) {
  if constexpr (Size == 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(bytes)
                 : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %3, %2;" ::"r"(to), "l"(from), "r"(bytes),
                 "n"(Size)
                 : "memory");
  }
}
// The same, for 16 bytes that the L2 cache should give up first.
template <int Size>
DEVICE void copy_async_once(u32 to, const void* from, u32 bytes) {
  asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], %3, %2, %4;" ::"r"(to),
               "l"(from), "r"(bytes), "n"(Size), "l"(kEvictFirst)
               : "memory");
}
// Ends a group of fetches, and returns once all but the last `Pending` groups have landed.
template <int Pending>
DEVICE void await_fetches() {
  asm volatile("cp.async.commit_group; cp.async.wait_group %0;" ::"n"(Pending) : "memory");
}
DEVICE void arrive_after_copies(u32 barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(barrier) : "memory");
}
// The reverse of `store_matrices`.
template <bool Transposed>
DEVICE void load_matrices(u32* words, u32 address) {
  if constexpr (Transposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(address)
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(address)
                 : "memory");
  }
}
// d += a b, on 16 x 8 x 32 bytes. The forms in use are generated.
template <Operands Type, typename Sum>
DEVICE void mma(Sum* d, const u32* a, const u32* b);

// wgmma: d = a b, or d += a b where `add` is set, on 64 x N x 32 bytes, with f32 or i32 sums. A
// transposed operand has M or N contiguous rather than K. The forms in use are generated.

template <Operands Type, int N, bool TransposeA, bool TransposeB, typename Sum>
DEVICE void wgmma_shared(Sum* d, u64 a, u64 b, bool add);
template <Operands Type, int N, bool TransposeB, typename Sum>
DEVICE void wgmma_registers(Sum* d, const u32* a, u64 b, bool add);
DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int Pending>
DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}
// Keeps the compiler from moving work on a register across the asynchronous instructions.
DEVICE void pin(f32& x) { asm volatile("" : "+f"(x)::"memory"); }
DEVICE void pin(i32& x) { asm volatile("" : "+r"(x)::"memory"); }
DEVICE void pin(u32& x) { asm volatile("" : "+r"(x)::"memory"); }
