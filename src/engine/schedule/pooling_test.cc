// Embedders, rerankers and classifiers on the scheduler, on the virtual clock.
#include "engine/schedule/test_rig.h"

namespace miser::schedule {
namespace {

using api::Tier;

// A bidirectional model, or a decoder that pools its last token.
api::ExecutorLimits pooling_limits(bool whole_sequences = true, int pages = 2000) {
  api::ExecutorLimits limits = {.vocabulary = 1000, .context = 200, .step_tokens = 256, .step_outputs = 16};
  if (!whole_sequences) limits.page_groups = {{.pages = pages}};
  limits.pooled_size = 2;
  limits.whole_sequences = whole_sequences;
  return limits;
}

Job texts(int count, int tokens, Tier tier = Tier::standard, int tenant = 0) {
  Job made = {.tenant = tenant, .tier = tier, .scope = "a"};
  for (int i = 0; i < count; ++i) made.inputs.push_back({job(tokens, 1).prompt, tokens / 2});
  return made;
}

double share_of(const Rig::Record& record, const Rig::Record& other) {
  return static_cast<double>(record.vectors.size()) / static_cast<double>(record.vectors.size() + other.vectors.size());
}

TEST(Pooling, AStepTakesWholeTextsOfAllThatWaitUpToItsLimits) {
  Rig rig(pooling_limits(), {.targets = {.first_token = 1ms}});
  rig.add(texts(2, 10));
  rig.add(texts(3, 100));
  EXPECT_EQ(rig.step(), (Rows{{0, 10}, {0, 10}, {1, 100}, {1, 100}}));
  EXPECT_EQ(rig.step(), (Rows{{1, 100}}));
  rig.add(texts(40, 2));
  EXPECT_EQ(rig.scheduler.waiting(), 40);
  EXPECT_EQ(rig.step().size(), 16);
  rig.add(texts(1, 200));
  EXPECT_EQ(rig.offer(texts(1, 201)).value().reason, Refusal::Reason::too_long);
  rig.finish_and_check();
}

TEST(Pooling, AQueryWaitsForOneStepOfItsOwnTenantsBulkJobAndGetsTheNextAlone) {
  Rig rig(pooling_limits());
  rig.add(texts(500, 30));
  for (int round = 1; round < 4; ++round) {
    rig.step([&] { rig.add(texts(1, 8)); });
    EXPECT_EQ(rig.step(), (Rows{{round, 8}}));
  }
  rig.finish_and_check();
}

TEST(Pooling, AQueryInterruptsTheStepOfAJobThatItOutranks) {
  for (const bool whole_sequences : {true, false}) {
    for (const auto& [tier, tenant] : {std::pair(Tier::standard, 1), std::pair(Tier::priority, 0)}) {
      Rig rig(pooling_limits(whole_sequences), {.tenants = 2});
      rig.add(texts(500, 5));
      rig.step();
      const Rig::Record& query = rig.add_during_step(texts(1, 8, tier, tenant), 5ms);
      EXPECT_EQ(rig.step(), (Rows{{1, 8}}));
      EXPECT_LT(query.first_token(), 25ms);
      rig.finish_and_check();
      EXPECT_EQ(rig.scheduler.preemptions(), 0);
    }
  }
}

TEST(Pooling, TenantsTakeTurnsAndSoDoOneTenantsJobs) {
  for (const bool whole_sequences : {true, false}) {
    Rig rig(pooling_limits(whole_sequences), {.tenants = 2});
    rig.audits = false;
    for (int i = 0; i < 4; ++i) rig.add(texts(1000, 30));
    const Rig::Record& other = rig.add(texts(3000, 30, Tier::standard, 1));
    rig.run_until(rig.now + 60s);
    for (int i = 0; i < 4; ++i) EXPECT_NEAR(share_of(rig.records[i], other), 0.2, 0.05) << i;
  }
}

TEST(Pooling, ALowerTierGetsATwentiethOfTheTime) {
  for (const auto& [higher, lower] : {std::pair(Tier::priority, Tier::standard), {Tier::standard, Tier::flex}}) {
    for (const bool whole_sequences : {true, false}) {
      Rig rig(pooling_limits(whole_sequences));
      rig.audits = false;
      const Rig::Record& urgent = rig.add(texts(3000, 30, higher));
      const Rig::Record& patient = rig.add(texts(3000, 30, lower));
      rig.run_until(rig.now + 200s);
      EXPECT_NEAR(share_of(patient, urgent), 0.05, 0.02) << static_cast<int>(lower) << whole_sequences;
    }
  }
}

TEST(Pooling, TheForecastCoversAllInputsAndTheTurnsOfOtherJobs) {
  for (const int others : {0, 2}) {
    Rig rig(pooling_limits());
    rig.add(texts(40, 30));  // so that the cost model has seen full steps
    rig.finish();
    for (int i = 0; i < others; ++i) rig.add(texts(400, 30, Tier::standard, i));
    Job hurried = texts(100, 30);
    hurried.deadline = 1s;
    const Refusal refusal = rig.offer(hurried).value();
    EXPECT_EQ(refusal.reason, Refusal::Reason::deadline);
    hurried.deadline = 1.01 * refusal.expected;
    const Rig::Record& record = rig.add(hurried);
    rig.finish_and_check();
    EXPECT_NEAR(Seconds(record.times.back() - record.job.received) / refusal.expected, 0.85, 0.1) << others;
  }
}

TEST(Pooling, ADecodersInputsAreChunkedAndShareTheirPrefix) {
  api::ExecutorLimits limits = pooling_limits(false);
  limits.step_tokens = 48;
  Rig rig(limits);
  Job instructed = texts(6, 150);
  for (PoolingInput& input : instructed.inputs) std::copy_n(job(100, 1, 1U).prompt.begin(), 100, input.tokens.begin());
  const Rig::Record& record = rig.add(instructed);
  rig.finish_and_check();
  EXPECT_EQ(record.cached, 5 * 100);
  EXPECT_EQ(rig.rows_computed, 6 * 150 - 5 * 100);
}

TEST(Pooling, RandomJobsGetTheirOwnVectorsOnceAndLeakNoPage) {
#ifdef MISER_SANITIZED
  constexpr unsigned kSeeds = 12;
#else
  constexpr unsigned kSeeds = 60;
#endif
  for (unsigned seed = 0; seed < kSeeds && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    const auto between = [&](int low, int high) { return std::uniform_int_distribution(low, high)(random); };
    const auto any_job = [&] {
      Job made = {.tenant = between(0, 2), .tier = static_cast<Tier>(between(0, 2)), .scope = "a"};
      made.inputs.resize(between(1, 20));
      for (PoolingInput& input : made.inputs)
        input = {job(between(1, 200), 1, static_cast<unsigned>(between(0, 2))).prompt};
      return made;
    };
    Rig rig(pooling_limits(seed % 3 == 0, between(7, 30)), {.max_sequences = between(1, 8), .tenants = 3});
    for (int steps = 0; rig.records.size() < 12 || !rig.scheduler.idle(); ++steps) {
      ASSERT_LT(steps, 20'000) << "no end in sight";
      if (!rig.records.empty() && between(0, 49) == 0) rig.cancel(random() % rig.records.size());
      if (rig.scheduler.idle()) {
        if (rig.records.size() < 12) rig.add(any_job());
      } else if (rig.records.size() < 12 && between(0, 3) == 0) {
        rig.add_during_step(any_job(), 5ms);
      } else {
        rig.step();
      }
    }
    rig.finish_and_check();
  }
}

}  // namespace
}  // namespace miser::schedule
