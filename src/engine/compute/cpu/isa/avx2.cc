#if defined(__x86_64__)

#define MISER_ISA avx2
#include "engine/compute/cpu/isa/x86_256.h"

namespace miser::compute::avx2 {

inline constexpr bool kPairsSaturate = true;

using Words = uint16_t __attribute__((vector_size(kVectorBytes)));

MISER_INLINE Words pair_dots(Bits weights, Bits activations) {
  return as<Words>(_mm256_maddubs_epi16(as<__m256i>(weights), as<__m256i>(activations)));
}

MISER_INLINE Int widen(Words sums) { return as<Int>(_mm256_madd_epi16(as<__m256i>(sums), _mm256_set1_epi16(1))); }

MISER_INLINE Int add_dot(Int sum, Bits weights, Bits activations) {
  return sum + widen(pair_dots(weights, activations));
}

MISER_INLINE Int add_word_dot(Int sum, Bits a, Bits b) {
  // As one statement, since g++ would do several products ahead and run out of registers.
  Int product;
  asm("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0" : "+x"(sum), "=&x"(product) : "x"(a), "xm"(b));
  return sum;
}

// Narrow codes leave room to add several steps in 16 bits before widening: 2 * 15 * 127 fits eight times.
template <int CodeBits, int Steps, int Tokens, int Vectors, class Weights>
MISER_INLINE void block_dot(const Weights& weights, const int8_t* activations, Int (&out)[Tokens][Vectors]) {
  constexpr int kRun = CodeBits == 8 ? 1 : (128 >> CodeBits < Steps ? 128 >> CodeBits : Steps);
  Words sums[Tokens][Vectors];
  MISER_UNROLL
  for (int step = 0; step < Steps; ++step) {
    MISER_UNROLL
    for (int i = 0; i < Tokens * Vectors; ++i) {
      const int t = i % Tokens;
      const int v = i / Tokens;
      const Words dots =
          pair_dots(weights(v, step), step_activations<kRotates<Steps>>(activations + t * kCodeBytes, step));
      sums[t][v] = step % kRun == 0 ? dots : sums[t][v] + dots;
      if (step % kRun == kRun - 1) {
        out[t][v] = step < kRun ? widen(sums[t][v]) : out[t][v] + widen(sums[t][v]);
        conceal(out[t][v]);  // else g++ regroups the additions into a tree, and runs out of registers
      } else {
        conceal(sums[t][v]);
      }
    }
  }
}

}  // namespace miser::compute::avx2

#include "engine/compute/cpu/generic/table.h"

#endif
