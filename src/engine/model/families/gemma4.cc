#include <algorithm>
#include <charconv>
#include <cmath>
#include <numbers>

#include "engine/model/blocks/moe.h"
#include "engine/model/decoder.h"
#include "engine/model/draft/blocks.h"

// As Gemma 3, but the global layers have heads of their own size and the values are normalised. A model may have
// per-layer embeddings, last layers that attend to earlier ones' keys and values, or experts beside its MLPs.
namespace miser::model::gemma4 {
namespace {

constexpr int kPeriod = 6;

bool is_local(const LayerConfig& layer) { return layer.rotation == Rotation::local; }

// Each of the last layers reads the cache of the last layer of its kind that has one.
void share_kv(Fields& fields, std::string_view key, Config& config) {
  std::vector<LayerConfig>& layers = config.layers;
  const auto sharers = layers.rbegin() + fields.integer(key, 0, static_cast<int>(layers.size()) - 1, 0);
  for (auto layer = layers.rbegin(); layer != sharers; ++layer) {
    const auto source = std::ranges::find(sharers, layers.rend(), layer->rotation, &LayerConfig::rotation);
    if (source == layers.rend()) return fields.refuse(key, "leaves a layer with no earlier one of its kind");
    layer->kv_source = static_cast<int>(layers.rend() - source - 1);
    layer->kv_heads = source->kv_heads;
  }
}

// transformers 5 lists the layers that differ. Earlier files give the global layers' sizes.
void read_global_heads(Fields& json, bool keys_are_values, Config& config) {
  const auto read = [&](Fields fields, std::string_view size_key, int size, std::string_view heads_key,
                        LayerConfig& layer) {
    layer.head_size = read_head_size(fields, size_key, size);
    if (!heads_key.empty()) layer.kv_heads = fields.integer(heads_key, 1, kMaxHeads, layer.kv_heads);
    check_kv_heads(fields, heads_key, layer.kv_heads, config);
  };
  for (LayerConfig& layer : config.layers) {
    if (is_local(layer) || json.has("per_layer_config")) continue;
    read(json, "global_head_dim", 512, keys_are_values ? "num_global_key_value_heads" : "", layer);
  }
  Fields listed = json.section("per_layer_config");
  for (const std::string& name : listed.keys()) {
    size_t index = kMaxLayers;
    std::from_chars(name.data(), name.data() + name.size(), index);
    if (index >= config.layers.size()) return listed.refuse(weights::in_quotes(name), "is not the number of a layer");
    Fields own = listed.section(name);
    for (const std::string& key : own.keys()) {
      if (key != "head_dim" && key != "num_key_value_heads")
        own.refuse(weights::in_quotes(key), "cannot differ by layer");
    }
    read(own, "head_dim", config.layers[index].head_size, "num_key_value_heads", config.layers[index]);
  }
}

// Makes each token's own input to every layer, from a table and from the embedded token. It follows the embedding.
class PerLayerEmbeddingBlock final : public Cloneable<PerLayerEmbeddingBlock> {
 public:
  PerLayerEmbeddingBlock(const Scope& model, int layer_width, int64_t tokens)
      : width_(static_cast<int>(model.config().layers.size()) * layer_width),
        table_scale_(static_cast<float>(std::sqrt(layer_width / 2.0))),
        table_(model.matrix(Name{"embed_tokens_per_layer", "per_layer_token_embd"}.weight(), tokens, width_,
                            Parameter::Kind::table)),
        projection_(model.matrix(Name{"per_layer_model_projection", "per_layer_model_proj"}.weight(), width_,
                                 model.config().width)),
        norm_(model.vector(Name{"per_layer_projection_norm", "per_layer_proj_norm"}.weight(), layer_width)) {}

  Needs needs() const override { return {.projected = width_, .per_layer_inputs = width_}; }

  // The inputs are (table * sqrt(their width) + norm(projection / sqrt(width))) / sqrt(2). A scale before a norm only
  // changes its epsilon.
  Status load(Loader& loader) override {
    std::vector<float> weight = norm_.to_floats();
    for (float& value : weight) value /= std::numbers::sqrt2_v<float>;
    loaded_norm_ = {loader.backend.load_vector(weight), loader.norm_epsilon * static_cast<float>(projection_.cols())};
    return loader.load({&table_, &projection_});
  }

  void run(const Step& step) const override {
    const compute::Buffer inputs = step.buffers.per_layer_inputs;
    const compute::Buffer projected = step.buffers.projected.first(width_);
    step.backend.embed(table_.as_matrix, inputs);
    step.backend.scale(inputs, table_scale_);
    step.backend.linear(step.buffers.residual, projection_.as_matrix, std::nullopt, projected);
    step.backend.rms_norm(projected, loaded_norm_, projected);
    step.backend.add(projected, std::nullopt, inputs);
  }

