#pragma once

#include "cli/command.h"
#include "core/base/config_file.h"
#include "loop/tune/site.h"

// The server that `miser tune` starts from, and the servers that it tries.
namespace miser::cli {

// Those of `miser serve` that decide how fast it is and what it answers.
std::vector<const base::Setting*> tunable_settings();

struct Start {
  std::string_view command = "serve";  // that takes the config
  tune::Site site;                     // without `describe`
  tune::Config config;
  std::vector<std::string> other_models;   // each under the first one's name
  std::vector<base::ConfigEntry> entries;  // the config as a file, with the settings that tuning has no use for

  // Of a gateway.
  std::optional<run::Endpoint> upstream;
  std::vector<std::string> small_upstreams;  // the pool "small"
};

tune::Site local_site(bool of_onnx = false);  // without `describe`

// Gives `start` a value for each setting of its site's space, and its entries, from the file at `path`, which may be
// empty, and from flags and variables. A flag that is tunable but not among `flags` is an error. `slo` is the server's
// own, so only the file gives it.
Status fill_start(const Command& command, const std::vector<const base::Setting*>& flags,
                  const base::Settings& settings, const std::string& path, Start& start);

// Downloads the models that are missing.
Result<Start> local_start(std::vector<std::string> models, const base::Settings& settings, const std::string& path);

}  // namespace miser::cli
