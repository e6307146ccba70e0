#pragma once

#include <algorithm>
#include <cstdint>
#include <initializer_list>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "core/api/step.h"
#include "core/base/check.h"
#include "core/base/result.h"
#include "core/base/time.h"
#include "engine/compute/activation.h"
#include "engine/weights/tensor.h"

namespace miser::compute {

// Handles to things that a back end owns.
enum class Matrix : int {};      // weights, [outputs, inputs]
enum class Vector : int {};      // constant floats
enum class KvLayer : int {};     // one layer's pages of keys and values
enum class StateLayer : int {};  // one recurrent layer's slots and snapshots
enum class Experts : int {};     // gated feed-forward blocks of one shape

// Its pages are those of keys and values, or its snapshots.
using PagedLayer = std::variant<KvLayer, StateLayer>;

// Activations, a row for each token of the step: some or all columns of what create_buffer() made.
struct Buffer {
  int id = 0;
  int offset = 0;
  int width = 0;

  Buffer columns(int from, int count) const { return {id, offset + from, count}; }
  Buffer first(int count) const { return columns(0, count); }
};

// The back end converts `tensor` to `type`, which is the tensor's own or one that weights::quantize writes.
struct WeightSource {
  weights::Tensor tensor;
  weights::TensorType type = weights::TensorType::f32;
};

struct GatedSource {
  WeightSource gate;
  WeightSource up;
  WeightSource down;
};

enum class KvType { f16, q16, q8 };

constexpr std::string_view name_of(KvType type) {
  return type == KvType::f16 ? "f16" : type == KvType::q16 ? "q16" : "q8";
}

constexpr std::optional<KvType> kv_type_named(std::string_view name) {
  for (const KvType type : {KvType::f16, KvType::q16, KvType::q8}) {
    if (name == name_of(type)) return type;
  }
  return std::nullopt;
}

struct KvShape {
  int kv_heads = 0;
  int head_size = 0;
  KvType type = KvType::f16;
  int group = 0;  // whose page table addresses this layer
  int pages = 0;
};

struct Norm {
  Vector weight{};
  float epsilon = 0;
};

struct Rope {
  enum class Pairs { halves, adjacent };  // dimension i turns with i + size / 2, or 2i with 2i + 1

  Vector frequencies{};  // radians per position, one for each pair. Dimensions after the pairs are left alone
  float magnitude = 1;   // multiplies cosine and sine
  Pairs pairs = Pairs::halves;

  bool operator==(const Rope&) const = default;
};

// Works on a buffer whose rows are [query heads | key heads | value heads].
struct Attention {
  KvLayer cache{};
  int query_heads = 0;  // a multiple of the cache's kv_heads
  float scale = 1;      // of the scores
  int window = 0;       // as in api::PageGroup
  Rope rope;
  std::optional<Norm> query_norm;  // over each head, before the rotation
  std::optional<Norm> key_norm;
  std::optional<Norm> value_norm;
  bool shares_kv = false;      // it reads an earlier layer's cache, so the buffer has only the query heads
  bool bidirectional = false;  // a step has whole sequences, and a token sees all of its own
  float soft_cap = 0;          // if above 0, each scaled score x becomes soft_cap * tanh(x / soft_cap)
  bool past_only = false;      // a token sees only the positions before its own, whose keys need not be stored
};

// An output head whose tokens are in clusters of one size, of which a row scores only the best.
struct ClusteredHead {
  static constexpr int kMostActive = 1024;
  static constexpr float kUnscored = -1e30F;  // the logit of the other clusters' tokens

  Matrix weights{};  // with a part for each cluster, all of one type
  Vector tokens{};   // the token of each of its rows
  int active = 0;
};

// A mixture of experts. A token goes to the `active` experts with the highest scores, and weighs them by the softmax of
// the scores.
struct Moe {
  Experts experts{};
  int active = 0;
  bool renormalizes = true;      // the softmax is over the active experts only
  std::optional<Vector> scales;  // one for each expert's weight
  Activation activation = Activation::silu;
};

struct StateShape {
  int key_heads = 0;
  int value_heads = 0;  // a multiple of them
  int key_size = 0;
  int value_size = 0;
  int taps = 0;        // of the convolution
  bool tiled = false;  // value head h has key head h % key_heads. Else neighbours share one