 private:
  std::vector<Parameter*> list_parameters() override { return {&table_, &projection_, &norm_}; }

  int width_;  // of all layers' inputs
  float table_scale_;
  Parameter table_;
  Parameter projection_;
  Parameter norm_;
  compute::Norm loaded_norm_;
};

// Adds one layer's input to the residual, through a gate that reads the residual.
class PerLayerInputBlock final : public Cloneable<PerLayerInputBlock> {
 public:
  PerLayerInputBlock(const Scope& layer, int width)
      : width_(width), first_column_(layer.index() * width), activation_(layer.config().activation) {
    gate_ = layer.matrix(Name{"per_layer_input_gate", "inp_gate"}.weight(), width_, layer.config().width);
    output_.weight = layer.matrix(Name{"per_layer_projection", "proj"}.weight(), layer.config().width, width_);
    output_.post_norm = layer.norm({"post_per_layer_input_norm", "post_norm"}, layer.config().width);
  }

  Needs needs() const override { return {.inner = width_, .per_layer_inputs = first_column_ + width_}; }

  void run(const Step& step) const override {
    const compute::Buffer inner = step.buffers.inner.first(width_);
    step.backend.linear(step.buffers.residual, gate_.as_matrix, std::nullopt, inner);
    step.backend.gate(inner, activation_, step.buffers.per_layer_inputs.columns(first_column_, width_), inner);
    output_.add(step, inner, step.buffers.residual);
  }

  std::vector<Branch> branches() override {
    return {{.readers = {&gate_}, .outputs = {{.matrix = &output_.weight, .inputs = &Buffers::inner}}}};
  }

 private:
  std::vector<Parameter*> list_parameters() override { return {&gate_, &output_.weight, &output_.post_norm}; }

  int width_;
  int first_column_;
  compute::Activation activation_;
  Parameter gate_;
  OutputProjection output_;
};

// Multiplies the residual by the one value of a tensor.
class LayerScaleBlock final : public Cloneable<LayerScaleBlock> {
 public:
  LayerScaleBlock(const Scope& layer, const Name& tensor) : scale_(layer.vector(tensor, 1)) {}

  Status load(Loader& /*loader*/) override {
    factor_ = scale_.to_floats().front();
    return {};
  }

  void run(const Step& step) const override {
    if (factor_ != 1) step.backend.scale(step.buffers.residual, factor_);
  }

 private:
  std::vector<Parameter*> list_parameters() override { return {&scale_}; }

  Parameter scale_;
  float factor_ = 1;
};

class Gemma4 : public Decoder {
 public:
  // The unified models differ only in what their configs leave out.
  explicit Gemma4(bool is_unified) : is_unified_(is_unified) {}

 protected:
  void read_json(Fields& json) override {
    config.activation = compute::Activation::gelu_tanh;
    read_shared_json(json,
                     {.context = is_unified_ ? 262144 : 131072,
                      .head_size = 256,
                      .query_heads = 8,
                      .vocabulary = 262144,
                      .kv_heads = 4,
                      .tied = true,
                      .has_experts = true},
                     config);
    refuse_if_true(json, "attention_bias");
    if (json.text("use_bidirectional_attention", "") == "all")
      json.refuse("use_bidirectional_attention", "is all: this model does not generate");
    sliding_ = read_layer_types(json, "sliding_attention", kPeriod, config);
    sliding_.back() = false;
    window_ = read_window(json, is_unified_ ? 1024 : 512);
    read_common(json);
    const bool keys_are_values = json.flag("attention_k_eq_v", false);
    global_values_ = presence(!keys_are_values);
    read_global_heads(json, keys_are_values, config);
    if (!registration->is_assistant) share_kv(json, "num_kv_shared_layers", config);
    const bool widens = json.flag("use_double_wide_mlp", false);
    for (LayerConfig& layer : config.layers) layer.inner_width *= widens && layer.kv_source ? 2 : 1;
    per_layer_width_ = json.integer("hidden_size_per_layer_input", 0, kMaxHeadSize, is_unified_ ? 0 : 256);
    if (json.flag("enable_moe_block", false))
      config.moe = read_moe(json, {"num_experts", "top_k_experts", "moe_intermediate_size"});
    read_two_ropes_json(json, {.base = 1e6, .proportion = 0.25}, config);
  }

