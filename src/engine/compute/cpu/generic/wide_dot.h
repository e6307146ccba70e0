#pragma once

#include "engine/compute/cpu/generic/vectors.h"

namespace miser::compute::MISER_ISA {

// block_dot for an instruction set whose add_dot is as fast for 8 bits as for fewer.
template <int CodeBits, int Tokens, int Vectors, int Steps>
MISER_INLINE void block_dot(const Bits (&weights)[Vectors][Steps], const int8_t* activations, int stride,
                            Int (&out)[Tokens][Vectors]) {
  MISER_UNROLL
  for (int step = 0; step < Steps; ++step) {
    MISER_UNROLL
    for (int t = 0; t < Tokens; ++t) {
      const Bits four = load<uint32_t>(activations + t * stride + 4 * step) + Bits{};
      MISER_UNROLL
      for (int v = 0; v < Vectors; ++v) out[t][v] = add_dot(step == 0 ? Int{} : out[t][v], weights[v][step], four);
    }
  }
}

}  // namespace miser::compute::MISER_ISA
