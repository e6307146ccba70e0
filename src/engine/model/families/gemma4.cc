#include <algorithm>
#include <charconv>

#include "engine/model/family.h"
#include "engine/model/rope.h"

// As Gemma 3, but the global layers have heads of their own size and the values are normalised. A model may have an
// input for each layer, last layers that attend to earlier ones' keys, or experts beside its feed-forward blocks.
namespace miser::model {
namespace {

constexpr int kGemma4Period = 6;

bool is_local(const LayerConfig& layer) { return layer.rotation == Rotation::local; }

void configure_gemma4(Fields& fields, const std::vector<bool>& local, int window, Config& config) {
  configure_gemma(fields, local, window, config);
  config.score_scale = 1;
  config.value_norms = true;
  config.qkv_bias = Presence::no;
}

// Each of the last layers borrows from the last layer of its kind that has keys.
void share_keys(Fields& fields, std::string_view key, Config& config) {
  std::vector<LayerConfig>& layers = config.layers;
  const auto borrowers = layers.rbegin() + fields.integer(key, 0, static_cast<int>(layers.size()) - 1, 0);
  for (auto layer = layers.rbegin(); layer != borrowers; ++layer) {
    const auto source = std::ranges::find(borrowers, layers.rend(), layer->rotation, &LayerConfig::rotation);
    if (source == layers.rend()) return fields.refuse(key, "leaves a layer with no earlier one of its kind");
    layer->kv_source = static_cast<int>(layers.rend() - source - 1);
    layer->kv_heads = source->kv_heads;
  }
}

// transformers 5 lists the layers that differ. Earlier files give the global layers' sizes.
void read_global_heads(Fields& json, bool keys_are_values, Config& config) {
  const auto read = [&](Fields fields, std::string_view size_key, int size, std::string_view heads_key,
                        LayerConfig& layer) {
    layer.head_size = read_head_size(fields, size_key, size);
    if (!heads_key.empty()) layer.kv_heads = fields.integer(heads_key, 1, kMaxHeads, layer.kv_heads);
    check_kv_heads(fields, heads_key, layer.kv_heads, config);
  };
  for (LayerConfig& layer : config.layers) {
    if (is_local(layer)) continue;
    layer.value_matrix = presence(!keys_are_values);
    if (json.has("per_layer_config")) continue;
    read(json, "global_head_dim", 512, keys_are_values ? "num_global_key_value_heads" : "", layer);
  }
  Fields listed = json.section("per_layer_config");
  for (const std::string& name : listed.keys()) {
    size_t index = kMaxLayers;
    std::from_chars(name.data(), name.data() + name.size(), index);
    if (index >= config.layers.size()) return listed.refuse(weights::in_quotes(name), "is not the number of a layer");
    Fields own = listed.section(name);
    for (const std::string& key : own.keys()) {
      if (key != "head_dim" && key != "num_key_value_heads")
        own.refuse(weights::in_quotes(key), "cannot differ by layer");
    }
    read(own, "head_dim", config.layers[index].head_size, "num_key_value_heads", config.layers[index]);
  }
}

void read_gemma4_json(Fields& json, int context, int window, int layer_input_width, Config& config) {
  config.activation = compute::Activation::gelu_tanh;
  read_shared_json(json,
                   {.context = context,
                    .head_size = 256,
                    .query_heads = 8,
                    .vocabulary = 262144,
                    .kv_heads = 4,
                    .tied = true,
                    .has_experts = true},
                   config);
  refuse_if_true(json, "attention_bias");
  if (json.text("use_bidirectional_attention", "") == "all")
    json.refuse("use_bidirectional_attention", "is all: this model does not generate");
  std::vector<bool> local = read_layer_types(json, "sliding_attention", kGemma4Period, config);
  local.back() = false;
  configure_gemma4(json, local, read_window(json, window), config);
  read_global_heads(json, json.flag("attention_k_eq_v", false), config);
  share_keys(json, "num_kv_shared_layers", config);
  const bool widens = json.flag("use_double_wide_mlp", false);
  for (LayerConfig& layer : config.layers) layer.inner_width *= widens && layer.kv_source ? 2 : 1;
  config.layer_input_width = json.integer("hidden_size_per_layer_input", 0, kMaxHeadSize, layer_input_width);
  config.layer_scales = Presence::yes;
  if (json.flag("enable_moe_block", false))
    read_experts(json, {"num_experts", "top_k_experts", "moe_intermediate_size"}, config);
  read_two_ropes_json(json, {.base = 1e6, .proportion = 0.25}, config);
}

void gemma4_from_json(Fields& json, Config& config) { read_gemma4_json(json, 131072, 512, 256, config); }
void gemma4_unified_from_json(Fields& json, Config& config) { read_gemma4_json(json, 262144, 1024, 0, config); }

void gemma4_from_gguf(Fields& gguf, Config& config) {
  config.activation = compute::Activation::gelu_tanh;
  read_shared_gguf(gguf, {.has_experts = true, .sizes_by_layer = true}, config);
  configure_gemma4(gguf, read_layer_pattern(gguf, "attention.sliding_window_pattern", kGemma4Period, config),
                   gguf.integer("attention.sliding_window", 1, kAnyCount), config);
  const int local_size = read_head_size(gguf, "attention.key_length_swa", std::nullopt);
  for (LayerConfig& layer : config.layers) {
    if (is_local(layer)) layer.head_size = local_size;
    layer.value_matrix = Presence::as_in_file;
  }
  share_keys(gguf, "attention.shared_kv_layers", config);
  config.layer_input_width = gguf.integer("embedding_length_per_layer_input", 0, kMaxHeadSize, 0);
  config.layer_scales = Presence::as_in_file;
  if (gguf.integer("expert_count", 0, kMaxExperts, 0) > 0) read_experts(gguf, kGgufExpertKeys, config);
  read_two_ropes_gguf(gguf, {.base = 1e6}, config);
}

}  // namespace

const Family kGemma4 = {"gemma4_text", gemma4_from_json, "gemma4", gemma4_from_gguf, {}, "gemma4"};
const Family kGemma4Unified = {"gemma4_unified_text", gemma4_unified_from_json, "gemma4", nullptr, {},
                               "gemma4_unified"};

}  // namespace miser::model
