// Atomics, extracts, scans, sorting, endless loops and run-time slices, against the interpreter.
#include "cpu/agreement.h"

namespace deuteron::testing {
namespace {

using ir::DType;

/// Sums of these are exact in any order and any dtype.
void fill_whole(HostTensors& tensors, std::string_view name, int64_t least, int64_t count) {
  tensors.fill(name, [&](int64_t i) { return least + static_cast<int64_t>(scrambled(i) % count); });
}

class CpuAtomic : public ::testing::TestWithParam<DType> {};

TEST_P(CpuAtomic, EveryUpdateWithLanesThatCollideAndLanesThatDoNot) {
  const DType dtype = GetParam();
  std::vector<std::string> updates{"add", "max", "min", "xchg", "cas"};
  if (ir::is_int(dtype)) updates.insert(updates.end(), {"and", "or", "xor"});
  std::string tensors;
  std::string body;
  for (const std::string& name : updates) {
    const std::string rest =
        fmt("= {}%x if %on order=relaxed update={}\n", name == "cas" ? "%y, " : "", name);
    tensors += fmt("tensor own_{}: {}[45]\ntensor old_{}: {}[45]\n", name, dtype, name, dtype);
    body += fmt("%{} = atomic own_{}[%i + t] {}store old_{}[%i + t] = %{}\n", name, name, rest,
                name, name);
    if (name == "xchg" || name == "cas") continue;
    tensors += fmt("tensor bins_{}: {}[7]\n", name, dtype);
    body += fmt("%unused_{} = atomic bins_{}[%bin] {}", name, name, rest);
  }
  const std::string text = fmt(R"(kernel k
    axis t tunable=0
    tensor x: {}[45]
    tensor on: bool[45]
    tensor bin: i32[45]
    {}parallel %i = 0 to 45 by t {
      %x = load x[%i + t]
      %y = load own_max[%i + t]
      %on = load on[%i + t]
      %bin = load bin[%i + t]
      {}})",
                               dtype, tensors, body);
  for (const int64_t block : {32, 1}) {
    expect_agreement(
        text, {.config = {{block}}, .relative = 0, .absolute = 0, .prepare = [](HostTensors& all) {
                 for (const char* name : {"x", "bins_add", "own_cas"}) fill_whole(all, name, -3, 7);
                 all.fill("own_max", [](int64_t i) { return i % 7 - 3; });
               }});
  }
}

INSTANTIATE_TEST_SUITE_P(, CpuAtomic,
                         ::testing::Values(DType::I8, DType::U8, DType::I16, DType::I32, DType::U32,
                                           DType::I64, DType::U64, DType::F16, DType::BF16,
                                           DType::F32, DType::F64),
                         [](const auto& test) { return to_text(test.param); });

TEST(CpuExtract, SlicesFlipsGathersAndIndicesFarOutside) {
  expect_agreement(R"(kernel k
    axis m tunable=0
    axis n block=50
    axis p block=20
    tensor x: f32[37, 50]
    tensor ids: i64[37, 20]
    tensor stepped: f32[37, 20]
    tensor turned: f32[20, 37]
    tensor gathered: f32[37, 20]
    tensor column: f32[37]
    parallel %i = 0 to 37 by m {
      %x = load x[%i + m, n]
      %stepped: f32[m, p] = extract %x[m, 3 + 2*p]
      store stepped[%i + m, p] = %stepped
      %turned: f32[p, m] = extract %x[m, 49 + -1*p]
      store turned[p, %i + m] = %turned
      %ids = load ids[%i + m, p]
      %near = lt %ids, 4:i64
      %far = mul %ids, 1000000000000:i64
      %at = select %near, %ids, %far
      %any: f32[m, p] = extract %x[m, %at]
      %gathered = select %near, %any, 0.0
      store gathered[%i + m, p] = %gathered
      %j = load ids[0, 0]
      %column: f32[m] = extract %x[m, %j]
      store column[%i + m] = %column
    })",
                   {.config = {{32}}, .targets = every_target()});
}

/// Composes affine maps, which is associative but not commutative. Integers make it exact.
constexpr std::string_view kCompose = R"((%a0: i32, %b0: i32, %a1: i32, %b1: i32) {
        %slope = mul %a0, %a1
        %moved = mul %b0, %a1
        %offset = add %moved, %b1
        yield %slope, %offset
      })";

