#pragma once

#include "loop/measure/watcher.h"
#include "loop/tune/sim/prompter.h"
#include "loop/tune/sim/replies.h"
#include "loop/tune/sim/step_times.h"

namespace miser::tune {

// What a simulation takes from real runs.
struct Likeness {
  Prompter& prompter;
  api::ExecutorLimits limits;  // the model's
  const StepTimes& times;
  const Replies& replies;
  double overhead_ms = 0;  // of a request, outside the engine
};

// The run that measure::measure() would make of this server, without the time that it would take. Draft models,
// timeouts and summaries of dropped turns are left out.
Result<run::Run> simulate(const Blueprint& blueprint, const Likeness& likeness, const measure::Plan& plan,
                          measure::Workload workload, const std::function<bool()>& stop = measure::Watcher().stop);

}  // namespace miser::tune
