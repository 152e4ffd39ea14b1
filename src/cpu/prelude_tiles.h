// What generated CPU code builds on, part 3 of 4: reductions, dots and threads.

#ifdef _OPENMP
extern "C" int omp_get_max_threads() noexcept;
extern "C" int omp_get_num_threads() noexcept;
extern "C" int omp_get_thread_num() noexcept;
#endif

namespace dl {

/// Combines the lanes of a vector, or of an array of vectors, pairwise.
template <typename T, typename V, typename Combine>
DL_INLINE T fold(const V& x, Combine combine) {
  constexpr int half = sizeof(V) / sizeof(T) / 2;
  const T* lanes = reinterpret_cast<const T*>(&x);
  const auto both = combine(load<half>(lanes), load<half>(lanes + half));
  if constexpr (half == 1) {
    return both;
  } else {
    return fold<T>(both, combine);
  }
}

template <typename V, int N, typename Combine>
DL_INLINE Lane<V> reduce(V (&partial)[N], Combine combine) {
  if constexpr (N > 4) {  // In pairs, which rounds less.
    V pairs[N / 2];
    DL_UNROLL
    for (int i = 0; i < N / 2; ++i) pairs[i] = combine(partial[i], partial[i + N / 2]);
    return reduce(pairs, combine);
  } else {
    DL_UNROLL
    for (int i = 1; i < N; ++i) partial[0] = combine(partial[0], partial[i]);
    const V total = partial[0];
    return fold<Lane<V>>(total, combine);
  }
}

#define DL_COMBINER(name) \
  [](auto a, auto b) __attribute__((always_inline)) { return name(a, b); }

template <int W, typename T>
DL_INLINE void fill(T* to, i64 count, T x) {
  i64 i = 0;
  for (; i + W <= count; i += W) store(to + i, splat<W>(x));
  for (; i < count; ++i) to[i] = x;
}

template <int W, typename T>
DL_INLINE void add_rows(const T* from, T* to, i64 rows, i64 columns) {
  for (i64 j = 0; j < columns; j += W) {
    const Mask<W> on = first_lanes<W>(min<i64>(W, columns - j));
    Vec<T, W> sum{};
    for (i64 i = 0; i < rows; ++i) sum += load<W>(from + i * columns + j, 1, on);
    store(to + j, 1, sum, on);
  }
}

template <typename T>
DL_INLINE void swap(T& a, T& b) {
  const T first = a;
  a = b;
  b = first;
}

/// Lanes `First`, `First + 1`, ... of `a` and `b`, in turn.
template <int First, typename V, int... I>
DL_INLINE V interleave(V a, V b, Indices<I...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, (First + I / 2 + I % 2 * kLanes<V>)...);
#else
  return __builtin_shuffle(a, b, Like<SignedLane<V>, V>{(First + I / 2 + I % 2 * kLanes<V>)...});
#endif
}

/// Transposes `W` by `W` elements: log2(W) perfect shuffles move a row's number into the column's.
template <int W, typename T>
DL_INLINE void transpose(const T* from, i64 from_stride, T* to, i64 to_stride) {
  Vec<T, W> rows[2][W];
  DL_UNROLL
  for (int i = 0; i < W; ++i) rows[0][i] = load<W>(from + i * from_stride);
  constexpr int rounds = __builtin_ctz(W);
  DL_UNROLL
  for (int round = 0; round < rounds; ++round) {
    const auto& in = rows[round % 2];
    auto& out = rows[1 - round % 2];
    DL_UNROLL
    for (int i = 0; i < W / 2; ++i) {
      out[2 * i] = interleave<0>(in[i], in[i + W / 2], CountTo<W>{});
      out[2 * i + 1] = interleave<W / 2>(in[i], in[i + W / 2], CountTo<W>{});
    }
  }
  DL_UNROLL
  for (int i = 0; i < W; ++i) store(to + i * to_stride, rows[rounds % 2][i]);
}

