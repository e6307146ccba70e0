#pragma once

#include <array>
#include <cstdint>
#include <deque>
#include <optional>

#include "core/base/time.h"

namespace miser::upstream {

// What stands between a request and its first token at one worker.
struct Work {
  int64_t unread_bytes = 0;  // of its own prompt and of those ahead of it, without what the worker holds
  int streams = 0;           // that the worker has open
};

// A pool's time to the first token without the round trip, fitted to its recent replies as a + b × bytes + c × streams.
class FirstTokenModel {
 public:
  base::Seconds predict(Work work) const;
  void learn(Work work, base::Seconds time);
  bool trained() const { return count_ >= kFewestSamples; }

 private:
  static constexpr int kFewestSamples = 10;
  using Terms = std::array<double, 3>;

  static Terms terms_of(Work work);

  Terms weights_ = {0.02, 0.05, 0.002};  // seconds: alone, for each KiB, for each stream
  std::array<Terms, 3> products_{};      // these two: decaying sums, as least squares needs them
  Terms moments_{};
  int64_t count_ = 0;
};

// How much slower than its pool's model a worker has been. It fades, so that a worker that was slow is tried again.
class Slowness {
 public:
  double at(base::TimePoint now) const;
  void learn(double ratio, base::TimePoint now);

 private:
  double logarithm_ = 0;
  base::TimePoint learned_;
};

// When a first token counts as late, by the latest ones.
class Lateness {
 public:
  void add(base::Duration time);
  std::optional<base::Duration> threshold() const { return threshold_; }  // nothing until there are enough

 private:
  std::deque<base::Duration> times_;
  int64_t count_ = 0;
  std::optional<base::Duration> threshold_;
};

}  // namespace miser::upstream
