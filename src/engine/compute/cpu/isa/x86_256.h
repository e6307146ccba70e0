#pragma once

// The primitives that AVX2 and AVX-VNNI share.

#include <immintrin.h>

#define MISER_LANES 8
#include "engine/compute/cpu/generic/vectors.h"

namespace miser::compute::MISER_ISA {

inline constexpr int kRegisters = 16;
inline constexpr int kTileVectors = 1;
inline constexpr int kTileTokens = 4;
inline constexpr int kFloatRows = 6;
inline constexpr Cache kStreamCache = Cache::first;
inline constexpr bool kSignedWeights = false;
inline constexpr bool kFastWords = true;

template <class T>
MISER_INLINE void conceal(T& value) {
  asm volatile("" : "+x"(value));
}

MISER_INLINE Float multiply_add(Float a, Float b, Float c) { return _mm256_fmadd_ps(a, b, c); }
MISER_INLINE Int round_to_int(Float value) { return as<Int>(_mm256_cvtps_epi32(value)); }
MISER_INLINE Float load_f16(const void* from) { return _mm256_cvtph_ps(load<__m128i>(from)); }
MISER_INLINE void store_f16(void* to, Float value) { store(to, _mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT)); }

MISER_INLINE Int load_i8(const void* from) {
  return as<Int>(_mm256_cvtepi8_epi32(_mm_loadl_epi64(static_cast<const __m128i*>(from))));
}

MISER_INLINE Bits load_i8_as_words(const void* from) { return as<Bits>(_mm256_cvtepi8_epi16(load<__m128i>(from))); }

MISER_INLINE Bits to_words(Int low, Int high) {
  return as<Bits>(_mm256_permute4x64_epi64(_mm256_packs_epi32(as<__m256i>(low), as<__m256i>(high)), 0xd8));
}

MISER_INLINE void store_i8(void* to, Int value) {
  const auto wide = as<__m256i>(value);
  const __m128i words = _mm_packs_epi32(_mm256_castsi256_si128(wide), _mm256_extracti128_si256(wide, 1));
  _mm_storel_epi64(static_cast<__m128i*>(to), _mm_packs_epi16(words, words));
}

MISER_INLINE void store_block(int8_t* to, const Int (&codes)[4]) {
  const auto words = [&](int v) { return _mm256_packs_epi32(as<__m256i>(codes[v]), as<__m256i>(codes[v + 1])); };
  const __m256i bytes =
      _mm256_permutevar8x32_epi32(_mm256_packs_epi16(words(0), words(2)), _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
  store(to, bytes);
  store(to + kVectorBytes, bytes);
}

MISER_INLINE Bits look_up(const uint8_t* table, Bits indices) {
  return as<Bits>(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load<__m128i>(table)), as<__m256i>(indices)));
}

template <class V, class Op>
MISER_INLINE auto fold_lanes(V value, const Op& op) {
  value = op(value, as<V>(_mm256_permute2f128_ps(as<Float>(value), as<Float>(value), 1)));
  value = op(value, as<V>(_mm256_permute_ps(as<Float>(value), 0x4e)));
  return op(value, as<V>(_mm256_permute_ps(as<Float>(value), 0xb1)))[0];
}

template <class V>
MISER_INLINE auto largest_lane(V value) {
  return fold_lanes(value, [](V a, V b) { return larger(a, b); });
}

MISER_INLINE float lane_sum(Float value) {
  return fold_lanes(value, [](Float a, Float b) { return a + b; });
}

}  // namespace miser::compute::MISER_ISA
