#include "core/base/work_queue.h"

namespace miser::base {

WorkQueue::WorkQueue(int threads) {
  for (int i = 0; i < threads; ++i) {
    threads_.emplace_back([this](const std::stop_token& stop) {
      while (const std::function<void()> job = next(stop)) job();
    });
  }
}

void WorkQueue::post(std::function<void()> job) {
  const std::lock_guard lock(mutex_);
  jobs_.push_back(std::move(job));
  posted_.notify_one();
}

std::function<void()> WorkQueue::next(const std::stop_token& stop) {
  std::unique_lock lock(mutex_);
  posted_.wait(lock, stop, [this] { return !jobs_.empty(); });
  if (stop.stop_requested()) return nullptr;
  std::function<void()> job = std::move(jobs_.front());
  jobs_.pop_front();
  return job;
}

}  // namespace miser::base
