#if defined(__x86_64__)

#define MISER_ISA avx_vnni
#include "engine/compute/cpu/isa/x86_256.h"

namespace miser::compute::avx_vnni {

inline constexpr bool kPairsSaturate = false;

MISER_INLINE Int add_dot(Int sum, Bits weights, Bits activations) {
  asm volatile("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(weights), "x"(activations));
  return sum;
}

MISER_INLINE Int add_word_dot(Int sum, Bits a, Bits b) {
  asm("%{vex%} vpdpwssd %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
  return sum;
}

}  // namespace miser::compute::avx_vnni

#include "engine/compute/cpu/generic/wide_dot.h"
// After every primitive.
#include "engine/compute/cpu/generic/table.h"

#endif
