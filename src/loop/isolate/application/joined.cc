#include "loop/isolate/application/joined.h"

#include <fmt/format.h>

#include <algorithm>
#include <string_view>

#include "core/run/units.h"
#include "loop/traces/assemble.h"
#include "loop/traces/join.h"

namespace miser::isolate {

JoinedDiagnosis diagnose_joined(const run::Run& run, traces::TraceSet set, const run::Slo& slo) {
  JoinedDiagnosis joined{.outside = diagnose(run, slo)};
  const Diagnosis& outside = joined.outside;
  const auto without_traces = [&](std::string_view why) {
    joined.outside.doubts.insert(joined.outside.doubts.begin(), fmt::format("The traces were not used: {}.", why));
    return joined;
  };
  if (set.traces.empty()) {
    return without_traces(
        "none came. Check the application's OTEL_EXPORTER_OTLP_ENDPOINT, that its protocol is http/protobuf, and that "
        "OTEL_BSP_SCHEDULE_DELAY is at most 5000");
  }
  const traces::Gaps gaps = traces::join(run, outside.phase, set);
  if (std::ranges::all_of(set.traces, &traces::Trace::is_bystander)) {
    return without_traces(
        "none has the id of a request of the load. They are of another run, a proxy drops the traceparent header, or "
        "the web framework has no instrumentation that reads it");
  }
  const run::Records load = run::records_of(run, outside.phase);
  if (2 * gaps.uncovered.size() > load.size() - gaps.untraced.size()) {
    return without_traces(
        "their root spans cover no model call and little of the wait. A generator or a thread may have lost the "
        "trace's context, or the root span ends before the stream does");
  }
  const run::Verdict verdict = run::judge(load, slo);
  if (outside.cause == Cause::client) return without_traces("the load generator's own lag is not in them");
  if (verdict.met != outside.target_met) return without_traces("the load itself does not miss the target");
  joined.inside = explain_verdict(set, verdict, outside.limit);
  if (!joined.inside) return without_traces(fmt::format("they do not show the miss of {}", outside.limit));

  Diagnosis& inside = joined.inside->diagnosis;
  inside.phase = outside.phase;
  const auto misses_among = [&](const run::Records& records) {
    return std::ranges::count_if(records, [&](const run::Record* record) { return !slo.admits(*record); });
  };
  const auto misses = misses_among(load);
  if (const auto unseen = misses_among(gaps.untraced); 10 * unseen > misses) {
    inside.doubts.push_back(
        fmt::format("{} of the {} requests that miss have no trace, and may have another cause.", unseen, misses));
  }
  if (const auto repeated = misses_among(gaps.repeated); 10 * repeated > misses) {
    inside.doubts.push_back(
        fmt::format("{} of the {} requests that miss reached the application more than once. Something in front of it "
                    "retries, and the earlier attempts count as time outside it.",
                    repeated, misses));
  }
  std::vector<std::string>& notes = joined.inside->notes;
  if (std::ranges::count(run.phases, run::Phase::Kind::load, &run::Phase::kind) > 1) {
    notes.push_back(fmt::format("This is the sweep's step of {} requests a second.",
                                run::format_number(run.phases[static_cast<size_t>(outside.phase)].rate)));
  }
  traces::add_note(notes, std::ssize(gaps.untraced), "request has", "requests have", "no trace.");
  return joined;
}

}  // namespace miser::isolate
