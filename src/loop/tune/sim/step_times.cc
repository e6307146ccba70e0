#include "loop/tune/sim/step_times.h"

#include <algorithm>
#include <cmath>

namespace miser::tune {

StepTimes::StepTimes(const schedule::StepCost& cost, const Steps& trace, const schedule::StepCost& its_cost)
    : cost_(cost) {
  for (const auto& [shape, time] : trace) {
    work_.push_back(work_.back() + its_cost(shape).count());
    time_.push_back(time_.back() + time.count());
  }
}

double StepTimes::time_for(double work) const {
  if (work_.back() <= 0) return work;
  const double rest = std::fmod(work, work_.back());
  const auto end = static_cast<size_t>(std::ranges::upper_bound(work_, rest) - work_.begin());
  const double share = (rest - work_[end - 1]) / (work_[end] - work_[end - 1]);
  return (work - rest) / work_.back() * time_.back() + std::lerp(time_[end - 1], time_[end], share);
}

base::Seconds StepTimes::next(const schedule::StepShape& shape, double& done) const {
  const double before = time_for(done);
  done += cost_(shape).count();
  return base::Seconds(time_for(done) - before);
}

}  // namespace miser::tune
