#pragma once

#include <string>
#include <vector>

#include "cli/policy_settings.h"
#include "engine/runner/options.h"
#include "serving/server/catalog.h"

namespace miser::cli {

// What load_served() reads beside the engine's settings and --warm.
std::vector<const base::Setting*> served_model_settings();

// A server's models, each with its policies. `settings` must outlive them.
Result<server::Catalog::Models> load_served(std::vector<std::string> models, const base::Settings& settings,
                                            runner::Options service, Policies policies);

}  // namespace miser::cli
