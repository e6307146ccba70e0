#pragma once

#include <functional>

#include "core/run/slo.h"
#include "loop/tune/bench.h"

namespace miser::tune {

// How many machines a load takes.
struct Capacity {
  run::Slo slo;  // that the plan is for
  // Of requests sent one at a time, if even they miss the target, which `slo` then relaxes.
  std::optional<run::Verdict> alone;
  double rate = 0;             // requests a second that one machine holds
  std::optional<int> clients;  // likewise, in a closed loop
  int replicas = 0;
  double prompt_tokens = 0;  // these two: of the mean request, as the model gets it
  double output_tokens = 0;
  std::optional<Trial> confirmed;  // the real run at that rate; without one, the rate is only simulated

  double per_million(double tokens, double hourly_price) const { return hourly_price / (3600 * rate * tokens) * 1e6; }
};

// A real run, or nothing if there is no time for one.
using TryForReal = std::function<Result<std::optional<Trial>>(const Slice&)>;

// Searches in the simulator, and steps down from there until a real run holds. Nothing if no rate does, as when
// requests fail whatever the load.
Result<std::optional<Capacity>> plan_capacity(Bench& bench, const Trial& current, const run::Slo& slo,
                                              const TryForReal& try_for_real);

}  // namespace miser::tune
