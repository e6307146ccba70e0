#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

namespace miser::base {

// Threads that take jobs in order. Destruction waits for running jobs and drops the others.
class WorkQueue {
 public:
  explicit WorkQueue(int threads = 1);

  void post(std::function<void()> job);

 private:
  std::function<void()> next(const std::stop_token& stop);

  std::mutex mutex_;
  std::condition_variable_any posted_;
  std::deque<std::function<void()>> jobs_;
  std::vector<std::jthread> threads_;
};

}  // namespace miser::base
