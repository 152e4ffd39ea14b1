#include <gtest/gtest.h>

#include <cmath>
#include <vector>

#include "support/code_writer.h"
#include "support/error.h"
#include "support/math.h"
#include "support/text.h"

namespace deuteron {
namespace {

Loc place(std::string text, int line, int column, int end_column) {
  return {std::make_shared<Source>(Source{"k.py", std::move(text), 10}), line, column, end_column};
}

TEST(Format, FillsHolesInOrder) {
  EXPECT_EQ(fmt("{} { {} }", "{}", 2), "{} { 2 }");
  EXPECT_EQ(fmt("{} {} {}", 0.1, -HUGE_VAL, std::nan("")), "0.1 -inf nan");
  EXPECT_EQ(join(std::vector{1, 2, 3}), "1, 2, 3");
  EXPECT_EQ(join(std::vector<int>{}), "");
}

TEST(Math, RoundsSizesUp) {
  EXPECT_EQ(ceil_div(0, 4), 0);
  EXPECT_EQ(round_up(9, 4), 12);
  EXPECT_EQ(next_power_of_two(0), 1);
  EXPECT_EQ(next_power_of_two(64), 64);
  EXPECT_EQ(next_power_of_two(65), 128);
  EXPECT_FALSE(is_power_of_two(0));
}

TEST(Diagnostics, QuoteAndUnderlineTheLine) {
  const Loc loc = place("first\r\n\té = dot(a)\r\n", 11, 7, 10);
  EXPECT_STREQ(Error(Code::DotShape, loc, "no").note(loc, "here").help("fix it").what(),
               "k.py:11:7: error[dot-shape]: no\n"
               "\té = dot(a)\n"
               "\t    ^~~\n"
               "k.py:11:7: note: here\n"
               "help: fix it");
}

TEST(Diagnostics, BearPlacesOutsideTheText) {
  EXPECT_STREQ(Error(Code::Type, "no").what(), "error[type]: no");
  EXPECT_STREQ(Error(Code::Type, place("x", 12, 1, 2), "no").what(), "k.py:12:1: error[type]: no");
  EXPECT_STREQ(Error(Code::Type, place("xy", 10, 9, 0), "no").what(),
               "k.py:10:9: error[type]: no\nxy\n ^");
}

TEST(Diagnostics, ABrokenInvariantThrows) { EXPECT_THROW(expect(false, "broken"), Error); }

TEST(CodeWriter, IndentsAndQuotesEachLineOnce) {
  const Loc loc = place("  y = x + \\\n", 10, 1, 2);
  CodeWriter out;
  out.block("if (a)", [&] {
    out.quote(loc);
    out.quote(loc);
    out.line("f({});", 1);
  });
  EXPECT_EQ(out.text(), "if (a) {\n  // 10: y = x + \n  f(1);\n}\n");
}

TEST(CodeWriter, NamesAreFreshIdentifiers) {
  CodeWriter out;
  EXPECT_EQ(out.fresh_name("int"), "int_0");
  EXPECT_EQ(out.fresh_name("int"), "int_1");
  EXPECT_EQ(out.fresh_name("__2a.é"), "a_0");
  EXPECT_EQ(out.fresh_name(""), "t_0");
}

}  // namespace
}  // namespace deuteron
