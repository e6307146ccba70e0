#include "engine/schedule/scheduler.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <numeric>
#include <random>

#include "engine/schedule/fake_executor.h"

namespace miser::schedule {
namespace {

using Tokens = std::vector<api::TokenId>;
using Rows = std::vector<std::pair<int, int>>;  // a step's sequences, each with its rows

api::ExecutorLimits roomy_limits() {
  return {.vocabulary = 1000, .context = 2048, .step_tokens = 256, .step_outputs = 16, .page_groups = {{.pages = 500}}};
}

api::ExecutorLimits limits_with_pages(int pages) {
  api::ExecutorLimits limits = roomy_limits();
  limits.page_groups = {{.pages = pages}};
  return limits;
}

Job job(int prompt_tokens, int max_tokens) {
  Job made{.prompt = Tokens(prompt_tokens), .max_tokens = max_tokens, .sampling = {}};
  std::iota(made.prompt.begin(), made.prompt.end(), max_tokens % 100);
  return made;
}

// A scheduler on the fake executor, audited at every step. Sequences are numbered from 0 as they are added.
struct Rig {
  struct Record {
    Job job;
    Tokens reply;
    Ending ending = Ending::none;
    bool cancelled = false;
    base::TimePoint scheduled;
  };

  explicit Rig(const api::ExecutorLimits& limits, const Options& options = {})
      : executor(limits), scheduler(limits, options), stop_tokens(options.stop_tokens) {}

  bool add(const Job& added) {
    if (!scheduler.add(api::SequenceId{records.size()}, added)) return false;
    records.emplace_back().job = added;
    return true;
  }

  void cancel(size_t index) {
    Record& record = records[index];
    const bool open = record.ending == Ending::none && !record.cancelled;
    EXPECT_EQ(scheduler.cancel(api::SequenceId{index}), open);
    record.cancelled |= open;
  }

  Rows step() {
    now += std::chrono::seconds(1);
    const api::StepPlan& plan = scheduler.plan(now);
    Rows rows;
    for (const api::SequenceStep& part : plan.sequences) rows.emplace_back(static_cast<int>(part.id), part.rows());
    EXPECT_TRUE(scheduler.audit());
    if (!rows.empty()) executor.run(plan, result);
    for (const Progress& progress : scheduler.commit(result)) {
      Record& record = records[static_cast<size_t>(progress.id)];
      EXPECT_TRUE(record.ending == Ending::none && !record.cancelled) << "progress after the end";
      record.reply.push_back(progress.sampled->chosen.token);
      record.ending = progress.ending;
      record.scheduled = progress.scheduled;
    }
    EXPECT_TRUE(scheduler.audit());
    return rows;
  }

  // Worked out with no scheduler and no pages.
  Tokens reply_alone(const Job& alone) const {
    Tokens tokens = alone.prompt;
    for (int made = 0; made < alone.max_tokens && std::ssize(tokens) < scheduler.context(); ++made) {
      tokens.push_back(executor.next_token(tokens, alone.sampling));
      if (std::ranges::count(stop_tokens, tokens.back()) > 0) break;
    }
    return {tokens.begin() + std::ssize(alone.prompt), tokens.end()};
  }

  void finish_and_check() {
    while (!scheduler.idle()) step();
    EXPECT_EQ(scheduler.pool().used_pages(), 0);
    for (const Record& record : records) {
      Tokens expected = reply_alone(record.job);
      const bool stops = std::ranges::count(stop_tokens, expected.back()) > 0;
      EXPECT_EQ(record.ending, record.cancelled ? Ending::none : stops ? Ending::stop_token : Ending::length);
      if (record.cancelled) expected.resize(record.reply.size());
      EXPECT_EQ(record.reply, expected);
    }
  }

