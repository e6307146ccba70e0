#include "engine/model/decoder.h"

#include <algorithm>

namespace miser::model {

void Decoder::forward(int vocabulary) {
  backend_.embed(embedding_, buffers_.residual);
  for (const Layer& layer : layers_) {
    layer.attention.run(backend_, buffers_, &layer == &layers_.back());
    layer.feed_forward.run(backend_, buffers_);
  }
  backend_.rms_norm(buffers_.residual, final_norm_, buffers_.normed);
  backend_.linear(buffers_.normed, head_, std::nullopt, logits_);
  backend_.sample(logits_, vocabulary);
}

Status Decoder::load(const Config& config, const Parameters& parameters) {
  MISER_ASSIGN(embedding_, backend_.load_matrix({&parameters.embedding, 1}));
  const compute::Rope rope = {backend_.load_vector(parameters.rope_frequencies), config.rope.magnitude,
                              config.rope.pairs};
  for (size_t i = 0; i < config.layers.size(); ++i) {
    Layer& layer = layers_.emplace_back();
    MISER_ASSIGN(layer.attention, AttentionHalf::load(backend_, config, config.layers[i], rope, parameters.layers[i]));
    MISER_ASSIGN(layer.feed_forward, FeedForwardHalf::load(backend_, config, parameters.layers[i]));
  }
  final_norm_ = {backend_.load_vector(parameters.final_norm), config.norm_epsilon};
  MISER_ASSIGN(head_, parameters.own_head ? backend_.load_matrix({&*parameters.own_head, 1}) : embedding_);
  head_rows_ = static_cast<int>(parameters.head().tensor.rows);
  return {};
}

Status Decoder::create_state(const Config& config, const api::ExecutorLimits& limits, compute::KvType kv) {
  for (Layer& layer : layers_) {
    compute::Attention& attention = layer.attention.attention;
    const auto group = std::ranges::find(limits.page_groups, attention.window, &api::PageGroup::window);
    MISER_CHECK(group != limits.page_groups.end());
    const auto index = static_cast<int>(group - limits.page_groups.begin());
    MISER_ASSIGN(attention.cache, backend_.create_kv({config.kv_heads, config.head_size, kv, index, group->pages}));
  }
  MISER_ASSIGN(buffers_, LayerBuffers::create(backend_, config, limits.step_tokens));
  MISER_ASSIGN(logits_, backend_.create_buffer(limits.step_outputs, head_rows_));
  return {};
}

}  // namespace miser::model
