#pragma once

#include <functional>
#include <set>
#include <string>
#include <vector>

#include "engine/compute/backend.h"
#include "engine/model/config.h"
#include "engine/weights/tensor.h"

namespace miser::model {

// Hands out a checkpoint's tensors if they have the expected shapes, and keeps the first problem.
class Inventory {
 public:
  explicit Inventory(const weights::TensorSet& tensors) : tensors_(tensors.by_name) {}

  const weights::Tensor* find(const std::string& name) const;
  bool wants(Presence presence, const std::string& name) const;

  // Both are empty after a problem.
  compute::WeightSource matrix(const std::string& name, int64_t rows, int64_t cols);
  std::vector<float> values(const std::string& name, int64_t rows, int64_t cols);
  std::vector<float> vector(const std::string& name, int64_t size) { return values(name, 1, size); }

  void pass_over(const std::string& name) { taken_.insert(find(name)); }
  void fail(Error error);
  const Status& status() const { return status_; }
  int64_t weights_taken() const { return weights_taken_; }

  // Fails too if a tensor is left over, unless it `is_unused`.
  Status close(const std::function<bool(std::string_view name)>& is_unused);

 private:
  const weights::Tensor* take(const std::string& name, int64_t rows, int64_t cols);

  const decltype(weights::TensorSet::by_name)& tensors_;
  std::set<const weights::Tensor*> taken_;
  int64_t weights_taken_ = 0;
  Status status_;
};

// A view of some rows; empty if the matrix is.
compute::WeightSource rows_of(compute::WeightSource matrix, int64_t first, int64_t count);

}  // namespace miser::model
