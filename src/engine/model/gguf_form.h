#pragma once

#include <string>
#include <vector>

#include "core/base/result.h"
#include "engine/model/config.h"
#include "engine/model/model.h"
#include "engine/model/parameters.h"
#include "engine/weights/gguf.h"

namespace miser::model {

// A tensor under its GGUF name. It has its bytes if they had to be made or reordered, and else views the parameters'.
struct GgufTensor {
  weights::Tensor tensor;
  std::vector<std::byte> storage;
};

// How a model is written as GGUF: the inverse of read_config() and find_parameters().
class GgufForm {
 public:
  // Only the families whose layers are plain, of attention and a feed-forward block, can be written.
  static Status check_writable(const Config& config);

  // A GGUF source keeps its keys, and must outlive this. The tokenizer of a folder is left to the caller.
  static Result<GgufForm> describe(const weights::Checkpoint& source, const Config& config,
                                   const Generation& generation, const std::string& name);

  weights::GgufMetadata metadata;

  // A matrix may be without bytes, for planning a file.
  std::vector<GgufTensor> tensors_of(const LayerParameters& layer, int index, Half half) const;
  std::vector<GgufTensor> tensors_around_layers(const Parameters& parameters) const;

 private:
  Config config_;
  bool pairs_rows_ = false;  // of Q and K
  std::vector<float> rope_divisors_;
};

}  // namespace miser::model
