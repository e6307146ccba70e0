#pragma once

#include <string>

#include "engine/model/network.h"
#include "engine/text/tokenizer.h"
#include "engine/weights/checkpoint.h"

namespace miser::shrink {

// An MTP layer is not calibrated, so it keeps more bits.
inline constexpr weights::TensorType kDraftLayerType = weights::TensorType::q8_0;

inline constexpr int kMaxSampleTokens = 512;

// The model that is to be shrunk. Its matrices stay in their files.
struct Original {
  weights::Checkpoint checkpoint;
  text::Tokenizer tokenizer;
  weights::TensorSet tensors;
  model::Network network;
  int vocabulary = 0;  // the tokenizer's tokens that have a row

  // What its GGUF form has besides the blocks' tensors, and how that form pairs the dimensions of RoPE.
  weights::GgufMetadata metadata;
  std::vector<std::pair<std::string, std::vector<float>>> rope_tensors;
  compute::Rope::Pairs gguf_pairs = compute::Rope::Pairs::halves;

  // Refuses a model that cannot be written as quantised GGUF.
  static Result<Original> open(const std::string& path, const std::string& name);

  int64_t file_bytes() const;
  // The longest sample that the model runs alike from any kind of file.
  int sample_tokens() const;
};

}  // namespace miser::shrink
