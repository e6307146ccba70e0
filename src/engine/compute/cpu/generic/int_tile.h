#pragma once

// Quantised weights times 8-bit activations.
//
// A block of weights is unpacked into registers once and stays there while every token passes by, so the cost of a
// layout is paid once per panel, and memory is read at an even pace whatever the number of tokens. Each sum adds its
// blocks in one order with the same operations, so it cannot depend on the other tokens.

#include "engine/compute/cpu/generic/codes.h"
#include "engine/compute/cpu/generic/math.h"

namespace miser::compute::MISER_ISA {

// How far ahead of its use a weight is asked for, in each stream, for the first-level cache and for the second.
inline constexpr int kNearBytes = 640;
inline constexpr int kFarBytes = 3072;

// Where a dot product first adds two products in 16 bits, unsigned 8-bit codes would saturate if two neighbouring
// activations summed to more than 128. The scale then allows for such sums too, which costs a fraction of a bit.
template <Layout L>
inline constexpr bool kBoundPairs = kPairsSaturate && kCodeBits<L> == 8;

template <Layout L>
MISER_INLINE float block_range(const float* in) {
  Int largest = {};
  MISER_UNROLL
  for (int i = 0; i < kBlock; i += kLanes) {
    const auto values = load<Float>(in + i);
    largest = larger(largest, magnitude(values));
    if constexpr (kBoundPairs<L>) {
      const Float pairs = values + as<Float>(as<Pairs>(values) >> 32);
      largest = larger(largest, magnitude(pairs * (127 / 127.9F)));  // rounding adds less than 1 to a pair
    }
  }
  return larger(1e-30F, as<float>(largest_lane(largest)));  // keeps a NaN
}

template <Layout L>
void quantize_activations(const float* in, int cols, Activations out, int stride) {
  // The ranges go first, so that many blocks' chains of dependent instructions overlap.
  constexpr int kBatch = 16;
  float inverses[kBatch];
  for (int done = 0; done < cols / kBlock; done += kBatch) {
    const int count = smaller(kBatch, cols / kBlock - done);
    for (int i = 0; i < count; ++i) {
      const float range = block_range<L>(in + i * kBlock);
      inverses[i] = 127 / range;
      out.terms[i * stride].scale = range * (1.0F / 127);
    }
    for (int i = 0; i < count; ++i, in += kBlock, out.codes += stride * kCodeBytes, out.terms += stride) {
      Int codes[kBlock / kLanes];
      Bits sums[kBlock / L.sub_block] = {};  // unsigned, since the codes of a NaN overflow
      MISER_UNROLL
      for (int v = 0; v < kBlock / kLanes; ++v) {
        codes[v] = round_to_int(load<Float>(in + v * kLanes) * inverses[i]);
        sums[v * kLanes / L.sub_block] += as<Bits>(codes[v]);
      }
      store_block(out.codes, codes);
      MISER_UNROLL
      for (int sub = 0; sub < kBlock / L.sub_block; ++sub) {
        out.terms->sums[sub] =
            out.terms->scale * (lane_sum(to_float(as<Int>(sums[sub]))) * (L.affine ? 1 : -kZeroCode<L>));
      }
    }
  }
}

// The scales of some vectors of a block.
template <Layout L, int Vectors>
struct BlockScales {
  static constexpr int kSubBlocks = BlockCursor<L>::kSubBlocks;
  static constexpr int kSteps = BlockCursor<L>::kSteps;

  Float scales[kSubBlocks][Vectors];
  Float offsets[Vectors];

  MISER_INLINE BlockScales(const BlockCursor<L>& block, int first_vector) {
    MISER_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      MISER_UNROLL
      for (int sub = 0; sub < kSubBlocks; ++sub) scales[sub][v] = block.scale(sub, first_vector + v);
      if constexpr (L.affine) offsets[v] = block.offset(first_vector + v);
    }
  }

