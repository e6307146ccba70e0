#include "engine/compute/reference/reference_backend.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>
#include <vector>

#include "core/base/half.h"
#include "core/base/machine.h"
#include "engine/compute/hadamard.h"
#include "engine/compute/reference/arithmetic.h"
#include "engine/compute/reference/delta_net.h"
#include "engine/compute/reference/sample.h"
#include "engine/compute/rows.h"
#include "engine/weights/blocks.h"
#include "engine/weights/quantize.h"

namespace miser::compute {
namespace reference {
namespace {

void append_rows(const WeightSource& source, Table& table) {
  const weights::Tensor& tensor = source.tensor;
  std::vector<std::byte> blocks(weights::row_bytes(source.type, tensor.cols));
  for (int64_t index = 0; index < tensor.rows; ++index) {
    Floats& row = table.emplace_back(tensor.cols);
    weights::dequantize(tensor.type, tensor.row(index), row);
    if (source.type == tensor.type) continue;
    weights::quantize(source.type, row, blocks.data());
    weights::dequantize(source.type, blocks.data(), row);
  }
}

class ReferenceBackend final : public Backend {
 public:
  std::string name() const override { return "reference"; }
  Status supports(OptionalOp op) const override {
    if (op != OptionalOp::page_transfer) return {};
    return failure(ErrorKind::usage, "the reference back end cannot export its pages");
  }
  int64_t available_memory() const override { return base::available_memory(); }
  bool commits_lazily() const override { return true; }

  Result<Matrix> load_matrix(std::span<const WeightSource> parts) override {
    Table& table = matrices_.emplace_back();
    for (const WeightSource& part : parts) append_rows(part, table);
    return last<Matrix>(matrices_);
  }

  Result<Matrix> load_gated(const WeightSource& gate, const WeightSource& up) override {
    return load_matrix(std::array{gate, up});
  }

  Result<Experts> load_experts(std::span<const GatedSource> sources) override {
    std::vector<Expert>& experts = experts_.emplace_back();
    for (const GatedSource& source : sources) {
      experts.push_back({*load_gated(source.gate, source.up), *load_matrix({&source.down, 1})});
    }
    return last<Experts>(experts_);
  }

  Vector load_vector(std::span<const float> values) override {
    vectors_.emplace_back(values.begin(), values.end());
    return last<Vector>(vectors_);
  }

  Result<Buffer> create_buffer(int max_rows, int width) override {
    buffers_.emplace_back(max_rows, Floats(width));
    return Buffer{last<int>(buffers_), 0, width};
  }

  Result<KvLayer> create_kv(const KvShape& shape) override {
    if (shape.type != KvType::f16) return failure(ErrorKind::usage, "the reference back end has only --kv f16");
    caches_.push_back({shape});
    return last<KvLayer>(caches_);
  }

  KvType default_kv() const override { return KvType::f16; }

  int64_t kv_page_bytes(const KvShape& shape) const override {
    return int64_t{api::kPageTokens} * 2 * shape.kv_heads * shape.head_size * int64_t{sizeof(float)};
  }

  Result<StateLayer> create_states(const StateShape& shape, int slots, int snapshots) override {
    states_.emplace_back(shape, slots, snapshots);
    return last<StateLayer>(states_);
  }

  StateBytes state_bytes(const StateShape& shape) const override { return States::bytes(shape); }

  void copy_page(KvLayer layer, api::PageId from, api::PageId to) override {
    auto& slots = caches_[static_cast<size_t>(layer)].slots;
    for (int slot = 0; slot < api::kPageTokens; ++slot) slots[{to, slot}] = slots[{from, slot}];
  }

  void begin(const api::StepPlan& plan) override {
    list_rows(plan, rows_);
    outputs_.clear();
  }

  void embed(Matrix table, Buffer out) override {
    for (size_t r = 0; r < rows_.size(); ++r) std::ranges::copy(at(table)[rows_[r].token()], at(out, r).begin());
  }

  void rms_norm(Buffer in, Norm norm, Buffer out) override {
    const size_t size = at(norm.weight).size();
    for (size_t r = 0; r < rows_.size(); ++r) {
      std::ranges::transform(at(in, r), at(out, r).begin(), std::identity());
      for (size_t first = 0; first < at(out, r).size(); first += size) normalize(at(out, r).subspan(first, size), norm);
    }
  }

