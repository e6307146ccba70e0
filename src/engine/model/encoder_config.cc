#include "engine/model/encoder_config.h"

#include <algorithm>

#include "engine/model/config.h"
#include "engine/model/fields.h"

namespace miser::model {
namespace {

constexpr int kMaxEncoderContext = 16'384;
constexpr int kMaxLabels = 65'536;
constexpr std::string_view kEncoderFamilies[] = {"bert", "roberta", "xlm-roberta", "camembert", "distilbert"};

constexpr EncoderNames kBertNames = {"bert.",
                                     "encoder.layer.",
                                     "attention.self.query",
                                     "attention.self.key",
                                     "attention.self.value",
                                     "attention.output.dense",
                                     "attention.output.LayerNorm",
                                     "intermediate.dense",
                                     "output.dense",
                                     "output.LayerNorm",
                                     "bert.pooler.dense",
                                     "classifier"};
constexpr EncoderNames kDistilBertNames = {"distilbert.",       "transformer.layer.", "attention.q_lin",
                                           "attention.k_lin",   "attention.v_lin",    "attention.out_lin",
                                           "sa_layer_norm",     "ffn.lin1",           "ffn.lin2",
                                           "output_layer_norm", "pre_classifier",     "classifier"};

void expect_text(Fields& json, std::string_view key, std::string_view only) {
  const std::string value = json.text(key, only);
  if (value != only)
    json.refuse(key, fmt::format("{} is not supported; supported: {}", weights::in_quotes(value), only));
}

void read_encoder_sizes(Fields& json, EncoderConfig& config) {
  const bool distilled = config.family == "distilbert";
  config.names = distilled ? kDistilBertNames : kBertNames;
  config.head_uses_relu = distilled;
  config.layers = json.integer(distilled ? "n_layers" : "num_hidden_layers", 1, kMaxLayers);
  config.width = json.integer(distilled ? "dim" : "hidden_size", 2, kMaxWidth);
  config.inner_width = json.integer(distilled ? "hidden_dim" : "intermediate_size", 1, kMaxInnerWidth);
  const std::string_view heads = distilled ? "n_heads" : "num_attention_heads";
  config.heads = json.integer(heads, 1, kMaxHeads);
  if (config.width % (2 * config.heads) != 0 || config.width / config.heads > kMaxHeadSize) {
    json.refuse(heads, fmt::format("must divide the width into heads of an even size up to {}", kMaxHeadSize));
  }
  config.positions = json.integer("max_position_embeddings", 8, kMaxEncoderContext, 512);
  config.segments = distilled ? 0 : json.integer("type_vocab_size", 1, 64, 2);
  config.norm_epsilon = static_cast<float>(json.number("layer_norm_eps", 0, 1, 1e-12));
  expect_text(json, distilled ? "activation" : "hidden_act", "gelu");
  expect_text(json, "position_embedding_type", "absolute");
  if (json.flag("is_decoder", false)) json.refuse("is_decoder", "is true, which is not supported for this family");
  if (!distilled && config.family != "bert") {
    config.first_position = json.integer("pad_token_id", 0, 3, 1) + 1;
    config.names.prefix = "roberta.";
    config.names.head_dense = "classifier.dense";
    config.names.head_output = "classifier.out_proj";
  }
  config.context = config.positions - config.first_position;
}

void read_labels(Fields& json, api::Head& head) {
  Fields names = json.section("id2label");
  for (int id = 0; id < kMaxLabels && names.has(std::to_string(id)); ++id)
    head.labels.push_back(names.text(std::to_string(id)));
  const int unnamed = head.labels.empty() ? json.integer("num_labels", 1, kMaxLabels, 2) : 0;
  for (int id = 0; id < unnamed; ++id) head.labels.push_back(fmt::format("LABEL_{}", id));
  head.independent = head.labels.size() == 1 || json.text("problem_type", "") == "multi_label_classification";
}

Status read_pooling(const std::string& path, EncoderConfig& config) {
  using enum EncoderConfig::Pooling;
  MISER_ASSIGN(Fields json, Fields::from_json_file(path));
  std::string mode = json.text("pooling_mode", "");
  for (const std::string_view old :
       {"cls_token", "mean_tokens", "max_tokens", "mean_sqrt_len_tokens", "weightedmean_tokens", "lasttoken"}) {
    if (json.flag(fmt::format("pooling_mode_{}", old), false)) mode += old.substr(0, old.rfind('_'));
  }
  if (mode != "cls" && mode != "mean" && mode != "max") {
    json.refuse("pooling_mode",
                fmt::format("{} is not supported; supported: one of cls, mean and max", weights::in_quotes(mode)));
  }
  config.pooling = mode == "cls" ? first : mode == "mean" ? mean : max;
  return json.status();
}

Status read_modules(const weights::Checkpoint& checkpoint, EncoderConfig& config) {
  config.head.dimensions = config.width;
  const std::string path = checkpoint.file("modules.json");
  if (path.empty()) {
    config.pooling = EncoderConfig::Pooling::mean;
    config.notes.emplace_back("it has no modules.json, so an embedding is the mean over its tokens");
    return {};
  }
  MISER_ASSIGN(const Json modules, base::read_json_file(path));
  for (const Json& module : modules) {
    const Json* const type = base::member(module, "type");
    const std::string name = type != nullptr && type->is_string() ? type->get<std::string>() : "";
    config.normalizes = config.normalizes || name.ends_with(".Normalize");
    if (name.ends_with(".Normalize") || name.ends_with(".Transformer") || name.ends_with(".Pooling")) continue;
    return invalid("{}: the module {} is not supported; supported: Transformer, Pooling, Normalize", path,
                   weights::in_quotes(name));
  }
  return read_pooling(checkpoint.path() + "/1_Pooling/config.json", config);
}

Status read_sentence_settings(const weights::Checkpoint& checkpoint, EncoderConfig& config) {
  for (const char* name : {"sentence_bert_config.json", "config_sentence_transformers.json"}) {
    if (checkpoint.file(name).empty()) continue;
    MISER_ASSIGN(Fields json, Fields::from_json_file(checkpoint.file(name)));
    config.context = std::min(config.context, json.integer("max_seq_length", 4, kMaxContext, config.context));
    if (json.flag("do_lower_case", false)) json.refuse("do_lower_case", "is true, which is not supported here");
    if (json.has("default_prompt_name")) json.refuse("default_prompt_name", "is not supported");
    MISER_TRY(json.status());
  }
  return {};
}

}  // namespace

bool is_encoder(const weights::Checkpoint& checkpoint) {
  Result<Fields> json = Fields::from_json_file(checkpoint.file("config.json"));
  return json.ok() && std::ranges::count(kEncoderFamilies, json->text("model_type", "")) > 0;
}

Result<EncoderConfig> read_encoder_config(const weights::Checkpoint& checkpoint) {
  MISER_ASSIGN(Fields json, Fields::from_json_file(checkpoint.file("config.json")));
  EncoderConfig config = {.family = json.text("model_type")};
  read_encoder_sizes(json, config);
  const std::vector<std::string> classes =
      json.has("architectures") ? json.texts("architectures") : std::vector<std::string>();
  const std::string kind = classes.empty() ? "Model" : classes.front();
  if (kind.ends_with("ForSequenceClassification")) {
    read_labels(json, config.head);
  } else if (!kind.ends_with("Model") && !kind.ends_with("ForMaskedLM") && !kind.ends_with("ForPreTraining")) {
    json.refuse("architectures", fmt::format("{} is not supported; miser embeds, ranks and classifies whole texts",
                                             weights::in_quotes(kind)));
  }
  MISER_TRY(json.status());
  if (config.head.labels.empty()) {
    MISER_TRY(read_modules(checkpoint, config));
  }
  MISER_TRY(read_sentence_settings(checkpoint, config));
  return config;
}

}  // namespace miser::model
