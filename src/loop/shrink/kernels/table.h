#pragma once

// Included once for each instruction set. Eigen gets a namespace of its own each time, so the linker cannot mix them.
#define MISER_PASTED(a, b) a##b
#define MISER_EIGEN_OF(isa) MISER_PASTED(Eigen_, isa)
#define Eigen MISER_EIGEN_OF(MISER_ISA)
#define EIGEN_MPL2_ONLY
#define EIGEN_NO_DEBUG
#include <Eigen/Cholesky>

#include "loop/shrink/kernels/group_search.h"

namespace miser::shrink::MISER_ISA {

// Eigen is fastest by columns, and a view read by columns is its transpose.
using Transposed = Eigen::Map<Eigen::MatrixXf, Eigen::Unaligned, Eigen::OuterStride<>>;

inline Transposed transposed(View view) { return {view.data, view.cols, view.rows, Eigen::OuterStride<>(view.stride)}; }

inline void add_transposed_product(View a, View b, View c) {
  transposed(c).noalias() += transposed(b) * transposed(a).transpose();
}

inline bool factorize(View matrix) {
  Transposed mapped = transposed(matrix);
  return Eigen::LLT<Eigen::Ref<Eigen::MatrixXf>, Eigen::Upper>(mapped).info() == Eigen::Success;
}

inline void solve(View lower, View b) {
  transposed(lower).triangularView<Eigen::Upper>().solveInPlace<Eigen::OnTheRight>(transposed(b));
}

inline void solve_transposed(View lower, View b) {
  transposed(lower).transpose().triangularView<Eigen::Lower>().solveInPlace<Eigen::OnTheRight>(transposed(b));
}

// Sums of floats are kept short, and exponents above the range of slow subnormals.
inline constexpr int64_t kFloatTerms = 512;
inline constexpr float kLeastExponent = -60;

template <class Terms>
double long_sum(const Terms& terms) {
  double sum = 0;
  for (int64_t at = 0; at < terms.size(); at += kFloatTerms) {
    sum += terms.segment(at, terms.size() - at < kFloatTerms ? terms.size() - at : kFloatTerms).sum();
  }
  return sum;
}

inline void log_softmax(float* logits, int64_t count) {
  Eigen::Map<Eigen::ArrayXf> row(logits, count);
  row -= row.maxCoeff();
  row -= static_cast<float>(__builtin_log(long_sum(row.max(kLeastExponent).exp())));
}

inline double divergence(const float* reference, const float* other, int64_t count) {
  const Eigen::Map<const Eigen::ArrayXf> p(reference, count), q(other, count);
  return long_sum(p.max(kLeastExponent).exp() * (p - q));
}

const Kernels kKernels = {add_transposed_product, factorize, solve, solve_transposed, search, log_softmax, divergence};

}  // namespace miser::shrink::MISER_ISA
