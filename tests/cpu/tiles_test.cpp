// Accesses, reductions, dots and control flow, against the interpreter.
#include "cpu/agreement.h"

namespace deuteron::testing {
namespace {

Trial everywhere(ir::Ints block_sizes) {
  return {.config = {std::move(block_sizes)}, .targets = every_target()};
}

TEST(CpuAccess, StridesStepsAndTransposes) {
  expect_agreement(R"(kernel k
    axis m tunable=0
    axis n tunable=1
    tensor x: f32[37, 90] strides=[1, 40]
    tensor y: bf16[37, 45] strides=[0, 3]
    tensor out: f32[37, 45]
    tensor flipped: bf16[45, 37] strides=[80, 2]
    parallel %i = 0 to 37 by m, %j = 0 to 45 by n {
      %back = sub 89, %j
      %x = load x[%i + m, %back + -1*n]
      %y = load y[%i + m, %j + n]
      %wide: f32[m, n] = cast %y
      %sum = add %x, %wide
      store out[%i + m, %j + n] = %sum
      %t: bf16[n, m] = broadcast %y dims=[1, 0]
      store flipped[%j + n, %i + m] = %t
    })",
                   everywhere({32, 32}));
}

TEST(CpuAccess, TransposesInStripsAtEveryWidth) {
  for (const char* dtype : {"bool", "bf16", "f32", "i64"}) {
    expect_agreement(fmt(R"(kernel k
      axis g block=2
      axis m block=40
      axis n block=32
      tensor x: {}[2, 53, 51] strides=[3000, 1, 53]
      tensor out: {}[2, 53, 51]
      parallel %i = 0 to 53 by m, %j = 0 to 51 by n {
        %x = load x[g, %i + m, %j + n]
        store out[g, %i + m, %j + n] = %x
      })",
                         dtype, dtype),
                     everywhere({}));
  }
}

TEST(CpuAccess, RunTimeSizesAndStrides) {
  constexpr std::string_view kText = R"(kernel k
    axis t tunable=0 size_hint=100
    scalar %n: i32
    scalar %stride: i32 hint=1
    scalar %gain: f32
    scalar %on: bool
    tensor x: f32[%n] strides=[%stride]
    tensor out: f32[%n] strides=[%stride]
    parallel %i = 0 to %n by t {
      %x = load x[%i + t] if %on
      %y = fma %x, %gain, 1.0
      store out[%i + t] = %y
    })";
  for (const auto& [n, stride] : {std::pair<int64_t, int64_t>{1000, 1}, {77, 3}, {1, 1}, {0, 1}}) {
    expect_agreement(kText, {.scalars = {n, stride, 0.1, int64_t{n != 1}}});
  }
}

TEST(CpuAccess, GathersScattersAndMasks) {
  expect_agreement(R"(kernel k
    axis t tunable=0
    axis d block=21
    tensor ids: i64[45]
    tensor keep: bool[45, 21]
    tensor table: f16[6, 21]
    tensor rows: f16[45, 21]
    tensor picked: f16[45]
    tensor spread: f16[7, 45]
    parallel %i = 0 to 45 by t {
      %ids = load ids[%i + t]
      %inside = lt %ids, 6:i64
      %all_ids: i64[t, d] = broadcast %ids dims=[0]
      %all_inside: bool[t, d] = broadcast %inside dims=[0]
      %rows = load table[%all_ids, d] if %all_inside
      %keep = load keep[%i + t, d]
      store rows[%i + t, d] = %rows if %keep
      %picked = load table[%ids, %ids] if %inside
      store picked[%i + t] = %picked
      store spread[%ids, %i + t] = %picked if %inside
    })",
                   everywhere({32}));
}

TEST(CpuAccess, ALoadDoesNotMovePastAStore) {
  expect_agreement(R"(kernel k
    axis t block=40
    tensor x: f32[41]
    tensor out: f32[40]
    parallel %p = 0 to 1 by 1 {
      %before = load x[t]
      store x[1 + t] = %before
      %after = load x[t]
      %both = sub %before, %after
      store out[t] = %both
    })");
}

