#include "engine/compute/op_suite/specimens.h"

#include <array>
#include <cmath>
#include <cstring>

#include "core/base/half.h"

namespace miser::compute {

Floats Specimens::normal(size_t count, float deviation) {
  std::normal_distribution<float> distribution(0, deviation);
  Floats values(count);
  for (float& value : values) value = distribution(random_);
  return values;
}

Rows Specimens::normal_rows(int rows, int width) {
  Rows values(rows);
  for (Floats& row : values) row = normal(width);
  return values;
}

WeightSource Specimens::matrix(weights::TensorType type, int rows, int cols, std::optional<uint8_t> fill) {
  using enum weights::TensorType;
  const weights::TypeFacts& facts = weights::facts(type);
  std::vector<std::byte>& bytes = storage_.emplace_back(rows * weights::row_bytes(type, cols));
  for (std::byte& byte : bytes) byte = static_cast<std::byte>(fill.value_or(random_()));
  for (size_t at = 0; at < bytes.size(); at += facts.block_bytes) {
    const Floats scales = normal(2, facts.block_weights == 256 ? 0.001F : 0.02F);
    const std::array halves = {base::float_to_f16(scales[0]), base::float_to_f16(scales[1])};
    const auto* const whole = reinterpret_cast<const std::byte*>(scales.data());
    if (type == f32 || type == bf16) {
      std::memcpy(&bytes[at], whole + 4 - facts.block_bytes, facts.block_bytes);
    } else if (type == q6_k || type == q3_k) {
      std::memcpy(&bytes[at + facts.block_bytes - 2], halves.data(), 2);
    } else {
      const bool affine = type == q4_1 || type == q5_1 || type == q4_k || type == q5_k;
      std::memcpy(&bytes[at], halves.data(), affine ? 4 : 2);
    }
  }
  return {{"specimen", type, rows, cols, bytes}, type};
}

Rows Specimens::exact_inputs(int rows, int cols) {
  Rows inputs(rows, Floats(cols));
  for (Floats& row : inputs) {
    for (int block = 0; block < cols; block += 32) {
      const float scale = std::ldexp(1.0F, static_cast<int>(random_() % 4) - 9);
      for (int i = block; i < block + 32; ++i) row[i] = scale * (static_cast<float>(random_() % 127) - 63);
      const size_t peak = block + random_() % 32;
      row[peak] = scale * (random_() % 2 == 0 ? 127.0F : -127.0F);
      row[peak ^ 1] = 0;
    }
  }
  return inputs;
}

double worst_row_error(const Rows& found, const Rows& expected) {
  if (found.size() != expected.size()) return NAN;
  double worst = 0;
  for (size_t r = 0; r < found.size(); ++r) {
    if (found[r].size() != expected[r].size()) return NAN;
    double error = 0;
    double length = 0;
    for (size_t i = 0; i < found[r].size(); ++i) {
      error += std::pow(found[r][i] - expected[r][i], 2);
      length += std::pow(expected[r][i], 2);
    }
    if (std::isnan(error)) return NAN;
    if (error > 0) worst = std::max(worst, std::sqrt(error / length));
  }
  return worst;
}

}  // namespace miser::compute