  void read_gguf(Fields& gguf) override {
    config.activation = compute::Activation::gelu_tanh;
    read_shared_gguf(gguf, {.has_experts = true, .sizes_by_layer = true, .only_drafts = registration->is_assistant},
                     config);
    config.qkv_bias = Presence::no;
    window_ = gguf.integer("attention.sliding_window", 1, kAnyCount);
    sliding_ = read_layer_pattern(gguf, "attention.sliding_window_pattern", kPeriod, config);
    read_common(gguf);
    const int local_size = read_head_size(gguf, "attention.key_length_swa", std::nullopt);
    for (LayerConfig& layer : config.layers) {
      if (is_local(layer)) layer.head_size = local_size;
    }
    local_values_ = global_values_ = layer_scales_ = Presence::as_in_file;
    if (!registration->is_assistant) share_kv(gguf, "attention.shared_kv_layers", config);
    per_layer_width_ = gguf.integer("embedding_length_per_layer_input", 0, kMaxHeadSize, 0);
    if (gguf.integer("expert_count", 0, kMaxExperts, 0) > 0) config.moe = read_moe(gguf, kGgufMoeKeys);
    read_two_ropes_gguf(gguf, {.base = 1e6}, config);
  }

  bool has_layer_inputs() const { return per_layer_width_ > 0; }

  void read_common(Fields& fields) {
    logit_cap_ = read_soft_cap(fields, "final_logit_softcapping");
    if (fields.has("attn_logit_softcapping")) fields.refuse("attn_logit_softcapping", "is not supported");
    slide_some(sliding_, window_, Rotation::local, config);
  }

  Status write_gguf(GgufKeys& gguf) const override {
    write_shared_gguf(config, gguf);
    gguf.count("attention.sliding_window", window_ > 0 ? window_ : config.context);
    gguf.flags("attention.sliding_window_pattern", sliding_);
    const auto local = std::ranges::find_if(config.layers, is_local);
    for (const char* key : {"attention.key_length_swa", "attention.value_length_swa", "rope.dimension_count_swa"})
      gguf.count(key, (local != config.layers.end() ? *local : config.layers.back()).head_size);
    gguf.count("attention.shared_kv_layers",
               std::ranges::count_if(config.layers, [](const auto& layer) { return layer.kv_source.has_value(); }));
    gguf.count("embedding_length_per_layer_input", per_layer_width_);
    gguf.number("final_logit_softcapping", logit_cap_);
    return write_two_ropes_gguf(config, RopeDivisors::always, gguf);
  }

  void build(const Scope& model, Network& network) const override {
    network.add_input(embedding(model, {.scale = static_cast<float>(std::sqrt(config.width))}));
    if (per_layer_width_ > 0 && model.ok())
      network.add_input(std::make_unique<PerLayerEmbeddingBlock>(model, per_layer_width_, network.embedding().rows()));
    add_layers(model, network);
    add_decoder_head(model, network, {.soft_cap = logit_cap_});
  }

  void add_layers(const Scope& model, Network& network) const {
    const Name mlp_norm = {"pre_feedforward_layernorm", "ffn_norm"};
    const Name mlp_post_norm = {"post_feedforward_layernorm", "post_ffw_norm"};
    const ParallelMoeSpec experts = {
        .dense = {.norm = mlp_norm, .post_norm = {"post_feedforward_layernorm_1", "post_ffw_norm_1"}},
        .router_norm = {"router.scale", "ffn_gate_inp.scale"},
        .expert_scales = {"router.per_expert_scale", "ffn_down_exps.scale"},
        .router = {"router.proj", "ffn_gate_inp"},
        .experts_norm = {"pre_feedforward_layernorm_2", "pre_ffw_norm_2"},
        .experts = "experts",
        .experts_post_norm = {"post_feedforward_layernorm_2", "post_ffw_norm_2"},
        .post_norm = mlp_post_norm};
    const Name scale = {"layer_scalar", "layer_output_scale.weight"};

    for (const Scope& layer : model.layers()) {
      network.add(attention(layer, {.query_norm = {"self_attn.q_norm", "attn_q_norm"},
                                    .key_norm = {"self_attn.k_norm", "attn_k_norm"},
                                    .post_norm = {"post_attention_layernorm", "post_attention_norm"},
                                    .has_value = is_local(layer.layer()) ? local_values_ : global_values_,
                                    .normalizes_values = true,
                                    .past_only = registration->is_assistant,
                                    .scale = 1}));
      network.add(config.moe.experts > 0 ? parallel_moe(layer, experts)
                                         : gated_mlp(layer, {.norm = mlp_norm, .post_norm = mlp_post_norm}));
      if (per_layer_width_ > 0) network.add(std::make_unique<PerLayerInputBlock>(layer, per_layer_width_));
      if (layer.wants(layer_scales_, scale)) network.add(std::make_unique<LayerScaleBlock>(layer, scale));
    }
  }

 private:
  bool is_unified_;
  std::vector<bool> sliding_;  // by layer
  int window_ = 0;
  float logit_cap_ = 0;
  int per_layer_width_ = 0;
  Presence local_values_ = Presence::yes;  // these two: whether such layers have a value matrix
  Presence global_values_ = Presence::yes;
  Presence layer_scales_ = Presence::yes;
};

// A few narrow layers that draft for a Gemma 4 model. Each attends to the keys and values of that model's last layer of
// its kind.
class Assistant final : public Gemma4 {
 public:
  using Gemma4::Gemma4;

