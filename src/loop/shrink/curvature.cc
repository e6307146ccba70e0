#include "loop/shrink/curvature.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace miser::shrink {
namespace {

// An input that the text left silent still counts for this share of the median one.
constexpr double kSilentShare = 0.01;

std::vector<int> order_columns(const std::vector<float>& energies, int group) {
  std::vector<double> totals(energies.size() / group);
  for (size_t col = 0; col < energies.size(); ++col) totals[col / group] += energies[col];
  std::vector<int> order(energies.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {},
                    [&](int col) { return std::tuple(totals[col / group], col / group, energies[col], col); });
  return order;
}

}  // namespace

Result<Curvature> Curvature::of(const Matrix& moments, int group, double damping, const Algebra& algebra) {
  const int64_t cols = moments.cols();
  std::vector<float> energies(cols);
  for (int64_t col = 0; col < cols; ++col) energies[col] = moments[col][col];
  if (!std::isfinite(mean_square(energies))) return invalid("its activations are not finite");

  Curvature curvature = {order_columns(energies, group), Matrix(cols, cols)};
  std::ranges::nth_element(energies, energies.begin() + cols / 2);
  const double floor = energies[cols / 2] > 0 ? kSilentShare * energies[cols / 2] : 1;
  algebra.in_runs(cols, kMaxGroup, [&](int64_t first, int64_t count) {
    for (int64_t j = 0; j < first + count; ++j) {
      for (int64_t i = std::max(first, j); i < first + count; ++i) {
        const auto [col, row] = std::minmax(curvature.order[i], curvature.order[j]);
        curvature.factor[i][j] =
            i == j ? static_cast<float>(moments[row][col] * (1 + damping) + floor) : moments[row][col];
      }
    }
  });
  if (!algebra.kernels().factorize(curvature.factor.view()))
    return invalid("its activations' moments cannot be factored");
  return curvature;
}

Curvature Curvature::flat(int cols) {
  Curvature curvature = {std::vector<int>(cols), Matrix(cols, cols)};
  for (int col = 0; col < cols; ++col) {
    curvature.order[col] = col;
    curvature.factor[col][col] = 1;
  }
  return curvature;
}

}  // namespace miser::shrink
