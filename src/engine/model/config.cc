#include "engine/model/config.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "engine/model/family.h"

namespace miser::model {
namespace {

constexpr std::array kFamilies = {&kLlama, &kMistral, &kQwen2, &kQwen3};

// The family whose `label` is the text at `key`.
Result<const Family*> find_family(Fields& fields, std::string_view key, std::string_view Family::* label) {
  const std::string name = fields.text(key);
  std::vector<std::string_view> supported;
  for (const Family* family : kFamilies) {
    if (label == &Family::gguf_architecture && family->from_gguf == nullptr) continue;
    if (family->*label == name) return family;
    supported.push_back(family->*label);
  }
  fields.refuse(key, fmt::format("{} is not a supported architecture; supported: {}", weights::in_quotes(name),
                                 fmt::join(supported, ", ")));
  return fields.status().error();
}

Result<Config> from_json(Fields& json) {
  MISER_ASSIGN(const Family* family, find_family(json, "model_type", &Family::model_type));
  if (json.has("quantization_config")) {
    const std::string method = json.section("quantization_config").text("quant_method", "unnamed");
    json.refuse("quantization_config",
                fmt::format("({}) is not supported: use the unquantised model with --quant, or a GGUF file",
                            weights::in_quotes(method)));
  }
  Config config{family->model_type};
  family->from_json(json, config);
  return config;
}

Result<Config> from_gguf(Fields& metadata) {
  MISER_ASSIGN(const Family* family, find_family(metadata, "general.architecture", &Family::gguf_architecture));
  Config config{family->model_type};
  Fields own = metadata.section(family->gguf_architecture);
  config.rope.pairs = family->gguf_pairs;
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
