#pragma once

#include "engine/compute/activation.h"
#include "engine/compute/cuda/kernels/layouts.h"

// Each kernel's arguments, and the function that enqueues it. Backend's ops of the same names say what they compute.
namespace miser::compute::cuda {

// What a launch is sized for. The step may have fewer rows and tiles.
struct Extent {
  cudaStream_t stream = nullptr;
  bool overlaps = false;  // the GPU can start a kernel before the one before it has ended
  int rows = 0;
  int tiles[kTileKinds] = {};
};

struct NormWeights {
  const float* weights = nullptr;  // none leaves the values alone
  int size = 0;
  float epsilon = 0;

  bool operator==(const NormWeights&) const = default;
};

struct Embed {
  const RowSet* set;
  Weights table;
  Columns out;

  bool operator==(const Embed&) const = default;
};

struct Normalize {
  const RowSet* set = nullptr;
  Columns in;
  NormWeights norm;
  Columns out;
  Staged staged;

  bool operator==(const Normalize&) const = default;
};

struct Add {
  const RowSet* set;
  Columns in;  // a bias has a stride of 0
  NormWeights norm;
  Columns sum;
  Normalize then;  // of the whole sum, if it has weights

  bool operator==(const Add&) const = default;
};

struct Scale {
  const RowSet* set;
  Columns values;
  float factor;

  bool operator==(const Scale&) const = default;
};

struct Gate {
  const RowSet* set;
  Columns gates;
  Activation activation;
  Columns in;
  Columns out;
  Staged staged;

  bool operator==(const Gate&) const = default;
};

struct Stage {
  const RowSet* set;
  Columns in;
  Staged staged;

  bool operator==(const Stage&) const = default;
};

struct KeepRows {
  const RowSet* set;  // the outputs
  Columns values;

  bool operator==(const KeepRows&) const = default;
};

enum class Store { assign, add, gate };

// A product for few rows, which unpacks weights as it reads them. For Store::gate the second half of the tiles is `up`.
struct Multiply {
  const RowSet* set;
  Weights weights;
  Staged in;
  const float* bias;
  Store store;
  Activation activation;
  Columns out;
  Staged staged;  // for Store::gate
};

// Quantised tiles as row-major bf16, for cuBLAS.
struct Expand {
  Weights weights;
  int tiles;
  uint16_t* out;
};

struct Rotate {
  const RowSet* set;
  Columns qkv;
  Pages pages;
  int query_heads;
  NormWeights query_norm, key_norm, value_norm;
  const float* frequencies;
  int pairs;
  float magnitude;
  bool adjacent;

  bool operator==(const Rotate&) const = default;
};

struct Attend {
  const RowSet* set;
  Columns queries;
  Pages pages;
  int query_heads;
  float scale;
  int window;
  Columns out;
  Staged staged;

  bool operator==(const Attend&) const = default;
};

// Where attention keeps the results of a sequence's splits, and how many warps fill the device.
struct SplitRoom {
  float* data;
  int warps;

  static constexpr int kFloatsPerWarp = kTileRows * (128 + 2);
};

struct Sample {
  const StepHead* step;
  Columns logits;  // only those that count
  float cap;

  bool operator==(const Sample&) const = default;
};

struct SampleRoom {
  float* work;  // kFloatsPerLogit for each float of the logits' rows, by their stride
  Drawn* results;

  static constexpr int kFloatsPerLogit = 3;
};

cudaError_t enqueue(const Embed& op, const Extent& extent);
cudaError_t enqueue(const Normalize& op, const Extent& extent);
cudaError_t enqueue(const Add& op, const Extent& extent);
cudaError_t enqueue(const Scale& op, const Extent& extent);
cudaError_t enqueue(const Gate& op, const Extent& extent);
cudaError_t enqueue(const Stage& op, const Extent& extent);
cudaError_t enqueue(const KeepRows& op, const Extent& extent);
cudaError_t enqueue(const Multiply& op, const Extent& extent);
cudaError_t enqueue(const Expand& op, const Extent& extent);
cudaError_t enqueue(const Rotate& op, const Extent& extent);
cudaError_t enqueue(const Attend& op, const Extent& extent, SplitRoom room);
cudaError_t enqueue(const Sample& op, const Extent& extent, SampleRoom room);

}  // namespace miser::compute::cuda
