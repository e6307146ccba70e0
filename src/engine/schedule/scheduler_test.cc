#include "engine/schedule/test_rig.h"

namespace miser::schedule {
namespace {

using Reason = Refusal::Reason;

TEST(Scheduler, RunsAtMostMaxSequences) {
  Rig rig(roomy_limits(), {.max_sequences = 2});
  for (const int max_tokens : {2, 9, 9}) rig.add(job(5, max_tokens));
  EXPECT_EQ(rig.step(), (Rows{{0, 5}, {1, 5}}));
  EXPECT_EQ(rig.step(), (Rows{{0, 1}, {1, 1}}));
  EXPECT_EQ(rig.step(), (Rows{{1, 1}, {2, 5}}));
  rig.finish_and_check();
}

TEST(Scheduler, RefusesWhatCanNeverFitAndEndsAtAFullContext) {
  Rig rig(roomy_limits(3));
  EXPECT_EQ(rig.scheduler.context(), 96);
  EXPECT_EQ(rig.offer(job(0, 1)).value().reason, Reason::too_long);
  EXPECT_EQ(rig.offer(job(96, 1)).value().reason, Reason::too_long);
  rig.add(job(95, 1));
  rig.add(job(90, std::numeric_limits<int>::max()));
  rig.finish_and_check();
  EXPECT_EQ(rig.records[1].reply.size(), 6);
}

TEST(Scheduler, AWindowLetsASequenceOutgrowThePool) {
  api::ExecutorLimits limits = roomy_limits();
  limits.page_groups = {{.pages = 3, .window = 64}};
  Rig rig(limits);
  rig.add(job(1500, 200));
  rig.finish_and_check();
}

TEST(Scheduler, PreemptsTheYoungestAndResumesItWithoutThrashing) {
  Rig rig(roomy_limits(8));
  rig.add(job(20, 220));
  rig.add(job(20, 221));
  while (rig.scheduler.preemptions() == 0) rig.step();
  while (rig.records[0].open()) ASSERT_EQ(rig.step(), (Rows{{0, 1}}));
  rig.finish_and_check();
  EXPECT_EQ(rig.scheduler.preemptions(), 1);
}

// A pool of n pages denies the next one. As n grows, that falls on every page of prompts, replies and drafts in turn.
TEST(Scheduler, DenyingTheNthPageChangesNoTokenAndLeaksNoPage) {
  enum class Layers { full, windowed, recurrent };
  const auto most_pages_held = [](Layers layers, int pages) {
    api::ExecutorLimits limits = roomy_limits(pages);
    if (layers == Layers::windowed) limits.page_groups.push_back({.pages = pages, .window = 70});
    if (layers == Layers::recurrent) std::tie(limits.states, limits.snapshots) = std::pair(8, 4);
    Rig rig(limits);
    for (unsigned index = 0; index < 8; ++index) {
      const Job added = job(20 + 13 * static_cast<int>(index), 120, index % 3);
      rig.add(added, index % 2 == 0 ? rig.reply_alone(added) : Tokens());
    }
    int most = 0;
    while (!rig.scheduler.idle()) {
      rig.step([&] { most = std::max(most, pages - rig.scheduler.pool().available(0)); });
    }
    rig.finish_and_check();
    return most;
  };
  for (const Layers layers : {Layers::full, Layers::windowed, Layers::recurrent}) {
    const int wanted = most_pages_held(layers, 2000);
    ASSERT_GT(wanted, 20);
    for (int pages = 4; pages < wanted; ++pages) {
      SCOPED_TRACE(pages);
      EXPECT_EQ(most_pages_held(layers, pages), pages) << "the pool never ran out";
    }
  }
}

TEST(Scheduler, CancellingFreesPagesAtOnceInEveryState) {
  Rig rig;
  for (const int prompt_tokens : {10, 1000, 1000}) rig.add(job(prompt_tokens, 50));
  EXPECT_EQ(rig.step().size(), 2);
  for (const size_t index : {2, 1, 0, 0}) rig.cancel(index);
  EXPECT_TRUE(rig.scheduler.idle());
  rig.finish_and_check();
}

TEST(Scheduler, AFailedSampleEndsOnlyItsSequence) {
  Scheduler scheduler(roomy_limits(), {});
  ASSERT_FALSE(scheduler.add(api::SequenceId{0}, job(4, 9), {}) || scheduler.add(api::SequenceId{1}, job(4, 9), {}));
  scheduler.plan({});
  const api::StepResult result{{{.chosen = {api::Sampled::kFailed}}, {.chosen = {7}}}};
  const auto progress = scheduler.commit(result, {});
  EXPECT_EQ(progress[0].ending, Ending::failed);
  EXPECT_EQ(progress[1].ending, Ending::none);
  EXPECT_EQ(scheduler.running(), 1);
}

// Shared prefixes

TEST(Scheduler, TheNextTurnReusesThePromptAndTheReply) {
  Rig rig;
  Job turn = job(100, 70);
  const Rig::Record& first = rig.add(turn);
  rig.finish();
  turn.prompt.insert(turn.prompt.end(), first.reply.begin(), first.reply.end());
  const Rig::Record& second = rig.add(turn);
  turn.scope = "b";
  const Rig::Record& stranger = rig.add(turn);
  rig.finish_and_check();
  EXPECT_EQ((std::vector{first.cached, second.cached, stranger.cached}), (std::vector{0, 169, 0}));
}

TEST(Scheduler, AFullyCachedPromptStillComputesItsLastToken) {
  Rig rig;
  for (int round = 0; round < 2; ++round) {
    rig.add(job(64, 3, 1U));
    rig.finish_and_check();
  }
  EXPECT_EQ(rig.records[1].cached, 63);
}

TEST(Scheduler, PromptsThatArriveTogetherComputeTheirPrefixOnce) {
  for (const int prefix : {32, 640}) {
    Rig rig(roomy_limits(), {.targets = {.first_token = 500ms}});
    for (int tail = 8; tail > 0; --tail) {
      Job sibling = job(prefix, 1, 1U);
      sibling.prompt.resize(prefix + tail, 200 + tail);
      rig.add(sibling);
    }
    rig.finish_and_check();
    EXPECT_EQ(rig.rows_computed, prefix + 8 * 9 / 2);
  }
}

// The prompt has placeholders from position 40 to 100, for embedding rows that all have this value.
Job with_image(float value, int first = 40) {
  const auto values = std::make_shared<std::vector<float>>(60, value);
  Job made = job(170, 5, 1U);
  made.embeddings = {{.first = first, .count = 60, .values = *values, .digest = static_cast<uint64_t>(value)}};
  made.embedding_memory = values;
  return made;
}

api::ExecutorLimits limits_with_embeddings() {
  api::ExecutorLimits limits = roomy_limits();
  limits.step_tokens = 48;  // so that chunks end within the rows
  limits.hidden_size = 1;
  limits.takes_embeddings = true;
  return limits;
}

TEST(Scheduler, ThePrefixCacheTellsEmbeddingRowsApartByTheirDigestAndPlace) {
  Rig rig(limits_with_embeddings());
  std::vector<int> cached;
  for (const Job& next : {with_image(7), with_image(7), with_image(8), job(170, 5, 1U), with_image(7, 41)}) {
    const Rig::Record& record = rig.add(next);
    rig.finish_and_check();
    cached.push_back(record.cached);
  }
  EXPECT_EQ(cached, (std::vector{0, 169, 32, 32, 32}));
  EXPECT_NE(rig.records[0].reply, rig.records[2].reply);
}

TEST(Scheduler, PromptsThatArriveTogetherShareOnlyEqualEmbeddingRows) {
  Rig rig(limits_with_embeddings());
  for (const float value : {7.0F, 8.0F, 7.0F}) rig.add(with_image(value));
  rig.finish_and_check();
  EXPECT_EQ(rig.rows_computed, 170 + (170 - 32) + 1 + 3 * 4);
}

TEST(Scheduler, APinnedPromptMustLeaveRoomForAWholeContext) {
  api::ExecutorLimits limits = roomy_limits(12);
  limits.context = 8 * 32;
  Rig rig(limits);
  Job pinned = job(4 * 32 + 1, 1, 1U);
  pinned.scope = PrefixTree::kPinned;
  EXPECT_EQ(rig.offer(pinned).value().reason, Reason::too_long);
  pinned.prompt.pop_back();
  rig.add(pinned);
  rig.finish();
  rig.pinned_pages = 4;
  rig.add(job(250, 100));
  rig.finish();
  const Rig::Record& user = rig.add(job(200, 5, 1U));
  rig.finish_and_check();
  EXPECT_EQ(user.cached, 4 * 32);
}

TEST(FakeExecutor, ASharedPageChangesTheOutput) {
  FakeExecutor executor(roomy_limits());
  const api::Sampling sampling;
  const Tokens first{1, 2, 3};
  const Tokens second{1, 5, 3};
  const std::array pages{api::PageId{0}};
  api::StepPlan plan;
  for (const Tokens* tokens : {&first, &second}) {
    plan.sequences.push_back({.tokens = *tokens, .outputs = 1, .sampling = &sampling, .pages = {pages}});
  }
  api::StepResult result;
  executor.run(plan, result);
  EXPECT_NE(result.outputs[0].chosen.token, executor.next_token(first, sampling));
  EXPECT_EQ(result.outputs[1].chosen.token, executor.next_token(second, sampling));
}

// Jobs of every kind come and go on a small pool, also while a step runs.
class RandomSchedule {
 public:
  static constexpr size_t kSequences = 14;

