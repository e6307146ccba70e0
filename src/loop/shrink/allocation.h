#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "engine/weights/tensor.h"

// Spending bytes where they remove the most divergence.
namespace miser::shrink {

struct Choice {
  weights::TensorType type{};
  int64_t bytes = 0;
  double kl = 0;  // that rounding this one matrix so is expected to add
};

using Menu = std::vector<Choice>;  // for one matrix, from the fewest bytes up

struct Allocation {
  std::vector<weights::TensorType> types;  // one from each menu
  int64_t bytes = 0;
  double kl = 0;
};

// From the fewest bits up.
std::vector<weights::TensorType> types_for_width(int64_t cols);

// Starts from the smallest choices, and takes the most rewarding step that fits `most_bytes` until the expected
// divergence is down to `enough_kl`.
Allocation allocate(std::span<const Menu> menus, int64_t most_bytes, double enough_kl);

}  // namespace miser::shrink
