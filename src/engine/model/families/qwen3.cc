#include "engine/model/family.h"
#include "engine/model/rope.h"

// Qwen3 without experts: each query and key head is normalised before it is rotated.
namespace miser::model {
namespace {

void qwen3_from_json(Fields& json, Config& config) {
  read_shared_json(json, {.context = 32768, .head_size = 128}, config);
  read_rope_json(json, {}, config);
  read_layer_windows_json(json, config);
  config.qkv_bias = config.attention_output_bias = presence(json.flag("attention_bias", false));
  config.head_norms = true;
}

void qwen3_from_gguf(Fields& gguf, Config& config) {
  read_shared_gguf(gguf, {}, config);
  read_rope_gguf(gguf, {}, config);
  read_layer_windows_gguf(gguf, config);
  config.head_norms = true;
}

}  // namespace

const Family kQwen3 = {"qwen3", qwen3_from_json, "qwen3", qwen3_from_gguf};

}  // namespace miser::model
