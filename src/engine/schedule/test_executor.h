#pragma once

#include <algorithm>
#include <cstdint>
#include <utility>
#include <vector>

#include "core/api/step.h"
#include "core/base/check.h"

namespace miser::schedule {

// A stand-in for a model, for tests only. Its pages hold token ids, and it samples from a hash of the context as read
// back through the page tables, so a wrong, shared or freed page changes the output. Its recurrent state is the
// list of tokens that it has taken in. An embedding row acts as the token that its first value names. A pooled vector
// holds the token that would be sampled, and the position of the second segment. A plan past its limits aborts.
class FakeExecutor : public api::Executor, private api::PageMemory {
 public:
  explicit FakeExecutor(api::ExecutorLimits limits) : limits_(std::move(limits)) {
    for (const api::PageGroup& group : limits_.page_groups) slots_.emplace_back(group.pages * api::kPageTokens, -1);
    states_.resize(limits_.states);
    snapshots_.resize(limits_.snapshots);
    limits_.page_memory = this;
  }

  const api::ExecutorLimits& limits() const override { return limits_; }

  void run(const api::StepPlan& plan, api::StepResult& result) override {
    // As in a real layer, all rows are stored before any is read.
    int rows = 0;
    for (const api::SequenceStep& step : plan.sequences) copy_pages(step);
    for (const api::SequenceStep& step : plan.sequences) {
      MISER_CHECK(step.rows() > 0 && step.outputs <= step.rows() && std::ssize(step.tokens) <= limits_.context);
      MISER_CHECK(!limits_.whole_sequences || (step.computed == 0 && step.outputs == 1));
      rows += step.rows();
      store(step);
    }
    result.outputs.clear();
    result.pooled.clear();
    for (const api::SequenceStep& step : plan.sequences) {
      const int end = static_cast<int>(step.tokens.size());
      const std::vector<api::TokenId> recalled = recur(step);
      const auto stored = [&](int group, int position) {
        return group == groups() ? recalled[position] : slot(step, group, position);
      };
      if (!limits_.generates()) {
        if (step.outputs == 0) continue;
        result.pooled.push_back(static_cast<float>(sample(end, {}, stored).chosen.token));
        result.pooled.push_back(static_cast<float>(std::min(step.second_segment, end)));
        continue;
      }
      for (int known = end - step.outputs + 1; known <= end; ++known) {
        result.outputs.push_back(sample(known, *step.sampling, stored));
        // A given token's rank shows what would have been sampled there, and so whether the pages were right.
        if (const size_t output = known + step.outputs - end - 1; output < step.given.size())
          result.outputs.back().rank = std::exchange(result.outputs.back().chosen.token, step.given[output]);
      }
    }
    MISER_CHECK(rows > 0 && rows <= limits_.step_tokens && std::ssize(result.outputs) <= limits_.step_outputs);
    MISER_CHECK(std::ssize(result.pooled) <= int64_t{limits_.step_outputs} * limits_.pooled_size);
  }

  // What run() samples after `tokens` if the pages are right.
  api::TokenId next_token(std::span<const api::TokenId> tokens, const api::Sampling& sampling) const {
    const auto given = [&](int, int position) { return tokens[position]; };
    return sample(static_cast<int>(tokens.size()), sampling, given).chosen.token;
  }

 private:
  int groups() const { return static_cast<int>(slots_.size()); }

  // A snapshot is padded to the context with -1.
  int64_t page_bytes(int group) const override {
    return int64_t{sizeof(api::TokenId)} * (group == api::kSnapshots ? limits_.context : api::kPageTokens);
  }

  void export_page(int group, api::PageId id, std::span<std::byte> bytes) override {
    const std::span tokens = group == api::kSnapshots ? snapshots_.at(static_cast<size_t>(id)) : page(group, id);
    std::fill(std::ranges::copy(std::as_bytes(tokens), bytes.begin()).out, bytes.end(), std::byte{0xff});
  }

  void import_page(int group, api::PageId id, std::span<const std::byte> bytes) override {
    std::vector<api::TokenId> tokens(bytes.size() / sizeof(api::TokenId));
    std::ranges::copy(bytes, std::as_writable_bytes(std::span(tokens)).begin());
    if (group != api::kSnapshots) return void(std::ranges::copy(tokens, page(group, id).begin()));
    std::erase(tokens, -1);
    snapshots_.at(static_cast<size_t>(id)) = tokens;
  }

  int first_attended(int group, int position) const {
    const int window = group == groups() ? 0 : limits_.page_groups[group].window;
    return window == 0 ? 0 : std::max(0, position + 1 - window);
  }