 private:
  static constexpr int kActiveClusters = 32;  // GGUF has no key for it

  void read_json(Fields& json) override {
    Fields text = json.section("text_config");
    Gemma4::read_json(text);
    config.may_tie_head = false;  // it embeds with the model's table, so its own is only a head
    model_width_ = json.integer("backbone_hidden_size", 1, kMaxWidth);
    if (!json.flag("use_ordered_embeddings", false)) return;
    clusters_ = json.integer("num_centroids", 1, kMaxVocabulary, 2048);
    active_clusters_ =
        json.integer("centroid_intermediate_top_k", 1, compute::ClusteredHead::kMostActive, kActiveClusters);
  }

  void read_gguf(Fields& gguf) override {
    Gemma4::read_gguf(gguf);
    model_width_ = gguf.integer("embedding_length_out", 1, kMaxWidth);
  }

  Status fit_to(const Family& model) override {
    if (dynamic_cast<const Gemma4*>(&model) == nullptr)
      return invalid("it is for Gemma 4, and the model is a {}", model.config.family);
    if (has_layer_inputs()) return invalid("it has per-layer inputs, which an assistant is never given");
    if (model_width_ != model.config.width)
      return invalid("it takes hidden states of {} values, and the model's have {}", model_width_, model.config.width);
    const std::vector<LayerConfig>& theirs = model.config.layers;
    for (LayerConfig& layer : config.layers) {
      const std::string_view kind = is_local(layer) ? "sliding" : "global";
      const auto source = std::ranges::find(theirs.rbegin(), theirs.rend(), layer.rotation, &LayerConfig::rotation);
      if (source == theirs.rend()) return invalid("it has {} layers, and the model none", kind);
      if (layer.kv_heads != source->kv_heads || layer.head_size != source->head_size) {
        return invalid("its {} layers read {} KV heads of {}, and the model's have {} of {}", kind, layer.kv_heads,
                       layer.head_size, source->kv_heads, source->head_size);
      }
      // A window that spans a whole context has become 0.
      if (layer.window > 0 && source->window > 0 && layer.window != source->window)
        return invalid("its sliding window is {} tokens, and the model's {}", layer.window, source->window);
      if (source->window == 1) return invalid("a sliding window of 1 token leaves it nothing to attend to");
      layer.window = source->window;
      layer.kv_source = source->kv_source.value_or(static_cast<int>(theirs.rend() - source - 1));
    }
    return {};
  }

  void build(const Scope& model, Network& network) const override {
    const Scope root = model.root();
    const Name table = {"model.embed_tokens.weight", "token_embd.weight"};
    const Name untied = lm_head_name(model);
    const Name centroids = {"masked_embedding.centroids", "masked_embd_centroids"};
    const weights::Tensor* const in_gguf = root.is_gguf() ? root.find(centroids.weight()) : nullptr;
    const int clusters =
        in_gguf != nullptr ? static_cast<int>(std::min<int64_t>(in_gguf->rows, kMaxVocabulary)) : clusters_;
    if (root.has(untied)) root.ignore(table);

    network.add_input(
        draft_input(root, {.model_width = model_width_, .projection = {"pre_projection", "nextn.pre_projection"}}));
    add_layers(model, network);
    network.head = draft_head(root, {.norm = {"model.norm", "output_norm"},
                                     .output = root.has(untied) ? untied : table,
                                     .state_projection = {"post_projection", "nextn.post_projection"},
                                     .model_width = model_width_,
                                     .clusters = clusters,
                                     .active_clusters = std::min(active_clusters_, clusters),
                                     .centroids = centroids,
                                     .token_order = {"masked_embedding.token_ordering", "masked_embd_ordering"}});
  }

  int model_width_ = 0;
  int clusters_ = 0;
  int active_clusters_ = kActiveClusters;
};

}  // namespace

std::vector<Registration> registrations() {
  return {{.model_type = "gemma4_text",
           .multimodal_type = "gemma4",
           .gguf_architecture = "gemma4",
           .make = make<Gemma4, false>},
          {.model_type = "gemma4_unified_text",
           .multimodal_type = "gemma4_unified",
           .gguf_architecture = "gemma4",
           .reads_gguf = false,
           .make = make<Gemma4, true>},
          {.model_type = "gemma4_assistant",
           .gguf_architecture = "gemma4-assistant",
           .is_assistant = true,
           .make = make<Assistant, false>},
          {.model_type = "gemma4_unified_assistant",
           .gguf_architecture = "gemma4-assistant",
           .reads_gguf = false,
           .is_assistant = true,
           .make = make<Assistant, true>}};
}

}  // namespace miser::model::gemma4
