#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "engine/weights/tensor.h"
#include "loop/shrink/kernels/kernels.h"

namespace miser::shrink {

// Row-major floats, zero at first.
class Matrix {
 public:
  Matrix() = default;
  Matrix(int64_t rows, int64_t cols) : rows_(rows), cols_(cols), values_(rows * cols) {}
  explicit Matrix(const weights::Tensor& tensor);

  int64_t rows() const { return rows_; }
  int64_t cols() const { return cols_; }
  std::span<float> values() { return values_; }
  std::span<const float> values() const { return values_; }
  std::span<float> operator[](int64_t row) { return values().subspan(row * cols_, cols_); }
  std::span<const float> operator[](int64_t row) const { return values().subspan(row * cols_, cols_); }

  // For a kernel, which knows what it may write to.
  View view(int64_t row, int64_t col, int64_t rows, int64_t cols) const {
    return {const_cast<float*>(values_.data()) + row * cols_ + col, rows, cols, cols_};
  }
  View view() const { return view(0, 0, rows_, cols_); }

  weights::Tensor tensor() const { return {"", weights::TensorType::f32, rows_, cols_, std::as_bytes(values())}; }

 private:
  int64_t rows_ = 0;
  int64_t cols_ = 0;
  std::vector<float> values_;
};

double dot(std::span<const float> a, std::span<const float> b);

inline double mean_square(std::span<const float> values) {
  return dot(values, values) / static_cast<double>(values.size());
}

inline void scale(std::span<float> values, double factor) {
  for (float& value : values) value *= static_cast<float>(factor);
}

}  // namespace miser::shrink
