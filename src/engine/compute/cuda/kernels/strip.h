#pragma once

#include <type_traits>

#include "engine/compute/cuda/kernels/threads.h"

namespace miser::compute::cuda {

// A lane's part of a strip, in registers: 8 columns of each block, in the rows lane / 4 (half 0) and 8 further (half
// 1). Every index must be known once loops are unrolled.
template <Coding kCoding, int kBits>
struct Strip {
  __host__ __device__ static constexpr Format format() { return {kCoding, kBits}; }

  uint32_t words[format().code_words()];
  uint32_t scales[2][4];

  __device__ Strip(const Weights& weights, int tile, int strip, int lane) {
    const std::byte* const tile_start = weights.data + tile * weights.tile_bytes();
    const std::byte* const start = tile_start + int64_t{strip} * format().strip_bytes();
#pragma unroll
    for (int i = 0; i < format().code_words() / 4; ++i) {
      const int row = lane / 4 + i % 2 * 8;
      const int column = strip * kStripColumns + i / 2 * kBlockColumns + format().column_of(lane, 0);
      const std::byte* const at = format().is_float()
                                      ? tile_start + 2 * (row * weights.strips() * kStripColumns + column)
                                      : start + 16 * (i * kLanes + lane);
      const uint4 run = __ldcs(reinterpret_cast<const uint4*>(at));  // read once, so not worth a place in the caches
      words[4 * i] = run.x, words[4 * i + 1] = run.y, words[4 * i + 2] = run.z, words[4 * i + 3] = run.w;
    }
#pragma unroll
    for (int i = 0; i < format().scale_words(); ++i) {
      const uint2 both =
          __ldcs(reinterpret_cast<const uint2*>(start + 4 * kLanes * format().code_words()) + 8 * i + lane / 4);
      scales[0][i] = both.x, scales[1][i] = both.y;
    }
  }

  // Two floats, or two codes less their zero, which bf16 holds exactly: up to 127, the bits of 128 plus n are 128 + n.
  __device__ uint32_t pair(int block, int half, int index) const {
    constexpr uint32_t k128 = 0x43004300;
    const PairPlace low = place_of(kBits == 6 ? 4 : kBits, block, half, index);
    const uint32_t bits = words[low.word] >> low.shift;
    if constexpr (kBits == 16) {
      return bits;
    } else if constexpr (kBits == 8) {
      return subtract_bf16((bits & 0x007f007f) | k128, (bits & 0x00800080) | k128);  // the sign makes it 256
    } else {
      uint32_t codes = (bits & 0x000f000f) | k128;
      if constexpr (kBits == 6) {
        const PairPlace high = place_of(2, block, half, index);
        const uint32_t word = words[kLowPlaneWords + high.word];
        codes |= (high.shift < 4 ? word << (4 - high.shift) : word >> (high.shift - 4)) & 0x00300030;
      }
      return subtract_bf16(codes, k128 + 0x00010001 * format().zero());
    }
  }

  // The block's scale, and then its offset or its second half's scale.
  __device__ float2 terms(int block, int half) const {
    const uint32_t(&own)[4] = scales[half];
    if constexpr (kCoding == Coding::plain) {
      return {f16_value(own[block / 2] >> block % 2 * 16), 0};
    } else if constexpr (kCoding == Coding::affine) {
      return {f16_value(own[block]), f16_value(own[block] >> 16)};
    } else {
      const uint32_t factors = own[block / 2] >> block % 2 * 16;
      return {f16_value(own[2]) * static_cast<float>(static_cast<int8_t>(factors)),
              f16_value(kCoding == Coding::split ? own[2] : own[2] >> 16) *
                  static_cast<float>(static_cast<int8_t>(factors >> 8))};
    }
  }

  __device__ float2 weights_of(int block, int half, int index) const {
    const uint32_t bits = pair(block, half, index);
    if constexpr (kCoding == Coding::f16) {
      return {f16_value(bits), f16_value(bits >> 16)};
    } else {
      const float2 codes = {__uint_as_float(bits << 16), __uint_as_float(bits & 0xffff0000)};
      if constexpr (kCoding == Coding::bf16) {
        return codes;
      } else {
        const float2 own = terms(block, half);
        const float scale = kCoding == Coding::split && index >= 2 ? own.y : own.x;
        const float offset = format().has_offset() ? own.y : 0;
        return {scale * codes.x + offset, scale * codes.y + offset};
      }
    }
  }
};

// Returns use(std::type_identity<Strip<...>>()).
template <class Use>
cudaError_t with_strip(Format format, const Use& use) {
  cudaError_t result = cudaErrorInvalidValue;
  const auto among = [&]<class... Strips>(std::type_identity<Strips>... types) {
    ((format == Strips::format() ? void(result = use(types)) : void()), ...);
  };
  using enum Coding;
  using std::type_identity;
  among(type_identity<Strip<bf16, 16>>(), type_identity<Strip<f16, 16>>(), type_identity<Strip<plain, 4>>(),
        type_identity<Strip<affine, 4>>(), type_identity<Strip<nested, 4>>(), type_identity<Strip<split, 4>>(),
        type_identity<Strip<plain, 6>>(), type_identity<Strip<affine, 6>>(), type_identity<Strip<nested, 6>>(),
        type_identity<Strip<split, 6>>(), type_identity<Strip<plain, 8>>(), type_identity<Strip<split, 8>>());
  return result;
}

}  // namespace miser::compute::cuda
