#include "engine/model/layer_inputs.h"

#include <cmath>
#include <numbers>

namespace miser::model {

void LayerInputs::run(compute::Backend& backend, const LayerBuffers& buffers) const {
  backend.embed(table, *buffers.layer_inputs);
  backend.scale(*buffers.layer_inputs, table_scale);
  backend.linear(buffers.residual, projection, std::nullopt, projected);
  backend.rms_norm(projected, norm, projected);
  backend.add(projected, std::nullopt, *buffers.layer_inputs);
}

void LayerInput::run(compute::Backend& backend, const LayerBuffers& buffers) const {
  const compute::Buffer inner = buffers.inner.first(width);
  backend.linear(buffers.residual, gate, std::nullopt, inner);
  backend.gate(inner, activation, buffers.layer_inputs->columns(first_column, width), inner);
  output.add(backend, buffers, inner, buffers.residual);
}

// The inputs are (table * sqrt(their width) + norm(projection / sqrt(width))) / sqrt(2). A scale before a norm only
// changes its epsilon.
Result<LayerInputs> LayerInputs::load(const Loader& loader, const LayerInputParameters& parameters) {
  std::vector<float> weight = parameters.norm;
  for (float& value : weight) value /= std::numbers::sqrt2_v<float>;
  LayerInputs inputs = {.table_scale = static_cast<float>(std::sqrt(loader.config.layer_input_width / 2.0)),
                        .norm = loader.norm(weight)};
  inputs.norm.epsilon *= static_cast<float>(loader.config.width);
  MISER_ASSIGN(inputs.table, loader.backend.load_matrix({&parameters.table, 1}));
  MISER_ASSIGN(inputs.projection, loader.backend.load_matrix({&parameters.projection, 1}));
  return inputs;
}

Result<LayerInput> LayerInput::load(const Loader& loader, int layer, const LayerParameters& parameters) {
  const int width = loader.config.layer_input_width;
  LayerInput input = {.activation = loader.config.activation, .first_column = layer * width, .width = width};
  MISER_ASSIGN(input.gate, loader.backend.load_matrix({&parameters.input_gate, 1}));
  MISER_ASSIGN(input.output, Writer::load(loader, parameters.input_output, parameters.input_post_norm));
  return input;
}

}  // namespace miser::model
