// The search goes in rounds. Each varies the best choice so far, times the variations briefly, and
// lets the few fastest play off against that choice and the first seed, in interleaved runs.
#include "tuner/tuner.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "runtime/stopwatch.h"
#include "tuner/candidates.h"
#include "tuner/device_turn.h"

namespace deuteron::tuner {
namespace {

using Batch = std::vector<Candidate*>;

struct Pace {
  double budget_seconds;
  std::vector<size_t> batches;  // The most new candidates of each round.
};

Pace pace_of(Effort effort) {
  if (effort == Effort::Quick) return {8, {32, 16}};
  if (effort == Effort::Full) return {60, std::vector<size_t>(6, 48)};
  return {std::numeric_limits<double>::infinity(), {0}};
}

// Shares of the time that is left. The rest is for timing.
constexpr double kGeneratingShare = 0.25;
constexpr double kCompilingShare = 0.6;
// When all but this share of a batch is compiled, the rest get as long again, or a second.
constexpr double kStragglers = 0.15;

constexpr int kFirstRounds = 3;
constexpr double kFarBehind = 1.15;  // Times the best: no more rounds are spent on it.
constexpr int kMoreRounds = 12;
constexpr double kMoreRoundsUs = 10e3;
constexpr size_t kFinalists = 4;
constexpr int kPlayOffRounds = 40;
constexpr double kPlayOffUs = 200e3;

double median_of(std::vector<double> samples) {
  std::ranges::sort(samples);
  return std::max(samples[(samples.size() - 1) / 2], 1e-3);
}

int rounds_within(double budget_us, double round_us, int least, int most) {
  return static_cast<int>(std::clamp<double>(budget_us / round_us, least, most));
}

class Search {
 public:
  Search(Subject& subject, const Options& options, const Backend& backend)
      : subject_(subject),
        options_(options),
        pace_(pace_of(options.effort)),
        budget_seconds_(options.budget_seconds.value_or(pace_.budget_seconds)),
        least_gain_(backend.emits_cuda() ? 1.01 : 1.03),
        nursery_(options.worker_command, backend),
        binaries_(subject, nursery_, target_name(backend)),
        candidates_(subject, binaries_),
        referee_(subject, nursery_, binaries_, options.tolerance) {}

  Report run() {
    Batch batch = candidates_.add_seeds(options_.seeds);
    const Batch seeds = batch;
    std::erase_if(batch, [](const Candidate* it) { return it->refusal.has_value(); });
    if (batch.empty()) throw Error(*seeds.at(0)->refusal);
    needed_ = batch[0]->binaries;
    noting_failure(*batch[0], [&] { referee_.get_ready(); });

    const Candidate* base = last_seed_ = batch.back();
    for (; base != nullptr && round_ < pace_.batches.size(); ++round_) {
      const double deadline = share_of_rest(kGeneratingShare);
      if (pace_.batches[round_] > 0) {
        const Batch more = candidates_.add(*base, propose(*base->runnable.code, base->choice),
                                           pace_.batches[round_], [&] { return now() > deadline; });
        batch.insert(batch.end(), more.begin(), more.end());
      }
      if (batch.empty()) break;
      play_round(batch, *base);
      batch.clear();
      base = next_base();
    }
    return report();
  }

 private:
  double now() const { return watch_.seconds() - waited_seconds_; }
  double share_of_rest(double share) const { return now() + share * (budget_seconds_ - now()); }

  void show(double share_of_round) {
    const double rounds =
        (static_cast<double>(round_) + share_of_round) / static_cast<double>(pace_.batches.size());
    subject_.show({std::min(std::max(rounds, now() / budget_seconds_), 1.0),
                   static_cast<int>(std::ranges::count_if(candidates_.all(), &Candidate::is_timed)),
                   best_ != nullptr ? best_->latency_us : 0});
  }

  static void noting_failure(Candidate& candidate, const std::function<void()>& action) {
    try {
      action();
    } catch (const Error& error) {
      candidate.failure = error.what();
    }
  }

  void play_round(const Batch& batch, const Candidate& base) {
    compile(batch);
    const DeviceTurn turn(subject_.device);
    const Stopwatch waiting;
    turn.take(subject_);
    waited_seconds_ += waiting.seconds();
    for (size_t i = 0; i < batch.size() && (first_ == nullptr || now() < budget_seconds_); ++i) {
      show(kCompilingShare +
           (1 - kCompilingShare) * static_cast<double>(i) / static_cast<double>(batch.size()));
      try_out(*batch[i]);
      // Without a result from a seed, there is nothing to check a variation against.
      if (batch[i] == last_seed_ && first_ == nullptr) return;
    }
    for (Candidate* candidate : combination_of(batch, base)) try_out(*candidate);
    play_off();
  }

  void compile(const Batch& batch) {
    std::vector<int> wanted;
    for (const Candidate* it : batch)
      wanted.insert(wanted.end(), it->binaries.begin(), it->binaries.end());
    const double start = now();
    double deadline = share_of_rest(kCompilingShare);
    binaries_.compile(needed_, wanted, [&](int done, int total) {
      show(kCompilingShare * done / total);
      if (options_.effort == Effort::Quick && total - done <= kStragglers * total)
        deadline = std::min(deadline, now() + std::max(now() - start, 1.0));
      return now() < deadline;
    });
  }

