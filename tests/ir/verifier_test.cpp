#include "ir/verifier.h"

#include <utility>
#include "passes/harness.h"

namespace deuteron::testing {
namespace {

std::string kernel_with(std::string_view ops) {
  return fmt(R"(kernel test
axis m block=4
axis n block=8
tensor x: f32[8, 8]
parallel %i = 0 to 8 by m {
  %x = load x[%i + m, n]
  %t: f32[n, m] = broadcast %x
  %row = load x[%i + m, 0]
  %half: f16 = cast %x
  %laid: f32[m, n]<8:1*1 | 4:0*1 | > = from_shared %x
  {}
}
)",
             ops);
}

std::string error_in(const std::string& text) {
  return error_of([&] { ir::parse_kernel(text); });
}

TEST(Verifier, RejectsIllTypedOps) {
  const std::pair<const char*, const char*> cases[] = {
      {"%y = add %x", "add: needs 2 operands, not 1"},
      {"%y = add %x, %t", "an operand is f32[m, n], but must be f32[n, m]"},
      {"%y = add 1, %x", "an operand is i32, but must be f32"},
      {"%y = add %x, %laid", "but must be f32[m, n]<8:1*1"},
      {"%y = add %half, %half", "f16 is a storage type"},
      {"%y: f32[m, n] = lt %x, %x", "must be bool[m, n]"},
      {"%y = select %x, %x, %x", "must be bool[m, n]"},
      {"%y = div 1, 2", "needs floats"},
      {"%y = xor %x, %x", "needs integers or bools"},
      {"%y: i32 = block_size axis=()", "needs one axis"},
      {"%y: i32 = block_size axis=3", "wrong kind"},
      {"%y: f32[m] = iota", "gives integers along one axis"},
      {"%y: f32[m, n] = broadcast %row dims=[1]", "must be f32[n]"},
      {"%y: f32[m, n] = broadcast %row dims=[2]", "has no dimension 2"},
      {"%y: f32[m, n] = broadcast %x dims=[0, 0]", "given twice"},
      {"%y: f32[m] = broadcast %x", "lacks the attribute 'dims'"},
      {"%y: f32[n] = reshape %x", "cannot make 8 lanes from 32"},
      {"%y = load x[m]", "needs 2 indices"},
      {"%y: f32[m] = load x[#1, 0]", "has no dimension 1"},
      {"%y = load x[1.0, 0]", "must be an integer"},
      {"%y = load x[m, n] if 1", "the mask is i32"},
      {"store x[m, n] = %half", "the value is f16[m, n]"},
      {"%y = reduce %x dim=0 combiner=sub", "the combiner must be"},
      {"%y: f32[m] = reduce %x dim=0 combiner=add", "must be f32[n]"},
      {"%a, %b, %c = log_sum_exp %x dim=1 scale=-1.0 gain=1.0", "'scale' must be positive"},
      {"%a, %b, %c, %d = log_sum_exp %x, %row, 0.0 dim=1 scale=1.0 gain=1.0", "old_total is f32,"},
      {"%y = dot %x, %x, %x precision=ieee", "b is f32[m, n], but must be f32[n, n]"},
      {"%y = dot %row, %row, %row precision=ieee", "needs tiles of rank 2"},
      {"%y = dot %x, %t, %x precision=rough", "the precision must be"},
      {"if 1 {\n }", "the condition is i32"},
      {"%y = if true {\n yield 1\n }", "has 1 results, but yields 0"},
      {"for %j = 0 to 4:i64 by 1 {\n }", "a bound is i64"},
      {"for %j = 0 to 4 by 0 {\n }", "a step must be positive"},
      {"%y = for %j = 0 to 4 by 1 carry %c = %x {\n yield %laid\n }",
       "an initial value is f32[m, n],"},
      {"%y: f16 = bitcast %x", "cannot read the bits of f32 as f16"},
      {"%y: bool = bitcast 1:u8", "cannot read the bits"},
      {"%y: f32 = cast 1:f4x2", "f4x2 holds no number"},
      {"%y = add 1.0:e4m3, 1.0:e4m3", "e4m3 is a storage type"},
      {"%y = atan2 1, 2", "needs floats"},
      {"%y = atomic x[m, n] = %x update=sub order=relaxed", "the update must be"},
      {"%y = atomic x[m, n] = %x update=add order=strict", "the order must be"},
      {"%y = atomic x[m, n] = %x update=xor order=relaxed", "cannot xor elements of f32"},
      {"%y = atomic x[m, n] = %x update=cas order=relaxed", "needs 5 operands"},
      {"%y = atomic x[m, n] = %row, %x update=cas order=relaxed", "the expected value is"},
      {"atomic x[m, n] = %x update=add order=relaxed", "needs 1 results"},
      {"%y = extract %x[m]", "needs 3 operands"},
      {"%y: f16[m] = extract %x[m, 0]", "must be f32[m]"},
      {"%y: f32[m] = extract %x[#1, 0]", "has no dimension 1"},
      {"%y = scan %x dim=1 reverse=0", "needs 1 regions"},
      {"%y: f32 = fold dim=0 {\n }", "needs 1 operands"},
      {"%y = scan %x dim=1 reverse=2 {\n }", "'reverse' must be 0 or 1"},
      {"%y = scan %x dim=2 reverse=0 {\n }", "has no dimension 2"},
      {"%y = fold %x dim=1 (%a: f32) {\n yield %a\n }", "must take 2 scalars and yield 1"},
      {"%y = fold %x dim=1 (%a: f32, %b: f32) {\n yield %row\n }", "a yielded value is f32[m]"},
      {"%y = fold %x dim=1 (%a: f32, %b: f32) {\n %c = load x[0, 0]\n yield %c\n }",
       "only pointwise ops"},
      {"%y, %z = sort %half dim=1 descending=0", "f16 is a storage type"},
      {"%y, %z: i64[m, n] = sort %x dim=1 descending=0", "the order is i64"},
      {"print %x, %row prefix=a", "a value is f32[m], but must be f32[m, n]"},
      {"print %x", "lacks the attribute 'prefix'"},
      {"%y: f32[m] = assembly %x text=a constraints=b pack=1 pure=1", "must be f32[m]"},
      {"%y: f32 = assembly text=a constraints=b pack=0 pure=1", "'pack' must be positive"},
      {"break true", "must stand directly in an endless loop"},
      {"for %j = 0 to 4 by 1 endless=1 {\n break true\n }", "an endless loop runs from 0"},
      {"for %j = 0 to 1073741824 by 1 endless=1 {\n }", "exactly one break"},
      {"for %j = 0 to 1073741824 by 1 endless=1 {\n store x[m, n] = %x\n break true\n }",
       "store stands before the break"},
      {"parallel %j = 0 to 4 by 1 {\n }", "only the root"},
  };
  for (const auto& [ops, message] : cases) {
    const std::string error = error_in(kernel_with(ops));
    EXPECT_CONTAINS(error, message);
    EXPECT_TRUE(error.starts_with("<ir>:11:")) << error;
    EXPECT_CONTAINS(error, "error[invalid-ir]");
  }
}

TEST(Verifier, OpsThatMoveDataIgnoreLayouts) {
  EXPECT_EQ(error_in(kernel_with(R"(
  %sum = reduce %laid dim=1 combiner=add
  %back: f32[n, m] = broadcast %laid
  %zeros: f32[m, m]<4:1*1 | 4:0*1 | > = broadcast 0.0
  %product: f32[m, m] = dot %laid, %back, %zeros precision=tf32)")),
            "no error");
}

TEST(Verifier, RejectsBadParameters) {
  const std::string text = kernel_with("");
  EXPECT_CONTAINS(error_in(replaced(text, "test", "test index=i8")), "must be i32 or i64");
  EXPECT_CONTAINS(error_in(replaced(text, "block=8", "factors=(m, n)")), "has itself");
  EXPECT_CONTAINS(error_in(replaced(text, "[8, 8]", "[8, 8] strides=[1]")), "a stride for each");
  EXPECT_CONTAINS(error_in(replaced(text, "[8, 8]", "[8, 8] align=3")), "power of two");
  EXPECT_CONTAINS(error_in(replaced(text, "by m", "by m, %j = 0 to 8 by m")), "one axis twice");
  EXPECT_CONTAINS(error_in(replaced(text, "[8, 8]", "[8, 8] address_space")), "one dimension");
  const auto with_length = [](std::string_view ops, std::string_view dtype) {
    return error_in(
        replaced(kernel_with(ops), "block=8", fmt("block=8 length=%n\nscalar %n: {}", dtype)));
  };
  EXPECT_EQ(with_length("", "i32"), "no error");
  EXPECT_CONTAINS(with_length("", "i64"), "needs the index dtype");
  EXPECT_CONTAINS(with_length("%b: i32 = block_size axis=(n)", "i32"), "is its length");
  EXPECT_CONTAINS(with_length("for %j = 0 to 4 by n {\n }", "i32"), "a slice with a length");
}

TEST(Verifier, RejectsBrokenStructure) {
  const auto error_after = [](const Pass& damage) {
    ir::Kernel kernel =
        ir::parse_kernel(kernel_with("if true {\n %in = neg %x\n }\n %out = neg %x"));
    damage(kernel);
    return error_of([&] { ir::verify(kernel); });
  };
  const auto leak = [](ir::Kernel& kernel) {
    const auto& ops = kernel.body().ops;
    ops[6]->operands[0] = ops[5]->regions[0].ops[0]->result();
  };
  EXPECT_CONTAINS(error_after(leak),
                  "uses 'in' of type f32[m, n], whose definition does not dominate");
  EXPECT_CONTAINS(error_after([](ir::Kernel& k) { k.body().ops.push_back(k.body().ops[0]); }),
                  "appears twice");
  EXPECT_CONTAINS(error_after([](ir::Kernel& k) { k.body().ops[0]->result()->def = k.root; }),
                  "belongs elsewhere");
  EXPECT_CONTAINS(error_after([](ir::Kernel& k) { k.axes.pop_back(); }), "foreign axis");
  EXPECT_CONTAINS(error_after([](ir::Kernel& k) { k.tensors.clear(); }), "foreign tensor");
}

}  // namespace
}  // namespace deuteron::testing
