#pragma once

#include <span>
#include <vector>

#include "core/base/result.h"
#include "loop/measure/workload/source.h"

namespace miser::measure {

// Prompts that differ in one thing each, so that their token counts give a Calibration. They are always the same.
std::vector<Call> calibration_samples(const Source::Facts& facts);

// It survives Calibration::text() unchanged.
Result<Calibration> fit_calibration(const Source::Facts& facts, std::span<const int> prompt_tokens);

}  // namespace miser::measure
