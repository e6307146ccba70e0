#if defined(__x86_64__)

#define MISER_ISA avx2
#include "engine/compute/cpu/isa/x86_256.h"

namespace miser::compute::avx2 {

inline constexpr int kTileTokens = 2;
inline constexpr bool kPairsSaturate = true;

using Words = uint16_t __attribute__((vector_size(kVectorBytes)));

MISER_INLINE Words pair_dots(Bits weights, Bits activations) {
  return as<Words>(_mm256_maddubs_epi16(as<__m256i>(weights), as<__m256i>(activations)));
}

MISER_INLINE Int widen(Words sums) { return as<Int>(_mm256_madd_epi16(as<__m256i>(sums), _mm256_set1_epi16(1))); }

MISER_INLINE Int add_dot(Int sum, Bits weights, Bits activations) {
  return sum + widen(pair_dots(weights, activations));
}

// Narrow codes leave room to add several steps in 16 bits before widening: 2 * 15 * 127 fits eight times.
template <int CodeBits, int Tokens, int Steps>
MISER_INLINE void block_dot(const Bits (&weights)[1][Steps], const int8_t* activations, int stride,
                            Int (&out)[Tokens][1]) {
  constexpr int kRoom = CodeBits == 8 ? 1 : 128 >> CodeBits;
  constexpr int kRun = kRoom < Steps ? kRoom : Steps;
  Words sums[Tokens];
  MISER_UNROLL
  for (int step = 0; step < Steps; ++step) {
    MISER_UNROLL
    for (int t = 0; t < Tokens; ++t) {
      const Words dots = pair_dots(weights[0][step], load<uint32_t>(activations + t * stride + 4 * step) + Bits{});
      sums[t] = step % kRun == 0 ? dots : sums[t] + dots;
      if (step % kRun == kRun - 1) {
        out[t][0] = step < kRun ? widen(sums[t]) : out[t][0] + widen(sums[t]);
        conceal(out[t][0]);  // else g++ regroups the additions into a tree, and runs out of registers
      } else {
        conceal(sums[t]);
      }
    }
  }
}

}  // namespace miser::compute::avx2

#include "engine/compute/cpu/generic/table.h"

#endif
