#include "loop/tune/bench.h"

#include <algorithm>
#include <cmath>

namespace miser::tune {

measure::Load Slice::applied_to(measure::Load load) const {
  load.requests = requests;
  if (pace == 0) return {.requests = requests};
  load.concurrency = std::max(1, static_cast<int>(std::lround(load.concurrency * pace)));
  load.rate *= pace;
  if (load.ramp_to) *load.ramp_to *= pace;
  load.time_scale /= pace;
  return load;
}

}  // namespace miser::tune
