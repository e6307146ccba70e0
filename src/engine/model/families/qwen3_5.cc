#include <algorithm>

#include "engine/model/blocks/delta_net.h"
#include "engine/model/blocks/moe.h"
#include "engine/model/decoder.h"
#include "engine/model/draft/blocks.h"

// Qwen3.5 and later: three gated delta nets for each layer of gated attention. With experts, one more is shared.
// For text, the sections of their multimodal RoPE all get the same position, so it is the plain kind.
namespace miser::model::qwen3_5 {
namespace {

constexpr int kPeriod = 4;
constexpr int kMaxTaps = 16;
constexpr RopeDefaults kRope = {.share = 0.25};
constexpr std::string_view kSharedWidthKey = "expert_shared_feed_forward_length";

int read_value_heads(Fields& fields, std::string_view key, int key_heads, std::optional<int> absent = {}) {
  const int heads = fields.integer(key, 1, kMaxHeads, absent);
  if (heads % key_heads != 0)
    fields.refuse(key, fmt::format("must be a multiple of the {} key heads, not {}", key_heads, heads));
  return heads;
}

class Qwen35 final : public Decoder {
 public:
  explicit Qwen35(bool has_experts) : has_experts_(has_experts) {}

 private:
  void read_json(Fields& json) override {
    read_shared_json(json,
                     {.context = 32768,
                      .head_size = 256,
                      .inner_width = has_experts_ ? std::optional(1) : std::nullopt,
                      .kv_heads = has_experts_ ? 2 : 4,
                      .has_experts = has_experts_},
                     config);
    read_rope_json(json, kRope, config);
    refuse_if_true(json, "attention_bias");
    const int period = json.integer("full_attention_interval", 1, kAnyCount, kPeriod);
    set_recurrent(json, "layer_types", read_layer_types(json, "linear_attention", period, config));
    const int key_heads = json.integer("linear_num_key_heads", 1, kMaxHeads, 16);
    state_ = {.key_heads = key_heads,
              .value_heads = read_value_heads(json, "linear_num_value_heads", key_heads, 32),
              .key_size = json.integer("linear_key_head_dim", 1, kMaxHeadSize, 128),
              .value_size = json.integer("linear_value_head_dim", 1, kMaxHeadSize, 128),
              .taps = json.integer("linear_conv_kernel_dim", 1, kMaxTaps, 4)};
    config.norm_offset = 1;
    if (has_experts_) read_experts(json, qwen_moe_keys(json), "shared_expert_intermediate_size");
  }

  void read_gguf(Fields& gguf) override {
    read_shared_gguf(gguf, {.has_experts = has_experts_}, config);
    read_rope_gguf(gguf, kRope, config);
    config.qkv_bias = Presence::no;
    const std::string_view key =
        gguf.has("attention.recurrent_layers") ? "attention.recurrent_layers" : "full_attention_interval";
    set_recurrent(gguf, key, read_layer_pattern(gguf, key, kPeriod, config));
    const int key_heads = gguf.integer("ssm.group_count", 1, kMaxHeads);
    const int value_heads = read_value_heads(gguf, "ssm.time_step_rank", key_heads);
    state_ = {.key_heads = key_heads,
              .value_heads = value_heads,
              .key_size = gguf.integer("ssm.state_size", 1, kMaxHeadSize),
              .value_size = gguf.integer("ssm.inner_size", value_heads, value_heads * kMaxHeadSize) / value_heads,
              .taps = gguf.integer("ssm.conv_kernel", 1, kMaxTaps),
              .tiled = true};
    if (has_experts_) read_experts(gguf, kGgufMoeKeys, kSharedWidthKey);
  }

  void set_recurrent(Fields& fields, std::string_view key, std::vector<bool> recurrent) {
    if (std::ranges::count(recurrent, false) == 0) fields.refuse(key, "leaves no layer with attention");
    recurrent_ = std::move(recurrent);
  }

  void read_experts(Fields& fields, const MoeKeys& keys, std::string_view shared_width_key) {
    config.moe = read_moe(fields, keys);
    const int shared_width = fields.integer(shared_width_key, 1, kMaxInnerWidth);
    for (LayerConfig& layer : config.layers) layer.inner_width = shared_width;
  }

