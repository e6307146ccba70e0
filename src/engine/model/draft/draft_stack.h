#pragma once

#include <span>
#include <vector>

#include "core/api/draft_layers.h"
#include "engine/model/network.h"

namespace miser::model {

// Runs a network's drafter for its Stack. A drafter's row takes a token's embedding and the hidden state before that
// token, and yields the next token and a state to go on from.
//
// An MTP layer stores keys and values. Its position p holds the model's hidden state at p with the token at p + 1, and
// is written in the step that computes p, so every page of the model is whole. An assistant stores none: all of its
// rows stand at the sequence's last token, and attend to the model's keys and values before that.
class DraftStack final : public api::DraftLayers {
 public:
  // Both must outlive this, and the blocks must be loaded.
  DraftStack(compute::Backend& backend, const Network& model);

  // `needs` and `steps` are by block of the drafter. It takes the steps' caches, and makes buffers of its own.
  Status allocate(api::ExecutorLimits limits, std::span<const Needs> needs, std::span<const Step> steps);

  // In each step of the model, before its head. It leaves the step with only its output rows.
  void keep_hidden_states(compute::Buffer residual);
  // After each step of the model that was finished.
  void follow(const api::StepPlan& plan, const api::StepResult& result);

  int reach(const api::SequenceStep& sequence) const override;
  void draft(const api::StepPlan& plan, api::StepResult& result) override;

 private:
  // The rows of a buffer that hold a sequence's states, for the positions from `first` up to `end`.
  struct Rows {
    api::SequenceId id{};
    int first = 0;
    int end = 0;
    int row = 0;

    static int find(std::span<const Rows> all, api::SequenceId id, int position);  // -1 if none has it
  };

  void store(const api::StepPlan& plan, const api::StepResult& result);
  void gather_states(const api::StepPlan& plan);
  void embed(const api::StepPlan& plan);
  void run_layers();

  compute::Backend& backend_;
  const Block& embedding_;
  compute::Norm final_norm_;
  int width_;  // the model's
  int own_width_;
  Head& head_;
  std::vector<Block*> blocks_;
  std::vector<Step> steps_;
  bool stores_kv_ = false;

  Buffers buffers_;
  Buffers embedded_;  // these two are the halves of the drafter's input. The first is this one's residual
  compute::Buffer input_states_;
  compute::Buffer model_states_;
  std::vector<Rows> sampled_;  // the outputs of the model's last step, in model_states_
  std::vector<Rows> drafted_;  // those of the last draft(), in the head's hidden states

  api::StepPlan plan_;
  api::StepResult no_result_;
  std::vector<api::TokenId> next_tokens_;
  std::vector<float> state_;
};

}  // namespace miser::model
