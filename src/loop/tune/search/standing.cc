#include "loop/tune/search/standing.h"

#include <algorithm>
#include <cmath>

#include "core/run/usage.h"

namespace miser::tune {
namespace {

// Failing too often counts as being 20 times too slow, and more with every failure.
constexpr double kFailingDistance = 3;
constexpr double kDistanceOfAllFailing = 10;
constexpr double kHeadroomWeight = 0.1;

}  // namespace

std::optional<double> Standing::figure(std::string_view limit) const {
  for (const run::LimitVerdict& each : verdict.limits) {
    if (each.limit.name() == limit) return each.observed ? std::optional(each.observed->value) : std::nullopt;
  }
  return verdict.error_rate;
}

Standing standing_of(const run::Run& run, const run::Slo& slo) {
  const run::Records records = run::records_of(run, run.main_phase);
  Standing standing{.verdict = run::judge(records, slo)};
  standing.refused = static_cast<int>(std::ranges::count(records, run::Outcome::refused, &run::Record::outcome));
  if (const auto rates = run::throughput_of(run.phases[static_cast<size_t>(run.main_phase)], records, slo)) {
    standing.goodput = rates->goodput_rps;
  }
  if (!standing.verdict.errors_met || standing.refused > 0) {
    standing.distance = kFailingDistance + kDistanceOfAllFailing * standing.verdict.error_rate.value_or(0);
  }
  for (const run::LimitVerdict& each : standing.verdict.limits) {
    const double excess = std::log(std::max(each.observed ? each.observed->value / each.limit.ms : 1, 0.01));
    standing.distance += std::max(excess, 0.0) + std::max(each.missed_share - (1 - each.limit.percentile / 100), 0.0);
    standing.strain += kHeadroomWeight * std::min(excess, 0.0);
  }
  standing.strain += standing.distance;
  return standing;
}

}  // namespace miser::tune
