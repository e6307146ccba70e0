#pragma once

#include <string_view>

#include "engine/model/config.h"

// What the two formats call a decoder's tensors.
namespace miser::model {

enum class Naming { transformers, gguf };

struct Name {
  std::string_view transformers;
  std::string_view gguf;

  std::string_view in(Naming naming) const { return naming == Naming::gguf ? gguf : transformers; }
};

namespace names {

// In a folder, all but the head follow the text model's prefix, such as "model.".
inline constexpr Name kHead = {"lm_head.weight", "output.weight"};
inline constexpr Name kEmbedding = {"embed_tokens.weight", "token_embd.weight"};
inline constexpr Name kFinalNorm = {"norm.weight", "output_norm.weight"};
inline constexpr Name kLayerInputTable = {"embed_tokens_per_layer.weight", "per_layer_token_embd.weight"};
inline constexpr Name kLayerInputProjection = {"per_layer_model_projection.weight", "per_layer_model_proj.weight"};
inline constexpr Name kLayerInputNorm = {"per_layer_projection_norm.weight", "per_layer_proj_norm.weight"};
inline constexpr Name kLayers = {"layers", "blk"};

// A layer's are LAYERS.INDEX.NAME.weight, and .bias.
inline constexpr Name kAttentionNorm = {"input_layernorm", "attn_norm"};
inline constexpr Name kQuery = {"self_attn.q_proj", "attn_q"};
inline constexpr Name kKey = {"self_attn.k_proj", "attn_k"};
inline constexpr Name kValue = {"self_attn.v_proj", "attn_v"};
inline constexpr Name kFusedQkv = {"self_attn.qkv_proj", "attn_qkv"};
inline constexpr Name kQueryNorm = {"self_attn.q_norm", "attn_q_norm"};
inline constexpr Name kKeyNorm = {"self_attn.k_norm", "attn_k_norm"};
inline constexpr Name kAttentionOutput = {"self_attn.o_proj", "attn_output"};
inline constexpr Name kAttentionPostNorm = {"post_attention_layernorm", "post_attention_norm"};

inline constexpr Name kRecurrentQkv = {"linear_attn.in_proj_qkv", "attn_qkv"};
inline constexpr Name kRecurrentZ = {"linear_attn.in_proj_z", "attn_gate"};
inline constexpr Name kRecurrentB = {"linear_attn.in_proj_b", "ssm_beta"};
inline constexpr Name kRecurrentA = {"linear_attn.in_proj_a", "ssm_alpha"};
inline constexpr Name kConvolution = {"linear_attn.conv1d", "ssm_conv1d"};
inline constexpr Name kRecurrentNorm = {"linear_attn.norm", "ssm_norm"};
inline constexpr Name kRecurrentOutput = {"linear_attn.out_proj", "ssm_out"};

inline Name feed_forward_norm(const Config& config) {
  return {config.post_norms ? "pre_feedforward_layernorm" : kAttentionPostNorm.transformers,
          config.recurrence ? kAttentionPostNorm.gguf : "ffn_norm"};
}
inline constexpr Name kGate = {"mlp.gate_proj", "ffn_gate"};
inline constexpr Name kUp = {"mlp.up_proj", "ffn_up"};
inline constexpr Name kFusedGateAndUp = {"mlp.gate_up_proj", "ffn_up"};
inline constexpr Name kDown = {"mlp.down_proj", "ffn_down"};
inline constexpr Name kFeedForwardPostNorm = {"post_feedforward_layernorm", "post_ffw_norm"};

inline Name router(const Config& config) { return {config.post_norms ? "router.proj" : "mlp.gate", "ffn_gate_inp"}; }
inline constexpr Name kSharedGate = {"mlp.shared_expert.gate_proj", "ffn_gate_shexp"};
inline constexpr Name kSharedUp = {"mlp.shared_expert.up_proj", "ffn_up_shexp"};
inline constexpr Name kSharedDown = {"mlp.shared_expert.down_proj", "ffn_down_shexp"};
inline constexpr Name kSharedRouter = {"mlp.shared_expert_gate", "ffn_gate_inp_shexp"};
inline constexpr Name kExpertsNorm = {"pre_feedforward_layernorm_2", "pre_ffw_norm_2"};
inline constexpr Name kDensePostNorm = {"post_feedforward_layernorm_1", "post_ffw_norm_1"};
inline constexpr Name kExpertsPostNorm = {"post_feedforward_layernorm_2", "post_ffw_norm_2"};

inline constexpr Name kInputGate = {"per_layer_input_gate", "inp_gate"};
inline constexpr Name kInputOutput = {"per_layer_projection", "proj"};
inline constexpr Name kInputPostNorm = {"post_per_layer_input_norm", "post_norm"};

// These of a layer's have their endings already.
inline constexpr Name kRates = {"linear_attn.A_log", "ssm_a"};
inline constexpr Name kRateBiases = {"linear_attn.dt_bias", "ssm_dt.bias"};
inline constexpr Name kRouterNorm = {"router.scale", "ffn_gate_inp.scale"};
inline constexpr Name kExpertScales = {"router.per_expert_scale", "ffn_down_exps.scale"};
inline constexpr Name kLayerScale = {"layer_scalar", "layer_output_scale.weight"};

}  // namespace names
}  // namespace miser::model
