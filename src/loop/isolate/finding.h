#pragma once

#include <map>
#include <string>
#include <vector>

#include "core/run/slo.h"
#include "loop/isolate/occupancy.h"
#include "loop/isolate/waits.h"

namespace miser::isolate {

// The attribution of time to activities for all of a run's requests, independent of any target. The run must outlive
// it.
struct Attribution {
  explicit Attribution(const run::Run& measured)
      : run(measured), occupancy(measured), step_times(measured, occupancy), waits(measured, occupancy, step_times) {}
  Attribution(const Attribution&) = delete;
  Attribution& operator=(const Attribution&) = delete;

  // A request's time from its planned send to its last chunk.
  Breakdown whole(const run::Record& record) const;

  Breakdown until_answer(const run::Record& record) const;

  // The whole, as it matters to a metric. Tokens that a buffer held had to be decoded anyway, so the buffer delays the
  // first chunk but not the last.
  Breakdown seen_by(run::Metric metric, const run::Record& record) const;

  const run::Run& run;
  const Occupancy occupancy;
  const StepTimes step_times;
  const Waits waits;
};

// Divides one limit's excess among the causes. It looks at the slow values: those over the limit or, if the limit is
// met, those from the percentile up. Each one's excess is divided among its activities in proportion to their time.
class LimitBudget {
 public:
  struct Value {
    const run::Record* record = nullptr;
    size_t chunk = 0;  // for `itl`, the one that ends the gap
    Breakdown parts;
    bool slow = false;
    bool unanswered = false;  // for `ttfa`: the reply ended while still reasoning, which misses however soon it was
  };

  LimitBudget(const Attribution& attribution, const run::Records& records, const run::Limit& limit);

  const run::Limit& limit() const { return limit_; }
  const std::vector<Value>& values() const { return values_; }
  double figure() const { return figure_; }  // the percentile; 0 without values
  bool missed() const { return figure_ > limit_.ms; }
  size_t slow_count() const { return slow_count_; }
  run::Records slow_records() const;
  run::Records unanswered_records() const;

  // How many slow requests were cancelled, if they are too many for the percentile, which is then a lower bound; else
  // 0.
  size_t given_up() const;

  // The value as it ranks among the others. An unanswered one lies beyond the limit.
  double rank_of(const Value& value) const { return value.parts.total() + (value.unanswered ? limit_.ms : 0); }

  // The typical slow value.
  const Breakdown& slow() const { return slow_; }

  // From 0 to 1. Where a request's own prompt or reply would miss the limit by itself, no capacity could save it, so
  // its wait behind other prompts or replies counts as prefill or decode too.
  double share(Cause cause) const { return shares_[static_cast<size_t>(cause)]; }

 private:
  void add_values(const Attribution& attribution, const run::Record& record);
  void share_out();

  run::Limit limit_;
  std::vector<Value> values_;
  double figure_ = 0;
  size_t slow_count_ = 0;
  Breakdown slow_;
  std::array<double, static_cast<size_t>(Cause::none) + 1> shares_ = {};
};

class Replay;

// The inputs from which a diagnosis's evidence, actions and doubts are written.
struct Finding {
  const Attribution& attribution;
  const run::Records& records;  // those judged
  const run::Verdict& verdict;
  const LimitBudget* budget;  // of the diagnosis's limit; null if that is `errors`
  const Diagnosis& diagnosis;
  const Replay* replay = nullptr;  // null unless a limit on time is missed

  const run::Run& run() const { return attribution.run; }
  const run::Phase& phase() const { return run().phases[static_cast<size_t>(diagnosis.phase)]; }
};

// Facts that the evidence, the actions and the doubts share.
std::optional<PromptTokens> mean_prompt_tokens(const run::Records& records);
double most_open(const Finding& finding);         // of the judged requests, at once
bool short_of_kv_memory(const Finding& finding);  // by /metrics
double explained_stalls(const Finding& finding);  // the share of stalled time in which a prompt of the run was open
std::vector<run::Stage> mean_stages(const run::Records& records);  // the own ones, longest first
bool stages_overlap(const run::Records& records);                  // in most of them
double loaded_step(const Finding& finding);                        // the usual gap of the slow requests; 0 if unknown

// Whether it was refused for exceeding a key's or an account's allowance, and not for the server's lack of capacity.
bool rate_limited(const run::Record& record, const run::Endpoint& endpoint);

// The failures by outcome, most frequent first.
std::vector<run::Records> failures_by_kind(const run::Records& records);

std::vector<std::string> evidence_for(Cause cause, const Finding& finding);
std::vector<Action> actions_for(const Finding& finding);

struct Doubts {
  std::vector<std::string> sentences;
  std::string next_run;
};
Doubts doubts_about(const Finding& finding);

}  // namespace miser::isolate
