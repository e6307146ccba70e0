#pragma once

#include <functional>
#include <span>
#include <unordered_map>
#include <vector>

#include "engine/schedule/draft/draft_scorer.h"
#include "engine/schedule/draft/shortlist.h"
#include "engine/schedule/latency_model.h"

namespace miser::schedule {

// Drafts with a smaller model of the same vocabulary, which has pages and a prefix cache of its own. It prefills a
// prompt only once the reply has begun, and only if the rest of the reply can repay that. Of a long prompt, it may read
// only an excerpt: the start and the end.
class DraftModel {
 public:
  using Clock = std::function<base::TimePoint()>;

  struct Target {
    Sequence* sequence;
    DraftScorer* scorer;
  };

  // The executor must outlive this.
  DraftModel(api::Executor& executor, const StepCost& cost, Clock clock = base::Clock::now);

  // Replaces the drafts of those `targets` for which that is worth it. `step` is the large model's next step without
  // them.
  void propose(std::span<const Target> targets, StepShape step, Seconds gap, const LatencyModel& latency);

  void forget(api::SequenceId id) { mirrors_.erase(id); }
  const PagePool& pool() const { return pool_; }

 private:
  // A sequence as the draft model has it.
  struct Mirror {
    std::string scope;
    api::Sampling sampling;
    std::vector<api::TokenId> tokens;  // the sequence's or an excerpt of them, and then draft tokens
    int prompt_tokens = 0;
    int certain = 0;  // how many are known to be the sequence's
    int computed = 0;
    PageLease lease;
    Shortlist shortlist;

    int skipped() const { return sampling.position_offset; }  // of the sequence's tokens, in an excerpt
  };
  struct Drafting {
    Target target;
    Mirror* mirror;
  };

  Mirror* update_mirror(const Sequence& sequence, Seconds time_to_come);
  bool start_mirror(Mirror& mirror, const Sequence& sequence, Seconds time_to_come);
  bool extend_mirror(Mirror& mirror, std::span<const api::TokenId> news);
  int tokens_to_skip(const Sequence& sequence, Seconds time_to_come);
  bool has_room_after(int tokens) const { return tokens + api::kMaxDraftTokens <= context_; }
  bool lacks(api::TokenId token) const { return token >= executor_.limits().vocabulary; }
  bool catch_up(Mirror& mirror, Seconds worth, Seconds& time_left);
  void draft_tokens(StepShape step, Seconds budget, const LatencyModel& latency);
  void plan(Mirror& mirror, int end, int outputs);
  void run();

  api::Executor& executor_;
  StepCost cost_;
  Clock clock_;
  base::TimePoint last_run_;
  PagePool pool_;
  int context_;
  std::unordered_map<api::SequenceId, Mirror> mirrors_;
  std::vector<Drafting> drafting_;
  api::StepPlan plan_;
  api::StepResult result_;
  int idle_steps_ = 0;
};

}  // namespace miser::schedule
