#pragma once

// Loops that do nothing but what the hardware does fastest.

#include "engine/compute/cpu/generic/vectors.h"

namespace miser::compute::MISER_ISA {

inline constexpr int kChains = 12;

template <class Sum, class Step>
MISER_INLINE int64_t burst(int rounds, const Step& step) {
  Sum sums[kChains] = {};
  Sum factor = {};
  for (int round = 0; round < rounds; ++round) {
    MISER_UNROLL
    for (Sum& sum : sums) {
      conceal(factor);
      sum = step(sum, factor);
      conceal(sum);
    }
  }
  return int64_t{rounds} * kChains * kLanes;
}

inline int64_t int8_burst(int rounds) {
  return 4 * burst<Int>(rounds, [](Int sum, Int factor) { return add_dot(sum, as<Bits>(factor), as<Bits>(factor)); });
}

inline int64_t float_burst(int rounds) {
  return burst<Float>(rounds, [](Float sum, Float factor) { return multiply_add(factor, factor, sum); });
}

// Reads `size` bytes, a multiple of 4,096, as several streams. Prefetching helps on some CPUs and hurts on others.
inline uint32_t read_memory(const std::byte* bytes, int64_t size, bool prefetch) {
  constexpr int kStreams = 4;
  const int64_t length = size / kStreams;
  Bits sum = {};
  for (int64_t at = 0; at < length; at += 64) {
    MISER_UNROLL
    for (int stream = 0; stream < kStreams; ++stream) {
      if (prefetch) __builtin_prefetch(bytes + stream * length + at + 1024);
      sum += load<Bits>(bytes + stream * length + at);
    }
  }
  return sum[0];
}

}  // namespace miser::compute::MISER_ISA
