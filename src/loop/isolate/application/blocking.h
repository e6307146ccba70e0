#pragma once

#include <optional>

#include "loop/isolate/application/requests.h"

namespace miser::isolate::application {

// A stage during which the spans of other open requests neither begin nor end, as if it held their event loop.
std::optional<int> find_blocking_stage(const Requests& requests);

}  // namespace miser::isolate::application