  void try_out(Candidate& candidate) {
    for (const int code : candidate.binaries) {
      if (candidate.failure.empty()) candidate.failure = binaries_[code].failure;
    }
    const auto is_missing = [&](int code) { return binaries_[code].bytes.empty(); };
    if (!candidate.failure.empty() || std::ranges::any_of(candidate.binaries, is_missing)) return;
    noting_failure(candidate, [&] {
      referee_.check(candidate.runnable);
      std::vector<double> samples = referee_.time({candidate.runnable}, kFirstRounds)[0];
      if (std::ranges::min(samples) < kFarBehind * fastest_us_) {
        const int rounds = rounds_within(kMoreRoundsUs, median_of(samples), 0, kMoreRounds);
        const std::vector<double> more = referee_.time({candidate.runnable}, rounds)[0];
        samples.insert(samples.end(), more.begin(), more.end());
      }
      candidate.latency_us = median_of(samples);
      fastest_us_ = std::min(fastest_us_, candidate.latency_us);
      if (first_ == nullptr) first_ = &candidate;
    });
  }

  /// The best change of each kernel, all at once, if several kernels have one.
  Batch combination_of(const Batch& batch, const Candidate& base) {
    std::map<int, const Candidate*> winners;
    for (const Candidate* it : batch) {
      if (it->changed_kernel < 0 || !it->is_timed() || it->latency_us >= base.latency_us) continue;
      const Candidate*& winner = winners[it->changed_kernel];
      if (winner == nullptr || it->latency_us < winner->latency_us) winner = it;
    }
    if (winners.size() < 2) return {};
    Proposal all{winners.begin()->second->choice, winners.begin()->first};
    for (const auto& [k, winner] : winners) all.choice.launches[k] = winner->choice.launches[k];
    return candidates_.add(base, {all}, 1, [] { return false; });
  }

  bool is_approved(Candidate& candidate) {
    if (!candidate.is_approved && !subject_.approves(candidate.choice))
      candidate.failure = "its result differs from the baseline function's";
    return candidate.is_approved = candidate.failure.empty();
  }

  Batch finalists() {
    Batch timed;
    for (Candidate& it : candidates_.all()) {
      if (it.is_timed()) timed.push_back(&it);
    }
    std::ranges::stable_sort(timed, {}, &Candidate::latency_us);
    Batch chosen;
    const auto add = [&](Candidate* it) {
      if (it != nullptr && std::ranges::count(chosen, it) == 0 && is_approved(*it))
        chosen.push_back(it);
    };
    add(best_);
    add(first_);
    const size_t count = chosen.size() + kFinalists;
    for (Candidate* it : timed) {
      if (chosen.size() < count &&
          (chosen.empty() || it->latency_us < chosen[0]->latency_us * least_gain_))
        add(it);
    }
    return chosen;
  }

  /// The first of the finalists stays the best unless it is clearly beaten.
  void play_off() {
    const Batch chosen = finalists();
    if (chosen.empty()) return;
    best_ = chosen[0];
    if (chosen.size() == 1) return;
    std::vector<Runnable> runnables;
    double round_us = 0;
    for (const Candidate* it : chosen) {
      runnables.push_back(it->runnable);
      round_us += it->latency_us;
    }
    try {
      const auto samples = referee_.time(
          runnables, rounds_within(kPlayOffUs, round_us, kFirstRounds, kPlayOffRounds));
      for (size_t i = 0; i < chosen.size(); ++i) chosen[i]->latency_us = median_of(samples[i]);
    } catch (const Error&) {
      return;  // One of them faults now and then, and there is no telling which.
    }
    Candidate* fastest = std::ranges::min(chosen, {}, &Candidate::latency_us);
    if (fastest->latency_us * least_gain_ < best_->latency_us) best_ = fastest;
    if (first_->failure.empty() && first_->latency_us <= best_->latency_us) best_ = first_;
  }

  /// A config of the caller's binds the block sizes, so it is varied only for want of another.
  const Candidate* next_base() {
    if (best_ == nullptr || now() > kCompilingShare * budget_seconds_) return nullptr;
    const Candidate* base = best_;
    for (const Candidate& it : candidates_.all()) {
      if (best_->choice.listed < 0 || it.choice.listed >= 0 || !it.is_timed()) continue;
      if (base == best_ || it.latency_us < base->latency_us) base = &it;
    }
    return base;
  }

  Report report() {
    Report made{.seconds = watch_.seconds()};
    if (best_ != nullptr)
      made = {best_->choice, best_->latency_us, first_->latency_us, made.seconds};
    for (const Candidate& it : candidates_.all()) {
      if (it.is_timed() || !it.failure.empty()) made.measurements.push_back(it);
    }
    return made;
  }

  const Stopwatch watch_;
  Subject& subject_;
  const Options& options_;
  const Pace pace_;
  const double budget_seconds_;
  const double least_gain_;  // Less is noise.
  Nursery nursery_;
  Binaries binaries_;
  Candidates candidates_;
  Referee referee_;

  std::vector<int> needed_;
  size_t round_ = 0;
  double waited_seconds_ = 0;
  double fastest_us_ = std::numeric_limits<double>::infinity();
  const Candidate* last_seed_ = nullptr;
  Candidate* first_ = nullptr;  // The first seed that ran.
  Candidate* best_ = nullptr;
};

}  // namespace

Report tune(Subject& subject, const Backend& backend, const Options& options) {
  expect(backend.can_be_timed() && !options.seeds.empty(), "there is nothing to tune");
  return Search(subject, options, backend).run();
}

}  // namespace deuteron::tuner
