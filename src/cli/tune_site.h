#pragma once

#include "core/base/config_file.h"
#include "loop/tune/site.h"

// The server that `miser tune` starts from, and the servers that it tries.
namespace miser::cli {

// Those of `miser serve` that decide how fast it is and what it answers.
std::vector<const base::Setting*> tunable_settings();

struct Start {
  tune::Config config;
  std::vector<std::string> other_models;   // each under the first one's name
  std::vector<base::ConfigEntry> entries;  // the config as a file, with the settings that tuning has no use for
};

// From flags, variables and the file at `path`, which may be empty. `slo` is the server's own, so only the file gives
// it. Downloads the models that are missing.
Result<Start> start_from(std::vector<std::string> models, const base::Settings& settings, const std::string& path);

// Without `describe`.
tune::Site local_site();

}  // namespace miser::cli
