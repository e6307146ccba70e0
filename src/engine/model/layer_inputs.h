#pragma once

#include "engine/model/layer.h"

// Gemma 4's input of each token to each layer.
namespace miser::model {

// Makes them all, from a table and from the embedded tokens in the residual.
struct LayerInputs {
  compute::Matrix table{};
  float table_scale = 1;
  compute::Matrix projection{};
  compute::Norm norm;
  compute::Buffer projected;  // is left to the caller

  static Result<LayerInputs> load(const Loader& loader, const LayerInputParameters& parameters);
  void run(compute::Backend& backend, const LayerBuffers& buffers) const;
};

// Adds one layer's to the residual, as far as the residual lets it in.
struct LayerInput {
  compute::Matrix gate{};
  compute::Activation activation{};
  Writer output;
  int first_column = 0;
  int width = 0;

  static Result<LayerInput> load(const Loader& loader, int layer, const LayerParameters& parameters);
  void run(compute::Backend& backend, const LayerBuffers& buffers) const;
};

}  // namespace miser::model
