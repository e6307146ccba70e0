#pragma once

#include <string>

namespace miser::tune {

// The lines of a workload file: questions about made-up towns, each with the same long instructions and with passages
// of which one has the answer. Always the same.
std::string demo_workload(int questions);

}  // namespace miser::tune
