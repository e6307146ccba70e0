#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "core/base/json.h"
#include "loop/report/page.h"
#include "loop/report/waterfall.h"

// The numbers behind the page's charts, in the shapes that the scripts of page/ draw. Times are milliseconds.
namespace miser::report {

// Requests drawn one by one, of all runs together; no run gets fewer than the second figure.
inline constexpr size_t kMaxMarks = 2000;
inline constexpr size_t kLeastMarks = 300;

// The indices, in order, of at most `budget` requests: all of them, or else the slowest, the longest prompts, and an
// even sample each of the failures, of the cold and probing requests, and of the whole.
std::vector<size_t> thinned(const run::Run& run, const Focus& focus, size_t budget);

Json waterfall_data(const Waterfall& chart);

// One chart for each metric, with a curve for each of the phases, which share their target.
struct Curve {
  std::string_view name;
  const run::Run* run = nullptr;
  const run::Summary* summary = nullptr;
};
Json percentile_data(std::span<const Curve> curves);

// Single requests, for the timeline and for the first token against the prompt's length.
Json request_data(const run::Run& run, const run::Splitter& splitter, const run::Summary& summary, const Focus& focus,
                  size_t budget);

// The steps of this run's sweep; else the report's runs, if their loads differ; else its requests by how many were
// open.
Json load_data(const Report& report, const Assessment& assessment, const run::Splitter& splitter, const Focus& focus);

}  // namespace miser::report
