#pragma once

#include <cstdint>
#include <functional>
#include <memory>

#include "core/base/result.h"
#include "core/base/time.h"

namespace miser::net {

// Sockets, timers and deferred jobs on one thread. Sockets come first: timers and jobs run in slices of a fraction of a
// millisecond between looks at them, so the moment of a read stays close to the moment of arrival.
class EventLoop {
 public:
  using Action = std::function<void()>;
  using Timer = uint64_t;  // never 0
  enum Events { kRead = 1, kWrite = 2 };

  static Result<std::unique_ptr<EventLoop>> open();
  virtual ~EventLoop() = default;

  // Never early. Timers of one moment run in the order in which they were set.
  virtual Timer at(base::TimePoint moment, Action action) = 0;
  virtual void cancel(Timer timer) = 0;  // harmless if it has fired

  virtual void defer(Action job) = 0;  // jobs run in order

  // Calls `ready` for as long as the descriptor is ready, and at times when it is not; a failed one counts as readable.
  // It replaces any earlier watch. Unwatch a descriptor before closing it.
  virtual Status watch(int descriptor, int events, std::function<void(int events)> ready) = 0;
  virtual void unwatch(int descriptor) = 0;

  // Returns after stop(), or when no timer or job is left; a watch alone does not keep it running.
  virtual void run() = 0;
  virtual void stop() = 0;

  // In place of run(), within another loop: call turn() when descriptor() is readable, and after a call from outside.
  // True if it has more to do at once.
  virtual int descriptor() const = 0;
  virtual bool turn() = 0;

  // The longest that a ready socket went unread, or that a timer was late, inside run().
  virtual base::Duration longest_stall() const = 0;
};

}  // namespace miser::net
