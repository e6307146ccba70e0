#include "loop/traces/join.h"

#include <algorithm>
#include <memory>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "core/base/words.h"
#include "core/run/statistics.h"
#include "core/run/timing.h"

namespace miser::traces {
namespace {

// Jaeger drops an id's leading zeros.
std::string comparable_id(std::string_view id) {
  return base::lower_case(id.substr(std::min(id.find_first_not_of('0'), id.size())));
}

double length_of(const Trace& trace) { return trace.spans.front().end - trace.spans.front().start; }

// By request: the index of its trace, or -1. If a proxy tried twice, there are two, and the later gave the reply.
std::vector<int> traces_of(const run::Run& run, const TraceSet& set) {
  std::unordered_map<std::string, int> by_id;
  for (int i = 0; i < std::ssize(set.traces); ++i) by_id[comparable_id(set.traces[i].id)] = i;
  std::vector<int> found;
  for (const run::Record& record : run.requests) {
    const auto trace = record.trace_id.empty() ? by_id.end() : by_id.find(comparable_id(record.trace_id));
    found.push_back(trace == by_id.end() ? -1 : trace->second);
  }
  return found;
}

// The application's clock less the client's. As in NTP, the requests that arrived soonest took half a round trip. A low
// percentile stands for those, so that one replica with a slow clock does not set it.
double clock_offset(const run::Run& run, const TraceSet& set, const std::vector<int>& found) {
  std::vector<double> differences;
  for (size_t i = 0; i < found.size(); ++i) {
    if (found[i] >= 0) differences.push_back(set.traces[found[i]].started - run.requests[i].sent);
  }
  return run::percentile(std::move(differences), 1).value_or(0) -
         run::median(run.endpoint.round_trips_ms).value_or(0) / 2;
}

Span caller_of(const run::Record& record, const Trace& trace, double offset) {
  const double total = run::total(record);
  // The root span lies within the request, whatever the clocks say.
  const double before =
      std::clamp(trace.started - offset - record.planned, 0.0, std::max(0.0, total - length_of(trace)));
  const double start = trace.spans.front().start - before;
  return {.name = "(outside the application)",
          .start = start,
          .end = start + total,
          .failed = run::failed(record),
          .http_status = record.status,
          .call = {.first_token = run::ttft(record)}};
}

}  // namespace

std::vector<const run::Record*> join(const run::Run& run, int phase, TraceSet& set) {
  const std::vector<int> found = traces_of(run, set);
  const double offset = clock_offset(run, set, found);
  for (Trace& trace : set.traces) trace.is_bystander = true;
  std::vector<const run::Record*> untraced;
  for (size_t i = 0; i < found.size(); ++i) {
    const run::Record& record = run.requests[i];
    if (!run::succeeded(record) && !run::failed(record)) continue;
    if (found[i] < 0) {
      if (record.phase == phase) untraced.push_back(&record);
      continue;
    }
    Trace& trace = set.traces[found[i]];
    trace.caller = std::make_shared<const Span>(caller_of(record, trace, offset));
    trace.is_bystander = record.phase != phase;
  }
  return untraced;
}

}  // namespace miser::traces
