#include "engine/runner/idle_prefill.h"

#include <algorithm>
#include <utility>

namespace miser::runner {
namespace {

constexpr size_t kMostWaitingTurns = 8;

// A client that sends its next request at once should find the model free, since not every step can be interrupted.
constexpr std::chrono::milliseconds kIdleBeforePrefill{50};

// A recurrent model's last snapshot may be this far before the prompt's end.
constexpr int kMostRepeatedTokens = 2 * api::kPageTokens;

}  // namespace

void IdlePrefill::offer(std::shared_ptr<const NextTurn> turn) {
  if (waiting_.size() == kMostWaitingTurns) waiting_.pop_front();
  waiting_.push_back(std::move(turn));
  idle_since_.reset();
}

void IdlePrefill::update(bool has_requests, base::TimePoint now) {
  if (running_ && has_requests && scheduler_.cancel(id_)) offer(std::move(running_));
  if (has_requests || scheduler_.idle()) running_ = nullptr;
  if (has_requests) {
    idle_since_.reset();
  } else if (!idle_since_) {
    idle_since_ = now;
  }
}

base::TimePoint IdlePrefill::due_at() const {
  if (waiting_.empty() || !scheduler_.idle()) return base::TimePoint::max();
  // A request that fails before it is admitted does not wake the loop, so this polls for the end of one.
  return idle_since_.value_or(base::Clock::now()) + kIdleBeforePrefill;
}

std::shared_ptr<const NextTurn> IdlePrefill::take() {
  std::shared_ptr<const NextTurn> turn = std::move(waiting_.back());
  waiting_.pop_back();
  return turn;
}

void IdlePrefill::start(api::SequenceId id, NextTurn::Opening opening, std::shared_ptr<const NextTurn> turn,
                        base::TimePoint now) {
  const std::vector<api::TokenId>& tokens = opening.job.prompt;
  const int cached = scheduler_.cached_tokens(opening.job);
  if (cached + 1 >= std::ssize(tokens) || cached + kMostRepeatedTokens < opening.known) return;
  if (std::ranges::max(tokens) >= vocabulary_) return;
  opening.job.received = now;
  if (scheduler_.add(id, std::move(opening.job), now)) return;
  running_ = std::move(turn);
  id_ = id;
}

}  // namespace miser::runner
