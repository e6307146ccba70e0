#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>

// What the kernels need beyond CUDA's built-in functions. The tests' host shim has a file of this name, too.
// A word holds a pair of 16-bit floats, the first in its low half.
namespace miser::compute::cuda {

__device__ inline uint32_t pack_f16(float first, float second) {
  const __half2_raw pair = __floats2half2_rn(first, second);
  return pair.x | uint32_t{pair.y} << 16;
}

__device__ inline uint32_t pack_bf16(float first, float second) {
  const __nv_bfloat162_raw pair = __floats2bfloat162_rn(first, second);
  return pair.x | uint32_t{pair.y} << 16;
}

// Of the low half.
__device__ inline float f16_value(uint32_t bits) { return __half2float(__ushort_as_half(static_cast<uint16_t>(bits))); }

__device__ inline uint32_t subtract_bf16(uint32_t a, uint32_t b) {
  uint32_t difference;
  asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(difference) : "r"(b), "r"(0xbf80bf80), "r"(a));  // b * -1 + a
  return difference;
}

// A warp's sums[16][8] += a[16][16] * b[16][8]. With g = lane / 4 and t = lane % 4, a lane has:
//
//   a      the pairs at column 2t of rows g and g + 8, and then those at column 2t + 8
//   b      the pairs at rows 2t and 2t + 8 of column g
//   sums   columns 2t and 2t + 1 of row g, and then of row g + 8
#define MISER_MMA(type)                                                               \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
               ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
               : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])           \
               : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y))
__device__ inline void mma_f16(uint4 a, uint2 b, float (&sums)[4]) { MISER_MMA("f16"); }
__device__ inline void mma_bf16(uint4 a, uint2 b, float (&sums)[4]) { MISER_MMA("bf16"); }
#undef MISER_MMA

// From compute capability 9.0 on, a kernel may start while the one before it still runs (programmatic dependent
// launch). So every thread calls await_previous() before it returns, and before it touches anything but weights and the
// step's plan. What another kernel has written must not be read through the read-only cache, since such loads may be
// moved before the wait.
__device__ inline void let_next_start() {
#if __CUDA_ARCH__ >= 900
  cudaTriggerProgrammaticLaunchCompletion();
#endif
}

__device__ inline void await_previous() {
#if __CUDA_ARCH__ >= 900
  cudaGridDependencySynchronize();
#endif
}

// Starts reading into the L2 cache. The address and the size are multiples of 16.
__device__ inline void prefetch([[maybe_unused]] const void* data, [[maybe_unused]] int bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" : : "l"(data), "r"(bytes));
#endif
}

// The shared memory that the launch asked for.
__device__ inline uint4* launch_memory() {
  extern __shared__ uint4 memory[];
  return memory;
}

}  // namespace miser::compute::cuda
