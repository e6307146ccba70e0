#include "engine/model/inventory.h"

#include <algorithm>
#include <cmath>

#include "engine/weights/blocks.h"

namespace miser::model {

const weights::Tensor* Inventory::find(const std::string& name) const {
  const auto found = tensors_.find(name);
  return found == tensors_.end() ? nullptr : &found->second;
}

bool Inventory::wants(Presence presence, const std::string& name) const {
  return presence == Presence::as_in_file ? find(name) != nullptr : presence == Presence::yes;
}

compute::WeightSource Inventory::matrix(const std::string& name, int64_t rows, int64_t cols) {
  const weights::Tensor* tensor = take(name, rows, cols);
  return tensor ? compute::WeightSource{*tensor, tensor->type} : compute::WeightSource{};
}

std::vector<float> Inventory::values(const std::string& name, int64_t rows, int64_t cols) {
  const weights::Tensor* tensor = take(name, rows, cols);
  if (!tensor) return {};
  std::vector<float> floats(rows * cols);
  weights::dequantize(tensor->type, tensor->bytes.data(), floats);
  if (!std::ranges::all_of(floats, [](float value) { return std::isfinite(value); })) {
    fail(invalid("tensor {} has values that are not finite", name));
  }
  return floats;
}

void Inventory::fail(Error error) {
  if (status_.ok()) status_ = std::move(error);
}

Status Inventory::close(const std::function<bool(std::string_view name)>& is_unused) {
  for (const auto& [name, tensor] : tensors_) {
    if (taken_.contains(&tensor) || is_unused(name)) continue;
    fail(invalid("tensor {} has no place in the model that the config describes", weights::in_quotes(name)));
  }
  return status_;
}

const weights::Tensor* Inventory::take(const std::string& name, int64_t rows, int64_t cols) {
  const weights::Tensor* tensor = find(name);
  if (!tensor) {
    fail(invalid("tensor {} is missing", name));
  } else if (tensor->rows != rows || tensor->cols != cols) {
    fail(
        invalid("tensor {} is {} x {}, but the config makes it {} x {}", name, tensor->rows, tensor->cols, rows, cols));
  } else {
    taken_.insert(tensor);
    weights_taken_ += rows * cols;
    return tensor;
  }
  return nullptr;
}

compute::WeightSource rows_of(compute::WeightSource matrix, int64_t first, int64_t count) {
  weights::Tensor& tensor = matrix.tensor;
  if (tensor.rows == 0) return matrix;
  const int64_t row_bytes = weights::row_bytes(tensor.type, tensor.cols);
  tensor.bytes = tensor.bytes.subspan(first * row_bytes, count * row_bytes);
  tensor.rows = count;
  return matrix;
}

}  // namespace miser::model
