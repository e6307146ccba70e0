#pragma once

#include <string>

#include "core/api/event.h"

namespace miser::wire {

// The `timings` object of a reply that ends at `end`. Times are whole microseconds, so the segments add up exactly.
std::string timings_text(const api::Finished& finished, base::TimePoint end);

}  // namespace miser::wire
