#pragma once

#include <atomic>
#include <mutex>

#include "core/api/service.h"

namespace miser::api {

// A sink that any thread can close. Once close() has returned, the sink is not running and never runs again.
template <class Message>
class BasicChannel {
 public:
  explicit BasicChannel(std::function<void(Message)> sink) : sink_(std::move(sink)) {}

  void send(Message message) {
    const std::lock_guard lock(mutex_);
    if (!closed_) sink_(std::move(message));
  }

  // False if it was closed already.
  bool close() {
    // Marked first: a sender that keeps retaking the lock could otherwise keep this thread waiting for many steps.
    const bool was_open = !closed_.exchange(true);
    // Destroyed outside the lock, since what the sink captured may own the Ticket, which comes back here.
    std::function<void(Message)> dropped;
    const std::lock_guard lock(mutex_);
    dropped.swap(sink_);
    return was_open;
  }

  bool closed() const { return closed_; }

 private:
  std::mutex mutex_;
  std::function<void(Message)> sink_;
  std::atomic<bool> closed_ = false;
};

using Channel = BasicChannel<Event>;

}  // namespace miser::api
