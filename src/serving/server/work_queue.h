#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

namespace miser::server {

// Threads for work that would hold up the I/O thread. Destruction waits for running jobs and drops the others.
class WorkQueue {
 public:
  explicit WorkQueue(int threads);

  void post(std::function<void()> job);

 private:
  std::function<void()> next(const std::stop_token& stop);

  std::mutex mutex_;
  std::condition_variable_any posted_;
  std::deque<std::function<void()>> jobs_;
  std::vector<std::jthread> threads_;
};

}  // namespace miser::server
