#pragma once

#include <memory>

#include "engine/compute/backend.h"

namespace miser::compute {

// Plain loops in double precision on one thread: the oracle for the other back ends.
std::unique_ptr<Backend> make_reference_backend();

}  // namespace miser::compute
