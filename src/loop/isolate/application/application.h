#pragma once

#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "core/run/run.h"
#include "core/run/slo.h"
#include "loop/isolate/diagnosis.h"
#include "loop/traces/trace.h"

// Names the stage and the cause that make an application miss its target, from the application's traces.
namespace miser::isolate {

// One stage's time, for one cause, on the critical paths of the slow requests.
struct StageCost {
  std::string stage;  // the name that the application's author would know it by
  std::string span;   // the span that spent most of the time: the stage's own, or a library's inside it
  Cause cause = Cause::none;
  double share = 0;       // of the missed budget, or of the slowest requests' time if the target is met
  double ms = 0;          // its mean in the slow requests
  double typical_ms = 0;  // and in the faster half of all
};

// Exactly what an action's prediction assumes.
struct AssumedChange {
  std::string stage;
  std::vector<std::string> spans;                       // the names of the spans whose times were changed
  std::vector<std::pair<std::string, double>> amounts;  // such as {"max_turns", 3}; docs/applications.md lists them
};

// A row of a waterfall. Times are ms since the request's start.
struct DrawnSpan {
  std::string name;
  int depth = 0;
  double start = 0;
  double end = 0;
  std::vector<std::pair<double, double>> critical;  // where the critical path runs through its own time
  std::optional<Cause> cause;                       // of most of that time
  bool awaited = true;
  bool failed = false;
};

struct SlowRequest {
  std::string trace_id;
  std::vector<DrawnSpan> spans;  // a parent before its children; empty if no request succeeded
  size_t left_out = 0;           // the shortest spans of a large trace
  run::Ms first_token;           // if the reply is streamed
};

// It holds no reference to the traces.
struct ApplicationDiagnosis {
  Diagnosis diagnosis;
  run::Verdict verdict;         // of the endpoint's requests
  bool target_assumed = false;  // none was given, so `verdict.slo` was chosen to fit the traces
  std::string format;
  size_t traces = 0;
  std::string endpoint;  // the root span's name in the requests that were judged
  size_t requests = 0;   // how many those are

  std::vector<StageCost> stages;  // largest share first
  // The mean ms of the longest stages in the slow requests, whatever the cause and however usual.
  std::vector<std::pair<std::string, double>> stage_times;
  std::vector<AssumedChange> changes;  // one for each of `diagnosis.actions`
  SlowRequest slow_request;            // the one nearest to the limit's percentile
  std::vector<std::string> notes;      // the reader's, and on the traces that were not judged
};

// Takes any set, also an empty one, in time that is near-linear in its spans.
ApplicationDiagnosis diagnose_traces(const traces::TraceSet& set, const std::optional<run::Slo>& slo);

// For a comparison: also gives the judged requests as a run, with their first-token and total times. It judges
// `endpoint` if the traces have it.
struct JudgedTraces {
  ApplicationDiagnosis application;
  run::Run run;
  std::vector<std::pair<std::string, run::Run>> others;  // by endpoint
};
JudgedTraces judge_traces(const traces::TraceSet& set, const std::optional<run::Slo>& slo,
                          std::string_view endpoint = {});

// For a verdict from another clock. Nothing if that is a miss, and the traces do not miss the limit of this name.
std::optional<ApplicationDiagnosis> explain_verdict(const traces::TraceSet& set, const run::Verdict& verdict,
                                                    std::string_view limit);

// The keys of a Diagnosis, and those that docs/applications.md adds.
nlohmann::ordered_json to_json(const ApplicationDiagnosis& result);

}  // namespace miser::isolate
