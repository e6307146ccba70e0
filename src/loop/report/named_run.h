#pragma once

#include <optional>
#include <string>

#include "core/run/run.h"
#include "core/run/slo.h"

namespace miser::report {

struct NamedRun {
  std::string name;  // such as its file's
  run::Run run;

  // The target that it is judged by: `given`, or else its own.
  std::optional<run::Slo> target(const std::optional<run::Slo>& given) const {
    return given ? given : run::slo_of(run);
  }
};

}  // namespace miser::report
