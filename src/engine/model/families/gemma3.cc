#include <cmath>

#include "engine/model/family.h"
#include "engine/model/rope.h"

// Five sliding layers for each global one, GELU, and norms after each half as well as before it.
namespace miser::model {
namespace {

constexpr int kGemma3Period = 6;

void gemma3_from_json(Fields& json, Config& config) {
  config.activation = compute::Activation::gelu_tanh;
  read_shared_json(
      json, {.context = 131072, .head_size = 256, .query_heads = 8, .vocabulary = 262208, .kv_heads = 4, .tied = true},
      config);
  refuse_if_true(json, "use_bidirectional_attention");
  const int period = json.integer("sliding_window_pattern", 1, kAnyCount, kGemma3Period);
  configure_gemma(json, read_layer_types(json, "sliding_attention", period, config), read_window(json), config);
  config.qkv_bias = config.attention_output_bias = presence(json.flag("attention_bias", false));
  config.score_scale = static_cast<float>(1 / std::sqrt(json.number("query_pre_attn_scalar", 1, kMaxWidth, 256)));
  config.norm_offset = 1;
  read_two_ropes_json(json, {.base = 1e6}, config);
}

void gemma3_from_gguf(Fields& gguf, Config& config) {
  config.activation = compute::Activation::gelu_tanh;
  read_shared_gguf(gguf, {}, config);
  const int window = gguf.integer("attention.sliding_window", 0, kAnyCount, 0);
  configure_gemma(gguf,
                  read_layer_pattern(gguf, "attention.sliding_window_pattern", window > 0 ? kGemma3Period : 1, config),
                  window, config);
  // GGUF has no key for the scale of the scores. Only the model of 27B parameters, which has 62 layers, departs.
  if (config.layers.size() == 62)
    config.score_scale = static_cast<float>(std::sqrt(1.0 * config.query_heads / config.width));
  read_two_ropes_gguf(gguf, {.base = 1e6}, config);
}

}  // namespace

const Family kGemma3 = {"gemma3_text", gemma3_from_json, "gemma3", gemma3_from_gguf, {}, "gemma3"};

}  // namespace miser::model