/// Makes `rows` rows, at most `W`, from memory in which each of the `columns` is consecutive.
template <int W, typename T>
DL_NOINLINE void transpose_strip(const T* from, i64 stride, T* to, i64 pitch, i64 rows,
                                 i64 columns) {
  i64 j = 0;
  for (; rows == W && j + W <= columns; j += W)
    transpose<W>(from + j * stride, stride, to + j, pitch);
  for (; j < columns; ++j) {
    for (i64 i = 0; i < rows; ++i) to[i * pitch + j] = from[j * stride + i];
  }
}

/// c = a . b + acc for each batch, in blocks of `Rows` by `Vectors` registers of `W` lanes.
///
/// The buffers of a batch are a [M, K] and c [M, N], both row-major, and b [K, N] in panels, each a
/// row-major matrix of `Vectors * W` columns. `acc` is like `c`; it may be `c`, or null for zeros.
/// Only the first `m`, `n` and `k` lanes count. `Rows` is at most `M`.
template <typename T, int W, int Rows, int Vectors, i64 M, i64 N, i64 K>
struct Dot {
  static constexpr int kPanel = Vectors * W;
  static constexpr i64 kPanels = (N + kPanel - 1) / kPanel;

  DL_NOINLINE void block(const T* a, const T* b, const T* acc, T* c, i64 stride, i64 k) {
    Vec<T, W> sums[Rows * Vectors];
    DL_UNROLL
    for (int i = 0; i < Rows * Vectors; ++i) sums[i] = Vec<T, W>{};
    do {
      Vec<T, W> right[Vectors];
      DL_UNROLL
      for (int j = 0; j < Vectors; ++j) right[j] = load<W>(b + j * W);
      DL_UNROLL
      for (int i = 0; i < Rows; ++i) {
        const Vec<T, W> left = splat<W>(a[i * K]);
        DL_UNROLL
        for (int j = 0; j < Vectors; ++j) {
          sums[i * Vectors + j] = fma(left, right[j], sums[i * Vectors + j]);
        }
      }
      ++a;
      b += kPanel;
    } while (--k > 0);
    if (acc != nullptr) {
      DL_UNROLL
      for (int i = 0; i < Rows * Vectors; ++i) {
        sums[i] += load<W>(acc + i / Vectors * stride + i % Vectors * W);
      }
    }
    DL_UNROLL
    for (int i = 0; i < Rows * Vectors; ++i) {
      store(c + i / Vectors * stride + i % Vectors * W, sums[i]);
    }
  }

  /// A block that sticks out of `c` is computed whole, to one side. Its first `skip` rows are
  /// unused.
  DL_NOINLINE void edge(const T* a, const T* b, const T* acc, T* c, i64 skip, i64 m, i64 n, i64 k) {
    alignas(64) T product[Rows * kPanel];
    block(a - skip * K, b, nullptr, product, kPanel, k);
    for (i64 i = 0; i < m; ++i) {
      for (i64 j = 0; j < n; j += W) {
        const Mask<W> on = first_lanes<W>(n - j);
        Vec<T, W> sum = load<W>(product + (skip + i) * kPanel + j);
        if (acc != nullptr) sum += load<W>(acc + i * N + j, 1, on);
        store(c + i * N + j, 1, sum, on);
      }
    }
  }

  /// Stale bytes past the last column may read as subnormals, which some processors multiply
  /// slowly.
  DL_INLINE void clear_padding(T* b, i64 n, i64 k) {
    T* panel = b + n / kPanel * kPanel * K;
    for (i64 used = n % kPanel, j = used / W * W; used > 0 && j < kPanel; j += W) {
      for (T* row = panel + j; row < panel + k * kPanel; row += kPanel) {
        store(row, select(first_lanes<W>(used - j), load<W>(row), Vec<T, W>{}));
      }
    }
  }

