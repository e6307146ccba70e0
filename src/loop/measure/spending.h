#pragma once

#include <optional>
#include <string>

#include "loop/measure/client/target.h"
#include "loop/measure/plan.h"
#include "loop/measure/workload/workload.h"

// What a plan will use, worked out before anything is sent.
namespace miser::measure {

// Of a workload's first conversations.
struct WorkloadSample {
  double turns = 1;            // the mean
  int long_prompt_tokens = 0;  // p95
};
WorkloadSample sample_workload(const Workload& workload);

struct Amount {
  double requests = 0;
  double prompt_tokens = 0;
  double output_tokens = 0;  // at most
};

struct Spending {
  Amount known;                // a time limit may end the run with less
  std::optional<Amount> each;  // the mean request, if the endpoint's speed decides how many the load has
  double ms = 0;               // the least that the load takes

  // Of what is known. Nothing without prices.
  std::optional<double> cost(const run::Prices& prices) const;
  std::string sentence(const Plan& plan, const std::string& url) const;
};

// `plan.load` has its length.
Spending spending_of(const Plan& plan, const Workload& workload, Api api);

}  // namespace miser::measure