  int key_width() const { return key_heads * key_size; }
  int value_width() const { return value_heads * value_size; }
  int convolved_width() const { return 2 * key_width() + value_width(); }
  int input_width() const { return convolved_width() + value_width() + 2 * value_heads; }
  int group() const { return value_heads / key_heads; }
  int value_head(int key_head, int member) const {
    return tiled ? member * key_heads + key_head : key_head * group() + member;
  }
};

struct StateBytes {
  int64_t slot = 0;
  int64_t snapshot = 0;
};

// A gated delta net, on rows of [queries | keys | values | z | b | a]. The first three pass a causal convolution and
// SiLU, and queries and keys get length 1. Then, for the matrix S of each value head,
//
//   S *= exp(rate * softplus(a + bias))
//   S += sigmoid(b) * key * (value - S^T key)^T
//   out = norm(S^T query / sqrt(key_size)) * silu(z)
struct GatedDeltaNet {
  static constexpr float kLengthEpsilon = 1e-6F;

  StateLayer states{};
  Vector convolution{};  // [tap][column], the current token's last
  Vector rates{};
  Vector biases{};
  Norm norm;
};

// Which row of a table a token gets. Its segment is 1 from its sequence's `second_segment` on, and else 0.
enum class RowKey { position, segment };

// The ops, and options of ops, that a back end may lack.
enum class OptionalOp {
  insert_embeddings,
  add_rows,
  layer_norm,
  hadamard,
  gelu_linear,
  moe,
  delta_net,
  bidirectional_attention,
  attention_soft_cap,
  past_only_attention,
  clustered_head,
  page_transfer,
};

// Where steps spent their time, by kind of op.
struct OpCost {
  std::string_view op;
  base::Duration time{};
  int64_t bytes = 0;  // of weights, keys and values that it had to read
  int64_t multiply_adds = 0;

  OpCost& operator+=(const OpCost& other) {
    time += other.time, bytes += other.bytes, multiply_adds += other.multiply_adds;
    return *this;
  }
};

// Adds to the entry of its kind.
inline void add_cost(const OpCost& cost, std::vector<OpCost>& costs) {
  const auto total = std::ranges::find(costs, cost.op, &OpCost::op);
  (total == costs.end() ? costs.emplace_back(OpCost{cost.op}) : *total) += cost;
}

// The device that a model runs on. A step is begin(), some ops, and finish(). Ops are only enqueued, so their results
// exist once finish() has returned. On the CPU, a row's results never depend on the other rows of its step.
class Backend {
 public:
  virtual ~Backend() = default;

  // Names the device and its numerics, such as "cpu avx2".
  virtual std::string name() const = 0;

  // Asked as a model loads. The error says what is lacking, and what to do about it.
  virtual Status supports(OptionalOp op) const = 0;

  // The bytes that weights, keys and values could still take.
  virtual int64_t available_memory() const = 0;
  // Whether pages take their memory only when they are first written, and take it from the host's.
  virtual bool commits_lazily() const = 0;

  // The parts, of one width and any types, are stacked: the outputs of the first come first.
  virtual Result<Matrix> load_matrix(std::span<const WeightSource> parts) = 0;
  // For gated_linear(). Both have one shape.
  virtual Result<Matrix> load_gated(const WeightSource& gate, const WeightSource& up) = 0;
  virtual Vector load_vector(std::span<const float> values) = 0;
  virtual Result<Buffer> create_buffer(int max_rows, int width) = 0;
  virtual Result<KvLayer> create_kv(const KvShape& shape) = 0;
  // The fastest type of 16 bits.
  virtual KvType default_kv() const = 0;
  virtual int64_t kv_page_bytes(const KvShape& shape) const = 0;

  // Between steps.
  virtual void copy_page(KvLayer layer, api::PageId from, api::PageId to) = 0;

  // `plan` must outlive the step.
  virtual void begin(const api::StepPlan& plan) = 0;

