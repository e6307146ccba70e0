#include <algorithm>

#include "engine/model/family.h"
#include "engine/model/rope.h"

// Qwen3 with experts in place of its feed-forward blocks.
namespace miser::model {
namespace {

void qwen3_moe_from_json(Fields& json, Config& config) {
  read_shared_json(json, {.context = 32768, .kv_heads = 4, .has_experts = true}, config);
  read_rope_json(json, {}, config);
  slide_all(json.flag("use_sliding_window", false) ? read_window(json) : 0, config);
  config.qkv_bias = config.attention_output_bias = presence(json.flag("attention_bias", false));
  config.head_norms = true;
  read_experts(json, qwen_expert_keys(json), config);
  config.experts.renormalizes = json.flag("norm_topk_prob", false);
  const int period = json.integer("decoder_sparse_step", 1, kMaxLayers, 1);
  const std::vector<int64_t> dense = json.integers("mlp_only_layers");
  for (int i = 0; LayerConfig & layer : config.layers) {
    layer.has_experts = std::ranges::count(dense, i) == 0 && (i + 1) % period == 0;
    if (layer.has_experts) layer.inner_width = 0;
    ++i;
  }
}

void qwen3_moe_from_gguf(Fields& gguf, Config& config) {
  read_shared_gguf(gguf, {.has_experts = true}, config);
  read_rope_gguf(gguf, {}, config);
  read_layer_windows_gguf(gguf, config);
  config.head_norms = true;
  read_experts(gguf, kGgufExpertKeys, config);
  for (LayerConfig& layer : config.layers) layer.inner_width = 0;
}

}  // namespace

const Family kQwen3Moe = {"qwen3_moe", qwen3_moe_from_json, "qwen3moe", qwen3_moe_from_gguf};

}  // namespace miser::model
