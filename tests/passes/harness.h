// What the tests of passes share: comparing IR as text, and comparing what kernels compute.
#pragma once

#include <gtest/gtest.h>

#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "ir/ir.h"
#include "ir/parser.h"

namespace deuteron::testing {

using Pass = std::function<void(ir::Kernel&)>;

/// The ops of the kernel as text, with numbers for names.
std::string anonymous_text(const ir::Kernel& kernel);

int count_ops(const ir::Kernel& kernel, ir::OpKind kind);

ir::Axis* axis_named(const ir::Kernel& kernel, std::string_view name);

/// Every tensor's elements after interpreting the kernel on seeded inputs. Floats lie in [-2, 2],
/// integers in [0, 8), and scalar parameters are their hints. Open block sizes become `block`.
std::vector<double> results_of(const ir::Kernel& kernel, int64_t block = 4);

/// Within `tolerance`, relative to one more than the magnitude. NaN equals NaN.
::testing::AssertionResult agree(const std::vector<double>& a, const std::vector<double>& b,
                                 double tolerance);

/// The kernel after `pass`, which must leave it valid and its results as they were.
ir::Kernel checked(const Pass& pass, std::string_view text, double tolerance = 1e-5);

/// `checked`, and the outcome must be `after` but for the names of values.
void expect_rewrite(const Pass& pass, std::string_view before, std::string_view after);

/// `text` with its first `from` replaced.
std::string replaced(std::string text, std::string_view from, std::string_view to);

/// The text of the `Error` that `action` throws, or "no error".
std::string error_of(const std::function<void()>& action);

}  // namespace deuteron::testing

#define EXPECT_CONTAINS(text, part) EXPECT_PRED_FORMAT2(::testing::IsSubstring, part, text)
