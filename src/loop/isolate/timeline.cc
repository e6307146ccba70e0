#include "loop/isolate/timeline.h"

#include <algorithm>
#include <limits>

namespace miser::isolate {
namespace {

int count_until(const std::vector<double>& moments, double moment) {
  return static_cast<int>(std::ranges::upper_bound(moments, moment) - moments.begin());
}

}  // namespace

Timeline::Timeline(const run::Run& run) {
  for (const run::Record& record : run.requests) {
    sends_.push_back(record.sent);
    firsts_.push_back(first_of(record));
    ends_.push_back(record.ended);
  }
  for (auto* moments : {&sends_, &firsts_, &ends_}) std::ranges::sort(*moments);
  // In the middle of a stream, since its ending may reach the client after the next one's first token.
  for (const run::Record& record : run.requests) {
    most_streams_ = std::max(most_streams_, streams_at((first_of(record) + record.ended) / 2));
  }
}

int Timeline::open_at(double moment) const { return count_until(sends_, moment) - count_until(ends_, moment); }

int Timeline::streams_at(double moment) const { return count_until(firsts_, moment) - count_until(ends_, moment); }

int Timeline::waiting_within(double from, double to) const {
  return count_until(sends_, to) - count_until(firsts_, from);
}

double Timeline::idle_before(const run::Record& record) const {
  const auto earlier = std::ranges::lower_bound(sends_, record.sent) - sends_.begin();
  if (earlier > count_until(ends_, record.sent)) return 0;
  return record.sent - last_end(record.sent).value_or(-std::numeric_limits<double>::infinity());
}

bool Timeline::unobstructed(const run::Record& record) const {
  const int firsts = count_until(firsts_, first_of(record) + kSameStepMs) - count_until(firsts_, record.sent);
  return firsts <= 1 && streams_at(record.sent) < std::max(most_streams_, 1);
}

std::optional<double> Timeline::last_end(double moment) const {
  const auto ended = static_cast<size_t>(count_until(ends_, moment));
  return ended > 0 ? std::optional(ends_[ended - 1]) : std::nullopt;
}

}  // namespace miser::isolate
