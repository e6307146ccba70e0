#pragma once

#include "core/api/step.h"

namespace miser::api {

// Layers that draft tokens from a model's final hidden states: its own for multi-token prediction (MTP), or those of an
// assistant model. They use the model's pages, and run on its thread between two of its steps.
//
// In their plans, a sequence's `tokens` are its own and then the draft so far. `computed` is what the model has
// computed, which is all of its own but the last, and `outputs` is 1.
class DraftLayers {
 public:
  virtual ~DraftLayers() = default;

  // The most tokens that they can draft for the sequence now. It is 0 unless the model's last step sampled the last of
  // the sequence's own tokens.
  virtual int reach(const SequenceStep& sequence) const = 0;

  // Samples one more draft token for each sequence. One that has a draft so far must have been in the call before.
  virtual void draft(const StepPlan& plan, StepResult& result) = 0;
};

}  // namespace miser::api
