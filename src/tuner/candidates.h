// Choices, compiled as far as our own passes go, with the cost model's favourites first.
#pragma once

#include <list>
#include <set>
#include <string>
#include <vector>

#include "tuner/proposals.h"
#include "tuner/referee.h"
#include "tuner/tuner.h"

namespace deuteron::tuner {

struct Candidate : Measurement {
  int changed_kernel = -1;  // As `Proposal::kernel`.
  Runnable runnable;
  std::vector<int> binaries;
  std::vector<double> estimates_us;
  std::optional<Error> refusal;  // Of the compiler.
  bool is_approved = false;

  bool is_timed() const { return latency_us > 0 && failure.empty(); }
};

/// Owns the candidates of a search.
class Candidates {
 public:
  Candidates(Subject& subject, Binaries& binaries) : subject_(subject), binaries_(binaries) {}

  /// One for each, also if it does not compile.
  std::vector<Candidate*> add_seeds(const std::vector<Choice>& seeds);

  /// At most `count` of the proposals, which vary `base`. Those are left out that do not compile,
  /// that the cost model condemns, or whose code is that of an earlier one. It stops generating
  /// code once `is_late()`.
  std::vector<Candidate*> add(const Candidate& base, std::vector<Proposal> proposals, size_t count,
                              const std::function<bool()>& is_late);

  std::list<Candidate>& all() { return all_; }

 private:
  Candidate prepare(const Proposal& proposal, const Candidate* base);
  void generate(std::vector<Candidate>& batch, const std::function<bool()>& is_late);
  std::string identity_of(Candidate& candidate);
  Candidate* keep(Candidate candidate);

  Subject& subject_;
  Binaries& binaries_;
  std::list<Candidate> all_;
  std::vector<Choice> settled_;  // Kept, or of no use.
  std::set<std::string> identities_;
};

}  // namespace deuteron::tuner
