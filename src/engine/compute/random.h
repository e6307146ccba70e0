#pragma once

#include <cstdint>

#include "core/api/step.h"

namespace miser::compute {

// The number in [0, 1) with which every back end draws the token at `position`. It has no state, so batching,
// preemption and drafts cannot change it.
inline double uniform_draw(const api::Sampling& sampling, uint64_t position) {
  const auto mix = [](uint64_t x) {  // SplitMix64's finaliser
    x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9;
    x = (x ^ (x >> 27)) * 0x94d049bb133111eb;
    return x ^ (x >> 31);
  };
  constexpr uint64_t kStride = 0x9e3779b97f4a7c15;
  return static_cast<double>(mix(mix(sampling.seed + kStride) + (position + sampling.position_offset) * kStride) >>
                             11) *
         0x1p-53;
}

}  // namespace miser::compute
