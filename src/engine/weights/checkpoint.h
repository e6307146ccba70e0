#pragma once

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

  const std::string& path() const;
  const GgufMetadata* gguf() const;  // nullptr for a folder

  // The path of a file in the folder, or "" if it has none such or this is a GGUF file.
  std::string file(std::string_view name) const;
};

}  // namespace miser::weights
