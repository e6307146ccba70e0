#pragma once

#include <functional>

#include "core/net/event_loop.h"

namespace miser::net {

// A server's I/O thread, lent to a client, so that a relayed byte never waits for another thread to wake.
class IoThread {
 public:
  virtual ~IoThread() = default;

  // From any thread. Jobs run in order, and never within this call. Once the server has stopped, they are dropped.
  virtual void post(std::function<void()> job) = 0;

  // Only for those jobs and the loop's own callbacks, or for any one thread once the server has stopped.
  virtual EventLoop& loop() = 0;
};

}  // namespace miser::net
