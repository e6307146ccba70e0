#include "engine/model/family.h"
#include "engine/model/rope.h"

// Qwen1.5, Qwen2 and Qwen2.5: Q, K and V have biases.
namespace miser::model {
namespace {

void qwen2_from_json(Fields& json, Config& config) {
  read_shared_json(json, {.context = 32768}, config);
  read_rope_json(json, {}, config);
  read_layer_windows_json(json, config);
  config.qkv_bias = Presence::yes;
}

void qwen2_from_gguf(Fields& gguf, Config& config) {
  read_shared_gguf(gguf, {}, config);
  read_rope_gguf(gguf, {}, config);
  read_layer_windows_gguf(gguf, config);
  config.qkv_bias = Presence::yes;
}

}  // namespace

const Family kQwen2 = {"qwen2", qwen2_from_json, "qwen2", qwen2_from_gguf};

}  // namespace miser::model
