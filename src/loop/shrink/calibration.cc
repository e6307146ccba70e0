#include "loop/shrink/calibration.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "loop/shrink/grids.h"

namespace miser::shrink {
namespace {

using weights::TensorType;

constexpr double kLeastDamping = 0.01;
constexpr double kDampingPerColumn = 0.5;  // for each token, since fewer tokens show more correlations by chance
// A head that is also the embedding is read a row at a time, where errors cannot cancel.
constexpr double kTiedDamping = 0.05;
constexpr int64_t kSolvedColumns = 192;

// The next norm divides by the residual's size, so an error counts relative to that.
double importance_of(std::span<const float> residual) { return 1 / std::sqrt(mean_square(residual) + 1e-12); }

// `folds` are the moments of the inputs with the outputs' misses, over two halves of the text. This adds the change of
// weights that predicts the misses best, times the share of it on which the halves agree: the rest is noise.
void add_correction(std::array<Matrix, 2>& folds, const Curvature& curvature, const Algebra& algebra, Matrix& weights) {
  const auto solve = [&](auto kernel, Matrix& sides) {
    algebra.in_runs(sides.cols(), kSolvedColumns, [&](int64_t first, int64_t count) {
      kernel(curvature.factor.view(), sides.view(0, first, sides.rows(), count));
    });
  };
  for (Matrix& fold : folds) {
    Matrix ordered(fold.rows(), fold.cols());
    for (int64_t k = 0; k < fold.rows(); ++k) std::ranges::copy(fold[curvature.order[k]], ordered[k].begin());
    fold = std::move(ordered);
    solve(algebra.kernels().solve, fold);
  }
  auto& [change, other] = folds;
  const double agreed = 4 * dot(change.values(), other.values());
  std::ranges::transform(change.values(), other.values(), change.values().begin(), std::plus());
  if (agreed <= 0) return;
  const auto share = static_cast<float>(agreed / dot(change.values(), change.values()));
  solve(algebra.kernels().solve_transposed, change);
  algebra.in_runs(weights.rows(), kMaxGroup, [&](int64_t first, int64_t count) {
    for (int64_t k = 0; k < change.rows(); ++k) {
      for (int64_t row = first; row < first + count; ++row) weights[row][curvature.order[k]] += share * change[k][row];
    }
  });
}

}  // namespace

Calibration::Calibration(const Original& original, const Samples& samples, Options options, const Workshop& workshop)
    : original_(original),
      samples_(samples),
      options_(options),
      workshop_(workshop),
      teacher_(embed(original.parameters.embedding.tensor, samples)),
      student_(teacher_) {}

Result<HalfWeights> Calibration::round_half(Place place, std::span<const TensorType> types) {
  HalfWeights half = HalfWeights::read(original_, place);
  MISER_ASSIGN(const std::vector<float> energies, run_teacher(place, half));
  if (!std::isfinite(mean_square(teacher_.values())))
    return invalid("the activations of layer {} are not finite", place.layer);
  half.balance_writer(energies, original_.config);
  MISER_TRY(round_readers(half, types.first(types.size() - 1)));
  MISER_TRY(round_writer(place, half, types.back()));
  if (!options_.corrects) {
    student_ = teacher_;
    return half;
  }
  MISER_ASSIGN(auto loaded, LoadedHalf::load(original_, place, half.parameters(types.size(), {}), workshop_));
  MISER_TRY(loaded.advance(samples_, student_));
  return half;
}

Result<Rounded> Calibration::round_head(TensorType type) const {
  const model::Parameters& parameters = original_.parameters;
  const double added = damping(student_.cols()) + (parameters.own_head ? 0 : kTiedDamping);
  MISER_ASSIGN(const Curvature curvature,
               Curvature::of(normed_moments(parameters.final_norm), grids_of(type).group, added, workshop_.algebra));
  return round_matrix(parameters.head().tensor, type, curvature, workshop_.algebra);
}

// Returns the energies of the inner activations.
Result<std::vector<float>> Calibration::run_teacher(Place place, const HalfWeights& half) {
  MISER_ASSIGN(auto loaded, LoadedHalf::load(original_, place, half.parameters(0, options_.teacher), workshop_));
  std::vector<float> energies(half.exact.back().cols());
  const auto add = [&](int64_t first, Matrix& inner, const Matrix& after) {
    for (int64_t row = 0; row < inner.rows(); ++row) {
      const std::span<float> values = inner[row];
      scale(values, importance_of(after[row]));
      for (size_t col = 0; col < values.size(); ++col) energies[col] += values[col] * values[col];
    }
    std::ranges::copy(after.values(), teacher_[first].begin());
  };
  MISER_TRY(loaded.observe(samples_, teacher_, add));
  return energies;
}

Status Calibration::round_readers(HalfWeights& half, std::span<const TensorType> types) const {
  const Algebra& algebra = workshop_.algebra;
  Matrix moments = normed_moments(half.norm());
  const int64_t cols = moments.cols();
  // Of an input's energy, only the part that no later column can make up for matters.
  MISER_ASSIGN(const Curvature unscaled, Curvature::of(moments, kMaxGroup, damping(cols), algebra));
  std::vector<float> energies(cols);
  for (int64_t k = 0; k < cols; ++k) energies[unscaled.order[k]] = unscaled.factor[k][k] * unscaled.factor[k][k];
  const std::vector<float> scales = half.balance_readers(energies);
  for (int64_t row = 0; row < cols; ++row) {
    for (int64_t col = 0; col <= row; ++col) moments[row][col] /= scales[row] * scales[col];
  }
  std::map<int, Curvature> by_group;
  for (size_t i = 0; i < types.size(); ++i) {
    const int group = grids_of(types[i]).group;
    if (!by_group.contains(group)) {
      MISER_ASSIGN(by_group[group], Curvature::of(moments, group, damping(cols), algebra));
    }
    half.rounded.push_back(round_matrix(half.exact[i].tensor(), types[i], by_group[group], algebra));
  }
  return {};
}

Status Calibration::round_writer(Place place, HalfWeights& half, TensorType type) const {
  const Algebra& algebra = workshop_.algebra;
  Matrix& writer = half.exact.back();
  Matrix moments(writer.cols(), writer.cols());
  std::array<Matrix, 2> folds;
  if (options_.corrects) folds.fill(Matrix(writer.cols(), writer.rows()));
  MISER_ASSIGN(auto loaded,
               LoadedHalf::load(original_, place, half.parameters(half.rounded.size(), options_.teacher), workshop_));
  size_t step = 0;
  const auto add = [&](int64_t first, Matrix& inner, const Matrix& after) {
    Matrix misses(after.rows(), after.cols());
    for (int64_t row = 0; row < after.rows(); ++row) {
      const double importance = importance_of(teacher_[first + row]);
      std::ranges::transform(teacher_[first + row], after[row], misses[row].begin(), std::minus());
      scale(misses[row], importance);
      scale(inner[row], importance);
    }
    algebra.add_moments(inner, moments);
    if (options_.corrects) algebra.add_moments(inner, misses, folds[step++ % 2]);
  };
  MISER_TRY(loaded.observe(samples_, student_, add));
  MISER_ASSIGN(const Curvature curvature,
               Curvature::of(moments, grids_of(type).group, damping(writer.cols()), algebra));
  if (options_.corrects) add_correction(folds, curvature, algebra, writer);
  half.rounded.push_back(round_matrix(writer.tensor(), type, curvature, algebra));
  return {};
}

Matrix Calibration::normed_moments(std::span<const float> norm) const {
  Matrix moments(student_.cols(), student_.cols());
  for (int64_t first = 0; first < student_.rows(); first += kMaxSampleTokens) {
    const int64_t count = std::min<int64_t>(kMaxSampleTokens, student_.rows() - first);
    workshop_.algebra.add_moments(normalized(student_, first, count, norm, original_.config.norm_epsilon), moments);
  }
  return moments;
}

double Calibration::damping(int64_t cols) const {
  return kLeastDamping + kDampingPerColumn * static_cast<double>(cols) / static_cast<double>(student_.rows());
}

}  // namespace miser::shrink
