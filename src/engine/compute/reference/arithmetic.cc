#include "engine/compute/reference/arithmetic.h"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace miser::compute::reference {

double dot(std::span<const float> a, std::span<const float> b) {
  double sum = 0;
  for (size_t i = 0; i < a.size(); ++i) sum += static_cast<double>(a[i]) * b[i];
  return sum;
}

double activate(Activation activation, double x) {
  if (activation == Activation::sigmoid) return 1 / (1 + std::exp(-x));
  if (activation == Activation::silu) return x / (1 + std::exp(-x));
  return x / 2 * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x)));
}

void normalize(std::span<float> values, std::span<const float> weight, float epsilon) {
  const double scale = 1 / std::sqrt(dot(values, values) / static_cast<double>(values.size()) + epsilon);
  for (size_t i = 0; i < values.size(); ++i) values[i] = static_cast<float>(values[i] * scale * weight[i]);
}

Floats gated_product(std::span<const float> in, const Table& gate_and_up, Activation activation) {
  Floats out(gate_and_up.size() / 2);
  for (size_t i = 0; i < out.size(); ++i) {
    out[i] = static_cast<float>(activate(activation, dot(in, gate_and_up[i])) * dot(in, gate_and_up[out.size() + i]));
  }
  return out;
}

std::vector<std::pair<int, double>> choose_experts(std::span<const float> scores, int active, bool renormalizes) {
  std::vector<std::pair<int, double>> ranked;
  for (int i = 0; i < std::ssize(scores); ++i) ranked.emplace_back(i, scores[i]);
  std::ranges::stable_sort(ranked, std::greater(), &std::pair<int, double>::second);
  if (renormalizes) ranked.resize(active);
  const double best = ranked.front().second;
  double total = 0;
  for (auto& [index, weight] : ranked) total += weight = std::exp(weight - best);
  for (auto& [index, weight] : ranked) weight /= total;
  ranked.resize(active);
  return ranked;
}

}  // namespace miser::compute::reference
