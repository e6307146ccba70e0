#include "loop/measure/schedule.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <numeric>

namespace miser::measure {
namespace {

// The gaps' standard deviation over their mean.
double variation(const std::vector<double>& times) {
  const double mean = times.back() / static_cast<double>(times.size() - 1);
  double squares = 0;
  for (size_t i = 1; i < times.size(); ++i) squares += std::pow(times[i] - times[i - 1] - mean, 2);
  return std::sqrt(squares / static_cast<double>(times.size() - 1)) / mean;
}

TEST(Schedule, EachPatternHasItsVariationAndTheExactRate) {
  for (const auto& [arrival, wanted] :
       {std::pair{Arrival::constant, 0.0}, {Arrival::poisson, 1}, {Arrival::bursty, 3}}) {
    const std::vector<double> times = arrival_times({.rate = 50, .arrival = arrival, .requests = 50'000}, 7);
    EXPECT_TRUE(std::ranges::is_sorted(times));
    EXPECT_EQ(times.front(), 0);
    EXPECT_NEAR(times.back(), 1e6, 1000);
    EXPECT_NEAR(variation(times), wanted, 0.05 * wanted + 1e-6);
  }
}

TEST(Schedule, TheSeedDecidesIt) {
  const Load load{.rate = 5, .requests = 20};
  EXPECT_EQ(arrival_times(load, 1), arrival_times(load, 1));
  EXPECT_NE(arrival_times(load, 1), arrival_times(load, 2));
}

TEST(Schedule, ARampMovesTheRateInAStraightLine) {
  for (const auto& [from, to] : {std::pair{10.0, 90.0}, {90.0, 10.0}}) {
    const auto times = arrival_times({.rate = from, .ramp_to = to, .arrival = Arrival::constant, .requests = 500}, 0);
    for (int second = 0; second < 10; ++second) {
      const auto count = std::ranges::count_if(times, [&](double at) { return std::floor(at / 1000) == second; });
      EXPECT_NEAR(static_cast<double>(count), from + (to - from) * (second + 0.5) / 10, 1);
    }
  }
}

TEST(Schedule, ALoadWithoutALengthEndsWithinAMinute) {
  const Workload workload = *Workload::load({});
  const auto open = [&](double rate) {
    return with_length({.kind = Load::Kind::open, .rate = rate}, workload)->requests;
  };
  EXPECT_EQ(open(0.001), 1);
  EXPECT_EQ(open(0.5), 30);
  EXPECT_EQ(open(4), 100);
  EXPECT_EQ(open(200), 2000);
  const Load closed = *with_length({.concurrency = 32}, workload);
  EXPECT_EQ(closed.requests, 320);
  EXPECT_EQ(closed.duration, 60'000);
  EXPECT_FALSE(with_length({.kind = Load::Kind::open, .rate = 1000, .duration = 3600e3}, workload).ok());
}

TEST(Schedule, ThinkTimesVaryAboutTheirMean) {
  std::vector<double> times(200);
  for (int i = 0; i < 200; ++i) times[i] = think_time({.think_ms = 1000}, 3, i / 4, i % 4);
  EXPECT_NEAR(std::accumulate(times.begin(), times.end(), 0.0) / 200, 1000, 20);
  EXPECT_NEAR(std::ranges::min(times), 525, 25);
  EXPECT_NEAR(std::ranges::max(times), 1475, 25);
}

}  // namespace
}  // namespace miser::measure