  Status write_gguf(GgufKeys& gguf) const override {
    write_shared_gguf(config, gguf);
    if (const std::optional<int> period = period_of(recurrent_, config)) {
      gguf.count("full_attention_interval", *period);
    } else {
      gguf.flags("attention.recurrent_layers", recurrent_);
    }
    gguf.count("ssm.group_count", state_.key_heads);
    gguf.count("ssm.time_step_rank", state_.value_heads);
    gguf.count("ssm.state_size", state_.key_size);
    gguf.count("ssm.inner_size", state_.value_width());
    gguf.count("ssm.conv_kernel", state_.taps);
    if (has_experts_) gguf.count(kSharedWidthKey, config.layers.front().inner_width);
    // Time, height and width take the pairs in turn.
    const auto pairs = static_cast<int32_t>(config.rope.frequencies.size());
    gguf.metadata.set_integers(gguf.key("rope.dimension_sections"),
                               std::array{(pairs + 2) / 3, (pairs + 1) / 3, pairs / 3, 0});
    return write_rope_gguf(config, RopeDivisors::none, gguf);
  }

  void add_layer(const Scope& layer, bool is_recurrent, Network& network) const {
    const DeltaNetSpec recurrent = {.shape = state_,
                                    .norm = {"input_layernorm", "attn_norm"},
                                    .qkv = {"linear_attn.in_proj_qkv", "attn_qkv"},
                                    .z = {"linear_attn.in_proj_z", "attn_gate"},
                                    .b = {"linear_attn.in_proj_b", "ssm_beta"},
                                    .a = {"linear_attn.in_proj_a", "ssm_alpha"},
                                    .convolution = {"linear_attn.conv1d", "ssm_conv1d"},
                                    .rates = {"linear_attn.A_log", "ssm_a"},
                                    .rate_biases = {"linear_attn.dt_bias", "ssm_dt.bias"},
                                    .output_norm = {"linear_attn.norm", "ssm_norm"},
                                    .output = {"linear_attn.out_proj", "ssm_out"}};
    const AttentionSpec gated = {.query_norm = {"self_attn.q_norm", "attn_q_norm"},
                                 .key_norm = {"self_attn.k_norm", "attn_k_norm"},
                                 .gated = true};
    const Name second_norm = {"post_attention_layernorm", "post_attention_norm"};
    const MoeSpec experts = {.norm = second_norm,
                             .shared = GatedMlpSpec{.norm = {},
                                                    .gate = {"mlp.shared_expert.gate_proj", "ffn_gate_shexp"},
                                                    .up = {"mlp.shared_expert.up_proj", "ffn_up_shexp"},
                                                    .down = {"mlp.shared_expert.down_proj", "ffn_down_shexp"}},
                             .shared_gate = {"mlp.shared_expert_gate", "ffn_gate_inp_shexp"}};

    network.add(is_recurrent ? delta_net(layer, recurrent) : attention(layer, gated));
    network.add(has_experts_ ? moe(layer, experts) : gated_mlp(layer, {.norm = second_norm}));
  }

  void build(const Scope& model, Network& network) const override {
    network.add_input(embedding(model));
    for (const Scope& layer : model.layers()) add_layer(layer, recurrent_[layer.index()], network);
    add_decoder_head(model, network);
  }

  // In GGUF, the MTP layer is the block after the model's own.
  void build_drafter(const Scope& root, Network& drafter) const override {
    const Scope mtp = root.within({"mtp.", fmt::format("blk.{}.", config.layers.size())});
    const Name projection = {"fc", "nextn.eh_proj"};
    if (!mtp.has(projection.weight())) return;
    drafter.add_input(draft_input(mtp, {.model_width = config.width,
                                        .embedding_norm = {"pre_fc_norm_embedding", "nextn.enorm"},
                                        .state_norm = {"pre_fc_norm_hidden", "nextn.hnorm"},
                                        .projection = projection}));
    add_layer(mtp.within({"layers.0.", ""}), false, drafter);
    drafter.head = draft_head(mtp, {.norm = {"norm", "nextn.shared_head_norm"}});
  }

  bool has_experts_;
  std::vector<bool> recurrent_;  // by layer
  compute::StateShape state_;
};

}  // namespace

std::vector<Registration> registrations() {
  return {{.model_type = "qwen3_5_text",
           .multimodal_type = "qwen3_5",
           .gguf_architecture = "qwen35",
           .make = make<Qwen35, false>},
          {.model_type = "qwen3_5_moe_text",
           .multimodal_type = "qwen3_5_moe",
           .gguf_architecture = "qwen35moe",
           .make = make<Qwen35, true>}};
}

}  // namespace miser::model::qwen3_5
