#include "engine/model/parameters.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <set>

#include "engine/weights/blocks.h"

namespace miser::model {
namespace {

using compute::WeightSource;
using weights::Tensor;

// Hands out tensors of the expected shapes, and keeps the first problem.
class Inventory {
 public:
  explicit Inventory(const weights::TensorSet& tensors) : tensors_(tensors.by_name) {}

  const Tensor* find(const std::string& name) const {
    const auto found = tensors_.find(name);
    return found == tensors_.end() ? nullptr : &found->second;
  }

  bool wants(Presence presence, const std::string& name) const {
    return presence == Presence::as_in_file ? find(name) != nullptr : presence == Presence::yes;
  }

  WeightSource matrix(const std::string& name, int64_t rows, int64_t cols) {
    const Tensor* tensor = take(name, rows, cols);
    return tensor ? WeightSource{*tensor, tensor->type} : WeightSource{};
  }

  std::vector<float> vector(const std::string& name, int64_t size) {
    const Tensor* tensor = take(name, 1, size);
    if (!tensor) return {};
    std::vector<float> values(size);
    weights::dequantize(tensor->type, tensor->bytes.data(), values);
    if (!std::ranges::all_of(values, [](float value) { return std::isfinite(value); })) {
      fail(invalid("tensor {} has values that are not finite", name));
    }
    return values;
  }

  void fail(Error error) {
    if (status_.ok()) status_ = std::move(error);
  }

  int64_t weights_taken() const { return weights_taken_; }

  Status close() {
    for (const auto& [name, tensor] : tensors_) {
      // Older checkpoints saved the frequencies, which follow from the config.
      if (taken_.contains(&tensor) || name.ends_with("rotary_emb.inv_freq")) continue;
      fail(invalid("tensor {} has no place in the model that the config describes", weights::in_quotes(name)));
    }
    return status_;
  }

 private:
  const Tensor* take(const std::string& name, int64_t rows, int64_t cols) {
    const Tensor* tensor = find(name);
    if (!tensor) {
      fail(invalid("tensor {} is missing", name));
    } else if (tensor->rows != rows || tensor->cols != cols) {
      fail(invalid("tensor {} is {} x {}, but the config makes it {} x {}", name, tensor->rows, tensor->cols, rows,
                   cols));
    } else {
      taken_.insert(tensor);
      weights_taken_ += rows * cols;
      return tensor;
    }
    return nullptr;
  }

