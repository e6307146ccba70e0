#include "engine/model/gguf_form.h"

#include <fmt/format.h>

#include <algorithm>

#include "engine/model/family.h"
#include "engine/model/rope.h"
#include "engine/weights/blocks.h"

namespace miser::model {
namespace {

using weights::GgufMetadata;

void write_sizes(const Config& config, std::string_view architecture, GgufMetadata& out) {
  const auto key = [&](std::string_view name) { return fmt::format("{}.{}", architecture, name); };
  const LayerConfig& layer = config.layers.front();
  const std::initializer_list<std::pair<std::string_view, int64_t>> counts = {
      {"block_count", std::ssize(config.layers)},   {"context_length", config.context},
      {"embedding_length", config.width},           {"feed_forward_length", layer.inner_width},
      {"attention.head_count", config.query_heads}, {"attention.head_count_kv", layer.kv_heads},
      {"attention.key_length", layer.head_size},    {"attention.value_length", layer.head_size}};
  for (const auto& [name, count] : counts) out.set_count(key(name), count);
  out.set_number(key("attention.layer_norm_rms_epsilon"), config.norm_epsilon);
  if (const int window = std::ranges::max(config.layers, {}, &LayerConfig::window).window; window > 0) {
    out.set_count(key("attention.sliding_window"), window);
  }
}

void write_sampling(const api::Sampling& sampling, GgufMetadata& out) {
  using Sampling = api::Sampling;
  for (const auto& [key, member] :
       {std::pair("general.sampling.temp", &Sampling::temperature),
        std::pair("general.sampling.top_p", &Sampling::top_p), std::pair("general.sampling.min_p", &Sampling::min_p),
        std::pair("general.sampling.penalty_repeat", &Sampling::repetition_penalty)}) {
    if (sampling.*member != Sampling().*member) out.set_number(key, sampling.*member);
  }
  if (sampling.top_k > 0) out.set_count("general.sampling.top_k", sampling.top_k);
  if (!sampling.banned.empty()) out.set_integers("tokenizer.ggml.suppress_tokens", sampling.banned);
}

GgufTensor as_gguf(std::string name, const compute::WeightSource& matrix) {
  return {{std::move(name), matrix.type, matrix.tensor.rows, matrix.tensor.cols, matrix.tensor.bytes}};
}

GgufTensor as_gguf(std::string name, std::span<const float> values) {
  return {{std::move(name), weights::TensorType::f32, 1, std::ssize(values), std::as_bytes(values)}};
}

// Puts output i of each head beside output i + head_size / 2. An output is a matrix's row, or one value of a bias.
void pair_outputs(int head_size, int64_t outputs, GgufTensor& named) {
  const std::span<const std::byte> bytes = named.tensor.bytes;
  const int64_t size = std::ssize(bytes) / outputs;
  named.storage.reserve(bytes.size());
  for (int64_t output = 0; output < outputs; ++output) {
    const int64_t within = output % head_size;
    const auto from = bytes.subspan((output - within + within / 2 + within % 2 * (head_size / 2)) * size, size);
    named.storage.insert(named.storage.end(), from.begin(), from.end());
  }
  named.tensor.bytes = named.storage;
}

}  // namespace

Status GgufForm::check_writable(const Config& config) {
  const Family& family = family_of(config);
  constexpr std::array kPlain = {&kLlama, &kMistral, &kQwen2, &kQwen3, &kSmolLm3};
  if (std::ranges::count(kPlain, &family) == 0) {
    std::vector<std::string_view> plain(kPlain.size());
    std::ranges::transform(kPlain, plain.begin(), &Family::model_type);
    return invalid("{} models cannot be shrunk, only {}: use --quant, or a quantised GGUF file", config.family,
                   fmt::join(plain, ", "));
  }
  for (size_t i = 0; &family == &kSmolLm3 && i < config.layers.size(); ++i) {
    if ((config.layers[i].rotation == Rotation::none) == ((i + 1) % kSmolLm3Period == 0)) continue;
    return invalid("GGUF has no key for no_rope_layers other than every fourth");
  }
  return {};
}

Result<GgufForm> GgufForm::describe(const weights::Checkpoint& source, const Config& config,
                                    const Generation& generation, const std::string& name) {
  GgufForm form;
  form.config_ = config;
  GgufMetadata& out = form.metadata;
  if (source.gguf()) {
    out = *source.gguf();
    for (const std::string_view stale : {"split.", "quantize.", "general.alignment"}) out.erase(stale);
    MISER_ASSIGN(const weights::TensorSet tensors, source.tensors());
    if (const auto found = tensors.by_name.find("rope_freqs.weight"); found != tensors.by_name.end()) {
      form.rope_divisors_.resize(found->second.cols);
      weights::dequantize(found->second.type, found->second.bytes.data(), form.rope_divisors_);
    }
    return form;
  }
  const Family& family = family_of(config);
  form.pairs_rows_ = family.gguf_pairs != config.pairs;
  out.set_text("general.architecture", family.gguf_architecture);
  out.set_text("general.name", name);
  write_sizes(config, family.gguf_architecture, out);
  write_sampling(generation.sampling, out);
  MISER_ASSIGN(form.rope_divisors_, write_rope_gguf(config.rope, family.gguf_architecture, out));
  return form;
}

std::vector<GgufTensor> GgufForm::tensors_of(const LayerParameters& layer, int index, Half half) const {
  const LayerConfig& shape = config_.layers[index];
  std::vector<GgufTensor> tensors;
  const auto add = [&](Name role, const auto& values, std::string_view kind = "weight") {
    GgufTensor named = as_gguf(fmt::format("{}.{}.{}.{}", names::kLayers.gguf, index, role.gguf, kind), values);
    if (named.tensor.cols == 0) return;
    const bool is_query = role.gguf == names::kQuery.gguf;
    if (pairs_rows_ && (is_query || role.gguf == names::kKey.gguf)) {
      pair_outputs(shape.head_size, is_query ? config_.query_width(shape) : shape.kv_width(), named);
    }
    tensors.push_back(std::move(named));
  };
  if (half == Half::feed_forward) {
    add(names::feed_forward_norm(config_), layer.feed_forward_norm);
    add(names::kGate, layer.gate);
    add(names::kUp, layer.up);
    add(names::kDown, layer.down);
    return tensors;
  }
  add(names::kAttentionNorm, layer.attention_norm);
  std::span<const float> biases = layer.qkv_bias;
  for (size_t i = 0; const Name role : {names::kQuery, names::kKey, names::kValue}) {
    const compute::WeightSource& matrix = layer.qkv[i++];
    add(role, matrix);
    if (biases.empty()) continue;
    add(role, biases.first(matrix.tensor.rows), "bias");
    biases = biases.subspan(matrix.tensor.rows);
  }
  add(names::kQueryNorm, layer.query_norm);
  add(names::kKeyNorm, layer.key_norm);
  add(names::kAttentionOutput, layer.attention_output);
  add(names::kAttentionOutput, layer.attention_output_bias, "bias");
  return tensors;
}

std::vector<GgufTensor> GgufForm::tensors_around_layers(const Parameters& parameters) const {
  std::vector<GgufTensor> tensors = {as_gguf(std::string(names::kEmbedding.gguf), parameters.embedding),
                                     as_gguf(std::string(names::kFinalNorm.gguf), parameters.final_norm)};
  if (parameters.own_head) tensors.push_back(as_gguf(std::string(names::kHead.gguf), *parameters.own_head));
  if (!rope_divisors_.empty()) tensors.push_back(as_gguf("rope_freqs.weight", rope_divisors_));
  return tensors;
}

}  // namespace miser::model
