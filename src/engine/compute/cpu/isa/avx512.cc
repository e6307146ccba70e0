#if defined(__x86_64__)

// g++ 12 warns of the undefined values that its own AVX-512 intrinsics pass.
#if !defined(__clang__)
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#pragma GCC diagnostic ignored "-Wuninitialized"
#endif
#include <immintrin.h>

#define MISER_ISA avx512
#define MISER_LANES 16
#include "engine/compute/cpu/generic/vectors.h"

namespace miser::compute::avx512 {

inline constexpr int kRegisters = 32;
inline constexpr int kTileVectors = 2;
inline constexpr int kTileTokens = 4;  // eight chains hide a latency of four cycles on two pipes
inline constexpr int kFloatRows = 8;
inline constexpr Cache kStreamCache = Cache::second;
inline constexpr bool kSignedWeights = false;
inline constexpr bool kPairsSaturate = false;
inline constexpr bool kFastWords = true;

template <class T>
MISER_INLINE void conceal(T& value) {
  asm volatile("" : "+v"(value));
}

// With the intrinsic, g++ 12 copies the sum to another register and back. Unless this is volatile, it also runs each
// sum's steps one after the other.
MISER_INLINE Int add_dot(Int sum, Bits weights, Bits activations) {
  asm volatile("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(weights), "v"(activations));
  return sum;
}

MISER_INLINE Int add_word_dot(Int sum, Bits a, Bits b) {
  asm("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
}

MISER_INLINE Bits to_words(Int low, Int high) {
  const __m512i words = _mm512_packs_epi32(as<__m512i>(low), as<__m512i>(high));
  return as<Bits>(_mm512_permutexvar_epi64(_mm512_setr_epi64(0, 2, 4, 6, 1, 3, 5, 7), words));
}

MISER_INLINE Bits load_i8_as_words(const void* from) { return as<Bits>(_mm512_cvtepi8_epi16(load<__m256i>(from))); }
MISER_INLINE Float multiply_add(Float a, Float b, Float c) { return _mm512_fmadd_ps(a, b, c); }
MISER_INLINE Int round_to_int(Float value) { return as<Int>(_mm512_cvtps_epi32(value)); }
MISER_INLINE float largest_lane(Float value) { return _mm512_reduce_max_ps(value); }
MISER_INLINE int32_t largest_lane(Int value) { return _mm512_reduce_max_epi32(as<__m512i>(value)); }
MISER_INLINE float lane_sum(Float value) { return _mm512_reduce_add_ps(value); }
MISER_INLINE Float load_f16(const void* from) { return _mm512_cvtph_ps(load<__m256i>(from)); }
MISER_INLINE void store_f16(void* to, Float value) { store(to, _mm512_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT)); }
MISER_INLINE Int load_i8(const void* from) { return as<Int>(_mm512_cvtepi8_epi32(load<__m128i>(from))); }
MISER_INLINE void store_i8(void* to, Int value) { store(to, _mm512_cvtsepi32_epi8(as<__m512i>(value))); }

MISER_INLINE Bits look_up(const uint8_t* table, Bits indices) {
  return as<Bits>(_mm512_shuffle_epi8(_mm512_broadcast_i32x4(load<__m128i>(table)), as<__m512i>(indices)));
}

}  // namespace miser::compute::avx512

#include "engine/compute/cpu/generic/wide_dot.h"
// After every primitive.
#include "engine/compute/cpu/generic/table.h"

#endif
