#pragma once

#include <vector>

#include "core/run/run.h"
#include "core/run/slo.h"
#include "loop/isolate/diagnosis.h"
#include "loop/tune/testbed.h"

namespace miser::tune {

// Gives each request of an application's run the tokens and the times of the model calls that it made, as if the
// application had stated them. The rest of its wait for the first chunk becomes the stage "application". Isolate can
// then tell the two apart. The calls' times are `offset_ms` ahead of the run's. The result has the members that are of
// an application.
Activity add_model_times(std::vector<run::Record> calls, double offset_ms, run::Run& run);

// A percentile of the time that the application's own stages took before the first chunk.
run::Ms own_time(const run::Run& run, double percentile);

// The application's own time in the requests that decide the diagnosed limit. Where calls were matched by a guess, a
// wrong match passes for own time, so only the median counts.
double deciding_own_time(const Trial& trial, const isolate::Diagnosis& diagnosis, const run::Slo& slo);

// Whether the run misses the diagnosed limit because of the application's own stages.
bool own_time_explains(const Trial& trial, const isolate::Diagnosis& diagnosis, const run::Slo& slo);

// Whether it does so because the application streams to its user, but holds the model's tokens back.
bool holding_explains(const Trial& trial, const isolate::Diagnosis& diagnosis);

}  // namespace miser::tune
