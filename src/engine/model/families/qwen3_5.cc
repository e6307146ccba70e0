#include <algorithm>

#include "engine/model/family.h"
#include "engine/model/rope.h"

// Qwen3.5 and later: three gated delta nets for each layer of gated attention. With experts, one more is shared.
// For text, the sections of their multimodal RoPE all get the same position, so it is the plain kind.
namespace miser::model {
namespace {

constexpr int kQwen35Period = 4;
constexpr RopeDefaults kQwen35Rope = {.share = 0.25};

void configure_hybrid(Fields& fields, std::string_view pattern_key, const std::vector<bool>& recurrent,
                      Config& config) {
  config.head_norms = config.gated_heads = true;
  config.qkv_bias = Presence::no;
  for (size_t i = 0; i < recurrent.size(); ++i) config.layers[i].recurrent = recurrent[i];
  if (std::ranges::count(recurrent, false) == 0) fields.refuse(pattern_key, "leaves no layer with attention");
}

int read_value_heads(Fields& fields, std::string_view key, int key_heads, std::optional<int> absent = {}) {
  const int heads = fields.integer(key, 1, kMaxHeads, absent);
  if (heads % key_heads != 0)
    fields.refuse(key, fmt::format("must be a multiple of the {} key heads, not {}", key_heads, heads));
  return heads;
}

void share_an_expert(int inner_width, Config& config) {
  for (LayerConfig& layer : config.layers) layer.inner_width = inner_width;
}

void read_qwen35_json(Fields& json, const JsonDefaults& defaults, Config& config) {
  read_shared_json(json, defaults, config);
  read_rope_json(json, kQwen35Rope, config);
  refuse_if_true(json, "attention_bias");
  const int period = json.integer("full_attention_interval", 1, kAnyCount, kQwen35Period);
  configure_hybrid(json, "layer_types", read_layer_types(json, "linear_attention", period, config), config);
  const int key_heads = json.integer("linear_num_key_heads", 1, kMaxHeads, 16);
  config.recurrence = {key_heads, read_value_heads(json, "linear_num_value_heads", key_heads, 32),
                       json.integer("linear_key_head_dim", 1, kMaxHeadSize, 128),
                       json.integer("linear_value_head_dim", 1, kMaxHeadSize, 128),
                       json.integer("linear_conv_kernel_dim", 1, kMaxTaps, 4)};
  config.norm_offset = 1;
}

void read_qwen35_gguf(Fields& gguf, const GgufTraits& traits, Config& config) {
  read_shared_gguf(gguf, traits, config);
  read_rope_gguf(gguf, kQwen35Rope, config);
  const std::string_view key =
      gguf.has("attention.recurrent_layers") ? "attention.recurrent_layers" : "full_attention_interval";
  configure_hybrid(gguf, key, read_layer_pattern(gguf, key, kQwen35Period, config), config);
  const int key_heads = gguf.integer("ssm.group_count", 1, kMaxHeads);
  const int value_heads = read_value_heads(gguf, "ssm.time_step_rank", key_heads);
  config.recurrence = {key_heads,
                       value_heads,
                       gguf.integer("ssm.state_size", 1, kMaxHeadSize),
                       gguf.integer("ssm.inner_size", value_heads, value_heads * kMaxHeadSize) / value_heads,
                       gguf.integer("ssm.conv_kernel", 1, kMaxTaps),
                       true};
}

void qwen35_from_json(Fields& json, Config& config) {
  read_qwen35_json(json, {.context = 32768, .head_size = 256, .kv_heads = 4}, config);
}

void qwen35_from_gguf(Fields& gguf, Config& config) { read_qwen35_gguf(gguf, {}, config); }

void qwen35_moe_from_json(Fields& json, Config& config) {
  read_qwen35_json(json, {.context = 32768, .head_size = 256, .inner_width = 1, .kv_heads = 2, .has_experts = true},
                   config);
  read_experts(json, qwen_expert_keys(json), config);
  share_an_expert(json.integer("shared_expert_intermediate_size", 1, kMaxInnerWidth), config);
}

void qwen35_moe_from_gguf(Fields& gguf, Config& config) {
  read_qwen35_gguf(gguf, {.has_experts = true}, config);
  read_experts(gguf, kGgufExpertKeys, config);
  share_an_expert(gguf.integer("expert_shared_feed_forward_length", 1, kMaxInnerWidth), config);
}

}  // namespace

const Family kQwen35 = {"qwen3_5_text", qwen35_from_json, "qwen35", qwen35_from_gguf, {}, "qwen3_5"};
const Family kQwen35Moe = {"qwen3_5_moe_text", qwen35_moe_from_json, "qwen35moe", qwen35_moe_from_gguf, {},
                           "qwen3_5_moe"};

}  // namespace miser::model
