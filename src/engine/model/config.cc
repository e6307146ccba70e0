#include "engine/model/config.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "engine/model/family.h"

namespace miser::model {
namespace {

constexpr std::array kFamilies = {&kGemma3, &kGemma4, &kGemma4Unified, &kLlama,  &kMistral,   &kPhi3,
                                  &kQwen2,  &kQwen3,  &kQwen3Moe,      &kQwen35, &kQwen35Moe, &kSmolLm3};

// The family that has the text at `key` as one of its `labels`.
template <class Labels>
Result<const Family*> find_family(Fields& fields, std::string_view key, const Labels& labels) {
  const std::string name = fields.text(key);
  std::vector<std::string_view> supported;
  for (const Family* family : kFamilies) {
    for (const std::string_view label : labels(*family)) {
      if (label.empty()) continue;
      if (label == name) return family;
      supported.push_back(label);
    }
  }
  fields.refuse(key, fmt::format("{} is not a supported architecture; supported: {}", weights::in_quotes(name),
                                 fmt::join(supported, ", ")));
  return fields.status().error();
}

auto model_types(const Family& family) { return std::array{family.multimodal_type, family.model_type}; }
auto architectures(const Family& family) { return std::array{family.from_gguf ? family.gguf_architecture : ""}; }

Result<Config> from_json(Fields& json) {
  MISER_ASSIGN(const Family* family, find_family(json, "model_type", model_types));
  if (json.has("quantization_config")) {
    const std::string method = json.section("quantization_config").text("quant_method", "unnamed");
    json.refuse("quantization_config",
                fmt::format("({}) is not supported: use the unquantised model with --quant, or a GGUF file",
                            weights::in_quotes(method)));
  }
  Config config{family->model_type};
  config.multimodal = json.text("model_type") == family->multimodal_type;
  Fields text = config.multimodal ? json.section("text_config") : json;
  family->from_json(text, config);
  if (config.multimodal) {
    config.may_tie_head |= json.flag("tie_word_embeddings", false);
    config.notes.emplace_back(
        "only the text part of this model is loaded, so requests with images or audio are refused");
  }
  return config;
}

Result<Config> from_gguf(Fields& metadata) {
  MISER_ASSIGN(const Family* family, find_family(metadata, "general.architecture", architectures));
  Config config{family->model_type};
  Fields own = metadata.section(family->gguf_architecture);
  config.pairs = family->gguf_pairs;
  family->from_gguf(own, config);
  return config;
}

}  // namespace

const Family& family_of(const Config& config) {
  return **std::ranges::find(kFamilies, config.family, &Family::model_type);
}

Result<Fields> open_config(const weights::Checkpoint& checkpoint) {
  if (checkpoint.gguf()) return Fields(*checkpoint.gguf(), checkpoint.path());
  const std::string path = checkpoint.file("config.json");
  if (path.empty()) return invalid("{} has no config.json: name a model's folder or a GGUF file", checkpoint.path());
  return Fields::from_json_file(path);
}

Result<Config> read_config(const weights::Checkpoint& checkpoint, Fields& fields) {
  MISER_ASSIGN(Config config, checkpoint.gguf() ? from_gguf(fields) : from_json(fields));
  MISER_TRY(fields.status());
  for (LayerConfig& layer : config.layers) {
    if (layer.window >= config.context) layer.window = 0;
  }
  return config;
}

}  // namespace miser::model
