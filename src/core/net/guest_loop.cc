#include "core/net/guest_loop.h"

#include <boost/asio/post.hpp>

namespace miser::net {

GuestLoop::GuestLoop(boost::asio::io_context& io, std::unique_ptr<EventLoop> loop)
    : loop_(std::move(loop)), io_(&io), ready_(std::in_place, io, loop_->descriptor()) {}

void GuestLoop::post(std::function<void()> job) {
  const std::lock_guard lock(mutex_);
  if (io_ == nullptr) return;
  boost::asio::post(*io_, [this, job = std::move(job)] {
    if (!ready_) return;
    job();
    turn();
  });
}

void GuestLoop::turn() {
  if (!ready_) return;
  if (loop_->turn()) {
    // The host's own sockets get their turn in between.
    if (!std::exchange(turn_posted_, true)) post([this] { turn_posted_ = false; });
  } else if (!std::exchange(waiting_, true)) {
    ready_->async_wait(boost::asio::posix::descriptor_base::wait_read, [this](boost::system::error_code /*error*/) {
      waiting_ = false;
      turn();
    });
  }
}

void GuestLoop::leave() {
  if (ready_) ready_->release();
  ready_.reset();
  const std::lock_guard lock(mutex_);
  io_ = nullptr;
}

}  // namespace miser::net
