#pragma once

// Quantised weights times 8-bit activations.
//
// A block of weights is unpacked into registers once and stays there while every token passes by, so the cost of a
// layout is paid once per panel, and memory is read at an even pace whatever the number of tokens. Each sum adds its
// blocks in one order with the same operations, so it cannot depend on the other tokens.

#include "engine/compute/cpu/generic/codes.h"
#include "engine/compute/cpu/generic/math.h"

namespace miser::compute::MISER_ISA {

// How far ahead of its use a weight is asked for.
inline constexpr int kPrefetchBytes = 2048;

// Where a dot product first adds two products in 16 bits, unsigned 8-bit codes would saturate if two neighbouring
// activations summed to more than 128. The scale then allows for such sums too, which costs a fraction of a bit.
template <Layout L>
inline constexpr bool kBoundPairs = kPairsSaturate && kCodeBits<L> == 8;

template <Layout L>
void quantize_activations(const float* in, int cols, ActivationBlock* out, int stride) {
  using Pairs = uint64_t __attribute__((vector_size(kVectorBytes)));
  constexpr int kVectors = kBlock / kLanes;
  constexpr int kPerSubBlock = L.sub_block / kLanes;
  for (; cols > 0; cols -= kBlock, in += kBlock, out += stride) {
    Float values[kVectors];
    Int largest = {};
    MISER_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      values[v] = load<Float>(in + v * kLanes);
      largest = larger(largest, magnitude(values[v]));
      if constexpr (kBoundPairs<L>) {
        const Float pairs = values[v] + as<Float>(as<Pairs>(values[v]) >> 32);
        largest = larger(largest, magnitude(pairs * (127 / 127.9F)));  // rounding adds less than 1 to a pair
      }
    }
    const float range = larger(1e-30F, as<float>(largest_lane(largest)));  // keeps a NaN
    const float inverse = 127 / range;
    out->scale = range * (1.0F / 127);
    MISER_UNROLL
    for (int sub = 0; sub < kBlock / L.sub_block; ++sub) {
      Int sum = {};
      MISER_UNROLL
      for (int v = sub * kPerSubBlock; v < (sub + 1) * kPerSubBlock; ++v) {
        const Int codes = round_to_int(values[v] * inverse);
        store_i8(out->codes + v * kLanes, codes);
        sum += codes;
      }
      out->sums[sub] = out->scale * (lane_sum(to_float(sum)) * (L.affine ? 1 : -kZeroCode<L>));
    }
  }
}

// kTileVectors vectors of a block, in registers.
template <Layout L>
struct IntTile {
  static constexpr int kSubBlocks = Group<L>::kSubBlocks;
  static constexpr int kSteps = kBlockSteps / kSubBlocks;

  Bits codes[kSubBlocks][kTileVectors][kSteps];
  Float scales[kSubBlocks][kTileVectors];
  Float offsets[kTileVectors];

  MISER_INLINE IntTile(Group<L> group, int block, int first_vector) {
    MISER_UNROLL
    for (int v = 0; v < kTileVectors; ++v) {
      MISER_UNROLL
      for (int step = 0; step < kBlockSteps; ++step) {
        codes[step / kSteps][v][step % kSteps] = group.codes(block, first_vector + v, step);
      }
      MISER_UNROLL
      for (int sub = 0; sub < kSubBlocks; ++sub)
        scales[sub][v] = group.scale(block * kSubBlocks + sub, first_vector + v);
      if constexpr (L.affine) offsets[v] = group.offset(block, first_vector + v);
    }
  }

  template <int Tokens>
  MISER_INLINE void add(const ActivationBlock* __restrict in, float* __restrict sums) const {
    MISER_UNROLL
    for (int sub = 0; sub < kSubBlocks; ++sub) {
      Int dots[Tokens][kTileVectors];
      block_dot<kCodeBits<L>>(codes[sub], in->codes + sub * L.sub_block, sizeof(ActivationBlock), dots);
      MISER_UNROLL
      for (int t = 0; t < Tokens; ++t) {
        const Float scale = splat(in[t].scale);
        const Float term = splat(in[t].sums[sub]);
        MISER_UNROLL
        for (int v = 0; v < kTileVectors; ++v) {
          float* const at = sums + t * kPanelRows + v * kLanes;
          const Float dot = to_float(dots[t][v]);
          if constexpr (L.affine) {
            store(at, multiply_add(dot * scale, scales[sub][v], multiply_add(term, offsets[v], load<Float>(at))));
          } else {
            store(at, multiply_add(multiply_add(dot, scale, term), scales[sub][v], load<Float>(at)));
          }
        }
      }
    }
  }
};

template <Layout L>
void multiply_codes(const PanelProduct& product) {
  constexpr int kBlockShare = Group<L>::kBytes / Group<L>::kBlocks;
  const int tokens = product.tokens;
  float* const sums = product.sums;
  for (int i = 0; i < tokens * kPanelRows; i += kLanes) store(sums + i, Float{});

  const ActivationBlock* in = product.blocks;
  Group<L> group{product.panel};
  for (int cols = product.cols; cols > 0; cols -= L.group, group.start += group.kBytes) {
    for (int block = 0; block < group.kBlocks; ++block, in += tokens) {
      MISER_UNROLL
      for (int line = 0; line < kBlockShare; line += 64) {
        __builtin_prefetch(group.start + block * kBlockShare + line + kPrefetchBytes);
      }
      MISER_UNROLL
      for (int v = 0; v < 2; v += kTileVectors) {
        const IntTile<L> tile(group, block, v);
        int t = 0;
        for (; t + kTileTokens <= tokens; t += kTileTokens) {
          tile.template add<kTileTokens>(in + t, sums + t * kPanelRows + v * kLanes);
        }
        for (; t < tokens; ++t) tile.template add<1>(in + t, sums + t * kPanelRows + v * kLanes);
      }
    }
  }
}

}  // namespace miser::compute::MISER_ISA
