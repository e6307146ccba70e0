#include "engine/model/draft/draft_stack.h"

#include <algorithm>

namespace miser::model {

DraftStack::DraftStack(compute::Backend& backend, const Network& model)
    : backend_(backend),
      embedding_(*model.inputs.front()),
      final_norm_(model.head->branches().front().norm->as_norm.value()),
      width_(model.config.width),
      own_width_(model.drafter->config.width),
      head_(*model.drafter->head),
      blocks_(model.drafter->blocks()),
      state_(width_) {}

Status DraftStack::allocate(api::ExecutorLimits limits, std::span<const Needs> needs, std::span<const Step> steps) {
  for (const Step& step : steps) steps_.push_back({backend_, buffers_, step.kv, step.state, step.is_last_to_store});
  stores_kv_ = std::ranges::any_of(needs, &Needs::stores_kv);
  const int rows = stores_kv_ ? limits.step_tokens : limits.step_outputs;
  MISER_ASSIGN(buffers_, Buffers::create(backend_, own_width_, needs, rows));
  MISER_ASSIGN(model_states_, backend_.create_buffer(rows, width_));
  embedded_.residual = buffers_.projected.first(width_);
  input_states_ = buffers_.projected.columns(width_, width_);
  sampled_.reserve(limits.step_outputs);
  drafted_.reserve(limits.step_outputs);
  plan_.sequences.reserve(rows);
  next_tokens_.reserve(rows);
  return head_.allocate(backend_, limits);
}

// If the drafter stores keys and values, it is the last to do so, and the model's step has kept all of its rows.
void DraftStack::keep_hidden_states(compute::Buffer residual) {
  sampled_.clear();
  drafted_.clear();
  backend_.rms_norm(residual, final_norm_, model_states_);
  if (!stores_kv_) return;
  backend_.rms_norm(residual, final_norm_, input_states_);
  backend_.keep_output_rows({residual});
}

void DraftStack::follow(const api::StepPlan& plan, const api::StepResult& result) {
  for (int rows = 0; const api::SequenceStep& sequence : plan.sequences) {
    rows += stores_kv_ ? sequence.rows() : sequence.outputs;
    const auto end = static_cast<int>(sequence.tokens.size());
    if (sequence.outputs > 0) sampled_.push_back({sequence.id, end - sequence.outputs, end, rows - sequence.outputs});
  }
  if (stores_kv_) store(plan, result);
}

// An output row is paired with its sample, which is the real next token even where a draft token was wrong.
void DraftStack::store(const api::StepPlan& plan, const api::StepResult& result) {
  next_tokens_.clear();
  for (auto sample = result.outputs.begin(); const api::SequenceStep& sequence : plan.sequences) {
    const auto end = static_cast<int>(sequence.tokens.size());
    for (int next = sequence.computed + 1; next <= end - sequence.outputs; ++next)
      next_tokens_.push_back(next < end ? sequence.tokens[next] : sequence.next);
    for (int i = 0; i < sequence.outputs; ++i) {
      const api::TokenId token = (sample++)->chosen.token;
      next_tokens_.push_back(token == api::Sampled::kFailed ? 0 : token);
    }
  }
  plan_.sequences.assign(1, {.tokens = next_tokens_});
  embed(plan_);

  // Without outputs, the layer stops once it has stored its keys and values.
  plan_.sequences = plan.sequences;
  for (api::SequenceStep& sequence : plan_.sequences) sequence.outputs = 0;
  run_layers();
}

int DraftStack::Rows::find(std::span<const Rows> all, api::SequenceId id, int position) {
  const auto own = std::ranges::find(all, id, &Rows::id);
  return own != all.end() && position >= own->first && position < own->end ? own->row + position - own->first : -1;
}

int DraftStack::reach(const api::SequenceStep& sequence) const {
  if (Rows::find(sampled_, sequence.id, sequence.computed - 1) < 0) return 0;
  if (!stores_kv_) return api::kMaxDraftTokens;
  // The sequence gets its next page only when the model's step is planned.
  const int paged = static_cast<int>(sequence.pages[0].size()) * api::kPageTokens;
  return std::min(paged - (sequence.computed - 1), api::kMaxDraftTokens);
}

// A token is embedded and sampled at its real position, so that its draw is the one that the model will make. Only the
// layers stand elsewhere.
void DraftStack::draft(const api::StepPlan& plan, api::StepResult& result) {
  gather_states(plan);
  const auto stand_at = [&](const auto& position_of) {
    plan_.sequences = plan.sequences;
    for (api::SequenceStep& sequence : plan_.sequences) {
      sequence.computed = position_of(sequence.computed, static_cast<int>(sequence.tokens.size()) - 1);
      sequence.tokens = sequence.tokens.first(sequence.computed + 1);
    }
  };
  const auto real_position = [](int /*last_own*/, int last) { return last; };
  stand_at(real_position);
  embed(plan_);
  stand_at([&](int last_own, int last) { return stores_kv_ ? last - 1 : last_own; });
  run_layers();
  stand_at(real_position);
  backend_.begin(plan_);
  head_.run(steps_.back());
  backend_.finish(result);
}

void DraftStack::gather_states(const api::StepPlan& plan) {
  for (int row = 0; const api::SequenceStep& sequence : plan.sequences) {
    MISER_CHECK(sequence.outputs == 1 && sequence.rows() <= reach(sequence));
    const bool is_first = sequence.rows() == 1;
    const int from = Rows::find(is_first ? sampled_ : drafted_, sequence.id, sequence.computed + sequence.rows() - 2);
    MISER_CHECK(from >= 0);
    backend_.read_row(is_first ? model_states_ : head_.hidden_states(buffers_), from, state_);
    backend_.write_row(input_states_, row++, state_);
  }
  drafted_.clear();
  for (const api::SequenceStep& sequence : plan.sequences) {
    const auto end = static_cast<int>(sequence.tokens.size());
    drafted_.push_back({sequence.id, end - 1, end, static_cast<int>(drafted_.size())});
  }
}

void DraftStack::embed(const api::StepPlan& plan) {
  backend_.begin(plan);
  embedding_.run({backend_, embedded_});
  backend_.finish(no_result_);
}

// On plan_, all but the head.
void DraftStack::run_layers() {
  backend_.begin(plan_);
  for (size_t i = 0; i + 1 < blocks_.size(); ++i) blocks_[i]->run(steps_[i]);
  backend_.finish(no_result_);
}

}  // namespace miser::model
