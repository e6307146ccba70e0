#pragma once

#include <span>
#include <variant>
#include <vector>

#include "engine/compute/cpu/clustered_head.h"
#include "engine/compute/cpu/delta_net.h"
#include "engine/compute/cpu/kv_cache.h"
#include "engine/compute/cpu/moe.h"
#include "engine/compute/cpu/packed_matrix.h"
#include "engine/compute/cpu/paged_attention.h"
#include "engine/compute/cpu/sampler.h"

// A step as the CPU back end records it, with every handle resolved. The calling thread runs the ops in turn, and
// each hands its larger loops to the pool.
namespace miser::compute {

struct EmbedOp {
  std::span<const Row> rows;
  const PackedMatrix* table;
  FloatRows out;
};

struct InsertEmbeddingsOp {
  std::span<const Row> rows;
  FloatRows out;
};

struct RmsNormOp {
  int rows;
  FloatRows in;
  std::span<const float> weight;
  float epsilon;
  FloatRows out;
};

struct HadamardOp {
  int rows;
  FloatRows in;
  FloatRows out;
};

struct LayerNormOp {
  int rows;
  FloatRows values;
  const float* weight;
  const float* bias;
  float epsilon;
  std::optional<HadamardOp> then;  // of each row, as soon as it is normalised
};

struct AddOp {
  int rows;
  FloatRows in;
  const float* weight;  // of the norm, or nullptr
  float epsilon;
  FloatRows sum;
};

struct ScaleOp {
  int rows;
  FloatRows values;
  float factor;
};

struct GateOp {
  int rows;
  FloatRows gates;
  Activation activation;
  FloatRows in;
  FloatRows out;
};

struct AddRowsOp {
  std::span<const Row> rows;
  std::span<const float> table;
  RowKey key;
  FloatRows sum;
};

struct LinearOp {
  const PackedMatrix* matrix;
  PackedMatrix::Product product;
  bool is_head;                 // its result is sampled
  std::span<const int> panels;  // of a head, those with a token of a shortlist; empty for all
};

// The cosines and sines for KvWrite, which all layers with the same rotation share.
struct RopeTableOp {
  std::span<const Row> rows;
  std::span<const float> frequencies;
  float magnitude;
  bool adjacent_pairs;
  float* table;
};

struct KeepRowsOp {
  std::span<const Row> rows;
  FloatRows buffer;
};

struct SampleOp {
  std::span<const Row> rows;
  FloatRows logits;
  int tokens;
  float cap;
  const PackedMatrix* head;  // if the logits come from rounded activations; else nullptr
  FloatRows head_input;
};

using Op =
    std::variant<EmbedOp, InsertEmbeddingsOp, AddRowsOp, RmsNormOp, LayerNormOp, HadamardOp, AddOp, ScaleOp, GateOp,
                 LinearOp, MoeOp, DeltaNetOp, RopeTableOp, KvWrite, AttentionOp, KeepRowsOp, SampleOp, ClusteredHeadOp>;

// What running an op needs.
struct OpRunner {
  const Kernels& kernels;
  base::ThreadPool& pool;
  Activations blocks;
  PagedAttention& attention;
  MoeRunner& moe_runner;
  std::span<const DeltaNet> delta_nets;  // these three: by thread
  std::span<Sampler> samplers;
  FloatRows head_rows;
  api::Sampled* outputs;

  void operator()(const EmbedOp& op) const;
  void operator()(const AddRowsOp& op) const;
  void operator()(const InsertEmbeddingsOp& op) const;
  void operator()(const RmsNormOp& op) const;
  void operator()(const LayerNormOp& op) const;
  void operator()(const HadamardOp& op) const;
  void operator()(const AddOp& op) const;
  void operator()(const ScaleOp& op) const;
  void operator()(const GateOp& op) const;
  void operator()(const MoeOp& op) const { moe_runner.run(op, pool); }
  void operator()(const DeltaNetOp& op) const { DeltaNet::run(op, delta_nets, pool); }
  void operator()(const LinearOp& op) const;
  void operator()(const RopeTableOp& op) const;
  void operator()(const KvWrite& op) const { op.run(kernels, pool); }
  void operator()(const AttentionOp& op) const { attention.run(op, pool); }
  void operator()(const KeepRowsOp& op) const;
  void operator()(const SampleOp& op) const;
  void operator()(const ClusteredHeadOp& op) const { op.run(blocks, pool); }
};

// The panels of `head` that have one of the first `tokens` tokens on some row's shortlist. None if a row has no
// shortlist.
void list_head_panels(const PackedMatrix& head, std::span<const Row> rows, int tokens, std::vector<int>& panels);

// The op's name and the work that it must do.
OpCost cost_of(const Op& op);

}  // namespace miser::compute