  const decltype(weights::TensorSet::by_name)& tensors_;
  std::set<const Tensor*> taken_;
  int64_t weights_taken_ = 0;
  Status status_;
};

LayerParameters find_layer(const Config& config, const Names& names, size_t index, Inventory& inventory) {
  const auto weight = [&](const std::string& role) { return fmt::format("{}.{}.{}.weight", names.layer, index, role); };
  const auto bias = [&](const std::string& role) { return fmt::format("{}.{}.{}.bias", names.layer, index, role); };
  LayerParameters layer;
  layer.attention_norm = inventory.vector(weight(names.attention_norm), config.width);
  const std::array roles = {names.query, names.key, names.value};
  for (size_t i = 0; i < roles.size(); ++i) {
    const int rows = i == 0 ? config.query_width() : config.kv_width();
    layer.qkv[i] = inventory.matrix(weight(roles[i]), rows, config.width);
    if (!inventory.wants(config.qkv_bias, bias(names.query))) continue;
    std::ranges::copy(inventory.vector(bias(roles[i]), rows), std::back_inserter(layer.qkv_bias));
  }
  if (config.head_norms) {
    layer.query_norm = inventory.vector(weight(names.query_norm), config.head_size);
    layer.key_norm = inventory.vector(weight(names.key_norm), config.head_size);
  }
  layer.attention_output = inventory.matrix(weight(names.attention_output), config.width, config.query_width());
  if (inventory.wants(config.attention_output_bias, bias(names.attention_output))) {
    layer.attention_output_bias = inventory.vector(bias(names.attention_output), config.width);
  }
  layer.feed_forward_norm = inventory.vector(weight(names.feed_forward_norm), config.width);
  layer.gate = inventory.matrix(weight(names.gate), config.inner_width, config.width);
  layer.up = inventory.matrix(weight(names.up), config.inner_width, config.width);
  layer.down = inventory.matrix(weight(names.down), config.width, config.inner_width);
  return layer;
}

// Compares a slice at a time, so that a copy which is then dropped never stays in memory.
bool is_copy(const Tensor& copy, const Tensor& original) {
  constexpr size_t kSlice = size_t{8} << 20;
  if (copy.type != original.type || copy.bytes.size() != original.bytes.size()) return false;
  for (size_t at = 0; at < copy.bytes.size(); at += kSlice) {
    const auto slice = copy.bytes.subspan(at, std::min(kSlice, copy.bytes.size() - at));
    if (std::memcmp(slice.data(), &original.bytes[at], slice.size()) != 0) return false;
    copy.file->release(slice);
  }
  return true;
}

// A tied matrix may be saved under either name or both. Two that differ are both used, as transformers does.
void find_embedding_and_head(const Config& config, const Names& names, Inventory& inventory, Parameters& parameters) {
  const std::string head = names.head + ".weight";
  std::string embedding = names.embedding + ".weight";
  const bool saved_as_head =
      config.may_tie_head && config.vocabulary && !inventory.find(embedding) && inventory.find(head);
  if (saved_as_head) embedding = head;
  const Tensor* stored = inventory.find(embedding);
  const int64_t rows = config.vocabulary ? *config.vocabulary : stored ? stored->rows : 0;
  if (rows > kMaxVocabulary) {
    inventory.fail(invalid("tensor {} has {} rows; the most is {}", embedding, rows, kMaxVocabulary));
  }
  parameters.embedding = inventory.matrix(embedding, rows, config.width);
  if (saved_as_head || (config.may_tie_head && !inventory.find(head))) return;
  parameters.own_head = inventory.matrix(head, rows, config.width);
  if (config.may_tie_head && is_copy(parameters.own_head->tensor, parameters.embedding.tensor)) {
    parameters.own_head.reset();
    parameters.count -= rows * config.width;
  }
}

// GGUF carries Llama 3's scaling as a divisor for each frequency.
std::vector<float> find_frequencies(const Config& config, Inventory& inventory) {
  const std::string name = "rope_freqs.weight";
  std::vector<float> frequencies = config.rope.frequencies;
  if (!inventory.find(name)) return frequencies;
  const std::vector<float> divisors = inventory.vector(name, std::ssize(frequencies));
  for (size_t i = 0; i < divisors.size(); ++i) {
    if (divisors[i] <= 0) inventory.fail(invalid("tensor {} holds {}, which is not positive", name, divisors[i]));
    frequencies[i] /= divisors[i];
  }
  return frequencies;
}

}  // namespace

Names names_in(Naming naming) {
  if (naming == Naming::gguf) {
    return {"token_embd",  "output_norm", "output",      "blk",      "attn_norm", "attn_q", "attn_k",  "attn_v",
            "attn_q_norm", "attn_k_norm", "attn_output", "ffn_norm", "ffn_gate",  "ffn_up", "ffn_down"};
  }
  return {"model.embed_tokens", "model.norm",       "lm_head",          "model.layers",
          "input_layernorm",    "self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj",
          "self_attn.q_norm",   "self_attn.k_norm", "self_attn.o_proj", "post_attention_layernorm",
          "mlp.gate_proj",      "mlp.up_proj",      "mlp.down_proj"};
}

std::vector<WeightSource*> LayerParameters::matrices(Half half) {
  if (half == Half::attention) return {&qkv[0], &qkv[1], &qkv[2], &attention_output};
  return {&gate, &up, &down};
}

std::vector<WeightSource*> Parameters::matrices() {
  std::vector<WeightSource*> all;
  for (LayerParameters& layer : layers) {
    for (const Half half : kHalves) std::ranges::copy(layer.matrices(half), std::back_inserter(all));
  }
  all.push_back(&embedding);
  if (own_head) all.push_back(&*own_head);
  return all;
}

Result<Parameters> find_parameters(const Config& config, const weights::TensorSet& tensors, Naming naming) {
  const Names names = names_in(naming);
  Inventory inventory(tensors);
  Parameters parameters;
  find_embedding_and_head(config, names, inventory, parameters);
  for (size_t i = 0; i < config.layers.size(); ++i)
    parameters.layers.push_back(find_layer(config, names, i, inventory));
  parameters.final_norm = inventory.vector(names.final_norm + ".weight", config.width);
  parameters.count += inventory.weights_taken();
  parameters.rope_frequencies = find_frequencies(config, inventory);
  MISER_TRY(inventory.close());
  if (naming == Naming::transformers && config.may_tie_head && parameters.own_head) {
    parameters.notes.emplace_back(
        "the config ties the head to the embedding, but the file's two differ: both are used");
  }
  return parameters;
}

}  // namespace miser::model
