#include "loop/isolate/own_time.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <vector>

#include "core/run/statistics.h"

namespace miser::isolate {
namespace {

constexpr size_t kMostOfAKind = 1000;  // clean observations, and others
constexpr size_t kEnoughForScatter = 5;

using Terms = std::array<double, 3>;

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

// Least absolute deviation, by reweighted least squares. An observation that is only a bound pushes the plane down like
// any other, but all of them together pull it up less than a single clean one.
void fit_plane(const std::vector<Observation>& observations, OwnTime& plane) {
  constexpr int kRounds = 80;
  constexpr int kSweeps = 60;
  const double bound_pull = 0.8 / static_cast<double>(observations.size());
  const double least_error = 1e-3 * std::max(std::ranges::min(observations, {}, &Observation::ms).ms, 1.0);
  Terms terms = {};
  for (int round = 0; round < kRounds; ++round) {
    std::array<Terms, 3> gram = {};
    Terms moments = {};
    plane.loss = 0;
    for (const Observation& each : observations) {
      const Terms x = {1, plane.prompts_vary ? each.prompt : 0, plane.outputs_vary ? each.output : 0};
      const double error = each.ms - plane.at(each);
      const double pull = each.clean || error < 0 ? 1 : bound_pull;
      // Starting coarse keeps the first rounds from sticking to the nearest point.
      const double weight = pull / std::max({std::abs(error), least_error, each.ms * std::pow(0.85, round)});
      plane.loss += pull * std::abs(error);
      for (size_t i = 0; i < x.size(); ++i) {
        moments[i] += weight * x[i] * each.ms;
        for (size_t j = 0; j < x.size(); ++j) gram[i][j] += weight * x[i] * x[j];
      }
    }
    for (size_t step = 0; step < kSweeps * terms.size(); ++step) {
      const size_t i = step % terms.size();
      const double fitted = gram[i][0] * terms[0] + gram[i][1] * terms[1] + gram[i][2] * terms[2];
      if (gram[i][i] > 0) terms[i] = std::max(0.0, terms[i] + (moments[i] - fitted) / gram[i][i]);
    }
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
