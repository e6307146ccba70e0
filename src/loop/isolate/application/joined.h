#pragma once

#include <optional>

#include "loop/isolate/application/application.h"

// Diagnoses a run with the traces of its requests. The client's clock gives the verdict, and the traces explain it.
namespace miser::isolate {

struct JoinedDiagnosis {
  Diagnosis outside;                           // of the run alone; if there is no `inside`, its first doubt says why
  std::optional<ApplicationDiagnosis> inside;  // empty if the traces cannot explain the verdict
};

JoinedDiagnosis diagnose_joined(const run::Run& run, traces::TraceSet set, const run::Slo& slo);

}  // namespace miser::isolate
