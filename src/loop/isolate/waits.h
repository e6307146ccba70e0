#pragma once

#include <vector>

#include "core/run/segments.h"
#include "loop/isolate/own_time.h"
#include "loop/isolate/pace.h"

namespace miser::isolate {

// What each request's wait for its first chunk was spent on. What the client timed or the server stated stands. Of the
// rest, a request owns what it would take alone; the surplus is a cold start or a queue, by who else was there.
class Waits {
 public:
  // The run must outlive it.
  Waits(const run::Run& run, const Timeline& timeline, const Pace& pace);

  // `record` is one of the run's. The parts add up to its time to first token, or to its end if it has none.
  const Parts& of(const run::Record& record) const {
    return parts_[static_cast<size_t>(&record - run_.requests.data())];
  }

  // Of the time that the server does not account for.
  const OwnTime& unstated() const { return unstated_; }
  bool prefill_stated() const { return prefill_stated_; }
  double ms_per_prompt_token() const { return per_prompt_token_; }

  // Where the server does not count cached tokens: whether its times show that it skips repeated prefixes.
  bool seems_to_cache() const { return seems_to_cache_; }
  double tokens_read(const run::Record& record) const;

  // The shortest idle spell after which it was cold, if any but the start made it so.
  run::Ms cold_after() const { return cold_after_; }

 private:
  struct Request;

  Request observe(const run::Record& record, const run::Splitter& splitter, const Timeline& timeline, const Pace& pace);
  void learn_own_time(std::vector<Request>& requests);
  void settle_fixed_time(const std::vector<Request>& requests, run::Ms step);
  void take_own_time(Request& request);
  void learn_cold_after(const std::vector<Request>& requests);
  void take_cold_time(std::vector<Request>& requests);
  void take_queue_time(std::vector<Request>& requests);

  const run::Run& run_;
  std::vector<Parts> parts_;  // by record
  OwnTime stated_;            // of the server's prefill times
  OwnTime unstated_;
  double forward_pass_ = 0;  // of unstated_.fixed, the model's
  double per_prompt_token_ = 0;
  bool prefill_stated_ = false;
  bool seems_to_cache_ = false;
  run::Ms cold_after_;
};

// Of its prompt, in tokens: all of it, and the prefix that an earlier request also had.
double prompt_tokens(const run::Record& record);
double repeated_tokens(const run::Record& record);

}  // namespace miser::isolate
