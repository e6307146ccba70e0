#include "engine/model/decoder.h"

#include <algorithm>
#include <cmath>

namespace miser::model {

void Decoder::forward(int vocabulary) {
  backend_.embed(embedding_, residual_);
  for (const Layer& layer : layers_) {
    backend_.rms_norm(residual_, layer.attention_norm, normed_);
    backend_.linear(normed_, layer.qkv, layer.qkv_bias, qkv_);
    backend_.rotate_and_store(qkv_, layer.attention);
    if (&layer == &layers_.back()) backend_.keep_output_rows({residual_, qkv_});
    backend_.attend(qkv_, layer.attention, attended_);
    backend_.add_linear(attended_, layer.attention_output, layer.attention_output_bias, residual_);

    backend_.rms_norm(residual_, layer.feed_forward_norm, normed_);
    backend_.gated_linear(normed_, layer.gate_and_up, inner_);
    backend_.add_linear(inner_, layer.down, std::nullopt, residual_);
  }
  backend_.rms_norm(residual_, final_norm_, normed_);
  backend_.linear(normed_, head_, std::nullopt, logits_);
  backend_.sample(logits_, vocabulary);
}

Status Decoder::load(const Config& config, const Parameters& parameters) {
  MISER_ASSIGN(embedding_, backend_.load_matrix({&parameters.embedding, 1}));
  const compute::Rope rope = {backend_.load_vector(parameters.rope_frequencies), config.rope.magnitude,
                              config.rope.pairs};
  for (size_t i = 0; i < config.layers.size(); ++i) {
    MISER_ASSIGN(Layer layer, load_layer(config, parameters.layers[i]));
    layer.attention.rope = rope;
    layer.attention.window = config.layers[i].window;
    layers_.push_back(layer);
  }
  final_norm_ = {backend_.load_vector(parameters.final_norm), config.norm_epsilon};
  MISER_ASSIGN(head_, parameters.own_head ? backend_.load_matrix({&*parameters.own_head, 1}) : embedding_);
  head_rows_ = static_cast<int>(parameters.head().tensor.rows);
  return {};
}

Result<Decoder::Layer> Decoder::load_layer(const Config& config, const LayerParameters& parameters) {
  const auto norm = [&](const std::vector<float>& weight) {
    return compute::Norm{backend_.load_vector(weight), config.norm_epsilon};
  };
  const auto bias = [&](const std::vector<float>& values) {
    return values.empty() ? std::nullopt : std::optional(backend_.load_vector(values));
  };
  Layer layer;
  layer.attention_norm = norm(parameters.attention_norm);
  MISER_ASSIGN(layer.qkv, backend_.load_matrix(parameters.qkv));
  layer.qkv_bias = bias(parameters.qkv_bias);
  layer.attention.query_heads = config.query_heads;
  layer.attention.scale = static_cast<float>(1 / std::sqrt(config.head_size));
  if (config.head_norms) {
    layer.attention.query_norm = norm(parameters.query_norm);
    layer.attention.key_norm = norm(parameters.key_norm);
  }
  MISER_ASSIGN(layer.attention_output, backend_.load_matrix({&parameters.attention_output, 1}));
  layer.attention_output_bias = bias(parameters.attention_output_bias);
  layer.feed_forward_norm = norm(parameters.feed_forward_norm);
  MISER_ASSIGN(layer.gate_and_up, backend_.load_gated(parameters.gate, parameters.up));
  MISER_ASSIGN(layer.down, backend_.load_matrix({&parameters.down, 1}));
  return layer;
}

Status Decoder::create_state(const Config& config, const api::ExecutorLimits& limits, compute::KvType kv) {
  for (Layer& layer : layers_) {
    const auto group = std::ranges::find(limits.page_groups, layer.attention.window, &api::PageGroup::window);
    MISER_CHECK(group != limits.page_groups.end());
    const auto index = static_cast<int>(group - limits.page_groups.begin());
    MISER_ASSIGN(layer.attention.cache,
                 backend_.create_kv({config.kv_heads, config.head_size, kv, index, group->pages}));
  }
  MISER_ASSIGN(residual_, backend_.create_buffer(limits.step_tokens, config.width));
  MISER_ASSIGN(normed_, backend_.create_buffer(limits.step_tokens, config.width));
  MISER_ASSIGN(qkv_, backend_.create_buffer(limits.step_tokens, config.query_width() + 2 * config.kv_width()));
  MISER_ASSIGN(attended_, backend_.create_buffer(limits.step_tokens, config.query_width()));
  MISER_ASSIGN(inner_, backend_.create_buffer(limits.step_tokens, config.inner_width));
  MISER_ASSIGN(logits_, backend_.create_buffer(limits.step_outputs, head_rows_));
  return {};
}

}  // namespace miser::model
