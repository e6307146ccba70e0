#pragma once

#include <span>

#include "engine/compute/rows.h"

namespace miser::compute {

// Sampling as api::Sampling defines it, by sorting the whole vocabulary.
api::Sampled reference_sample(std::span<const float> logits, const Row& row);

}  // namespace miser::compute
