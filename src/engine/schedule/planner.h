#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "engine/schedule/pace.h"
#include "engine/schedule/prompt_queue.h"
#include "engine/schedule/roster.h"

namespace miser::schedule {

// Spends a step's time: on a token for each stream, then on prompts in the queue's order, and, if there are none, on
// drafts. `flex` work gets what the other tiers leave. Starts and preempts sequences as it must.
class Planner {
 public:
  Planner(const api::ExecutorLimits& limits, const Pace& pace, Roster& roster, PromptQueue& queue);

  // Sets each chosen sequence's `planned`, and appends its drafts to its tokens. Streams have been waiting for
  // `waited`.
  std::span<Sequence* const> plan(Seconds waited);

  // Whether this many tokens more, for this much more time, raise the tokens a second by enough to be worth the risk.
  static bool pays(double tokens, Seconds time, double more_tokens, Seconds more_time);

  int64_t preemptions() const { return preemptions_; }

 private:
  void make_way();
  void preempt(Sequence& sequence, const Sequence* usurper = nullptr);
  bool find_pages(Sequence& sequence);
  void take(Sequence& sequence, int end);

  void plan_streams(bool flex, Seconds budget);
  void plan_prompts(bool flex, Seconds budget);
  bool waits_for_prefix(const Sequence& sequence) const;
  void plan_drafts(Seconds budget);
  bool can_draft(const Sequence& sequence) const;

  const Pace& pace_;
  Roster& roster_;
  PromptQueue& queue_;
  int step_tokens_;
  int step_outputs_;

  std::vector<Sequence*> chosen_;
  StepShape shape_;
  Seconds gap_ = kNoLimit;
  int64_t preemptions_ = 0;
};

}  // namespace miser::schedule
