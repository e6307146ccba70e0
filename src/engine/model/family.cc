#include "engine/model/family.h"

#include <algorithm>
#include <limits>

#include "engine/model/rope.h"

namespace miser::model {
namespace {

constexpr int kAnyCount = std::numeric_limits<int>::max();

// The two formats' names for the sizes.
struct SizeKeys {
  std::string_view layers, width, inner_width, query_heads, kv_heads, head_size;
};

void read_sizes(Fields& fields, const SizeKeys& keys, std::optional<int> head_size, Config& config) {
  config.layers.resize(fields.integer(keys.layers, 1, kMaxLayers));
  config.width = fields.integer(keys.width, 1, kMaxWidth);
  config.inner_width = fields.integer(keys.inner_width, 1, kMaxInnerWidth);
  config.query_heads = fields.integer(keys.query_heads, 1, kMaxHeads);
  config.kv_heads = fields.integer(keys.kv_heads, 1, kMaxHeads, config.query_heads);
  if (config.query_heads % config.kv_heads != 0) {
    fields.refuse(keys.kv_heads,
                  fmt::format("must divide the {} query heads, and {} does not", config.query_heads, config.kv_heads));
  }
  config.head_size =
      fields.integer(keys.head_size, 2, kMaxHeadSize, head_size.value_or(config.width / config.query_heads));
  if (config.head_size % 2 != 0 || config.head_size == 0 || config.head_size > kMaxHeadSize) {
    fields.refuse(keys.head_size,
                  fmt::format("must be an even number from 2 to {}, not {}", kMaxHeadSize, config.head_size));
  }
}

void refuse_experts(Fields& fields, std::string_view key) {
  if (const int experts = fields.integer(key, 0, kAnyCount, 0); experts > 0) {
    fields.refuse(key, fmt::format("is {}, but mixtures of experts are not supported", experts));
  }
}

}  // namespace

void read_shared_json(Fields& json, const JsonDefaults& defaults, Config& config) {
  refuse_experts(json, "num_experts");
  refuse_experts(json, "num_local_experts");
  if (const std::string name = json.text("hidden_act", "silu"); name != "silu" && name != "swish") {
    json.refuse("hidden_act", fmt::format("{} is not supported; supported: silu", weights::in_quotes(name)));
  }
  read_sizes(json,
             {"num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads",
              "head_dim"},
             defaults.head_size, config);
  config.vocabulary = json.integer("vocab_size", 1, kMaxVocabulary);
  config.context = json.integer("max_position_embeddings", 1, kMaxContext, defaults.context);
  config.norm_epsilon = static_cast<float>(json.number("rms_norm_eps", 0, 1, 1e-6));
  config.may_tie_head = json.flag("tie_word_embeddings", false);
  read_rope_json(json, config);
}

void read_shared_gguf(Fields& gguf, Config& config) {
  refuse_experts(gguf, "expert_count");
  if (!gguf.flag("attention.causal", true)) gguf.refuse("attention.causal", "is false: this model does not generate");
  read_sizes(gguf,
             {"block_count", "embedding_length", "feed_forward_length", "attention.head_count",
              "attention.head_count_kv", "attention.key_length"},
             std::nullopt, config);
  for (const std::string_view key : {"attention.value_length", "rope.dimension_count"}) {
    if (const int size = gguf.integer(key, 1, kAnyCount, config.head_size); size != config.head_size) {
      gguf.refuse(key, fmt::format("is {}, but only the size of a key, {}, is supported", size, config.head_size));
    }
  }
  config.context = gguf.integer("context_length", 1, kMaxContext);
  config.norm_epsilon = static_cast<float>(gguf.number("attention.layer_norm_rms_epsilon", 0, 1));
  config.may_tie_head = true;
  config.qkv_bias = config.attention_output_bias = Presence::as_in_file;
  read_rope_gguf(gguf, config);
}

int read_window(Fields& json) {
  return json.is_null("sliding_window") ? 0 : json.integer("sliding_window", 1, kAnyCount, 4096);
}

void read_layer_windows_json(Fields& json, Config& config) {
  const int window = json.flag("use_sliding_window", false) ? read_window(json) : 0;
  if (!json.has("layer_types")) {
    const size_t full_layers = json.integer("max_window_layers", 0, kAnyCount, 28);
    for (size_t i = full_layers; i < config.layers.size(); ++i) config.layers[i].window = window;
    return;
  }
  const std::vector<std::string> types = json.texts("layer_types");
  if (types.size() != config.layers.size()) {
    return json.refuse("layer_types", fmt::format("has {} entries for {} layers", types.size(), config.layers.size()));
  }
  for (size_t i = 0; i < types.size(); ++i) {
    if (types[i] == "sliding_attention") {
      if (window == 0) json.refuse("layer_types", "has sliding layers without use_sliding_window and sliding_window");
      config.layers[i].window = window;
    } else if (types[i] != "full_attention") {
      json.refuse("layer_types", fmt::format("{} is not supported; supported: full_attention, sliding_attention",
                                             weights::in_quotes(types[i])));
    }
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

}  // namespace miser::model
