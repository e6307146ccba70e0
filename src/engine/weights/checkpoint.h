#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "core/base/result.h"
#include "engine/weights/gguf.h"
#include "engine/weights/tensor.h"

namespace miser::weights {

// A model on disk: a Hugging Face folder, or a GGUF file (the first, if it is split).
class Checkpoint {
 public:
  // Reads no tensors, so a folder without weights and a vocabulary-only GGUF file open too.
  static Result<Checkpoint> open(const std::string& path);

  const std::string& path() const { return path_; }
  const GgufMetadata* gguf() const { return gguf_ ? &gguf_->metadata() : nullptr; }  // nullptr for a folder

  // The path of a file in the folder, or "" if it has none such or this is a GGUF file.
  std::string file(std::string_view name) const;

  // Maps every file of weights and checks where each tensor lies. The set may outlive the checkpoint.
  Result<TensorSet> tensors() const;

 private:
  std::string path_;
  std::optional<GgufFile> gguf_;
};

}  // namespace miser::weights
