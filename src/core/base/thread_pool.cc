#include "core/base/thread_pool.h"

#include <system_error>

#include "core/base/time.h"

namespace miser::base {
namespace {

// Longer than the gap between two steps, and than most waits within one: waking a sleeper costs about 50 us.
constexpr auto kSpinTime = std::chrono::microseconds(500);
constexpr int kSpinsPerYield = 256;

void relax() {
#if defined(__x86_64__)
  asm volatile("pause");
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

}  // namespace

void ThreadPool::Signal::advance() {
  value_.fetch_add(1);
  if (sleepers_.load() > 0) value_.notify_all();
}

void ThreadPool::Signal::wait_past(uint32_t seen) {
  TimePoint give_up;
  for (bool first = true; first || Clock::now() < give_up; first = false) {
    for (int spin = 0; spin < kSpinsPerYield; ++spin) {
      if (value() != seen) return;
      relax();
    }
    if (first) give_up = Clock::now() + kSpinTime;
    std::this_thread::yield();  // with too few cores, the thread that we wait for may need this one
  }
  sleepers_.fetch_add(1);
  value_.wait(seen);
  sleepers_.fetch_sub(1);
}

Result<std::unique_ptr<ThreadPool>> ThreadPool::start(int threads) {
  MISER_CHECK(threads > 0);
  std::unique_ptr<ThreadPool> pool(new ThreadPool(threads));
  try {
    for (int index = 1; index < threads; ++index) pool->workers_.emplace_back(&ThreadPool::serve, pool.get(), index);
  } catch (const std::system_error& error) {
    return failure(ErrorKind::unavailable, "cannot start {} threads: {}", threads, error.what());
  }
  return pool;
}

ThreadPool::~ThreadPool() {
  call_ = nullptr;
  started_.advance();
  for (std::thread& worker : workers_) worker.join();
}

void ThreadPool::run(Call call, const void* context) {
  call_ = call;
  context_ = context;
  started_.advance();
  call(context, caller_);
  barrier();
}

void ThreadPool::serve(int index) {
  Member member(this, index);
  for (uint32_t region = 0;; ++region) {
    started_.wait_past(region);
    if (call_ == nullptr) return;
    call_(context_, member);
    barrier();
  }
}

void ThreadPool::barrier() {
  if (threads_ == 1) return;
  const uint32_t round = released_.value();
  if (arrived_.fetch_add(1, std::memory_order_acq_rel) + 1 < threads_) {
    released_.wait_past(round);
    return;
  }
  arrived_.store(0, std::memory_order_relaxed);
  released_.advance();
}

}  // namespace miser::base
