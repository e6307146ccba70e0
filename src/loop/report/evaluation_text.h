#pragma once

#include <cstddef>
#include <string>

#include "core/run/evaluation.h"
#include "loop/report/terminal.h"

namespace miser::report {

// What eval prints of its tasks, with at most `wrong` of the answers that were not fully right.
std::string evaluation_text(const run::Evaluation& evaluation, size_t wrong, Style style = standard_output_style());

}  // namespace miser::report
