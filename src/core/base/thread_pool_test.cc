#include "core/base/thread_pool.h"

#include <gtest/gtest.h>

#include <algorithm>

namespace miser::base {
namespace {

TEST(ThreadPool, SharesEveryItemOnceAndKeepsRoundsApart) {
  for (const int threads : {1, 2, 5}) {
    const auto pool = *ThreadPool::start(threads);
    for (const int count : {0, 1, 3, 1000}) {
      std::vector<int> visits(count);
      std::atomic<int> early = 0;
      pool->run([&](ThreadPool::Member& member) {
        for (int round = 0; round < 21; ++round) {
          member.share(count, [&](int64_t item) { early += visits[item]++ == round ? 0 : 1; });
        }
      });
      EXPECT_EQ(early, 0);
      EXPECT_EQ(std::ranges::count(visits, 21), count);
    }
  }
}

TEST(ThreadPool, WakesAfterSleeping) {
  const auto pool = *ThreadPool::start(3);
  std::this_thread::sleep_for(std::chrono::milliseconds(20));
  std::atomic<int> seen = 0;
  pool->run([&](ThreadPool::Member& member) {
    if (member.index() == 1) std::this_thread::sleep_for(std::chrono::milliseconds(20));
    seen |= 1 << member.index();
  });
  EXPECT_EQ(seen, 0b111);
}

}  // namespace
}  // namespace miser::base
