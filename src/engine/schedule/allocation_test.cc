#include <gtest/gtest.h>

#include <cstdlib>
#include <new>

#include "engine/schedule/fake_executor.h"
#include "engine/schedule/scheduler.h"

namespace {

size_t allocated_bytes = 0;

}  // namespace

// These replace the allocator of this whole test program.
void* operator new(size_t bytes, const std::nothrow_t&) noexcept {
  allocated_bytes += bytes;
  return std::malloc(bytes == 0 ? 1 : bytes);
}
void* operator new(size_t bytes) {
  if (void* memory = operator new(bytes, std::nothrow)) return memory;
  throw std::bad_alloc();
}
void operator delete(void* memory) noexcept { std::free(memory); }
void operator delete(void* memory, size_t) noexcept { std::free(memory); }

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
    ASSERT_TRUE(scheduler.add(api::SequenceId{id}, {.prompt = {1, 2, 3}, .max_tokens = kContext, .sampling = {}}));
  }
}

TEST(SchedulerMemory, SteadyDecodingAllocatesNothing) {
  FakeExecutor executor(long_context_limits());
  Scheduler scheduler(executor.limits(), {});
  api::StepResult result;
  const auto step = [&] {
    executor.run(scheduler.plan({}), result);
    return scheduler.commit(result).size();
  };
  add_open_ended(scheduler, 12);
  step();

  const size_t before = allocated_bytes;
  size_t tokens = 0;
  for (int count = 0; count < 300; ++count) tokens += step();
  EXPECT_EQ(allocated_bytes, before);
  EXPECT_GT(before, 0);
  EXPECT_EQ(tokens, 300 * 8);
}

TEST(SchedulerMemory, AWaitingSequenceCostsNothingForItsReply) {
  Scheduler scheduler(long_context_limits(), {});
  const size_t before = allocated_bytes;
  add_open_ended(scheduler, 1000);
  EXPECT_LT(allocated_bytes - before, 1000 * 1024);
}

}  // namespace
}  // namespace miser::schedule