  /// A few rows of `a` stay in the first cache while all of `b` streams past them.
  DL_INLINE void multiply(const T* a, T* b, const T* acc, T* c, i64 m, i64 n, i64 k) {
    clear_padding(b, n, k);
    for (i64 i = 0; i < m; i += Rows) {
      const i64 rows = min<i64>(Rows, m - i);
      for (i64 j = 0; j < n; j += kPanel) {
        const i64 at = i * N + j;
        const T* from = acc != nullptr ? acc + at : nullptr;
        if (rows == Rows && j + kPanel <= n) {
          block(a + i * K, b + j * K, from, c + at, N, k);
        } else {
          edge(a + i * K, b + j * K, from, c + at, min(i, Rows - rows), rows,
               min<i64>(kPanel, n - j), k);
        }
      }
    }
  }

  DL_NOINLINE void run(const T* a, T* b, const T* acc, T* c, i64 batches, i64 m, i64 n, i64 k) {
    for (i64 i = 0; i < batches; ++i) {
      const T* from = acc != nullptr ? acc + i * M * N : nullptr;
      multiply(a + i * M * K, b + i * K * kPanels * kPanel, from, c + i * M * N, m, n, k);
    }
  }
};

DL_INLINE i64 trip_count(i64 begin, i64 end, i64 stride) {
  return end > begin ? (end - begin - 1) / stride + 1 : 0;
}

/// Runs the root's iterations from `first` to just before `last`.
using Body = void(void* const* tensors, const i64* scalars, char* scratch, i64 first, i64 last);

/// One thread's memory for tiles. Only a little is ever on the stack.
class Scratch {
 public:
  explicit Scratch(i64 bytes)
      : heap_(bytes > kStackBytes ? static_cast<char*>(__builtin_malloc(bytes + 63)) : nullptr),
        data_(bytes > kStackBytes ? reinterpret_cast<char*>((u64(heap_) + 63) & -u64(64))
                                  : stack_) {}
  Scratch(const Scratch&) = delete;
  ~Scratch() { __builtin_free(heap_); }

  /// Null if there was no memory.
  char* data() const { return data_; }

 private:
  static constexpr i64 kStackBytes = 16384;

  alignas(64) char stack_[kStackBytes];
  char* heap_;
  char* data_;
};

/// Of all threads together.
constexpr i64 kMostScratchBytes = i64(1) << 31;

/// Each thread gets at least `grain` iterations. If they are `uneven` in cost, threads take a few
/// at a time; otherwise each has one run of them, whose data may still be in its cache next time.
DL_INLINE i64 launch(Body* body, void* const* tensors, const i64* scalars, i64 count,
                     [[maybe_unused]] i64 grain, [[maybe_unused]] bool uneven, i64 scratch_bytes) {
  if (count == 0) return 0;
#ifdef _OPENMP
  const i64 most_threads = min(count / grain, kMostScratchBytes / (scratch_bytes + 1));
  if (most_threads > 1 && omp_get_max_threads() > 1) {
    i64 taken = 0;
    i64 failed = 0;
    // The team keeps its full size, since OpenMP ends the threads that a smaller one leaves out.
#pragma omp parallel
    if (const i64 threads = min<i64>(omp_get_num_threads(), most_threads),
        thread = omp_get_thread_num();
        thread < threads) {
      const Scratch scratch(scratch_bytes);
      const i64 share = uneven ? count / (threads * 16) + 1 : (count - 1) / threads + 1;
      const auto take = [&] { return __atomic_fetch_add(&taken, share, __ATOMIC_RELAXED); };
      if (scratch.data() == nullptr) {
        __atomic_store_n(&failed, scratch_bytes, __ATOMIC_RELAXED);
      } else {
        for (i64 first = uneven ? take() : thread * share; first < count;
             first = uneven ? take() : count) {
          body(tensors, scalars, scratch.data(), first, min(first + share, count));
        }
      }
    }
    return failed;
  }
#endif
  const Scratch scratch(scratch_bytes);
  if (scratch.data() == nullptr) return scratch_bytes;
  body(tensors, scalars, scratch.data(), 0, count);
  return 0;
}

}  // namespace dl
