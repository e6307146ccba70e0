#pragma once

#include <string>
#include <vector>

#include "core/run/summary.h"

namespace miser::run {

// Reasons not to take a summary's figures at face value, as sentences. `records` are those of its phase, of which
// `impossible` had server times that the client's clock rules out.
std::vector<std::string> warnings_about(const Summary& summary, const Run& run, const Records& records, int impossible);

}  // namespace miser::run
