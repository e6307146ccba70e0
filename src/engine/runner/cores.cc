#include "engine/runner/cores.h"

#include <algorithm>
#include <utility>

namespace miser::runner {

bool Cores::Share::take(schedule::Urgency urgency) {
  constexpr std::chrono::milliseconds kMoment{5};
  if (!cores_) return true;
  std::unique_lock lock(cores_->mutex_);
  std::vector<const Share*>& claims = cores_->claims_;
  if (std::ranges::count(claims, this) == 0) claims.push_back(this);
  if (std::exchange(urgency_, urgency) < urgency) cores_->changed_.notify_all();
  const auto is_next = [&] { return !cores_->busy_ && std::ranges::min(claims, {}, &Share::rank) == this; };
  if (!cores_->changed_.wait_for(lock, kMoment, is_next)) return false;
  return cores_->busy_ = true;
}

void Cores::Share::release() {
  if (!cores_) return;
  const std::lock_guard lock(cores_->mutex_);
  cores_->busy_ = false;
  last_step_ = base::Clock::now();
  cores_->changed_.notify_all();
}

void Cores::Share::rest() {
  if (!cores_) return;
  const std::lock_guard lock(cores_->mutex_);
  std::erase(cores_->claims_, this);
  cores_->changed_.notify_all();
}

}  // namespace miser::runner
