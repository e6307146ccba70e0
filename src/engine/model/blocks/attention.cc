#include "engine/model/blocks/attention.h"

#include <algorithm>
#include <cmath>

#include "engine/model/blocks/layer_norm.h"

namespace miser::model {
namespace {

class AttentionBlock final : public Cloneable<AttentionBlock> {
 public:
  AttentionBlock(const Scope& layer, const AttentionSpec& spec)
      : shape_(layer.layer()),
        index_(layer.index()),
        query_width_(layer.config().query_width(shape_)),
        kv_width_(shape_.kv_source ? 0 : shape_.kv_heads * shape_.head_size),
        gate_width_(spec.gated ? query_width_ : 0),
        normalizes_values_(spec.normalizes_values),
        attention_{.query_heads = layer.config().query_heads,
                   .scale = spec.scale.value_or(static_cast<float>(1 / std::sqrt(shape_.head_size))),
                   .window = shape_.window,
                   .rope = {.pairs = layer.config().pairs},
                   .shares_kv = shape_.kv_source.has_value(),
                   .bidirectional = spec.bidirectional,
                   .soft_cap = spec.soft_cap,
                   .past_only = spec.past_only} {
    const int width = layer.config().width;
    norm_ = layer.norm(spec.norm, width);
    find_qkv(layer, spec);
    query_norm_ = layer.norm(spec.query_norm, shape_.head_size);
    if (!attention_.shares_kv) key_norm_ = layer.norm(spec.key_norm, shape_.head_size);
    output_.weight = layer.matrix(spec.output.weight(), width, query_width_);
    if (layer.wants(layer.config().attention_output_bias, spec.output.bias()))
      output_.bias = layer.vector(spec.output.bias(), width);
    output_.post_norm = layer.norm(spec.post_norm, width);
    if (!attention_.shares_kv) return;
    for (const Name& unused : {spec.key, spec.value, spec.key_norm}) layer.ignore(unused.weight());
  }

  Needs needs() const override {
    Needs own = {.projected = qkv_width() + gate_width_,
                 .attended = query_width_,
                 .kv = KvNeed{index_, shape_.kv_heads, shape_.head_size, shape_.window, shape_.kv_source},
                 .whole_sequences = attention_.bidirectional};
    if (attention_.bidirectional) own.ops.push_back(compute::OptionalOp::bidirectional_attention);
    if (attention_.soft_cap > 0) own.ops.push_back(compute::OptionalOp::attention_soft_cap);
    if (attention_.past_only) own.ops.push_back(compute::OptionalOp::past_only_attention);
    return own;
  }

  Status load(Loader& loader) override {
    MISER_TRY(loader.load({&norm_, &query_norm_, &key_norm_}));
    MISER_ASSIGN(loaded_qkv_,
                 norm_ ? loader.backend.load_matrix(qkv_rows()) : load_after_layer_norm(loader.backend, qkv_rows()));
    std::vector<float> biases;
    for (const Parameter& bias : biases_) std::ranges::copy(bias.to_floats(), std::back_inserter(biases));
    if (!biases.empty()) loaded_bias_ = loader.backend.load_vector(biases);
    const compute::Rope& rope = loader.ropes[static_cast<size_t>(shape_.rotation)];
    attention_.rope = {rope.frequencies, rope.magnitude, attention_.rope.pairs};
    attention_.query_norm = query_norm_.as_norm;
    attention_.key_norm = key_norm_.as_norm;
    if (normalizes_values_)
      attention_.value_norm = {loader.backend.load_vector(std::vector<float>(shape_.head_size, 1)),
                               loader.norm_epsilon};
    return output_.load(loader);
  }

  void run(const Step& step) const override {
    compute::Backend& backend = step.backend;
    const Buffers& buffers = step.buffers;
    const compute::Buffer projected = buffers.projected.first(qkv_width() + gate_width_);
    const compute::Buffer qkv = projected.first(qkv_width());
    const compute::Buffer attended = buffers.attended.first(query_width_);
    compute::Attention op = attention_;
    op.cache = step.kv;

    if (norm_.as_norm) backend.rms_norm(buffers.residual, *norm_.as_norm, buffers.normed);
    backend.linear(buffers.normed, loaded_qkv_, loaded_bias_, projected);
    backend.rotate_and_store(qkv, op);
    step.stored(projected);
    backend.attend(qkv, op, attended);
    if (gate_width_ > 0)
      backend.gate(projected.columns(qkv_width(), gate_width_), compute::Activation::sigmoid, attended, attended);
    output_.add(step, attended, buffers.residual);
  }

