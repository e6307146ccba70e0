#if defined(__aarch64__)

#include <arm_neon.h>

#define MISER_ISA neon
#define MISER_LANES 4
#include "engine/compute/cpu/generic/vectors.h"

namespace miser::compute::neon {

inline constexpr int kRegisters = 32;
inline constexpr int kTileVectors = 2;
inline constexpr int kTileTokens = 2;
inline constexpr int kFloatRows = 6;
inline constexpr Cache kStreamCache = Cache::first;
inline constexpr bool kSignedWeights = true;
inline constexpr bool kPairsSaturate = false;
inline constexpr bool kFastWords = false;

template <class T>
MISER_INLINE void conceal(T& value) {
  asm volatile("" : "+w"(value));
}

MISER_INLINE Int add_dot(Int sum, Bits weights, Bits activations) {
  return vdotq_s32(sum, as<int8x16_t>(weights), as<int8x16_t>(activations));
}

// One load serves four steps, since the instruction can take its activations from a lane.
template <int CodeBits, int Steps, int Tokens, int Vectors, class Weights>
MISER_INLINE void block_dot(const Weights& weights, const int8_t* activations, Int (&out)[Tokens][Vectors]) {
  MISER_UNROLL
  for (int step = 0; step < Steps; step += 4) {
    MISER_UNROLL
    for (int t = 0; t < Tokens; ++t) {
      const int8x16_t sixteen = vld1q_s8(activations + t * kCodeBytes + 4 * step);
      MISER_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        Int sum = vdotq_laneq_s32(step == 0 ? Int{} : out[t][v], as<int8x16_t>(weights(v, step)), sixteen, 0);
        sum = vdotq_laneq_s32(sum, as<int8x16_t>(weights(v, step + 1)), sixteen, 1);
        sum = vdotq_laneq_s32(sum, as<int8x16_t>(weights(v, step + 2)), sixteen, 2);
        out[t][v] = vdotq_laneq_s32(sum, as<int8x16_t>(weights(v, step + 3)), sixteen, 3);
      }
    }
  }
}

MISER_INLINE Int add_word_dot(Int sum, Bits a, Bits b) {
  const auto x = as<int16x8_t>(a);
  const auto y = as<int16x8_t>(b);
  return sum + vpaddq_s32(vmull_s16(vget_low_s16(x), vget_low_s16(y)), vmull_high_s16(x, y));
}

MISER_INLINE Bits to_words(Int low, Int high) { return as<Bits>(vqmovn_high_s32(vqmovn_s32(low), high)); }
MISER_INLINE Bits load_i8_as_words(const void* from) { return as<Bits>(vmovl_s8(load<int8x8_t>(from))); }
MISER_INLINE Float multiply_add(Float a, Float b, Float c) { return vfmaq_f32(c, a, b); }
MISER_INLINE Int round_to_int(Float value) { return vcvtnq_s32_f32(value); }
MISER_INLINE float largest_lane(Float value) { return vmaxvq_f32(value); }
MISER_INLINE int32_t largest_lane(Int value) { return vmaxvq_s32(value); }
MISER_INLINE float lane_sum(Float value) { return vaddvq_f32(value); }
MISER_INLINE Float load_f16(const void* from) { return vcvt_f32_f16(load<float16x4_t>(from)); }
MISER_INLINE void store_f16(void* to, Float value) { store(to, vcvt_f16_f32(value)); }

MISER_INLINE Int load_i8(const void* from) {
  return vmovl_s16(vget_low_s16(vmovl_s8(vreinterpret_s8_u32(vdup_n_u32(load<uint32_t>(from))))));
}

MISER_INLINE void store_i8(void* to, Int value) {
  const int16x4_t words = vqmovn_s32(value);
  store(to, vget_lane_u32(vreinterpret_u32_s8(vqmovn_s16(vcombine_s16(words, words))), 0));
}

MISER_INLINE Bits look_up(const uint8_t* table, Bits indices) {
  return as<Bits>(vqtbl1q_u8(vld1q_u8(table), as<uint8x16_t>(indices)));
}

}  // namespace miser::compute::neon

#include "engine/compute/cpu/generic/table.h"

#endif