  FakeExecutor executor;
  Scheduler scheduler;
  Tokens stop_tokens;
  api::StepResult result;
  base::TimePoint now;
  std::vector<Record> records;
};

TEST(Scheduler, PromptsGetWholeStepsInOrderWhileNothingDecodes) {
  Rig rig(roomy_limits());
  rig.add(job(300, 1));
  rig.add(job(100, 1));
  rig.add(job(200, 1));
  EXPECT_EQ(rig.step(), (Rows{{0, 256}}));
  EXPECT_EQ(rig.step(), (Rows{{0, 44}, {1, 100}, {2, 112}}));
  EXPECT_EQ(rig.step(), (Rows{{2, 88}}));
  EXPECT_EQ(rig.step(), Rows{});
  EXPECT_EQ(rig.records[2].scheduled, base::TimePoint(std::chrono::seconds(2)));
  rig.finish_and_check();
}

TEST(Scheduler, StreamsKeepMovingBesideALongPrompt) {
  Rig rig(roomy_limits());
  rig.add(job(10, 3));
  rig.step();
  rig.add(job(1000, 1));
  EXPECT_EQ(rig.step(), (Rows{{0, 1}, {1, 64}}));
  EXPECT_EQ(rig.step(), (Rows{{0, 1}, {1, 64}}));
  EXPECT_EQ(rig.step(), (Rows{{1, 256}}));
  rig.finish_and_check();
}

TEST(Scheduler, RunsAtMostMaxSequences) {
  Rig rig(roomy_limits(), {.max_sequences = 2});
  for (const int max_tokens : {2, 9, 9}) rig.add(job(5, max_tokens));
  EXPECT_EQ(rig.step(), (Rows{{0, 5}, {1, 5}}));
  EXPECT_EQ(rig.step(), (Rows{{0, 1}, {1, 1}}));
  EXPECT_EQ(rig.step(), (Rows{{1, 1}, {2, 5}}));
  rig.finish_and_check();
}

TEST(Scheduler, RefusesWhatCanNeverFitAndEndsAtAFullContext) {
  Rig rig(limits_with_pages(3));
  EXPECT_EQ(rig.scheduler.context(), 96);
  EXPECT_FALSE(rig.add(job(0, 1)));
  EXPECT_FALSE(rig.add(job(96, 1)));
  EXPECT_TRUE(rig.add(job(95, 1)));
  EXPECT_TRUE(rig.add(job(90, std::numeric_limits<int>::max())));
  rig.finish_and_check();
  EXPECT_EQ(rig.records[1].reply.size(), 6);
}

TEST(Scheduler, AWindowLetsASequenceOutgrowThePool) {
  api::ExecutorLimits limits = roomy_limits();
  limits.page_groups = {{.pages = 3, .window = 64}};
  Rig rig(limits);
  ASSERT_TRUE(rig.add(job(1500, 200)));
  rig.finish_and_check();
}

TEST(Scheduler, PreemptsTheYoungestAndResumesItWithoutThrashing) {
  Rig rig(limits_with_pages(8));
  rig.add(job(20, 220));
  rig.add(job(20, 221));
  while (rig.scheduler.preemptions() == 0) rig.step();
  while (rig.records[0].ending == Ending::none) ASSERT_EQ(rig.step(), (Rows{{0, 1}}));
  EXPECT_EQ(rig.step(), (Rows{{1, 129}}));
  rig.finish_and_check();
  EXPECT_EQ(rig.scheduler.preemptions(), 1);
  EXPECT_EQ(rig.records[1].scheduled, base::TimePoint(std::chrono::seconds(1)));
}

TEST(Scheduler, CancellingFreesPagesAtOnceInEveryState) {
  Rig rig(roomy_limits());
  for (const int prompt_tokens : {10, 1000, 10}) rig.add(job(prompt_tokens, 50));
  EXPECT_EQ(rig.step(), (Rows{{0, 10}, {1, 246}}));
  for (const size_t index : {2, 1, 0, 0}) rig.cancel(index);
  EXPECT_TRUE(rig.scheduler.idle());
  rig.finish_and_check();
}

TEST(Scheduler, AFailedSampleEndsOnlyItsSequence) {
  Scheduler scheduler(roomy_limits(), {});
  ASSERT_TRUE(scheduler.add(api::SequenceId{0}, job(4, 9)) && scheduler.add(api::SequenceId{1}, job(4, 9)));
  scheduler.plan({});
  const api::StepResult result{{{.chosen = {api::Sampled::kFailed}}, {.chosen = {7}}}};
  const auto progress = scheduler.commit(result);
  EXPECT_EQ(progress[0].ending, Ending::failed);
  EXPECT_EQ(progress[1].ending, Ending::none);
  EXPECT_EQ(scheduler.running(), 1);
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

// Returns how many preemptions there were.
int64_t run_random_schedule(unsigned seed) {
  std::mt19937 random(seed);
  const auto between = [&](int low, int high) { return low + static_cast<int>(random() % (high - low + 1)); };
  api::ExecutorLimits limits{.vocabulary = 200,
                             .context = between(100, 260),
                             .step_tokens = between(1, 150),
                             .step_outputs = between(1, 12),
                             .page_groups = {}};
  if (seed % 3 != 0) limits.page_groups.push_back({.pages = between(2, 14)});
  if (seed % 3 != 1) limits.page_groups.push_back({.pages = between(2, 10), .window = between(1, 140)});
  Rig rig(limits, {.max_sequences = between(1, 12), .prompt_chunk = between(1, 80), .stop_tokens = {0}});

  constexpr size_t kSequences = 14;
  while (rig.records.size() < kSequences || !rig.scheduler.idle()) {
    if (rig.records.size() < kSequences && between(0, 5) == 0) {
      Job added{.prompt = Tokens(between(1, between(0, 3) == 0 ? 270 : 40)), .max_tokens = between(1, 200)};
      std::ranges::generate(added.prompt, [&] { return between(0, limits.vocabulary - 1); });
      added.sampling.seed = random();
      EXPECT_EQ(rig.add(added), std::ssize(added.prompt) < rig.scheduler.context());
    }
    if (!rig.records.empty() && between(0, 99) == 0) rig.cancel(random() % rig.records.size());

    // The oldest sequence is in every step and is never preempted, so no schedule can livelock.
    const auto is_open = [](const Rig::Record& record) { return record.ending == Ending::none && !record.cancelled; };
    const auto oldest = std::ranges::find_if(rig.records, is_open) - rig.records.begin();
    const Rows rows = rig.step();
    EXPECT_EQ(rows.empty() ? std::ssize(rig.records) : rows.front().first, oldest);
    if (testing::Test::HasFailure()) return 0;
  }
  rig.finish_and_check();
  return rig.scheduler.preemptions();
}

TEST(Scheduler, RandomSchedulesGiveEachSequenceItsOwnTokensOnce) {
  int64_t preemptions = 0;
  for (unsigned seed = 0; seed < 250 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    const int64_t more = run_random_schedule(seed);
    EXPECT_LE(more, 14) << "more preemptions than sequences";
    preemptions += more;
  }
  EXPECT_GT(preemptions, 100) << "the pages were not scarce enough to test anything";
}

}  // namespace
}  // namespace miser::schedule
