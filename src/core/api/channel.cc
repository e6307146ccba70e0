#include "core/api/channel.h"

#include <utility>

namespace miser::api {

void Channel::send(Event event) {
  const std::lock_guard lock(mutex_);
  if (!closed_) sink_(std::move(event));
}

bool Channel::close() {
  // Marked first: a sender that keeps retaking the lock could otherwise keep this thread waiting for many steps.
  const bool was_open = !closed_.exchange(true);
  // Destroyed outside the lock, since what the sink captured may own the Ticket, which comes back here.
  Sink dropped;
  const std::lock_guard lock(mutex_);
  dropped.swap(sink_);
  return was_open;
}

}  // namespace miser::api
