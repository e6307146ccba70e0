#pragma once

#include <optional>

#include "core/run/run.h"
#include "loop/measure/workload/conversation.h"

namespace miser::measure {

// The most that a turn is planned to use.
run::Tokens planned_tokens(const Turn& turn);

// What a run has spent, against its limit. Moments are milliseconds since it began.
class Budget {
 public:
  Budget(run::Prices prices, std::optional<double> limit) : prices_(prices), limit_(limit) {}

  // Sets aside the most that a request can cost. Nothing if that, with the requests in flight, would pass the limit.
  std::optional<double> reserve(run::Tokens planned, double now);
  void settle(double reserved, const run::Tokens& planned, const run::Record& record);

  // Of the requests that have ended, and the hours so far. Nothing without prices.
  std::optional<double> spent(double now) const;
  bool exceeded(double now) const { return limit_ && spent(now) > limit_; }

 private:
  run::Prices prices_;
  std::optional<double> limit_;
  double settled_ = 0;
  double reserved_ = 0;
  double planned_prompts_ = 0;  // these two tell how far the planned tokens fall short of the endpoint's count
  double counted_prompts_ = 0;
};

}  // namespace miser::measure
