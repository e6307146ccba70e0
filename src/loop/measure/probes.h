#pragma once

#include <functional>
#include <string>
#include <vector>

#include "loop/measure/plan.h"
#include "loop/measure/recorder.h"
#include "loop/measure/workload/workload.h"

// The phases that send one request at a time: the cold requests, and the probes that tell causes apart.
namespace miser::measure {

struct Series {
  run::Phase phase;
  std::vector<Turn> turns;
  size_t fewest = 1;    // on a slow endpoint, the rest are left out
  double pause_ms = 0;  // before each
};

Series cold_series(const Plan& plan, const Workload& workload);

// Workload::calibration_calls().
Series calibration_series(const Workload& workload);

// "short", "lengths" and "alone", which go before the load. `context` is the most tokens that the endpoint takes.
std::vector<Series> probe_series(const Workload& workload, std::optional<int> context);

Series idle_series(const Plan& plan, const Workload& workload);

void send_series(Recorder& recorder, const Series& series);

}  // namespace miser::measure
