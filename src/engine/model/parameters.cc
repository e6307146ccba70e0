#include "engine/model/parameters.h"

#include <algorithm>
#include <charconv>
#include <cstring>

namespace miser::model {
namespace {

using compute::WeightSource;
using weights::Tensor;

// Where a checkpoint keeps the text model.
struct Places {
  Naming naming;
  std::string prefix;
  std::string head_prefix;

  std::string of(Name name) const { return prefix + std::string(name.in(naming)); }
  std::string head() const { return head_prefix + std::string(names::kHead.in(naming)); }
};

Places places_in(const Inventory& inventory, Naming naming) {
  if (naming == Naming::gguf) return {naming};
  for (const Places& nested :
       {Places{naming, "model.language_model."}, Places{naming, "language_model.model.", "language_model."}}) {
    if (inventory.find(nested.of(names::kFinalNorm)) != nullptr) return nested;
  }
  return {naming, "model."};
}

// What sees images or hears audio, what guesses further tokens, and frequencies that follow from the config.
bool is_unused(const Config& config, std::string_view name) {
  if (name.ends_with("rotary_emb.inv_freq") || name.starts_with("mtp.")) return true;
  if (size_t layer = 0; name.starts_with("blk.")) {
    std::from_chars(name.data() + name.find('.') + 1, name.data() + name.size(), layer);
    return layer >= config.layers.size() && layer < config.layers.size() + config.drafter_layers;
  }
  if (name.starts_with("model.")) name.remove_prefix(name.find('.') + 1);
  const auto is_in = [part = name.substr(0, name.find('.'))](std::string_view word) {
    return part.find(word) != std::string_view::npos;
  };
  return config.multimodal && std::ranges::any_of(std::array{"vision", "visual", "audio", "multi_modal"}, is_in);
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
void find_embedding_and_head(const Config& config, const Places& places, Inventory& inventory, Parameters& parameters) {
  const std::string head = places.head();
  std::string embedding = places.of(names::kEmbedding);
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

LayerInputParameters find_layer_inputs(const Config& config, const Places& places, int64_t tokens,
                                       Inventory& inventory) {
  const int64_t width = std::ssize(config.layers) * config.layer_input_width;
  return {inventory.matrix(places.of(names::kLayerInputTable), tokens, width),
          inventory.matrix(places.of(names::kLayerInputProjection), width, config.width),
          inventory.vector(places.of(names::kLayerInputNorm), config.layer_input_width)};
}

// GGUF carries the scalings that it has no keys for as a divisor for each frequency.
std::vector<float> find_divisors(const Config& config, Naming naming, Inventory& inventory) {
  constexpr float kLeastDivisor = 1e-3F;  // as in a config; a tiny one would make a frequency infinite
  const auto read = [&](const std::string& name) {
    std::vector<float> divisors = inventory.vector(name, std::ssize(config.rope.frequencies));
    for (const float divisor : divisors) {
      if (divisor >= kLeastDivisor) continue;
      inventory.fail(invalid("tensor {} holds {}, which is not at least {}", name, divisor, kLeastDivisor));
    }
    return divisors;
  };
  if (!config.rope.long_rope)
    return inventory.find("rope_freqs.weight") ? read("rope_freqs.weight") : std::vector<float>();
  LongRope both = *config.rope.long_rope;
  if (naming == Naming::gguf)
    both = {both.short_context, read("rope_factors_short.weight"), read("rope_factors_long.weight")};
  return config.context > both.short_context ? both.long_divisors : both.short_divisors;
}

std::vector<float> find_frequencies(const Config& config, Naming naming, Inventory& inventory) {
  constexpr float kStandingStill = 1e20F;
  std::vector<float> frequencies = config.rope.frequencies;
  for (size_t i = 0; const float divisor : find_divisors(config, naming, inventory)) {
    frequencies[i] = divisor >= kStandingStill ? 0 : frequencies[i] / divisor;
    ++i;
  }
  return frequencies;
}

}  // namespace

std::vector<WeightSource*> Parameters::matrices() {
  std::vector<WeightSource*> all;
  for (LayerParameters& layer : layers) {
    for (const Half half : kHalves) std::ranges::copy(layer.matrices(half), std::back_inserter(all));
  }
  if (layer_inputs) all.insert(all.end(), {&layer_inputs->table, &layer_inputs->projection});
  all.push_back(&embedding);
  if (own_head) all.push_back(&*own_head);
  return all;
}

Result<Parameters> find_parameters(const Config& config, const weights::TensorSet& tensors, Naming naming) {
  Inventory inventory(tensors);
  const Places places = places_in(inventory, naming);
  Parameters parameters;
  find_embedding_and_head(config, places, inventory, parameters);
  if (config.layer_input_width > 0)
    parameters.layer_inputs = find_layer_inputs(config, places, parameters.embedding.tensor.rows, inventory);
  for (size_t i = 0; i < config.layers.size(); ++i) {
    parameters.layers.push_back(
        find_layer(config, config.layers[i], naming, fmt::format("{}.{}.", places.of(names::kLayers), i), inventory));
  }
  parameters.final_norm = find_norm(config, places.of(names::kFinalNorm), config.width, inventory);
  parameters.count += inventory.weights_taken();
  parameters.rope_frequencies = find_frequencies(config, naming, inventory);
  MISER_TRY(inventory.close([&](std::string_view name) { return is_unused(config, name); }));
  if (naming == Naming::transformers && config.may_tie_head && parameters.own_head) {
    parameters.notes.emplace_back(
        "the config ties the head to the embedding, but the file's two differ: both are used");
  }
  return parameters;
}

}  // namespace miser::model
