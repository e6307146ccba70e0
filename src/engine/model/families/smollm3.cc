#include "engine/model/family.h"
#include "engine/model/rope.h"

// Llama with no RoPE on every fourth layer.
namespace miser::model {
namespace {

void leave_unrotated(int period, Config& config) {
  for (size_t i = period - 1; i < config.layers.size(); i += period) config.layers[i].rotation = Rotation::none;
}

void smollm3_from_json(Fields& json, Config& config) {
  read_shared_json(json, {.context = 32768, .kv_heads = 4, .tied = true}, config);
  read_rope_json(json, {.base = 2e6}, config);
  config.qkv_bias = config.attention_output_bias = presence(json.flag("attention_bias", false));
  refuse_if_true(json, "mlp_bias");
  refuse_if_true(json, "use_sliding_window");
  for (const bool slides : read_layer_types(json, "sliding_attention", 1, config)) {
    if (slides) json.refuse("layer_types", "has sliding layers, which are not supported for smollm3");
  }
  if (!json.has("no_rope_layers"))
    return leave_unrotated(json.integer("no_rope_layer_interval", 1, kMaxLayers, kSmolLm3Period), config);
  const std::vector<int64_t> rotates = json.integers("no_rope_layers");  // despite its name
  if (rotates.size() < config.layers.size())
    return json.refuse("no_rope_layers", "has fewer entries than there are layers");
  for (size_t i = 0; i < config.layers.size(); ++i)
    config.layers[i].rotation = rotates[i] != 0 ? Rotation::global : Rotation::none;
}

void smollm3_from_gguf(Fields& gguf, Config& config) {
  read_shared_gguf(gguf, {}, config);
  read_rope_gguf(gguf, {}, config);
  leave_unrotated(kSmolLm3Period, config);
}

}  // namespace

const Family kSmolLm3 = {"smollm3", smollm3_from_json, "smollm3", smollm3_from_gguf, compute::Rope::Pairs::adjacent};

}  // namespace miser::model
