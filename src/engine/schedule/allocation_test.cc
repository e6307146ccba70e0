#include <gtest/gtest.h>

#include "core/base/count_allocations.h"
#include "engine/schedule/scheduler.h"
#include "engine/schedule/test_executor.h"

namespace miser::schedule {
namespace {

constexpr int kContext = 1 << 17;

api::ExecutorLimits long_context_limits() {
  return {.vocabulary = 1000,
          .context = kContext,
          .step_tokens = 512,
          .step_outputs = 8,
          .page_groups = {{.pages = kContext / api::kPageTokens}, {.pages = 100, .window = 50}}};
}

void add_open_ended(Scheduler& scheduler, uint64_t count) {
  for (uint64_t id = 0; id < count; ++id) {
    ASSERT_FALSE(scheduler.add(api::SequenceId{id}, {.prompt = {1, 2, 3}, .max_tokens = kContext, .scope = "a"}, {}));
  }
}

TEST(SchedulerMemory, SteadyDecodingAllocatesNothing) {
  FakeExecutor executor(long_context_limits());
  Scheduler scheduler(executor.limits(), {});
  api::StepResult result;
  const auto step = [&] {
    executor.run(scheduler.plan({}), result);
    return scheduler.commit(result, {}).size();
  };
  add_open_ended(scheduler, 12);
  step();

  const size_t before = base::allocated_bytes;
  size_t tokens = 0;
  for (int count = 0; count < 300; ++count) tokens += step();
  EXPECT_EQ(base::allocated_bytes, before);
  EXPECT_GT(before, 0);
  EXPECT_EQ(tokens, 300 * 8);
}

TEST(SchedulerMemory, AWaitingSequenceCostsNothingForItsReply) {
  Scheduler scheduler(long_context_limits(), {});
  const size_t before = base::allocated_bytes;
  add_open_ended(scheduler, 1000);
  EXPECT_LT(base::allocated_bytes - before, 1000 * 1024);
}

}  // namespace
}  // namespace miser::schedule
