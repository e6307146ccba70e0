#pragma once

#include <string_view>
#include <vector>

#include "core/base/result.h"
#include "engine/compute/cpu/kernels.h"

namespace miser::compute {

struct Isa {
  std::string_view name;
  const Kernels* kernels = nullptr;
  bool usable = false;  // on this CPU and system
};

// Those of this build, fastest first. The last runs everywhere.
std::vector<Isa> built_isas();

// "auto" is the fastest usable one.
Result<Isa> choose_isa(std::string_view name);

}  // namespace miser::compute
