#pragma once

#include <memory>
#include <string>
#include <vector>

#include "core/base/result.h"
#include "loop/measure/workload/source.h"

namespace miser::measure {

std::vector<std::string> built_in_names();

// `options.source` is one of those.
Result<std::shared_ptr<Source>> built_in_source(const WorkloadOptions& options);

}  // namespace miser::measure