  void add(Buffer in, std::optional<Norm> norm, Buffer sum) override {
    if (norm) rms_norm(in, *norm, in);
    for (size_t r = 0; r < rows_.size(); ++r)
      std::ranges::transform(at(in, r), at(sum, r), at(sum, r).begin(), std::plus());
  }

  void scale(Buffer values, float factor) override {
    for (size_t r = 0; r < rows_.size(); ++r) {
      for (float& value : at(values, r)) value *= factor;
    }
  }

  void gate(Buffer gates, Activation activation, Buffer in, Buffer out) override {
    for (size_t r = 0; r < rows_.size(); ++r) {
      for (int i = 0; i < in.width; ++i) {
        at(out, r)[i] = static_cast<float>(activate(activation, at(gates, r)[i % gates.width]) * at(in, r)[i]);
      }
    }
  }

  void add_rows(Vector table, RowKey key, Buffer sum) override {
    for (size_t r = 0; r < rows_.size(); ++r) {
      const std::span<float> row = at(sum, r);
      const size_t index = key == RowKey::position ? rows_[r].position : rows_[r].segment();
      for (size_t i = 0; i < row.size(); ++i) row[i] += at(table).at(index * row.size() + i);
    }
  }

  void insert_embeddings(Buffer out) override {
    for (size_t r = 0; r < rows_.size(); ++r) std::ranges::copy(rows_[r].embedding(out.width), at(out, r).begin());
  }

  void layer_norm(Buffer values, Norm norm, Vector bias) override {
    for (size_t r = 0; r < rows_.size(); ++r) {
      const std::span<float> row = at(values, r);
      const double mean = std::accumulate(row.begin(), row.end(), 0.0) / static_cast<double>(row.size());
      for (float& value : row) value = static_cast<float>(value - mean);
      normalize(row, norm);
      std::ranges::transform(row, at(bias), row.begin(), std::plus());
    }
  }

  void hadamard(Buffer in, Buffer out) override {
    for (size_t r = 0; r < rows_.size(); ++r) {
      std::ranges::copy(at(in, r), at(out, r).begin());
      hadamard_blocks(at(out, r));
    }
  }

  void gelu_linear(Buffer in, Matrix weights, std::optional<Vector> bias, Buffer out) override {
    linear(in, weights, bias, out);
    for (size_t r = 0; r < rows_.size(); ++r) {
      for (float& value : at(out, r)) value = static_cast<float>(value * std::erfc(-value / std::sqrt(2.0)) / 2);
    }
  }

  void linear(Buffer in, Matrix weights, std::optional<Vector> bias, Buffer out) override {
    for (size_t r = 0; r < rows_.size(); ++r) std::ranges::fill(at(out, r), 0.0F);
    add_linear(in, weights, bias, out);
  }

  void add_linear(Buffer in, Matrix weights, std::optional<Vector> bias, Buffer sum) override {
    for (size_t r = 0; r < rows_.size(); ++r) {
      for (size_t i = 0; i < at(weights).size(); ++i) {
        at(sum, r)[i] += static_cast<float>(dot(at(in, r), at(weights)[i]) + (bias ? at(*bias)[i] : 0));
      }
    }
  }

  void gated_linear(Buffer in, Matrix gate_and_up, Activation activation, Buffer out) override {
    for (size_t r = 0; r < rows_.size(); ++r) {
      std::ranges::copy(gated_product(at(in, r), at(gate_and_up), activation), at(out, r).begin());
    }
  }

  void moe(Buffer in, Buffer scores, const Moe& moe, Buffer out) override {
    for (size_t r = 0; r < rows_.size(); ++r) {
      std::ranges::fill(at(out, r), 0.0F);
      for (auto [index, weight] : choose_experts(at(scores, r), moe.active, moe.renormalizes)) {
        const Expert& expert = experts_[static_cast<size_t>(moe.experts)][index];
        const Floats inner = gated_product(at(in, r), at(expert.gate_and_up), moe.activation);
        if (moe.scales) weight *= at(*moe.scales)[index];
        for (int i = 0; i < out.width; ++i)
          at(out, r)[i] += static_cast<float>(weight * dot(inner, at(expert.down)[i]));
      }
    }
  }

