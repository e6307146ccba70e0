// Products for few tokens, which are bound by reading the weights.
//
// A block has two tiles of weights and up to 32 tokens. Its warps take the tiles' strips in turns, so a matrix of a few
// thousand rows still has enough loads in flight. Weights are the tensor cores' 16 rows, and tokens their 8 columns.
// Codes are multiplied as they are and the sums are scaled in floats, so no weight is rounded.

#include <algorithm>

#include "engine/compute/cuda/kernels/strip.h"

namespace miser::compute::cuda {
namespace {

constexpr int kGroupTokens = 8;
constexpr int kPrefetchedBytes = 32 << 10;  // of a tile. On an H200, 128 KB was slower than none

// The sums of several groups need more registers than 16 warps leave to each.
__host__ __device__ constexpr int most_warps(int groups) { return groups == 1 ? 16 : 8; }

// The lane's four pairs of a token's block.
template <class S>
__device__ uint4 load_inputs(const Staged& in, int token, int tokens, int first_column) {
  const int column = first_column + S::format().column_of(lane_index(), 0);
  if (token >= tokens || column >= in.stride) return {0, 0, 0, 0};
  const uint16_t* const at = in.data + int64_t{token} * in.stride + column;
  if constexpr (S::format().coding == Coding::split) {
    const uint2 first = *reinterpret_cast<const uint2*>(at);
    const uint2 second = *reinterpret_cast<const uint2*>(at + kBlockColumns / 2);
    return {first.x, first.y, second.x, second.y};
  } else {
    return *reinterpret_cast<const uint4*>(at);
  }
}

// A block of a tile, ready for any number of tokens.
template <class S>
struct Operands {
  uint4 first, second;
  float2 terms[2];

  __device__ Operands(const S& strip, int block)
      : first{strip.pair(block, 0, 0), strip.pair(block, 1, 0), strip.pair(block, 0, 1), strip.pair(block, 1, 1)},
        second{strip.pair(block, 0, 2), strip.pair(block, 1, 2), strip.pair(block, 0, 3), strip.pair(block, 1, 3)} {
    if constexpr (!S::format().is_float()) terms[0] = strip.terms(block, 0), terms[1] = strip.terms(block, 1);
  }

