#include "core/net/event_loop.h"

#include <algorithm>
#include <boost/asio/io_context.hpp>
#include <boost/asio/posix/stream_descriptor.hpp>
#include <boost/asio/steady_timer.hpp>
#include <deque>
#include <map>
#include <unordered_map>

namespace miser::net {
namespace {

using base::Clock;
using base::TimePoint;
using Descriptor = boost::asio::posix::stream_descriptor;

// Under overload each side gets a slice in turn, so that neither starves.
constexpr std::chrono::microseconds kReadSlice{500};
constexpr std::chrono::microseconds kWorkSlice{200};

class AsioLoop final : public EventLoop {
 public:
  ~AsioLoop() override {
    for (const auto& [descriptor, watch] : watches_) watch->socket.release();
  }

  Timer at(TimePoint moment, Action action) override {
    const Timer timer = ++last_timer_;
    timers_[timer] = agenda_.emplace(moment, Entry{timer, Clock::now(), std::move(action)});
    return timer;
  }

  void cancel(Timer timer) override {
    if (const auto node = timers_.extract(timer)) agenda_.erase(node.mapped());
  }

  void defer(Action job) override { jobs_.push_back(std::move(job)); }

  Status watch(int descriptor, int events, std::function<void(int)> ready) override {
    std::shared_ptr<Watch>& watch = watches_[descriptor];
    if (!watch) {
      watch = std::make_shared<Watch>(io_);
      if (boost::system::error_code error; watch->socket.assign(descriptor, error)) {
        watches_.erase(descriptor);
        return failure(ErrorKind::unavailable, "cannot watch a socket: {}", error.message());
      }
    }
    watch->wanted = events;
    watch->ready = std::move(ready);
    await(watch, kRead);
    await(watch, kWrite);
    return {};
  }

  void unwatch(int descriptor) override {
    if (const auto node = watches_.extract(descriptor)) {
      node.mapped()->wanted = 0;
      node.mapped()->socket.release();
    }
  }

  void run() override {
    stopped_ = false;
    running_since_ = Clock::now();
    while (!stopped_ && !(agenda_.empty() && jobs_.empty())) {
      if (io_.stopped()) io_.restart();
      if (jobs_.empty() && agenda_.begin()->first > Clock::now()) sleep();
      const TimePoint until = Clock::now() + kReadSlice;
      while (io_.poll_one() != 0 && Clock::now() < until) {
      }
      work();
    }
  }

  void stop() override { stopped_ = true; }
  base::Duration longest_stall() const override { return longest_stall_; }

 private:
  struct Entry {
    Timer timer = 0;
    TimePoint set;
    Action action;
  };
  using Agenda = std::multimap<TimePoint, Entry>;

  struct Watch {
    explicit Watch(boost::asio::io_context& io) : socket(io) {}

    Descriptor socket;
    int wanted = 0;
    int awaited = 0;
    std::function<void(int)> ready;
  };

  static void await(const std::shared_ptr<Watch>& watch, int event) {
    if ((watch->wanted & ~watch->awaited & event) == 0) return;
    watch->awaited |= event;
    const auto kind = event == kRead ? Descriptor::wait_read : Descriptor::wait_write;
    watch->socket.async_wait(kind, [watch, event](boost::system::error_code /*the reader finds it*/) {
      watch->awaited &= ~event;
      if ((watch->wanted & event) != 0) std::function<void(int)>{watch->ready}(event);  // a copy: it may be replaced
      await(watch, event);
    });
  }

  // Until a socket is ready or the next timer is due. An alarm that is too early costs only a turn of the loop.
  void sleep() {
    if (const TimePoint next = agenda_.begin()->first; next < alarm_at_) {
      alarm_at_ = next;
      alarm_.expires_at(next);
      alarm_.async_wait([this](boost::system::error_code error) {
        if (!error) alarm_at_ = TimePoint::max();
      });
    }
    io_.run_one();
  }

  void work() {
    const TimePoint start = Clock::now();
    TimePoint now = start;
    for (bool busy = true; busy && !stopped_ && now - start < kWorkSlice; now = Clock::now()) {
      busy = fire_timer(now);
      if (jobs_.empty() || stopped_) continue;
      const Action job = std::move(jobs_.front());
      jobs_.pop_front();
      job();
      busy = true;
    }
    longest_stall_ = std::max(longest_stall_, now - start);
  }

  bool fire_timer(TimePoint now) {
    if (agenda_.empty() || agenda_.begin()->first > now) return false;
    const auto node = agenda_.extract(agenda_.begin());
    timers_.erase(node.mapped().timer);
    longest_stall_ = std::max(longest_stall_, now - std::max({node.key(), node.mapped().set, running_since_}));
    node.mapped().action();
    return true;
  }

  boost::asio::io_context io_{1};
  boost::asio::steady_timer alarm_{io_};
  TimePoint alarm_at_ = TimePoint::max();
  std::unordered_map<int, std::shared_ptr<Watch>> watches_;
  Agenda agenda_;
  std::unordered_map<Timer, Agenda::iterator> timers_;
  Timer last_timer_ = 0;
  std::deque<Action> jobs_;
  bool stopped_ = false;
  TimePoint running_since_;
  base::Duration longest_stall_{};
};

}  // namespace

Result<std::unique_ptr<EventLoop>> EventLoop::open() {
  try {
    return std::make_unique<AsioLoop>();
  } catch (const boost::system::system_error& error) {
    return failure(ErrorKind::unavailable, "cannot start an event loop: {}", error.code().message());
  }
}

}  // namespace miser::net
