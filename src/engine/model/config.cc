#include "engine/model/config.h"

#include <algorithm>

namespace miser::model {
namespace {

void refuse_experts(Fields& fields, std::string_view key, const Config& config) {
  if (const int experts = fields.integer(key, 0, kAnyCount, 0); experts > 0) {
    fields.refuse(key, fmt::format("is {}, but mixtures of experts are not supported for {}", experts, config.family));
  }
}

void check_activation(Fields& json, compute::Activation activation) {
  const bool is_silu = activation == compute::Activation::silu;
  const std::string_view key = is_silu ? "hidden_act" : "hidden_activation";
  const std::string_view expected = is_silu ? "silu" : "gelu_pytorch_tanh";
  const std::string name = json.text(key, expected);
  if (name == expected || (is_silu && name == "swish")) return;
  json.refuse(key, fmt::format("{} is not supported; supported: {}", weights::in_quotes(name), expected));
}

bool fits_layers(Fields& fields, std::string_view key, size_t entries, const Config& config) {
  if (entries == config.layers.size()) return true;
  fields.refuse(key, fmt::format("has {} entries for {} layers", entries, config.layers.size()));
  return false;
}

void read_layer_sizes(Fields& gguf, std::string_view key, int most, int LayerConfig::* size, Config& config) {
  const std::vector<int64_t> sizes = gguf.integers(key);
  if (!fits_layers(gguf, key, sizes.size(), config)) return;
  for (size_t i = 0; i < sizes.size(); ++i) {
    if (sizes[i] < 1 || sizes[i] > most)
      return gguf.refuse(key, fmt::format("must hold numbers from 1 to {}, not {}", most, sizes[i]));
    config.layers[i].*size = static_cast<int>(sizes[i]);
  }
}

// One number if all layers agree, else a list.
void write_layer_sizes(const Config& config, std::string_view key, int LayerConfig::* size, const GgufKeys& gguf) {
  std::vector<int32_t> sizes(config.layers.size());
  std::ranges::transform(config.layers, sizes.begin(), size);
  if (std::ranges::count(sizes, sizes.front()) == std::ssize(sizes)) return gguf.count(key, sizes.front());
  gguf.metadata.set_integers(gguf.key(key), sizes);
}

}  // namespace

int Config::window() const { return std::ranges::max(layers, {}, &LayerConfig::window).window; }

std::string GgufKeys::key(std::string_view name) const { return fmt::format("{}.{}", architecture, name); }

int read_head_size(Fields& fields, std::string_view key, std::optional<int> absent) {
  const int size = fields.integer(key, 2, kMaxHeadSize, absent);
  if (size % 2 == 0 && size > 0 && size <= kMaxHeadSize) return size;
  fields.refuse(key, fmt::format("must be an even number from 2 to {}, not {}", kMaxHeadSize, size));
  return 2;
}

void check_kv_heads(Fields& fields, std::string_view key, int kv_heads, const Config& config) {
  if (config.query_heads % kv_heads == 0) return;
  fields.refuse(key, fmt::format("must divide the {} query heads, and {} does not", config.query_heads, kv_heads));
}

void refuse_if_true(Fields& json, std::string_view key) {
  if (json.flag(key, false)) json.refuse(key, "is true, which is not supported");
}

void read_attention_bias(Fields& json, Config& config) {
  config.qkv_bias = config.attention_output_bias = presence(json.flag("attention_bias", false));
}

float read_soft_cap(Fields& fields, std::string_view key, float absent) {
  constexpr double kMaxCap = 1e4;
  return fields.is_null(key) ? 0 : static_cast<float>(fields.number(key, 0, kMaxCap, absent));
}

void read_shared_json(Fields& json, const JsonDefaults& defaults, Config& config) {
  if (!defaults.has_experts) {
    for (const std::string_view key : {"num_experts", "num_local_experts"}) refuse_experts(json, key, config);
  }
  check_activation(json, config.activation);
  if (!json.flag("is_causal", true)) json.refuse("is_causal", "is false, but miser runs a decoder only causally");
  const int layers = json.integer("num_hidden_layers", 1, kMaxLayers);
  config.width = json.integer("hidden_size", 1, kMaxWidth);
  LayerConfig layer = {.inner_width = json.integer("intermediate_size", 1, kMaxInnerWidth, defaults.inner_width)};
  config.query_heads = json.integer("num_attention_heads", 1, kMaxHeads, defaults.query_heads);
  constexpr std::string_view kKvHeads = "num_key_value_heads";
  layer.kv_heads =
      json.integer(kKvHeads, 1, kMaxHeads,
                   json.is_null(kKvHeads) ? config.query_heads : defaults.kv_heads.value_or(config.query_heads));
  check_kv_heads(json, kKvHeads, layer.kv_heads, config);
  layer.head_size = read_head_size(json, "head_dim", defaults.head_size.value_or(config.width / config.query_heads));
  config.layers.assign(layers, layer);
  config.vocabulary = json.integer("vocab_size", 1, kMaxVocabulary, defaults.vocabulary);
  config.context = json.integer("max_position_embeddings", 1, kMaxContext, defaults.context);
  config.norm_epsilon = static_cast<float>(json.number("rms_norm_eps", 0, 1, defaults.norm_epsilon));
  config.may_tie_head = json.flag("tie_word_embeddings", defaults.tied);
}

void read_shared_gguf(Fields& gguf, const GgufTraits& traits, Config& config) {
  if (!traits.has_experts) refuse_experts(gguf, "expert_count", config);
  if (!gguf.flag("attention.causal", true)) gguf.refuse("attention.causal", "is false: this model does not generate");
  const int blocks = gguf.integer("block_count", 1, kMaxLayers);
  if (!traits.only_drafts) config.draft_layers = gguf.integer("nextn_predict_layers", 0, blocks - 1, 0);
  config.width = gguf.integer("embedding_length", 1, kMaxWidth);
  config.query_heads = gguf.integer("attention.head_count", 1, kMaxHeads);
  const int head_size = read_head_size(gguf, "attention.key_length", config.width / config.query_heads);
  if (const int size = gguf.integer("attention.value_length", 1, kAnyCount, head_size); size != head_size) {
    gguf.refuse("attention.value_length",
                fmt::format("is {}, but only the size of a key, {}, is supported", size, head_size));
  }
  config.layers.assign(blocks - config.draft_layers, {.kv_heads = 1, .head_size = head_size});
  const auto read_size = [&](std::string_view key, int most, std::optional<int> absent, int LayerConfig::* size) {
    if (traits.sizes_by_layer && gguf.is_list(key)) return read_layer_sizes(gguf, key, most, size, config);
    const int common = gguf.integer(key, 1, most, absent);
    for (LayerConfig& layer : config.layers) layer.*size = common;
  };
  read_size("feed_forward_length", kMaxInnerWidth, traits.has_experts ? std::optional(1) : std::nullopt,
            &LayerConfig::inner_width);
  read_size("attention.head_count_kv", kMaxHeads, config.query_heads, &LayerConfig::kv_heads);
  for (const LayerConfig& layer : config.layers)
    check_kv_heads(gguf, "attention.head_count_kv", layer.kv_heads, config);
  config.context = gguf.integer("context_length", 1, kMaxContext);
  config.norm_epsilon = static_cast<float>(gguf.number("attention.layer_norm_rms_epsilon", 0, 1));
  config.may_tie_head = true;
  config.qkv_bias = config.attention_output_bias = Presence::as_in_file;
}

void write_shared_gguf(const Config& config, GgufKeys& gguf) {
  gguf.count("block_count", std::ssize(config.layers));
  gguf.count("context_length", config.context);
  gguf.count("embedding_length", config.width);
  write_layer_sizes(config, "feed_forward_length", &LayerConfig::inner_width, gguf);
  gguf.count("attention.head_count", config.query_heads);
  write_layer_sizes(config, "attention.head_count_kv", &LayerConfig::kv_heads, gguf);
  // Where heads differ in size, these keys hold that of the global layers, which include the last.
  gguf.count("attention.key_length", config.layers.back().head_size);
  gguf.count("attention.value_length", config.layers.back().head_size);
  gguf.number("attention.layer_norm_rms_epsilon", config.norm_epsilon);
  if (config.window() > 0) gguf.count("attention.sliding_window", config.window());
  if (config.moe.experts == 0) return;
  gguf.count(kGgufMoeKeys.experts, config.moe.experts);
  gguf.count(kGgufMoeKeys.active, config.moe.active);
  gguf.count(kGgufMoeKeys.inner_width, config.moe.inner_width);
}

MoeConfig read_moe(Fields& fields, const MoeKeys& keys) {
  const int experts = fields.integer(keys.experts, 1, kMaxExperts);
  return {.experts = experts,
          .active = fields.integer(keys.active, 1, experts),
          .inner_width = fields.integer(keys.inner_width, 1, kMaxInnerWidth)};
}

MoeKeys qwen_moe_keys(const Fields& json) {
  return {json.has("num_local_experts") ? "num_local_experts" : "num_experts", "num_experts_per_tok",
          "moe_intermediate_size"};
}

std::vector<bool> all_but_each(int period, const Config& config) {
  std::vector<bool> pattern(config.layers.size());
  for (size_t i = 0; i < pattern.size(); ++i) pattern[i] = (i + 1) % period != 0;
  return pattern;
}

std::optional<int> period_of(const std::vector<bool>& pattern, const Config& config) {
  const auto period = static_cast<int>(std::find(pattern.begin(), pattern.end(), false) - pattern.begin()) + 1;
  return pattern == all_but_each(period, config) ? std::optional(period) : std::nullopt;
}

std::vector<bool> read_layer_types(Fields& json, std::string_view kind, int period, const Config& config) {
  std::vector<bool> pattern = all_but_each(period, config);
  if (!json.has("layer_types")) return pattern;
  const std::vector<std::string> types = json.texts("layer_types");
  if (!fits_layers(json, "layer_types", types.size(), config)) return pattern;
  for (size_t i = 0; i < types.size(); ++i) {
    pattern[i] = types[i] == kind;
    if (pattern[i] || types[i] == "full_attention") continue;
    json.refuse("layer_types",
                fmt::format("{} is not supported; supported: full_attention, {}", weights::in_quotes(types[i]), kind));
  }
  return pattern;
}

std::vector<bool> read_layer_pattern(Fields& gguf, std::string_view key, int period, const Config& config) {
  if (!gguf.is_list(key)) return all_but_each(gguf.integer(key, 1, kAnyCount, period), config);
  std::vector<int64_t> flags = gguf.integers(key);
  if (flags.size() == config.layers.size() + config.draft_layers) flags.resize(config.layers.size());
  if (!fits_layers(gguf, key, flags.size(), config)) return all_but_each(period, config);
  return {flags.begin(), flags.end()};
}

int read_window(Fields& json, int absent) {
  return json.is_null("sliding_window") ? 0 : json.integer("sliding_window", 1, kAnyCount, absent);
}

void slide_all(int window, Config& config) {
  for (LayerConfig& layer : config.layers) layer.window = window;
}

void read_layer_windows_json(Fields& json, Config& config) {
  const int window = json.flag("use_sliding_window", false) ? read_window(json) : 0;
  if (!json.has("layer_types")) {
    const size_t full_layers = json.integer("max_window_layers", 0, kAnyCount, 28);
    for (size_t i = full_layers; i < config.layers.size(); ++i) config.layers[i].window = window;
    return;
  }
  for (size_t i = 0; const bool slides : read_layer_types(json, "sliding_attention", 1, config)) {
    if (slides && window == 0)
      json.refuse("layer_types", "has sliding layers without use_sliding_window and sliding_window");
    config.layers[i++].window = slides ? window : 0;
  }
}

// GGUF does not say which layers slide. Within one window it makes no difference.
void read_layer_windows_gguf(Fields& gguf, Config& config) {
  const int window = gguf.integer("attention.sliding_window", 0, kAnyCount, 0);
  if (window == 0 || window >= config.context) return;
  config.context = window;
  config.notes.push_back(fmt::format(
      "the context is capped at the sliding window, {} tokens: the file does not say which layers slide", window));
}

void slide_some(const std::vector<bool>& pattern, int window, Rotation rotation, Config& config) {
  for (size_t i = 0; i < pattern.size(); ++i) {
    if (!pattern[i]) continue;
    config.layers[i].window = window;
    config.layers[i].rotation = rotation;
  }
}

}  // namespace miser::model
