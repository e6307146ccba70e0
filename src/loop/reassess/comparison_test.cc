#include "loop/reassess/comparison.h"

#include <gtest/gtest.h>

#include "core/base/json.h"
#include "loop/reassess/test_queue.h"

namespace miser::reassess {
namespace {

using isolate::Cause;
using run::Record;

// Whether a figure's name, such as "ttft.p95", starts so among the changes in that direction.
bool has(const Comparison& comparison, std::string_view figure, Direction direction) {
  return std::ranges::any_of(comparison.changes(), [&](const Check& check) {
    return (check.metric + "." + check.statistic).starts_with(figure) && check.direction == direction;
  });
}

bool warns(const Comparison& comparison, std::string_view words) {
  return std::ranges::any_of(comparison.warnings,
                             [&](const std::string& each) { return each.find(words) != each.npos; });
}

Comparison compare_queues(const TestQueue& before, const TestQueue& after, std::string_view slo = "") {
  return compare(before.measure(1, 1), after.measure(1, 2),
                 slo.empty() ? std::nullopt : std::optional(*run::Slo::parse(slo)));
}

// Two equal runs, after edit(record, is_second) on every record.
template <class Edit>
Comparison compare_edited(Edit edit, const run::Prices& prices = {}) {
  std::array runs = {TestQueue().measure(1, 1), TestQueue().measure(1, 2)};
  for (const bool is_second : {false, true}) {
    runs.at(is_second ? 1 : 0).prices = prices;
    for (Record& record : runs.at(is_second ? 1 : 0).requests) edit(record, is_second);
  }
  return compare(runs[0], runs[1], std::nullopt);
}

TEST(Comparison, FindsNoChangeBetweenARunAndItself) {
  const run::Run run = TestQueue().measure(1, 1);
  const Comparison comparison = compare(run, run, std::nullopt);
  const Json json = to_json(comparison);
  EXPECT_EQ(json.at("verdict"), "no_change");
  EXPECT_TRUE(json.at("target_met").is_null());
  EXPECT_EQ(json.at("changes"), Json::array());
  EXPECT_TRUE(comparison.paired);
  EXPECT_FALSE(comparison.fails());
  EXPECT_EQ(comparison.warnings, std::vector<std::string>());
}

TEST(Comparison, SaysThatTheQueueShrankAndWhatDominatesNext) {
  const Comparison comparison =
      compare_queues({.utilisation = 1.2}, {.slots = 12, .utilisation = 0.2}, "ttft.p95=300ms");
  EXPECT_EQ(comparison.verdict, OverallChange::better);
  EXPECT_EQ(comparison.target_met, true);
  EXPECT_EQ(comparison.dominant->cause, Cause::queue);
  EXPECT_EQ(comparison.dominant->direction, Direction::better);
  EXPECT_EQ(comparison.next, Cause::prefill);
  EXPECT_TRUE(has(comparison, "ttft.p95", Direction::better));
  EXPECT_FALSE(comparison.fails());
}

TEST(Comparison, FailsAMissedTargetEvenIfThingsGotBetter) {
  const Comparison comparison = compare_queues({}, {.prefill = 0.8}, "ttft.p95=50ms");
  EXPECT_EQ(comparison.verdict, OverallChange::better);
  EXPECT_EQ(comparison.target_met, false);
  EXPECT_TRUE(comparison.fails());
}

TEST(Comparison, IsMixedIfOneSegmentPaysForAnother) {
  const Comparison comparison = compare_queues({}, {.prefill = 0.7, .decode = 1.2});
  EXPECT_EQ(comparison.verdict, OverallChange::mixed);
  EXPECT_TRUE(has(comparison, "prefill", Direction::better));
  EXPECT_TRUE(has(comparison, "decode", Direction::worse));
  EXPECT_TRUE(comparison.fails());
}

// Holds each reply back until `chunks` of it are ready, as a proxy that buffers does.
void buffer(Record& record, size_t chunks) {
  for (size_t i = 0; i < record.chunks.size(); ++i) {
    record.chunks[i].at = record.chunks[std::min((i / chunks + 1) * chunks, record.chunks.size()) - 1].at;
  }
  record.first_answer = record.chunks.front().at;
  record.server = {};
}

TEST(Comparison, TakesTheEndOfBufferingForBetterAndItsStartForWorse) {
  for (const size_t chunks : {4, 1000}) {
    for (const bool starts : {false, true}) {
      const Comparison comparison =
          compare_edited([&](Record& record, bool is_second) { buffer(record, is_second == starts ? chunks : 1); });
      EXPECT_EQ(comparison.verdict, starts ? OverallChange::worse : OverallChange::better) << comparison.headline;
      EXPECT_TRUE(warns(comparison, "larger bursts"));
    }
  }
}

// 200 requests at light load, whose times vary a little, as shape(request, is_second) leaves them.
template <class Shape>
Comparison compare_shaped(std::string_view slo, Shape shape) {
  const auto measure = [&](bool is_second) {
    Dice dice(is_second ? 2 : 1);
    return run::test_run(200, 5000, run::Stated::everything, [&](int, run::TestRequest& request) {
      shape(request, is_second);
      for (double* ms : {&request.queue, &request.prefill, &request.gap}) *ms *= dice.factor(0.03);
    });
  };
  return compare(measure(false), measure(true), *run::Slo::parse(slo));
}

TEST(Comparison, LetsTheWaitDecideWhenTimeMovesBetweenItsSegments) {
  for (const auto& [prefill, verdict] :
       {std::pair{200.0, OverallChange::better}, {600.0, OverallChange::no_change}, {900.0, OverallChange::worse}}) {
    const Comparison comparison = compare_shaped("chat", [slower = prefill](run::TestRequest& request, bool is_second) {
      request.queue = is_second ? 0 : 500;
      request.prefill = is_second ? slower : 100;
    });
    EXPECT_EQ(comparison.verdict, verdict) << comparison.headline;
    EXPECT_TRUE(has(comparison, "prefill", Direction::worse));
  }
}

Comparison compare_shorter_replies(std::string_view slo, double gap) {
  return compare_shaped(slo, [gap](run::TestRequest& request, bool is_second) {
    request.output_tokens = is_second ? 12 : 80;
    request.gap = is_second ? gap : 20;
  });
}

TEST(Comparison, JudgesDecodeByARequestsTimeUnlessTheTargetIsAboutPace) {
  const Comparison sooner = compare_shorter_replies("total.p95=1s", 24);
  EXPECT_EQ(sooner.verdict, OverallChange::better);
  EXPECT_EQ(sooner.dominant->cause, Cause::decode);
  EXPECT_EQ(sooner.dominant->direction, Direction::better);
  EXPECT_TRUE(sooner.findings.front().starts_with("Replies end sooner, though their tokens come more slowly"));

  const Comparison slower = compare_shorter_replies("tpot.p95=15ms", 24);
  EXPECT_EQ(slower.verdict, OverallChange::mixed);
  EXPECT_EQ(slower.dominant->direction, Direction::worse);
  EXPECT_EQ(compare_shorter_replies("total.p95=1s", 50).verdict, OverallChange::mixed);
}

Comparison compare_new_tail(int requests) {
  run::Run after = TestQueue{.requests = requests}.measure(1, 2);
  for (Record& record : after.requests) {
    if (record.conversation % 33 != 20) continue;
    for (run::Chunk& chunk : record.chunks) chunk.at += 5000;
    record.first_answer = record.chunks.front().at;
    record.ended += 5000;
  }
  return compare(TestQueue{.requests = requests}.measure(1, 1), after, std::nullopt);
}

TEST(Comparison, SeesANewTailOfThreePercentOrNamesItAsADoubt) {
  const Comparison seen = compare_new_tail(300);
  EXPECT_EQ(seen.verdict, OverallChange::worse);
  EXPECT_TRUE(has(seen, "ttft.outliers", Direction::worse));
  const Comparison doubted = compare_new_tail(100);
  EXPECT_NE(doubted.headline.find("There may be a new tail"), std::string::npos) << doubted.headline;
  EXPECT_TRUE(warns(doubted, "runs of about 340 requests could tell"));
}

TEST(Comparison, PassesOverAChangeThatIsCertainButSlight) {
  EXPECT_EQ(compare_queues({.requests = 2000, .utilisation = 0.05},
                           {.requests = 2000, .utilisation = 0.05, .prefill = 1.02, .decode = 1.02})
                .verdict,
            OverallChange::no_change);
}

TEST(Comparison, NamesAnInferredSegmentOnlyWhereTheFirstTokenChanged) {
  const TestQueue silent = {.stated = run::Stated::nothing};
  const Comparison slower = compare_queues(silent, {.stated = run::Stated::nothing, .prefill = 1.2});
  EXPECT_TRUE(has(slower, "prefill", Direction::worse));
  run::Run misjudged = silent.measure(1, 2);
  misjudged.endpoint.round_trips_ms = {15};
  EXPECT_EQ(compare(silent.measure(1, 1), misjudged, std::nullopt).verdict, OverallChange::no_change);
}

TEST(Comparison, SeesErrorsWhetherScatteredOrAllAtOnce) {
  for (const bool at_once : {false, true}) {
    const Comparison comparison = compare_edited([&](Record& record, bool is_second) {
      const bool fails = at_once ? record.conversation > 200 : record.conversation % 30 == 7;
      if (is_second && fails) record.outcome = run::Outcome::refused;
    });
    EXPECT_EQ(comparison.verdict, OverallChange::worse);
    EXPECT_TRUE(has(comparison, "errors", Direction::worse));
  }
  const auto fail_one = [](Record& record, bool is_second) {
    if (is_second && record.conversation == 9) record.outcome = run::Outcome::timeout;
  };
  EXPECT_EQ(compare_edited(fail_one).verdict, OverallChange::no_change);
}

TEST(Comparison, ComparesOnlyErrorsIfNothingSucceeded) {
  const Comparison comparison = compare_edited([](Record& record, bool is_second) {
    if (is_second) record.outcome = run::Outcome::http;
  });
  EXPECT_EQ(comparison.headline, "Worse: the error rate rose from 0% to 100%.");
  EXPECT_TRUE(warns(comparison, "too few"));
}

TEST(Comparison, SeesCostAndQualityGetWorse) {
  const Comparison comparison = compare_edited(
      [](Record& record, bool is_second) {
        record.tokens.cached = is_second ? 0 : *record.tokens.prompt / 5;
        record.score = record.conversation % (is_second ? 5 : 10) == 0 ? 0 : 1;
      },
      {.input = 1, .cached = 0.1});
  EXPECT_TRUE(has(comparison, "cost", Direction::worse));
  EXPECT_TRUE(has(comparison, "quality", Direction::worse));

  std::array runs = {TestQueue().measure(1, 1), TestQueue().measure(1, 2)};
  runs[0].prices.hourly = 2;
  runs[1].prices.hourly = 2.2;
  EXPECT_TRUE(has(compare(runs[0], runs[1], std::nullopt), "cost", Direction::worse));
}

TEST(Comparison, WarnsOfOtherWorkloadsLoadsAndOutputLengths) {
  const Comparison other =
      compare(TestQueue().measure(1, 1), TestQueue{.utilisation = 0.6}.measure(2, 2), std::nullopt);
  EXPECT_FALSE(other.paired);
  EXPECT_TRUE(warns(other, "workloads differ"));
  EXPECT_TRUE(warns(other, "loads differ: 3 requests a second before, 6 requests a second after"));
  const auto lengthen = [](Record& record, bool is_second) { record.tokens.output = is_second ? 1023 : 300; };
  EXPECT_TRUE(warns(compare_edited(lengthen), "Output lengths differ: 300 tokens on average before, 1023 after."));
}

TEST(Comparison, SaysWhenRunsAreTooShortToTell) {
  const Comparison comparison = compare_queues({.requests = 4}, {.requests = 4, .decode = 2});
  EXPECT_EQ(comparison.verdict, OverallChange::no_change);
  EXPECT_TRUE(warns(comparison, "cannot tell that from chance"));
}

TEST(Comparison, SeesALongSpellOfQueueingThatTheOtherRunLacks) {
  const auto measure = [](uint64_t seed, double peak) {
    Dice dice(seed);
    return run::test_run(90, 200, run::Stated::nothing, [&](int i, run::TestRequest& request) {
      request.prompt_tokens += static_cast<int>(seed);
      request.prefill = 300 + 300 * dice.uniform();
      request.queue = peak * std::max(1 - std::abs(i - 45) / 35.0, 0.0);
    });
  };
  EXPECT_EQ(compare(measure(1, 1000), measure(2, 0), std::nullopt).verdict, OverallChange::better);
  EXPECT_EQ(compare(measure(1, 0), measure(2, 1000), std::nullopt).verdict, OverallChange::worse);
}

TEST(Comparison, DoesNotPassAQueueThatGrewWithinTheBlocks) {
  const auto measure = [](double growth) {
    run::Run run = run::test_run(96, 250, run::Stated::nothing,
                                 [&](int i, run::TestRequest& request) { request.queue = i % 12 == 11 ? growth : 0; });
    run.phases[0].name = run::Phase::kInterleaved;
    run.phases[0].unsustained = growth > 0;
    return run;
  };
  const Comparison comparison = compare(measure(0), measure(300), run::Slo::chat());
  EXPECT_EQ(comparison.verdict, OverallChange::worse);
  EXPECT_FALSE(comparison.target_met.has_value());
  EXPECT_EQ(compare(measure(300), measure(300), run::Slo::chat()).verdict, OverallChange::no_change);
  EXPECT_EQ(compare(measure(300), measure(0), run::Slo::chat()).target_met, true);
}

TEST(Comparison, ComparesSweepsAtOneRate) {
  const auto sweep = [](int bearable) {
    run::Run run = run::test_run(240, 3000, run::Stated::everything, [&](int i, run::TestRequest& request) {
      request.phase = i / 80;
      request.queue = request.phase > bearable ? 2000 + i * 37 % 50 : 0;
    });
    for (const int phase : {0, 1, 2}) run.phases[phase].rate = 1 << phase;
    run.main_phase = bearable;
    run.slo = "chat";
    return run;
  };
  const Comparison comparison = compare(sweep(1), sweep(0), std::nullopt);
  EXPECT_EQ(comparison.after.phase, 1);
  EXPECT_EQ(comparison.verdict, OverallChange::worse);
  EXPECT_EQ(comparison.target_met, true);
  EXPECT_EQ(comparison.findings.back(), "The highest rate that meets the target was 2, and is 1.");
  run::Run swamped = sweep(0);
  swamped.phases[0].unsustained = true;
  EXPECT_EQ(compare(sweep(0), swamped, std::nullopt).target_met, false);
}

}  // namespace
}  // namespace miser::reassess
