#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "core/base/file.h"
#include "engine/weights/gguf.h"
#include "engine/weights/tensor.h"

namespace miser::weights {

// What a tensor adds to a file, with its padding.
int64_t gguf_bytes(TensorType type, int64_t rows, int64_t cols);

// Where everything lies in a GGUF file of version 3, so that its tensors can be written one by one, in any order.
class GgufWriter {
 public:
  // Only the tensors' names, types and shapes count. One with a single row is a vector.
  GgufWriter(const GgufMetadata& metadata, std::span<const Tensor> tensors);

  int64_t file_bytes() const { return file_bytes_; }

  Status write(const Tensor& tensor, base::NewFile& file);
  // After every tensor. Until then nothing takes the file for a GGUF file.
  Status finish(base::NewFile& file) const;

 private:
  struct Place {
    int64_t offset = 0;  // from the header's end
    int64_t bytes = 0;
  };

  std::string header_;
  std::map<std::string, Place> unwritten_;
  int64_t file_bytes_ = 0;
};

}  // namespace miser::weights
