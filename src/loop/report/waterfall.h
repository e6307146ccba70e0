#pragma once

#include <array>
#include <string>
#include <vector>

#include "core/run/summary.h"
#include "loop/reassess/comparison.h"
#include "loop/report/run_tables.h"

namespace miser::report {

// The segments of a group of requests, end to end, for one or two groups on one scale.
struct Waterfall {
  struct Group {
    std::string title;
    std::array<run::Ms, run::kSegments.size()> ms;  // means, by segment
  };
  struct Bar {
    run::Segment segment = run::Segment::client;
    run::Source source = run::Source::client;
  };

  std::vector<Group> groups;  // empty if no request succeeded
  std::vector<Bar> bars;      // the segments that took any time
  double span = 0;            // of the scale; a long decode runs past it, so that the wait before it can be read
  Focus focus;                // `allowed` is set only if it is a moment on this scale
};

// The typical request, which is the mean of the middle fifth by the focus metric, beside the mean of those that
// succeeded but miss the target or, if there are none, of the slowest twentieth.
Waterfall waterfall_of(const run::Run& run, const run::Splitter& splitter, const run::Summary& summary);

// The mean request before and after.
Waterfall waterfall_of(const reassess::Comparison& comparison);

// The records that succeeded and have the focus metric, fastest first.
run::Records ranked(const run::Records& records, const Focus& focus);

}  // namespace miser::report