TEST(CpuAccess, OffsetsPassThirtyTwoBits) {
  const ir::Kernel kernel = ir::parse_kernel(R"(kernel k
    axis t block=4
    scalar %stride: i32
    tensor out: i8[4] strides=[%stride]
    parallel %i = 0 to 4 by t {
      %lanes: i8[t] = iota
      store out[%i + t] = %lanes
    })");
  constexpr int64_t kStride = 1500000000;
  const HostTensors tensors(kernel, {kStride});
  cpu::LoadedKernel(cpu::generate(kernel, cpu::Target::host(), {})).launch(tensors.arguments);
  EXPECT_EQ(static_cast<const char*>(tensors.arguments.tensors[0])[3 * kStride], 3);
}

std::string kernel_of_every_reduction(std::string_view dtype) {
  const char* kept[] = {"%j + b, c", "%i + a, c", "%i + a, %j + b"};
  const char* shapes[] = {"3, 7, 275", "5, 2, 275", "5, 7"};
  const char* places[] = {"%i0, {}", "%i + a, %j0, c", "{}"};
  std::string tensors;
  std::string body;
  for (const char* combiner : {"add", "mul", "max", "min"}) {
    for (int dim = 0; dim < 3; ++dim) {
      const std::string name = fmt("{}{}", combiner, dim);
      tensors += fmt("tensor {}: {}[{}]\n", name, dtype, shapes[dim]);
      body += fmt("%{} = reduce %x dim={} combiner={}\nstore {}[{}] = %{}\n", name, dim, combiner,
                  name, dim == 1 ? places[dim] : fmt(places[dim], kept[dim]), name);
    }
  }
  return fmt(R"(kernel k
    axis a block=2
    axis b block=4
    axis c block=275
    tensor x: {}[5, 7, 275]
    {}parallel %i = 0 to 5 by a, %j = 0 to 7 by b {
      %i0 = floor_div %i, 2
      %j0 = floor_div %j, 4
      %x = load x[%i + a, %j + b, c]
      {}})",
             dtype, tensors, body);
}

TEST(CpuReduce, EveryCombinerOnEveryDimension) {
  for (const char* dtype : {"f64", "i64", "i8", "u32", "bool"}) {
    expect_agreement(kernel_of_every_reduction(dtype));
  }
  Trial with_nans = everywhere({});
  with_nans.prepare = [](HostTensors& tensors) {
    tensors.fill("x", [](int64_t i) { return i % 997 == 5 ? NAN : 1 + std::sin(i) / 4; });
  };
  expect_agreement(kernel_of_every_reduction("f32"), with_nans);
}

TEST(CpuReduce, LogSumExpOnEitherDimension) {
  for (const int dim : {0, 1}) {
    const char* axis = dim == 0 ? "n" : "m";
    expect_agreement(fmt(R"(kernel k
      axis m block=19
      axis n block=50
      tensor x: f32[19, 50]
      tensor weights: f32[19, 50]
      tensor out: f32[2, 50]
      parallel %p = 0 to 1 by 1 {
        %x = load x[m, n]
        %top, %total, %weights = log_sum_exp %x dim={} scale=0.3 gain=2.0
        store weights[m, n] = %weights
        store out[0, {}] = %top
        store out[1, {}] = %total
      })",
                         dim, axis, axis));
  }
}

TEST(CpuReduce, ALongColumnSumStaysAccurate) {
  Trial trial = everywhere({});
  trial.prepare = [](HostTensors& tensors) {
    tensors.fill("x", [](int64_t i) { return 0.1 * static_cast<double>(1 + i % 15); });
  };
  expect_agreement(R"(kernel k
    axis rows block=20001
    axis columns block=15
    tensor x: f32[20001, 15]
    tensor out: f32[15]
    parallel %p = 0 to 1 by 1 {
      %x = load x[rows, columns]
      %sums = reduce %x dim=0 combiner=add
      store out[columns] = %sums
    })",
                   trial);
}

