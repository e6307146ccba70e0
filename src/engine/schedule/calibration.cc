#include "engine/schedule/calibration.h"

#include <algorithm>
#include <random>
#include <vector>

#include "engine/schedule/page_pool.h"

namespace miser::schedule {
namespace {

struct Trial {
  int depth;
  int rows;
  int outputs;
};

// Every entry of the page table is the first page. So a step can attend to a long past without reading a prompt first.
constexpr Trial kTrials[] = {{0, 1, 1}, {0, 1, 1}, {0, 32, 1}, {0, 1, 1},    {0, 2, 2},
                             {0, 4, 4}, {0, 8, 8}, {0, 16, 1}, {1024, 16, 1}};

}  // namespace

std::optional<StepCost> warm_up(api::Executor& executor, WarmUp depth, const std::function<base::TimePoint()>& clock) {
  const api::ExecutorLimits& limits = executor.limits();
  const std::span trials = std::span(kTrials).first(depth == WarmUp::calibrate ? std::size(kTrials) : 1);
  std::vector<api::TokenId> tokens(trials.back().depth + api::kPageTokens);
  // Equal tokens would all go to the same experts.
  if (limits.expert_share > 0)
    std::ranges::generate(tokens, [&, random = std::minstd_rand()]() mutable { return random() % limits.vocabulary; });
  const std::vector<api::PageId> pages(pages_for(std::ssize(tokens)));
  const api::Sampling sampling;
  api::StepResult result;
  StepCost cost(limits.expert_share);
  int written = 0;
  for (const Trial& trial : trials) {
    const int rows = std::min({trial.rows, limits.step_tokens, limits.context});
    const int from = written < api::kPageTokens ? 0 : std::min(trial.depth, limits.context - rows);
    api::StepPlan plan;
    plan.sequences.push_back({.tokens = std::span(tokens).first(from + rows),
                              .computed = from,
                              .outputs = std::min({trial.outputs, rows, limits.step_outputs}),
                              .sampling = &sampling,
                              .pages = {pages, pages}});
    const base::TimePoint start = clock();
    executor.run(plan, result);
    // The very first step pays for page faults, so it counts only if there is no other.
    if (written > 0 || trials.size() == 1) cost.observe(StepShape::of(plan), clock() - start);
    if (written == 0 && result.outputs[0].chosen.token == api::Sampled::kFailed) return std::nullopt;
    written = std::max(written, rows);
  }
  return cost;
}

}  // namespace miser::schedule
