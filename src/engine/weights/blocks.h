#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>

#include "engine/weights/tensor.h"

// The blocks of quantised tensors.
namespace miser::weights {

inline constexpr std::array<int8_t, 16> kIq4Levels = {-127, -104, -83, -65, -49, -35, -22, -10,
                                                      1,    13,   25,  38,  53,  69,  89,  113};

// A block taken apart without loss. Weight i, in sub-block s, is:
//
//   q8_0, q5_0, q4_0   scale * (codes[i] - Z)                  Z = 128, 16, 8
//   q5_1, q4_1         scale * codes[i] + offset
//   iq4_nl             scale * kIq4Levels[codes[i]]
//   iq4_xs             scale * sub_scales[s] * kIq4Levels[codes[i]]                  s = i / 32
//   q5_k, q4_k         scale * sub_scales[s] * codes[i] + offset * sub_offsets[s]    s = i / 32
//   q6_k, q3_k         scale * sub_scales[s] * (codes[i] - Z)  Z = 32, 4             s = i / 16
struct BlockParts {
  uint16_t scale = 0;   // f16
  uint16_t offset = 0;  // f16; for q5_k and q4_k, the file's dmin negated
  std::array<int8_t, 16> sub_scales;
  std::array<int8_t, 8> sub_offsets;
  std::array<uint8_t, 256> codes;  // the first 32 only, for a block of 32
};

void split_block(TensorType type, const std::byte* block, BlockParts& parts);

// The inverse, for all but q3_k and q4_1.
void join_block(TensorType type, const BlockParts& parts, std::byte* block);

// Any type to floats. `out` is a whole number of blocks.
void dequantize(TensorType type, const std::byte* bytes, std::span<float> out);

}  // namespace miser::weights
