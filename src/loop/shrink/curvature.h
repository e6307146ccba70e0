#pragma once

#include <vector>

#include "core/base/result.h"
#include "loop/shrink/algebra.h"

namespace miser::shrink {

// How errors in a matrix's columns add up in its outputs: the factored second moments of its inputs.
struct Curvature {
  // The columns, from the least to the most important. Each group that shares a scale stays together.
  std::vector<int> order;
  // In that order, and lower triangular. A row's squared error is |errors * factor|^2.
  Matrix factor;

  // `moments` is a lower triangle. Its diagonal is raised by the share `damping`, so that the rounding does not rely on
  // correlations that only the calibration text has.
  static Result<Curvature> of(const Matrix& moments, int group, double damping, const Algebra& algebra);

  // Every column counts the same, and none can make up for another.
  static Curvature flat(int cols);
};

}  // namespace miser::shrink
