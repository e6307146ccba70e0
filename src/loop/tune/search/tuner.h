#pragma once

#include <functional>

#include "core/run/slo.h"
#include "loop/tune/search/proposal.h"
#include "loop/tune/testbed.h"

namespace miser::tune {

// How many machines a load takes.
struct Capacity {
  run::Slo slo;  // the target that the plan meets
  // Set if even requests that are sent one at a time miss the target. `slo` is then a relaxed one.
  std::optional<run::Verdict> alone;
  double rate = 0;             // requests a second that one machine holds
  std::optional<int> clients;  // likewise, in a closed loop
  int replicas = 0;
  double prompt_tokens = 0;  // these two: of the mean request, as the model gets it
  double output_tokens = 0;
  std::optional<Trial> confirmed;  // the real run at that rate; without one, the rate is only simulated

  double per_million(double tokens, double hourly_price) const { return hourly_price / (3600 * rate * tokens) * 1e6; }
};

struct Goal {
  run::Slo slo;
  std::optional<double> max_quality_loss;                           // without it, no answer may change
  double time_budget_ms = std::numeric_limits<double>::infinity();  // after it, no further change is tried
  int64_t requests = 0;                                             // of each run that tunes
  int64_t confirm_requests = 0;
  int64_t verdict_requests = 0;          // the fewest that can meet the target
  std::optional<int64_t> conversations;  // that the workload has before it repeats itself
};

// One change that was tried, and what came of it.
struct Pass {
  enum class Decision {
    kept,
    no_gain,
    over_budget,  // of quality
    rejected,     // by the server
    withdrawn,    // on unseen requests, it or a change before it cost too much quality
    never_acted,  // the run shows that the cache or the hedge did nothing
  };

  Proposal proposal;
  isolate::Diagnosis diagnosis;  // of `before`
  Trial before;
  std::optional<Trial> after;
  std::optional<Quality> quality;  // of all changes so far
  Decision decision = Decision::kept;
  std::string rejection;
  std::optional<double> unchanged_ms;  // the diagnosed figure without the change, at the machine's speed in `after`
};

struct Confirmation {
  Trial trial;
  bool wrapped = false;  // the workload had too few requests left, and started again
  int64_t repeated = 0;  // requests with a prompt that tuning had seen, since the workload has it more than once
  std::optional<Quality> quality;
  bool within_budget = true;
  std::optional<Trial> missed;  // the same config's run that had missed the target, if this one met it

  bool unseen() const { return !wrapped && repeated == 0; }
};

struct Tuning {
  enum class Stop {
    met,
    time_budget,
    no_lever,
    application,  // its own stages are the cause
    held_stream,  // the application does not pass the model's tokens on as they come
  };

  Goal goal;
  bool simulated = true;                                        // without a simulator there is no capacity plan
  std::optional<std::vector<isolate::Action>> upstream_advice;  // of a gateway's tuning
  std::string base_url;       // at which the application called its model; empty without one
  std::vector<Trial> trials;  // all, in order; the first is of the untuned config
  std::vector<Pass> passes;
  std::vector<Confirmation> confirmations;
  Trial result;  // the latest run of the final config under the whole load
  Stop stop = Stop::met;
  std::optional<Proposal> hint;  // what a quality budget would allow next
  std::vector<Levers::PassedOver> passed_over;
  std::optional<Capacity> capacity;
  int simulations = 0;
  double elapsed_ms = 0;
};

// Callbacks that report the progress of the search.
struct Observer {
  std::function<void(const std::string&)> note = [](const std::string&) {};
  std::function<void(const Pass&)> begun = [](const Pass&) {};
  std::function<void(const Pass&)> ended = [](const Pass&) {};
};

// Measure, isolate, change one thing, reassess, and again. Given the same runs, it makes the same choices.
Result<Tuning> tune(Testbed& testbed, const SettingSpace& space, const Traits& traits, const Config& start,
                    const Goal& goal, const Observer& observer = {});

}  // namespace miser::tune
