#include "loop/reassess/significance.h"

#include <algorithm>
#include <boost/math/distributions/binomial.hpp>
#include <boost/math/distributions/students_t.hpp>
#include <cmath>
#include <numbers>

#include "core/run/correlation.h"

namespace miser::reassess {
namespace {

using Series = std::vector<double>;

constexpr size_t kMostUnits = 1024;  // a longer run is averaged down to this many steps
constexpr size_t kMostBlocks = 24;
constexpr double kBurst = 4;  // this many slow or failed requests in a row count as a single event

template <class T>
std::span<const T> part_of(std::span<const T> items, size_t index, size_t parts) {
  const size_t begin = index * items.size() / parts;
  return items.subspan(begin, (index + 1) * items.size() / parts - begin);
}

// Student's test of whether the series' mean is above 0, on the means of blocks that are long enough to be nearly
// independent. The more the series is correlated, the fewer the blocks, and the more it takes to convince.
double rise_p_value(const Series& series) {
  constexpr double kTimesPerBlock = 2.5;
  if (series.size() < kFewestRequests) return 1;
  const double length = 1 + kTimesPerBlock * (run::correlation_time(series) - 1);
  const auto blocks =
      std::clamp<size_t>(static_cast<size_t>(static_cast<double>(series.size()) / length), 2, kMostBlocks);
  Series means;
  for (size_t i = 0; i < blocks; ++i) means.push_back(*run::mean(part_of<double>(series, i, blocks)));
  const double centre = *run::mean(means);
  double squares = 0;
  for (const double value : means) squares += (value - centre) * (value - centre);
  if (!(centre > 0) || !std::isfinite(squares)) return 1;
  const auto count = static_cast<double>(blocks);
  const double t = centre / std::max(std::sqrt(squares / (count - 1) / count), 1e-9 * centre);
  if (!std::isfinite(t)) return 1;
  return 2 * cdf(complement(boost::math::students_t(count - 1), t));
}

double discounted(const Contrast& contrast, double value) {
  return std::max(0.0, value / (1 + contrast.share_allowed) - contrast.amount_allowed);
}

// Cuts both runs into equally many steps of whole requests, and gives the difference in mean score at each.
template <class Score>
Series differences(const Contrast& contrast, Score score) {
  const size_t steps = std::min({contrast.lower.groups(), contrast.higher.groups(), kMostUnits});
  const auto mean_score = [&](const run::Sample& sample, size_t step, bool discount) {
    const auto values = sample.groups(step * sample.groups() / steps, (step + 1) * sample.groups() / steps);
    double sum = 0;
    for (const double value : values) sum += score(discount ? discounted(contrast, value) : value);
    return sum / static_cast<double>(values.size());
  };
  Series series(steps);
  for (size_t i = 0; i < steps; ++i) {
    series[i] = mean_score(contrast.higher, i, true) - mean_score(contrast.lower, i, false);
  }
  return series;
}

// Percentiles of both runs together, evenly spaced around the p-th.
Series pooled_levels(const Contrast& contrast, double p) {
  constexpr int kLevels = 5;
  Series pooled = contrast.lower.values();
  for (const double value : contrast.higher.values()) pooled.push_back(discounted(contrast, value));
  const double reach = std::min(p, 100 - p) / 2;
  Series levels;
  for (int i = 0; i < kLevels; ++i)
    levels.push_back(*run::percentile(pooled, p - reach + 2 * reach * i / (kLevels - 1)));
  return levels;
}

// Whether more of one run's values lie above the percentile. In the body they score by size, within limits; in the
// tail, where sizes are wild, by how many levels they pass.
double distribution_p_value(const Contrast& contrast, double p) {
  const Series levels = pooled_levels(contrast, p);
  return rise_p_value(differences(contrast, [&](double value) {
    if (p <= 75) return std::clamp(value, levels.front(), std::max(levels.front(), levels.back()));
    return static_cast<double>(std::ranges::count_if(levels, [value](double level) { return value > level; }));
  }));
}

// Whether the requests near the percentile each took longer. They are picked by the sum of their two times, which
// favours neither run.
double pairs_p_value(const Contrast& contrast, double p) {
  constexpr size_t kStretches = 64;
  constexpr double kMostChange = 0.1;  // of the sum: a request that stalled weighs no more than one 22% slower
  const Series& lower = contrast.lower.values();
  Series sums;
  for (size_t i = 0; i < lower.size(); ++i)
    sums.push_back(lower[i] + discounted(contrast, contrast.higher.values()[i]));
  const double least = *run::percentile(sums, std::max(0.0, p - (100 - p) / 2));
  const double most = *run::percentile(sums, p <= 75 ? (p + 100) / 2 : 100);

  Series series;
  const size_t stretches = std::min(kStretches, sums.size());
  for (size_t stretch = 0, i = 0; stretch < stretches; ++stretch) {
    Series changes;
    for (; i < (stretch + 1) * sums.size() / stretches; ++i) {
      if (sums[i] < least || sums[i] > most || sums[i] <= 0) continue;
      changes.push_back(std::clamp(1 - 2 * lower[i] / sums[i], -kMostChange, kMostChange));
    }
    if (!changes.empty()) series.push_back(*run::mean(changes));
  }
  // The p-value cannot be below that of a sign test in which all changes have one sign.
  return std::max(rise_p_value(series), std::ldexp(2.0, -static_cast<int>(series.size())));
}

// The test of two shares of requests, of which `burst` in a row count as a single event.
double shares_p_value(const Contrast& contrast, double lower, double higher, double burst) {
  const auto lower_count = static_cast<double>(contrast.lower.groups());
  const auto higher_count = static_cast<double>(contrast.higher.groups());
  const double pooled = (lower * lower_count + higher * higher_count) / (lower_count + higher_count);
  const double error = std::sqrt(burst * pooled * (1 - pooled) * (1 / lower_count + 1 / higher_count));
  return error > 0 ? normal_p_value((higher - lower) / error) : 1;
}

}  // namespace

double normal_p_value(double z) { return std::erfc(std::max(0.0, z) / std::numbers::sqrt2); }

double mean_p_value(const Contrast& contrast) {
  return rise_p_value(differences(contrast, [](double value) { return value; }));
}

double percentile_p_value(const Contrast& contrast, double p) {
  const double of_distribution = distribution_p_value(contrast, p);
  const auto has_one_each = [](const run::Sample& sample) { return sample.values().size() == sample.groups(); };
  if (!contrast.paired || !has_one_each(contrast.lower) || !has_one_each(contrast.higher)) return of_distribution;
  return std::min(1.0, 2 * std::min(of_distribution, pairs_p_value(contrast, p)));
}

double events_p_value(Events lower, Events higher) {
  if (higher.count == 0) return 1;
  const boost::math::binomial in_higher(
      static_cast<double>(lower.count + higher.count),
      static_cast<double>(higher.requests) / static_cast<double>(lower.requests + higher.requests));
  return std::min(1.0, 2 * cdf(complement(in_higher, static_cast<double>(higher.count - 1))));
}

// If the runs were alike, their requests would be equally correlated. So the calm run says how long a spell chance can
// make, where the other's own spell would hide the change that made it.
double spread_p_value(const Contrast& contrast, double p) {
  const Series& lower = contrast.lower.values();
  const Series& higher = contrast.higher.values();
  if (lower.size() != contrast.lower.groups() || higher.size() != contrast.higher.groups()) return 1;
  const double level = *run::percentile(lower, p);
  const auto above = std::ranges::count_if(higher, [&](double value) { return discounted(contrast, value) > level; });
  const Series first(lower.begin(), lower.begin() + static_cast<int64_t>(std::min(lower.size(), kMostUnits)));
  // A run that has spells itself is too short to show how long they can get.
  const double spell = run::correlation_time(first);
  if (spell > kBurst) return 1;
  return shares_p_value(contrast, 1 - p / 100, static_cast<double>(above) / static_cast<double>(higher.size()),
                        kBurst * spell);
}

double rate_p_value(const Contrast& contrast) {
  return std::min(mean_p_value(contrast), shares_p_value(contrast, *run::mean(contrast.lower.values()),
                                                         *run::mean(contrast.higher.values()), kBurst));
}

}  // namespace miser::reassess
