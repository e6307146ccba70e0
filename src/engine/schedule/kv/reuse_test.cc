// Reuse of a prefix that ends within a page. The Rig checks every reply against one made without pages.

#include <gtest/gtest.h>

#include "engine/schedule/test_rig.h"

namespace miser::schedule {
namespace {

Job going_on_from(const Rig::Record& earlier, int more_tokens) {
  Job next = job(more_tokens, 5);
  next.prompt.insert(next.prompt.begin(), earlier.reply.begin(), earlier.reply.end());
  next.prompt.insert(next.prompt.begin(), earlier.job.prompt.begin(), earlier.job.prompt.end());
  return next;
}

Job only_to_prefill(Job ahead) {
  ahead.max_tokens = 1;
  ahead.prefill_only = true;
  return ahead;
}

const Rig::Record& run_alone(Rig& rig, Job added) {
  const Rig::Record& record = rig.add(std::move(added));
  rig.finish_and_check();
  return record;
}

TEST(ReuseWithinAPage, ATurnComputesOnlyItsNewTokensAndLeavesNoShorterPageBehind) {
  for (const int window : {0, 1, 40}) {
    api::ExecutorLimits limits = roomy_limits();
    if (window > 0) limits.page_groups.push_back({.pages = 100, .window = window});
    Rig rig(limits);
    const Rig::Record* last = &run_alone(rig, job(3, 5));
    for (int turn = 0; turn < 30; ++turn) {
      const int computed = static_cast<int>(last->job.prompt.size() + last->reply.size()) - 1;
      const int rows_before = rig.rows_computed;
      last = &run_alone(rig, going_on_from(*last, 2));
      EXPECT_EQ(last->cached, computed);
      EXPECT_EQ(rig.rows_computed - rows_before, 1 + 2 + 4);
      EXPECT_LE(rig.scheduler.pool().cached_pages(), std::ssize(limits.page_groups) * pages_for(computed + 7));
    }
  }
}

TEST(ReuseWithinAPage, APromptThatDivergesAnywhereKeepsAllBeforeThatAndLeavesTheOriginalWhole) {
  Rig rig;
  const Job original = job(80, 1, 1U);
  run_alone(rig, original);
  for (int same = 0; same < 80; ++same) {
    Job changed = original;
    changed.prompt[same] = 200 + same;
    EXPECT_EQ(run_alone(rig, changed).cached, same);
  }
  EXPECT_EQ(run_alone(rig, original).cached, 79);
}

TEST(ReuseWithinAPage, EqualPromptsThatArriveTogetherAreComputedOnce) {
  for (const int length : {20, 64, 90}) {
    Rig rig;
    for (int choice = 0; choice < 4; ++choice) rig.add(job(length, 10, 1U));
    rig.finish_and_check();
    EXPECT_EQ(rig.rows_computed, length + 3 + 4 * 9);
  }
}

TEST(ReuseWithinAPage, OnlyPinnedPagesAreCopiedAcrossScopes) {
  Rig rig;
  Job pinned = job(40, 1, 1U);
  pinned.scope = PrefixTree::kPinned;
  rig.pinned_pages = 2;
  run_alone(rig, pinned);
  Job own = job(50, 1, 1U);
  EXPECT_EQ(run_alone(rig, own).cached, 40);
  EXPECT_EQ(run_alone(rig, own).cached, 49);
  own.scope = "b";
  EXPECT_EQ(run_alone(rig, own).cached, 40);
}

TEST(ReuseWithinAPage, APoolWithNoPageToSpareComputesThePageAgain) {
  Rig rig(roomy_limits(2));
  run_alone(rig, job(40, 1, 1U));
  EXPECT_EQ(run_alone(rig, job(50, 5, 1U)).cached, 32);
}

TEST(ReuseWithinAPage, AnInterruptedStepCopiesAgain) {
  Rig rig;
  run_alone(rig, job(40, 1, 1U));
  Job slow = job(200, 3, 1U);
  slow.tier = api::Tier::flex;
  const Rig::Record& interrupted = rig.add(slow);
  rig.add_during_step(job(5, 3), 1ms);
  rig.finish_and_check();
  EXPECT_EQ(rig.interruptions, 1);
  EXPECT_EQ(interrupted.cached, 40);
}

TEST(ReuseWithinAPage, ARecurrentModelGoesOnFromTheEndOfAPromptThatWasPrefilledAhead) {
  api::ExecutorLimits limits = roomy_limits();
  limits.states = 2;
  limits.snapshots = 8;
  for (int length = 40; length < 100; ++length) {
    Rig rig(limits);
    run_alone(rig, only_to_prefill(job(length, 1, 1U)));
    const int reused = length % api::kPageTokens == 0 ? length - api::kPageTokens : length - 1;
    EXPECT_EQ(run_alone(rig, job(length, 4, 1U)).cached, reused) << length;
    EXPECT_GE(run_alone(rig, job(length + 3, 4, 1U)).cached, reused) << length;
    Job diverging = job(length, 4, 1U);
    diverging.prompt[length - 2] = 500;
    EXPECT_EQ(run_alone(rig, diverging).cached % api::kPageTokens, 0) << length;
  }
}

TEST(ReuseWithinAPage, TheEnginesOwnJobTakesNoPlaceInTheQueue) {
  Rig rig(roomy_limits(), {.max_sequences = 1, .max_queue = 0});
  rig.add(only_to_prefill(job(300, 1, api::Tier::flex, Job::kOwn)));
  rig.step();
  EXPECT_FALSE(rig.offer(job(10, 3)));
  rig.finish_and_check();
}

}  // namespace
}  // namespace miser::schedule
