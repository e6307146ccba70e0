#include "app/common_settings.h"
#include "cli/command.h"
#include "core/base/log.h"
#include "core/run/run_file.h"
#include "loop/isolate/application/joined.h"
#include "loop/loadtest/loadtest.h"
#include "loop/report/application.h"
#include "loop/report/terminal.h"
#include "loop/watch/traced_run.h"

namespace miser::cli {
namespace {

Status measure_endpoint(const std::vector<std::string>& operands, const Settings& settings) {
  MISER_ASSIGN(watch::TracedRun traced,
               watch::measure_traced(operands.empty() ? "" : operands[0], settings, loadtest::Probes::no));
  const run::Run& run = traced.run;
  const std::optional<run::Slo> slo = run::slo_of(run);
  std::string text = settings.toggle(app::kJson) ? run::to_json(run) : report::run_text(run, slo ? &*slo : nullptr);
  if (traced.traces) {
    const isolate::JoinedDiagnosis joined =
        isolate::diagnose_joined(run, *std::move(traced.traces), slo.value_or(run::Slo::chat()));
    if (!joined.inside) base::log_line(joined.outside.doubts.front());
    if (joined.inside && !settings.toggle(app::kJson)) text += "\n" + report::stages_text(*joined.inside);
  }
  MISER_TRY(loadtest::print_measured(text, run, settings));
  return loadtest::status_of_run(run);
}

}  // namespace

Command measure_command() {
  return {
      .name = "measure",
      .summary = "Load an endpoint, show where the time goes, and record the run.",
      .operand = "URL",
      .max_operands = 1,
      .settings = base::concat({{&app::kSlo},
                                loadtest::measure_settings(loadtest::Probes::no),
                                watch::traced_run_settings(),
                                {&app::kJson, &app::kConfig}}),
      .run = measure_endpoint,
  };
}

}  // namespace miser::cli
