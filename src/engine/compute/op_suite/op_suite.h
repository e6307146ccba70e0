#pragma once

#include "engine/compute/backend.h"

namespace miser::compute {

// Runs the dense decoder's ops on made-up data, at sizes that reach every kernel, and compares the results with the
// reference back end's. Returns the number of cases, or an error that names the first to differ.
// What it loads stays in the back end.
Result<int> run_op_suite(Backend& backend);

}  // namespace miser::compute
