#include "tuner/referee.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "runtime/stopwatch.h"
#include "tuner/prelude_compare.h"

namespace deuteron::tuner {
namespace {

// A candidate that takes this much longer than the reference is taken to hang.
constexpr double kHangFactor = 20;
constexpr double kLeastPatienceSeconds = 2;
// Up to this absolute tolerance, which small values all meet, the whole must be close too.
constexpr double kUsualTolerance = 1e-2;

/// Values that are nearly equal may round to neighbours.
double spacing_of(ir::DType dtype) {
  return dtype == ir::DType::E5M2 ? 0.25 : dtype == ir::DType::E4M3 ? 0.125 : 0;
}

bool are_close(const ir::Number& found, const ir::Number& wanted, Tolerance tolerance) {
  const auto* a = std::get_if<double>(&found);
  const auto* b = std::get_if<double>(&wanted);
  if (found == wanted || a == nullptr || b == nullptr) return found == wanted;
  return std::fabs(*a - *b) <= tolerance.absolute + tolerance.relative * std::fabs(*b) ||
         (std::isnan(*a) && std::isnan(*b));
}

[[noreturn]] void reject(std::string_view reason) {
  throw Error(Code::Config, fmt("its result differs: {}", reason));
}

}  // namespace

Referee::Referee(Subject& subject, const Nursery& nursery, const Binaries& binaries,
                 std::optional<Tolerance> tolerance)
    : subject_(subject), nursery_(nursery), binaries_(binaries), tolerance_(tolerance) {}

void Referee::get_ready() {
  if (device_ != nullptr && !device_->is_lost()) return;
  device_.reset();
  wanted_.reset();
  recordings_.clear();
  device_ = std::make_unique<RemoteDevice>(subject_, nursery_, binaries_);
}

Outcome Referee::run(const Runnable& candidate) {
  Outcome outcome =
      run_remotely(*candidate.code, *candidate.trial, subject_, *device_, patience_seconds_);
  recordings_[candidate.code] = outcome.recording;
  return outcome;
}

void Referee::take_as_reference(const Runnable& candidate) {
  Outcome outcome = run(candidate);
  for (Output& output : outcome.outputs) {
    if (!tolerance_) break;
    const int64_t bytes = output.count * ir::size_bytes(output.dtype);
    const Copy copy{device_->allocate(bytes), output.address, bytes};
    device_->ask(copy);
    output.address = copy.to;
  }
  const Stopwatch watch;
  device_->ask(Time{{outcome.recording}, 1});
  patience_seconds_ = kLeastPatienceSeconds + kHangFactor * watch.seconds();
  wanted_ = std::move(outcome);
  reference_ = candidate;
}

void Referee::compare(const Outcome& outcome) {
  const auto is_alike = [](const Output& a, const Output& b) {
    return a.count == b.count && a.dtype == b.dtype;
  };
  const auto is_close = [&](const auto& a, const auto& b) { return are_close(a, b, *tolerance_); };
  if (!std::ranges::equal(outcome.outputs, wanted_->outputs, is_alike))
    reject("it has another shape");
  if (!std::ranges::equal(outcome.numbers, wanted_->numbers, is_close)) reject("a number is off");
  for (size_t i = 0; i < outcome.outputs.size(); ++i) {
    const auto& [address, count, dtype] = outcome.outputs[i];
    const Tolerance tolerance{tolerance_->absolute,
                              std::max(tolerance_->relative, spacing_of(dtype))};
    const auto difference = wire::decode<Difference>(
        device_->ask(Compare{address, wanted_->outputs[i].address, count, dtype, tolerance}));
    if (difference.outliers > 0)
      reject(fmt("{} of {} values are off", static_cast<int64_t>(difference.outliers), count));
    const double allowed = std::max(tolerance.relative, kUsualTolerance);
    if (tolerance.absolute <= kUsualTolerance &&
        difference.squared_error > allowed * allowed * difference.squared_size)
      reject("its values are small, but off as a whole");
  }
}

void Referee::check(const Runnable& candidate) {
  get_ready();
  if (!reference_) return take_as_reference(candidate);
  if (!wanted_) take_as_reference(*reference_);
  const Outcome outcome = run(candidate);
  if (tolerance_) compare(outcome);
}

std::vector<std::vector<double>> Referee::time(const std::vector<Runnable>& candidates,
                                               int rounds) {
  get_ready();
  Time request{.rounds = rounds};
  for (const Runnable& candidate : candidates) {
    if (!recordings_.contains(candidate.code)) run(candidate);
    request.recordings.push_back(recordings_.at(candidate.code));
  }
  const double runs = static_cast<double>(candidates.size()) * rounds;
  const double seconds = kLeastPatienceSeconds + runs * (patience_seconds_ - kLeastPatienceSeconds);
  return wire::decode<std::vector<std::vector<double>>>(device_->ask(request, seconds));
}

}  // namespace deuteron::tuner
