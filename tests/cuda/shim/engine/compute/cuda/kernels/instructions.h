#pragma once

// Stands in for the file of this name under src/.

#include <cuda_runtime.h>

#include "core/base/half.h"

namespace miser::compute::cuda {

inline uint32_t pack_f16(float first, float second) {
  return base::float_to_f16(first) | uint32_t{base::float_to_f16(second)} << 16;
}

inline uint32_t pack_bf16(float first, float second) {
  const auto rounded = [](float value) {
    const uint32_t bits = __float_as_uint(value);
    return std::isnan(value) ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  };
  return rounded(first) | rounded(second) << 16;
}

inline float f16_value(uint32_t bits) { return base::f16_to_float(static_cast<uint16_t>(bits)); }

inline uint32_t subtract_bf16(uint32_t a, uint32_t b) {
  return pack_bf16(base::bf16_to_float(a) - base::bf16_to_float(b),
                   base::bf16_to_float(a >> 16) - base::bf16_to_float(b >> 16));
}

inline void mma_f16(uint4 a, uint2 b, float (&sums)[4], int line = __builtin_LINE()) {
  shim::multiply_in_warp(true, {a.x, a.y, a.z, a.w, b.x, b.y}, sums, line);
}

inline void mma_bf16(uint4 a, uint2 b, float (&sums)[4], int line = __builtin_LINE()) {
  shim::multiply_in_warp(false, {a.x, a.y, a.z, a.w, b.x, b.y}, sums, line);
}

inline void let_next_start() {}
inline void await_previous() { shim::await_previous(); }

inline void prefetch(const void* data, int bytes) {
  if (!shim::is_on_device(data, bytes) || (reinterpret_cast<uintptr_t>(data) | bytes) % 16 != 0) __builtin_trap();
}

inline uint4* launch_memory() { return static_cast<uint4*>(shim::launch_memory()); }

}  // namespace miser::compute::cuda