  std::vector<Branch> branches() override {
    Branch::Output output = {
        .matrix = &output_.weight, .inputs = &Buffers::attended, .adds_to_residual = !output_.post_norm};
    if (kv_width_ > 0 && !normalizes_values_ && !keys_are_values_) {
      output.producer = {&weights_.back(), biases_.empty() ? nullptr : &biases_.back(), kv_width_, shape_.head_size};
    }
    Branch branch = {.norm = &norm_, .outputs = {output}};
    for (Parameter& weight : weights_) branch.readers.push_back(&weight);
    return {branch};
  }

  // Within each query and key head, output i goes beside output i + head_size / 2.
  void use_gguf_order(compute::Rope::Pairs pairs) override {
    if (std::exchange(attention_.rope.pairs, pairs) == pairs) return;
    MISER_CHECK(pairs == compute::Rope::Pairs::adjacent && gate_width_ == 0 && !query_norm_ && !key_norm_);
    int64_t rotated = query_width_ + kv_width_;  // from the start of the matrix at hand
    const auto from = [&rotated, size = shape_.head_size](int64_t output) {
      const int64_t within = output % size;
      return output >= rotated ? output : output - within + within / 2 + within % 2 * (size / 2);
    };
    for (size_t i = 0; i < weights_.size() && rotated > 0; rotated -= weights_[i++].rows()) {
      weights_[i].permute_rows(from);
      if (!biases_.empty()) biases_[i].permute_columns(from);
    }
  }

 private:
  std::vector<Parameter*> list_parameters() override {
    std::vector<Parameter*> all = {&norm_};
    for (auto* list : {&weights_, &biases_}) {
      for (Parameter& parameter : *list) all.push_back(&parameter);
    }
    all.insert(all.end(), {&query_norm_, &key_norm_, &output_.weight, &output_.bias, &output_.post_norm});
    return all;
  }

  int qkv_width() const { return query_width_ + 2 * kv_width_; }

  void find_qkv(const Scope& layer, const AttentionSpec& spec) {
    const Config& config = layer.config();
    if (layer.has(spec.fused_qkv.weight()) && config.qkv_bias != Presence::yes) {
      weights_ = {layer.matrix(spec.fused_qkv.weight(), qkv_width() + gate_width_, config.width)};
      return;
    }
    const bool has_biases = layer.wants(config.qkv_bias, spec.query.bias());
    const auto add = [&](const Name& name, int rows) {
      weights_.push_back(layer.matrix(name.weight(), rows, config.width));
      if (!spec.norm) weights_.back().type = kTypeAfterLayerNorm;
      if (has_biases) biases_.push_back(layer.vector(name.bias(), rows));
    };
    add(spec.query, query_width_ + gate_width_);
    if (kv_width_ == 0) return;
    add(spec.key, kv_width_);
    keys_are_values_ = !layer.wants(spec.has_value, spec.value.weight());
    if (!keys_are_values_) add(spec.value, kv_width_);
  }

  // As [queries | keys | values | gates]. The file has each head's gate after its query.
  std::vector<compute::WeightSource> qkv_rows() const {
    const Parameter& first = weights_.front();
    const int64_t size = shape_.head_size;
    std::vector<compute::WeightSource> rows;
    std::vector<compute::WeightSource> gates;
    if (gate_width_ == 0) rows.push_back(first.source(0, query_width_));
    for (int64_t head = 0; head < gate_width_ / size; ++head) {
      rows.push_back(first.source(2 * head * size, size));
      gates.push_back(first.source((2 * head + 1) * size, size));
    }
    for (int64_t at = query_width_ + gate_width_; at < first.rows(); at += kv_width_)
      rows.push_back(first.source(at, kv_width_));
    for (const Parameter& weight : std::span(weights_).subspan(1)) rows.push_back(weight.source());
    if (keys_are_values_) rows.push_back(rows.back());
    rows.insert(rows.end(), gates.begin(), gates.end());
    return rows;
  }

  LayerConfig shape_;
  int index_;
  int query_width_;
  int kv_width_;  // 0 if it reads another layer's
  int gate_width_;
  bool normalizes_values_;
  bool keys_are_values_ = false;

  Parameter norm_;
  std::vector<Parameter> weights_;  // of queries, keys and values, as far as it has them, or one of all three
  std::vector<Parameter> biases_;   // one for each of those, or none
  Parameter query_norm_;
  Parameter key_norm_;
  OutputProjection output_;

  compute::Matrix loaded_qkv_{};
  std::optional<compute::Vector> loaded_bias_;
  compute::Attention attention_;
};

}  // namespace

std::unique_ptr<Block> attention(const Scope& layer, const AttentionSpec& spec) {
  return std::make_unique<AttentionBlock>(layer, spec);
}

}  // namespace miser::model
