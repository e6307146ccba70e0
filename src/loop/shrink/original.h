#pragma once

#include <string>

#include "engine/model/gguf_form.h"
#include "engine/text/tokenizer.h"
#include "engine/weights/checkpoint.h"

namespace miser::shrink {

// The model that is to be shrunk. Its matrices stay in their files.
struct Original {
  weights::Checkpoint checkpoint;
  text::Tokenizer tokenizer;
  model::Config config;
  weights::TensorSet tensors;
  model::Parameters parameters;
  model::GgufForm form;

  // Refuses a model that cannot be written as quantised GGUF.
  static Result<Original> open(const std::string& path, const std::string& name);

  int64_t file_bytes() const;
};

}  // namespace miser::shrink