  explicit RandomSchedule(unsigned seed) : random_(seed), options_(options()), rig_(limits(seed), options_) {
    if (seed % 4 == 0) rig_.use_draft_model(limits(seed / 4), 0.05);
  }

  const Rig& run() {
    for (int steps = 0; rig_.records.size() < kSequences || !rig_.scheduler.idle(); ++steps) {
      maybe_add();
      if (!rig_.records.empty() && between(0, 99) == 0) rig_.cancel(random_() % rig_.records.size());
      rig_.step([this] { maybe_add(); });
      EXPECT_LT(steps, 20'000) << "no end in sight";
      if (testing::Test::HasFailure()) return rig_;
    }
    rig_.finish_and_check();
    return rig_;
  }

 private:
  int between(int low, int high) { return low + static_cast<int>(random_() % (high - low + 1)); }

  api::ExecutorLimits limits(unsigned kind) {
    api::ExecutorLimits made{200, between(100, 260), between(1, 150), between(1, 12)};
    if (kind % 3 != 0) made.page_groups.push_back({.pages = between(2, 14)});
    if (kind % 3 != 1) made.page_groups.push_back({.pages = between(2, 10), .window = between(1, 140)});
    if (kind % 5 < 2) {
      made.snapshots = between(0, 6);
      made.states = between(1, 8);
    }
    return made;
  }

  Options options() {
    Options made{.max_sequences = between(1, 12),
                 .max_queue = between(0, 12),
                 .reserved = between(0, 2) * 0.25,
                 .tenants = between(1, 3)};
    if (between(0, 2) == 0) made.targets = {between(1, 50) * 100ms, between(1, 20) * 10ms, between(1, 30) * 1s};
    made.stop_tokens = {0};
    return made;
  }

  void maybe_add() {
    if (rig_.records.size() == kSequences || between(0, 9) != 0) return;
    // One draw to a statement, since compilers evaluate arguments in different orders.
    const auto prefix = static_cast<unsigned>(between(0, 2));
    const int max_tokens = between(1, 200);
    Job added = job(between(1, between(0, 2) == 0 ? 270 : 70), max_tokens, prefix);
    if (!rig_.records.empty() && between(0, 3) == 0) {
      const Rig::Record& earlier = rig_.records[random_() % rig_.records.size()];
      added.prompt = earlier.job.prompt;
      added.prompt.insert(added.prompt.end(), earlier.reply.begin(), earlier.reply.end());
    }
    if (between(0, 3) == 0) added.prompt[random_() % added.prompt.size()] = 1;
    added.sampling.seed = between(0, 2);
    if (added.prompt.size() % 4 == 0) added.sampling.prompt_logprobs = 0;
    if (added.prompt.size() % 4 == 1) added.prefill_only = true, added.max_tokens = 1;
    added.tier = static_cast<api::Tier>(between(0, 2));
    added.tenant = between(0, 2);
    added.scope = std::string(between(0, 2), 'a');
    Tokens prediction = rig_.reply_alone(added);
    for (api::TokenId& token : prediction) token = between(0, 7) == 0 ? 1 : token;
    const auto refusal = rig_.offer(added, between(0, 1) == 0 ? prediction : Tokens());
    EXPECT_EQ(refusal && refusal->reason == Reason::too_long, std::ssize(added.prompt) >= rig_.scheduler.context());
  }

  std::mt19937 random_;
  Options options_;
  Rig rig_;
};

#ifdef MISER_SANITIZED
constexpr unsigned kRandomSchedules = 30;  // each takes fifty times as long
#else
constexpr unsigned kRandomSchedules = 400;
#endif

TEST(Scheduler, RandomSchedulesGiveEachSequenceItsOwnTokensOnceAndLeakNoPage) {
  int64_t preemptions = 0;
  int64_t cached = 0;
  int64_t drafts = 0;
  int64_t scores = 0;
  for (unsigned seed = 0; seed < kRandomSchedules && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    RandomSchedule schedule(seed);
    const Rig& rig = schedule.run();
    EXPECT_LE(rig.scheduler.preemptions(), 3 * RandomSchedule::kSequences) << "thrashing";
    preemptions += rig.scheduler.preemptions();
    for (const Rig::Record& record : rig.records) {
      cached += record.cached;
      drafts += record.drafts;
      scores += std::ssize(record.scores);
    }
  }
  EXPECT_GT(std::min({preemptions * 10, cached, drafts, scores}), 2.5 * kRandomSchedules)
      << "the schedules left something untested";
}

}  // namespace
}  // namespace miser::schedule
