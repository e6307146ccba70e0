#include "loop/shrink/matrix.h"

#include <numeric>

#include "engine/weights/blocks.h"

namespace miser::shrink {

Matrix::Matrix(const weights::Tensor& tensor) : Matrix(tensor.rows, tensor.cols) {
  weights::dequantize(tensor.type, tensor.bytes.data(), values_);
  if (tensor.file != nullptr) tensor.file->release(tensor.bytes);
}

double dot(std::span<const float> a, std::span<const float> b) {
  return std::transform_reduce(a.begin(), a.end(), b.begin(), 0.0, std::plus(), std::multiplies<double>());
}

}  // namespace miser::shrink
