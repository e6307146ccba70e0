#pragma once

#include <optional>
#include <vector>

#include "core/run/run.h"

namespace miser::isolate {

// First tokens that are this close left the server in one step.
inline constexpr double kSameStepMs = 2;

// When a request stopped waiting: at its first chunk, or else at its end.
inline double first_of(const run::Record& record) { return record.chunks.empty() ? record.ended : record.chunks[0].at; }

// Which of a run's requests were at the server at any moment.
class Timeline {
 public:
  explicit Timeline(const run::Run& run);

  int open_at(double moment) const;
  int streams_at(double moment) const;
  int waiting_within(double from, double to) const;  // requests that lacked their first token at some time between
  int most_streams() const { return most_streams_; }

  // How long none had been open when it was sent: 0 if one was, and infinite for the first.
  double idle_before(const run::Record& record) const;

  // None was ahead of it or read with it, and a slot was free.
  bool unobstructed(const run::Record& record) const;

  // The latest end of a request up to this moment.
  std::optional<double> last_end(double moment) const;

 private:
  std::vector<double> sends_;  // each ascending
  std::vector<double> firsts_;
  std::vector<double> ends_;
  int most_streams_ = 0;
};

}  // namespace miser::isolate
