#pragma once

#include <array>
#include <initializer_list>
#include <map>
#include <numeric>
#include <optional>
#include <vector>

#include "core/run/run.h"
#include "loop/isolate/diagnosis.h"

namespace miser::isolate {

// What a part of a request's time was spent on. It is finer than a Cause, because each activity has its own remedy.
enum class Activity {
  lag,          // of the sender
  set_up,       // DNS, TCP and TLS
  round_trip,   // of a request that needs no model
  buffering,    // tokens were decoded, but held on the way
  stages,       // that the application names in Server-Timing
  fixed_delay,  // a delay that every request has, whatever its size and the load
  unexplained,  // such a delay where it may be the model's own, or the endpoint's drift
  jitter,       // time beyond the usual that follows neither load, prompt nor reply
  frozen,       // held in a spell in which the endpoint let no request in
  cold,
  throttled,             // held by a limiter that lets requests in by a clock
  behind_prefill,        // queueing behind the prefill of the run's other requests
  behind_decode,         // queueing while they were decoding and held the slots
  behind_other_traffic,  // queueing while none of them was open
  prefill,               // of its own prompt
  reasoning,             // decoding reasoning tokens
  decode,
  stall,  // a gap's time beyond an ordinary step
};
inline constexpr size_t kActivities = static_cast<size_t>(Activity::stall) + 1;

constexpr Cause cause_of(Activity activity) {
  using enum Cause;
  constexpr std::array<Cause, kActivities> kCauses = {client,  network, network, network,    application, application,
                                                      unknown, jitter,  jitter,  cold_start, queue,       queue,
                                                      queue,   queue,   prefill, decode,     decode,      batching};
  return kCauses[static_cast<size_t>(activity)];
}

// A number for each activity: milliseconds, unless said otherwise.
struct Breakdown {
  std::array<double, kActivities> values = {};

  double& operator[](Activity activity) { return values[static_cast<size_t>(activity)]; }
  double operator[](Activity activity) const { return values[static_cast<size_t>(activity)]; }
  double total() const { return std::accumulate(values.begin(), values.end(), 0.0); }

  double of(Cause cause) const {
    double sum = 0;
    for (size_t i = 0; i < kActivities; ++i) sum += cause_of(static_cast<Activity>(i)) == cause ? values[i] : 0;
    return sum;
  }
  void add(const Breakdown& other, double factor = 1) {
    for (size_t i = 0; i < kActivities; ++i) values[i] += factor * other.values[i];
  }
  double of(std::initializer_list<Activity> activities) const {
    double sum = 0;
    for (const Activity activity : activities) sum += (*this)[activity];
    return sum;
  }
  void move(Activity from, Activity to) {
    (*this)[to] += (*this)[from];
    (*this)[from] = 0;
  }
};

// First tokens that are this close left the server in one step.
inline constexpr double kSameStepMs = 2;

// No server goes cold after a shorter idle time.
inline constexpr double kWarmIdleMs = 100;

// When a request stopped waiting: at its first chunk, or else at its end.
inline double first_of(const run::Record& record) { return record.chunks.empty() ? record.ended : record.chunks[0].at; }

// Moments in ascending order, with an index by time, since they are searched several times for every chunk of a run.
class MomentIndex {
 public:
  MomentIndex() = default;
  explicit MomentIndex(std::vector<double> moments);

  int until(double moment) const;  // how many are no later
  int before(double moment) const;
  double operator[](int index) const { return moments_[static_cast<size_t>(index)]; }

 private:
  size_t stretch_of(double moment) const;

  std::vector<double> moments_;
  double stretches_per_ms_ = 0;
  std::vector<int> starts_;  // the index of each stretch's first moment
};

// Which of a run's requests were at the server at any moment.
class Occupancy {
 public:
  explicit Occupancy(const run::Run& run);

  int open_at(double moment) const;
  int streams_at(double moment) const;
  int waiting_within(double from, double to) const;  // requests that lacked their first token at some time between
  int most_streams() const { return most_streams_; }

  // Of the requests before the run's `index`th, those that were open at the moment, and those that lacked their first
  // token. Unlike open_at(), these tell apart requests that were sent at once.
  int open_before(int index, double moment) const;
  int waiting_before(int index, double moment) const;

  // How long none had been open when it was sent: 0 if one was, and infinite for the first.
  double idle_before(const run::Record& record) const;

  // Whether no request was ahead of it or prefilled with it, and a slot was free.
  bool unobstructed(const run::Record& record) const;

  // The latest end of a request up to this moment.
  std::optional<double> last_end(double moment) const;

  // How many requests ended in this time before the moment.
  int ends_before(double moment, double ms) const;

  // The earliest first token of the requests after the run's `index`th; infinite if none had one.
  double first_after(size_t index) const { return later_firsts_[index]; }

 private:
  MomentIndex sends_;
  MomentIndex firsts_;
  MomentIndex ends_;
  std::vector<double> later_firsts_;
  int most_streams_ = 0;
};

inline constexpr int kLeastBuffer = 3;  // chunks at once; fewer may be a server's accepted drafts

// How many chunks arrived at once, starting with this one.
size_t burst_at(const run::Record& record, size_t chunk);

// Estimates the time of a decode step by batch size, and attributes the gaps in a stream.
class StepTimes {
 public:
  // Both must outlive it.
  StepTimes(const run::Run& run, const Occupancy& occupancy);

  // The step time with this many streams, or with the nearest number that was seen. Empty if no reply was streamed.
  run::Ms step(int streams) const;

  // The mean size of a burst, if most chunks come in bursts that are too large to be a server's accepted draft tokens.
  std::optional<double> buffer() const { return buffer_; }

  // One for each chunk but the first.
  std::vector<Breakdown> gaps(const run::Record& record) const;

 private:
  const run::Run& run_;
  const Occupancy& occupancy_;
  std::map<int, double> steps_;  // by the number of streams
  std::optional<double> buffer_;
};

}  // namespace miser::isolate
