#pragma once

#include <algorithm>
#include <chrono>

#include "core/base/time.h"

// What keeps a gateway from making an outage worse. Time is an argument.
namespace miser::upstream {

// After enough failures in a row, a worker gets no request for a while, and then one at a time until one succeeds.
class Breaker {
 public:
  static constexpr base::Duration kFirstPause = std::chrono::seconds(1);
  static constexpr base::Duration kLongestPause = std::chrono::seconds(30);

  bool allows(base::TimePoint now) const { return !open() || now >= until_; }
  bool open() const { return pause_ > base::Duration(); }
  base::TimePoint until() const { return until_; }

  void sent(base::TimePoint now) {
    if (open()) until_ = now + pause_;
    trial_ = open();
  }
  void succeeded() { *this = {}; }
  void failed(base::TimePoint now, int most_failures) {
    if (open() ? !trial_ : ++failures_ < most_failures) return;
    pause_ = std::clamp(2 * pause_, kFirstPause, kLongestPause);
    until_ = now + pause_;
    trial_ = false;
  }

 private:
  int failures_ = 0;
  base::Duration pause_{};
  base::TimePoint until_;
  bool trial_ = false;  // a request has gone out since it opened
};

// Extra attempts, as a share of the requests, after a first few.
class Budget {
 public:
  static constexpr double kBurst = 10;

  void earn(double share) { left_ = std::min(left_ + share, kBurst); }
  bool spend() {
    if (left_ < 1) return false;
    left_ -= 1;
    return true;
  }

 private:
  double left_ = kBurst;
};

}  // namespace miser::upstream
