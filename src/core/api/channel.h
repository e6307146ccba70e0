#pragma once

#include <atomic>
#include <mutex>

#include "core/api/service.h"

namespace miser::api {

// A sink that any thread can close. Once close() has returned, the sink is not running and never runs again.
class Channel {
 public:
  explicit Channel(Sink sink) : sink_(std::move(sink)) {}

  void send(Event event);
  bool close();  // false if it was closed already
  bool closed() const { return closed_; }

 private:
  std::mutex mutex_;
  Sink sink_;
  std::atomic<bool> closed_ = false;
};

}  // namespace miser::api
