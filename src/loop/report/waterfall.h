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
  struct Bar {
    run::Ms ms;  // the mean
    run::Source source = run::Source::client;
  };
  struct Group {
    std::string title;
    std::array<Bar, run::kSegments.size()> bars;

    const Bar& operator[](run::Segment segment) const { return bars[static_cast<size_t>(segment)]; }
  };

  std::vector<Group> groups;           // empty if no request succeeded
  std::vector<run::Segment> segments;  // those that took any time
  double span = 0;  // of the scale; a long decode runs past it, so that the wait before it can be read
  Focus focus;      // `allowed` is set only if it is a moment on this scale
};

// The typical request, which is the mean of the middle fifth by the focus metric, beside the mean of those that
// succeeded but miss its limit or, if none or all do, of the slowest twentieth.
Waterfall waterfall_of(const run::Run& run, const run::Splitter& splitter, const run::Summary& summary);

// The mean request before and after.
Waterfall waterfall_of(const reassess::Comparison& comparison);

// The records that succeeded and have the focus metric, fastest first.
run::Records ranked(const run::Records& records, const Focus& focus);

}  // namespace miser::report