TEST(CpuScan, BothWaysAlongEitherDimensionOfPartialTiles) {
  for (const int dim : {0, 1}) {
    for (const char* op : {"scan %a, %b reverse=0", "scan %a, %b reverse=1", "fold %a, %b"}) {
      const char* stored = op[0] == 's' ? "%i + m, %j + n" : dim == 0 ? "%i, %j + n" : "%i + m, %j";
      expect_agreement(fmt(R"(kernel k
        axis m tunable=0
        axis n tunable=1
        tensor x: i32[11, 900]
        tensor out: i32[11, 900]
        parallel %i = 0 to 11 by m, %j = 0 to 900 by n {
          %b = load x[%i + m, %j + n]
          %a = or %b, 1
          %slopes, %offsets = {} dim={} {}
          store out[{}] = %offsets
        })",
                           op, dim, kCompose, stored),
                       {.config = {{8, 512}}});
    }
  }
}

TEST(CpuScan, SkipsMaskedLanesThatACarryCanSee) {
  expect_agreement(R"(kernel k
    axis t block=8
    tensor x: f32[13]
    tensor sums: f32[13]
    tensor sorted: f32[13]
    tensor out: f32[8]
    parallel %p = 0 to 1 by 1 {
      %zeros: f32[t] = broadcast 0.0 dims=[]
      %lanes = for %i = 0 to 13 by t carry %acc = %zeros {
        %x = load x[%i + t]
        %y = add %x, 1.0
        %sums = scan %y dim=0 reverse=1 (%a: f32, %b: f32) {
          %c = add %a, %b
          yield %c
        }
        store sums[%i + t] = %sums
        %sorted, %order = sort %y dim=0 descending=0
        store sorted[%i + t] = %sorted
        %next = add %acc, %y
        yield %next
      }
      store out[t] = %lanes
    })");
}

TEST(CpuSort, IsStableAndPutsNanLast) {
  for (const int dim : {0, 1}) {
    expect_agreement(fmt(R"(kernel k
      axis m tunable=0
      axis n block=77
      tensor x: f32[45, 77]
      tensor sorted: f32[45, 77]
      tensor order: i32[45, 77]
      parallel %i = 0 to 45 by m {
        %x = load x[%i + m, n]
        %sorted, %order = sort %x dim={} descending={}
        store sorted[%i + m, n] = %sorted
        store order[%i + m, n] = %order
      })",
                         dim, dim),
                     {.config = {{32}}, .prepare = [](HostTensors& tensors) {
                        constexpr double kKeys[] = {NAN, -HUGE_VAL, HUGE_VAL, 0.0, -0.0, 1, 2, -3};
                        tensors.fill(
                            "x", [&](int64_t i) { return kKeys[scrambled(i) % std::size(kKeys)]; });
                      }});
  }
}

TEST(CpuControl, AnEndlessLoopGivesTheValuesThatItBrokeOn) {
  expect_agreement(R"(kernel k
    axis t tunable=0
    tensor x: i32[45]
    parallel %i = 0 to 45 by t {
      %x = load x[%i + t]
      %last = for %r = 0 to 1073741824 by 1 carry %y = %x endless=1 {
        %next = add %y, 7
        %top = reduce %next dim=0 combiner=max
        %done = lt 100, %top
        break %done
        yield %next
      }
      store x[%i + t] = %last
    })",
                   {.config = {{32}}});
}

TEST(CpuSlices, OfRunTimeLengthBoundedOrNot) {
  for (const int64_t block : {int64_t{128}, ir::Axis::kUnbounded}) {
    for (const int64_t length : {1, 77, 128}) {
      expect_agreement(fmt(R"(kernel k
        scalar %n: i32 hint=50
        axis m tunable=0
        axis row block={} length=%n
        tensor x: f32[9, %n] strides=[%n, 1]
        tensor out: f32[9, %n] strides=[%n, 1]
        parallel %i = 0 to 9 by m {
          %x = load x[%i + m, row]
          %y = add %x, 3.0
          %total = reduce %y dim=1 combiner=add
          %totals: f32[m, row] = broadcast %total
          %sums = scan %y dim=1 reverse=0 (%a: f32, %b: f32) {
            %c = add %a, %b
            yield %c
          }
          %share = div %sums, %totals
          store out[%i + m, row] = %share
        })",
                           block),
                       {.config = {{4}}, .scalars = {length}});
    }
  }
}

}  // namespace
}  // namespace deuteron::testing
