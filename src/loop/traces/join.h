#pragma once

#include <vector>

#include "core/run/run.h"
#include "loop/traces/trace.h"

// Joins an application's traces to the requests that `measure` sent, by the ids in their traceparent headers.
namespace miser::traces {

// Gives a caller to the trace of each request that succeeded or failed, and marks all traces but those of `phase` as
// bystanders. The two clocks need not agree. Returns the phase's requests that have no trace.
std::vector<const run::Record*> join(const run::Run& run, int phase, TraceSet& set);

}  // namespace miser::traces
