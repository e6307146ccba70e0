#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <unordered_map>
#include <vector>

#include "core/api/step.h"
#include "engine/runner/idle_prefill.h"
#include "engine/runner/options.h"
#include "engine/runner/output/masker.h"
#include "engine/runner/output/reply.h"
#include "engine/schedule/device/step_thread.h"
#include "engine/schedule/draft/speculator.h"
#include "engine/schedule/kv/disk_cache.h"
#include "engine/schedule/scheduler.h"

namespace miser::runner {

// The engine's core loop: draft, schedule, run, commit, deliver. See step().
//
// The model waits for whatever this thread does between two steps, so that work is small and in proportion to the
// running sequences. The lock is held only to schedule and to commit, so a request is admitted or refused while a step
// runs.
class StepLoop final : private schedule::StepThread {
 public:
  // The executor and both drafters, which may be nullptr, must outlive this.
  StepLoop(api::Executor& executor, const schedule::StepCost& cost, schedule::DraftModel* draft,
           schedule::LayerDrafter* layers, const Options& options);
  ~StepLoop() override { stop(); }

  // All of these are for any thread.
  int context() const { return scheduler_.context(); }
  int queue_places() const { return queue_places_; }
  schedule::OpenRequests& requests() { return *requests_; }
  using StepThread::load;

  // Brings what the disk has of the job's prompt into the prefix cache, and waits for that. It needs a `disk_scope`.
  void load_from_disk(const schedule::Job& job);

  // Each calls the reply's accept() if the request is admitted, before its first step.
  Status add(const std::shared_ptr<Reply>& reply, PreparedRequest request);
  Status add(const std::shared_ptr<PooledReply>& reply, schedule::Job job);

 private:
  // Where a job's outputs go.
  struct Destination {
    std::shared_ptr<schedule::Responder> responder;  // it is one of the next two
    Reply* reply = nullptr;
    PooledReply* pooled = nullptr;
    int choice = 0;
  };
  struct Arrival {
    api::SequenceId id{};
    Destination destination;
    std::optional<schedule::Speculator::Sources> draft_sources;
  };

  Status admit(std::span<schedule::Job> jobs, Arrival arrival, const std::function<void()>& accept);
  void take_arrivals();
  void set_paused(api::SequenceId id, bool paused);

  void step(Lock& held) override;
  void deliver_token(const schedule::SequenceOutput& output, const Destination& to, base::TimePoint now);
  void forget(api::SequenceId id);

  void open_disk_cache(const Options& options);
  void tend_idle_prefill(Lock& held);

  void drop_unwanted(Lock& held) override;
  std::optional<Error> overdue(api::SequenceId id, const Destination& destination, base::TimePoint now) const;
  base::TimePoint next_step_at(base::TimePoint now) override;
  schedule::Urgency urgency(base::TimePoint now) const override { return scheduler_.urgency(now); }
  api::Load gauges() const override;

  api::Executor& executor_;
  const base::Seconds max_queue_delay_;

  // Guarded by the lock.
  schedule::Scheduler scheduler_;
  std::vector<Arrival> arrivals_;  // in the scheduler, but not yet in destinations_
  uint64_t next_id_ = 0;
  base::TimePoint retry_at_;  // after a plan that was empty because every sequence is paused

  const int queue_places_;
  const std::shared_ptr<schedule::OpenRequests> requests_;

  std::optional<schedule::DiskCache> disk_;

  // Only for the loop's thread.
  IdlePrefill idle_prefill_;  // but for is_running(), with the lock
  std::unordered_map<api::SequenceId, Destination> destinations_;
  schedule::Speculator speculator_;
  api::StepResult result_;
  bool any_time_limit_ = false;
  Masker masker_;  // last, since its workers use the scheduler
};

}  // namespace miser::runner
