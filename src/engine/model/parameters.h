#pragma once

#include <optional>
#include <string>
#include <vector>

#include "core/base/result.h"
#include "engine/model/layer_parameters.h"

namespace miser::model {

// What each layer's own input is made from.
struct LayerInputParameters {
  compute::WeightSource table;
  compute::WeightSource projection;
  std::vector<float> norm;
};

// A checkpoint's tensors by their role, checked against its config. Matrices are views into a TensorSet.
struct Parameters {
  compute::WeightSource embedding;
  std::optional<LayerInputParameters> layer_inputs;
  std::vector<LayerParameters> layers;
  std::vector<float> final_norm;
  std::optional<compute::WeightSource> own_head;  // none if it is tied to the embedding
  std::vector<float> rope_frequencies;            // of the global kind
  int64_t count = 0;
  std::vector<std::string> notes;

  compute::WeightSource& head() { return own_head ? *own_head : embedding; }
  const compute::WeightSource& head() const { return own_head ? *own_head : embedding; }

  std::vector<compute::WeightSource*> matrices();  // each once, as LayerParameters lists them
};

// Each matrix is left in its stored type. Fails if a tensor is missing, misshapen or left over.
Result<Parameters> find_parameters(const Config& config, const weights::TensorSet& tensors, Naming naming);

}  // namespace miser::model