TEST(CpuReduce, ARowTooLongForTheCache) {
  expect_agreement(R"(kernel k
    axis n block=70001
    tensor x: f32[2, 70001]
    tensor out: f32[2, 70001]
    parallel %i = 0 to 2 by 1 {
      %x = load x[%i, n]
      %squares = mul %x, %x
      %total = reduce %squares dim=0 combiner=add
      %y = div %x, %total
      store out[%i, n] = %y
    })",
                   {.absolute = 0});
}

std::string matmul(std::string_view dtype, std::string_view sum, std::string_view a_strides,
                   std::string_view b_strides) {
  return fmt(R"(kernel k
    axis m tunable=0 size_hint=45
    axis n tunable=1 size_hint=83
    axis k tunable=2 size_hint=37
    tensor a: {}[45, 37] strides=[{}]
    tensor b: {}[37, 83] strides=[{}]
    tensor c: {}[45, 83]
    parallel %i = 0 to 45 by m, %j = 0 to 83 by n {
      %start = load c[%i + m, %j + n]
      %c = for %k = 0 to 37 by k carry %acc = %start {
        %a = load a[%i + m, %k + k]
        %b = load b[%k + k, %j + n]
        %next = dot %a, %b, %acc precision=ieee
        yield %next
      }
      store c[%i + m, %j + n] = %c
    })",
             dtype, a_strides, dtype, b_strides, sum);
}

TEST(CpuDot, RowMajorAndColumnMajorOperands) {
  expect_agreement(matmul("f32", "f32", "37, 1", "83, 1"), everywhere({32, 64, 16}));
  expect_agreement(matmul("f32", "f32", "1, 45", "1, 37"), everywhere({32, 64, 32}));
  expect_agreement(matmul("f32", "f32", "74, 2", "2, 80"), {.config = {{7, 3, 5}}});
  expect_agreement(matmul("f32", "f32", "37, 1", "83, 1"), {.config = {{1, 128, 64}}});
}

TEST(CpuDot, EveryDtype) {
  expect_agreement(matmul("bf16", "f32", "37, 1", "1, 37"));
  expect_agreement(matmul("f16", "f32", "1, 45", "83, 1"));
  expect_agreement(matmul("f64", "f64", "37, 1", "1, 37"), {.relative = 0, .absolute = 1e-12});
  expect_agreement(matmul("i8", "i32", "37, 1", "1, 37"), everywhere({}));
}

TEST(CpuDot, Batches) {
  for (const char* strides : {"399, 21, 1", "399, 1, 19"}) {
    expect_agreement(fmt(R"(kernel k
      axis g tunable=0
      axis m block=9
      axis n block=21
      axis k block=19
      tensor a: f32[5, 9, 19]
      tensor b: f32[5, 19, 21] strides=[{}]
      tensor c: f32[5, 9, 21]
      parallel %g = 0 to 5 by g {
        %a = load a[%g + g, m, k]
        %b = load b[%g + g, k, n]
        %zeros: f32[g, m, n] = broadcast 0.0 dims=[]
        %c = dot %a, %b, %zeros precision=ieee
        store c[%g + g, m, n] = %c
      })",
                         strides),
                     {.config = {{4}}});
  }
}

TEST(CpuDot, FeedsARunningSoftmaxAndASecondDot) {
  expect_agreement(R"(kernel k
    axis m tunable=0
    axis n tunable=1
    axis d block=24
    tensor q: f32[45, 24]
    tensor k: f32[45, 24]
    tensor v: f32[45, 24]
    tensor out: f32[45, 24]
    parallel (%i, %stop) = 0 to 45 by m {
      %q = load q[%i + m, d]
      %low: f32[m] = broadcast -inf dims=[]
      %none: f32[m] = broadcast 0.0 dims=[]
      %zeros: f32[m, d] = broadcast 0.0 dims=[]
      %top, %total, %o = for %j = 0 to %stop by n carry %t = %low, %s = %none, %acc = %zeros {
        %k: f32[d, n] = load k[%j + n, d]
        %v = load v[%j + n, d]
        %start: f32[m, n] = broadcast 0.0 dims=[]
        %scores = dot %q, %k, %start precision=ieee
        %t2, %s2, %w, %r = log_sum_exp %scores, %t, %s dim=1 scale=0.2 gain=1.0
        %rescale: f32[m, d] = broadcast %r dims=[0]
        %scaled = mul %acc, %rescale
        %acc2 = dot %w, %v, %scaled precision=ieee
        yield %t2, %s2, %acc2
      }
      %totals: f32[m, d] = broadcast %total dims=[0]
      %y = div %o, %totals
      store out[%i + m, d] = %y
    })",
                   everywhere({16, 32}));
}

