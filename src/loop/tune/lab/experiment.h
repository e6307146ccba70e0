#pragma once

#include "loop/measure/client/target.h"
#include "loop/measure/watcher.h"
#include "loop/tune/bench.h"
#include "loop/tune/lab/journal.h"
#include "loop/tune/site.h"

namespace miser::tune {

// What stays the same through a tuning.
struct Experiment {
  Site site;
  measure::Workload workload;
  measure::Target target;  // but for its address
  measure::Plan plan;      // but for its length
  measure::Watcher watcher;
  Journal& journal;

  measure::Plan plan_for(const Slice& slice) const {
    measure::Plan sliced = plan;
    sliced.load = slice.applied_to(plan.load);
    return sliced;
  }

  Status go_on() const {
    if (!watcher.stop()) return {};
    return failure(ErrorKind::unavailable, "interrupted; the same command goes on from here");
  }
};

}  // namespace miser::tune
