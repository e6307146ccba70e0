#include "cli/tune_goal.h"

#include <algorithm>

#include "cli/measure_plan.h"
#include "loop/measure/schedule.h"

namespace miser::cli {
namespace {

constexpr double kTuningRunMs = 30'000;
constexpr int64_t kFewestTuningRequests = 20;
constexpr int64_t kMostTuningRequests = 200;

// At most half of a file, so that the rest stays unseen.
Result<int64_t> usual_requests(measure::Load load, const measure::Workload& workload) {
  load.requests.reset();
  load.duration = kTuningRunMs;
  MISER_ASSIGN(load, measure::with_length(load, workload));
  const int64_t timely =
      std::clamp(load.requests.value_or(2 * kFewestTuningRequests), kFewestTuningRequests, kMostTuningRequests);
  const int64_t half = std::max(workload.size().value_or(2 * timely) / 2, kFewestTuningRequests / 2);
  return std::max(std::min(timely, half), int64_t{4} * load.concurrency);
}

}  // namespace

Result<tune::Goal> goal_from(const base::Settings& settings, const measure::Plan& plan,
                             const measure::Workload& workload) {
  if (!plan.slo) return failure(ErrorKind::usage, "--slo is missing; give a target such as chat or ttft.p95=600ms");
  tune::Goal goal{.slo = *plan.slo,
                  .time_budget_ms = base::to_ms(settings.duration(kTimeBudget).value_or(base::Duration())),
                  .confirm_requests = settings.integer(kConfirmRequests)};
  if (settings.has(kMaxQualityLoss)) {
    MISER_ASSIGN(goal.max_quality_loss, share_from(settings, kMaxQualityLoss));
  }
  MISER_ASSIGN(goal.requests,
               settings.has(kTuningRequests) ? settings.integer(kTuningRequests) : usual_requests(plan.load, workload));
  if (!settings.typed(kConfirmRequests))
    goal.confirm_requests = std::max(goal.confirm_requests, int64_t{4} * plan.load.concurrency);
  if (goal.confirm_requests < plan.load.concurrency) {
    return failure(ErrorKind::usage, "--confirm-requests {} is too few for --concurrency {}", goal.confirm_requests,
                   plan.load.concurrency);
  }
  if (const auto size = workload.size()) goal.conversations = *size - workload.options().skip;
  return goal;
}

}  // namespace miser::cli
