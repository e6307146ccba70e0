#pragma once

#include "engine/model/block.h"

namespace miser::model {

// Multi-head attention with grouped queries. The layer's config gives its heads, its window and its RoPE, and the
// model's config its biases. The defaults are Llama's.
struct AttentionSpec {
  // An RMS norm. Without one, the block reads what the layer_norm() before it left.
  Name norm = {"input_layernorm", "attn_norm"};
  Name query = {"self_attn.q_proj", "attn_q"};
  Name key = {"self_attn.k_proj", "attn_k"};
  Name value = {"self_attn.v_proj", "attn_v"};
  Name fused_qkv = {"self_attn.qkv_proj", "attn_qkv"};  // in place of those three, if the file has it
  Name query_norm;                                      // these two: over each head, before RoPE
  Name key_norm;
  Name output = {"self_attn.o_proj", "attn_output"};
  Name post_norm;  // of the result, before it joins the residual

  Presence has_value = Presence::yes;  // without it, the key matrix serves for both
  bool normalizes_values = false;      // over each head, without weights
  bool gated = false;                  // each query head is followed by a sigmoid gate for its result
  bool bidirectional = false;
  bool past_only = false;      // as in compute::Attention
  std::optional<float> scale;  // of the scores; else one over the root of the head size
  float soft_cap = 0;          // as in compute::Attention
};

std::unique_ptr<Block> attention(const Scope& layer, const AttentionSpec& spec = {});

}  // namespace miser::model
