#include "engine/model/family.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <map>

#include "core/base/json.h"
#include "engine/model/model.h"
#include "engine/model/rope.h"

namespace miser::model {

#define MISER_FAMILY(name)                   \
  namespace name {                           \
  std::vector<Registration> registrations(); \
  }
#include "families.inc"
#undef MISER_FAMILY

namespace {

const std::vector<Registration>& all_registrations() {
  static const std::vector<Registration> all = [] {
    std::vector<Registration> list;
#define MISER_FAMILY(name) std::ranges::copy(name::registrations(), std::back_inserter(list));
#include "families.inc"
#undef MISER_FAMILY
    return list;
  }();
  return all;
}

auto model_types(const Registration& entry) { return std::array{entry.multimodal_type, entry.model_type}; }
auto gguf_architectures(const Registration& entry) {
  return std::array{entry.reads_gguf ? entry.gguf_architecture : ""};
}

// The family that has the text at `key` as one of its `labels`.
template <class Labels>
Result<std::unique_ptr<Family>> make_family(Fields& fields, std::string_view key, const Labels& labels) {
  const std::string name = fields.text(key);
  std::vector<std::string_view> supported;
  for (const Registration& entry : all_registrations()) {
    for (const std::string_view label : labels(entry)) {
      if (label.empty()) continue;
      supported.push_back(label);
      if (label != name) continue;
      std::unique_ptr<Family> family = entry.make();
      family->registration = &entry;
      family->config.family = entry.model_type;
      return family;
    }
  }
  fields.refuse(key, fmt::format("{} is not a supported architecture; supported: {}", weights::in_quotes(name),
                                 fmt::join(supported, ", ")));
  return fields.status().error();
}

Result<Pooling::Mode> read_pooling_mode(const std::string& path) {
  using enum Pooling::Mode;
  MISER_ASSIGN(Fields json, Fields::from_json_file(path));
  std::string mode = json.text("pooling_mode", "");
  for (const std::string_view old :
       {"cls_token", "mean_tokens", "max_tokens", "mean_sqrt_len_tokens", "weightedmean_tokens", "lasttoken"}) {
    if (json.flag(fmt::format("pooling_mode_{}", old), false)) mode += old.substr(0, old.rfind('_'));
  }
  const std::map<std::string, Pooling::Mode> modes = {
      {"cls", first}, {"lasttoken", last}, {"mean", mean}, {"max", max}};
  if (!modes.contains(mode)) {
    json.refuse("pooling_mode", fmt::format("{} is not supported; supported: one of cls, mean, max and lasttoken",
                                            weights::in_quotes(mode)));
  }
  MISER_TRY(json.status());
  return modes.at(mode);
}

Status read_modules(const weights::Checkpoint& checkpoint, Config& config) {
  Pooling& pooling = config.pooling.emplace(Pooling{.mode = Pooling::Mode::mean});
  const std::string path = checkpoint.file("modules.json");
  if (path.empty()) {
    config.notes.emplace_back("it has no modules.json, so an embedding is the mean over its tokens");
    return {};
  }
  MISER_ASSIGN(const Json modules, base::read_json_file(path));
  for (const Json& module : modules) {
    const Json* const type = base::member(module, "type");
    const std::string name = type != nullptr && type->is_string() ? type->get<std::string>() : "";
    pooling.normalizes |= name.ends_with(".Normalize");
    if (name.ends_with(".Normalize") || name.ends_with(".Transformer") || name.ends_with(".Pooling")) continue;
    return invalid("{}: the module {} is not supported; supported: Transformer, Pooling, Normalize", path,
                   weights::in_quotes(name));
  }
  MISER_ASSIGN(pooling.mode, read_pooling_mode(checkpoint.path() + "/1_Pooling/config.json"));
  return {};
}

// For a model that pools, reads the files that sentence-transformers adds to a folder: how an embedding is pooled, and
// how long an input may be. A classifier keeps the pooling that its family gave it.
Status read_sentence_transformers(const weights::Checkpoint& checkpoint, Config& config) {
  if (config.labels.empty()) MISER_TRY(read_modules(checkpoint, config));
  if (const std::string path = checkpoint.file("tokenizer_config.json"); !path.empty()) {
    MISER_ASSIGN(Fields json, Fields::from_json_file(path));
    config.cuts_start = json.text("truncation_side", "right") == "left";
  }
  for (const char* name : {"sentence_bert_config.json", "config_sentence_transformers.json"}) {
    if (checkpoint.file(name).empty()) continue;
    MISER_ASSIGN(Fields json, Fields::from_json_file(checkpoint.file(name)));
    config.context = std::min(config.context, json.integer("max_seq_length", 4, kMaxContext, config.context));
    if (int& most = config.pooling->most_dimensions; config.labels.empty())
      most = json.integer("truncate_dim", 1, kAnyCount, most);
    if (json.flag("do_lower_case", false)) json.refuse("do_lower_case", "is true, which is not supported here");
    // With it, sentence-transformers puts every text through the chat template.
    if (Fields modalities = json.section("modality_config"); modalities.has("message"))
      modalities.refuse("message", "is not supported: miser embeds a text as it is, without the chat template");
    if (json.has("default_prompt_name")) json.refuse("default_prompt_name", "is not supported");
    MISER_TRY(json.status());
  }
  return {};
}

// Such folders have a decoder's tensors, and would load.
void refuse_other_uses_of_decoder(Fields& json, bool pools) {
  if (Fields code = json.section("auto_map"); pools && code.has("AutoModel"))
    code.refuse("AutoModel", "names Python code of the model's own, which may change its attention or its tokens");
  if (!json.has("architectures")) return;
  for (const std::string& name : json.texts("architectures")) {
    if (name.ends_with("ForSequenceClassification"))
      json.refuse("architectures", "makes the decoder a classifier or reranker, which only BERT-like models can be");
  }
}

// llama.cpp's pooling types: 0 for none, 1 to 3 as below, and 4 for a reranker. Its server normalises embeddings.
void read_pooling_gguf(Fields& gguf, Config& config) {
  constexpr std::array kModes = {Pooling::Mode::mean, Pooling::Mode::first, Pooling::Mode::last};
  const int type = gguf.integer("pooling_type", 0, kAnyCount, 0);
  if (type > std::ssize(kModes)) {
    gguf.refuse("pooling_type", "makes the decoder a reranker, which only BERT-like models can be");
  } else if (type > 0) {
    config.pooling = {.mode = kModes[type - 1], .normalizes = true};
  }
}

Result<std::unique_ptr<Family>> family_from_json(const weights::Checkpoint& checkpoint, Fields& json) {
  MISER_ASSIGN(std::unique_ptr<Family> family, make_family(json, "model_type", model_types));
  if (json.has("quantization_config")) {
    const std::string method = json.section("quantization_config").text("quant_method", "unnamed");
    json.refuse("quantization_config",
                fmt::format("({}) is not supported: use the unquantised model with --quant, or a GGUF file",
                            weights::in_quotes(method)));
  }
  if (!family->registration->is_encoder) refuse_other_uses_of_decoder(json, pools(checkpoint));
  Config& config = family->config;
  config.multimodal = json.text("model_type") == family->registration->multimodal_type;
  Fields text = config.multimodal ? json.section("text_config") : json;
  family->read_json(text);
  if (config.multimodal) {
    config.may_tie_head |= json.flag("tie_word_embeddings", false);
    config.notes.emplace_back(
        "only the text part of this model is loaded, so requests with images or audio are refused");
  }
  MISER_TRY(json.status());
  if (pools(checkpoint)) MISER_TRY(read_sentence_transformers(checkpoint, config));
  return family;
}

Result<std::unique_ptr<Family>> family_from_gguf(Fields& metadata) {
  MISER_ASSIGN(std::unique_ptr<Family> family, make_family(metadata, "general.architecture", gguf_architectures));
  family->config.pairs = family->registration->gguf_pairs;
  Fields own = metadata.section(family->registration->gguf_architecture);
  family->read_gguf(own);
  read_pooling_gguf(own, family->config);
  MISER_TRY(metadata.status());
  return family;
}

// Where a folder keeps a decoder's tensors. One that pools may have been saved without its head, and has no prefix
// then.
Scope text_model(const Scope& root) {
  for (const char* prefix : {"model.language_model.", "language_model.model.", ""}) {
    Scope nested = root.within({prefix, ""});
    if (nested.has({"norm.weight", "output_norm.weight"})) return nested;
  }
  return root.within({"model.", ""});
}

}  // namespace

// What sees images or hears audio, what drafts further tokens, and frequencies that follow from the config.
bool Family::is_unused(std::string_view tensor) const {
  if (tensor.ends_with("rotary_emb.inv_freq") || tensor.starts_with("mtp.")) return true;
  if (size_t layer = 0; tensor.starts_with("blk.")) {
    std::from_chars(tensor.data() + tensor.find('.') + 1, tensor.data() + tensor.size(), layer);
    return layer >= config.layers.size() && layer < config.layers.size() + config.draft_layers;
  }
  if (tensor.starts_with("model.")) tensor.remove_prefix(tensor.find('.') + 1);
  const auto is_in = [part = tensor.substr(0, tensor.find('.'))](std::string_view word) {
    return part.find(word) != std::string_view::npos;
  };
  return config.multimodal && std::ranges::any_of(std::array{"vision", "visual", "audio", "multi_modal"}, is_in);
}

bool pools(const weights::Checkpoint& checkpoint) {
  if (checkpoint.gguf()) {
    Fields metadata(*checkpoint.gguf(), checkpoint.path());
    return metadata.section(metadata.text("general.architecture")).integer("pooling_type", 0, kAnyCount, 0) > 0;
  }
  if (!checkpoint.file("modules.json").empty()) return true;
  Result<Fields> json = Fields::from_json_file(checkpoint.file("config.json"));
  if (!json.ok()) return false;
  const auto entry = std::ranges::find(all_registrations(), json->text("model_type", ""), &Registration::model_type);
  return entry != all_registrations().end() && entry->is_encoder;
}

bool is_assistant(const weights::Checkpoint& checkpoint) {
  Result<Fields> fields = open_config(checkpoint);
  if (!fields.ok()) return false;
  const auto family = checkpoint.gguf() ? make_family(*fields, "general.architecture", gguf_architectures)
                                        : make_family(*fields, "model_type", model_types);
  return family.ok() && (*family)->registration->is_assistant;
}

bool has_kv_cache(const weights::Checkpoint& checkpoint) {
  if (!pools(checkpoint)) return true;
  Result<Fields> fields = open_config(checkpoint);
  if (!fields.ok()) return false;
  const auto family = read_family(checkpoint, *fields);
  if (!family.ok() || (*family)->registration->is_encoder) return false;
  const std::optional<Pooling>& pooling = (*family)->config.pooling;
  return !pooling || !pooling->needs_all_rows();
}

Result<Fields> open_config(const weights::Checkpoint& checkpoint) {
  if (checkpoint.gguf()) return Fields(*checkpoint.gguf(), checkpoint.path());
  const std::string path = checkpoint.file("config.json");
  if (path.empty()) return invalid("{} has no config.json: name a model's folder or a GGUF file", checkpoint.path());
  return Fields::from_json_file(path);
}

Result<std::unique_ptr<Family>> read_family(const weights::Checkpoint& checkpoint, Fields& fields) {
  MISER_ASSIGN(std::unique_ptr<Family> family,
               checkpoint.gguf() ? family_from_gguf(fields) : family_from_json(checkpoint, fields));
  for (LayerConfig& layer : family->config.layers) {
    if (layer.window >= family->config.context) layer.window = 0;
  }
  return family;
}

Result<Network> find_network(const Family& family, const weights::TensorSet& tensors, bool is_gguf) {
  Network network = {.config = family.config, .notes = family.config.notes};
  Inventory inventory = {.tensors = tensors, .is_gguf = is_gguf};
  const Scope root(family.config, inventory);
  family.build(family.registration->is_encoder ? root : text_model(root), network);
  network.parameter_count = inventory.weights_taken;
  network.rope_frequencies = find_rope_frequencies(root);
  for (const auto& [name, tensor] : tensors.by_name) {
    if (inventory.taken.contains(&tensor) || family.is_unused(name)) continue;
    root.fail(invalid("tensor {} has no place in the model that the config describes", weights::in_quotes(name)));
  }
  MISER_TRY(inventory.status);
  const Parameter* const output = network.output_matrix();
  if (!is_gguf && family.config.may_tie_head && output != nullptr && output != &network.embedding())
    network.notes.emplace_back("the config ties the head to the embedding, but the file's two differ: both are used");
  return network;
}

}  // namespace miser::model
