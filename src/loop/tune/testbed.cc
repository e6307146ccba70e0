#include "loop/tune/testbed.h"

#include <algorithm>
#include <cmath>

#include "core/run/statistics.h"
#include "core/run/usage.h"

namespace miser::tune {
namespace {

// Failing too often counts as being 20 times too slow, and more with every failure.
constexpr double kFailingDistance = 3;
constexpr double kDistanceOfAllFailing = 10;
constexpr double kHeadroomWeight = 0.1;

}  // namespace

measure::Load Slice::applied_to(measure::Load load) const {
  load.requests = requests;
  if (pace == 0) return {.requests = requests};
  load.concurrency = std::max(1, static_cast<int>(std::lround(load.concurrency * pace)));
  load.rate *= pace;
  if (load.ramp_to) *load.ramp_to *= pace;
  load.time_scale /= pace;
  return load;
}

std::optional<double> SloScore::figure(std::string_view limit) const {
  for (const run::LimitVerdict& each : verdict.limits) {
    if (each.limit.name() == limit) return each.observed ? std::optional(each.observed->value) : std::nullopt;
  }
  return verdict.error_rate;
}

bool SloScore::clearly_missed() const {
  const auto is_clear = [](const run::LimitVerdict& each) {
    const auto over = static_cast<size_t>(std::lround(each.missed_share * static_cast<double>(each.values)));
    return each.met == false && run::is_clearly_over(over, each.values, each.limit.percentile);
  };
  return refused > 0 || !verdict.errors_met || std::ranges::any_of(verdict.limits, is_clear);
}

SloScore score_of(const run::Run& run, const run::Slo& slo) {
  const run::Records records = run::records_of(run, run.main_phase);
  SloScore score{.verdict = run::judge(records, slo)};
  score.within = (score.verdict.met ? score.verdict : run::judge(records, slo.tentatively())).met == true;
  score.refused = static_cast<int>(std::ranges::count(records, run::Outcome::refused, &run::Record::outcome));
  if (const auto rates = run::throughput_of(run.phases[static_cast<size_t>(run.main_phase)], records, slo)) {
    score.goodput = rates->goodput_rps;
  }
  if (!score.verdict.errors_met || score.refused > 0) {
    score.distance = kFailingDistance + kDistanceOfAllFailing * score.verdict.error_rate.value_or(0);
  }
  for (const run::LimitVerdict& each : score.verdict.limits) {
    const double excess = std::log(std::max(each.observed ? each.observed->value / each.limit.ms : 1, 0.01));
    score.distance += std::max(excess, 0.0) + std::max(each.missed_share - (1 - each.limit.percentile / 100), 0.0);
    score.rank += kHeadroomWeight * std::min(excess, 0.0);
  }
  score.rank += score.distance;
  return score;
}

}  // namespace miser::tune
