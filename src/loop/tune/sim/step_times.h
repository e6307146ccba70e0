#pragma once

#include <vector>

#include "loop/tune/tap.h"

namespace miser::tune {

// How long a simulated machine takes for its steps. The fitted cost says how much work a step is. A real run says how
// fast the machine got through such work from moment to moment, so its stalls and slow spells come again, in a cycle.
class StepTimes {
 public:
  // `trace` is of the real run, and `its_cost` is fitted to the model that ran then.
  StepTimes(const schedule::StepCost& cost, const Steps& trace, const schedule::StepCost& its_cost);

  base::Seconds usual(const schedule::StepShape& shape) const { return cost_(shape); }

  // `done` is the work before this step, which is added to it.
  base::Seconds next(const schedule::StepShape& shape, double& done) const;

 private:
  double time_for(double work) const;

  schedule::StepCost cost_;
  std::vector<double> work_ = {0};  // these two: running sums over the trace, in seconds
  std::vector<double> time_ = {0};
};

}  // namespace miser::tune
