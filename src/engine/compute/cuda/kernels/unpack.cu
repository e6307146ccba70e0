// The kernels that write weights out: an embedding's rows, and whole tiles for cuBLAS.

#include "engine/compute/cuda/kernels/strip.h"

namespace miser::compute::cuda {
namespace {

constexpr int kUnpackWarps = 4;

// Four threads have a strip's row.
template <class S>
__global__ void embed_rows(Embed op) {
  take_turn();
  const int item = static_cast<int>(blockIdx.y) * thread_count() + thread_index();
  if (block_index() >= op.set->count || item / 4 >= op.table.strips()) return;
  const int token = op.set->rows[block_index()].token;
  const int lane = token % 8 * 4 + item % 4;
  const S strip(op.table, token / kTileRows, item / 4, lane);
  float* const out = op.out.row(block_index());
#pragma unroll
  for (int i = 0; i < 4 * kStripBlocks; ++i) {
    const float2 pair = token % kTileRows < 8 ? strip.weights_of(i / 4, 0, i % 4) : strip.weights_of(i / 4, 1, i % 4);
    const int column = item / 4 * kStripColumns + i / 4 * kBlockColumns + S::format().column_of(lane, i % 4);
    if (column < op.out.width) out[column] = pair.x;
    if (column + 1 < op.out.width) out[column + 1] = pair.y;
  }
}

// A warp has a strip.
template <class S>
__global__ void expand_tiles(Expand op) {
  take_turn();
  const int strips = op.weights.strips();
  const int item = block_index() * warp_count() + warp_index();
  if (item >= op.tiles * strips) return;
  const int lane = lane_index();
  const S strip(op.weights, item / strips, item % strips, lane);
#pragma unroll
  for (int i = 0; i < 2 * kStripBlocks; ++i) {
    const int block = i / 2;
    const int64_t row = item / strips * kTileRows + i % 2 * 8 + lane / 4;
    uint16_t* const out = op.out + (row * strips + item % strips) * kStripColumns + block * kBlockColumns;
    const auto rounded = [&](int index) {
      const float2 pair = strip.weights_of(block, i % 2, index);
      return pack_bf16(pair.x, pair.y);
    };
    if constexpr (S::format().coding == Coding::split) {
      *reinterpret_cast<uint2*>(out + S::format().column_of(lane, 0)) = {rounded(0), rounded(1)};
      *reinterpret_cast<uint2*>(out + S::format().column_of(lane, 2)) = {rounded(2), rounded(3)};
    } else {
      *reinterpret_cast<uint4*>(out + S::format().column_of(lane, 0)) = {rounded(0), rounded(1), rounded(2),
                                                                         rounded(3)};
    }
  }
}

}  // namespace

cudaError_t enqueue(const Embed& op, const Extent& extent) {
  const dim3 blocks(extent.rows, parts_of(4 * op.table.strips(), kLanes));
  return with_strip(op.table.format,
                    [&]<class S>(std::type_identity<S>) { return launch(embed_rows<S>, blocks, 1, 0, extent, op); });
}

cudaError_t enqueue(const Expand& op, const Extent& extent) {
  const dim3 blocks(parts_of(op.tiles * op.weights.strips(), kUnpackWarps));
  return with_strip(op.weights.format, [&]<class S>(std::type_identity<S>) {
    if constexpr (S::format().is_float()) {
      return cudaErrorInvalidValue;
    } else {
      return launch(expand_tiles<S>, blocks, kUnpackWarps, 0, extent, op);
    }
  });
}

}  // namespace miser::compute::cuda
