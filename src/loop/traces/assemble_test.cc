#include "loop/traces/assemble.h"

#include <gtest/gtest.h>

#include <random>

#include "loop/traces/test_spans.h"

namespace miser::traces {
namespace {

using Notes = std::vector<std::string>;

constexpr int kServer = 2;
constexpr int kClient = 3;

std::string only_outline(const TraceSet& set) {
  EXPECT_EQ(set.traces.size(), 1u);
  return outline_of(set.traces.at(0));
}

TEST(Assemble, TakesSpansInAnyOrderAndTwice) {
  std::vector<TestSpan> spans = {
      {"root", "", 5, 105}, {"late", "root", 60, 90}, {"early", "root", 15, 50}, {"inner", "early", 20, 30}};
  spans.push_back(spans[1]);
  std::minstd_rand dice(1);
  for (int round = 0; round < 20; ++round) {
    std::ranges::shuffle(spans, dice);
    const TraceSet set = test_traces(spans);
    EXPECT_EQ(only_outline(set), "root 0-100, early<root 10-45, inner<early 15-25, late<root 55-85");
    EXPECT_EQ(set.notes, Notes{"1 duplicate span was dropped."});
    EXPECT_EQ(set.traces[0].started, 1'700'000'000'005);
    EXPECT_FALSE(set.traces[0].repaired);
  }
}

TEST(Assemble, KeepsTheFinishedCopyOfASpan) {
  const TestSpan begun = {.name = "root", .more = {{"endTimeUnixNano", "0"}}}, ended = {"root", "", 0, 70};
  EXPECT_EQ(only_outline(test_traces({begun, ended})), "root 0-70");
  EXPECT_EQ(only_outline(test_traces({ended, begun})), "root 0-70");
}

TEST(Assemble, PutsAServersOrphanBelowTheRootToo) {
  const TraceSet set =
      test_traces({{"root", "", 0, 100, Json::object(), kServer}, {"orphan", "lost", 10, 90, Json::object(), kServer}});
  EXPECT_EQ(only_outline(set), "root 0-100, orphan<root 10-90");
}

TEST(Assemble, PutsAnOrphanBelowTheRoot) {
  const TraceSet set = test_traces({{"root", "", 0, 100}, {"orphan", "lost", 10, 140}, {"child", "orphan", 20, 30}});
  EXPECT_EQ(only_outline(set), "root 0-100, orphan<root 10-140, child<orphan 20-30");
  EXPECT_EQ(set.notes, Notes{"1 span was put below the root, since the parent is missing."});
  EXPECT_TRUE(set.traces[0].repaired);
}

TEST(Assemble, TakesASpanWhoseParentIsTheCallersAsARoot) {
  const TraceSet set = test_traces({{"root", "caller", 0, 100}, {"child", "root", 10, 20}});
  EXPECT_EQ(only_outline(set), "root 0-100, child<root 10-20");
  EXPECT_EQ(set.notes, Notes{});
}

TEST(Assemble, MakesUpARootThatNoTraceHas) {
  const TraceSet set = test_traces({{"a", "lost", 10, 90}, {"b", "lost", 30, 50}});
  EXPECT_EQ(only_outline(set), "(no root span) 0-80, a<(no root span) 0-80, b<(no root span) 20-40");
  EXPECT_EQ(set.notes, Notes{"1 trace has no root span, and may have taken longer than the spans show."});
}

TEST(Assemble, LeavesOutRequestsThatHadNotEnded) {
  for (const std::string caller : {"", "caller"}) {
    const TraceSet set = test_traces({{"root", caller, 0, 900},
                                      {"search", "root", 0, 30},
                                      {"model", "root", 30, 900},
                                      {.name = "search", .parent = "root", .start = 500, .end = 530, .trace = "u"},
                                      {.name = "search", .parent = "root", .start = 600, .end = 630, .trace = "v"},
                                      {.name = "model", .parent = "root", .start = 630, .end = 800, .trace = "v"}});
    EXPECT_EQ(only_outline(set), "root 0-900, search<root 0-30, model<root 30-900");
    EXPECT_EQ(set.notes, Notes{"2 traces were left out, since the root span is missing."});
  }
}

TEST(Assemble, SplitsTheRequestsOfACallerThatKeepsOneTraceId) {
  const TraceSet set = test_traces({{"one", "caller", 0, 10, {}, kServer}, {"two", "caller", 500, 520, {}, kServer}});
  ASSERT_EQ(set.traces.size(), 2u);
  EXPECT_EQ(outline_of(set.traces[1]), "two 0-20");
}

TEST(Assemble, CutsCyclesAtTheirFirstSpan) {
  TraceSet set = test_traces({{"b", "a", 10, 20}, {"a", "c", 0, 50}, {"c", "b", 12, 18}});
  EXPECT_EQ(only_outline(set), "a 0-50, b<a 10-20, c<b 12-18");
  EXPECT_EQ(set.notes, Notes{"1 cycle of parents was cut."});
  set = test_traces({{"root", "", 0, 50}, {"self", "self", 10, 20}});
  EXPECT_EQ(only_outline(set), "root 0-50, self<root 10-20");
}

TEST(Assemble, EndsASpanOfNegativeLengthWithItsChildren) {
  const TraceSet set = test_traces({{"root", "", 0, 100},
                                    {"open", "root", 10, 5},
                                    {"child", "open", 20, 60},
                                    {.name = "root", .start = 7, .end = 3, .trace = "u"}});
  EXPECT_EQ(only_outline(set), "root 0-100, open<root 10-60, child<open 20-60");
  EXPECT_EQ(set.notes, (Notes{"1 trace was left out, since the root span has no valid end.",
                              "1 span has no valid end, so only the children's time counts."}));
}

TEST(Assemble, CentresAServerWithAnotherClockInItsCall) {
  for (const double skew : {-3'600'000, -30, 30, 5000}) {
    const TraceSet set = test_traces({{"root", "", 0, 200},
                                      {"call", "root", 50, 150, {}, kClient},
                                      {"serve", "call", 60 + skew, 140 + skew, {}, kServer, "far"},
                                      {"work", "serve", 70 + skew, 100 + skew, {}, 1, "far"}});
    EXPECT_EQ(only_outline(set), "root 0-200, call<root 50-150, serve<call 60-140, work<serve 70-100") << skew;
    EXPECT_EQ(set.notes, Notes{"1 span was moved into the parent, since the two clocks differ."});
  }
}

TEST(Assemble, LeavesWorkThatOutlastsItsParentWhereItIs) {
  const Json post = {{"http.request.method", "POST"}}, stream = {{"gen_ai.request.stream", true}};
  const TraceSet set = test_traces({{"root", "", 0, 400},
                                    {"headers", "root", 10, 210, post, kClient},
                                    {"stream", "headers", 200, 350, stream, kServer, "far"},
                                    {"job", "root", 500, 600, {}, 5, "worker"}});
  EXPECT_EQ(only_outline(set), "root 0-400, headers<root 10-210, stream<headers 200-350, job<root 500-600");
  EXPECT_EQ(set.notes, Notes{});
}

TEST(Assemble, CutsABackdatedSpanAtItsParentsStart) {
  const TraceSet set = test_traces({{"root", "", 50, 150}, {"wait", "root", 0, 70}});
  EXPECT_EQ(only_outline(set), "root 0-100, wait<root 0-20");
  EXPECT_EQ(set.notes, Notes{"1 span was cut to start no earlier than the parent."});
}

TEST(Assemble, TurnsThePhasesOfMisersOwnSpansIntoTimes) {
  const Json chat = {{"gen_ai.operation.name", "chat"}, {"gen_ai.request.model", "m"}};
  const TraceSet set = test_traces({{"chat", "", 0, 100, chat, kServer},
                                    {"tokenize", "chat", 0, 1},
                                    {"queue", "chat", 1, 41},
                                    {"prefill", "chat", 41, 60},
                                    {"decode", "chat", 60, 100}});
  EXPECT_EQ(only_outline(set), "chat 0-100");
  EXPECT_EQ(set.traces[0].spans[0].call.queue, 40);
  EXPECT_EQ(set.traces[0].spans[0].call.prefill, 19);
}

TEST(Assemble, TakesATraceThatIsAsDeepAsItIsLong) {
  constexpr int kDepth = 100'000;
  SpanGroups groups;
  for (uint64_t id = kDepth; id > 0; --id) {
    groups.add({.trace_id = "t", .linked = {.id = id, .parent_id = id - 1, .start_ns = 0, .end_ns = 1000}});
  }
  const TraceSet set = assemble(groups.take());
  ASSERT_EQ(set.traces.at(0).spans.size(), size_t{kDepth});
  EXPECT_EQ(set.traces[0].spans.back().parent, kDepth - 2);
}

}  // namespace
}  // namespace miser::traces
