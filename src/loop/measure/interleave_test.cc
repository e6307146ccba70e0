#include "loop/measure/interleave.h"

#include <gtest/gtest.h>

#include "loop/measure/test_run.h"

namespace miser::measure {
namespace {

// Two endpoints on one machine, whose clock is the sum of theirs, since only one of them ever runs.
class TwoEndpoints : public testing::Test {
 protected:
  Result<std::array<run::Run, 2>> measure(const Load& load, int64_t block) {
    for (int side = 0; side < 2; ++side) {
      clients.at(side).spoil = [this, side](size_t, Reply& reply) {
        order.push_back(side);
        clients.at(side).first_ms = 50 * (1 + drift * (clients[0].now() + clients[1].now()) / 1000);
        if (side == 1) clients[1].first_ms += backlog * static_cast<double>(std::ranges::count(order, 1) % 10);
        if (side == 1 && std::ssize(order) > second_dies_after) reply.record.outcome = run::Outcome::connection;
      };
    }
    MISER_ASSIGN(Workload workload, Workload::load(options));
    const MeasureSide on_client = [&](int side, const Plan& plan, Workload& prompts, const Watcher& watcher) {
      return measure_on(clients.at(side), {}, plan, prompts, watcher);
    };
    return interleave(on_client, {.cold_requests = 0, .load = load}, block, workload);
  }

  std::array<VirtualClient, 2> clients;
  WorkloadOptions options = VirtualRun().options;
  double drift = 0;    // of the first token's time, each second
  double backlog = 0;  // what each of ten requests in a row adds to the next one's wait at the second endpoint
  int second_dies_after = 1'000'000;
  std::vector<int> order;  // of the requests' endpoints
};

TEST_F(TwoEndpoints, TakeTurnsInRandomOrderAndEachGoesFirstEquallyOften) {
  const auto runs = *measure({.requests = 96}, 4);
  ASSERT_EQ(order.size(), 192);
  std::string firsts;
  for (size_t round = 0; round < 24; ++round) {
    const int first = order[8 * round];
    firsts += std::to_string(first);
    for (size_t i = 0; i < 8; ++i) EXPECT_EQ(order[8 * round + i], i < 4 ? first : 1 - first);
  }
  EXPECT_EQ(std::ranges::count(firsts, '0'), 12);
  EXPECT_NE(firsts.find("00"), std::string::npos);
  for (const run::Run& run : runs) {
    ASSERT_EQ(run.phases.size(), 1);
    EXPECT_EQ(main_records(run).size(), 96);
    EXPECT_NEAR(run.requests.back().ended - run.phases[0].start, 9600, 1);
  }
}

TEST_F(TwoEndpoints, GetTheSameWholeConversationsOnOneSchedule) {
  options.turns = Range{1, 4};
  options.prompt_tokens = Range{40, 400};
  clients[1].gap_ms = 70;
  for (const Load& load :
       {Load{.concurrency = 3, .requests = 60}, Load{.kind = Load::Kind::open, .rate = 5, .requests = 60}}) {
    const auto runs = *measure(load, 9);
    std::array<std::map<std::pair<int, int>, const run::Record*>, 2> by_turn;
    for (size_t side = 0; side < 2; ++side) {
      EXPECT_TRUE(std::ranges::is_sorted(runs.at(side).requests, {}, &run::Record::planned));
      for (const run::Record& each : runs.at(side).requests) by_turn.at(side)[{each.conversation, each.turn}] = &each;
      EXPECT_EQ(by_turn.at(side).size(), runs[0].requests.size());
    }
    EXPECT_GE(by_turn[0].size(), 60);
    const double offset = runs[1].phases[0].start - runs[0].phases[0].start;
    for (const auto& [turn, record] : by_turn[0]) {
      EXPECT_EQ(by_turn[1].at(turn)->prompt.question, record->prompt.question);
      if (load.kind == Load::Kind::closed || turn.second > 0) continue;
      EXPECT_NEAR(by_turn[1].at(turn)->planned - record->planned, offset, 1e-6);
    }
  }
}

TEST_F(TwoEndpoints, ShareADriftThatDoublesTheirTimes) {
  drift = 0.05;
  const auto runs = *measure({.requests = 96}, 4);
  const auto mean_of = [](const run::Run& run) {
    return *run::mean(run::sample_of(run::Metric::ttft, main_records(run)).values());
  };
  EXPECT_GT(*run::ttft(runs[0].requests.back()), 2 * *run::ttft(runs[0].requests.front()));
  EXPECT_NEAR(mean_of(runs[1]) / mean_of(runs[0]), 1, 0.005);
}

TEST_F(TwoEndpoints, AreUnsustainedIfAQueueGrowsWithinTheBlocks) {
  backlog = 30;
  const auto runs = *measure({.kind = Load::Kind::open, .rate = 5, .requests = 80}, 10);
  EXPECT_FALSE(runs[0].phases[0].unsustained);
  EXPECT_TRUE(runs[1].phases[0].unsustained);
}

TEST_F(TwoEndpoints, EndAfterADurationOrWhenOneStopsAnswering) {
  EXPECT_EQ((*measure({.duration = 2000}, 4))[1].requests.size(), 20);
  second_dies_after = 60;
  const auto runs = *measure({.requests = 1000}, 4);
  EXPECT_EQ(runs[1].stopped, "errors");
  EXPECT_EQ(runs[0].stopped, "interrupt");
  EXPECT_LT(runs[0].requests.size(), 50);
}

}  // namespace
}  // namespace miser::measure
