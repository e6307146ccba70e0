#pragma once

#include <optional>
#include <span>
#include <vector>

#include "core/api/step.h"
#include "core/base/result.h"
#include "engine/compute/backend.h"
#include "engine/model/config.h"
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
    compute::Norm attention_norm;
    compute::Matrix qkv{};
    std::optional<compute::Vector> qkv_bias;
    compute::Attention attention;
    compute::Matrix attention_output{};
    std::optional<compute::Vector> attention_output_bias;
    compute::Norm feed_forward_norm;
    compute::Matrix gate_and_up{};
    compute::Matrix down{};
  };

  Result<Layer> load_layer(const Config& config, const LayerParameters& parameters);

  compute::Backend& backend_;
  compute::Matrix embedding_{};
  std::vector<Layer> layers_;
  compute::Norm final_norm_;
  compute::Matrix head_{};
  int head_rows_ = 0;

  compute::Buffer residual_{};  // [width]
  compute::Buffer normed_{};    // [width]
  compute::Buffer qkv_{};       // [query heads | key heads | value heads]
  compute::Buffer attended_{};  // [query heads]
  compute::Buffer inner_{};     // [inner width]
  compute::Buffer logits_{};    // [head rows], for output rows only
};

}  // namespace miser::model
