#pragma once

#include "engine/compute/cpu/generic/vectors.h"

namespace miser::compute::MISER_ISA {

// block_dot for an instruction set whose add_dot is as fast for 8 bits as for fewer.
template <int CodeBits, int Steps, int Tokens, int Vectors, class Weights>
MISER_INLINE void block_dot(const Weights& weights, const int8_t* activations, Int (&out)[Tokens][Vectors]) {
  MISER_UNROLL
  for (int step = 0; step < Steps; ++step) {
    MISER_UNROLL
    for (int t = 0; t < Tokens; ++t) {
      const Bits codes = step_activations<kRotates<Steps>>(activations + t * kCodeBytes, step);
      MISER_UNROLL
      for (int v = 0; v < Vectors; ++v) out[t][v] = add_dot(step == 0 ? Int{} : out[t][v], weights(v, step), codes);
    }
  }
}

}  // namespace miser::compute::MISER_ISA
