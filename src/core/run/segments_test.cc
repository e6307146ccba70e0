#include "core/run/segments.h"

#include <gtest/gtest.h>

#include "core/run/test_runs.h"

namespace miser::run {
namespace {

// Also checks what holds for every split.
SegmentTimes split_of(const Run& run, size_t index = 0) {
  const Record& record = run.requests[index];
  const SegmentTimes split = Splitter(run).split(record);
  double sum = 0;
  for (const Ms& ms : split.ms) {
    EXPECT_GE(ms.value_or(0), 0);
    sum += ms.value_or(0);
  }
  EXPECT_NEAR(sum, total(record), 1e-6);
  EXPECT_NEAR(sum - split[Segment::decode].value_or(0) + split.early_decode, *ttft(record), 1e-6);
  return split;
}

// 20 requests alone, and then 40 that overlap, of which request i waits 5i ms. Prefill is 10 ms and 0.1 ms a token.
Run loaded_run(Stated stated, double application = 0) {
  return test_run(60, 0, stated, [&](int i, TestRequest& request) {
    request.at = i < 20 ? 2000 * i : 40000 + 20 * i;
    request.network = 8;
    request.application = application;
    request.prompt_tokens = 100 + i * 370 % 2000;
    request.prefill = 10 + 0.1 * request.prompt_tokens;
    request.queue = i <= 20 ? 0 : 5 * i;
  });
}

TEST(Segments, TakeTheServersOwnTimes) {
  Record record = test_record({.lag = 2, .network = 15, .application = 30, .queue = 40, .prefill = 50});
  record.connection = {.dns = 1, .connect = 4, .tls = 6};
  record.server.stages.push_back({"Total", 120});
  const SegmentTimes split = split_of(test_run({record}, 4));
  EXPECT_EQ(split.ms, (std::array<Ms, 8>{2, 15, 30, std::nullopt, std::nullopt, 40, 50, 70}));
  for (const Segment segment : {Segment::application, Segment::queue, Segment::prefill}) {
    EXPECT_EQ(split.source(segment), Source::server);
  }
}

TEST(Segments, InferTheQueueAsWhatIsLeftAfterTheRoundTrip) {
  const SegmentTimes split = split_of(loaded_run(Stated::no_queue), 50);
  EXPECT_NEAR(*split[Segment::queue], 250, 1e-6);
  EXPECT_EQ(split.source(Segment::queue), Source::inferred);
  EXPECT_EQ(split.source(Segment::prefill), Source::server);
  EXPECT_GT(split.others, 0);
}

TEST(Segments, InferPrefillFromTheLowerEnvelope) {
  const auto run = loaded_run(Stated::nothing);
  const SegmentTimes split = split_of(run, 50);
  EXPECT_NEAR(*split[Segment::prefill], 70, 0.01);
  EXPECT_NEAR(*split[Segment::queue], 250, 0.01);
  EXPECT_EQ(split.source(Segment::prefill), Source::inferred);
}

TEST(Segments, DoNotTakeADelayOfEveryRequestForAQueue) {
  for (const Stated stated : {Stated::nothing, Stated::no_queue}) {
    const SegmentTimes split = split_of(loaded_run(stated, 300), 50);
    EXPECT_NEAR(*split[Segment::application], 300, stated == Stated::nothing ? 10.01 : 0.01);  // a token's time
    EXPECT_NEAR(*split[Segment::queue], 250, 0.01);
    EXPECT_EQ(split.source(Segment::application), Source::inferred);
  }
}

TEST(Segments, DoNotTakeStallsAtAnyLoadForAQueue) {
  const auto run =
      test_run(200, 50, Stated::nothing, [](int i, TestRequest& request) { request.queue = i % 10 == 3 ? 2000 : 0; });
  const SegmentTimes split = split_of(run, 103);
  EXPECT_GT(split.others, 0);
  EXPECT_EQ(split[Segment::queue], 0);
  EXPECT_NEAR(*split[Segment::unknown], 2000, 0.01);
}

TEST(Segments, DoNotCallTheTimeOfAnApplicationThatCountsNoTokensPrefill) {
  auto run = test_run(20, 3000, Stated::nothing, [](int /*i*/, TestRequest& request) { request.prefill = 2000; });
  for (Record& record : run.requests) record.tokens.estimated = true;
  EXPECT_NEAR(*split_of(run, 5)[Segment::unknown], 2000, 21);  // two tokens' time
}

TEST(Segments, AgreeWithTheMeansOfMetrics) {
  // Equal prompts leave the client no way to tell the application's 100 ms from prefill.
  auto run = test_run(50, 10, Stated::nothing, [](int i, TestRequest& request) {
    request.application = 100;
    request.queue = 2 * i;
  });
  const auto reading = [](double at, double count) {
    return MetricsSample{at,
                         {{"queue_seconds", 0.049 * count},
                          {"queue_count", count},
                          {"prefill_seconds", 0.02 * count},
                          {"prefill_count", count}}};
  };
  run.metrics = {reading(0, 7), reading(9000, 57)};
  const SegmentTimes split = split_of(run, 30);
  EXPECT_NEAR(*split[Segment::prefill], 20, 0.01);
  EXPECT_NEAR(*split[Segment::queue], 60, 0.01);
  EXPECT_NEAR(*split[Segment::application], 100, 0.01);
  EXPECT_EQ(split.source(Segment::queue), Source::metrics);

  for (const double count : {5000, 3}) {  // other traffic, and a restart
    run.metrics.back() = reading(9000, count);
    EXPECT_EQ(split_of(run, 30).source(Segment::queue), Source::inferred);
  }
}

TEST(Segments, ScaleImpossibleServerTimesToFit) {
  Record record = test_record({.queue = 19, .prefill = 20});
  record.server = {.load = -5, .queue = 3000, .prefill = 1000, .decode = 1e9};
  const SegmentTimes split = split_of(test_run({record}));
  EXPECT_TRUE(split.impossible);
  EXPECT_NEAR(*split[Segment::queue], 30, 1e-9);
  EXPECT_NEAR(*split[Segment::prefill], 10, 1e-9);
}

TEST(Segments, BlameTheNetworkForAStreamThatWasHeldBack) {
  Record record = test_record({});
  for (Chunk& chunk : record.chunks) chunk.at = record.ended;
  const SegmentTimes split = split_of(test_run({record}));
  EXPECT_EQ(split.held, 70);
  EXPECT_EQ(split[Segment::network], 71);
}

TEST(Segments, FindDecodeInRepliesThatAreNotStreamed) {
  for (const Stated stated : {Stated::nothing, Stated::everything}) {
    auto run = test_run(40, 2000, stated, [](int i, TestRequest& request) {
      request.prompt_tokens = 100 + i * 370 % 1000;
      request.prefill = 0.1 * request.prompt_tokens;
      request.output_tokens = 11 + i * 7 % 50;
    });
    run.endpoint.streamed = false;
    for (Record& record : run.requests) record.chunks = {record.chunks.back()};
    const SegmentTimes split = split_of(run, 1);
    EXPECT_NEAR(*split[Segment::decode], 170, 1);
    EXPECT_NEAR(*split[Segment::prefill], 47, 1);
  }
}

TEST(Segments, PutHiddenReasoningInDecode) {
  Record record = test_record({.prefill = 20 + 500}, Stated::nothing);
  record.tokens.output = 58;
  record.tokens.reasoning = 50;
  const SegmentTimes split = split_of(test_run({record}));
  EXPECT_EQ(split.early_decode, 500);
  EXPECT_NEAR(*split[Segment::prefill], 20, 1e-6);
}

}  // namespace
}  // namespace miser::run
