#include "loop/tune/search/capacity.h"

#include <algorithm>
#include <cmath>

#include "core/run/summary.h"
#include "loop/measure/sweep.h"
#include "loop/tune/search/standing.h"

namespace miser::tune {
namespace {

constexpr int64_t kSimulatedRequests = 200;  // a short run forgives a queue that a long one would not
constexpr double kLowestPace = 1.0 / 4096;
constexpr int kHalvings = 5;
constexpr double kRelaxedBy = 2;
constexpr int kRealTries = 3;
constexpr double kStepDown = 0.8;

bool holds(const run::Run& run, const run::Slo& slo) {
  return standing_of(run, slo).met() && !measure::queue_is_growing(run::records_of(run, run.main_phase));
}

double two_digits_up(double value) {
  const double unit = std::pow(10, std::floor(std::log10(value)) - 1);
  return std::ceil(value / unit) * unit;
}

// The highest pace below 1 that holds; 0 if none does.
Result<double> highest_pace(Bench& bench, const Trial& current, const run::Slo& slo) {
  Slice slice = {current.slice.skip, std::max(current.slice.requests, kSimulatedRequests)};
  double held = 0;
  double missed = 1;
  for (int halvings = 0; halvings < kHalvings && missed > kLowestPace; halvings += held > 0 ? 1 : 0) {
    slice.pace = (held + missed) / 2;
    MISER_ASSIGN(const run::Run run, bench.simulate(current.config, slice, current));
    (holds(run, slo) ? held : missed) = slice.pace;
  }
  return held;
}

void describe_load(const run::Run& run, const Trial& current, double pace, Capacity& capacity) {
  const run::Summary summary = run::summarize(run);
  const run::Phase& held = run.phases[static_cast<size_t>(run.main_phase)];
  const run::Phase& whole = current.run->phases[static_cast<size_t>(current.run->main_phase)];
  capacity.rate = held.rate.value_or(summary.throughput.value_or(run::Throughput()).requests_per_s);
  capacity.clients = held.concurrency;
  if (held.concurrency && whole.concurrency) pace = static_cast<double>(*held.concurrency) / *whole.concurrency;
  capacity.replicas = static_cast<int>(std::ceil(1 / pace - 1e-9));
  capacity.prompt_tokens = summary.prompt_length.actual.value_or(0);
  capacity.output_tokens = summary.output_length.actual.value_or(0);
}

}  // namespace

Result<std::optional<Capacity>> plan_capacity(Bench& bench, const Trial& current, const run::Slo& slo,
                                              const TryForReal& try_for_real) {
  Capacity capacity{.slo = slo};
  const Slice one_by_one = {current.slice.skip, std::max(current.slice.requests, kSimulatedRequests), 0};
  MISER_ASSIGN(const run::Run lone, bench.simulate(current.config, one_by_one, current));
  const Standing alone = standing_of(lone, slo);
  MISER_ASSIGN(double pace, alone.met() ? highest_pace(bench, current, slo) : 0.0);
  if (pace == 0) {
    capacity.alone = alone.verdict;
    for (size_t i = 0; i < slo.limits.size(); ++i) {
      const std::optional<run::Estimate>& observed = capacity.alone->limits[i].observed;
      if (observed) capacity.slo.limits[i].ms = std::max(slo.limits[i].ms, two_digits_up(kRelaxedBy * observed->value));
    }
    if (holds(*current.run, capacity.slo)) {
      describe_load(*current.run, current, 1, capacity);
      capacity.confirmed = current;
      return capacity;
    }
    MISER_ASSIGN(pace, highest_pace(bench, current, capacity.slo));
    if (pace == 0) return std::nullopt;
  }

  Slice slice = {current.slice.skip, current.slice.requests, pace};
  for (int tries = 0; tries < kRealTries; ++tries, slice.pace *= kStepDown) {
    MISER_ASSIGN(const std::optional<Trial> trial, try_for_real(slice));
    if (!trial) break;
    if (!holds(*trial->run, capacity.slo)) continue;
    describe_load(*trial->run, current, slice.pace, capacity);
    capacity.confirmed = trial;
    return capacity;
  }
  MISER_ASSIGN(const run::Run run, bench.simulate(current.config, slice, current));
  describe_load(run, current, slice.pace, capacity);
  return capacity;
}

}  // namespace miser::tune
