#pragma once

#include <algorithm>
#include <cstdint>
#include <utility>
#include <vector>

#include "core/api/step.h"
#include "core/base/check.h"

namespace miser::schedule {

// A stand-in for a model, for tests only. Its pages hold token ids, and it samples from a hash of the context as read
// back through the page tables, so a wrong, shared or freed page changes the output. A plan past its limits aborts.
class FakeExecutor : public api::Executor {
 public:
  explicit FakeExecutor(api::ExecutorLimits limits) : limits_(std::move(limits)) {
    for (const api::PageGroup& group : limits_.page_groups) slots_.emplace_back(group.pages * api::kPageTokens, -1);
  }

  const api::ExecutorLimits& limits() const override { return limits_; }

  void run(const api::StepPlan& plan, api::StepResult& result) override {
    // As in a real layer, all rows are stored before any is read.
    int rows = 0;
    for (const api::SequenceStep& step : plan.sequences) {
      MISER_CHECK(step.rows() > 0 && step.outputs <= step.rows() && std::ssize(step.tokens) <= limits_.context);
      rows += step.rows();
      store(step);
    }
    result.outputs.clear();
    for (const api::SequenceStep& step : plan.sequences) {
      const int end = static_cast<int>(step.tokens.size());
      const auto stored = [&](int group, int position) { return slot(step, group, position); };
      for (int known = end - step.outputs + 1; known <= end; ++known) {
        result.outputs.push_back(sample(known, *step.sampling, stored));
      }
    }
    MISER_CHECK(rows > 0 && rows <= limits_.step_tokens && std::ssize(result.outputs) <= limits_.step_outputs);
  }

  // What run() samples after `tokens` if the pages are right.
  api::TokenId next_token(std::span<const api::TokenId> tokens, const api::Sampling& sampling) const {
    const auto given = [&](int, int position) { return tokens[position]; };
    return sample(static_cast<int>(tokens.size()), sampling, given).chosen.token;
  }

 private:
  int groups() const { return static_cast<int>(slots_.size()); }

  int first_attended(int group, int position) const {
    const int window = limits_.page_groups[group].window;
    return window == 0 ? 0 : std::max(0, position + 1 - window);
  }

  api::TokenId& slot(const api::SequenceStep& step, int group, int position) {
    MISER_CHECK(position / api::kPageTokens < std::ssize(step.pages[group]));
    const int page = static_cast<int>(step.pages[group][position / api::kPageTokens]);
    MISER_CHECK(page >= 0 && page < limits_.page_groups[group].pages);
    return slots_[group][page * api::kPageTokens + position % api::kPageTokens];
  }

  void store(const api::SequenceStep& step) {
    for (int group = 0; group < groups(); ++group) {
      // The step's first row looks back furthest, and no sample need depend on it.
      const int oldest = first_attended(group, step.computed);
      MISER_CHECK(oldest == step.computed || slot(step, group, oldest) == step.tokens[oldest]);
      for (int position = step.computed; position < std::ssize(step.tokens); ++position) {
        slot(step, group, position) = step.tokens[position];
      }
    }
  }

  template <class Read>
  api::Sampled sample(int known, const api::Sampling& sampling, const Read& read) const {
    constexpr uint64_t kOddMultiplier = 0x9e3779b97f4a7c15;
    uint64_t hash = (sampling.temperature > 0 ? sampling.seed : 0) * kOddMultiplier + known;
    for (int group = 0; group < groups(); ++group) {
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
  std::vector<std::vector<api::TokenId>> slots_;  // [group][page * kPageTokens + offset]
};

}  // namespace miser::schedule
