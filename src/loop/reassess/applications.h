#pragma once

#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>
#include <vector>

#include "loop/isolate/application/application.h"
#include "loop/reassess/comparison.h"

// Says what changed between two sets of an application's traces, beyond chance.
namespace miser::reassess {

// A stage's mean time on the critical paths of each set's slow requests. Empty where it is not among the costliest.
struct StageChange {
  std::string stage;
  run::Ms before;
  run::Ms after;
};

struct ApplicationComparison {
  Comparison comparison;  // its checks are of the first token, the total and the errors
  isolate::ApplicationDiagnosis before;
  isolate::ApplicationDiagnosis after;
  std::vector<StageChange> stages;  // empty unless both are diagnosed by one limit
};

// Compares one endpoint: that of the second set which misses the target, or else one that got worse, or else the first
// set's worst. The findings name the others that changed.
ApplicationComparison compare_applications(const traces::TraceSet& before, const traces::TraceSet& after,
                                           const std::optional<run::Slo>& slo);

// The keys of a Comparison, with `endpoint` and `stages`. `before` and `after` are the diagnoses.
nlohmann::ordered_json to_json(const ApplicationComparison& compared);

}  // namespace miser::reassess
