// Flash attention over pages.
//
// A warp has 16 slots, each a query head of a token, that share a KV head. It reads a page once for them all, straight
// into the tensor cores' operands, and keeps a running softmax. It makes up to 128 dimensions of the results. When that
// gives too few warps, a sequence's pages are split among several, and a second kernel merges their results.

#include <algorithm>

#include "engine/compute/cuda/kernels/threads.h"

namespace miser::compute::cuda {
namespace {

constexpr int kSlots = 16;
constexpr int kMostSplits = 64;
constexpr int kAttendWarps = 4;
constexpr int kMergeWarps = 8;
constexpr int kQueryBytes = 32 << 10;  // of a block

// A warp's number is [KV head][head tile][slice][split][row tile]. Neighbours in a prompt then share their pages.
struct Division {
  int tile_kind, row_tiles, splits, slices, head_tiles;
  float2* weights;  // [row][head][split]: the best score, in bits, and the sum of the weights relative to it
  float* results;   // [row][head][split][dimension], not yet divided by that sum
};

struct Slot {
  int row, head;
  int position;  // -1 if the slot is empty
  float scale;   // from a product to a score in bits
  float best = -FLT_MAX;
  float total = 0;  // over this lane's positions
};

// Rounds the slot's query to f16 at [32 dimensions][half][lane], in units of a power of two that rules out overflow.
__device__ void load_query(const Attend& op, Slot& slot, uint4* out) {
  const int size = slot.position < 0 ? 0 : op.pages.head_size;
  const float* const query = op.queries.row(slot.row) + slot.head * op.pages.head_size;
  float peak = 1e-30F;
#pragma unroll 8
  for (int i = lane_index() % 4; i < size; i += 4) peak = fmaxf(peak, fabsf(query[i]));
  const float unit = __uint_as_float(__float_as_uint(over_lanes<4>(peak, Most())) & 0x7f800000);
  const float inverse = 1 / unit;
  slot.scale = unit * op.scale * 1.4426950408889634F;
  for (int run = 0; run < op.pages.padded_size() / 32; ++run) {
    const auto pair = [&](int index) {
      const int i = 32 * run + lane_index() % 4 * 8 + 2 * index;
      return pack_f16(i < size ? query[i] * inverse : 0, i + 1 < size ? query[i + 1] * inverse : 0);
    };
    out[2 * run * kLanes] = {pair(0), pair(1), pair(2), pair(3)};
  }
}

// scores[j] has the lane's positions 8j + 2t and the next, for one slot and then the other.
template <int kDimensions>
__device__ void score_page(const uint4* queries, const uint4* keys, int runs, float (&scores)[4][4]) {
  for (int first = 0; first < runs; first += kDimensions / 32) {
    uint4 loaded[kDimensions / 32][4] = {};
#pragma unroll
    for (int i = 0; i < kDimensions / 8; ++i) {
      if (first + i / 4 < runs) loaded[i / 4][i % 4] = keys[(4 * first + i) * kLanes];
    }
#pragma unroll
    for (int run = 0; run < kDimensions / 32; ++run) {
      if (first + run >= runs) continue;
      const uint4 upper = queries[2 * (first + run) * kLanes];
      const uint4 lower = queries[(2 * (first + run) + 1) * kLanes];
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const uint4 key = loaded[run][j];
        mma_f16({upper.x, lower.x, upper.y, lower.y}, {key.x, key.y}, scores[j]);
        mma_f16({upper.z, lower.z, upper.w, lower.w}, {key.z, key.w}, scores[j]);
      }
    }
  }
}

// Turns one slot's scores into pairs of weights. Returns the factor for what has been summed so far.
__device__ float weigh_page(const float (&scores)[4][4], int half, int own_position, int window, Slot& slot,
                            uint32_t (&weights)[4]) {
  float own[8];
  float best = slot.best;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const int back = slot.position - (own_position + i / 2 * 8 + i % 2);
    own[i] = back >= 0 && (window == 0 || back < window) ? scores[i / 2][2 * half + i % 2] * slot.scale : -INFINITY;
    best = fmaxf(best, own[i]);
  }
  best = over_lanes<4>(best, Most());
  const float factor = exp2f(slot.best - best);
  slot.best = best;
  slot.total *= factor;
#pragma unroll
  for (int j = 0; j < 4; ++j) {
    const float first = exp2f(own[2 * j] - best);
    const float second = exp2f(own[2 * j + 1] - best);
    slot.total += first + second;
    weights[j] = pack_f16(first, second);
  }
  return factor;
}

