#pragma once

#include <optional>
#include <span>
#include <vector>

#include "core/api/step.h"
#include "core/base/result.h"
#include "engine/compute/backend.h"
#include "engine/model/config.h"
#include "engine/model/layer.h"
#include "engine/model/parameters.h"

namespace miser::model {

// The transformer that every family configures.
class Decoder {
 public:
  explicit Decoder(compute::Backend& backend) : backend_(backend) {}

  Status load(const Config& config, const Parameters& parameters);
  // After load(). `limits` has a page group for each layer's window.
  Status create_state(const Config& config, const api::ExecutorLimits& limits, compute::KvType kv);

  // Enqueues the ops of one step, from its tokens to its samples.
  void forward(int vocabulary);

  compute::Buffer logits() const { return logits_; }

 private:
  struct Layer {
    AttentionHalf attention;
    FeedForwardHalf feed_forward;
  };

  compute::Backend& backend_;
  compute::Matrix embedding_{};
  std::vector<Layer> layers_;
  compute::Norm final_norm_;
  compute::Matrix head_{};
  int head_rows_ = 0;

  LayerBuffers buffers_;
  compute::Buffer logits_{};  // [head rows], for output rows only
};

}  // namespace miser::model
