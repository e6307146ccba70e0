#include "loop/isolate/service_time.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <functional>
#include <map>
#include <numeric>
#include <optional>
#include <utility>
#include <vector>

#include "core/run/statistics.h"

namespace miser::isolate {
namespace {

constexpr size_t kMostOfAKind = 1000;  // clean observations, and others
constexpr size_t kEnoughForScatter = 5;
constexpr double kWidestNoise = 1.6;       // p90 over the median
constexpr double kHitShare = 0.4;          // of a miss's time, at most, if the cache holds most of the prompt
constexpr double kPartialHitShare = 0.72;  // likewise, if it holds a part

// A steady delay's p90 and median are within these multiples of its p10. Stalls alone would raise only the first.
constexpr double kSteadyRange = 2.4;
constexpr double kSteadyLowerRange = 1.35;

// An observation that met a queue or a cold server only bounds the service time from above.
struct Point : Observation {
  bool clean = false;
};
using Points = std::vector<Point>;

using Terms = std::array<double, 3>;  // fixed, prompt and output
using Square = std::array<Terms, 3>;

bool varies(const Points& observations, double Observation::* tokens, double least_range) {
  const auto [least, most] = std::ranges::minmax(observations, {}, tokens);
  return most.*tokens >= 1.5 * least.*tokens && most.*tokens - least.*tokens >= least_range;
}

Points thinned(const Points& observations) {
  const auto clean = static_cast<size_t>(std::ranges::count(observations, true, &Point::clean));
  const std::array strides = {(observations.size() - clean) / kMostOfAKind + 1, clean / kMostOfAKind + 1};
  std::array<size_t, 2> seen = {};
  Points kept;
  for (const Point& each : observations) {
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
void fit_plane(const Points& observations, ServiceTime& plane) {
  constexpr int kRounds = 120;
  const bool any_clean = std::ranges::any_of(observations, &Point::clean);
  const double bound_pull = (any_clean ? 0.1 : 0.8) / static_cast<double>(observations.size());
  const double least_ms = std::max(std::ranges::min(observations, {}, &Observation::ms).ms, 1.0);
  const double usual_prompt = observations[observations.size() / 2].prompt;
  // If the observations do not decide it, time is attributed to decode before prefill, and to either before a fixed
  // delay.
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
    for (const Point& each : observations) {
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

ServiceTime plane_of(const Points& points) {
  ServiceTime plane{.prompts_vary = varies(points, &Observation::prompt, 32),
                    .outputs_vary = varies(points, &Observation::output, 4),
                    .typical = 1.1,
                    .high = 1.6};
  fit_plane(thinned(points), plane);
  return plane;
}

// How clearly the time beyond the plane rises with `factor`, in standard errors. Only requests of like size are
// compared, since the probes that run alone are also the shortest.
template <class Factor>
double effect_of(const Points& points, const ServiceTime& plane, Factor factor) {
  const auto size_class = [&](const Point& point, double Observation::* tokens) {
    constexpr double kFewTokens = 32;
    return std::lround(std::log((point.*tokens + kFewTokens) / (points[points.size() / 2].*tokens + kFewTokens)));
  };
  std::map<std::pair<int64_t, int64_t>, std::vector<run::Point>> strata;
  for (const Point& point : points) {
    strata[{size_class(point, &Observation::prompt), size_class(point, &Observation::output)}].push_back(
        {static_cast<double>(factor(point)), point.ms - plane.at(point)});
  }
  run::Trend trend;
  for (const auto& [size, stratum] : strata) trend.add(stratum);
  return trend.z();
}

struct Mixture {
  ServiceTime misses;
  double bound = kHitShare;  // a hit takes less than this share of a miss's time
};

bool grows_with_the_prompt(const Points& points) {
  std::vector<run::Point> by_prompt;
  for (const Point& point : points) by_prompt.push_back({point.prompt, point.ms});
  run::Trend trend;
  trend.add(by_prompt);
  return trend.z() >= 2;
}

// The share of a miss's time that divides two groups which both grow with the prompt, one clearly faster than the
// other, if few requests lie between them. Short prompts take about as long in either, so they do not count.
std::optional<double> bound_of_partial_hits(const Points& fast, const Points& slow, const ServiceTime& misses) {
  const double least_prompt = std::ranges::max(slow, {}, &Observation::prompt).prompt / 4;
  const auto shares_of = [&](const Points& points) {
    std::vector<double> shares;
    for (const Point& point : points) {
      if (point.prompt >= least_prompt) shares.push_back(point.ms / misses.at(point));
    }
    return shares;
  };
  const std::array shares = {shares_of(fast), shares_of(slow)};
  const size_t fewer = std::min(shares[0].size(), shares[1].size());
  const double hit = run::median(shares[0]).value_or(1);
  if (fewer < kEnoughForScatter || hit < kHitShare * kHitShare || hit > kPartialHitShare) return std::nullopt;
  const auto lies_between = [&](double share) { return share > std::pow(hit, 0.7) && share < std::pow(hit, 0.3); };
  const auto between = std::ranges::count_if(shares[0], lies_between) + std::ranges::count_if(shares[1], lies_between);
  if (static_cast<double>(between) > 0.15 * static_cast<double>(fewer) || !grows_with_the_prompt(fast))
    return std::nullopt;
  // A stall on top of the prefill leaves the slope as it is.
  if (plane_of(fast).per_prompt_token > std::sqrt(hit) * misses.per_prompt_token) return std::nullopt;
  return std::sqrt(hit);
}

// Finds a mixture in the clean requests: most or some take a time that grows with their prompts, and the others take a
// part of that. Stalls make two groups too, but those ignore the prompt.
std::optional<Mixture> find_cache_hits(const Points& points, const ServiceTime& plane) {
  Points clean;
  std::ranges::copy_if(points, std::back_inserter(clean), [&](const Point& point) { return point.clean; });
  if (clean.size() < 2 * kEnoughForScatter || !plane.prompts_vary) return std::nullopt;
  const auto level = [&](const Point& point) { return (point.ms + 1) / (plane.at(point) + 1); };
  std::ranges::sort(clean, {}, level);
  std::vector<double> levels;
  for (const Point& point : clean) levels.push_back(std::log(level(point)));
  const auto split = clean.begin() + static_cast<int64_t>(split_in_two(levels, kEnoughForScatter));
  const Points slow(split, clean.end());
  Mixture found{plane_of(slow)};
  const ServiceTime& misses = found.misses;
  const Point longest = std::ranges::max(slow, {}, &Observation::prompt);
  if (misses.per_prompt_token * longest.prompt < 2 * misses.fixed || !grows_with_the_prompt(slow)) return std::nullopt;

  const auto within = [&](double low, double high) {
    return static_cast<double>(std::ranges::count_if(clean, [&](const Point& point) {
      return point.ms >= low * misses.at(point) && point.ms < high * misses.at(point);
    }));
  };
  const std::optional<double> partial = bound_of_partial_hits({clean.begin(), split}, slow, misses);
  found.bound = partial.value_or(kHitShare);
  const double hits = within(0, found.bound);
  const bool apart = partial || (hits >= 3 && within(kHitShare, 0.7) <= 0.3 * std::min(hits, within(0.7, 1.5)));
  found.misses.cache_hits = hits / static_cast<double>(clean.size());
  return apart ? std::optional(found) : std::nullopt;
}

void learn_scatter(const Points& points, ServiceTime& plane) {
  std::vector<double> ratios;
  for (const Point& each : points) {
    if (each.clean && plane.at(each) > 0) ratios.push_back(each.ms / plane.at(each));
  }
  if (ratios.size() < kEnoughForScatter) return;
  // Ordinary noise belongs to the service time. A wider scatter is a cost of its own.
  constexpr double kLeastHigh = 1.3;
  const double slow = *run::percentile(ratios, 90);
  const double middle = *run::median(ratios);
  const double fast = *run::percentile(ratios, 10);
  plane.unsteady = !plane.queues() && slow > kSteadyRange * fast && middle > kSteadyLowerRange * fast;
  plane.typical = std::clamp(middle, 1.0, 1.5);
  plane.high = !plane.queues() && slow > kWidestNoise ? kLeastHigh : std::clamp(1.2 * slow, kLeastHigh, 2.5);
}

}  // namespace

size_t split_in_two(std::span<const double> ascending, size_t fewest_above) {
  const auto count = static_cast<double>(ascending.size());
  const double all = std::accumulate(ascending.begin(), ascending.end(), 0.0);
  double below = 0;
  double best = 0;
  size_t split = 0;
  for (size_t i = 1; i + fewest_above <= ascending.size(); ++i) {
    below += ascending[i - 1];
    const auto lower = static_cast<double>(i);
    const double apart = (all - below) / (count - lower) - below / lower;
    const double between = lower * (count - lower) * apart * apart;
    if (between > best) split = i;
    best = std::max(best, between);
  }
  return split;
}

ServiceTime fit_service_time(std::span<const Observation> observations) {
  if (observations.empty()) return {};
  Points points;
  for (const Observation& each : observations) points.push_back({each, true});
  const ServiceTime middle = plane_of(points);
  const double load_effect = std::max(effect_of(points, middle, std::mem_fn(&Observation::open)),
                                      effect_of(points, middle, std::mem_fn(&Observation::waiting)));
  const bool queues = load_effect >= ServiceTime::kQueueEffect;
  const bool cools = effect_of(points, middle, std::mem_fn(&Observation::rested)) > 1;
  for (Point& point : points) point.clean = (!queues || point.unobstructed) && !(cools && point.rested);

  ServiceTime plane = queues || cools ? plane_of(points) : middle;
  if (const std::optional<Mixture> mixture = find_cache_hits(points, middle)) {
    std::erase_if(points, [&](const Point& point) { return point.ms < mixture->bound * mixture->misses.at(point); });
    const double loss = plane.loss;
    plane = plane_of(points);
    plane.cache_hits = mixture->misses.cache_hits;
    plane.loss = loss;
  }
  plane.load_effect = load_effect;
  learn_scatter(points, plane);
  // Through so wide a scatter, a plane has some slope by chance.
  if (plane.unsteady && plane.prompts_vary && !grows_with_the_prompt(points))
    plane.fixed += std::exchange(plane.per_prompt_token, 0) * points[points.size() / 2].prompt;
  return plane;
}

}  // namespace miser::isolate