  // out = the table's row for each token. The table is a matrix of one part.
  virtual void embed(Matrix table, Buffer out) = 0;
  // Over each run of as many columns as the norm has weights. It may work in place.
  virtual void rms_norm(Buffer in, Norm norm, Buffer out) = 0;
  // sum += in, or its norm, which then replaces `in`
  virtual void add(Buffer in, std::optional<Norm> norm, Buffer sum) = 0;
  virtual void scale(Buffer values, float factor) = 0;
  // out = activation(gates) * in. One column of gates serves all of `in`. It may work in place.
  virtual void gate(Buffer gates, Activation activation, Buffer in, Buffer out) = 0;
  // out = in * weights^T + bias
  virtual void linear(Buffer in, Matrix weights, std::optional<Vector> bias, Buffer out) = 0;
  // sum += in * weights^T + bias
  virtual void add_linear(Buffer in, Matrix weights, std::optional<Vector> bias, Buffer sum) = 0;
  // out = activation(in * gate^T) * (in * up^T), with SiLU or GELU
  virtual void gated_linear(Buffer in, Matrix gate_and_up, Activation activation, Buffer out) = 0;
  // Normalises and rotates queries and keys, then stores keys and values in their pages.
  virtual void rotate_and_store(Buffer qkv, const Attention& attention) = 0;
  // Attention of the queries over their sequence's pages. out is [query heads].
  virtual void attend(Buffer qkv, const Attention& attention, Buffer out) = 0;
  // From here on the step has only the rows that the plan samples from, if any. `buffers` keep those rows' values.
  // Called once the last keys, values and states are stored, since nothing else needs the other rows.
  virtual void keep_output_rows(std::initializer_list<Buffer> buffers) = 0;
  // After keep_output_rows(). Only the first `tokens` logits of a row count: a head may be padded.
  // With a `cap` above 0, each logit x first becomes cap * tanh(x / cap).
  virtual void sample(Buffer logits, int tokens, float cap) = 0;

  // These are called only on a back end that supports() the op.
  // Overwrites the rows for which a sequence has api::EmbeddingRows.
  virtual void insert_embeddings(Buffer /*out*/) { unsupported(); }
  // sum += the table's row for each token. The table is [row][width].
  virtual void add_rows(Vector /*table*/, RowKey /*key*/, Buffer /*sum*/) { unsupported(); }
  // In place. Unlike rms_norm(), it takes out the mean too.
  virtual void layer_norm(Buffer /*values*/, Norm /*norm*/, Vector /*bias*/) { unsupported(); }
  // out = hadamard_blocks(in)
  virtual void hadamard(Buffer /*in*/, Buffer /*out*/) { unsupported(); }
  // out = gelu(in * weights^T + bias), with the exact GELU
  virtual void gelu_linear(Buffer /*in*/, Matrix /*weights*/, std::optional<Vector> /*bias*/, Buffer /*out*/) {
    unsupported();
  }
  // logits = in * weights^T, for the clusters with the highest scores. Among equal scores the first is chosen.
  // `sorted` is as wide as the logits, and is overwritten.
  virtual void clustered_head(Buffer /*in*/, Buffer /*scores*/, const ClusteredHead& /*head*/, Buffer /*sorted*/,
                              Buffer /*logits*/) {
    unsupported();
  }
  // For moe(). All have the types of the first.
  virtual Result<Experts> load_experts(std::span<const GatedSource> /*experts*/) { unsupported(); }
  // out = the weighted sum of the chosen experts' results. Among equal scores the first is chosen.
  virtual void moe(Buffer /*in*/, Buffer /*scores*/, const Moe& /*moe*/, Buffer /*out*/) { unsupported(); }
  // For delta_net().
  virtual Result<StateLayer> create_states(const StateShape& /*shape*/, int /*slots*/, int /*snapshots*/) {
    unsupported();
  }
  virtual StateBytes state_bytes(const StateShape& /*shape*/) const { unsupported(); }
  // As each sequence's api::StateUse says. out is [value heads]. Before keep_output_rows().
  virtual void delta_net(Buffer /*in*/, const GatedDeltaNet& /*net*/, Buffer /*out*/) { unsupported(); }
  // For page_transfer, as api::PageMemory has them. The size is kv_page_bytes(), or a snapshot's of state_bytes().
  virtual void export_page(PagedLayer /*layer*/, api::PageId /*page*/, std::span<std::byte> /*out*/) { unsupported(); }
  virtual void import_page(PagedLayer /*layer*/, api::PageId /*page*/, std::span<const std::byte> /*in*/) {
    unsupported();
  }

  virtual void finish(api::StepResult& result) = 0;

  // Until called with nullptr, every step adds to `costs`.
  virtual Status profile(std::vector<OpCost>* costs) = 0;

  // Copy a row from or to the device, between steps.
  virtual void read_row(Buffer buffer, int row, std::span<float> out) const = 0;
  virtual void write_row(Buffer buffer, int row, std::span<const float> values) = 0;

 private:
  [[noreturn]] static void unsupported() { base::check_failed("the back end supports the op", __FILE__, __LINE__); }
};

}  // namespace miser::compute