  // Adds the block's products with some tokens to their sums. codes(vector, step) gives its weights.
  template <int Tokens, class Codes>
  MISER_INLINE void add(const Codes& codes, Activations in, float* __restrict sums) const {
    MISER_UNROLL
    for (int sub = 0; sub < kSubBlocks; ++sub) {
      Int dots[Tokens][Vectors];
      const auto weights = [&](int v, int step) MISER_INLINE_LAMBDA { return codes(v, sub * kSteps + step); };
      block_dot<kCodeBits<L>, kSteps>(weights, in.codes + sub * L.sub_block, dots);
      MISER_UNROLL
      for (int t = 0; t < Tokens; ++t) {
        const Float scale = splat(in.terms[t].scale);
        const Float term = splat(in.terms[t].sums[sub]);
        MISER_UNROLL
        for (int v = 0; v < Vectors; ++v) {
          float* const at = sums + t * kPanelRows + v * kLanes;
          const Float dot = to_float(dots[t][v]);
          if constexpr (L.affine) {
            store(at, multiply_add(term, offsets[v], multiply_add(dot * scale, scales[sub][v], load<Float>(at))));
          } else {
            store(at, multiply_add(multiply_add(dot, scale, term), scales[sub][v], load<Float>(at)));
          }
        }
      }
    }
  }
};

MISER_INLINE Activations after(Activations in, int blocks) {
  return {in.codes + blocks * kCodeBytes, in.terms + blocks};
}

// Calls add(the block's weights, its activations) for each block of a panel.
template <Layout L, class Add>
MISER_INLINE void for_each_block(const PanelProduct& product, int tokens, const Add& add) {
  Activations in = product.quantized;
  BlockCursor<L> block(product.panel);
#pragma GCC unroll 1
  for (int cols = product.panel.cols; cols > 0; cols -= kBlock, block.advance(), in = after(in, tokens)) {
    if constexpr (kStreamCache == Cache::second) block.template prefetch<Cache::second>(kFarBytes);
    if (kStreamCache == Cache::first || tokens > 16) block.template prefetch<Cache::first>(kNearBytes);
    add(block, in);
  }
}

// For a few tokens, each vector of codes is used as it is unpacked.
template <Layout L, int Tokens>
void multiply_few(const PanelProduct& product) {
  alignas(64) float sums[Tokens * kPanelRows] = {};
  for_each_block<L>(product, Tokens, [&](const BlockCursor<L>& block, Activations in) MISER_INLINE_LAMBDA {
    const auto codes = [&](int v, int step) MISER_INLINE_LAMBDA { return block.codes(v, step); };
    BlockScales<L, 2>(block, 0).template add<Tokens>(codes, in, sums);
  });
  MISER_UNROLL
  for (int i = 0; i < Tokens * kPanelRows; i += kLanes) store(product.sums + i, load<Float>(sums + i));
}

template <Layout L>
void multiply_many(const PanelProduct& product) {
  const int tokens = product.tokens;
  float* const sums = product.sums;
  for (int i = 0; i < tokens * kPanelRows; i += kLanes) store(sums + i, Float{});
  for_each_block<L>(product, tokens, [&](const BlockCursor<L>& block, Activations first) MISER_INLINE_LAMBDA {
#pragma GCC unroll 1
    for (int vector = 0; vector < 2; vector += kTileVectors) {
      Bits held[kTileVectors][kBlockSteps];
      MISER_UNROLL
      for (int i = 0; i < kTileVectors * kBlockSteps; ++i) {
        held[i / kBlockSteps][i % kBlockSteps] = block.codes(vector + i / kBlockSteps, i % kBlockSteps);
      }
      const auto codes = [&](int v, int step) MISER_INLINE_LAMBDA { return held[v][step]; };
      const BlockScales<L, kTileVectors> scales(block, vector);

      Activations in = first;
      float* at = sums + vector * kLanes;
      const auto take = [&]<int Tokens>() MISER_INLINE_LAMBDA {
        scales.template add<Tokens>(codes, in, at);
        in = after(in, Tokens);
        at += Tokens * kPanelRows;
      };
#pragma GCC unroll 1
      for (int tiles = tokens / kTileTokens; tiles > 0; --tiles) take.template operator()<kTileTokens>();
      if (kTileTokens > 2 && (tokens & 2) != 0) take.template operator()<2>();
      if (kTileTokens > 1 && (tokens & 1) != 0) take.template operator()<1>();
    }
  });
}

template <Layout L>
void multiply_codes(const PanelProduct& product) {
  static_assert(kTileTokens == 1 || kTileTokens == 2 || kTileTokens == 4);
  if (product.tokens == 1) return multiply_few<L, 1>(product);
  if constexpr (kTileVectors == 1 && kTileTokens == 4) {
    if (product.tokens == 2) return multiply_few<L, 2>(product);
    if (product.tokens == 3) return multiply_few<L, 3>(product);
    if (product.tokens == 4) return multiply_few<L, 4>(product);
  }
  multiply_many<L>(product);
}

}  // namespace miser::compute::MISER_ISA
