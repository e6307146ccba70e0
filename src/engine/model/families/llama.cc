#include "engine/model/family.h"
#include "engine/model/rope.h"

// Llama 1 to 3, and SmolLM2.
namespace miser::model {
namespace {

void llama_from_json(Fields& json, Config& config) {
  read_shared_json(json, {.context = 2048}, config);
  read_rope_json(json, {}, config);
  config.qkv_bias = config.attention_output_bias = presence(json.flag("attention_bias", false));
  refuse_if_true(json, "mlp_bias");
}

// Mistral's files too.
void llama_from_gguf(Fields& gguf, Config& config) {
  read_shared_gguf(gguf, {}, config);
  read_rope_gguf(gguf, {}, config);
  slide_all(gguf.integer("attention.sliding_window", 0, kMaxContext, 0), config);
}

}  // namespace

const Family kLlama = {"llama", llama_from_json, "llama", llama_from_gguf, compute::Rope::Pairs::adjacent};

}  // namespace miser::model
