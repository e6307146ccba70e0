#pragma once

#include <vector>

#include "core/run/segments.h"
#include "loop/isolate/holds.h"
#include "loop/isolate/occupancy.h"
#include "loop/isolate/service_time.h"

namespace miser::isolate {

// Attributes each request's time to first chunk. Times that the client measured or the server reported are taken as
// they are. Of the rest, the service time is what the request would take alone, and the surplus is a cold start, a
// hold, queueing if it grows with the load, or else jitter.
class Waits {
 public:
  // The run must outlive it.
  Waits(const run::Run& run, const Occupancy& occupancy, const StepTimes& step_times);

  // `record` is one of the run's. The parts add up to its time to first token, or to its end if it has none.
  const Breakdown& of(const run::Record& record) const {
    return parts_[static_cast<size_t>(&record - run_.requests.data())];
  }

  // The fit to the time that the server does not report.
  const ServiceTime& unstated() const { return unstated_; }
  bool prefill_stated() const { return prefill_stated_; }
  bool queue_stated() const { return queue_stated_; }  // the server or its /metrics reported a notable wait
  double ms_per_prompt_token() const { return per_prompt_token_; }

  // Where the server does not count cached tokens: whether its times show that it skips repeated prefixes.
  bool seems_to_cache() const { return seems_to_cache_; }
  double prefilled_tokens(const run::Record& record) const;

  // How much slower the same short probes were after the load than before it, if that is beyond chance.
  run::Ms drift() const { return drift_; }

  // The shortest idle time after which the server was cold again, if it ever was.
  run::Ms cold_after() const { return cold_after_; }

  // What held requests back, other than a lack of capacity.
  const Holds& holds() const { return holds_; }

 private:
  struct Request;

  Request observe(const run::Record& record, const run::Splitter& splitter, const Occupancy& occupancy,
                  const StepTimes& step_times);
  void learn_service_time(std::vector<Request>& requests);
  void learn_holds(std::vector<Request>& requests, const Occupancy& occupancy, double step);
  void attribute_unanswered(const Occupancy& occupancy);
  void settle_fixed_time(const std::vector<Request>& requests, run::Ms step);
  void take_service_time(Request& request);
  void learn_drift(const std::vector<Request>& requests);
  void learn_cold_after(const std::vector<Request>& requests);
  void take_cold_time(std::vector<Request>& requests);
  void take_unloaded_time(Request& request) const;
  void take_queue_time(std::vector<Request>& requests);

  const run::Run& run_;
  std::vector<Breakdown> parts_;  // by record
  ServiceTime stated_;            // of the server's prefill times
  ServiceTime unstated_;
  double forward_pass_ = 0;  // the part of unstated_.fixed that is a forward pass
  double per_prompt_token_ = 0;
  bool prefill_stated_ = false;
  bool queue_stated_ = false;
  bool seems_to_cache_ = false;
  Holds holds_;
  run::Ms drift_;
  run::Ms cold_after_;
};

// A prompt's tokens, and those of the prefix that an earlier request also had.
double prompt_tokens(const run::Record& record);
double repeated_tokens(const run::Record& record);

}  // namespace miser::isolate
