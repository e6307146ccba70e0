#include "core/base/thread_pool.h"

#include <system_error>

#include "core/base/machine.h"
#include "core/base/time.h"

namespace miser::base {
namespace {

// Longer than the gap between two steps, and than most waits within one, so that a busy pool never has to be woken.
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
  cursors_[0].cpu.store(current_cpu(), std::memory_order_relaxed);
  started_.advance();
  call(context, caller_);
  barrier();
}

void ThreadPool::serve(int index) {
  Member member(this, index);
  for (uint32_t region = 0;; ++region) {
    started_.wait_past(region);
    if (call_ == nullptr) return;
    spread(index);
    call_(context_, member);
    barrier();
  }
}

// A woken thread often lands on its waker's CPU, and the system can take a good part of a second to separate the two.
void ThreadPool::spread(int index) {
  const int cpu = current_cpu();
  const auto cpu_of = [&](int member) { return cursors_[member].cpu.load(std::memory_order_relaxed); };
  for (int earlier = 0; earlier < index; ++earlier) {
    if (cpu_of(earlier) != cpu) continue;
    const auto is_free = [&](int candidate) {
      for (int member = 0; member < threads_; ++member) {
        if (member != index && cpu_of(member) == candidate) return false;
      }
      return true;
    };
    move_to_free_cpu(std::ref(is_free));  // a reference does not allocate
    break;
  }
  cursors_[index].cpu.store(current_cpu(), std::memory_order_relaxed);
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
