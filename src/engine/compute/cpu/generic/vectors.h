#pragma once

// The vector types, for an instruction set that has defined MISER_ISA (its namespace) and MISER_LANES.
// Arithmetic, shifts and comparisons are the compiler's own; isa/ supplies what it cannot express.

#include <cstddef>
#include <cstdint>

#define MISER_INLINE [[gnu::always_inline]] inline
// g++ keeps an array of vectors in registers only if every loop over it is unrolled.
#define MISER_UNROLL _Pragma("GCC unroll 32")

namespace miser::compute::MISER_ISA {

inline constexpr int kLanes = MISER_LANES;
inline constexpr int kVectorBytes = 4 * kLanes;
inline constexpr int kPanelRows = 2 * kLanes;

using Float = float __attribute__((vector_size(kVectorBytes)));
using Int = int32_t __attribute__((vector_size(kVectorBytes)));
using Bits = uint32_t __attribute__((vector_size(kVectorBytes)));

template <class T>
MISER_INLINE T load(const void* from) {
  T value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
MISER_INLINE void store(void* to, T value) {
  __builtin_memcpy(to, &value, sizeof value);
}

template <class To, class From>
MISER_INLINE To as(From value) {
  return __builtin_bit_cast(To, value);
}

MISER_INLINE Float splat(float value) { return value - Float{}; }
MISER_INLINE Float to_float(Int value) { return __builtin_convertvector(value, Float); }

template <class T>
MISER_INLINE T larger(T a, T b) {
  return a > b ? a : b;
}

template <class T>
MISER_INLINE T smaller(T a, T b) {
  return a < b ? a : b;
}

}  // namespace miser::compute::MISER_ISA
