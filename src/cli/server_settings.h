#pragma once

#include <string>
#include <vector>

#include "cli/policy_settings.h"
#include "serving/server/server.h"

// Where a server listens, whom it lets in, and what it tells of its requests.
namespace miser::cli {

std::vector<const base::Setting*> address_settings();
std::vector<const base::Setting*> server_settings();       // the others
std::vector<const base::Setting*> live_server_settings();  // those of them that a gateway reads anew

Result<std::vector<std::string>> api_keys(const base::Settings& settings);
base::Duration drain_time(const base::Settings& settings);

// Gives the policies their Valkey, if there is to be one.
Status connect_shared_store(const base::Settings& settings, Policies& policies);

Result<server::Options> server_options(const base::Settings& settings, const std::vector<std::string>& keys,
                                       const Policies& policies);

}  // namespace miser::cli
