#pragma once

#include <string>

#include "core/base/result.h"
#include "loop/measure/client/call.h"
#include "loop/measure/client/discovery.h"
#include "loop/measure/client/target.h"

namespace miser::measure {

// The JSON that asks `target`, whose model is settled, for `call`. A field that strict APIs refuse is there only if the
// dialect has it.
Result<std::string> request_body(const Target& target, const Dialect& dialect, const Call& call);

}  // namespace miser::measure
