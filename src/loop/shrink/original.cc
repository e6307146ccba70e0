#include "loop/shrink/original.h"

#include <algorithm>
#include <cmath>

#include "engine/model/generation.h"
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

Status describe(Original& original, model::Fields& fields, const std::string& name) {
  const weights::Checkpoint& checkpoint = original.checkpoint;
  const model::Naming naming = checkpoint.gguf() ? model::Naming::gguf : model::Naming::transformers;
  MISER_ASSIGN(original.parameters, model::find_parameters(original.config, original.tensors, naming));
  for (const auto* matrix : original.parameters.matrices()) MISER_TRY(check_matrix(matrix->tensor));
  const auto rows = static_cast<int>(original.parameters.embedding.tensor.rows);
  const int tokens = original.tokenizer.size();
  if (tokens > rows) return invalid("the tokenizer has {} tokens, but the embedding has only {} rows", tokens, rows);

  model::Description description;
  MISER_TRY(model::read_generation(checkpoint, fields, tokens, description));
  MISER_ASSIGN(original.form, model::GgufForm::describe(checkpoint, original.config, description.generation, name));
  if (checkpoint.gguf()) return {};
  return text::write_text_gguf(checkpoint, rows, description.generation.stop_tokens, original.form.metadata);
}

}  // namespace

Result<Original> Original::open(const std::string& path, const std::string& name) {
  MISER_ASSIGN(const weights::Checkpoint checkpoint, weights::Checkpoint::open(path));
  MISER_ASSIGN(model::Fields fields, model::open_config(checkpoint));
  MISER_ASSIGN(model::Config config, model::read_config(checkpoint, fields));
  if (const Status plain = model::GgufForm::check_writable(config); !plain.ok()) return plain.error().within(path);
  MISER_ASSIGN(text::Tokenizer tokenizer, text::Tokenizer::load(checkpoint));
  MISER_ASSIGN(weights::TensorSet tensors, checkpoint.tensors());
  Original original = {checkpoint, std::move(tokenizer), std::move(config), std::move(tensors)};
  if (const Status status = describe(original, fields, name); !status.ok()) return status.error().within(path);
  return original;
}

int64_t Original::file_bytes() const {
  int64_t bytes = 0;
  for (const auto& file : tensors.files) bytes += std::ssize(file->bytes());
  return bytes;
}

}  // namespace miser::shrink
