// A head's norm, rotation and way into its page, in one kernel. A warp has one head of one row.

#include "engine/compute/cuda/kernels/threads.h"

namespace miser::compute::cuda {
namespace {

constexpr int kRotateWarps = 4;

__device__ void rotate_head(const Rotate& op, int position, float* head) {
  for (int i = lane_index(); i < op.pairs; i += kLanes) {
    // Models are trained with the angle rounded to a float. Whole turns are taken off in double precision.
    const double half_turns = static_cast<float>(position) * op.frequencies[i] * 0.31830988618379067154;
    float sine = 0;
    float cosine = 0;
    sincospif(static_cast<float>(half_turns - 2 * rint(half_turns / 2)), &sine, &cosine);
    float& x = head[op.adjacent ? 2 * i : i];
    float& y = head[op.adjacent ? 2 * i + 1 : i + op.pairs];
    const float turned_x = x * cosine - y * sine;
    y = (y * cosine + x * sine) * op.magnitude;
    x = turned_x * op.magnitude;
  }
}

__global__ void rotate_and_store(Rotate op) {
  __shared__ float heads[kRotateWarps][kLargestHead];
  take_turn();
  const int size = op.pages.head_size;
  const int index = static_cast<int>(blockIdx.y) * kRotateWarps + warp_index();
  if (block_index() >= op.set->count || index * size >= op.qkv.width) return;
  const StepRow& row = op.set->rows[block_index()];
  const int position = row.position;
  const bool is_query = index < op.query_heads;
  const bool is_value = index >= op.query_heads + op.pages.heads;
  float* const source = op.qkv.row(block_index()) + index * size;
  float* const head = heads[warp_index()];

  float squares = 0;
#pragma unroll 4
  for (int i = lane_index(); i < size; i += kLanes) {
    head[i] = source[i];
    squares += head[i] * head[i];
  }
  NormWeights norm = op.key_norm;
  if (is_query) norm = op.query_norm;
  if (is_value) norm = op.value_norm;
  if (norm.weights != nullptr) {
    const float scale = inverse_root_mean(over_lanes(squares, Sum()), norm);
    for (int i = lane_index(); i < size; i += kLanes) head[i] = head[i] * scale * norm.weights[i];
  }
  __syncwarp();
  if (!is_value) rotate_head(op, position, head);
  __syncwarp();

  if (is_query) {
    for (int i = lane_index(); i < size; i += kLanes) source[i] = head[i];
    return;
  }
  const auto page = static_cast<int>(row.pages[op.pages.group][position / api::kPageTokens]);
  const int own = (index - op.query_heads) % op.pages.heads;
  const int slot = position % api::kPageTokens;
  for (int i = lane_index(); i < op.pages.padded_size(); i += kLanes) {
    uint16_t* const at = is_value ? op.pages.values(page, own) + Pages::value_index(slot, i)
                                  : op.pages.keys(page, own) + Pages::key_index(slot, i);
    *at = static_cast<uint16_t>(pack_f16(i < size ? head[i] : 0, 0));
  }
}

}  // namespace

cudaError_t enqueue(const Rotate& op, const Extent& extent) {
  const dim3 blocks(extent.rows, parts_of(op.qkv.width / op.pages.head_size, kRotateWarps));
  return launch(rotate_and_store, blocks, kRotateWarps, 0, extent, op);
}

}  // namespace miser::compute::cuda
