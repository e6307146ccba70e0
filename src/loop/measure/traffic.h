#pragma once

#include <functional>

#include "loop/measure/plan.h"
#include "loop/measure/recorder.h"
#include "loop/measure/workload/workload.h"

namespace miser::measure {

// Sees each record as its reply ends; false ends the sending.
using GoOn = std::function<bool(const run::Record&)>;

// Sends one load, which is no sweep and has its length, as a phase, and waits for every reply. `number` tells it from
// the run's other loads. Returns as Recorder::end() does.
run::Phase* send_load(Recorder& recorder, const Workload& workload, const Load& load, int number = 0,
                      const GoOn& go_on = {});

}  // namespace miser::measure
