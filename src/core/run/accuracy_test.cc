#include "core/run/accuracy.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <deque>
#include <random>

#include "core/base/result.h"

// Expected values are those of statsmodels 0.15 and SciPy 1.17, by the functions named.
namespace miser::run {
namespace {

struct TwoSides {
  std::deque<Record> kept;
  Records before;
  Records after;

  // `count` tasks; a side without a score does not have them.
  TwoSides& add(int count, std::optional<double> first, std::optional<double> second, const std::string& tag = "") {
    for (int i = 0; i < count; ++i) {
      const auto task = static_cast<int64_t>(kept.size());
      if (first) before.push_back(&kept.emplace_back(Record{.tag = tag, .score = first, .task = task}));
      if (second) after.push_back(&kept.emplace_back(Record{.tag = tag, .score = second, .task = task}));
    }
    return *this;
  }
  TwoSides& changed(int lost, int gained, const std::string& tag = "") {
    return add(lost, 1, 0, tag).add(gained, 0, 1, tag);
  }
  AccuracyChange compare() const { return *compare_accuracy(before, after); }
};

void expect_interval(const Interval& interval, double low, double high) {
  EXPECT_NEAR(interval.low, low, 1e-9);
  EXPECT_NEAR(interval.high, high, 1e-9);
}

// proportion_confint(method="wilson")
TEST(Accuracy, HasWilsonsInterval) {
  const auto interval = [](int right, int all) {
    return accuracy_of(TwoSides().add(right, 1, {}).add(all - right, 0, {}).before)->overall.interval;
  };
  expect_interval(interval(0, 10), 0, 0.2775327999);
  expect_interval(interval(1, 1), 0.2065493144, 1);
  expect_interval(interval(81, 263), 0.2552885199, 0.3662095770);
}

TEST(Accuracy, CountsATaskOnceAndAFailureAsWrong) {
  const std::vector<Record> records = {{.score = 1, .task = 1},
                                       {.score = 1, .task = 1},
                                       {.finish_reason = "length", .score = 0, .task = 1},
                                       {.outcome = Outcome::timeout, .score = 1, .task = 2},
                                       {.outcome = Outcome::refused, .task = 3},
                                       {.outcome = Outcome::cancelled, .task = 4},
                                       {.outcome = Outcome::refused}};
  const run::Run measured{.requests = records};
  const Accuracy accuracy = *accuracy_of(records_of(measured, 0));
  EXPECT_EQ(accuracy.overall.tasks, 3);
  EXPECT_DOUBLE_EQ(accuracy.overall.mean, 2.0 / 9);
  EXPECT_EQ(std::tuple(accuracy.requests, accuracy.failed, accuracy.cut_off), std::tuple(5, 2, 1));
}

// mcnemar(exact=True); the interval is Bonett and Price's formula, worked out in Python.
TEST(AccuracyChange, OfPairsIsMcNemarsExactTest) {
  for (const auto& [lost, gained, p] : {std::tuple{6, 0, 0.03125}, {1, 1, 1.0}, {40, 61, 0.0460440669}, {0, 0, 1.0}}) {
    EXPECT_NEAR(TwoSides().changed(lost, gained).add(9, 1, 1).compare().overall.p_value, p, 1e-9);
  }
  const AccuracyChange change = TwoSides().changed(12, 3).add(85, 1, 1).add(20, 0, {}).compare();
  EXPECT_TRUE(change.paired);
  EXPECT_NEAR(change.overall.difference(), -0.09, 1e-12);
  EXPECT_NEAR(change.overall.p_value, 0.03515625, 1e-9);
  expect_interval(change.overall.interval, -0.1655895584, -0.0108810298);
}

// confint_proportions_2indep(method="newcomb"), chi2_contingency
TEST(AccuracyChange, OfOtherTasksIsNotPaired) {
  const AccuracyChange change = TwoSides().add(56, 1, {}).add(14, 0, {}).add(48, {}, 1).add(32, {}, 0).compare();
  EXPECT_FALSE(change.paired);
  EXPECT_NEAR(change.overall.p_value, 0.0134094752, 1e-9);
  expect_interval(change.overall.interval, -0.3338726540, -0.0524314724);
}

// Twice multipletests(method="holm"), without the tag in which too little changed.
TEST(AccuracyChange, IsCorrectedForItsTags) {
  const AccuracyChange change = TwoSides()
                                    .changed(14, 1, "a")
                                    .changed(9, 1, "b")
                                    .changed(3, 4, "c")
                                    .changed(0, 0, "d")
                                    .add(5, 1, 1, "d")
                                    .compare();
  EXPECT_NEAR(change.overall.p_value, 2 * 0.0005350528, 1e-9);
  const std::array wanted = {2 * 0.0029296875, 2 * 0.04296875, 1.0, 1.0};
  ASSERT_EQ(change.tags.size(), wanted.size());
  for (size_t i = 0; i < wanted.size(); ++i) EXPECT_NEAR(change.tags[i].p_value, wanted[i], 1e-9);
}

// Of 400 comparisons on 10 tags of 50 tasks, in how many anything changes. A fifth of the scores are drawn anew, and
// then the first tag loses a share of its own. The counts are printed, for docs/eval.md.
int count_alarms(bool fractional, double lost_share) {
  std::mt19937_64 random(1);
  const auto uniform = [&] { return static_cast<double>(random() >> 11) * 0x1p-53; };
  const auto draw = [&] { return fractional ? uniform() : (uniform() < 0.7 ? 1.0 : 0.0); };
  int alarms = 0;
  for (int trial = 0; trial < 400; ++trial) {
    TwoSides sides;
    for (int task = 0; task < 500; ++task) {
      const double first = draw();
      const double second = uniform() < 0.2 ? draw() : first;
      sides.add(1, first, task % 10 == 0 && uniform() < lost_share ? 0 : second, std::to_string(task % 10));
    }
    const AccuracyChange change = sides.compare();
    const auto differs = [](const ScoreChange& each) { return each.sign(0.05) != 0; };
    alarms += differs(change.overall) || std::ranges::any_of(change.tags, differs) ? 1 : 0;
  }
  fmt::print("{} scores, {} of one tag's lost: {} of 400\n", fractional ? "fractional" : "whole", lost_share, alarms);
  return alarms;
}

TEST(AccuracyChange, RaisesFewFalseAlarmsOverManyTagsAndSeesALossInOne) {
  for (const bool fractional : {false, true}) {
    EXPECT_LE(count_alarms(fractional, 0), 20);
    EXPECT_GE(count_alarms(fractional, 0.6), 360);
  }
}

}  // namespace
}  // namespace miser::run
