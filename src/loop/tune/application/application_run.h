#pragma once

#include "loop/measure/measure.h"
#include "loop/tune/application/model_port.h"
#include "loop/tune/testbed.h"

namespace miser::tune {

// The user's own application, which calls its model at `port`.
struct Application {
  measure::Target target;
  ModelPort& port;

  struct Run {
    run::Run run;  // with the times of the model calls
    ModelCalls calls;
    Activity activity;
  };

  // Loads the application while `deployment` answers its model calls. It is an error if it made none.
  Result<Run> load(const Deployment& deployment, const ModelPort::Handling& handling, const measure::Plan& plan,
                   measure::Workload& workload, const measure::Watcher& watcher) const;

  // Sends a request or a few, and fails unless the application answers with the help of `deployment`. That also warms
  // the application up, and calibrates the workload.
  Status check(const Deployment& deployment, measure::Workload& workload, const measure::Watcher& watcher) const;
};

// A salt of its own for the model calls of one run, unless the workload has none.
ModelPort::Handling salted_like(const measure::Workload& workload);

}  // namespace miser::tune
