#pragma once

#include <array>
#include <optional>
#include <string>
#include <vector>

#include "core/base/result.h"
#include "engine/compute/backend.h"
#include "engine/model/config.h"
#include "engine/weights/tensor.h"

namespace miser::model {

// Each half of a layer normalises the residual, makes inner activations of it, and adds a projection of those.
enum class Half { attention, feed_forward };
inline constexpr std::array kHalves = {Half::attention, Half::feed_forward};

// A vector that the model does not have is empty.
struct LayerParameters {
  std::vector<float> attention_norm;
  std::array<compute::WeightSource, 3> qkv;
  std::vector<float> qkv_bias;
  std::vector<float> query_norm;
  std::vector<float> key_norm;
  compute::WeightSource attention_output;
  std::vector<float> attention_output_bias;
  std::vector<float> feed_forward_norm;
  compute::WeightSource gate;
  compute::WeightSource up;
  compute::WeightSource down;

  std::vector<float>& norm(Half half) { return half == Half::attention ? attention_norm : feed_forward_norm; }
  // Those that read the normalised residual, and last the one that adds to the residual.
  std::vector<compute::WeightSource*> matrices(Half half);
};

// A checkpoint's tensors by their role, checked against its config. Matrices are views into a TensorSet.
struct Parameters {
  compute::WeightSource embedding;
  std::vector<LayerParameters> layers;
  std::vector<float> final_norm;
  std::optional<compute::WeightSource> own_head;  // none if it is tied to the embedding
  std::vector<float> rope_frequencies;
  int64_t count = 0;
  std::vector<std::string> notes;

  compute::WeightSource& head() { return own_head ? *own_head : embedding; }
  const compute::WeightSource& head() const { return own_head ? *own_head : embedding; }

  std::vector<compute::WeightSource*> matrices();  // each once
};

enum class Naming { transformers, gguf };

// The parts of tensors' names: a layer's are LAYER.INDEX.ROLE.weight and LAYER.INDEX.ROLE.bias.
struct Names {
  std::string embedding, final_norm, head, layer;
  std::string attention_norm, query, key, value, query_norm, key_norm, attention_output;
  std::string feed_forward_norm, gate, up, down;
};

Names names_in(Naming naming);

// Each matrix is left in its stored type. Fails if a tensor is missing, misshapen or left over.
Result<Parameters> find_parameters(const Config& config, const weights::TensorSet& tensors, Naming naming);

}  // namespace miser::model
