#include "core/run/statistics.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <numbers>
#include <numeric>
#include <random>

#include "core/run/units.h"

namespace miser::run {
namespace {

Sample sample_from(const std::vector<double>& values) {
  Sample sample;
  for (const double value : values) sample.add(value);
  return sample;
}

// 1 to `count`, in an order that puts no like values together.
Sample scattered(int count) {
  std::vector<double> values(count);
  std::iota(values.begin(), values.end(), 1);
  std::ranges::sort(values, {}, [](double value) { return std::fmod(value * std::numbers::phi, 1); });
  return sample_from(values);
}

// The share of 300 samples whose interval holds the true percentile.
template <class Draw>
double coverage(double p, double truth, Draw draw) {
  std::mt19937 random(1);
  int held = 0;
  for (int i = 0; i < 300; ++i) {
    const Estimate found = *estimate(draw(random), p);
    held += found.low.value_or(truth) <= truth && truth <= found.high.value_or(truth) ? 1 : 0;
  }
  return held / 300.0;
}

TEST(Percentile, AgreesWithNumpy) {
  std::vector<double> values = {12.5, 3, 99, 41, 7.25, 7.25, 60, 18, 1, 250, 33};
  const std::vector<Point> from_numpy = {{0, 1},      {10, 3},        {50, 18},  {95, 174.5},
                                         {99, 234.9}, {99.9, 248.49}, {100, 250}};
  for (const auto& [p, expected] : from_numpy) EXPECT_NEAR(*percentile(values, p), expected, 1e-9) << p;
  std::ranges::sort(values);
  for (const auto& [p, expected] : from_numpy) EXPECT_NEAR(percentile_of_sorted(values, p), expected, 1e-9) << p;
  EXPECT_EQ(percentile({7}, 99), 7);
  EXPECT_FALSE(percentile({}, 50));
  EXPECT_FALSE(describe({}));
}

// The ranks come from exact binomial sums in Python.
TEST(Interval, RunsBetweenTheBinomialRanks) {
  for (const auto& [count, p, low, high] : {std::tuple{100, 50, 40, 61}, {200, 95, 184, 197}, {1000, 99, 983, 997}}) {
    const Estimate found = *estimate(scattered(count), p);
    EXPECT_EQ(found.low, low);
    EXPECT_EQ(found.high, high);
  }
}

TEST(Interval, IsOpenWhereTheSampleIsTooSmall) {
  EXPECT_EQ(values_needed(95), 72);
  EXPECT_EQ(values_needed(99), 368);
  EXPECT_FALSE(estimate(scattered(71), 95)->high);
  EXPECT_EQ(estimate(scattered(72), 95)->high, 72);
  EXPECT_FALSE(estimate(sample_from({1, 2, 3}), 50)->low);
}

TEST(Interval, HoldsForGapsThatClusterByRequest) {
  const auto draw = [](std::mt19937& random) {
    std::normal_distribution<double> normal;
    Sample sample;
    for (int request = 0; request < 40; ++request) {
      std::vector<double> gaps(25, normal(random));
      for (double& gap : gaps) gap += 0.3 * normal(random);
      sample.add_group(gaps);
    }
    return sample;
  };
  EXPECT_GT(coverage(50, 0, draw), 0.9);
}

TEST(Interval, HoldsWhenNeighboursMoveTogether) {
  const auto draw = [](std::mt19937& random) {
    std::normal_distribution<double> normal;
    Sample sample;
    double level = normal(random);
    for (int i = 0; i < 600; ++i) sample.add(level = 0.9 * level + std::sqrt(0.19) * normal(random));
    return sample;
  };
  EXPECT_GT(coverage(50, 0, draw), 0.88);
}

TEST(Line, IgnoresOutliers) {
  std::vector<Point> points;
  for (int i = 0; i < 50; ++i) points.push_back({100.0 * i, 7 + 25.0 * i + (i % 5 == 0 ? 9000 : 0)});
  const Line line = *fit_line(points);
  EXPECT_NEAR(line.intercept, 7, 1e-6);
  EXPECT_NEAR(line.slope, 0.25, 1e-9);
}

TEST(Line, FindsTheLowerEnvelopeUnderPointsThatMostlyLieAbove) {
  std::vector<Point> points;
  for (int i = 0; i < 60; ++i) points.push_back({10.0 * i, 5 + 2.0 * i + (i % 10 == 3 ? 0 : 40 + i * 37 % 200)});
  const Line line = *fit_line(points, 0);
  EXPECT_NEAR(line.intercept, 5, 1e-6);
  EXPECT_NEAR(line.slope, 0.2, 1e-9);
}

TEST(Line, IsFlatWhereXDoesNotVary) {
  const Line line = *fit_line(std::vector<Point>{{5, 1}, {5, 2}, {5, 9}});
  EXPECT_EQ(line.slope, 0);
  EXPECT_EQ(line.intercept, 2);
  EXPECT_FALSE(fit_line({}));
}

TEST(Units, PrintsThreeDigits) {
  EXPECT_EQ(format_ms(0.4231), "0.42 ms");
  EXPECT_EQ(format_ms(88.24), "88.2 ms");
  EXPECT_EQ(format_ms(600), "600 ms");
  EXPECT_EQ(format_ms(999.7), "1 s");
  EXPECT_EQ(format_ms(1240), "1.24 s");
  EXPECT_EQ(format_ms(150e3), "2.5 min");
  EXPECT_EQ(format_ms(std::nullopt), "-");
  EXPECT_EQ(format_share(0.624), "62%");
  EXPECT_EQ(format_share(0.0004), "0.04%");
  EXPECT_EQ(format_share(0.998), "99.8%");
  EXPECT_EQ(format_number(0.001254), "0.00125");
  EXPECT_EQ(format_number(12800), "12800");
}

TEST(Holm, RaisesEachPValueByTheNumberThatRemain) {
  std::array values = {0.01, 0.04, 0.03, 0.005};
  correct_for_count(std::array{values.data(), &values[1], &values[2], &values[3]});
  EXPECT_EQ(values, (std::array{0.03, 0.06, 0.06, 0.02}));
}

}  // namespace
}  // namespace miser::run