// `written` counts the positions from the lane's first that have a value. The others may hold anything, even NaN.
template <int kDimensions>
__device__ void add_values(const uint4* values, int dimensions, int written, const uint32_t (&weights)[2][4],
                           const float (&factors)[2], float (&sums)[kDimensions / 8][4]) {
  uint4 loaded[kDimensions / 8] = {};
#pragma unroll
  for (int n = 0; n < kDimensions / 8; ++n) {
    if (8 * n < dimensions) loaded[n] = values[n * kLanes];
  }
  const auto mask = [&](int j) { return written > 8 * j + 1 ? 0xffffffffU : written > 8 * j ? 0xffffU : 0U; };
#pragma unroll
  for (int n = 0; n < kDimensions / 8; ++n) {
#pragma unroll
    for (int i = 0; i < 4; ++i) sums[n][i] *= factors[i / 2];
    const uint4 value = loaded[n];
    mma_f16({weights[0][0], weights[1][0], weights[0][1], weights[1][1]}, {value.x & mask(0), value.y & mask(1)},
            sums[n]);
    mma_f16({weights[0][2], weights[1][2], weights[0][3], weights[1][3]}, {value.z & mask(2), value.w & mask(3)},
            sums[n]);
  }
}

__device__ void store_result(const Attend& op, int row, int head, int dimension, float value) {
  op.out.row(row)[head * op.pages.head_size + dimension] = value;
  stage(op.staged, row, head * op.pages.head_size + dimension, value);
}

template <int kDimensions>
__device__ void store_slot(const Attend& op, const Division& division, const Slot& slot, int half, int split,
                           int first_dimension, const float (&sums)[kDimensions / 8][4]) {
  const float total = over_lanes<4>(slot.total, Sum());
  if (slot.position < 0) return;
  const int64_t part = (int64_t{slot.row} * op.query_heads + slot.head) * division.splits + split;
  if (division.splits > 1 && first_dimension == 0 && lane_index() % 4 == 0) division.weights[part] = {slot.best, total};
  const float inverse = 1 / total;
#pragma unroll
  for (int i = 0; i < kDimensions / 4; ++i) {
    const int dimension = first_dimension + i / 2 * 8 + lane_index() % 4 * 2 + i % 2;
    const float sum = sums[i / 2][2 * half + i % 2];
    if (dimension >= op.pages.head_size) continue;
    if (division.splits == 1) {
      store_result(op, slot.row, slot.head, dimension, sum * inverse);
    } else {
      division.results[part * op.pages.head_size + dimension] = sum;
    }
  }
}

template <int kDimensions>
__global__ void __launch_bounds__(kAttendWarps* kLanes) attend_pages(Attend op, Division division) {
  take_turn();
  int item = block_index() * warp_count() + warp_index();
  const auto take = [&](int count) {
    const int digit = item % count;
    item /= count;
    return digit;
  };
  const int tile_index = take(division.row_tiles);
  const int split = take(division.splits);
  const int first_dimension = take(division.slices) * kDimensions;
  const int first_member = take(division.head_tiles) * kSlots;
  const int kv_head = item;
  if (kv_head >= op.pages.heads || tile_index >= op.set->tile_counts[division.tile_kind]) return;

  const int lane = lane_index();
  const RowTile tile = op.set->tiles[division.tile_kind][tile_index];
  const int first_position = op.set->rows[tile.first].position;
  const api::PageId* const table = op.set->rows[tile.first].pages[op.pages.group];
  const int group = op.query_heads / op.pages.heads;
  const int runs = op.pages.padded_size() / 32;
  uint4* const queries = launch_memory() + warp_index() * 2 * runs * kLanes + lane;  // a lane reads only its own
  Slot slots[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int token = (lane / 4 + 8 * half) / min(group, kSlots);
    const int member = first_member + (lane / 4 + 8 * half) % min(group, kSlots);
    const bool is_used = token < tile.count && member < group;
    slots[half] = {tile.first + (is_used ? token : 0), kv_head * group + (is_used ? member : 0),
                   is_used ? first_position + token : -1};
    load_query(op, slots[half], queries + half * kLanes);
  }

  const int end_position = first_position + tile.count;
  const int first_page = op.window == 0 ? 0 : max(0, first_position + 1 - op.window) / api::kPageTokens;
  const int pages = parts_of(end_position, api::kPageTokens) - first_page;
  float sums[kDimensions / 8][4] = {};
  for (int at = pages * split / division.splits; at < pages * (split + 1) / division.splits; ++at) {
    const auto page = static_cast<int>(table[first_page + at]);
    const int own_position = (first_page + at) * api::kPageTokens + lane % 4 * 2;
    float scores[4][4] = {};
    score_page<kDimensions>(queries, reinterpret_cast<const uint4*>(op.pages.keys(page, kv_head)) + lane, runs, scores);
    uint32_t weights[2][4];
    const float factors[2] = {weigh_page(scores, 0, own_position, op.window, slots[0], weights[0]),
                              weigh_page(scores, 1, own_position, op.window, slots[1], weights[1])};
    const uint16_t* const values = op.pages.values(page, kv_head) + first_dimension * api::kPageTokens;
    add_values<kDimensions>(reinterpret_cast<const uint4*>(values) + lane, 32 * runs - first_dimension,
                            end_position - own_position, weights, factors, sums);
  }
  store_slot<kDimensions>(op, division, slots[0], 0, split, first_dimension, sums);
  store_slot<kDimensions>(op, division, slots[1], 1, split, first_dimension, sums);
}

