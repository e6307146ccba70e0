#include "loop/reassess/comparison.h"

#include <gtest/gtest.h>

#include "core/run/correlation.h"
#include "loop/reassess/significance.h"
#include "loop/reassess/test_queue.h"

namespace miser::reassess {
namespace {

// MISER_TEST_SEED=N draws other runs. The counts are printed, for the table in docs/reassess.md.
uint64_t first_seed() {
  const char* given = std::getenv("MISER_TEST_SEED");
  return given != nullptr ? std::stoull(given) : 1'000'000;
}

// In how many pairs of runs a check of the metric, or any if it is empty, finds a change.
int count_changes(int pairs, const TestQueue& before, const TestQueue& after, bool like, std::string_view metric = "") {
  int count = 0;
  for (int pair = 0; pair < pairs; ++pair) {
    const uint64_t seed = first_seed() + uint64_t{4} * pair;
    const run::Run first = before.measure(seed, seed + 1);
    const run::Run second = after.measure(like ? seed : seed + 2, seed + 3);
    const auto is_found = [&](const Check& check) {
      return metric.empty() ? check.direction != Direction::same
                            : check.metric == metric && check.direction == Direction::worse;
    };
    count += std::ranges::any_of(make_checks(pair_runs(first, second), summarize(first), summarize(second)), is_found)
                 ? 1
                 : 0;
  }
  fmt::print("utilisation {}, {} requests, {}: {} of {} {}\n", before.utilisation, before.requests,
             like ? "repeated" : "unrelated", count, pairs, metric);
  return count;
}

TEST(SimulatedQueue, CorrelatesNeighbours) {
  const run::Run run = TestQueue{.utilisation = 0.9}.measure(1, 1);
  EXPECT_GT(run::autocorrelation(sample_of(run::Metric::ttft, records_of(run, 0)).values(), 5), 0.5);
}

TEST(EqualRuns, ShowAChangeInAtMost5Of100Pairs) {
  for (const double utilisation : {0.3, 0.9}) {
    for (const run::Stated stated : {run::Stated::everything, run::Stated::nothing}) {
      const TestQueue queue = {.requests = 150, .utilisation = utilisation, .stated = stated};
      for (const bool like : {true, false}) EXPECT_LE(count_changes(100, queue, queue, like), 5);
    }
  }
}

TEST(EqualRuns, WithRareStallsShowAChangeInAtMost5Of100Pairs) {
  const TestQueue queue = {.requests = 150, .stalls = 0.02};
  EXPECT_LE(count_changes(100, queue, queue, true), 5);
}

TEST(NewTail, OfThreePercentIsCaught) {
  EXPECT_GE(count_changes(20, {.requests = 600}, {.requests = 600, .stalls = 0.03}, true, "ttft"), 18);
}

TEST(TenPercentRegression, IsCaughtInEachSegmentAloneAtAnyLoad) {
  for (const double utilisation : {0.3, 0.9}) {
    const TestQueue queue = {.requests = 150, .utilisation = utilisation};
    const auto caught = [&](double prefill, double decode, bool like, std::string_view metric) {
      return count_changes(
          20, queue, {.requests = 150, .utilisation = utilisation, .prefill = prefill, .decode = decode}, like, metric);
    };
    EXPECT_GE(caught(1.1, 1, true, "prefill"), 18);
    EXPECT_GE(caught(1, 1.1, true, "decode"), 18);
    EXPECT_GE(caught(1.1, 1.1, false, "tpot"), 18);
  }
}

TEST(TenPercentRegression, IsCaughtWithoutTheServersTimes) {
  TestQueue slower = {.stated = run::Stated::nothing};
  const TestQueue queue = slower;
  slower.prefill = 1.1;
  EXPECT_GE(count_changes(20, queue, slower, true, "prefill"), 18);
}

TEST(TenPercentRegression, IsCaughtInTheTailAlone) {
  for (const double utilisation : {0.3, 0.9}) {
    const TestQueue queue = {.requests = 800, .utilisation = utilisation};
    EXPECT_GE(count_changes(20, queue, {.requests = 800, .utilisation = utilisation, .tail = 1.1}, true, "prefill"),
              18);
  }
}

}  // namespace
}  // namespace miser::reassess
