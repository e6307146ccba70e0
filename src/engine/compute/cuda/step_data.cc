#include "engine/compute/cuda/step_data.h"

#include <algorithm>
#include <cstring>

#include "engine/compute/random.h"

namespace miser::compute::cuda {
namespace {

constexpr int kAlignment = 8;

}  // namespace

Status StepData::reserve(int rows, int64_t more) {
  shared_.reserve(rows);
  rows_.reserve(rows);
  tiles_.reserve(rows);
  draws_.reserve(rows);
  const auto bytes = static_cast<int64_t>(
      sizeof(StepHead) + rows * (sizeof(Draw) + 2 * (sizeof(StepRow) + kTileKinds * sizeof(RowTile))) + more);
  MISER_TRY(head_.reserve(sizeof(StepHead)));
  MISER_TRY(on_device_.reserve(bytes));
  return pinned_.reserve(bytes);
}

Status StepData::write(const api::StepPlan& plan, int vocabulary) {
  vocabulary_ = vocabulary;
  lay_out(plan);
  if (used_ <= pinned_.size()) return {};
  MISER_TRY(reserve(0, 2 * used_));
  lay_out(plan);
  return {};
}

Status StepData::send(const Gpu& device) const {
  MISER_CUDA(cudaMemcpyAsync(head_.data(), pinned_.data(), sizeof(StepHead), cudaMemcpyHostToDevice, device.stream()));
  MISER_CUDA(cudaMemcpyAsync(on_device_.data(), pinned_.data(), used_, cudaMemcpyHostToDevice, device.stream()));
  return {};
}

void StepData::lay_out(const api::StepPlan& plan) {
  used_ = sizeof(StepHead);
  shared_.clear();
  for (const api::SequenceStep& sequence : plan.sequences) shared_.push_back(put_sequence(sequence));
  const StepHead head = {put_rows(plan, false), put_rows(plan, true), put_draws(plan)};
  if (used_ <= pinned_.size()) *pinned_.data<StepHead>() = head;
}

template <class T>
List<T> StepData::put(std::span<const T> values) {
  const int64_t at = padded(used_, kAlignment);
  used_ = at + static_cast<int64_t>(values.size_bytes());
  if (values.empty() || used_ > pinned_.size()) return {};
  std::memcpy(pinned_.data() + at, values.data(), values.size_bytes());
  return {reinterpret_cast<const T*>(on_device_.data() + at), static_cast<int>(values.size())};
}

StepData::Shared StepData::put_sequence(const api::SequenceStep& sequence) {
  Shared shared = {};
  for (int group = 0; group < api::kMaxPageGroups; ++group) {
    const auto pages = sequence.pages[group];
    shared.row.pages[group] =
        put(pages.first(std::min(pages.size(), parts_of(sequence.tokens.size(), api::kPageTokens)))).data;
  }
  if (sequence.outputs == 0) return shared;
  const api::Sampling& own = *sequence.sampling;
  const bool penalises = own.repetition_penalty != 1 || own.presence_penalty != 0 || own.frequency_penalty != 0;
  shared.draw = {.temperature = own.temperature,
                 .top_p = own.top_p,
                 .min_p = own.min_p,
                 .repetition_penalty = own.repetition_penalty,
                 .presence_penalty = own.presence_penalty,
                 .frequency_penalty = own.frequency_penalty,
                 .top_k = own.top_k,
                 .top_logprobs = own.top_logprobs,
                 .prompt_tokens = sequence.prompt_tokens,
                 .history = put(sequence.tokens.first(penalises ? sequence.tokens.size() : 0)),
                 .biases = put(std::span(own.logit_bias)),
                 .banned = put(std::span(own.banned))};
  return shared;
}

RowSet StepData::put_rows(const api::StepPlan& plan, bool outputs_only) {
  const auto count_of = [&](const api::SequenceStep& sequence) {
    return outputs_only ? sequence.outputs : sequence.rows();
  };
  rows_.clear();
  for (int index = 0, source = 0; const api::SequenceStep& sequence : plan.sequences) {
    StepRow row = shared_[index++].row;
    for (int i = sequence.rows() - count_of(sequence); i < sequence.rows(); ++i) {
      row.position = sequence.computed + i;
      row.token = sequence.tokens[row.position];
      row.source = source + i;
      rows_.push_back(row);
    }
    source += sequence.rows();
  }
  RowSet set = {.rows = put<StepRow>(rows_).data, .count = static_cast<int>(rows_.size())};
  for (int kind = 0; kind < kTileKinds; ++kind) {
    tiles_.clear();
    for (int first = 0; const api::SequenceStep& sequence : plan.sequences) {
      const int count = count_of(sequence);
      for (int i = 0; i < count; i += 1 << kind) tiles_.push_back({first + i, std::min(1 << kind, count - i)});
      first += count;
    }
    set.tiles[kind] = put<RowTile>(tiles_).data;
    set.tile_counts[kind] = static_cast<int>(tiles_.size());
  }
  return set;
}

const Draw* StepData::put_draws(const api::StepPlan& plan) {
  draws_.clear();
  for (int index = 0; const api::SequenceStep& sequence : plan.sequences) {
    const Draw& shared = shared_[index++].draw;
    for (int i = 0; i < sequence.outputs; ++i) {
      const int seen = static_cast<int>(sequence.tokens.size()) - sequence.outputs + i + 1;
      if (i < std::ssize(sequence.given)) {
        draws_.push_back({.top_logprobs = sequence.sampling->prompt_logprobs, .given = sequence.given[i]});
        continue;
      }
      Draw& draw = draws_.emplace_back(shared);
      draw.uniform = static_cast<float>(uniform_draw(*sequence.sampling, seen));
      const int end = std::min(shared.history.size, seen);
      const int skipped = std::max(0, end - sequence.sampling->penalty_window);
      if (shared.history.data != nullptr) draw.history = {shared.history.data + skipped, end - skipped};
      draw.prompt_tokens -= skipped;
      if (!sequence.masks.empty() && sequence.masks[i] != nullptr)
        draw.mask = put(std::span(sequence.masks[i], parts_of(vocabulary_, 64))).data;
    }
  }
  return put<Draw>(draws_).data;
}

}  // namespace miser::compute::cuda
