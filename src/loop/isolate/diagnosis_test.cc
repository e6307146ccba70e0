#include "loop/isolate/diagnosis.h"

#include <gtest/gtest.h>

#include <iterator>
#include <set>

#include "core/base/words.h"
#include "loop/isolate/test_simulator.h"

namespace miser::isolate {
namespace {

using run::Stated;
using run::TestRequest;

Diagnosis diagnosis_of(const run::Run& run, std::string_view slo) { return diagnose(run, *run::Slo::parse(slo)); }

run::Run measured(const World& world, const std::string& server = "") {
  run::Run run = Simulator(world, 1).measure();
  run.endpoint.server = server;
  return run;
}

double figure_of(const World& world, std::string_view slo) {
  return diagnosis_of(measured(world), slo).measured.value();
}

testing::AssertionResult says(const std::vector<std::string>& sentences, std::string_view words) {
  const std::string all = base::join(sentences, "\n");
  return testing::AssertionResult(all.find(words) != std::string::npos) << all;
}

Action action_of(const Diagnosis& diagnosis, std::string_view lever) {
  const auto found = std::ranges::find(diagnosis.actions, lever, &Action::lever);
  return found == diagnosis.actions.end() ? Action() : *found;
}

TEST(Diagnosis, SharesAreThoseOfTheRequestsThatMiss) {
  // On average, prefill takes twice as long as the queue.
  const run::Run run = run::test_run(100, 3000, Stated::everything, [](int i, TestRequest& request) {
    request.prefill = 399;
    request.queue = i % 10 == 5 ? 1600 : 0;
  });
  const Diagnosis diagnosis = diagnosis_of(run, "chat");
  EXPECT_EQ(diagnosis.cause, Cause::queue);
  EXPECT_NEAR(diagnosis.shares[0].share, 0.8, 0.01);
  EXPECT_NEAR(diagnosis.shares[0].ms.value(), 1600, 2);
  EXPECT_EQ(diagnosis.runner_up()->cause, Cause::prefill);
  EXPECT_NEAR(diagnosis.measured.value(), 2000, 1e-6);
  EXPECT_FALSE(diagnosis.inferred);
}

TEST(Diagnosis, AnOutlierThatThePercentileForgivesDoesNotDecide) {
  const run::Run run = run::test_run(100, 1e5, Stated::everything, [](int i, TestRequest& request) {
    request.application = i % 5 == 1 ? 1200 : 0;
    request.queue = i == 50 ? 60000 : 0;
  });
  EXPECT_EQ(diagnosis_of(run, "chat").cause, Cause::application);
  EXPECT_EQ(diagnosis_of(run, "ttft.p100=1s").cause, Cause::queue);
}

TEST(Diagnosis, AMetTargetStillHasALargestCostAndHeadroom) {
  const run::Run run = run::test_run(100, 500, Stated::everything, [](int, TestRequest& each) { each.prefill = 299; });
  const Diagnosis diagnosis = diagnosis_of(run, "chat,itl.p99=1s");
  EXPECT_EQ(diagnosis.cause, Cause::none);
  EXPECT_EQ(diagnosis.target_met, true);
  EXPECT_EQ(diagnosis.limit, "ttfa.p95");
  EXPECT_EQ(diagnosis.shares[0].cause, Cause::prefill);
  EXPECT_TRUE(says({diagnosis.headline}, "700 ms to spare"));
  EXPECT_TRUE(diagnosis.doubts.empty());
}

TEST(Diagnosis, TheLimitThatIsMissedByMostDecides) {
  const run::Run run = measured({.step = 50, .retrieval = 600});
  EXPECT_EQ(diagnosis_of(run, "ttft.p95=600ms,itl.p99=10ms").cause, Cause::decode);
  const Diagnosis diagnosis = diagnosis_of(run, "ttft.p95=100ms,tpot.p95=45ms");
  EXPECT_EQ(diagnosis.cause, Cause::application);
  EXPECT_EQ(diagnosis.limit, "ttft.p95");
  EXPECT_TRUE(says(diagnosis.evidence, "Of the miss of tpot.p95"));
}

TEST(Diagnosis, OneSlotIsAQueueAndMoreSlotsGainWhatWasEstimated) {
  World world{.slots = 1, .clients = 8};
  const Diagnosis diagnosis = diagnosis_of(measured(world, "llama.cpp"), "chat");
  EXPECT_EQ(diagnosis.cause, Cause::queue);
  EXPECT_TRUE(says(diagnosis.evidence, "at most 1 received tokens"));
  EXPECT_TRUE(says(diagnosis.evidence, "The queue comes from replies"));
  EXPECT_EQ(diagnosis.actions[0].lever, "more_slots");
  EXPECT_EQ(diagnosis.actions[0].setting, "--parallel 8 --kv-unified");
  world.slots = 8;
  EXPECT_NEAR(*diagnosis.actions[0].gain_ms / (*diagnosis.measured - figure_of(world, "chat")), 1, 0.25);
  EXPECT_EQ(diagnosis_of(measured({.slots = 1, .clients = 8}, "vllm"), "chat").actions[0].setting, "--max-num-seqs 8");
  EXPECT_EQ(diagnosis_of(measured({.slots = 1, .clients = 8}), "chat").actions[0].setting, "");
}

TEST(Diagnosis, AQueueBehindPromptsSaysSoAndIsPrefillIfOnePromptAloneMisses) {
  const run::Run run =
      measured({.per_token = 0.5, .chunk = 512, .rate = 2.5, .prompt = 1000, .prompt_noise = 0.2, .probes = true});
  const Diagnosis diagnosis = diagnosis_of(run, "ttft.p95=2s");
  EXPECT_EQ(diagnosis.cause, Cause::queue);
  EXPECT_TRUE(says(diagnosis.evidence, "The queue comes from slow prompts"));
  EXPECT_TRUE(action_of(diagnosis, "trim_question").gain_ms);
  EXPECT_FALSE(action_of(diagnosis, "more_slots").gain_ms);
  EXPECT_EQ(diagnosis_of(run, "ttft.p95=200ms").cause, Cause::prefill);
}

TEST(Diagnosis, PrefillSplitsThePromptAndCachingGainsWhatWasEstimated) {
  World world{.per_token = 0.5, .caches = false, .states_cached = true, .clients = 1, .system = 3000, .probes = true};
  const Diagnosis diagnosis = diagnosis_of(measured(world, "vllm"), "chat");
  EXPECT_EQ(diagnosis.cause, Cause::prefill);
  EXPECT_NEAR(diagnosis.prompt.value().system, 3000, 1);
  EXPECT_NEAR(diagnosis.prompt.value().repeated, 3000, 1);
  EXPECT_EQ(diagnosis.prompt.value().cached, 0);
  EXPECT_EQ(diagnosis.actions[0].setting, "--enable-prefix-caching");
  world.caches = true;
  EXPECT_NEAR(*diagnosis.actions[0].gain_ms / (*diagnosis.measured - figure_of(world, "chat")), 1, 0.15);
}

TEST(Diagnosis, APrefixThatTheTimesShowToBeCachedIsNotOfferedAgain) {
  const Diagnosis diagnosis =
      diagnosis_of(measured({.per_token = 1, .clients = 1, .system = 3000, .prompt = 1500, .probes = true}), "chat");
  EXPECT_EQ(diagnosis.cause, Cause::prefill);
  EXPECT_FALSE(diagnosis.prompt.value().cached);
  EXPECT_TRUE(says(diagnosis.evidence, "the times suggest that the server caches it"));
  EXPECT_FALSE(action_of(diagnosis, "prefix_cache").gain_ms);
  EXPECT_FALSE(action_of(diagnosis, "trim_system").gain_ms);
}

TEST(Diagnosis, TheAdvisedPromptChunkEndsTheStalls) {
  World world{.chunk = 4096, .clients = 4, .prompt = 2000};
  const Diagnosis diagnosis = diagnosis_of(measured(world, "miser"), "itl.p99=100ms");
  EXPECT_EQ(diagnosis.cause, Cause::batching);
  EXPECT_EQ(diagnosis.actions[0].setting, "--slo itl.p99=100ms");
  EXPECT_EQ(diagnosis_of(measured(world, "vllm"), "itl.p99=100ms").actions[0].setting,
            "--long-prefill-token-threshold 256");
  world.chunk = 256;
  EXPECT_EQ(diagnosis_of(measured(world), "itl.p99=100ms").cause, Cause::none);
}

TEST(Diagnosis, BufferingDelaysTheFirstTokenButNotTheLast) {
  const run::Run run = measured({.buffer = 1000, .clients = 1, .output = 80});
  const Diagnosis diagnosis = diagnosis_of(run, "chat");
  EXPECT_EQ(diagnosis.cause, Cause::network);
  EXPECT_EQ(diagnosis.actions[0].lever, "stop_buffering");
  EXPECT_EQ(diagnosis_of(run, "total.p95=1s").cause, Cause::decode);
}

TEST(Diagnosis, ABufferThatHoldsWholeRepliesIsFoundUnderLoadToo) {
  run::Run run = measured({.per_stream = 0.1, .buffer = 1000, .rate = 5, .output = 80});
  run.requests[9].ended = run.requests[9].chunks.back().at +=
      50;  // as when the client is interrupted between two reads
  const Diagnosis diagnosis = diagnosis_of(run, "chat");
  EXPECT_EQ(diagnosis.cause, Cause::network);
  EXPECT_TRUE(says(diagnosis.doubts, "hides any queue"));
}

TEST(Diagnosis, RepliesThatAStalledClientReadLateAreNotTheServersFault) {
  run::Run run = run::test_run(40, 500, Stated::nothing, [](int, TestRequest&) {});
  for (size_t i = 5; i < run.requests.size(); i += 5) {
    run::Record& record = run.requests[i];
    record.first_answer = record.ended = record.sent + 400;
    for (run::Chunk& chunk : record.chunks) chunk.at = record.ended;
  }
  EXPECT_NE(diagnosis_of(run, "instant").cause, Cause::client);
  run.client_stall = 400;
  EXPECT_EQ(diagnosis_of(run, "instant").cause, Cause::client);
}

TEST(Diagnosis, AWholeReplyIsLateForItsTokensAndStreamingIsAdvised) {
  const Diagnosis diagnosis = diagnosis_of(measured({.clients = 1, .output = 80, .streamed = false}), "chat");
  EXPECT_EQ(diagnosis.cause, Cause::decode);
  EXPECT_EQ(diagnosis.actions[0].lever, "stream");
}

TEST(Diagnosis, HiddenReasoningIsDecode) {
  run::Run run = run::test_run(50, 5000, Stated::nothing, [](int, TestRequest& each) { each.prefill = 20 + 2000; });
  for (run::Record& record : run.requests) {
    record.tokens.reasoning = 200;
    record.tokens.output = 208;
  }
  const Diagnosis diagnosis = diagnosis_of(run, "chat");
  EXPECT_EQ(diagnosis.cause, Cause::decode);
  EXPECT_EQ(diagnosis.actions[0].lever, "less_reasoning");
}

TEST(Diagnosis, ColdRequestsCountEvenIfTheLoadFindsTheServerWarm) {
  const World loads_once{.wake = 4000, .clients = 1, .probes = true};
  const Diagnosis forgiven = diagnosis_of(measured(loads_once), "chat");
  EXPECT_EQ(forgiven.cause, Cause::none);
  EXPECT_TRUE(says(forgiven.evidence, "the first request met a cold server"));
  EXPECT_EQ(diagnosis_of(measured(loads_once), "ttft.p100=1s").cause, Cause::cold_start);

  World sleeps = loads_once;
  sleeps.sleeps_after = 2000;
  const Diagnosis diagnosis = diagnosis_of(measured(sleeps, "ollama"), "chat");
  EXPECT_EQ(diagnosis.cause, Cause::cold_start);
  EXPECT_EQ(diagnosis.actions[0].setting, "OLLAMA_KEEP_ALIVE=-1");
  EXPECT_EQ(
      diagnosis_of(measured({.warm_up = 2000, .warm_up_requests = 10, .clients = 1, .probes = true}), "chat").cause,
      Cause::cold_start);
}

TEST(Diagnosis, ASweepIsJudgedAtItsLowestRateThatMisses) {
  const run::Run run = Simulator({.slots = 4, .rate = 1}, 1).measure({1, 16, 8, 2});
  const Diagnosis diagnosis = diagnosis_of(run, "chat");
  EXPECT_EQ(diagnosis.cause, Cause::queue);
  EXPECT_EQ(run.phases[static_cast<size_t>(diagnosis.phase)].rate, 8);
  EXPECT_EQ(run.phases[static_cast<size_t>(diagnosis_of(run, "ttft.p95=1h").phase)].rate, 16);
}

TEST(Diagnosis, RefusalsAreErrorsButAFewDoNotHideALargeMiss) {
  const Diagnosis diagnosis = diagnosis_of(measured({.slots = 1, .max_queue = 0, .rate = 3}, "miser"), "chat");
  EXPECT_EQ(diagnosis.cause, Cause::errors);
  EXPECT_EQ(diagnosis.limit, "errors");
  EXPECT_EQ(diagnosis.actions[0].lever, "longer_queue");
  const Diagnosis slow = diagnosis_of(measured({.failures = 0.03, .retrieval = 5000, .requests = 200}), "chat");
  EXPECT_EQ(slow.cause, Cause::application);
  EXPECT_EQ(slow.runner_up()->cause, Cause::errors);
  EXPECT_EQ(diagnosis_of(measured({.failures = 0.2}), "chat,errors=50%").cause, Cause::errors);
  EXPECT_EQ(diagnosis_of(measured({.failures = 1}), "chat").cause, Cause::errors);
}

TEST(Diagnosis, ThinEvidenceNamesTheRunThatWouldSettleIt) {
  run::Run run = measured({.per_token = 1, .requests = 10, .clients = 1, .prompt = 2000, .prompt_noise = 0});
  run.settings = {{"workload", {"/my prompts/it's.jsonl"}}, {"duration", {"5s"}}, {"withheld", {"--api-key"}}};
  const Diagnosis diagnosis = diagnosis_of(run, "chat");
  EXPECT_TRUE(says(diagnosis.doubts, "The sample is small"));
  EXPECT_TRUE(says(diagnosis.doubts, "all of one length"));
  EXPECT_TRUE(says(diagnosis.doubts, "add --api-key"));
  EXPECT_EQ(
      diagnosis.next_run,
      R"(miser isolate http://127.0.0.1:8080 --requests 144 --slo ttfa.p95=1s,errors=1% --workload '/my prompts/it'\''s.jsonl')");
}

TEST(Diagnosis, WhatWasNotMeasuredIsNotCalledMet) {
  const Diagnosis diagnosis = diagnosis_of(measured({.streamed = false}), "itl.p99=80ms");
  EXPECT_EQ(diagnosis.cause, Cause::none);
  EXPECT_FALSE(diagnosis.target_met.has_value());
  EXPECT_FALSE(diagnosis.measured.has_value());
  EXPECT_TRUE(says(diagnosis.doubts, "itl.p99 was not measured"));
  EXPECT_FALSE(diagnosis_of({}, "chat").target_met.has_value());
  EXPECT_EQ(diagnosis_of(measured({}), "errors=1%").target_met, true);
}

TEST(Diagnosis, RequestsThatNeverGotAReplyShowNoCause) {
  run::Run run =
      run::test_run(30, 100, Stated::nothing, [](int, TestRequest& each) { each.outcome = run::Outcome::interrupted; });
  for (run::Record& record : run.requests) record.ended = 9000;
  run.stopped = "interrupt";
  const Diagnosis diagnosis = diagnosis_of(run, "chat");
  EXPECT_EQ(diagnosis.cause, Cause::unknown);
  EXPECT_TRUE(says(diagnosis.doubts, "stopped early"));
}

TEST(Diagnosis, RandomStallsAreJitterAndAHedgeEndsThem) {
  World world{.stalls = 0.1, .stall = 2000, .requests = 200, .rate = 5, .probes = true};
  const Diagnosis diagnosis = diagnosis_of(measured(world), "chat");
  EXPECT_EQ(diagnosis.cause, Cause::jitter);
  ASSERT_EQ(diagnosis.actions[0].lever, "hedge");
  EXPECT_TRUE(diagnosis.actions[0].setting.starts_with("miser edge URL --hedge-after "));
  EXPECT_LT(diagnosis.actions[0].predicted->high, 2500);
  EXPECT_FALSE(action_of(diagnosis, "more_slots").gain_ms);
  EXPECT_FALSE(action_of(diagnosis, "add_replica").gain_ms);
}

TEST(Diagnosis, CacheHitsThatAreNotReportedDoNotMakeTheMissesAQueue) {
  for (const double hits : {0.2, 0.7}) {
    const World world{.per_token = 1, .cache_hits = hits, .rate = 0.2, .prompt = 1200, .probes = true};
    const Diagnosis diagnosis = diagnosis_of(measured(world), "ttft.p95=600ms");
    EXPECT_EQ(diagnosis.cause, Cause::prefill) << hits;
    EXPECT_TRUE(says(diagnosis.evidence, "a cache that the endpoint does not report")) << hits;
  }
}

TEST(Diagnosis, HitsOnAPartOfThePromptAreNoJitter) {
  for (const double saves : {0.4, 0.5, 0.6}) {
    const World world{.step = 5,
                      .per_token = 1,
                      .cache_hits = 0.7,
                      .hit_saves = saves,
                      .clients = 1,
                      .prompt = 1200,
                      .prompt_noise = 0.2,
                      .probes = true};
    const Diagnosis diagnosis = diagnosis_of(measured(world), "chat");
    EXPECT_EQ(diagnosis.cause, Cause::prefill) << saves;
    EXPECT_GT(diagnosis.shares[0].share, 0.9) << saves;
  }
}

TEST(Diagnosis, RequestsThatFindNoIdleInstanceAreColdStarts) {
  for (const double lifetime : {2000.0, 1e9}) {
    Dice dice(1);
    double now = 0;
    std::multiset<double> free_at;
    const run::Run run = run::test_run(100, 0, Stated::nothing, [&](int, TestRequest& request) {
      request.at = now += 300 * dice.exponential();
      request.gap = 100;
      const auto busy = free_at.upper_bound(now);
      const bool warm = busy != free_at.begin() && now - *std::prev(busy) < lifetime;
      if (warm) free_at.erase(std::prev(busy));
      request.application = warm ? 0 : dice.between(2000, 3000);
      free_at.insert(run::test_record(request).ended);
    });
    const Diagnosis diagnosis = diagnosis_of(run, "chat");
    EXPECT_EQ(diagnosis.cause, Cause::cold_start) << lifetime;
    ASSERT_EQ(diagnosis.actions.size(), 1U);
    EXPECT_TRUE(says({diagnosis.actions[0].advice}, "warm capacity"));
    EXPECT_LT(diagnosis.actions[0].predicted->ms, 50);
  }
}

TEST(Diagnosis, FreezesAreJitterThatNeitherLessWorkNorAHedgeEnds) {
  const Diagnosis diagnosis =
      diagnosis_of(measured({.step = 5, .per_token = 0.05, .freeze = 2500, .rate = 4, .probes = true}), "chat");
  EXPECT_EQ(diagnosis.cause, Cause::jitter);
  EXPECT_TRUE(says(diagnosis.evidence, "The endpoint froze"));
  EXPECT_EQ(diagnosis.actions[0].lever, "end_freezes");
  EXPECT_FALSE(action_of(diagnosis, "hedge").gain_ms);
  EXPECT_FALSE(action_of(diagnosis, "smaller_model").gain_ms);
}

TEST(Diagnosis, EvenAdmissionsAreARateLimitThatLessWorkDoesNotShorten) {
  for (const int clients : {0, 8}) {
    World world{.step = 5, .per_token = 0.05, .pace = 333, .rate = 4, .clients = clients, .probes = true};
    const Diagnosis diagnosis = diagnosis_of(measured(world), "chat");
    EXPECT_TRUE(says(diagnosis.evidence, "that of a rate limit"));
    ASSERT_EQ(diagnosis.actions[0].lever, "raise_rate_limit");
    EXPECT_FALSE(action_of(diagnosis, "smaller_model").gain_ms);
    world.pace /= 2;
    EXPECT_NEAR(diagnosis.actions[0].predicted->ms / figure_of(world, "chat"), 1, 0.2);
  }
  const run::Run one_slot = measured({.slots = 1, .clients = 8, .output_noise = 0});
  EXPECT_EQ(diagnosis_of(one_slot, "chat").actions[0].lever, "more_slots");
}

TEST(Diagnosis, ADelayThatVariesWidelyIsJitterThroughout) {
  World world{.step = 5, .per_token = 0.05, .retrieval = 600, .retrieval_noise = 0.5, .requests = 200, .probes = true};
  const Diagnosis diagnosis = diagnosis_of(measured(world), "chat");
  EXPECT_EQ(diagnosis.cause, Cause::jitter);
  EXPECT_EQ(diagnosis.actions[0].lever, "hedge");
  world.retrieval_noise = 0.15;
  EXPECT_EQ(diagnosis_of(measured(world), "ttft.p95=500ms").cause, Cause::application);
}

TEST(Diagnosis, UsersWhoGiveUpLateAreMisses) {
  const run::Run run = run::test_run(100, 200, Stated::nothing, [](int i, TestRequest& request) {
    if (i % 3 == 1) request = {.at = request.at, .network = 2000, .outcome = run::Outcome::cancelled};
  });
  const Diagnosis diagnosis = diagnosis_of(run, "chat");
  EXPECT_EQ(diagnosis.cause, Cause::jitter);
  EXPECT_TRUE(says(diagnosis.doubts, "were cancelled"));
  EXPECT_FALSE(diagnosis.actions[0].predicted);
}

TEST(Diagnosis, RepliesWithoutAnAnswerAreGivenNoTimeThatTheyDidNotTake) {
  run::Run run = run::test_run(100, 500, Stated::nothing, [](int, TestRequest&) {});
  for (run::Record& record : run.requests) record.first_answer.reset();
  const Diagnosis diagnosis = diagnosis_of(run, "chat");
  EXPECT_EQ(diagnosis.cause, Cause::decode);
  EXPECT_NEAR(diagnosis.shares[0].ms.value(), 91, 1);
  EXPECT_TRUE(says(diagnosis.evidence, "100 replies ended without an answer"));
  EXPECT_FALSE(diagnosis.actions[0].predicted);
}

TEST(Diagnosis, FewerSlotsGainWhatWasEstimatedInAClosedLoop) {
  World world{.step = 15, .per_stream = 0.25, .per_token = 0.001, .chunk = 4096, .requests = 160, .clients = 16};
  const Action action = action_of(diagnosis_of(measured(world), "itl.p95=50ms"), "fewer_slots");
  world.slots = 8;
  EXPECT_NEAR(action.predicted.value().ms / figure_of(world, "itl.p95=50ms"), 1, 0.1);
}

TEST(Diagnosis, ThreeProbesThatStallByChanceAreNoDrift) {
  run::Run run = run::test_run(111, 4000, Stated::nothing, [](int i, TestRequest& request) {
    request.phase = i < 8 ? 0 : i < 108 ? 1 : 2;
    request.application = i >= 108 || i % 7 == 3 ? 3000 : 0;
  });
  run.phases[0] = {run::Phase::Kind::probe, "short"};
  run.phases[2] = {run::Phase::Kind::probe, "after_load"};
  EXPECT_EQ(diagnosis_of(run, "chat").cause, Cause::jitter);
}

TEST(Diagnosis, A429IsARateLimitUnlessTheServerSaysItIsFull) {
  run::Run run = measured({.allowed_rate = 1, .rate = 3});
  const Diagnosis diagnosis = diagnosis_of(run, "chat");
  EXPECT_EQ(diagnosis.cause, Cause::rate_limit);
  ASSERT_EQ(diagnosis.actions.size(), 1U);
  EXPECT_EQ(diagnosis.actions[0].lever, "raise_rate_limit");
  for (run::Record& record : run.requests) record.error_code = "queue_full";
  EXPECT_EQ(diagnosis_of(run, "chat").cause, Cause::errors);
}

TEST(Diagnosis, AnEndpointThatSlowsDownForGoodIsNotAQueue) {
  // Eight probes, a load in which the endpoint becomes slow, and three more probes.
  run::Run run = run::test_run(111, 0, Stated::nothing, [](int i, TestRequest& request) {
    request.phase = i < 8 ? 0 : i < 108 ? 1 : 2;
    request.at = i < 8 ? 100 * i : i < 108 ? 200 * i : 30000 + 1600 * (i - 108);
    request.application = i < 50 ? 0 : 1500;
  });
  run.phases[0] = {run::Phase::Kind::probe, "short"};
  run.phases[2] = {run::Phase::Kind::probe, "after_load"};
  const Diagnosis diagnosis = diagnosis_of(run, "chat");
  EXPECT_EQ(diagnosis.cause, Cause::unknown);
  EXPECT_TRUE(says(diagnosis.doubts, "speed changed during the run"));
  EXPECT_FALSE(diagnosis.next_run.empty());
}

TEST(Diagnosis, TheLongestOwnStageIsNamedAndOverlappingOnesAreNotSummed) {
  run::Run run = run::test_run(100, 3000, Stated::no_queue, [](int, TestRequest& each) { each.application = 1200; });
  const auto with_stages = [&](const std::vector<run::Stage>& stages) {
    for (run::Record& record : run.requests) record.server.stages = stages;
    return diagnosis_of(run, "chat");
  };
  const Diagnosis serial = with_stages({{"total", 1220}, {"rerank", 400}, {"search", 800}});
  EXPECT_EQ(serial.stage, "search");
  EXPECT_NEAR(serial.actions[0].predicted->ms, 821, 1);
  const Diagnosis parallel = with_stages({{"web", 1100}, {"search", 1200}});
  EXPECT_TRUE(says(parallel.evidence, "they overlap"));
  EXPECT_TRUE(says({parallel.actions[0].advice}, "Halve all the stages"));
}

}  // namespace
}  // namespace miser::isolate
