#pragma once

#include "core/base/json.h"
#include "loop/report/story.h"
#include "loop/tune/bench.h"
#include "loop/tune/search/standing.h"

namespace miser::tune {

// What one config would do under other loads, simulated from one real run.
struct Prediction {
  struct Point {
    double factor = 1;  // of the measured load
    run::Phase load;
    Standing standing;
  };

  Trial basis;
  Point measured;
  std::vector<Point> points;
  int64_t requests = 0;  // of each simulated run
};

Result<Prediction> predict(Bench& bench, const Trial& basis, const run::Slo& slo, const std::vector<double>& factors,
                           int64_t requests);

Json to_json(const Prediction& prediction);
report::Story story_of(const Prediction& prediction);

}  // namespace miser::tune
