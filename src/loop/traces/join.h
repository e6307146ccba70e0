#pragma once

#include "core/run/run.h"
#include "core/run/timing.h"
#include "loop/traces/trace.h"

// Joins an application's traces to the requests that `measure` sent, by the ids in their traceparent headers.
namespace miser::traces {

// The requests whose traces do not tell their whole story.
struct Gaps {
  run::Records untraced;
  run::Records repeated;   // they reached the application more than once
  run::Records uncovered;  // their root span has no call to a model, and took less than half of their time
};

// Gives a caller to the trace of each request that succeeded or failed, and marks all traces but those of `phase` as
// bystanders. The two clocks need not agree. The gaps are of that phase.
Gaps join(const run::Run& run, int phase, TraceSet& set);

}  // namespace miser::traces
