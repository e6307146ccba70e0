#pragma once

#include <span>

#include "loop/shrink/half_weights.h"

namespace miser::shrink {

// Rounds a model half a layer at a time, in the order of places_of(). It holds only that half's weights, and the
// samples' residuals in the original model and in the rounded one.
class Calibration {
 public:
  struct Options {
    // What the original's matrices run as.
    weights::TensorType teacher = weights::TensorType::q8_0;
    // Lets each writer make up for the errors before it. Without that, every matrix is rounded as if it were the only
    // one.
    bool corrects = true;
  };

  Calibration(const Original& original, const Samples& samples, Options options, const Workshop& workshop);

  Result<HalfWeights> round_half(Place place, std::span<const weights::TensorType> types);
  // After the last half.
  Result<Rounded> round_head(weights::TensorType type) const;

 private:
  Result<std::vector<float>> run_teacher(Place place, const HalfWeights& half);
  Status round_readers(HalfWeights& half, std::span<const weights::TensorType> types) const;
  Status round_writer(Place place, HalfWeights& half, weights::TensorType type) const;
  Matrix normed_moments(std::span<const float> norm) const;
  double damping(int64_t cols) const;

  const Original& original_;
  const Samples& samples_;
  const Options options_;
  const Workshop& workshop_;
  Matrix teacher_;
  Matrix student_;
};

}  // namespace miser::shrink