// A block has 32 dimensions of one head of one row. Its warps take the splits in turns.
__global__ void merge_splits(Attend op, Division division) {
  __shared__ float of_warps[kMergeWarps][kLanes];
  take_turn();
  const int row = block_index();
  if (row >= op.set->count) return;
  const int head = static_cast<int>(blockIdx.y);
  const int dimension = static_cast<int>(blockIdx.z) * kLanes + lane_index();
  const int64_t first = (int64_t{row} * op.query_heads + head) * division.splits;
  const float2* const weights = division.weights + first;

  float best = -FLT_MAX;
  for (int split = lane_index(); split < division.splits; split += kLanes) best = fmaxf(best, weights[split].x);
  best = over_lanes(best, Most());
  float total = 0;
  for (int split = lane_index(); split < division.splits; split += kLanes)
    total += weights[split].y * exp2f(weights[split].x - best);
  total = over_lanes(total, Sum());

  float sum = 0;
  if (dimension < op.pages.head_size) {
#pragma unroll 8
    for (int split = warp_index(); split < division.splits; split += warp_count())
      sum += division.results[(first + split) * op.pages.head_size + dimension] * exp2f(weights[split].x - best);
  }
  of_warps[warp_index()][lane_index()] = sum;
  __syncthreads();
  if (warp_index() > 0 || dimension >= op.pages.head_size) return;
  for (int warp = 1; warp < warp_count(); ++warp) sum += of_warps[warp][lane_index()];
  store_result(op, row, head, dimension, sum / total);
}

}  // namespace

cudaError_t enqueue(const Attend& op, const Extent& extent, SplitRoom room) {
  const int group = op.query_heads / op.pages.heads;
  const int size = op.pages.padded_size();
  Division division = {.slices = parts_of(size, 128), .head_tiles = parts_of(group, kSlots)};
  while (group << (division.tile_kind + 1) <= kSlots) ++division.tile_kind;
  division.row_tiles = extent.tiles[division.tile_kind];
  const int whole = division.row_tiles * division.slices * division.head_tiles * op.pages.heads;
  division.splits = std::clamp(room.warps / whole, 1, kMostSplits);
  if (division.splits > 1) {
    division.weights = reinterpret_cast<float2*>(room.data);
    division.results = room.data + int64_t{2} * extent.rows * op.query_heads * division.splits;
  }

  const int query_bytes = 2 * kSlots * size;
  const int warps = std::min(kAttendWarps, kQueryBytes / query_bytes);
  const cudaError_t status =
      launch(size <= 64 ? attend_pages<64> : attend_pages<128>, dim3(parts_of(whole * division.splits, warps)), warps,
             static_cast<size_t>(warps) * query_bytes, extent, op, division);
  if (status != cudaSuccess || division.splits == 1) return status;
  return launch(merge_splits, dim3(extent.rows, op.query_heads, size / kLanes), std::min(kMergeWarps, division.splits),
                0, extent, op, division);
}

}  // namespace miser::compute::cuda
