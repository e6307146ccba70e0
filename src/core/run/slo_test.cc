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
  EXPECT_EQ(slo_from("instant").text(), "ttft.p95=300ms,errors=1%");
  EXPECT_EQ(slo_from("voice").text(), "ttft.p95=800ms,errors=1%");
  EXPECT_EQ(Slo::chat().text(), "ttft.p95=1s,errors=1%");
  EXPECT_EQ(slo_from("Chat, TTFT.p95 = 0.5 s, errors=0.05,").text(), "ttft.p95=500ms,errors=5%");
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
  EXPECT_EQ(judge_with(0, Outcome::ok, "chat").sentence(), "Target met: ttft.p95 is 21 ms, within 1 s.");
  const Verdict verdict = judge_with(0, Outcome::ok, "chat,total.p50=90ms");
  EXPECT_EQ(verdict.met, false);
  EXPECT_EQ(verdict.sentence(), "Target missed: total.p50 is 91 ms, over 90 ms.");
}

TEST(Verdict, CountsARefusalAsAnErrorAndAMiss) {
  EXPECT_EQ(judge_with(1, Outcome::refused, "ttft.p99=1s").met, true);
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
  EXPECT_EQ(judge_with(50, Outcome::cancelled, "chat").met, true);
  EXPECT_EQ(judge_with(50, Outcome::interrupted, "chat").met, true);
  const auto shape = [](int i, TestRequest& request) {
    if (i >= 50) request = {.at = request.at, .network = 5000, .outcome = Outcome::interrupted};
  };
  EXPECT_EQ(judge(test_run(100, 100, Stated::nothing, shape), 0, Slo::chat()).met, false);
}

TEST(Verdict, IsOpenWhereALimitCannotBeMeasured) {
  const auto shape = [](int, TestRequest& request) { request.output_tokens = 1; };
  const Verdict verdict = judge(test_run(10, 100, Stated::nothing, shape), 0, slo_from("chat,itl.p99=50ms"));
  EXPECT_FALSE(verdict.met.has_value());
  EXPECT_EQ(verdict.sentence(), "Target not judged: itl.p99 could not be measured.");
  EXPECT_FALSE(judge(Records(), Slo::chat()).met.has_value());
}

}  // namespace
}  // namespace miser::run
