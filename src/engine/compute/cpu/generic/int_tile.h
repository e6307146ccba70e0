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
// With a few tokens, arithmetic takes about as long as reading, and a longer lead overlaps the two better.
inline constexpr int kFewTokensBytes = 1536;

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

// Some vectors of a block, which are unpacked as they are used.
template <Layout L>
struct PackedVectors {
  const BlockCursor<L>& block;
  int first;

  MISER_INLINE Bits codes(int v, int step) const { return block.codes(first + v, step); }
  MISER_INLINE Float scale(int sub, int v) const { return block.scale(sub, first + v); }
  MISER_INLINE Float offset(int v) const { return block.offset(first + v); }
};

// The same, unpacked once for many tokens.
template <Layout L, int Vectors>
class HeldVectors {
 public:
  MISER_INLINE explicit HeldVectors(PackedVectors<L> packed) {
    MISER_UNROLL
    for (int i = 0; i < Vectors * kBlockSteps; ++i)
      codes_[i / kBlockSteps][i % kBlockSteps] = packed.codes(i / kBlockSteps, i % kBlockSteps);
    MISER_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      MISER_UNROLL
      for (int sub = 0; sub < BlockCursor<L>::kSubBlocks; ++sub) scales_[sub][v] = packed.scale(sub, v);
      if constexpr (L.affine) offsets_[v] = packed.offset(v);
    }
  }

  MISER_INLINE Bits codes(int v, int step) const { return codes_[v][step]; }
  MISER_INLINE Float scale(int sub, int v) const { return scales_[sub][v]; }
  MISER_INLINE Float offset(int v) const { return offsets_[v]; }

 private:
  Bits codes_[Vectors][kBlockSteps];
  Float scales_[BlockCursor<L>::kSubBlocks][Vectors];
  Float offsets_[Vectors];
};

// Adds the products of a block's vectors with some tokens to their sums.
template <Layout L, int Tokens, int Vectors, class Weights>
MISER_INLINE void add_products(const Weights& weights, Activations in, float* __restrict sums) {
  constexpr int kSteps = BlockCursor<L>::kSteps;
  MISER_UNROLL
  for (int sub = 0; sub < BlockCursor<L>::kSubBlocks; ++sub) {
    Int dots[Tokens][Vectors];
    const auto codes = [&](int v, int step) MISER_INLINE_LAMBDA { return weights.codes(v, sub * kSteps + step); };
    block_dot<kCodeBits<L>, kSteps>(codes, in.codes + sub * L.sub_block, dots);
    // The scales come only now, since the dot products need every register.
    Float scales[Vectors];
    Float offsets[Vectors];
    MISER_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      scales[v] = weights.scale(sub, v);
      if constexpr (L.affine) offsets[v] = weights.offset(v);
    }
    MISER_UNROLL
    for (int t = 0; t < Tokens; ++t) {
      const Float scale = splat(in.terms[t].scale);
      const Float term = splat(in.terms[t].sums[sub]);
      MISER_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        float* const at = sums + t * kPanelRows + v * kLanes;
        const Float dot = to_float(dots[t][v]);
        if constexpr (L.affine) {
          store(at, multiply_add(term, offsets[v], multiply_add(dot * scale, scales[v], load<Float>(at))));
        } else {
          store(at, multiply_add(multiply_add(dot, scale, term), scales[v], load<Float>(at)));
        }
      }
    }
    // Else g++ keeps these sums and their activations for the next sub-block or vector, and spills them.
    if constexpr (Tokens > kTileTokens && L.sub_block < kBlock) asm volatile("" : : "r"(sums) : "memory");
  }
}

MISER_INLINE Activations after(Activations in, int blocks) {
  return {in.codes + blocks * kCodeBytes, in.terms + blocks};
}

// Calls add(the block's weights, its activations) for each block of a panel.
template <Layout L, class Add>
MISER_INLINE void for_each_block(const PanelProduct& product, int tokens, int near_bytes, const Add& add) {
  Activations in = product.quantized;
  BlockCursor<L> block(product.panel);
#pragma GCC unroll 1
  for (int cols = product.panel.cols; cols > 0; cols -= kBlock, block.advance(), in = after(in, tokens)) {
    if constexpr (kStreamCache == Cache::second) block.template prefetch<Cache::second>(kFarBytes);
    if (kStreamCache == Cache::first || tokens > 16) block.template prefetch<Cache::first>(near_bytes);
    add(block, in);
  }
}

// For a few tokens, each vector of codes is used as it is unpacked.
template <Layout L, int Tokens>
void multiply_few(const PanelProduct& product) {
  // Where the registers cannot hold both vectors' dot products, the vectors take turns.
  constexpr int kVectors = 2 * Tokens + 4 <= kRegisters ? 2 : 1;
  alignas(64) float sums[Tokens * kPanelRows] = {};
  constexpr int kLead = Tokens == 1 ? kNearBytes : kFewTokensBytes;
  for_each_block<L>(product, Tokens, kLead, [&](const BlockCursor<L>& block, Activations in) MISER_INLINE_LAMBDA {
    MISER_UNROLL
    for (int vector = 0; vector < 2; vector += kVectors)
      add_products<L, Tokens, kVectors>(PackedVectors<L>{block, vector}, in, sums + vector * kLanes);
  });
  MISER_UNROLL
  for (int i = 0; i < Tokens * kPanelRows; i += kLanes) store(product.sums + i, load<Float>(sums + i));
}

template <Layout L>
void multiply_many(const PanelProduct& product) {
  const int tokens = product.tokens;
  float* const sums = product.sums;
  for (int i = 0; i < tokens * kPanelRows; i += kLanes) store(sums + i, Float{});
  for_each_block<L>(product, tokens, kNearBytes,
                    [&](const BlockCursor<L>& block, Activations first) MISER_INLINE_LAMBDA {
#pragma GCC unroll 1
                      for (int vector = 0; vector < 2; vector += kTileVectors) {
                        const HeldVectors<L, kTileVectors> held({block, vector});
                        Activations in = first;
                        float* at = sums + vector * kLanes;
                        const auto take = [&]<int Tokens>() MISER_INLINE_LAMBDA {
                          add_products<L, Tokens, kTileVectors>(held, in, at);
                          in = after(in, Tokens);
                          at += Tokens * kPanelRows;
                        };
#pragma GCC unroll 1
                        for (int tiles = tokens / kTileTokens; tiles > 0; --tiles)
                          take.template operator()<kTileTokens>();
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
    static constexpr void (*kFew[])(const PanelProduct&) = {multiply_few<L, 2>, multiply_few<L, 3>, multiply_few<L, 4>,
                                                            multiply_few<L, 5>, multiply_few<L, 6>, multiply_few<L, 7>,
                                                            multiply_few<L, 8>};
    if (product.tokens <= 8) return kFew[product.tokens - 2](product);
  }
  multiply_many<L>(product);
}

}  // namespace miser::compute::MISER_ISA
