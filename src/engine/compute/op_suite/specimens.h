#pragma once

#include <deque>
#include <optional>
#include <random>
#include <vector>

#include "engine/compute/backend.h"

namespace miser::compute {

using Floats = std::vector<float>;
using Rows = std::vector<Floats>;

// Made-up operands. Each instance makes the same ones.
class Specimens {
 public:
  Floats normal(size_t count, float deviation = 1);
  Rows normal_rows(int rows, int width);

  // Random bytes, or `fill` throughout, but for scales that keep the weights moderate. It lives as long as this does.
  WeightSource matrix(weights::TensorType type, int rows, int cols, std::optional<uint8_t> fill = {});

  // Activations that 8 bits hold exactly, so that only float rounding is left. `cols` is a multiple of 32.
  Rows exact_inputs(int rows, int cols);

 protected:
  std::mt19937 random_{1};

 private:
  std::deque<std::vector<std::byte>> storage_;
};

// The largest error of a row, as a share of its length. NaN if there is one.
double worst_row_error(const Rows& found, const Rows& expected);

}  // namespace miser::compute
