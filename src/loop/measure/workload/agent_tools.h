#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "loop/measure/workload/script.h"

namespace miser::measure {

// The tools of the built-in agent, as a JSON array.
const std::string& agent_tools();

// The assistant's call of one of them, and then its result of about `result_tokens`. `round` numbers the call.
std::vector<Part> tool_round(int round, uint64_t seed, int result_tokens, const Calibration& calibration);

}  // namespace miser::measure
