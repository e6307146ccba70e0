#pragma once

#include <optional>
#include <span>
#include <unordered_map>
#include <vector>

#include "core/api/draft_layers.h"
#include "engine/schedule/draft/draft_model.h"

namespace miser::schedule {

// Drafts with a model's draft layers, where that pays for their time. Unlike a draft model they have no prompt to catch
// up with, and no pages of their own.
class LayerDrafter {
 public:
  using Clock = DraftModel::Clock;
  using Target = DraftModel::Target;

  // The layers must outlive this.
  LayerDrafter(api::DraftLayers& layers, const StepCost& cost, Clock clock = base::Clock::now);

  // Times the layers after a step of their model, which writes its first page. Nothing if their logits are not finite.
  static std::optional<StepCost> warm_up(api::Executor& model, api::DraftLayers& layers, const Clock& clock);

  // As DraftModel::propose().
  void propose(std::span<const Target> targets, StepShape step, Seconds gap, const LatencyModel& latency);

  void forget(api::SequenceId id) { mirrors_.erase(id); }

 private:
  // What a draft's samples need of its sequence.
  struct Mirror {
    api::Sampling sampling;
    std::vector<api::TokenId> tokens;  // the sequence's, and then draft tokens
    int certain = 0;                   // how many are the sequence's
  };
  struct Drafting {
    Target target;
    int most = 0;  // draft tokens
    Mirror* mirror = nullptr;
  };

  Mirror& update_mirror(const Sequence& sequence);
  double run_round(int round, const StepShape& shape);

  api::DraftLayers& layers_;
  StepCost cost_;
  Clock clock_;
  base::TimePoint last_run_;
  Seconds time_for_trials_;
  std::unordered_map<api::SequenceId, Mirror> mirrors_;
  std::vector<Drafting> drafting_;
  api::StepPlan plan_;
  api::StepResult result_;
};

}  // namespace miser::schedule
