#include "core/run/slo.h"

#include <gtest/gtest.h>

#include "core/run/test_runs.h"

namespace miser::run {
namespace {

Slo slo_from(std::string_view text) { return *Slo::parse(text); }

// Of 100 requests with a first token at 21 ms, the first few end otherwise.
Verdict judge_with(int count, Outcome outcome, std::string_view slo) {
  const auto shape = [&](int i, TestRequest& request) { request.outcome = i < count ? outcome : Outcome::ok; };
  return judge(test_run(100, 100, Stated::nothing, shape), 0, slo_from(slo));
}

TEST(Slo, ReadsListsAndPresetsAndWritesThemBack) {
  const std::string list = "ttft.p95=600ms,itl.p99.9=80.5ms,total.p95=3s,errors=0.1%";
  EXPECT_EQ(slo_from(list).text(), list);
  EXPECT_EQ(slo_from("instant").text(), "ttfa.p95=300ms,errors=1%");
  EXPECT_EQ(slo_from("voice").text(), "ttfa.p95=800ms,errors=1%");
  EXPECT_EQ(Slo::chat().text(), "ttfa.p95=1s,errors=1%");
  EXPECT_EQ(slo_from("Chat, TTFA.p95 = 0.5 s, errors=0.05,").text(), "ttfa.p95=500ms,errors=5%");
}

TEST(Slo, NamesWhatItCannotRead) {
  for (const auto& [text, hint] : {std::pair{"fast", "instant, voice, chat"},
                                   {"chat,ttfb.p95=1s", "\"ttfb.p95=1s\""},
                                   {"ttft=1s", "as in ttft.p95"},
                                   {"ttft.p101=1s", "percentile"},
                                   {"ttft.pnan=1s", "percentile"},
                                   {"ttft.p95=600", "with a unit"},
                                   {"ttft.p95=0ms", "above 0"},
                                   {"errors=1", "errors=1%"},
                                   {"errors=101%", "errors=1%"},
                                   {" , ", "empty"}}) {
    const Result<Slo> slo = Slo::parse(text);
    ASSERT_FALSE(slo.ok()) << text;
    EXPECT_EQ(slo.error().kind, ErrorKind::usage);
    EXPECT_NE(slo.error().message.find(hint), std::string::npos) << slo.error().message;
  }
}

TEST(Slo, AdmitsOnlySuccessesWithinEveryLimit) {
  const Slo slo = slo_from("ttft.p95=50ms,itl.p99=15ms");
  EXPECT_TRUE(slo.admits(test_record({})));
  EXPECT_TRUE(slo.admits(test_record({.output_tokens = 1})));
  EXPECT_FALSE(slo.admits(test_record({.queue = 40})));
  EXPECT_FALSE(slo.admits(test_record({.lag = 40})));
  EXPECT_FALSE(slo.admits(test_record({.gap = 16})));
  EXPECT_FALSE(slo.admits(test_record({.outcome = Outcome::refused})));
}

TEST(Verdict, SaysWhichLimitIsMissed) {
  EXPECT_EQ(judge_with(0, Outcome::ok, "chat").sentence(), "Target met: ttfa.p95 is 21 ms, within 1 s.");
  const Verdict verdict = judge_with(0, Outcome::ok, "chat,total.p50=90ms");
  EXPECT_EQ(verdict.met, false);
  EXPECT_EQ(verdict.sentence(), "Target missed: total.p50 is 91 ms, over 90 ms.");
}

TEST(Verdict, CountsARefusalAsAnErrorAndAMiss) {
  EXPECT_EQ(judge_with(1, Outcome::refused, "chat").met, true);
  EXPECT_EQ(judge_with(2, Outcome::refused, "chat").sentence(), "Target missed: 2% of the requests failed, over 1%.");
  EXPECT_EQ(judge_with(5, Outcome::refused, "chat,errors=50%").met, true);
  const Verdict verdict = judge_with(6, Outcome::refused, "chat,errors=50%");
  EXPECT_EQ(verdict.met, false);
  EXPECT_EQ(verdict.limits[0].observed->value, 21);
  EXPECT_DOUBLE_EQ(verdict.limits[0].missed_share, 0.06);
  EXPECT_EQ(judge_with(100, Outcome::timeout, "chat,errors=100%").met, false);
}

TEST(Verdict, AddsFailuresToLateRequests) {
  const auto shape = [](int i, TestRequest& request) {
    if (i < 4) request.outcome = Outcome::http;
    if (i > 95) request.queue = 2000;
  };
  EXPECT_EQ(judge(test_run(100, 100, Stated::nothing, shape), 0, slo_from("chat,errors=5%")).met, false);
}

TEST(Verdict, PassesOverRequestsThatTheClientEndedUnlessTheyWereAlreadyLate) {
  EXPECT_EQ(judge_with(25, Outcome::cancelled, "chat").met, true);
  EXPECT_EQ(judge_with(25, Outcome::interrupted, "chat").met, true);
  const auto shape = [](int i, TestRequest& request) {
    if (i >= 50) request = {.at = request.at, .network = 5000, .outcome = Outcome::interrupted};
  };
  EXPECT_EQ(judge(test_run(100, 100, Stated::nothing, shape), 0, Slo::chat()).met, false);
}

TEST(Verdict, CountsCancelledRequestsThatWereLateAgainstAllThatHadAToken) {
  const auto with_late = [](int late, int successes) {
    auto measured = test_run(200, 100, Stated::nothing, [&](int i, TestRequest& request) {
      if (i < late) request = {.at = request.at, .network = 2000, .outcome = Outcome::cancelled};
    });
    for (Record& record : measured.requests) {
      if (record.conversation < 200 - successes) record.outcome = Outcome::cancelled;
    }
    return judge(measured, 0, Slo::chat()).met;
  };
  EXPECT_EQ(with_late(60, 140), false);
  EXPECT_EQ(with_late(60, 0), false);
  EXPECT_EQ(with_late(6, 80), true);
  EXPECT_FALSE(with_late(6, 0).has_value());
}

TEST(Verdict, IsOpenWhereALimitCannotBeMeasured) {
  const auto shape = [](int, TestRequest& request) { request.output_tokens = 1; };
  const Verdict verdict = judge(test_run(100, 100, Stated::nothing, shape), 0, slo_from("chat,itl.p99=50ms"));
  EXPECT_FALSE(verdict.met.has_value());
  EXPECT_EQ(verdict.sentence(), "Target not judged: itl.p99 could not be measured.");
  EXPECT_FALSE(judge(Records(), Slo::chat()).met.has_value());
}

TEST(Verdict, OfAPresetCountsToTheAnswerAfterAnyReasoning) {
  run::Run run = test_run(100, 100, Stated::nothing, [](int, TestRequest& request) { request.gap = 500; });
  for (Record& record : run.requests) record.first_answer = record.chunks[4].at;
  EXPECT_EQ(judge(run, 0, Slo::chat()).sentence(), "Target missed: ttfa.p95 is 2.02 s, over 1 s.");
  EXPECT_EQ(judge(run, 0, slo_from("ttft.p95=1s")).met, true);
}

TEST(Slo, OfAnOlderRunIsThePresetThatItWasGiven) {
  run::Run run{.settings = {{"slo", {"voice"}}}, .slo = "ttft.p95=800ms,errors=1%"};
  EXPECT_EQ(slo_of(run)->text(), "ttfa.p95=800ms,errors=1%");
  run.settings["slo"] = {"ttft.p95=800ms"};
  EXPECT_EQ(slo_of(run)->text(), run.slo);
}

// The first `late` of the requests wait 2 s.
Verdict judge_few(int requests, int late, const Slo& slo) {
  const auto shape = [late](int i, TestRequest& request) { request.queue = i < late ? 2000 : 0; };
  return judge(test_run(requests, 100, Stated::nothing, shape), 0, slo);
}

TEST(Verdict, IsNotMetOnTooFewRequests) {
  EXPECT_EQ(judge_few(71, 0, Slo::chat()).sentence(),
            "Target not judged: ttfa.p95 takes at least 72 requests, and there were 71.");
  EXPECT_EQ(judge_few(72, 0, Slo::chat()).met, true);
  EXPECT_EQ(judge_few(3, 0, Slo::chat().tentatively()).met, true);
  EXPECT_EQ(judge_few(10, 0, slo_from("itl.p99=1s")).sentence(),
            "Target not judged: itl.p99 takes at least 368 token gaps, and there were 70.");
  // The least n for which p^n is at most 0.025.
  for (const auto& [slo, needed] : {std::pair{"ttft.p1=1s", 1},
                                    {"ttft.p50=1s", 6},
                                    {"ttft.p90=1s", 36},
                                    {"chat,total.p99=1s", 368},
                                    {"ttft.p100=1s", 72},
                                    {"itl.p99=1s", 1}}) {
    EXPECT_EQ(slo_from(slo).requests_needed(), needed) << slo;
  }
}

// Of ten requests at a true p95 of the limit, two or more are late with a chance of 8.6%, and three with 1.2%.
TEST(Verdict, IsMissedOnFewRequestsOnlyBeyondChance) {
  EXPECT_EQ(judge_few(10, 2, Slo::chat()).met, std::nullopt);
  EXPECT_EQ(judge_few(10, 3, Slo::chat()).met, false);
  EXPECT_EQ(judge_few(1, 1, Slo::chat()).met, std::nullopt);
  EXPECT_EQ(judge_few(2, 2, Slo::chat()).met, false);
  EXPECT_EQ(judge_few(10, 1, slo_from("ttft.p100=1s")).met, false);
}

}  // namespace
}  // namespace miser::run
