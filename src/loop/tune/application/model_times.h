#pragma once

#include <vector>

#include "core/run/run.h"

namespace miser::tune {

// Gives each request of an application's run the tokens and the times of the model calls that it made, as if the
// application had stated them. The rest of its wait for the first chunk becomes the stage "application". Isolate can
// then tell the two apart. The calls' times are `offset_ms` ahead of the run's.
void add_model_times(std::vector<run::Record> calls, double offset_ms, run::Run& run);

// A percentile of the time that the application's own stages took before the first chunk.
run::Ms own_time(const run::Run& run, double percentile);

}  // namespace miser::tune