  api::TokenId& slot(const api::SequenceStep& step, int group, int position) {
    MISER_CHECK(position / api::kPageTokens < std::ssize(step.pages[group]));
    const int page = static_cast<int>(step.pages[group][position / api::kPageTokens]);
    MISER_CHECK(page >= 0 && page < limits_.page_groups[group].pages);
    return slots_[group][page * api::kPageTokens + position % api::kPageTokens];
  }

  api::TokenId input(const api::SequenceStep& step, int position) const {
    for (const api::EmbeddingRows& rows : step.embeddings) {
      if (position >= rows.first && position < rows.first + rows.count)
        return static_cast<api::TokenId>(rows.values[static_cast<size_t>(position - rows.first) * limits_.hidden_size]);
    }
    return step.tokens[position];
  }

  std::span<api::TokenId> page(int group, api::PageId id) {
    return std::span(slots_[group]).subspan(static_cast<size_t>(id) * api::kPageTokens, api::kPageTokens);
  }

  void copy_pages(const api::SequenceStep& step) {
    for (int group = 0; group < groups(); ++group) {
      if (step.copied[group] == api::PageId::none) continue;
      const api::PageId own = step.pages[group][step.computed / api::kPageTokens];
      std::ranges::copy(page(group, step.copied[group]), page(group, own).begin());
    }
  }

  void store(const api::SequenceStep& step) {
    for (int group = 0; group < groups(); ++group) {
      // The step's first row looks back furthest, and no sample need depend on it.
      const int oldest = first_attended(group, step.computed);
      MISER_CHECK(oldest == step.computed || slot(step, group, oldest) == input(step, oldest));
      for (int position = step.computed; position < std::ssize(step.tokens); ++position) {
        slot(step, group, position) = input(step, position);
      }
    }
  }

  // The tokens as the recurrent layers see them. They count as one more group, and so does a whole sequence.
  std::vector<api::TokenId> recur(const api::SequenceStep& step) {
    if (limits_.whole_sequences) return {step.tokens.begin(), step.tokens.end()};
    if (states_.empty()) return {};
    const auto& [index, origin, replayed, drafted, saves] = step.state;
    MISER_CHECK(drafted <= api::kMaxDraftTokens);
    auto& [taken, waiting] = states_.at(index);
    if (origin != api::PageId::none) taken = snapshots_.at(static_cast<size_t>(origin));
    if (step.computed == 0) taken.clear();
    waiting.resize(replayed, -1);
    std::vector<api::TokenId> seen = taken;
    seen.insert(seen.end(), waiting.begin(), waiting.end());
    seen.insert(seen.end(), step.tokens.begin() + step.computed, step.tokens.end());
    seen.resize(step.tokens.size(), -1);
    for (const auto [id, position] : saves) {
      if (id == api::PageId::none) continue;
      MISER_CHECK(position > step.computed - replayed && position <= std::ssize(seen) - drafted);
      snapshots_.at(static_cast<size_t>(id)).assign(seen.begin(), seen.begin() + position);
    }
    taken.assign(seen.begin(), seen.end() - drafted);
    waiting.assign(seen.end() - drafted, seen.end());
    return seen;
  }

  template <class Read>
  api::Sampled sample(int known, const api::Sampling& sampling, const Read& read) const {
    constexpr uint64_t kOddMultiplier = 0x9e3779b97f4a7c15;
    uint64_t hash = (sampling.temperature > 0 ? sampling.seed : 0) * kOddMultiplier + known + sampling.position_offset;
    for (int group = 0; group < groups() + (states_.empty() && !limits_.whole_sequences ? 0 : 1); ++group) {
      for (int position = first_attended(group, known - 1); position < known; ++position) {
        hash = (hash ^ (hash >> 29) ^ static_cast<uint64_t>(read(group, position))) * kOddMultiplier;
      }
    }
    auto token = static_cast<api::TokenId>((hash >> 32) % limits_.vocabulary);
    while (std::ranges::count(sampling.banned, token) > 0) token = (token + 1) % limits_.vocabulary;

    // The runners-up are the ids that follow, each less likely by one nat.
    api::Sampled sampled{.chosen = {token, -1}, .top_count = std::max(0, sampling.top_logprobs), .top = {}};
    for (int rank = 0; rank < sampled.top_count; ++rank) {
      sampled.top[rank] = {(token + rank) % limits_.vocabulary, static_cast<float>(-1 - rank)};
    }
    return sampled;
  }

  api::ExecutorLimits limits_;
  std::vector<std::vector<api::TokenId>> slots_;                  // [group][page * kPageTokens + offset]
  std::vector<std::array<std::vector<api::TokenId>, 2>> states_;  // what is taken in, and the draft tokens after it
  std::vector<std::vector<api::TokenId>> snapshots_;
};

}  // namespace miser::schedule
