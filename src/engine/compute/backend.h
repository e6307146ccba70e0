#pragma once

#include <cstdint>
#include <initializer_list>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "core/api/step.h"
#include "core/base/result.h"
#include "core/base/time.h"
#include "engine/weights/tensor.h"

namespace miser::compute {

// Handles to things that a back end owns.
enum class Matrix : int {};   // weights, [outputs, inputs]
enum class Vector : int {};   // constant floats
enum class Buffer : int {};   // activations, a row for each token of the step
enum class KvLayer : int {};  // one layer's pages of keys and values

// The back end converts `tensor` to `type`, which is the tensor's own or one that weights::quantize writes.
struct WeightSource {
  weights::Tensor tensor;
  weights::TensorType type = weights::TensorType::f32;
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

  Vector frequencies{};  // radians per position, one for each pair of a head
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
  bool bidirectional =
      false;  // an encoder's: a step has whole sequences, nothing is rotated, and a token sees them all
};

// Which row of a table a token gets. Its segment is 1 from its sequence's `prompt_tokens` on.
enum class RowKey { position, segment };

// Where steps spent their time, by kind of op.
struct OpCost {
  std::string_view op;
  base::Duration time{};
  int64_t bytes = 0;  // of weights, keys and values that it had to read
  int64_t multiply_adds = 0;
};

// The device that a model runs on. A step is begin(), some ops, and finish(). Ops are only enqueued, so their results
// exist once finish() has returned. A row's results never depend on the other rows of its step.
class Backend {
 public:
  virtual ~Backend() = default;

  // Names the device and its numerics, such as "cpu avx2".
  virtual std::string name() const = 0;

  // The parts, of one width and any types, are stacked: the outputs of the first come first.
  virtual Result<Matrix> load_matrix(std::span<const WeightSource> parts) = 0;
  // For gated_linear(). Both have one shape.
  virtual Result<Matrix> load_gated(const WeightSource& gate, const WeightSource& up) = 0;
  virtual Vector load_vector(std::span<const float> values) = 0;
  virtual Result<Buffer> create_buffer(int max_rows, int width) = 0;
  // Memory is committed as pages are first written.
  virtual Result<KvLayer> create_kv(const KvShape& shape) = 0;
  // The fastest type of 16 bits.
  virtual KvType default_kv() const = 0;
  virtual int64_t kv_page_bytes(const KvShape& shape) const = 0;

  // `plan` must outlive the step.
  virtual void begin(const api::StepPlan& plan) = 0;

  // out = the table's row for each token. The table is a matrix of one part.
  virtual void embed(Matrix table, Buffer out) = 0;
  virtual void rms_norm(Buffer in, Norm norm, Buffer out) = 0;
  // sum += the table's row for each token. The table is [row][width].
  virtual void add_rows(Vector table, RowKey key, Buffer sum) = 0;
  // In place, and takes out the mean too. `spread` gets the result after spread_blocks().
  virtual void layer_norm(Buffer values, Norm norm, Vector bias, Buffer spread) = 0;
  // out = in * weights^T + bias
  virtual void linear(Buffer in, Matrix weights, std::optional<Vector> bias, Buffer out) = 0;
  // sum += in * weights^T + bias
  virtual void add_linear(Buffer in, Matrix weights, std::optional<Vector> bias, Buffer sum) = 0;
  // out = gelu(in * weights^T + bias)
  virtual void gelu_linear(Buffer in, Matrix weights, Vector bias, Buffer out) = 0;
  // out = silu(in * gate^T) * (in * up^T)
  virtual void gated_linear(Buffer in, Matrix gate_and_up, Buffer out) = 0;
  // Normalises and rotates queries and keys, then stores keys and values in their pages.
  virtual void rotate_and_store(Buffer qkv, const Attention& attention) = 0;
  // Attention of the queries over their sequence's pages. out is [query heads].
  virtual void attend(Buffer qkv, const Attention& attention, Buffer out) = 0;
  // From here on the step has only the rows that the plan samples from, if any. `buffers` keep those rows' values.
  // Called once the last layer has stored its keys and values, since nothing else needs the other rows.
  virtual void keep_output_rows(std::initializer_list<Buffer> buffers) = 0;
  // After keep_output_rows(). Only the first `tokens` logits of a row count: a head may be padded.
  virtual void sample(Buffer logits, int tokens) = 0;

  virtual void finish(api::StepResult& result) = 0;

  // Until called with nullptr, every step adds to `costs`.
  virtual Status profile(std::vector<OpCost>* costs) = 0;

  // Copy a row from or to the device, between steps.
  virtual void read_row(Buffer buffer, int row, std::span<float> out) const = 0;
  virtual void write_row(Buffer buffer, int row, std::span<const float> values) = 0;
};

}  // namespace miser::compute
