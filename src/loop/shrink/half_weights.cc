#include "loop/shrink/half_weights.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace miser::shrink {
namespace {

constexpr double kMaxScale = 8;

// A group's loss is about (sum of energy / scale^2) * (sum of size * scale^2), where a column's size is its mean
// square. That is least for scale^4 = energy / size. But the largest weight sets the step, so these lean towards equal
// sizes.
constexpr double kEnergyExponent = 0.2;
constexpr double kSizeExponent = 0.3;

// Each row has scales of its own, so each counts the same.
std::vector<float> column_sizes(std::span<const Matrix> matrices) {
  std::vector<float> sizes(matrices.front().cols());
  for (const Matrix& matrix : matrices) {
    for (int64_t row = 0; row < matrix.rows(); ++row) {
      const std::span<const float> values = matrix[row];
      const auto share = static_cast<float>(1 / (mean_square(values) + 1e-30));
      for (size_t col = 0; col < sizes.size(); ++col) sizes[col] += values[col] * values[col] * share;
    }
  }
  return sizes;
}

std::vector<float> balancing_scales(std::span<const float> energies, std::span<const float> sizes) {
  std::vector<float> scales(sizes.size());
  for (size_t col = 0; col < scales.size(); ++col) {
    scales[col] = static_cast<float>(std::pow(energies[col] + 1e-30, kEnergyExponent) /
                                     std::pow(sizes[col] + 1e-30, kSizeExponent));
  }
  std::vector<float> sorted = scales;
  std::ranges::sort(sorted);
  const double median = sorted[sorted.size() / 2];
  for (float& factor : scales) factor = static_cast<float>(std::clamp(factor / median, 1 / kMaxScale, kMaxScale));
  return scales;
}

}  // namespace

HalfWeights HalfWeights::read(const Original& original, Place place) {
  HalfWeights half;
  half.half_ = place.half;
  half.vectors_ = original.parameters.layers[place.layer];
  for (const compute::WeightSource* matrix : half.vectors_.matrices(place.half)) {
    half.exact.emplace_back(matrix->tensor);
  }
  return half;
}

void HalfWeights::balance_writer(std::span<const float> energies, const model::Config& config) {
  // The inner activations are linear in the last reader's outputs. Query heads that share a value head share its
  // scales.
  Matrix& writer = exact.back();
  Matrix& producer = exact[exact.size() - 2];
  const int64_t sharers = writer.cols() / producer.rows();
  const int head_size = config.layers.front().head_size;
  const auto producer_of = [&](int64_t col) { return col / head_size / sharers * head_size + col % head_size; };
  const std::vector<float> sizes = column_sizes({&writer, 1});
  std::vector<float> pooled_energies(producer.rows());
  std::vector<float> pooled_sizes(producer.rows());
  for (int64_t col = 0; col < writer.cols(); ++col) {
    pooled_energies[producer_of(col)] += energies[col];
    pooled_sizes[producer_of(col)] += sizes[col];
  }
  const std::vector<float> scales = balancing_scales(pooled_energies, pooled_sizes);

  std::vector<float> by_column(writer.cols());
  for (int64_t col = 0; col < writer.cols(); ++col) by_column[col] = scales[producer_of(col)];
  for (int64_t row = 0; row < writer.rows(); ++row) {
    std::ranges::transform(writer[row], by_column, writer[row].begin(), std::multiplies());
  }
  for (int64_t row = 0; row < producer.rows(); ++row) scale(producer[row], 1 / scales[row]);
  if (half_ == model::Half::attention && !vectors_.qkv_bias.empty()) {
    const std::span<float> bias = std::span(vectors_.qkv_bias).last(scales.size());
    std::ranges::transform(bias, scales, bias.begin(), std::divides());
  }
}

std::vector<float> HalfWeights::balance_readers(std::span<const float> energies) {
  const std::span<Matrix> readers(exact.data(), exact.size() - 1);
  std::vector<float> scales = balancing_scales(energies, column_sizes(readers));
  for (Matrix& reader : readers) {
    for (int64_t row = 0; row < reader.rows(); ++row) {
      std::ranges::transform(reader[row], scales, reader[row].begin(), std::multiplies());
    }
  }
  std::vector<float>& weight = vectors_.norm(half_);
  std::ranges::transform(weight, scales, weight.begin(), std::divides());
  return scales;
}

model::LayerParameters HalfWeights::parameters(size_t count, weights::TensorType type) const {
  model::LayerParameters parameters = vectors_;
  const std::vector<compute::WeightSource*> matrices = parameters.matrices(half_);
  for (size_t i = 0; i < matrices.size(); ++i) {
    *matrices[i] = i < count ? compute::WeightSource{rounded[i].tensor(), rounded[i].type}
                             : compute::WeightSource{exact[i].tensor(), type};
  }
  return parameters;
}

}  // namespace miser::shrink
