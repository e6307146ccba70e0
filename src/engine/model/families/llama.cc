#include "engine/model/family.h"

// Llama 1 to 3, and SmolLM2.
namespace miser::model {
namespace {

void llama_from_json(Fields& json, Config& config) {
  read_shared_json(json, {.context = 2048}, config);
  config.qkv_bias = config.attention_output_bias = presence(json.flag("attention_bias", false));
  if (json.flag("mlp_bias", false)) json.refuse("mlp_bias", "is true, which is not supported");
}

// Mistral's files too.
void llama_from_gguf(Fields& gguf, Config& config) {
  read_shared_gguf(gguf, config);
  const int window = gguf.integer("attention.sliding_window", 0, kMaxContext, 0);
  for (LayerConfig& layer : config.layers) layer.window = window;
}

}  // namespace

const Family kLlama = {"llama", llama_from_json, "llama", llama_from_gguf, compute::Rope::Pairs::adjacent};

}  // namespace miser::model
