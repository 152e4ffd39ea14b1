#include "ir/layout.h"

#include <algorithm>
#include <sstream>

#include "support/text.h"

namespace deuteron::ir {
namespace {

Digits merged(const Digits& digits) {
  Digits result;
  for (Digit digit : digits) {
    if (digit.size == 1) continue;
    if (digit.dim < 0) digit.stride = 0;
    if (!result.empty() && result.back().dim == digit.dim &&
        result.back().stride * result.back().size == digit.stride) {
      result.back().size *= digit.size;
    } else {
      result.push_back(digit);
    }
  }
  return result;
}

std::string describe(const Digits& digits) {
  return join(digits, " ", [](const Digit& digit) {
    if (digit.dim >= 0) return fmt("{}:{}*{}", digit.size, digit.dim, digit.stride);
    return fmt("{}:copies", digit.size);
  });
}

std::optional<Digit> parse_digit(const std::string& word) {
  Digit digit;
  char mark = 0;
  std::istringstream in(word);
  if (!(in >> digit.size >> mark) || mark != ':' || digit.size < 1) return std::nullopt;
  if (word.ends_with(":copies")) return digit;

  if (!(in >> digit.dim >> mark >> digit.stride) || mark != '*' || !in.eof()) return std::nullopt;
  return digit;
}

}  // namespace

Layout Layout::canonical() const {
  return {merged(slots), merged(threads), merged(blocks), shared};
}

Layout Layout::select(const std::vector<int64_t>& dims) const {
  Layout result = *this;
  for (Digits* digits : {&result.slots, &result.threads, &result.blocks}) {
    for (Digit& digit : *digits) {
      if (digit.dim < 0) continue;
      const auto kept = std::find(dims.begin(), dims.end(), digit.dim);
      digit.dim = kept == dims.end() ? Digit::kCopies : static_cast<int>(kept - dims.begin());
    }
  }
  std::erase_if(result.slots, [](const Digit& digit) { return digit.dim < 0; });
  return result.canonical();
}

int64_t Layout::slot_count() const { return size_of(slots); }

int64_t Layout::extent(int dim) const {
  int64_t lanes = 1;
  for (const Digits* digits : {&slots, &threads, &blocks}) {
    for (const Digit& digit : *digits) lanes *= digit.dim == dim ? digit.size : 1;
  }
  return lanes;
}

int64_t Layout::run_length(int dim) const {
  return !slots.empty() && slots[0].dim == dim && slots[0].stride == 1 ? slots[0].size : 1;
}

int64_t size_of(const Digits& digits) {
  int64_t size = 1;
  for (const Digit& digit : digits) size *= digit.size;
  return size;
}

int64_t coordinate(const Digits& digits, int dim, int64_t index) {
  int64_t sum = 0;
  for (const Digit& digit : digits) {
    if (digit.dim == dim) sum += index % digit.size * digit.stride;
    index /= digit.size;
  }
  return sum;
}

std::string to_text(const Layout& layout) {
  return fmt("<{}{} | {} | {}>", layout.shared ? "shared " : "", describe(layout.slots),
             describe(layout.threads), describe(layout.blocks));
}

std::optional<Layout> parse_layout(std::string_view text) {
  if (!text.starts_with('<') || !text.ends_with('>')) return std::nullopt;
  Layout layout;
  Digits* part = &layout.slots;
  std::istringstream words{std::string(text.substr(1, text.size() - 2))};
  for (std::string word; words >> word;) {
    if (word == "shared") {
      layout.shared = true;
    } else if (word == "|" && part != &layout.blocks) {
      part = part == &layout.slots ? &layout.threads : &layout.blocks;
    } else if (const auto digit = parse_digit(word)) {
      part->push_back(*digit);
    } else {
      return std::nullopt;
    }
  }
  return layout;
}

}  // namespace deuteron::ir