  // `totals` are the sums of the tokens' inputs.
  __device__ void multiply(uint4 in, const float (&totals)[4], float (&sums)[4]) const {
    constexpr Format kFormat = S::format();
    if constexpr (kFormat.coding == Coding::f16) {
      mma_f16(first, {in.x, in.y}, sums);
      mma_f16(second, {in.z, in.w}, sums);
    } else if constexpr (kFormat.coding == Coding::bf16) {
      mma_bf16(first, {in.x, in.y}, sums);
      mma_bf16(second, {in.z, in.w}, sums);
    } else {
      float dots[4] = {};
      float later[4] = {};
      mma_bf16(first, {in.x, in.y}, dots);
      mma_bf16(second, {in.z, in.w}, kFormat.coding == Coding::split ? later : dots);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        sums[i] += terms[i / 2].x * dots[i];
        if constexpr (kFormat.coding == Coding::split) sums[i] += terms[i / 2].y * later[i];
        if constexpr (kFormat.has_offset()) sums[i] += terms[i / 2].y * totals[i];
      }
    }
  }
};

// Adds up the warps' sums for a group of tokens, in the order of the warps.
__device__ void store_group(const Multiply& op, const float (&sums)[2][4], const int (&tiles)[2], int first_token,
                            int tokens) {
  __shared__ float parts[most_warps(1)][2][kGroupTokens][kTileRows];
  const int lane = lane_index();
#pragma unroll
  for (int i = 0; i < 8; ++i)
    parts[warp_index()][i / 4][lane % 4 * 2 + i % 2][lane / 4 + i / 2 % 2 * 8] = sums[i / 4][i % 4];
  __syncthreads();
  for (int i = thread_index(); i < kGroupTokens * kTileRows; i += thread_count()) {
    const int token = first_token + i / kTileRows;
    if (token >= tokens) break;
    float results[2] = {};
    for (int warp = 0; warp < warp_count(); ++warp) {
      results[0] += parts[warp][0][i / kTileRows][i % kTileRows];
      results[1] += parts[warp][1][i / kTileRows][i % kTileRows];
    }
    if (op.store == Store::gate) results[0] = activate(op.activation, results[0]) * results[1];
#pragma unroll
    for (int own = 0; own < 2; ++own) {
      const int output = tiles[own] * kTileRows + i % kTileRows;
      if (output >= op.out.width) continue;  // as `up` always is
      const float result = op.bias == nullptr ? results[own] : results[own] + op.bias[output];
      float& out = op.out.row(token)[output];
      out = op.store == Store::add ? out + result : result;
      stage(op.staged, token, output, result);
    }
  }
  __syncthreads();
}

// Starts reading the block's first strips. Its first warp has a lane for each row of the two tiles.
template <class S>
__device__ void prefetch_tiles(const Weights& weights, const int (&tiles)[2]) {
  const int lane = thread_index();
  if (lane >= 2 * kTileRows) return;
  const std::byte* const tile = weights.data + (lane < kTileRows ? tiles[0] : tiles[1]) * weights.tile_bytes();
  const int bytes = min(static_cast<int>(weights.tile_bytes()), kPrefetchedBytes);
  if constexpr (S::format().is_float()) {
    prefetch(tile + lane % kTileRows * (weights.tile_bytes() / kTileRows), bytes / kTileRows);
  } else if (lane % kTileRows == 0) {
    prefetch(tile, bytes);
  }
}

// Blocks that share weights are neighbours, so that the later one finds them in the cache.
template <class S, int kGroups>
__global__ void __launch_bounds__(most_warps(kGroups) * kLanes, 1) multiply_few(Multiply op, int passes) {
  let_next_start();
  const int tokens = op.set->count;
  const int first_token = block_index() % passes * kGroups * kGroupTokens;
  const int index = block_index() / passes;
  const bool gated = op.store == Store::gate;
  const int tiles[2] = {gated ? index : 2 * index, gated ? index + parts_of(op.out.width, kTileRows) : 2 * index + 1};
  if (first_token == 0) prefetch_tiles<S>(op.weights, tiles);
  await_previous();
  if (first_token >= tokens) return;
  const auto is_used = [&](int group) { return group == 0 || first_token + group * kGroupTokens < tokens; };

  float sums[kGroups][2][4] = {};
  for (int at = warp_index(); at < op.weights.strips(); at += warp_count()) {
    const S strips[2] = {{op.weights, tiles[0], at, lane_index()}, {op.weights, tiles[1], at, lane_index()}};
#pragma unroll
    for (int block = 0; block < kStripBlocks; ++block) {
      const Operands<S> operands[2] = {{strips[0], block}, {strips[1], block}};
#pragma unroll
      for (int group = 0; group < kGroups; ++group) {
        if (!is_used(group)) continue;
        const uint4 in = load_inputs<S>(op.in, first_token + group * kGroupTokens + lane_index() / 4, tokens,
                                        at * kStripColumns + block * kBlockColumns);
        float totals[4] = {};
        if constexpr (S::format().has_offset()) {
          constexpr uint32_t kOnes = 0x3f803f80;
          mma_bf16({kOnes, kOnes, kOnes, kOnes}, {in.x, in.y}, totals);
          mma_bf16({kOnes, kOnes, kOnes, kOnes}, {in.z, in.w}, totals);
        }
        operands[0].multiply(in, totals, sums[group][0]);
        operands[1].multiply(in, totals, sums[group][1]);
      }
    }
  }
#pragma unroll
  for (int group = 0; group < kGroups; ++group) {
    if (is_used(group)) store_group(op, sums[group], tiles, first_token + group * kGroupTokens, tokens);
  }
}

template <class S, int kGroups>
cudaError_t launch_multiply(const Multiply& op, const Extent& extent) {
  const int pairs = parts_of(op.out.width, op.store == Store::gate ? kTileRows : 2 * kTileRows);
  const int passes = parts_of(extent.rows, kGroups * kGroupTokens);
  const int turns = parts_of(op.weights.strips(), most_warps(kGroups));
  return launch(multiply_few<S, kGroups>, dim3(pairs * passes), parts_of(op.weights.strips(), turns), 0, extent, op,
                passes);
}

}  // namespace

cudaError_t enqueue(const Multiply& op, const Extent& extent) {
  return with_strip(op.weights.format, [&]<class S>(std::type_identity<S>) {
    constexpr int kMostGroups = S::format().is_float() ? 1 : 4;  // more rows of floats go to cuBLAS
    return extent.rows <= kGroupTokens ? launch_multiply<S, 1>(op, extent)
                                       : launch_multiply<S, kMostGroups>(op, extent);
  });
}

}  // namespace miser::compute::cuda
