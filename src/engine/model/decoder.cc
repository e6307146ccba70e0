#include "engine/model/decoder.h"

#include <algorithm>

namespace miser::model {

void Decoder::forward(int vocabulary) {
  backend_.embed(embedding_, buffers_.residual);
  if (embedding_scale_ != 1) backend_.scale(buffers_.residual, embedding_scale_);
  if (layer_inputs_) layer_inputs_->run(backend_, buffers_);
  for (const Layer& layer : layers_) {
    std::visit([&](const auto& half) { half.run(backend_, buffers_, &layer == &layers_[last_storing_]); }, layer.first);
    std::visit([&](const auto& half) { half.run(backend_, buffers_); }, layer.second);
    if (layer.input) layer.input->run(backend_, buffers_);
    if (layer.scale != 1) backend_.scale(buffers_.residual, layer.scale);
  }
  backend_.rms_norm(buffers_.residual, final_norm_, buffers_.normed);
  backend_.linear(buffers_.normed, head_, std::nullopt, logits_);
  backend_.sample(logits_, vocabulary, logit_cap_);
}

Status Decoder::load(const Config& config, const Parameters& parameters) {
  const Loader loader = Loader::of(backend_, config, parameters);
  MISER_ASSIGN(embedding_, backend_.load_matrix({&parameters.embedding, 1}));
  embedding_scale_ = config.embedding_scale;
  if (parameters.layer_inputs) {
    MISER_ASSIGN(layer_inputs_, LayerInputs::load(loader, *parameters.layer_inputs));
  }
  for (int i = 0; i < std::ssize(config.layers); ++i) {
    MISER_TRY(load_layer(loader, i, parameters.layers[i]));
    if (!config.layers[i].kv_source) last_storing_ = i;
  }
  final_norm_ = loader.norm(parameters.final_norm);
  MISER_ASSIGN(head_, parameters.own_head ? backend_.load_matrix({&*parameters.own_head, 1}) : embedding_);
  head_rows_ = static_cast<int>(parameters.head().tensor.rows);
  logit_cap_ = config.logit_cap;
  return {};
}

Status Decoder::load_layer(const Loader& loader, int index, const LayerParameters& parameters) {
  const LayerConfig& kind = loader.config.layers[index];
  Layer& layer = layers_.emplace_back();
  if (kind.recurrent) {
    MISER_ASSIGN(layer.first, RecurrentHalf::load(loader, parameters));
  } else {
    MISER_ASSIGN(layer.first, AttentionHalf::load(loader, kind, parameters));
  }
  if (!kind.has_experts) {
    MISER_ASSIGN(layer.second, FeedForwardHalf::load(loader, parameters, parameters.feed_forward_post_norm));
  } else if (loader.config.post_norms) {
    MISER_ASSIGN(layer.second, SideBySideHalf::load(loader, parameters));
  } else {
    MISER_ASSIGN(layer.second, ExpertsHalf::load(loader, parameters));
  }
  if (layer_inputs_) {
    MISER_ASSIGN(layer.input, LayerInput::load(loader, index, parameters));
  }
  layer.scale = parameters.scale;
  return {};
}

Status Decoder::create_state(const Config& config, const api::ExecutorLimits& limits, compute::KvType kv) {
  const auto cache_of = [&](size_t index) -> compute::KvLayer& {
    return std::get<AttentionHalf>(layers_[index].first).attention.cache;
  };
  for (size_t i = 0; i < layers_.size(); ++i) {
    const LayerConfig& layer = config.layers[i];
    if (auto* const half = std::get_if<RecurrentHalf>(&layers_[i].first)) {
      MISER_ASSIGN(half->recurrence.states, backend_.create_states(half->shape, limits.states, limits.snapshots));
    } else if (layer.kv_source) {
      cache_of(i) = cache_of(*layer.kv_source);
    } else {
      const auto group = std::ranges::find(limits.page_groups, layer.window, &api::PageGroup::window);
      MISER_CHECK(group != limits.page_groups.end());
      const auto index = static_cast<int>(group - limits.page_groups.begin());
      MISER_ASSIGN(cache_of(i), backend_.create_kv({layer.kv_heads, layer.head_size, kv, index, group->pages}));
    }
  }
  MISER_ASSIGN(buffers_, LayerBuffers::create(backend_, config, limits.step_tokens));
  if (layer_inputs_) {
    MISER_ASSIGN(layer_inputs_->projected, backend_.create_buffer(limits.step_tokens, buffers_.layer_inputs->width));
  }
  MISER_ASSIGN(logits_, backend_.create_buffer(limits.step_outputs, head_rows_));
  return {};
}

}  // namespace miser::model
