#include "engine/model/family.h"
#include "engine/model/rope.h"

// Phi-3, Phi-3.5 and Phi-4: Llama with fused matrices, LongRoPE, and perhaps only a part of each head rotated.
namespace miser::model {
namespace {

void phi3_from_json(Fields& json, Config& config) {
  read_shared_json(json, {.context = 4096, .norm_epsilon = 1e-5}, config);
  slide_all(read_window(json, 0), config);
  config.fused_gate_and_up = true;
  read_rope_json(json, {.share = 1, .is_long_rope = true}, config);
}

void phi3_from_gguf(Fields& gguf, Config& config) {
  read_shared_gguf(gguf, {}, config);
  slide_all(gguf.integer("attention.sliding_window", 0, kAnyCount, 0), config);
  config.fused_gate_and_up = true;
  read_rope_gguf(gguf, {.share = 1, .is_long_rope = true}, config);
}

}  // namespace

const Family kPhi3 = {"phi3", phi3_from_json, "phi3", phi3_from_gguf};

}  // namespace miser::model
