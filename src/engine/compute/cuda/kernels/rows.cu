// The ops that work on each row by itself. blockIdx.x is the row.

#include <algorithm>

#include "engine/compute/cuda/kernels/threads.h"

namespace miser::compute::cuda {
namespace {

constexpr int kColumnWarps = 8;
constexpr int kColumnsPerThread = 4;

dim3 column_blocks(const Extent& extent, int width) {
  return dim3(extent.rows, parts_of(width, kColumnWarps * kLanes * kColumnsPerThread));
}

int row_warps(int width) { return std::min(parts_of(width, kLanes * kColumnsPerThread), kLanes); }

// All of a thread's loads come before its stores, which they might otherwise have to wait for.
template <class Read, class Write>
__device__ void map_run(int first, int width, Read read, Write write) {
  float values[kColumnsPerThread] = {};
#pragma unroll
  for (int i = 0; i < kColumnsPerThread; ++i) {
    if (const int column = first + i * thread_count(); column < width) values[i] = read(column);
  }
#pragma unroll
  for (int i = 0; i < kColumnsPerThread; ++i) {
    if (const int column = first + i * thread_count(); column < width) write(column, values[i]);
  }
}

// For a launch of column_blocks().
template <class Read, class Write>
__device__ void map_own_columns(int width, Read read, Write write) {
  map_run(static_cast<int>(blockIdx.y) * thread_count() * kColumnsPerThread + thread_index(), width, read, write);
}

// For a block that has all the columns. A thread gets the same ones in every call, and in norm_scale().
template <class Read, class Write>
__device__ void map_all_columns(int width, Read read, Write write) {
  for (int first = thread_index(); first < width; first += thread_count() * kColumnsPerThread)
    map_run(first, width, read, write);
}

__device__ float norm_scale(const float* values, const NormWeights& norm) {
  float squares = 0;
  map_all_columns(norm.size, [&](int i) { return values[i]; }, [&](int, float value) { squares += value * value; });
  return inverse_root_mean(over_block(squares, Sum()), norm);
}

__device__ void normalize_run(const Normalize& op, int row, int first) {
  const float* const in = op.in.row(row) + first;
  const float scale = norm_scale(in, op.norm);
  map_all_columns(
      op.norm.size, [&](int i) { return in[i] * scale * op.norm.weights[i]; },
      [&](int i, float value) {
        op.out.row(row)[first + i] = value;
        stage(op.staged, row, first + i, value);
      });
}

__global__ void __launch_bounds__(1024) normalize_rows(Normalize op) {
  take_turn();
  if (block_index() < op.set->count) normalize_run(op, block_index(), static_cast<int>(blockIdx.y) * op.norm.size);
}

__global__ void __launch_bounds__(1024) add_rows(Add op) {
  take_turn();
  const int row = block_index();
  if (row >= op.set->count) return;
  float* const in = op.in.row(row);
  float* const sum = op.sum.row(row);
  if (op.norm.weights != nullptr) {
    const float scale = norm_scale(in, op.norm);
    map_all_columns(
        op.in.width, [&](int i) { return in[i] * scale * op.norm.weights[i]; },
        [&](int i, float value) { in[i] = value; });
  }
  map_all_columns(op.in.width, [&](int i) { return sum[i] + in[i]; }, [&](int i, float value) { sum[i] = value; });
  if (op.then.norm.weights != nullptr) normalize_run(op.then, row, 0);
}

__global__ void scale_rows(Scale op) {
  take_turn();
  if (block_index() >= op.set->count) return;
  float* const values = op.values.row(block_index());
  map_own_columns(
      op.values.width, [&](int i) { return values[i] * op.factor; }, [&](int i, float value) { values[i] = value; });
}

__global__ void gate_rows(Gate op) {
  take_turn();
  const int row = block_index();
  if (row >= op.set->count) return;
  map_own_columns(
      op.in.width,
      [&](int i) {
        return activate(op.activation, op.gates.row(row)[op.gates.width == 1 ? 0 : i]) * op.in.row(row)[i];
      },
      [&](int i, float value) {
        op.out.row(row)[i] = value;
        stage(op.staged, row, i, value);
      });
}

__global__ void stage_rows(Stage op) {
  take_turn();
  const int row = block_index();
  if (row >= op.set->count) return;
  map_own_columns(
      op.staged.stride, [&](int i) { return i < op.in.width ? op.in.row(row)[i] : 0; },
      [&](int i, float value) { stage(op.staged, row, i, value); });
}

// Rows only move up, so a thread that takes its columns' rows in order overwrites none that is still needed.
__global__ void keep_rows(KeepRows op) {
  take_turn();
  for (int row = 0; row < op.set->count; ++row) {
    const int source = op.set->rows[row].source;
    if (source == row) continue;
    map_own_columns(
        op.values.width, [&](int i) { return op.values.row(source)[i]; },
        [&](int i, float value) { op.values.row(row)[i] = value; });
  }
}

}  // namespace

cudaError_t enqueue(const Normalize& op, const Extent& extent) {
  return launch(normalize_rows, dim3(extent.rows, op.in.width / op.norm.size), row_warps(op.norm.size), 0, extent, op);
}

cudaError_t enqueue(const Add& op, const Extent& extent) {
  return launch(add_rows, dim3(extent.rows), row_warps(op.in.width), 0, extent, op);
}

cudaError_t enqueue(const Scale& op, const Extent& extent) {
  return launch(scale_rows, column_blocks(extent, op.values.width), kColumnWarps, 0, extent, op);
}

cudaError_t enqueue(const Gate& op, const Extent& extent) {
  return launch(gate_rows, column_blocks(extent, op.in.width), kColumnWarps, 0, extent, op);
}

cudaError_t enqueue(const Stage& op, const Extent& extent) {
  return launch(stage_rows, column_blocks(extent, op.staged.stride), kColumnWarps, 0, extent, op);
}

cudaError_t enqueue(const KeepRows& op, const Extent& extent) {
  return launch(keep_rows, column_blocks({.rows = 1}, op.values.width), kColumnWarps, 0, extent, op);
}

}  // namespace miser::compute::cuda
