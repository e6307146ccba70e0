#pragma once

#include <string>
#include <vector>

#include "core/base/json.h"

namespace miser::measure {

// A request of the Open Inference Protocol, with binary tensors both ways.
struct TensorBody {
  std::string bytes;
  size_t header_length = 0;
  std::string shapes;  // in words
};

// With made-up inputs that fit a model's metadata. `shapes` are as for --shape.
Result<TensorBody> tensor_body(const Json& metadata, const std::vector<std::string>& shapes);

}  // namespace miser::measure
