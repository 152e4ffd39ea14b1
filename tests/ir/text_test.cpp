// The printer and the parser.
#include <random>

#include "ir/parser.h"
#include "ir/printer.h"
#include "passes/harness.h"

namespace deuteron::testing {
namespace {

const std::string kEverything = R"(kernel everything index=i64 fast_math
axis flat factors=(m, m)
axis m tunable=0 min_block=16 size_hint=100 observable
axis n block=8
axis n.1 block=8
axis row block=64 length=%rows
scalar %rows: i64 multiple_of=16 hint=64
scalar %flag: bool
tensor x: bf16[%rows, 8] align=16
tensor y: f64[8, %rows] strides=[1, 8:i32] storage=0
tensor cell: u8[]
tensor memory: e4m3[4096] address_space
parallel (%i, %stop) = 0 to %rows by m, %g = -2 to 6 by 3 {
  %a: bf16[m, n] = load x[%i + m, 7 + -1*n] if %flag
  %square: f64[m, m] = load y[#1, %g + 2*#0]
  %0: f64[m, m] = broadcast %square dims=[1, 0]
  %1: f64[flat] = reshape %0
  %top: f64, %total: f64, %2: f64[flat] = log_sum_exp %1 dim=0 gain=1.0 scale=1e-07
  %r: f64, %r.1: f32 = for %k = %i to %stop by n.1 carry %c = -inf:f64, %d = nan stages=3 {
    %3: f32 = if %flag {
      yield -0.0
    } else {
      yield 1.5
    }
    yield %top, %3
  }
  if true {
    store cell[] = 255:u8
  }
  %e: e4m3[row] = load memory[row]
  %bits: u8[row] = bitcast %e
  %flipped: u8[n] = extract %bits[7 + -1*n]
  %old: u8[n] = atomic cell[] = %flipped, %flipped if %flag order=acq_rel update=cas
  %sums: u8[n] = scan %old dim=0 reverse=1 (%p: u8, %q: u8) {
    %4: u8 = add %p, %q
    yield %4
  }
  %last: u8 = fold %sums dim=0 (%p.1: u8, %q.1: u8) {
    yield %q.1
  }
  %keys: u8[n], %order: i32[n] = sort %sums descending=0 dim=0
  %5: u8[n] = assembly %keys constraints="=r,r" pack=4 pure=1 text="not.b32 $0, $1;"
  for %w = 0 to 1073741824 by 1 endless=1 {
    break %flag
    print %last, %order prefix="at: "
  }
  %b: bf16[m, n]<shared 8:1*1 | 4:copies 2:1*8 | 2:0*8> = to_shared %a, 1 axes=(m, _) none=[] note="a \"b\"\n" to=@y (%t: i32) {
    yield %t
  } {
  }
}
)";

TEST(IrText, RoundTrips) {
  const ir::Kernel kernel = ir::parse_kernel(kEverything);
  EXPECT_EQ(ir::print(kernel), kEverything);
  EXPECT_EQ(ir::print(kernel.clone()), kEverything);
}

TEST(IrText, WorksOutWhatIsLeftUnsaid) {
  EXPECT_EQ(ir::print(ir::parse_kernel(R"(
kernel short  // A comment.
axis m
axis n
tensor x: f16[4, 4]

parallel (%i, %unused) = 0 to 4 by m {
  %a = load x[%i+m, n]
  %b: f32 = cast %a
  %c = reduce %b dim=1 combiner="max"
  %d = lt %c, 2:f32
  %e: u32 = bitcast %b
  %f = extract %e[0, n]
  %g, %h = sort %f dim=0 descending=1
})")),
            R"(kernel short
axis m
axis n
tensor x: f16[4, 4]
parallel %i = 0 to 4 by m {
  %a: f16[m, n] = load x[%i + m, n]
  %b: f32[m, n] = cast %a
  %c: f32[m] = reduce %b combiner=max dim=1
  %d: bool[m] = lt %c, 2.0
  %e: u32[m, n] = bitcast %b
  %f: u32[n] = extract %e[0, n]
  %g: u32[n], %h: i32[n] = sort %f descending=1 dim=0
}
)");
}

TEST(IrText, AnyNamesCanBeReadBack) {
  for (const char* name : {"", "_", "inf", "true", "7up", "a.b c", "größe", "by", "if", "carry"}) {
    ir::Kernel kernel = ir::parse_kernel(kEverything);
    kernel.name = name;
    for (ir::Axis* axis : kernel.axes) axis->name = name;
    for (ir::Tensor* tensor : kernel.tensors) tensor->name = name;
    for (ir::Value* scalar : kernel.scalars) scalar->name = name;
    const std::string text = ir::print(kernel);
    EXPECT_EQ(ir::print(ir::parse_kernel(text)), text);
  }
}

TEST(IrText, PrintsAKernelThatDoesNotVerify) {
  const ir::Kernel kernel = ir::parse_kernel(kEverything);
  kernel.body().ops[0]->operands.clear();
  kernel.root->attrs.clear();
  EXPECT_CONTAINS(ir::print(kernel), "= load dims=[0, 1] steps=[1, -1] tensor=@x");
}

TEST(IrText, ErrorsHaveAPlace) {
  const auto error_with = [](std::string_view from, std::string_view to) {
    return error_of([&] { ir::parse_kernel(replaced(kEverything, from, to)); });
  };
  EXPECT_EQ(error_with("reshape %0", "reshape %9"),
            "<ir>:17:27: error[name]: no value named %9 is visible here\n"
            "  %1: f64[flat] = reshape %9\n"
            "                          ^~");
  EXPECT_CONTAINS(error_with("reshape", "squash"),
                  ":17:19: error[syntax]: expected an op, but found 'squash'");
  EXPECT_CONTAINS(error_with("255:u8", "256:u8"), "u8 cannot hold 256");
  EXPECT_CONTAINS(error_with("255:u8", "%3"), "no value named %3");
  EXPECT_CONTAINS(error_with("%1: f64[flat]", "%1"), "the type of %1 cannot be worked out");
  EXPECT_CONTAINS(error_with("%1: f64", "%0: f64"), "%0 is defined already");
  EXPECT_CONTAINS(error_with("y[#1", "y[m"), "must have the axis m exactly once");
  EXPECT_CONTAINS(error_with("hint=64", "hint=99999999999999999999"), "out of range");
  EXPECT_CONTAINS(error_with("4:copies", "4:lots"), "expected a layout");
  EXPECT_CONTAINS(error_with(" strides=[1, 8:i32]", ""), "expected 'strides'");
  EXPECT_CONTAINS(error_with("dim=0", "dim=0 dim=0"), "'dim' is given twice");
  EXPECT_CONTAINS(error_with("dim=0", "dim=0 true=0"), "'true' cannot name an attribute");
  EXPECT_CONTAINS(error_with("%flag: bool", "%flag: $"), "no complete token");
  EXPECT_CONTAINS(error_of([] { ir::parse_kernel(""); }), "but found the end of the text");
}

TEST(IrText, RefusesEndlessNesting) {
  std::string text = "kernel deep\nparallel %i = 0 to 1 by 1 {\n";
  for (int i = 0; i < 10000; ++i) text += "if true {\n";
  EXPECT_CONTAINS(error_of([&] { ir::parse_kernel(text); }), "nest too deeply");
}

TEST(IrText, DamagedTextParsesOrGivesALocatedError) {
  std::mt19937 random(1);
  for (int trial = 0; trial < 2000; ++trial) {
    std::string text = kEverything;
    const std::string piece = text.substr(random() % text.size(), random() % 6);
    const size_t at = random() % text.size();
    text.replace(at, random() % 6, piece);
    try {
      const std::string printed = ir::print(ir::parse_kernel(text));
      EXPECT_EQ(ir::print(ir::parse_kernel(printed)), printed);
    } catch (const Error& error) {
      EXPECT_TRUE(error.code() != Code::Internal && error.loc().line > 0) << text << error.what();
    }
  }
}

}  // namespace
}  // namespace deuteron::testing
