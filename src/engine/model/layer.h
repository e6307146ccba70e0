#pragma once

#include <optional>

#include "core/base/result.h"
#include "engine/compute/backend.h"
#include "engine/model/config.h"
#include "engine/model/parameters.h"

// The two halves of a decoder's layer, on a back end. Each run() enqueues ops that add to the residual.
namespace miser::model {

struct LayerBuffers {
  compute::Buffer residual{};  // [width]
  compute::Buffer normed{};    // [width]
  compute::Buffer qkv{};       // [query heads | key heads | value heads]
  compute::Buffer attended{};  // [query heads]
  compute::Buffer inner{};     // [inner width]

  static Result<LayerBuffers> create(compute::Backend& backend, const Config& config, int rows);
};

struct AttentionHalf {
  compute::Norm norm;
  compute::Matrix qkv{};
  std::optional<compute::Vector> qkv_bias;
  compute::Attention attention;  // its cache is left to the caller
  compute::Matrix output{};
  std::optional<compute::Vector> output_bias;

  static Result<AttentionHalf> load(compute::Backend& backend, const Config& config, const LayerConfig& layer,
                                    const compute::Rope& rope, const LayerParameters& parameters);
  // The last layer goes on with only the rows that are sampled.
  void run(compute::Backend& backend, const LayerBuffers& buffers, bool is_last) const;
};

struct FeedForwardHalf {
  compute::Norm norm;
  compute::Matrix gate_and_up{};
  compute::Matrix down{};

  static Result<FeedForwardHalf> load(compute::Backend& backend, const Config& config,
                                      const LayerParameters& parameters);
  void run(compute::Backend& backend, const LayerBuffers& buffers) const;
};

}  // namespace miser::model
