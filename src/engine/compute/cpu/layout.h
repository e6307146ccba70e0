#pragma once

#include <cstdint>

#include "engine/weights/tensor.h"

// How weights lie in memory.
//
// A matrix is cut into panels of two vectors of rows, one row to a 32-bit lane. In a gated matrix the first vector is
// gate rows and the second the matching up rows. Float weights are [panel][column][row].
//
// Quantised weights lie in five streams, each in the order [panel][column], because a core reads several streams from
// memory faster than one. The first has a header for each group of 32 or 256 columns:
//
//   scales       f16 [row]
//   offsets      f16 [row]              if affine
//   sub_scales   i8  [sub-block][row]   in groups of 256
//   sub_offsets  i8  [sub-block][row]   in affine groups of 256
//
// The codes of a block of 32 columns are, for each vector, one plane of [lane][4 bytes] for each bit of a code. Each
// vector has a stream for the first half of its planes, and one for the rest.
//
// A block is 8 steps of 4 columns, and byte j of a lane belongs to column 4 * step + j (but see kRotates). The first
// `low_bits` planes hold the low bits of steps 0, 1, ... from bit 0 up, and the others likewise hold the high bits.
// Codes of six bits lie otherwise: see SixBitPlanes.
namespace miser::compute {

inline constexpr int kBlock = 32;
inline constexpr int kBlockSteps = 8;

// Between streams, so that they do not fall into the same cache sets.
inline constexpr int kStreamGap = 13 * 64;
inline constexpr int kStreamGaps = 4;

struct Layout {
  weights::TensorType type;
  int low_bits;
  int high_bits;
  int zero;  // the code that stands for 0
  int group;
  int sub_block;  // columns that share a scale
  bool affine;
  bool levels;  // codes index weights::kIq4Levels

  // Sizes in bytes per row. They are only evaluated while compiling: see kernels.h.
  consteval int sub_blocks() const { return group == kBlock ? 0 : group / sub_block; }
  consteval int sub_scales_at() const { return affine ? 4 : 2; }
  consteval int sub_offsets_at() const { return sub_scales_at() + sub_blocks(); }
  consteval int header_bytes() const { return sub_offsets_at() + (affine ? sub_blocks() : 0); }
  consteval int group_bytes() const { return header_bytes() + group * (low_bits + high_bits) / 8; }
};

inline constexpr int kLayoutCount = 11;
inline constexpr Layout kLayouts[kLayoutCount] = {
    // type, low and high bits, zero, group, sub-block, affine, levels
    {weights::TensorType::q8_0, 8, 0, 128, 32, 32, false, false},
    {weights::TensorType::q6_k, 4, 2, 32, 256, 16, false, false},
    {weights::TensorType::q5_k, 4, 1, 0, 256, 32, true, false},
    {weights::TensorType::q5_1, 4, 1, 0, 32, 32, true, false},
    {weights::TensorType::q5_0, 4, 1, 16, 32, 32, false, false},
    {weights::TensorType::q4_k, 4, 0, 0, 256, 32, true, false},
    {weights::TensorType::q4_1, 4, 0, 0, 32, 32, true, false},
    {weights::TensorType::q4_0, 4, 0, 8, 32, 32, false, false},
    {weights::TensorType::iq4_xs, 4, 0, 128, 256, 32, false, true},
    {weights::TensorType::iq4_nl, 4, 0, 128, 32, 32, false, true},
    {weights::TensorType::q3_k, 2, 1, 4, 256, 16, false, false},
};

}  // namespace miser::compute
