#include "loop/isolate/application/blocking.h"

#include <algorithm>
#include <map>
#include <span>
#include <vector>

namespace miser::isolate::application {

std::optional<int> find_blocking_stage(const Requests& requests) {
  constexpr size_t kMostRequests = 2000;
  constexpr double kLeastMs = 20;
  const auto sample = std::span(requests.all).first(std::min(requests.all.size(), kMostRequests));
  std::vector<double> moments;  // at which a span of the application's own process began or ended
  std::vector<double> starts;   // of the root spans
  std::vector<double> ends;
  double open_ms = 0;
  for (const Request& request : sample) {
    const traces::Trace& trace = *request.trace;
    for (const traces::Span& span : trace.spans) {
      if (span.service == trace.spans[0].service)
        moments.insert(moments.end(), {trace.started + span.start, trace.started + span.end});
    }
    starts.push_back(trace.started);
    ends.push_back(trace.started + trace.spans[0].end);
    open_ms += trace.spans[0].end;
  }
  for (std::vector<double>* times : {&moments, &starts, &ends}) std::ranges::sort(*times);
  const auto before = [](const std::vector<double>& times, double moment) {
    return static_cast<double>(std::ranges::lower_bound(times, moment) - times.begin());
  };

  struct Counts {
    double seen = 0;
    double expected = 0;  // had the other open requests gone on at their usual pace
  };
  std::map<int, Counts> by_stage;
  for (const Request& request : sample) {
    for (int i = 1; i < request.size(); ++i) {
      const Node& node = requests.node(request, i);
      const traces::Interval& span = request.timeline[i];
      if (node.role != Role::work || node.own < kLeastMs || node.own < 0.99 * (span.end - span.start)) continue;
      const double from = request.trace->started + span.start + traces::kOverlapMs;
      const double to = request.trace->started + span.end - traces::kOverlapMs;
      const double others = std::max(0.0, before(starts, from) - before(ends, from) - 1);
      Counts& counts = by_stage[requests.stage(node)];
      counts.seen += before(moments, to) - before(moments, from);
      counts.expected += others * (to - from) * static_cast<double>(moments.size()) / std::max(open_ms, 1.0);
    }
  }
  std::erase_if(by_stage, [](const auto& each) {
    constexpr double kFewestExpected = 20;
    return each.second.expected < kFewestExpected || each.second.seen > 0.03 * each.second.expected;
  });
  if (by_stage.empty()) return std::nullopt;
  return std::ranges::max_element(by_stage, {}, [](const auto& each) { return each.second.expected; })->first;
}

}  // namespace miser::isolate::application
