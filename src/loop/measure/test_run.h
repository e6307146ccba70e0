#pragma once

// For tests: whole runs on virtual time.

#include "core/run/timing.h"
#include "loop/measure/measure.h"
#include "loop/measure/schedule.h"
#include "loop/measure/test_client.h"

namespace miser::measure {

// As it comes, a request has 40 prompt tokens and takes 100 ms, with its first token after 50.
struct VirtualRun {
  VirtualClient client;
  ServerFacts facts;
  Plan plan;
  WorkloadOptions options{
      .prompt_tokens = Range{40, 40}, .output_tokens = Range{6, 6}, .salt = 1, .calibration = Calibration()};
  Watcher watcher;

  Result<run::Run> measure() {
    MISER_ASSIGN(Workload workload, Workload::load(options));
    MISER_ASSIGN(plan.load, with_length(plan.load, workload));
    return measure_on(client, facts, plan, workload, watcher);
  }
};

inline run::Records main_records(const run::Run& run) { return run::records_of(run, run.main_phase); }

}  // namespace miser::measure
