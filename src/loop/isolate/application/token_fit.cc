#include "loop/isolate/application/token_fit.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include "core/run/statistics.h"

namespace miser::isolate::application {
namespace {

using Vector = std::array<double, 3>;
using Matrix = std::array<Vector, 3>;

constexpr double kQuantile = 0.25;
constexpr int kRounds = 20;
constexpr size_t kMostObservations = 1000;

// In times for one output token. A prompt token takes from a fifth of that on a CPU to a hundredth on a GPU.
constexpr Vector kUsualProportions = {4, 1.0 / 30, 1};

// Of a positive definite matrix, by its cofactors.
Matrix inverse(const Matrix& m) {
  Matrix result;
  for (size_t i = 0; i < 3; ++i) {
    for (size_t j = 0; j < 3; ++j) {
      result[j][i] = m[(i + 1) % 3][(j + 1) % 3] * m[(i + 2) % 3][(j + 2) % 3] -
                     m[(i + 1) % 3][(j + 2) % 3] * m[(i + 2) % 3][(j + 1) % 3];
    }
  }
  const double determinant = m[0][0] * result[0][0] + m[0][1] * result[1][0] + m[0][2] * result[2][0];
  for (Vector& row : result) {
    for (double& each : row) each /= determinant;
  }
  return result;
}

double dot(const Vector& a, const Vector& b) { return a[0] * b[0] + a[1] * b[1] + a[2] * b[2]; }

// Solves the normal equations, holding at 0 whatever would be negative.
Vector solve_non_negative(Matrix normal, Vector right) {
  while (true) {
    const Matrix inverted = inverse(normal);
    const Vector solution = {dot(inverted[0], right), dot(inverted[1], right), dot(inverted[2], right)};
    const auto least = static_cast<size_t>(std::ranges::min_element(solution) - solution.begin());
    if (!(solution[least] < 0)) return solution;
    for (size_t i = 0; i < 3; ++i) normal[i][least] = normal[least][i] = i == least ? 1 : 0;
    right[least] = 0;
  }
}

// By how much each term of the prior must be scaled to run through the faster observations. Where first-token times
// show decode by itself, the time before them has a level of its own: a CPU's prefill is far above the usual
// proportion.
Vector levels_of(std::span<const Observation> rows, const Vector& prior) {
  const auto level_of = [](std::vector<double> ratios) {
    return std::max(1e-3, run::percentile(std::move(ratios), 100 * kQuantile).value_or(1));
  };
  std::vector<double> all;
  std::vector<double> tails;
  for (const Observation& row : rows) {
    if (dot(prior, row.amounts) <= 0) continue;
    all.push_back(row.ms / dot(prior, row.amounts));
    if (row.amounts[TokenFit::kFixed] == 0) tails.push_back(all.back());
  }
  if (4 * tails.size() < all.size() || tails.size() == all.size()) {
    const double level = level_of(std::move(all));
    return {level, level, level};
  }
  const double output = level_of(std::move(tails));
  std::vector<double> heads;
  for (const Observation& row : rows) {
    const double decoded = prior[TokenFit::kOutput] * row.amounts[TokenFit::kOutput];
    if (row.amounts[TokenFit::kFixed] > 0)
      heads.push_back((row.ms - output * decoded) / (dot(prior, row.amounts) - decoded));
  }
  const double head = std::max(level_of(std::move(heads)), 0.1 * output);
  return {head, head, output};
}

}  // namespace

double TokenFit::of(const Observation& observation) const { return dot(ms, observation.amounts); }

TokenFit fit_tokens(std::span<const Observation> observations) {
  std::vector<Observation> rows;
  const size_t count = std::min(observations.size(), kMostObservations);
  // An odd step, because a call's two observations alternate.
  const size_t step = count == 0 ? 1 : ((observations.size() + count - 1) / count) | 1;
  for (size_t i = 0; i < observations.size(); i += step) rows.push_back(observations[i]);

  // The unknowns are each term's share of the mean observation, so that all are of one size.
  Vector means = {};
  double mean_ms = 0;
  for (const Observation& row : rows) {
    for (size_t i = 0; i < 3; ++i) means[i] += row.amounts[i] / static_cast<double>(rows.size());
    mean_ms += row.ms / static_cast<double>(rows.size());
  }
  const double usual = dot(means, kUsualProportions);
  if (!(mean_ms > 0 && usual > 0)) return {};
  Vector prior;
  for (size_t i = 0; i < 3; ++i) prior[i] = means[i] * kUsualProportions[i] / usual;
  for (Observation& row : rows) {
    for (size_t i = 0; i < 3; ++i) row.amounts[i] = means[i] > 0 ? row.amounts[i] / means[i] : 0;
    row.ms /= mean_ms;
  }
  const Vector levels = levels_of(rows, prior);
  const double level = std::ranges::min(levels);
  Vector precision;
  for (size_t i = 0; i < 3; ++i) {
    // A term that is usually small is not taken for large without evidence.
    precision[i] = std::pow(levels[i] * (0.1 + 0.5 * std::min(prior[i], 0.6)), -2);
    prior[i] *= levels[i];
  }

  // Iteratively reweighted least squares.
  Vector shares = prior;
  Matrix normal = {};
  double noise = 0;
  std::vector<double> distances(rows.size());
  for (int round = 0; round < kRounds; ++round) {
    for (size_t i = 0; i < rows.size(); ++i) distances[i] = std::abs(rows[i].ms - dot(shares, rows[i].amounts));
    noise = std::max({*run::median(distances), 0.002 * level, 0.2 / mean_ms});
    Vector right;
    normal = {};
    for (size_t i = 0; i < 3; ++i) {
      normal[i][i] = precision[i];
      right[i] = precision[i] * prior[i];
    }
    for (const Observation& row : rows) {
      const double residual = row.ms - dot(shares, row.amounts);
      const double weight =
          (residual > 0 ? kQuantile : 1 - kQuantile) / (noise * std::max(std::abs(residual), 0.3 * noise));
      for (size_t i = 0; i < 3; ++i) {
        for (size_t j = 0; j < 3; ++j) normal[i][j] += weight * row.amounts[i] * row.amounts[j];
        right[i] += weight * row.amounts[i] * row.ms;
      }
    }
    shares = solve_non_negative(normal, right);
  }
  TokenFit fit{.noise = noise * mean_ms};
  const Matrix covariance = inverse(normal);
  for (size_t i = 0; i < 3; ++i) {
    if (means[i] == 0) continue;
    fit.ms[i] = shares[i] * mean_ms / means[i];
    // The weights of the last round overstate what the observations near the fit can tell.
    fit.errors[i] = std::sqrt(std::min(3 * covariance[i][i], 1 / precision[i])) * mean_ms / means[i];
  }
  return fit;
}

}  // namespace miser::isolate::application
