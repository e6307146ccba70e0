#pragma once

#include <functional>
#include <memory>
#include <variant>

#include "engine/model/layer.h"
#include "loop/shrink/original.h"
#include "loop/shrink/workshop.h"

// One piece of a model at a time, on the engine's kernels. Residuals have a row for each token of their samples.
namespace miser::shrink {

inline constexpr int kMaxSampleTokens = 512;

// The longest sample that the model runs alike from any kind of file.
int sample_tokens(const model::Config& config);

Matrix embed(const weights::Tensor& embedding, const Samples& samples);

// Some rows of the residuals, as the matrices behind a norm see them.
Matrix normalized(const Matrix& residuals, int64_t first, int64_t count, std::span<const float> weight, float epsilon);

struct Place {
  int layer = 0;
  model::Half half = model::Half::attention;
};

// In the order that they run.
std::vector<Place> places_of(const model::Config& config);

class LoadedHalf {
 public:
  static Result<LoadedHalf> load(const Original& original, Place place, const model::LayerParameters& parameters,
                                 const Workshop& workshop);

  // Gets the rows from `first` on: their inner activations, and their residuals after this half.
  using Observer = std::function<void(int64_t first, Matrix& inner, const Matrix& after)>;
  Status observe(const Samples& samples, const Matrix& residuals, const Observer& observer);
  Status advance(const Samples& samples, Matrix& residuals);

 private:
  // Calls ran(first, count) while the buffers hold those rows.
  Status run(const Samples& samples, const Matrix& residuals, const std::function<void(int64_t, int)>& ran);
  Matrix read(compute::Buffer buffer, int rows, int64_t width) const;

  std::unique_ptr<compute::Backend> backend_;
  std::variant<model::AttentionHalf, model::FeedForwardHalf> half_;
  model::LayerBuffers buffers_;
  int inner_width_ = 0;
  std::function<Status()> go_on_;
};

// The final norm and the output head.
class LoadedHead {
 public:
  static constexpr int kMaxRows = 64;

  static Result<LoadedHead> load(const Original& original, const compute::WeightSource& head, const Workshop& workshop);

  Matrix logits(const Matrix& residuals, int64_t first, int count);

 private:
  std::unique_ptr<compute::Backend> backend_;
  compute::Norm norm_;
  compute::Matrix head_{};
  compute::Buffer residual_{};
  compute::Buffer normed_{};
  compute::Buffer logits_{};
  int vocabulary_ = 0;
};

}  // namespace miser::shrink
