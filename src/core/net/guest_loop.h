#pragma once

#include <boost/asio/io_context.hpp>
#include <boost/asio/posix/stream_descriptor.hpp>
#include <memory>
#include <mutex>
#include <optional>

#include "core/net/io_thread.h"

namespace miser::net {

// An EventLoop that takes its turns within an io_context.
class GuestLoop final : public IoThread {
 public:
  GuestLoop(boost::asio::io_context& io, std::unique_ptr<EventLoop> loop);

  void post(std::function<void()> job) override;
  EventLoop& loop() override { return *loop_; }

  // On the context's thread, and before the context is destroyed.
  void leave();

 private:
  void turn();

  std::unique_ptr<EventLoop> loop_;
  std::mutex mutex_;
  boost::asio::io_context* io_;  // null after leave()
  std::optional<boost::asio::posix::stream_descriptor> ready_;
  bool waiting_ = false;
  bool turn_posted_ = false;
};

}  // namespace miser::net
