#pragma once

#include "app/common_settings.h"
#include "core/base/config_file.h"
#include "loop/measure/client/target.h"
#include "loop/tune/deployment.h"

// The server that `miser tune` starts from, and the servers that it tries.
namespace miser::tune {

// Those of `miser serve` that decide how fast it is and what it answers.
SettingList tunable_settings();

struct Start {
  std::string_view command = "serve";  // that takes the config
  app::ConfigKeys keys;                // of that command
  ServerFactory factory;               // without `describe`
  Config config;
  std::vector<std::string> other_models;   // each under the first one's name
  std::vector<base::ConfigEntry> entries;  // the config as a file, with the settings that tuning has no use for

  // Of a gateway.
  std::optional<run::Endpoint> upstream;
  std::vector<std::string> small_upstreams;  // the pool "small"
};

ServerFactory local_factory(bool of_onnx = false);  // without `describe`

// Gives `start` a value for each setting of its factory's space, and its entries, from the file at `path`, which may be
// empty, and from flags and variables. A flag that is tunable but not among `flags` is an error. `slo` is the server's
// own, so only the file gives it.
Status fill_start(const SettingList& flags, const Settings& settings, const std::string& path, Start& start);

// Downloads the models that are missing.
Result<Start> local_start(std::vector<std::string> models, const Settings& settings, const std::string& path,
                          const app::ConfigKeys& keys);

// The port at which an application calls its model: that of --port, of the starting config, or the default. It becomes
// one of the entries.
int settle_port(const Settings& settings, Start& start);

// Those that only the tuning of a gateway reads.
SettingList remote_tuning_settings();

// Asks the first of the URLs, which are replicas, what it is. `path` is a config of `miser edge`, or empty.
Result<Start> remote_start(const std::vector<std::string>& urls, const Settings& settings, const std::string& path,
                           const app::ConfigKeys& keys);

}  // namespace miser::tune
