#pragma once

#include <optional>
#include <string>

#include "core/base/result.h"
#include "core/base/settings.h"
#include "core/run/run.h"
#include "loop/loadtest/loadtest.h"
#include "loop/traces/trace.h"

// --watch: receives an application's traces while it is measured.
namespace miser::watch {

SettingList traced_run_settings();

struct TracedRun {
  run::Run run;
  std::optional<traces::TraceSet> traces;  // with --watch
};

// Like loadtest::measure_url(). With --watch it then waits for the last spans, and saves all beside the run.
Result<TracedRun> measure_traced(const std::string& url, const Settings& settings, loadtest::Probes probes);

}  // namespace miser::watch
