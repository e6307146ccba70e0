#include "loop/reassess/applications.h"

#include <gtest/gtest.h>

#include "loop/isolate/application/test_application.h"

namespace miser::reassess {
namespace {

using namespace isolate::simulated;

traces::TraceSet with_reranker(double ms, unsigned seed) {
  SimulatedModel model;
  return simulate(
      [&](Script& s) {
        s.work("rerank", ms, traces::SpanKind::rerank);
        s.call(model, "answer", s.about(300), s.about(40));
      },
      {.seed = seed});
}

TEST(ApplicationComparison, FollowsTheStageThatWasFixed) {
  const auto compared =
      compare_applications(with_reranker(900, 1), with_reranker(100, 2), *run::Slo::parse("total.p95=1s"));
  EXPECT_EQ(compared.comparison.verdict, OverallChange::better);
  EXPECT_EQ(compared.comparison.target_met, true);
  EXPECT_EQ(compared.comparison.dominant->direction, Direction::better);
  EXPECT_EQ(compared.comparison.next, isolate::Cause::decode);
  EXPECT_EQ(compared.stages.at(0).stage, "rerank");
  EXPECT_NEAR(*compared.stages[0].before, 900, 45);
  EXPECT_NEAR(*compared.stages[0].after, 100, 5);
}

TEST(ApplicationComparison, SeesARegressionButNoChangeInChance) {
  EXPECT_EQ(compare_applications(with_reranker(100, 1), with_reranker(300, 2), {}).comparison.verdict,
            OverallChange::worse);
  const Comparison same = compare_applications(with_reranker(100, 1), with_reranker(100, 2), {}).comparison;
  EXPECT_EQ(same.verdict, OverallChange::no_change);
  EXPECT_EQ(same.target_met, std::nullopt);
  EXPECT_TRUE(same.warnings.empty());
}

TEST(ApplicationComparison, TurnsToAnEndpointThatNowMissesOrGotWorse) {
  const auto with_search = [](traces::TraceSet set, traces::TraceSet searches) {
    for (traces::Trace& trace : searches.traces) {
      trace.spans[0].name = "POST /search";
      set.traces.push_back(trace);
    }
    std::ranges::stable_sort(set.traces, {}, &traces::Trace::started);
    return set;
  };
  const auto compared =
      compare_applications(with_search(with_reranker(300, 1), with_reranker(10, 2)),
                           with_search(with_reranker(300, 3), with_reranker(900, 4)), *run::Slo::parse("total.p95=1s"));
  EXPECT_EQ(compared.before.endpoint, "POST /search");
  EXPECT_EQ(compared.comparison.verdict, OverallChange::worse);
  const auto within_target =
      compare_applications(with_search(with_reranker(900, 1), with_reranker(10, 2)),
                           with_search(with_reranker(900, 3), with_reranker(600, 4)), *run::Slo::parse("total.p95=3s"));
  EXPECT_EQ(within_target.after.endpoint, "POST /search");
  EXPECT_EQ(within_target.comparison.verdict, OverallChange::worse);
}

}  // namespace
}  // namespace miser::reassess
