#include <algorithm>
#include <array>

#include "app/common_settings.h"
#include "cli/command.h"
#include "core/base/json.h"
#include "core/run/kept_text.h"
#include "core/run/run_file.h"
#include "loop/loadtest/loadtest.h"
#include "loop/reassess/applications.h"
#include "loop/reassess/comparison.h"
#include "loop/report/application.h"
#include "loop/report/terminal.h"
#include "loop/traces/read_traces.h"

namespace miser::cli {
namespace {

using Runs = std::array<run::Run, 2>;

Result<Runs> runs_to_compare(const std::vector<std::string>& operands, const Settings& settings) {
  const auto urls = std::ranges::count_if(operands, loadtest::names_url);
  if (urls == 2) return loadtest::measure_pair({operands[0], operands[1]}, settings);
  if (urls == 1) {
    return failure(ErrorKind::usage,
                   "give two URLs or two files; `miser measure URL --like RUN` repeats a run at a URL");
  }
  MISER_TRY(loadtest::refuse_settings(settings, loadtest::pair_settings()));
  Runs runs;
  MISER_ASSIGN(runs[0], run::read_run(operands[0]));
  MISER_ASSIGN(runs[1], run::read_run(operands[1]));
  return runs;
}

Status gate_status(const reassess::Comparison& comparison) {
  if (!comparison.fails() && comparison.after.target && !comparison.target_met) {
    return invalid("{}", comparison.headline);
  }
  if (!comparison.fails()) return {};
  return failure(ErrorKind::missed, "{}",
                 comparison.target_met == false ? "the target is missed" : "something got worse");
}

Status reassess_traces(const std::vector<std::string>& operands, const std::optional<run::Slo>& slo,
                       const Settings& settings) {
  MISER_TRY(loadtest::refuse_settings(settings, loadtest::pair_settings()));
  MISER_ASSIGN(const traces::TraceSet before, traces::read_traces(operands[0]));
  MISER_ASSIGN(const traces::TraceSet after, traces::read_traces(operands[1]));
  const reassess::ApplicationComparison compared = reassess::compare_applications(before, after, slo);
  MISER_TRY(print_output({reassess::to_json(compared), report::comparison_text(compared)}, settings));
  return gate_status(compared.comparison);
}

Status reassess_runs(const std::vector<std::string>& operands, const Settings& settings) {
  MISER_ASSIGN(const std::optional<run::Slo> slo, app::slo_if_given(settings));
  if (std::ranges::all_of(operands, traces::holds_traces)) return reassess_traces(operands, slo, settings);
  if (std::ranges::any_of(operands, traces::holds_traces)) {
    const std::string& other = operands[traces::holds_traces(operands[0]) ? 1 : 0];
    if (!loadtest::names_url(other)) MISER_TRY(run::read_run(other));
    return failure(ErrorKind::usage, "give two files of traces, or two runs; one cannot be compared with the other");
  }
  MISER_ASSIGN(Runs runs, runs_to_compare(operands, settings));
  for (size_t i = 0; i < runs.size(); ++i) {
    run::Run& run = runs.at(i);
    run::drop_text(run);
    // A gate must not pass because nothing was measured. A URL may hold a secret, which the run's copy does not.
    const bool is_url = loadtest::names_url(operands[i]);
    const bool is_loaded = run.phases[static_cast<size_t>(run.main_phase)].kind == run::Phase::Kind::load;
    if ((is_loaded || !is_url) && run::judge(run, run.main_phase, {}).error_rate) continue;
    return invalid("{}: no request of its load finished, so there is nothing to compare",
                   is_url ? run.endpoint.url : operands[i]);
  }
  const reassess::Comparison comparison = reassess::compare(runs[0], runs[1], slo);
  MISER_TRY(print_output({reassess::to_json(comparison), report::comparison_text(comparison)}, settings));
  return gate_status(comparison);
}

}  // namespace

Command reassess_command() {
  return {
      .name = "reassess",
      .summary =
          "Compare two runs, or two files of traces: what changed beyond chance, whether the target is met, and what "
          "dominates next. Given two "
          "URLs, it measures them in turns.",
      .operand = "BEFORE AFTER",
      .min_operands = 2,
      .max_operands = 2,
      .settings = base::concat({{&app::kSlo}, loadtest::pair_settings(), {&app::kJson, &app::kConfig}}),
      .run = reassess_runs,
  };
}

}  // namespace miser::cli