  void delta_net(Buffer in, const GatedDeltaNet& net, Buffer out) override {
    const States::Weights weights = {at(net.convolution), at(net.rates), at(net.biases), at(net.norm.weight),
                                     net.norm.epsilon};
    for (size_t r = 0; r < rows_.size();) {
      const api::SequenceStep& sequence = *rows_[r].sequence;
      Table inputs;
      for (int i = 0; i < sequence.rows(); ++i) inputs.emplace_back(at(in, r + i).begin(), at(in, r + i).end());
      for (const Floats& result : states_[static_cast<size_t>(net.states)].run(sequence, weights, inputs)) {
        std::ranges::copy(result, at(out, r++).begin());
      }
    }
  }

  void rotate_and_store(Buffer qkv, const Attention& attention) override {
    Cache& cache = caches_[static_cast<size_t>(attention.cache)];
    const size_t size = cache.shape.head_size;
    for (size_t r = 0; r < rows_.size(); ++r) {
      const std::span<float> row = at(qkv, r);
      for (int head = 0; head * size < row.size(); ++head) {
        const bool is_value = head >= attention.query_heads + cache.shape.kv_heads;
        const std::optional<Norm>& norm = head < attention.query_heads ? attention.query_norm
                                          : is_value                   ? attention.value_norm
                                                                       : attention.key_norm;
        if (norm) normalize(row.subspan(head * size, size), *norm);
        if (!is_value) rotate(row.subspan(head * size, size), attention.rope, rows_[r].position);
      }
      if (attention.shares_kv) continue;
      Floats& stored = cache.slot(*rows_[r].sequence, rows_[r].position);
      stored.clear();
      for (const float value : row.subspan(attention.query_heads * size)) {
        stored.push_back(base::f16_to_float(base::float_to_f16(value)));
      }
    }
  }

  void attend(Buffer qkv, const Attention& attention, Buffer out) override {
    const size_t size = caches_[static_cast<size_t>(attention.cache)].shape.head_size;
    for (size_t r = 0; r < rows_.size(); ++r) {
      for (int head = 0; head < attention.query_heads; ++head) {
        attend_head(rows_[r], attention, head, at(qkv, r).subspan(head * size, size),
                    at(out, r).subspan(head * size, size));
      }
    }
  }

  void clustered_head(Buffer in, Buffer scores, const ClusteredHead& head, Buffer sorted, Buffer logits) override {
    linear(in, head.weights, std::nullopt, sorted);
    const int size = logits.width / scores.width;
    for (size_t r = 0; r < rows_.size(); ++r) {
      std::vector<int> ranked(scores.width);
      std::iota(ranked.begin(), ranked.end(), 0);
      std::ranges::stable_sort(ranked, std::greater(), [&](int cluster) { return at(scores, r)[cluster]; });
      std::ranges::fill(at(logits, r), ClusteredHead::kUnscored);
      for (const int cluster : std::span(ranked).first(head.active)) {
        for (int i = cluster * size; i < (cluster + 1) * size; ++i)
          at(logits, r)[static_cast<size_t>(at(head.tokens)[i])] = at(sorted, r)[i];
      }
    }
  }

  void keep_output_rows(std::initializer_list<Buffer> buffers) override {
    size_t kept = 0;
    for (size_t r = 0; r < rows_.size(); ++r) {
      if (!rows_[r].is_output()) continue;
      for (const Buffer buffer : buffers)
        std::ranges::transform(at(buffer, r), at(buffer, kept).begin(), std::identity());
      rows_[kept++] = rows_[r];
    }
    rows_.resize(kept);
  }

  void sample(Buffer logits, int tokens, float cap) override {
    for (size_t r = 0; r < rows_.size(); ++r) {
      const std::span<float> row = at(logits, r).first(tokens);
      if (cap > 0) std::ranges::transform(row, row.begin(), [&](float logit) { return cap * std::tanh(logit / cap); });
      outputs_.push_back(reference_sample(row, rows_[r]));
    }
  }

  void finish(api::StepResult& result) override { result.outputs = outputs_; }

  Status profile(std::vector<OpCost>* /*costs*/) override {
    return failure(ErrorKind::usage, "the reference back end keeps no profile");
  }