TEST(CpuMasks, MaskedLanesShowThroughACarry) {
  expect_agreement(R"(kernel k
    axis t block=32
    tensor x: f32[75]
    tensor out: f32[33]
    parallel %p = 0 to 1 by 1 {
      %zeros: f32[t] = broadcast 0.0 dims=[]
      %lanes, %least = for %i = 0 to 75 by t carry %acc = %zeros, %low = inf {
        %x = load x[%i + t]
        %y = add %x, 5.0
        %next = add %acc, %y
        %size = abs %x
        %part = reduce %size dim=0 combiner=min
        %low2 = min %low, %part
        yield %next, %low2
      }
      store out[t] = %lanes
      store out[32] = %least
    })",
                   everywhere({}));
}

TEST(CpuMasks, MaskedLanesShowThroughAReshape) {
  expect_agreement(R"(kernel k
    axis t block=8
    axis d block=3
    axis flat block=24
    tensor x: f32[13, 3]
    tensor out: f32[16, 24]
    parallel %i = 0 to 13 by t {
      %x = load x[%i + t, d]
      %y = add %x, 1.0
      %flat: f32[flat] = reshape %y
      store out[%i, flat] = %flat
    })");
}

TEST(CpuMasks, TheInnermostLoopOverAnAxisGivesItsMask) {
  expect_agreement(R"(kernel k
    axis t block=8
    tensor x: f32[21]
    tensor out: f32[16, 21]
    parallel %i = 0 to 11 by t {
      %outer = load x[%i + t]
      %shifted = add %outer, 1.0
      for %j = 0 to 21 by t {
        %inner = load x[%j + t]
        %both = add %shifted, %inner
        store out[%i, %j + t] = %both
      }
      %row = add %i, 1
      store out[%row, t] = %shifted
    })");
}

TEST(CpuControl, CarriesThatTradePlacesOrReadEachOther) {
  expect_agreement(R"(kernel k
    axis t block=20
    tensor x: f32[20, 20]
    tensor out: f32[4, 20, 20]
    parallel %p = 0 to 1 by 1 {
      %x: f32[t, t] = load x[#0, #1]
      %a, %b, %c, %d = for %i = 0 to 3 by 1 carry %a0 = %x, %b0 = %x, %c0 = %x, %d0 = %x {
        %sum = add %a0, %b0
        %c1 = add %c0, 1.0
        %turned: f32[t, t] = broadcast %d0 dims=[1, 0]
        %d1 = mul %turned, %c1
        yield %sum, %a0, %c1, %d1
      }
      store out[0, #0, #1] = %a
      store out[1, #0, #1] = %b
      store out[2, #0, #1] = %c
      store out[3, #0, #1] = %d
    })");
}

TEST(CpuControl, BranchesAndLoopsWithLoadedBounds) {
  expect_agreement(R"(kernel k
    axis t block=19
    axis u block=4
    tensor counts: i32[9]
    tensor x: f32[7, 19]
    tensor out: f32[9, 19]
    parallel %i = 0 to 9 by 1 {
      %count = load counts[%i]
      %first = load x[0, t]
      %many = lt 2, %count
      %y = if %many {
        %sum = for %j = 4 to %count by u carry %acc = %first {
          %rows = load x[%j + u, t]
          %part = reduce %rows dim=0 combiner=add
          %next = add %acc, %part
          yield %next
        }
        yield %sum
      } else {
        %grown = exp %first
        yield %grown
      }
      store out[%i, t] = %y
    })");
}

}  // namespace
}  // namespace deuteron::testing
