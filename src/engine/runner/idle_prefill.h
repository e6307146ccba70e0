#pragma once

#include <deque>
#include <memory>
#include <optional>

#include "engine/runner/input/next_turn.h"
#include "engine/schedule/scheduler.h"

namespace miser::runner {

// Prefills the openings of the latest conversations' next turns while the model has no request. The first request to
// arrive ends that, and what was computed stays cached. For the step loop's thread, with its lock.
class IdlePrefill {
 public:
  IdlePrefill(schedule::Scheduler& scheduler, int vocabulary) : scheduler_(scheduler), vocabulary_(vocabulary) {}

  void offer(std::shared_ptr<const NextTurn> turn);

  // Between steps. Cancels its job if there are requests, and forgets it if it has ended.
  void update(bool has_requests, base::TimePoint now);

  // When take() is due, if no request comes. Never while its job runs.
  base::TimePoint due_at() const;
  std::shared_ptr<const NextTurn> take();
  // Adds the job, unless the cache has it all, or has lost the conversation.
  void start(api::SequenceId id, NextTurn::Opening opening, std::shared_ptr<const NextTurn> turn, base::TimePoint now);

  bool is_running() const { return running_ != nullptr; }

 private:
  schedule::Scheduler& scheduler_;
  int vocabulary_;
  std::deque<std::shared_ptr<const NextTurn>> waiting_;  // the latest last
  std::shared_ptr<const NextTurn> running_;
  api::SequenceId id_{};
  std::optional<base::TimePoint> idle_since_;
};

}  // namespace miser::runner
