#pragma once

#include <span>
#include <vector>

#include "loop/shrink/pieces.h"
#include "loop/shrink/rounding.h"

namespace miser::shrink {

// The weights of half a layer while they are worked on. Its matrices are the readers of the normalised residual, and
// last the writer, which adds the inner activations to the residual.
class HalfWeights {
 public:
  static HalfWeights read(const Original& original, Place place);

  std::vector<Matrix> exact;
  std::vector<Rounded> rounded;  // the first so many

  std::span<const float> norm() { return vectors_.norm(half_); }

  // Each multiplies some columns by scales, and divides what produces their inputs, so the outputs stay as they were.
  // Weights that meet large inputs then get more of their group's range (AWQ). `energies` are the inputs' mean squares.
  void balance_writer(std::span<const float> energies, const model::Config& config);
  std::vector<float> balance_readers(std::span<const float> energies);  // returns the scales

  // Views the first `count` matrices as rounded, and the others as exact, to be run as `type`.
  model::LayerParameters parameters(size_t count, weights::TensorType type) const;

 private:
  model::Half half_ = model::Half::attention;
  model::LayerParameters vectors_;
};

}  // namespace miser::shrink
