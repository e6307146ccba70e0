#include "loop/isolate/own_time.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>
#include <vector>

#include "core/run/statistics.h"

namespace miser::isolate {
namespace {

constexpr size_t kMostOfAKind = 1000;  // clean observations, and others
constexpr size_t kEnoughForScatter = 5;

using Terms = std::array<double, 3>;  // fixed, prompt and output
using Square = std::array<Terms, 3>;

bool varies(std::span<const Observation> observations, double Observation::* tokens, double least_range) {
  const auto [least, most] = std::ranges::minmax(observations, {}, tokens);
  return most.*tokens >= 1.5 * least.*tokens && most.*tokens - least.*tokens >= least_range;
}

std::vector<Observation> thinned(std::span<const Observation> observations) {
  const auto clean = static_cast<size_t>(std::ranges::count(observations, true, &Observation::clean));
  const std::array strides = {(observations.size() - clean) / kMostOfAKind + 1, clean / kMostOfAKind + 1};
  std::array<size_t, 2> seen = {};
  std::vector<Observation> kept;
  for (const Observation& each : observations) {
    if (seen[each.clean]++ % strides[each.clean] == 0) kept.push_back(each);
  }
  return kept;
}

double determinant(const Square& m) {
  double sum = 0;
  for (size_t i = 0; i < 3; ++i) {
    sum += m[0][i] * (m[1][(i + 1) % 3] * m[2][(i + 2) % 3] - m[1][(i + 2) % 3] * m[2][(i + 1) % 3]);
  }
  return sum;
}

// Solves the normal equations by Cramer's rule, with the terms outside the bit set `used` held at 0.
Terms solve_for(unsigned used, Square gram, Terms moments) {
  for (size_t i = 0; i < 3; ++i) {
    if ((used >> i & 1U) != 0) continue;
    for (size_t j = 0; j < 3; ++j) gram[i][j] = gram[j][i] = i == j ? 1 : 0;
    moments[i] = 0;
  }
  const double whole = determinant(gram);
  Terms terms = {};
  for (size_t i = 0; i < 3 && whole > 0; ++i) {
    Square replaced = gram;
    replaced[i] = moments;
    terms[i] = determinant(replaced) / whole;
  }
  return terms;
}

// The least-squares solution that has no negative term.
Terms solve_not_negative(const Square& gram, const Terms& moments) {
  const auto explained = [&](const Terms& terms) {
    return std::inner_product(terms.begin(), terms.end(), moments.begin(), 0.0);
  };
  Terms best = {};
  for (unsigned used = 1; used < 8; ++used) {
    const Terms terms = solve_for(used, gram, moments);
    if (std::ranges::min(terms) >= 0 && explained(terms) > explained(best)) best = terms;
  }
  return best;
}

// Least absolute deviation, by reweighted least squares. An observation that is only a bound pushes the plane down like
// any other, but all of them together pull it up less than a single clean one.
void fit_plane(const std::vector<Observation>& observations, OwnTime& plane) {
  constexpr int kRounds = 120;
  const bool any_clean = std::ranges::any_of(observations, &Observation::clean);
  const double bound_pull = (any_clean ? 0.1 : 0.8) / static_cast<double>(observations.size());
  const double least_ms = std::max(std::ranges::min(observations, {}, &Observation::ms).ms, 1.0);
  const double usual_prompt = observations[observations.size() / 2].prompt;
  // Where the observations leave it open, time is put down to writing rather than reading, and to either rather than
  // to a fixed delay.
  const Terms sizes = {1, usual_prompt, 0};
  const Terms penalties = {0.15, plane.outputs_vary ? 0.1 : 0, 0};
  Terms terms = {};
  for (int round = 0; round < kRounds; ++round) {
    Square gram = {};
    Terms moments = {};
    // Starting coarse keeps the first rounds from sticking to the nearest point.
    const double resolution = std::max(std::pow(0.88, round), 1e-3) * least_ms;
    for (size_t i = 0; i < terms.size(); ++i) {
      gram[i][i] = penalties[i] * sizes[i] * sizes[i] / std::max(terms[i] * sizes[i], resolution);
    }
    plane.loss = 0;
    for (const Observation& each : observations) {
      const Terms x = {1, plane.prompts_vary ? each.prompt : 0, plane.outputs_vary ? each.output : 0};
      const double error = each.ms - plane.at(each);
      const double pull = each.clean || error < 0 ? 1 : bound_pull;
      const double weight = pull / std::max(std::abs(error), resolution);
      plane.loss += pull * std::abs(error);
      for (size_t i = 0; i < x.size(); ++i) {
        moments[i] += weight * x[i] * each.ms;
        for (size_t j = 0; j < x.size(); ++j) gram[i][j] += weight * x[i] * x[j];
      }
    }
    terms = solve_not_negative(gram, moments);
    plane.fixed = terms[0];
    plane.per_prompt_token = terms[1];
    plane.per_output_token = terms[2];
  }
}

}  // namespace

OwnTime fit_own_time(std::span<const Observation> observations) {
  if (observations.empty()) return {};
  OwnTime plane{.prompts_vary = varies(observations, &Observation::prompt, 32),
                .outputs_vary = varies(observations, &Observation::output, 4),
                .typical = 1.1,
                .high = 1.6};
  fit_plane(thinned(observations), plane);

  std::vector<double> ratios;
  for (const Observation& each : observations) {
    if (each.clean && plane.at(each) > 0) ratios.push_back(each.ms / plane.at(each));
  }
  // Beyond these bounds it is not scatter, but waiting behind traffic that the run cannot see.
  if (ratios.size() >= kEnoughForScatter) {
    plane.typical = std::clamp(*run::median(ratios), 1.0, 1.5);
    plane.high = std::clamp(1.2 * *run::percentile(ratios, 90), 1.3, 2.5);
  }
  return plane;
}

}  // namespace miser::isolate
