#pragma once

// Writing the KV pages of kernels.h, and the queries that meet them.

#include "engine/compute/cpu/generic/float_tile.h"
#include "engine/compute/cpu/generic/math.h"

namespace miser::compute::MISER_ISA {

inline constexpr int kPage = api::kPageTokens;

// Integers are multiplied as 16-bit words, two to a lane. A vector of words is scaled to this Euclidean length, so no
// word overflows, and neither does the dot product of two such vectors.
inline constexpr float kWordLength = 32767;

struct Q16 {
  using Stored = int16_t;
  using Sum = Int;
  static constexpr float kLargestCode = 4095;
  MISER_INLINE static Bits read(const std::byte* line, int v) { return load<Bits>(line + v * kVectorBytes); }
};

// A segment's weights, of kWordLength, add up to at most 16 times that, plus what rounding adds.
static_assert(kSegment <= 16 * 16 && (16.0 * kWordLength + kSegment / 2.0) * Q16::kLargestCode < 0x1p31);

struct Q8 {
  using Stored = int8_t;
  using Sum = Int;
  static constexpr float kLargestCode = 127;
  MISER_INLINE static Bits read(const std::byte* line, int v) { return load_i8_as_words(line + v * 2 * kLanes); }
};

template <class Element>
inline constexpr bool kScaled = requires { Element::kLargestCode; };
// The terms of a product that share a lane.
template <class Element>
inline constexpr int kLaneTerms = kScaled<Element> ? 2 : 1;

MISER_INLINE float length_of(Float squares) { return __builtin_sqrtf(larger(1e-30F, lane_sum(squares))); }  // or NaN

MISER_INLINE float head_length(const float* head, int size) {
  Float squares = {};
  for (int d = 0; d < size; d += kLanes) {
    const Float values = load_first(head + d, size - d);
    squares = multiply_add(values, values, squares);
  }
  return length_of(squares);
}

MISER_INLINE float head_range(const float* head, int size) {
  Int largest = {};
  for (int d = 0; d < size; d += kLanes) largest = larger(largest, magnitude(load_first(head + d, size - d)));
  return larger(1e-30F, as<float>(largest_lane(largest)));
}

// Calls put(first dimension, elements) for each vector of a head. Integers count in units of `scale`.
template <class Element, class Put>
MISER_INLINE void narrow_head(const float* head, int size, float scale, const Put& put) {
  for (int d = 0; d < size; d += kLanes) {
    typename Element::Stored elements[kLanes];
    const Float values = load_first(head + d, size - d);
    if constexpr (!kScaled<Element>) {
      store_f16(elements, values);
    } else if constexpr (sizeof elements[0] == 1) {
      store_i8(elements, round_to_int(values * (1 / scale)));
    } else {
      store_i16(elements, round_to_int(values * (1 / scale)));
    }
    put(d, elements);
  }
}

template <class Element>
void store_kv(const HeadPage& shape, const float* key, const float* value, int slot, std::byte* page) {
  using Stored = typename Element::Stored;
  constexpr int kTerms = kLaneTerms<Element>;
  const int size = shape.head_size;
  float key_scale = 1;
  float value_scale = 1;
  if constexpr (kScaled<Element>) {
    key_scale =
        sizeof(Stored) == 1 ? head_range(key, size) / Element::kLargestCode : head_length(key, size) / kWordLength;
    value_scale = head_range(value, size) / Element::kLargestCode;
    auto* const scales = reinterpret_cast<float*>(page + shape.scales_at);
    scales[slot] = key_scale;
    scales[kPage + slot] = value_scale;
  }

  auto* const keys = reinterpret_cast<Stored*>(page) + slot * kTerms;
  narrow_head<Element>(key, size, key_scale, [&](int d, const Stored(&elements)[kLanes]) {
    MISER_UNROLL
    for (int i = 0; i < kLanes; i += kTerms) {
      if (d + i < size) __builtin_memcpy(keys + (d + i) * kPage, elements + i, kTerms * sizeof(Stored));
    }
  });
  // Element by element, since another thread may be writing the position that shares these lanes.
  auto* const values =
      reinterpret_cast<Stored*>(page + shape.values_at) + slot / kTerms * kTerms * kValueChunk + slot % kTerms;
  narrow_head<Element>(value, size, value_scale, [&](int d, const Stored(&elements)[kLanes]) {
    Stored* const to = values + d / kValueChunk * kValueChunk * kPage + d % kValueChunk * kTerms;
    MISER_UNROLL
    for (int i = 0; i < kLanes; ++i) to[i * kTerms] = elements[i];
  });
}

// Floats come out times `scale`. Words fill the first half of `out`, and their scale follows.
template <class Element>
void prepare_query(const float* query, int size, float scale, float* out) {
  if constexpr (kScaled<Element>) {
    const float unit = head_length(query, size) / kWordLength;
    narrow_head<Q16>(query, size, unit, [&](int d, const int16_t(&words)[kLanes]) {
      if (d + kLanes <= size) {
        __builtin_memcpy(out + d / 2, words, sizeof words);
      } else {
        __builtin_memcpy(out + d / 2, words, (size - d) * sizeof words[0]);
      }
    });
    out[size / 2] = unit * scale;
  } else {
    for (int d = 0; d < size; ++d) out[d] = query[d] * scale;
  }
}

}  // namespace miser::compute::MISER_ISA
