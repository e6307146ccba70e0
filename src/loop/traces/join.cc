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

// A request's trace. If a proxy tried it again there are several, and the last gave the reply.
struct Match {
  int trace = -1;
  int attempts = 0;
};

std::vector<Match> matches_of(const run::Run& run, const TraceSet& set) {
  std::unordered_map<std::string, Match> by_id;
  for (int i = 0; i < std::ssize(set.traces); ++i) {
    Match& match = by_id[comparable_id(set.traces[i].id)];
    match = {i, match.attempts + 1};
  }
  std::vector<Match> matches;
  for (const run::Record& record : run.requests) {
    const auto found = record.trace_id.empty() ? by_id.end() : by_id.find(comparable_id(record.trace_id));
    matches.push_back(found == by_id.end() ? Match() : found->second);
  }
  return matches;
}

bool covers_a_model_call(const Trace& trace) {
  return std::ranges::any_of(
      trace.spans, [&](const Span& span) { return span.kind == SpanKind::model && span.end <= trace.spans[0].end; });
}

// The application's clock less the client's. As in NTP, the quickest messages took half a round trip; a percentile
// stands for those, so that one replica with another clock does not decide. They are the replies' ends if the root
// spans cover the replies, and otherwise the requests.
double clock_offset(const run::Run& run, const TraceSet& set, const std::vector<Match>& matches) {
  std::vector<double> by_start;
  std::vector<double> by_end;
  for (size_t i = 0; i < matches.size(); ++i) {
    if (matches[i].trace < 0 || !run::succeeded(run.requests[i])) continue;
    const Trace& trace = set.traces[matches[i].trace];
    by_start.push_back(trace.started - run.requests[i].sent);
    if (covers_a_model_call(trace)) by_end.push_back(trace.started + length_of(trace) - run.requests[i].ended);
  }
  const double one_way = run::median(run.endpoint.round_trips_ms).value_or(0) / 2;
  if (2 * by_end.size() > by_start.size()) return *run::percentile(std::move(by_end), 99) + one_way;
  return run::percentile(std::move(by_start), 1).value_or(0) - one_way;
}

Span caller_of(const run::Record& record, const Trace& trace, double offset) {
  const double total = run::total(record);
  // Whatever the clocks say, the root span lies within the request, and began before the first chunk came.
  const double latest = std::min(total - length_of(trace), run::ttft(record).value_or(total));
  const double start = -std::clamp(trace.started - offset - record.planned, 0.0, std::max(0.0, latest));
  return {.name = "(outside the application)",
          .start = start,
          .end = start + total,
          .failed = run::failed(record),
          .http_status = record.status,
          .call = {.first_token = run::ttft(record)}};
}

}  // namespace

Gaps join(const run::Run& run, int phase, TraceSet& set) {
  const std::vector<Match> matches = matches_of(run, set);
  const double offset = clock_offset(run, set, matches);
  for (Trace& trace : set.traces) trace.is_bystander = true;
  Gaps gaps;
  for (size_t i = 0; i < matches.size(); ++i) {
    const run::Record& record = run.requests[i];
    if (!run::succeeded(record) && !run::failed(record)) continue;
    const bool is_judged = record.phase == phase;
    if (matches[i].trace < 0) {
      if (is_judged) gaps.untraced.push_back(&record);
      continue;
    }
    Trace& trace = set.traces[matches[i].trace];
    trace.caller = std::make_shared<const Span>(caller_of(record, trace, offset));
    trace.is_bystander = !is_judged;
    if (!is_judged) continue;
    if (matches[i].attempts > 1) gaps.repeated.push_back(&record);
    if (run::succeeded(record) && !covers_a_model_call(trace) && 2 * length_of(trace) < run::total(record))
      gaps.uncovered.push_back(&record);
  }
  return gaps;
}

}  // namespace miser::traces
