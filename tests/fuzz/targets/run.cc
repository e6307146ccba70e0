// The input is a run file.

#include "checks.h"
#include "core/run/run_file.h"
#include "core/run/summary_json.h"
#include "loop/isolate/diagnosis.h"

namespace miser::fuzz {

Result<Verdict> probe_run(std::string_view input) {
  MISER_ACCEPT(const run::Run read, run::parse_run(input));
  const run::Summary summary = run::summarize(read);
  MISER_PROPERTY(summary.requests == summary.successes + summary.errors + summary.cancelled + summary.interrupted,
                 "{} requests", summary.requests);
  MISER_ASSIGN(const run::Slo slo, run::Slo::parse(read.slo.empty() ? "chat" : read.slo));
  const isolate::Diagnosis diagnosis = isolate::diagnose(read, slo);
  for (const isolate::Share& part : diagnosis.shares) {
    MISER_PROPERTY(part.share >= 0 && part.share <= 1, "{}", base::to_text(isolate::to_json(diagnosis)));
  }
  // The first writing rounds times to microseconds. From then on nothing changes.
  MISER_ASSIGN(const run::Run rounded, run::parse_run(run::to_json(read)));
  const std::string written = run::to_json(rounded);
  MISER_ASSIGN(const run::Run again, run::parse_run(written));
  MISER_PROPERTY(run::to_json(again) == written, "{} against {}", run::to_json(again), written);
  return Verdict();
}

}  // namespace miser::fuzz
