#pragma once

#include <atomic>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <optional>
#include <string>

#include "core/base/work_queue.h"
#include "serving/policy/limits/rate_limits.h"
#include "serving/server/generation.h"
#include "serving/server/metrics.h"
#include "serving/server/recording.h"
#include "serving/server/request_info.h"
#include "serving/server/tracer.h"
#include "serving/server/traffic.h"

namespace miser::server {

// Writes one line of JSON for each request, without any of its text, to standard error. It has a thread of its own, so
// that a log that nobody reads stops no reply.
class RequestLog {
 public:
  static constexpr int kMostWaiting = 10'000;  // further lines are dropped, and counted in the log

  ~RequestLog();  // writes what is waiting
  void add(RequestInfo info, RequestResult ending);

 private:
  std::atomic<int> waiting_ = 0;
  std::atomic<int64_t> dropped_ = 0;
  base::WorkQueue writer_;
};

// Knows which requests are open, and records each one's ending in the metrics, the recent traffic, the log, the traces
// and the recording. For any thread.
class RequestTracker {
 public:
  // `recording`, `tracer` and `valkey` may be null.
  RequestTracker(std::shared_ptr<Recording> recording, bool log_requests, std::unique_ptr<Tracer> tracer,
                 Diagnose diagnose, run::Slo slo, std::shared_ptr<policy::Valkey> valkey);

  // The request is open until it has ended, or the RequestObserver is gone. Refuses it once the server is draining, or
  // its key is over a limit. `replay` is for the recording, and may be empty. Sets `info.meter`.
  Result<RequestObserver> open(RequestInfo& info, Recording::Request replay = {});
  bool records() const { return recording_ != nullptr; }

  // For a request that ends without having been submitted.
  void record_refusal(const RequestInfo& info, const Error& error, std::optional<int> status = std::nullopt) {
    record(info, RequestResult::of(error, status));
  }
  // Likewise for one that no model would have run, which is no part of the metrics.
  void log_failure(const RequestInfo& info, const Error& error, std::optional<int> status = std::nullopt) {
    if (log_) log_->add(info, RequestResult::of(error, status));
    if (listener_) listener_(info, RequestResult::of(error, status));
  }
  // Only before the first request.
  void tell(EndingListener listener) { listener_ = std::move(listener); }

  // Returns how many requests are still open.
  int drain(base::Duration patience);
  bool draining() const;

  const Metrics& metrics() const { return metrics_; }
  policy::RateLimits& limits() { return limits_; }
  Traffic& traffic() { return traffic_; }

 private:
  void record(const RequestInfo& info, const RequestResult& ending);
  void close();

  std::shared_ptr<Recording> recording_;
  std::unique_ptr<Tracer> tracer_;
  Traffic traffic_;
  policy::RateLimits limits_;
  Metrics metrics_;
  std::optional<RequestLog> log_;
  EndingListener listener_;

  mutable std::mutex mutex_;
  std::condition_variable closed_;
  int open_ = 0;
  bool draining_ = false;
};

}  // namespace miser::server
