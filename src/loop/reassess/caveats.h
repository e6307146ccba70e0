#pragma once

#include <string>
#include <vector>

#include "loop/reassess/comparison.h"

namespace miser::reassess {

// Why the comparison may be unfair or blind, as sentences.
std::vector<std::string> caveats_of(const Sides& sides, const Comparison& comparison);

// Such as "4 requests a second".
std::string load_text(const Side& side);

}  // namespace miser::reassess
