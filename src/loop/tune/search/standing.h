#pragma once

#include "core/run/slo.h"

namespace miser::tune {

// How a run stands against a target.
struct Standing {
  run::Verdict verdict;
  int refused = 0;
  double goodput = 0;  // requests a second that were answered within every limit

  // What is left to do: roughly, the logarithm of how many times too slow it is. Lower is better, and 0 is enough.
  double distance = 0;
  // Also rises a little with figures that are within their limits, so that it tells apart runs that meet them.
  double strain = 0;

  // However many errors the target allows, a refusal is no way to meet it.
  bool met() const { return verdict.met == true && refused == 0; }

  // In milliseconds, or a share for "errors". `limit` is a name such as "ttft.p95".
  std::optional<double> figure(std::string_view limit) const;
};

Standing standing_of(const run::Run& run, const run::Slo& slo);

}  // namespace miser::tune
