#include "loop/shrink/original.h"

#include <algorithm>
#include <cmath>

#include "core/base/log.h"
#include "engine/model/draft/find.h"
#include "engine/model/family.h"
#include "engine/model/model.h"
#include "engine/model/rope.h"
#include "engine/text/text_to_gguf.h"
#include "engine/weights/blocks.h"
#include "loop/shrink/kernels/kernels.h"

namespace miser::shrink {
namespace {

Status check_matrix(const weights::Tensor& matrix) {
  constexpr float kLargest = 65504;  // of a scale
  if (matrix.cols % kMaxGroup != 0) {
    return invalid("tensor {} has rows of {} weights, but the smallest block holds {}", matrix.name, matrix.cols,
                   kMaxGroup);
  }
  std::vector<float> values(matrix.cols);
  for (int64_t row = 0; row < matrix.rows; ++row) {
    weights::dequantize(matrix.type, matrix.row(row), values);
    if (std::ranges::all_of(values, [](float value) { return std::abs(value) <= kLargest; })) continue;
    return invalid("tensor {} has values that are not finite, or beyond {}", matrix.name, kLargest);
  }
  matrix.file->release(matrix.bytes);
  return {};
}

// Control tokens at the end of the vocabulary may lack a row.
Result<int> count_vocabulary(const text::Tokenizer& tokenizer, int rows) {
  for (api::TokenId token = rows; token < tokenizer.size(); ++token) {
    if (!tokenizer.is_control(token))
      return invalid("the tokenizer has {} tokens, but the embedding has only {} rows", tokenizer.size(), rows);
  }
  return std::min(tokenizer.size(), rows);
}

void write_sampling(const api::Sampling& sampling, weights::GgufMetadata& out) {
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

// A GGUF file keeps its keys, but for those of the draft layers, which keep_draft_layer() sets anew.
void keep_keys(const model::Config& config, const Original& original, model::GgufKeys& keys) {
  keys.metadata = *original.checkpoint.gguf();
  for (const std::string_view stale : {"split.", "quantize.", "general.alignment"}) keys.metadata.erase(stale);
  if (config.draft_layers > 0) {
    const std::string pattern = keys.key("attention.recurrent_layers");
    if (const auto flags = keys.metadata.integers(pattern); flags.ok())
      keys.metadata.set_flags(pattern, {flags->begin(), flags->begin() + std::ssize(config.layers)});
    keys.count("block_count", std::ssize(config.layers));
    keys.metadata.erase(keys.key("nextn_predict_layers"));
  }
  for (const auto& [name, tensor] : original.tensors.by_name) {
    if (name.starts_with("rope_")) keys.tensors.emplace_back(name, model::Parameter{.parts = {tensor}}.to_floats());
  }
}

// An MTP layer is written as the block after the model's own.
Status keep_draft_layer(const model::Family& family, Original& original, const model::GgufKeys& keys) {
  model::Network& network = original.network;
  const size_t notes = network.notes.size();
  model::find_draft_layer(family, original.tensors, original.checkpoint.gguf() != nullptr, network);
  for (const std::string& note : std::span(network.notes).subspan(notes)) base::log_line(note);
  if (!network.drafter) return {};
  for (model::Parameter* matrix : network.drafter->matrices()) {
    for (const weights::Tensor& part : matrix->parts) MISER_TRY(check_matrix(part));
    matrix->type = kDraftLayerType;
  }
  keys.count("block_count", std::ssize(family.config.layers) + 1);
  keys.count("nextn_predict_layers", 1);
  if (auto flags = keys.metadata.integers(keys.key("attention.recurrent_layers")); flags.ok()) {
    flags->push_back(0);
    keys.flags("attention.recurrent_layers", {flags->begin(), flags->end()});
  }
  return {};
}

Status describe(Original& original, model::Family& family, model::Fields& fields, const std::string& name) {
  const weights::Checkpoint& checkpoint = original.checkpoint;
  model::GgufKeys keys = {family.registration->gguf_architecture, original.metadata};
  if (checkpoint.gguf()) {
    keep_keys(family.config, original, keys);
  } else {
    original.metadata.set_text("general.architecture", keys.architecture);
    original.metadata.set_text("general.name", name);
    MISER_TRY(family.write_gguf(keys));
  }
  original.rope_tensors = std::move(keys.tensors);
  original.gguf_pairs = family.registration->gguf_pairs;

  model::settle_long_rope(std::nullopt, family.config);  // samples are short
  MISER_ASSIGN(original.network, model::find_network(family, original.tensors, checkpoint.gguf() != nullptr));
  for (const model::Parameter* matrix : original.network.matrices()) {
    for (const weights::Tensor& part : matrix->parts) MISER_TRY(check_matrix(part));
  }
  MISER_TRY(keep_draft_layer(family, original, keys));
  const auto rows = static_cast<int>(original.network.embedding().rows());
  MISER_ASSIGN(original.vocabulary, count_vocabulary(original.tokenizer, rows));
  model::Description description;
  MISER_TRY(model::read_generation(checkpoint, fields, original.vocabulary, description));
  if (checkpoint.gguf()) return {};
  write_sampling(description.generation.sampling, original.metadata);
  return text::write_text_gguf(checkpoint, rows, description.generation.stop_tokens, original.metadata);
}

}  // namespace

Result<Original> Original::open(const std::string& path, const std::string& name) {
  MISER_ASSIGN(const weights::Checkpoint checkpoint, weights::Checkpoint::open(path));
  MISER_ASSIGN(model::Fields fields, model::open_config(checkpoint));
  MISER_ASSIGN(const auto family, model::read_family(checkpoint, fields));
  MISER_TRY(model::refuse_assistant(*family, path));
  if (family->config.pooling)
    return invalid("{}: only a model that generates can be shrunk; this one takes --quant as it loads", path);
  MISER_ASSIGN(text::Tokenizer tokenizer, text::Tokenizer::load(checkpoint));
  MISER_ASSIGN(weights::TensorSet tensors, checkpoint.tensors());
  Original original = {checkpoint, std::move(tokenizer), std::move(tensors)};
  if (const Status status = describe(original, *family, fields, name); !status.ok()) return status.error().within(path);
  return original;
}

int Original::sample_tokens() const {
  const model::Config& config = network.config;
  return std::min({kMaxSampleTokens, config.context, config.window() > 0 ? config.window() : config.context});
}

int64_t Original::file_bytes() const {
  int64_t bytes = 0;
  for (const auto& file : tensors.files) bytes += std::ssize(file->bytes());
  return bytes;
}

}  // namespace miser::shrink
