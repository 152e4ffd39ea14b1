#include "tuner/candidates.h"

#include <algorithm>
#include <cmath>
#include <future>
#include <numeric>
#include <utility>

namespace deuteron::tuner {
namespace {

constexpr double kHopeless = 2.5;  // Times the estimate of the base.

double relative_estimate(const Candidate& candidate, const Candidate& base) {
  const int k = candidate.changed_kernel;
  return k < 0 ? 1 : candidate.estimates_us[k] / std::max(base.estimates_us[k], 1e-9);
}

/// Each kernel's come in the cost model's order, and those of longer kernels more often.
void rank(std::vector<Candidate>& batch, const Candidate& base) {
  std::ranges::stable_sort(batch, {}, [&](const auto& it) { return relative_estimate(it, base); });
  std::map<int, int> counts;
  std::multimap<double, Candidate> ranked;
  for (Candidate& candidate : batch) {
    const int k = candidate.changed_kernel;
    const double share = k < 0 ? 1 : (base.estimates_us[k] + 1e-9) / (base.estimate_us + 1e-9);
    ranked.emplace(++counts[k] / std::sqrt(share), std::move(candidate));
  }
  batch.clear();
  for (auto& entry : ranked) batch.push_back(std::move(entry.second));
}

}  // namespace

Candidate Candidates::prepare(const Proposal& proposal, const Candidate* base) {
  Candidate candidate{{proposal.choice}, proposal.kernel};
  try {
    candidate.runnable.trial = proposal.kernel >= 0
                                   ? base->runnable.trial
                                   : std::make_shared<Trial>(subject_.prepare(proposal.choice));
    Specialization& code = *candidate.runnable.trial->code;
    const Launches& launches = proposal.choice.launches;
    candidate.runnable.code = code.under(launches.empty() ? code.options().launches : launches);
  } catch (const Error& error) {
    candidate.refusal = error;
  }
  return candidate;
}

/// Drops those that it has no time for.
void Candidates::generate(std::vector<Candidate>& batch, const std::function<bool()>& is_late) {
  const auto generate_one = [](Candidate& candidate) {
    try {
      if (!candidate.refusal) candidate.estimates_us = estimates_us(*candidate.runnable.code);
    } catch (const Error& error) {
      candidate.refusal = error;
    }
    candidate.estimate_us =
        std::accumulate(candidate.estimates_us.begin(), candidate.estimates_us.end(), 0.0);
  };
  size_t done = 0;
  while (done < batch.size() && !is_late()) {
    subject_.wait([&] {
      std::vector<std::future<void>> jobs;
      for (int left = usable_cores(); left > 0 && done < batch.size(); --left)
        jobs.push_back(std::async(std::launch::async, generate_one, std::ref(batch[done++])));
      for (std::future<void>& job : jobs) job.get();
    });
  }
  batch.resize(done);
}

/// Equal for candidates that do the same.
std::string Candidates::identity_of(Candidate& candidate) {
  candidate.binaries.clear();
  for (const auto& kernel : candidate.runnable.code->generated())
    candidate.binaries.push_back(binaries_.add(kernel->program()));
  const Choice& choice = candidate.choice;
  return wire::encode(candidate.binaries, choice.listed, choice.block_sizes, choice.tunables);
}

Candidate* Candidates::keep(Candidate candidate) {
  settled_.push_back(candidate.choice);
  if (candidate.refusal) {
    candidate.failure = candidate.refusal->what();
  } else {
    identities_.insert(identity_of(candidate));
    load_remotely(*candidate.runnable.code, candidate.binaries);
  }
  return &all_.emplace_back(std::move(candidate));
}

std::vector<Candidate*> Candidates::add_seeds(const std::vector<Choice>& seeds) {
  std::vector<Candidate> batch;
  for (const Choice& seed : seeds) batch.push_back(prepare({seed}, nullptr));
  generate(batch, [] { return false; });
  std::vector<Candidate*> kept;
  for (Candidate& candidate : batch) kept.push_back(keep(std::move(candidate)));
  return kept;
}

std::vector<Candidate*> Candidates::add(const Candidate& base, std::vector<Proposal> proposals,
                                        size_t count, const std::function<bool()>& is_late) {
  std::erase_if(proposals, [&](const auto& it) { return std::ranges::count(settled_, it.choice); });
  std::vector<Candidate> batch;
  for (const Proposal& proposal : proposals) {
    if (!is_late()) batch.push_back(prepare(proposal, &base));
  }
  generate(batch, is_late);

  std::set<std::string> identities = identities_;
  std::vector<Candidate> useful;
  for (Candidate& it : batch) {
    const int k = it.changed_kernel;
    if (it.refusal || relative_estimate(it, base) > kHopeless ||
        (k >= 0 && spills(*it.runnable.code, k) && !spills(*base.runnable.code, k)) ||
        !identities.insert(identity_of(it)).second) {
      settled_.push_back(it.choice);
    } else {
      useful.push_back(std::move(it));
    }
  }
  rank(useful, base);
  useful.resize(std::min(count, useful.size()));
  std::vector<Candidate*> kept;
  for (Candidate& candidate : useful) kept.push_back(keep(std::move(candidate)));
  return kept;
}

}  // namespace deuteron::tuner
