#include "app/common_settings.h"
#include "app/terminal.h"
#include "cli/command.h"
#include "core/base/json.h"
#include "core/run/run_file.h"
#include "loop/isolate/application/joined.h"
#include "loop/isolate/diagnosis.h"
#include "loop/loadtest/loadtest.h"
#include "loop/report/application.h"
#include "loop/report/terminal.h"
#include "loop/traces/read_traces.h"
#include "loop/watch/traced_run.h"

namespace miser::cli {
namespace {

Status refuse_measuring(const Settings& settings) {
  MISER_TRY(loadtest::refuse_settings(settings, watch::traced_run_settings()));
  return loadtest::refuse_measure_settings(settings, loadtest::Probes::yes);
}

Result<watch::TracedRun> run_to_isolate(const std::vector<std::string>& operands, const Settings& settings) {
  const std::string& operand = operands[0];
  if (loadtest::names_url(operand)) return watch::measure_traced(operand, settings, loadtest::Probes::yes);
  MISER_TRY(refuse_measuring(settings));
  Result<run::Run> run = loadtest::read_run_as_set(operand, settings);
  if (!run.ok() && run.error().kind == ErrorKind::not_found && operand.find(':') != std::string::npos) {
    return invalid("{}; a URL must start with http:// or https://", run.error().message);
  }
  if (!run.ok() && run.error().message.find("not a run file") != std::string::npos && operands.size() == 1) {
    return invalid("{}. Nor does it hold traces from OTLP, Jaeger, Langfuse or LiteLLM", run.error().message);
  }
  MISER_TRY(run);
  watch::TracedRun traced{*std::move(run)};
  if (operands.size() > 1) {
    MISER_ASSIGN(traced.traces, traces::read_traces(operands[1]));
  }
  return traced;
}

Status isolate_in_traces(const std::string& path, const std::optional<run::Slo>& slo, const Settings& settings) {
  MISER_TRY(refuse_measuring(settings));
  MISER_ASSIGN(const traces::TraceSet set, traces::read_traces(path));
  const isolate::ApplicationDiagnosis application = isolate::diagnose_traces(set, slo);
  MISER_TRY(print_output({isolate::to_json(application), report::application_text(application)}, settings));
  return status_of(application.diagnosis);
}

Status isolate_cause(const std::vector<std::string>& operands, const Settings& settings) {
  MISER_ASSIGN(const std::optional<run::Slo> given, app::slo_if_given(settings));
  const bool measures = loadtest::names_url(operands[0]);
  const bool of_traces = !measures && traces::holds_traces(operands[0]);
  if (operands.size() > 1 && (measures || of_traces)) {
    return failure(ErrorKind::usage, "two operands must be a run and then its traces; a URL takes --watch instead");
  }
  if (of_traces) return isolate_in_traces(operands[0], given, settings);
  MISER_ASSIGN(watch::TracedRun traced, run_to_isolate(operands, settings));
  const run::Run& run = traced.run;
  const run::Slo slo = given ? *given : run::slo_of(run).value_or(run::Slo::chat());
  const auto [outside, inside] = traced.traces ? isolate::diagnose_joined(run, *std::move(traced.traces), slo)
                                               : isolate::JoinedDiagnosis{isolate::diagnose(run, slo)};
  const std::string text = settings.toggle(app::kJson)
                               ? base::to_text(inside ? isolate::to_json(*inside) : isolate::to_json(outside)) + "\n"
                           : inside ? report::application_text(*inside)
                                    : report::diagnosis_text(run, slo, outside);
  if (measures) {
    MISER_TRY(loadtest::print_measured(text, run, settings));
  } else {
    app::print_result(text, run.holds_text);
  }
  return status_of(inside ? inside->diagnosis : outside);
}

}  // namespace

Status status_of(const isolate::Diagnosis& diagnosis) {
  if (!diagnosis.target_met) return invalid("{}", diagnosis.headline);
  if (!*diagnosis.target_met)
    return failure(ErrorKind::missed, "the target was missed; the cause is {}", name(diagnosis.cause));
  return {};
}

Json diagnosis_json(const run::Run& run, const run::Slo& slo) { return isolate::to_json(isolate::diagnose(run, slo)); }

Command isolate_command() {
  return {
      .name = "isolate",
      .summary =
          "Name the one cost that makes a run or an application miss its target, and what to change. Given a URL, it "
          "measures first. A run may be followed by the traces of its requests.",
      .operand = "RUN|TRACES|URL",
      .min_operands = 1,
      .max_operands = 2,
      .settings = base::concat({{&app::kSlo},
                                loadtest::measure_settings(loadtest::Probes::yes),
                                watch::traced_run_settings(),
                                {&app::kJson, &app::kConfig}}),
      .run = isolate_cause,
  };
}

}  // namespace miser::cli
