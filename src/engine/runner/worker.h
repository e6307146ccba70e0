#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>

namespace miser::runner {

// A thread that runs tasks in order. Destroying it waits for the current task and drops the rest.
class Worker {
 public:
  Worker();
  ~Worker();

  void post(std::function<void()> task);

 private:
  std::function<void()> next_task();  // empty once stopping

  std::mutex mutex_;
  std::condition_variable wake_;
  std::deque<std::function<void()>> tasks_;
  bool stopping_ = false;
  std::thread thread_;
};

}  // namespace miser::runner
