#pragma once

#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "core/run/timing.h"
#include "loop/measure/plan.h"
#include "loop/measure/recorder.h"
#include "loop/measure/workload/workload.h"

// Sends the phases of a run: a load, a sweep of loads, or a series of single requests such as the cold ones and the
// probes that tell causes apart.
namespace miser::measure {

// Sees each record as its reply ends; false ends the sending.
using KeepSending = std::function<bool(const run::Record&)>;

// Sends one load as a phase, and waits for every reply. The load is not a sweep, and has passed through with_length().
// `number` distinguishes it from the run's other loads. Returns as Recorder::end() does.
run::Phase* send_load(Recorder& recorder, const Workload& workload, const Load& load, int number = 0,
                      const KeepSending& keep_sending = {});

struct Series {
  run::Phase phase;
  std::vector<Turn> turns;
  size_t fewest = 1;    // on a slow endpoint, the rest are left out
  double pause_ms = 0;  // before each
};

Series cold_series(const Plan& plan, const Workload& workload);

// Workload::calibration_calls().
Series calibration_series(const Workload& workload);

// "short", "lengths", "replies" and "alone", which go before the load. `context` is the most tokens that the endpoint
// takes. A stream shows what each token of a reply costs, so "replies" is only for generated text that comes whole.
std::vector<Series> probe_series(const Workload& workload, std::optional<int> context, bool whole_replies);

// The short probes again, which show whether the endpoint itself has changed meanwhile.
Series after_load_series(const Workload& workload);

Series idle_series(const Plan& plan, const Workload& workload);

void send_series(Recorder& recorder, const Series& series);

// The search for the highest rate that meets a target.

inline constexpr size_t kMaxSweepSteps = 12;  // besides Load::sweep_rates
inline constexpr double kSweepResolution = 1.1;

struct TestedRate {
  double rate = 0;
  bool met = false;
  bool easy = false;  // hardly slower than on the idle endpoint
};

// The next rate to try: higher until one misses, lower until one meets, and then bisecting. Nothing once the two are
// within kSweepResolution, or when the rate is an eighth of the first and requests hardly overlap.
std::optional<double> next_rate(std::span<const TestedRate> tested);

// A queue that is fed 2% faster than it is served makes the wait grow by 2% of the time that passes.
inline constexpr double kLeastGrowth = 0.02;

// Whether latency rose all through the phase, so that a longer one would have been slower still.
bool queue_is_growing(const run::Records& records);

// Sends the steps, and makes the highest that met the target, or else the lowest, the run's main phase. `request_ms` is
// what one request takes on the idle endpoint.
void sweep(Recorder& recorder, const Workload& workload, const Plan& plan, double request_ms, const Watcher& watcher);

}  // namespace miser::measure
