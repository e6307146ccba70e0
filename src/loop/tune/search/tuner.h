#pragma once

#include <functional>

#include "loop/tune/search/capacity.h"
#include "loop/tune/search/proposal.h"

namespace miser::tune {

struct Goal {
  run::Slo slo;
  std::optional<double> max_quality_loss;                           // without it, no answer may change
  double time_budget_ms = std::numeric_limits<double>::infinity();  // after it, no further change is tried
  int64_t requests = 0;                                             // of each run that tunes
  int64_t confirm_requests = 0;
  std::optional<int64_t> conversations;  // that the workload has before it repeats itself
};

// One turn of the loop.
struct Pass {
  enum class Fate {
    kept,
    no_gain,
    over_budget,  // of quality
    rejected,     // by the server
    withdrawn,    // on unseen requests, it or a change before it cost too much quality
  };

  Proposal proposal;
  isolate::Diagnosis diagnosis;  // of `before`
  Trial before;
  std::optional<Trial> after;
  std::optional<Quality> quality;  // of all changes so far
  Fate fate = Fate::kept;
  std::string rejection;
  std::optional<double> unchanged_ms;  // the diagnosed figure without the change, at the machine's speed in `after`
};

struct Confirmation {
  Trial trial;
  bool unseen = true;  // false if the workload had too few requests left
  std::optional<Quality> quality;
  bool within_budget = true;
};

struct Tuning {
  enum class Stop { met, time_budget, no_lever };

  Goal goal;
  bool simulated = true;                                        // without a simulator there is no capacity plan
  std::optional<std::vector<isolate::Action>> upstream_advice;  // of a gateway's tuning
  std::vector<Trial> trials;                                    // all, in order; the first is of the untuned config
  std::vector<Pass> passes;
  std::vector<Confirmation> confirmations;
  Trial result;  // the latest run of the final config under the whole load
  Stop stop = Stop::met;
  std::optional<Proposal> hint;  // what a quality budget would allow next
  std::optional<Capacity> capacity;
  int simulations = 0;
  double elapsed_ms = 0;
};

// Told as things happen.
struct Narrator {
  std::function<void(const std::string&)> note = [](const std::string&) {};
  std::function<void(const Pass&)> begun = [](const Pass&) {};
  std::function<void(const Pass&)> ended = [](const Pass&) {};
};

// Measure, isolate, change one thing, reassess, and again. Given the same runs, it makes the same choices.
Result<Tuning> tune(Bench& bench, const Space& space, const Traits& traits, const Config& start, const Goal& goal,
                    const Narrator& narrator = {});

}  // namespace miser::tune
