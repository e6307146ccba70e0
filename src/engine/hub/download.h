#pragma once

#include <string>
#include <vector>

#include "engine/hub/cache.h"
#include "engine/hub/hub.h"
#include "engine/hub/remote.h"

namespace miser::hub {

// Brings files of one commit into its snapshot, each whole and checked or not at all. Any number of processes may do
// so at once, and what one leaves unfinished the next resumes.
Status download(Remote& remote, const Cache& cache, const std::string& commit, const std::vector<std::string>& files,
                const OnProgress& on_progress);

}  // namespace miser::hub