  void read_row(Buffer buffer, int row, std::span<float> out) const override {
    std::copy_n(buffers_[buffer.id][row].begin() + buffer.offset, out.size(), out.begin());
  }

  void write_row(Buffer buffer, int row, std::span<const float> values) override {
    std::copy(values.begin(), values.end(), at(buffer, row).begin());
  }

 private:
  struct Expert {
    Matrix gate_and_up;
    Matrix down;
  };

  struct Cache {
    KvShape shape;
    std::map<std::pair<api::PageId, int>, Floats> slots;  // [key heads | value heads]

    Floats& slot(const api::SequenceStep& sequence, int position) {
      const api::PageId page = sequence.pages[shape.group][position / api::kPageTokens];
      MISER_CHECK(page != api::PageId::none && static_cast<int>(page) < shape.pages);
      return slots[{page, position % api::kPageTokens}];
    }
  };

  template <class Handle, class Things>
  static Handle last(const Things& things) {
    return static_cast<Handle>(things.size() - 1);
  }
  Table& at(Matrix matrix) { return matrices_[static_cast<size_t>(matrix)]; }
  std::span<float> at(Buffer buffer, size_t row) {
    return std::span(buffers_[buffer.id][row]).subspan(buffer.offset, buffer.width);
  }
  Floats& at(Vector vector) { return vectors_[static_cast<size_t>(vector)]; }

  void normalize(std::span<float> values, Norm norm) { reference::normalize(values, at(norm.weight), norm.epsilon); }

  void rotate(std::span<float> head, const Rope& rope, int position) {
    const size_t pairs = at(rope.frequencies).size();
    for (size_t i = 0; i < pairs; ++i) {
      // Models are trained with the angle rounded to a float.
      const double angle = static_cast<float>(position) * at(rope.frequencies)[i];
      float& x = head[rope.pairs == Rope::Pairs::halves ? i : 2 * i];
      float& y = head[rope.pairs == Rope::Pairs::halves ? i + pairs : 2 * i + 1];
      const double turned_x = x * std::cos(angle) - y * std::sin(angle);
      y = static_cast<float>((y * std::cos(angle) + x * std::sin(angle)) * rope.magnitude);
      x = static_cast<float>(turned_x * rope.magnitude);
    }
  }

  void attend_head(const Row& row, const Attention& attention, int head, std::span<const float> query,
                   std::span<float> out) {
    Cache& cache = caches_[static_cast<size_t>(attention.cache)];
    const size_t size = query.size();
    const size_t key = head / (attention.query_heads / cache.shape.kv_heads) * size;
    const size_t value = key + cache.shape.kv_heads * size;
    const int first = attention.window > 0 ? std::max(0, row.position + 1 - attention.window) : 0;

    std::vector<const Floats*> slots;
    std::vector<double> scores;
    const int last = attention.bidirectional ? row.sequence->rows() - 1 : row.position - (attention.past_only ? 1 : 0);
    for (int position = first; position <= last; ++position) {
      slots.push_back(&cache.slot(*row.sequence, position));
      MISER_CHECK(!slots.back()->empty());
      scores.push_back(attention.scale * dot(query, std::span(*slots.back()).subspan(key, size)));
    }
    if (const double cap = attention.soft_cap; cap > 0) {
      for (double& score : scores) score = cap * std::tanh(score / cap);
    }
    const double best = *std::max_element(scores.begin(), scores.end());
    for (double& score : scores) score = std::exp(score - best);
    const double total = std::accumulate(scores.begin(), scores.end(), 0.0);
    for (size_t i = 0; i < size; ++i) {
      double sum = 0;
      for (size_t p = 0; p < slots.size(); ++p) sum += scores[p] * (*slots[p])[value + i];
      out[i] = static_cast<float>(sum / total);
    }
  }

  std::vector<Table> matrices_;
  std::vector<Table> buffers_;
  std::vector<Floats> vectors_;
  std::vector<Cache> caches_;
  std::vector<States> states_;
  std::vector<std::vector<Expert>> experts_;
  std::vector<Row> rows_;
  std::vector<api::Sampled> outputs_;
};

}  // namespace
}  // namespace reference

std::unique_ptr<Backend> make_reference_backend() { return std::make_unique<reference::ReferenceBackend>(); }

}  // namespace miser::compute
