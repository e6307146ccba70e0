#pragma once

#include "cli/tune_site.h"
#include "loop/measure/client/target.h"

// A tuning of an endpoint that is not ours: what is tried is a gateway in front of it.
namespace miser::cli {

// Those that only such a tuning reads.
std::vector<const base::Setting*> remote_tuning_settings();

// Asks the first of the URLs, which are replicas, what it is. `path` is a config of `miser edge`, or empty.
Result<Start> remote_start(const std::vector<std::string>& urls, const base::Settings& settings,
                           const std::string& path);

}  // namespace miser::cli
