#include "engine/model/layer.h"

#include <cmath>

namespace miser::model {

void AttentionHalf::run(compute::Backend& backend, const LayerBuffers& buffers, bool is_last) const {
  backend.rms_norm(buffers.residual, norm, buffers.normed);
  backend.linear(buffers.normed, qkv, qkv_bias, buffers.qkv);
  backend.rotate_and_store(buffers.qkv, attention);
  if (is_last) backend.keep_output_rows({buffers.residual, buffers.qkv});
  backend.attend(buffers.qkv, attention, buffers.attended);
  backend.add_linear(buffers.attended, output, output_bias, buffers.residual);
}

void FeedForwardHalf::run(compute::Backend& backend, const LayerBuffers& buffers) const {
  backend.rms_norm(buffers.residual, norm, buffers.normed);
  backend.gated_linear(buffers.normed, gate_and_up, buffers.inner);
  backend.add_linear(buffers.inner, down, std::nullopt, buffers.residual);
}

Result<AttentionHalf> AttentionHalf::load(compute::Backend& backend, const Config& config, const LayerConfig& layer,
                                          const compute::Rope& rope, const LayerParameters& parameters) {
  const auto load_norm = [&](const std::vector<float>& weight) {
    return compute::Norm{backend.load_vector(weight), config.norm_epsilon};
  };
  const auto load_bias = [&](const std::vector<float>& values) {
    return values.empty() ? std::nullopt : std::optional(backend.load_vector(values));
  };
  AttentionHalf half = {load_norm(parameters.attention_norm)};
  MISER_ASSIGN(half.qkv, backend.load_matrix(parameters.qkv));
  half.qkv_bias = load_bias(parameters.qkv_bias);
  half.attention = {.query_heads = config.query_heads,
                    .scale = static_cast<float>(1 / std::sqrt(config.head_size)),
                    .window = layer.window,
                    .rope = rope};
  if (config.head_norms) {
    half.attention.query_norm = load_norm(parameters.query_norm);
    half.attention.key_norm = load_norm(parameters.key_norm);
  }
  MISER_ASSIGN(half.output, backend.load_matrix({&parameters.attention_output, 1}));
  half.output_bias = load_bias(parameters.attention_output_bias);
  return half;
}

Result<FeedForwardHalf> FeedForwardHalf::load(compute::Backend& backend, const Config& config,
                                              const LayerParameters& parameters) {
  FeedForwardHalf half = {{backend.load_vector(parameters.feed_forward_norm), config.norm_epsilon}};
  MISER_ASSIGN(half.gate_and_up, backend.load_gated(parameters.gate, parameters.up));
  MISER_ASSIGN(half.down, backend.load_matrix({&parameters.down, 1}));
  return half;
}

Result<LayerBuffers> LayerBuffers::create(compute::Backend& backend, const Config& config, int rows) {
  LayerBuffers buffers;
  MISER_ASSIGN(buffers.residual, backend.create_buffer(rows, config.width));
  MISER_ASSIGN(buffers.normed, backend.create_buffer(rows, config.width));
  MISER_ASSIGN(buffers.qkv, backend.create_buffer(rows, config.query_width() + 2 * config.kv_width()));
  MISER_ASSIGN(buffers.attended, backend.create_buffer(rows, config.query_width()));
  MISER_ASSIGN(buffers.inner, backend.create_buffer(rows, config.inner_width));
  return buffers;
}

}  // namespace miser::model
