#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <memory>
#include <mutex>
#include <thread>
#include <unordered_map>
#include <vector>

#include "core/api/service.h"
#include "core/api/step.h"
#include "engine/runner/options.h"
#include "engine/runner/reply.h"
#include "engine/schedule/scheduler.h"

namespace miser::runner {

// The thread that plans, executes and commits steps, and sleeps when there is nothing to do. The model waits for
// whatever this thread does between two steps, so that work is small and in proportion to the running sequences.
class StepLoop {
 public:
  StepLoop(api::Executor& executor, const Options& options, Tally& tally);
  ~StepLoop();  // waits for the step in progress

  // All of these are for any thread.
  int context() const { return scheduler_.context(); }
  int max_running() const { return scheduler_.max_running(); }
  api::Load load() const;
  void add(std::shared_ptr<Reply> reply, std::vector<schedule::Job> jobs);

 private:
  struct Arrival {
    std::shared_ptr<Reply> reply;
    std::vector<schedule::Job> jobs;
  };
  struct Choice {
    std::shared_ptr<Reply> reply;
    int index = 0;
  };

  void run();
  bool take_arrivals();
  void drop_abandoned();
  void step();
  void deliver(const schedule::Progress& progress, base::TimePoint now);
  void publish_load();

  api::Executor& executor_;
  Tally& tally_;
  const base::Duration stall_after_;

  // The loop's own.
  schedule::Scheduler scheduler_;
  std::unordered_map<api::SequenceId, Choice> choices_;
  api::StepResult result_;
  uint64_t next_id_ = 0;
  base::Duration slowest_step_{};

  const int64_t total_pages_;
  std::atomic<int> running_ = 0;
  std::atomic<int64_t> used_pages_ = 0;
  std::atomic<base::TimePoint> stalled_at_ = base::TimePoint::max();

  std::mutex mutex_;
  std::condition_variable wake_;
  std::vector<Arrival> arrivals_;
  bool stopping_ = false;

  std::thread thread_;
};

}  // namespace miser::runner
