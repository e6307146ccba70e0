#pragma once

#include <cfloat>
#include <cmath>

#include "engine/compute/cuda/kernels/instructions.h"
#include "engine/compute/cuda/kernels/kernels.h"

// What all kernels share: launching, and sums over a warp or a block. A block is whole warps, in one dimension.
namespace miser::compute::cuda {

inline constexpr unsigned kWholeWarp = 0xffffffff;

template <class... Arguments>
cudaError_t launch(void (*kernel)(Arguments...), dim3 blocks, int warps, size_t shared_bytes, const Extent& extent,
                   Arguments... arguments) {
  cudaLaunchConfig_t config = {};
  config.gridDim = blocks;
  config.blockDim = dim3(warps * kLanes);
  config.dynamicSmemBytes = shared_bytes;
  config.stream = extent.stream;
  cudaLaunchAttribute overlap = {cudaLaunchAttributeProgrammaticStreamSerialization};
  overlap.val.programmaticStreamSerializationAllowed = 1;
  config.attrs = &overlap;
  config.numAttrs = extent.overlaps ? 1 : 0;
  return cudaLaunchKernelEx(&config, kernel, arguments...);
}

// How a kernel begins if it has nothing to do while the one before it ends.
__device__ inline void take_turn() {
  let_next_start();
  await_previous();
}

__device__ inline int thread_index() { return static_cast<int>(threadIdx.x); }
__device__ inline int thread_count() { return static_cast<int>(blockDim.x); }
__device__ inline int lane_index() { return thread_index() % kLanes; }
__device__ inline int warp_index() { return thread_index() / kLanes; }
__device__ inline int warp_count() { return thread_count() / kLanes; }
__device__ inline int block_index() { return static_cast<int>(blockIdx.x); }

struct Sum {
  __device__ float operator()(float a, float b) const { return a + b; }
};

struct Most {
  __device__ float operator()(float a, float b) const { return fmaxf(a, b); }
  __device__ uint64_t operator()(uint64_t a, uint64_t b) const { return a > b ? a : b; }
};

// Over each run of kWidth lanes. All of them get the result.
template <int kWidth = kLanes, class T, class Combine>
__device__ T over_lanes(T value, Combine combine) {
#pragma unroll
  for (int step = kWidth / 2; step > 0; step /= 2) value = combine(value, __shfl_xor_sync(kWholeWarp, value, step));
  return value;
}

// Every thread gets the result, and has then seen what the others wrote before. 0 must be neutral.
template <class T, class Combine>
__device__ T over_block(T value, Combine combine) {
  __shared__ T of_warps[kLanes];
  value = over_lanes(value, combine);
  if (lane_index() == 0) of_warps[warp_index()] = value;
  __syncthreads();
  value = over_lanes(lane_index() < warp_count() ? of_warps[lane_index()] : T{0}, combine);
  __syncthreads();
  return value;
}

__device__ inline float activate(Activation activation, float x) {
  // 1 + tanh(y) is twice the sigmoid of 2y.
  const float inner = activation == Activation::gelu_tanh ? 1.5957691216057308F * (x + 0.044715F * x * x * x) : x;
  return (activation == Activation::sigmoid ? 1 : x) / (1 + expf(-inner));
}

__device__ inline float inverse_root_mean(float squares, const NormWeights& norm) {
  return 1 / sqrtf(squares / static_cast<float>(norm.size) + norm.epsilon);
}

__device__ inline void stage(const Staged& staged, int row, int column, float value) {
  if (staged.data == nullptr) return;
  staged.data[int64_t{row} * staged.stride + column] =
      static_cast<uint16_t>(staged.is_f16 ? pack_f16(value, 0) : pack_bf16(value, 0));
}

}  // namespace miser::compute::cuda
