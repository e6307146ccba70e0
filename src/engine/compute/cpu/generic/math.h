#pragma once

#include "engine/compute/activation.h"
#include "engine/compute/cpu/generic/vectors.h"

namespace miser::compute::MISER_ISA {

inline constexpr float kInfinity = __builtin_inff();

MISER_INLINE Int lane_numbers() {
  Int numbers = {};
  MISER_UNROLL
  for (int lane = 0; lane < kLanes; ++lane) numbers[lane] = lane;
  return numbers;
}

// Absolute values as integers, which order as the floats do, with NaN above all.
MISER_INLINE Int magnitude(Float value) { return as<Int>(value) & 0x7fffffff; }

// The first `count` lanes; the others read as 0.
MISER_INLINE Float load_first(const float* from, int count) {
  if (count >= kLanes) return load<Float>(from);
  Float value = {};
  __builtin_memcpy(&value, from, count * sizeof(float));
  return value;
}

MISER_INLINE void store_first(float* to, int count, Float value) {
  if (count >= kLanes) {
    store(to, value);
  } else {
    __builtin_memcpy(to, &value, count * sizeof(float));
  }
}

MISER_INLINE void store_i16(void* to, Int value) {
  const Bits words = to_words(value, value);
  __builtin_memcpy(to, &words, sizeof words / 2);
}

// A block of activations, unless the instruction set has a better way.
template <int Vectors>
MISER_INLINE void store_block(int8_t* to, const Int (&codes)[Vectors]) {
  MISER_UNROLL
  for (int v = 0; v < Vectors; ++v) store_i8(to + v * kLanes, codes[v]);
}

// e^x for x up to 88, to 2 units in the last place. Below -60 it is 0, which keeps slow subnormals out of later
// products.
MISER_INLINE Float exponential(Float x) {
  // Adding 1.5 * 2^23 leaves a rounded integer in the low bits; 127 more makes it the exponent field of 2^n.
  constexpr float kRounder = 0x1.8p23F + 127;
  const Float shifted = multiply_add(x, splat(1.44269504F), splat(kRounder));
  const Float n = shifted - kRounder;
  const Float r = multiply_add(n, splat(2.12194440e-4F), multiply_add(n, splat(-0.693359375F), x));  // x - n ln 2
  Float series = multiply_add(r, splat(0x1.0e4020p-7F), splat(0x1.573e2ep-5F));
  series = multiply_add(series, r, splat(0x1.555e66p-3F));
  series = multiply_add(series, r, splat(0x1.fffdb6p-2F));
  series = multiply_add(series, r, splat(0x1.ffffecp-1F));
  series = multiply_add(series, r, splat(1));
  return x < -60.0F ? Float{} : series * as<Float>(as<Bits>(shifted) << 23);
}

MISER_INLINE Float times_sigmoid(Float value, Float x) { return value / (1.0F + exponential(smaller(splat(80), -x))); }

template <Activation Kind>
MISER_INLINE Float activate(Float x) {
  if constexpr (Kind == Activation::sigmoid) return times_sigmoid(splat(1), x);
  if constexpr (Kind == Activation::silu) return times_sigmoid(x, x);
  // (1 + tanh(u)) / 2 is the sigmoid of 2u.
  return times_sigmoid(x, x * multiply_add(x * x, splat(0.044715F * 1.59576912F), splat(1.59576912F)));
}

// The exact kind, with Abramowitz and Stegun's erfc (7.1.26), whose error is below 1.5e-7. The coefficients are halved.
MISER_INLINE Float gelu(Float x) {
  const auto size = as<Float>(magnitude(x));
  const Float t = 1.0F / multiply_add(size, splat(0.3275911F * 0.70710678F), splat(1));
  Float series = multiply_add(t, splat(0.5307027145F), splat(-0.7265760135F));
  series = multiply_add(series, t, splat(0.7107068705F));
  series = multiply_add(series, t, splat(-0.142248368F));
  series = multiply_add(series, t, splat(0.127414796F));
  return multiply_add(-size * t, series * exponential(-0.5F * x * x), larger(x, Float{}));
}

}  // namespace miser::compute::MISER_ISA
