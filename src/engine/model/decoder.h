#pragma once

#include <optional>
#include <variant>
#include <vector>

#include "core/api/step.h"
#include "core/base/result.h"
#include "engine/compute/backend.h"
#include "engine/model/config.h"
#include "engine/model/experts.h"
#include "engine/model/layer_inputs.h"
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
    std::variant<AttentionHalf, RecurrentHalf> first;
    std::variant<FeedForwardHalf, ExpertsHalf, SideBySideHalf> second;
    std::optional<LayerInput> input;
    float scale = 1;
  };

  Status load_layer(const Loader& loader, int index, const LayerParameters& parameters);

  compute::Backend& backend_;
  compute::Matrix embedding_{};
  float embedding_scale_ = 1;
  std::optional<LayerInputs> layer_inputs_;
  std::vector<Layer> layers_;
  size_t last_storing_ = 0;  // the layers after it work only on rows that are sampled
  compute::Norm final_norm_;
  compute::Matrix head_{};
  int head_rows_ = 0;
  float logit_cap_ = 0;

  LayerBuffers buffers_;
  compute::Buffer logits_{};  // [head rows], for output rows only
};

}  // namespace miser::model
