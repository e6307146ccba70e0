#pragma once

#include "core/base/result.h"
#include "engine/schedule/prompt_queue.h"

namespace miser::runner {

// What the caller is told, with when to try again.
Error explain(const schedule::Refusal& refusal);

}  // namespace miser::runner
