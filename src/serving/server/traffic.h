#pragma once

#include <deque>
#include <functional>
#include <map>
#include <mutex>

#include "core/api/service.h"
#include "core/base/json.h"
#include "core/run/slo.h"
#include "serving/server/request_info.h"

namespace miser::server {

// Isolate's verdict on a run, as JSON.
using Diagnose = std::function<Json(const run::Run&, const run::Slo&)>;

// Is told of each request that a model ran or the server refused. It is called on any thread, and must not block.
using EndingListener = std::function<void(const RequestInfo&, const RequestResult&)>;

// A request as the server timed it, in milliseconds since `origin`.
run::Record record_of(const RequestInfo& info, const RequestResult& ending, base::TimePoint origin);

// Each tenant's latest requests to each model, without their text, as the server itself timed them. For any thread.
class Traffic {
 public:
  static constexpr std::chrono::minutes kWindow{5};
  static constexpr size_t kMostRequests = 1000;
  static constexpr size_t kMostPieces = 200'000;  // of their replies together
  // All tenants and models may keep this many times as much, after which those that keep the most give some up.
  static constexpr size_t kTotalMultiple = 16;

  Traffic(Diagnose diagnose, run::Slo slo) : diagnose_(std::move(diagnose)), slo_(std::move(slo)) {}

  void add(const RequestInfo& info, const RequestResult& ending);

  // A gateway may have dropped a model since its last request.
  std::optional<std::string> busiest_model(int tenant, const std::function<bool(const std::string&)>& is_served) const;
  // The diagnosis, with a summary. Takes milliseconds, so it is kept for a second.
  Json report(int tenant, const api::ModelCard& card);

 private:
  using Key = std::pair<int, std::string>;  // the tenant and the model
  struct Recent {
    std::deque<std::pair<RequestInfo, RequestResult>> requests;  // in the order of their endings
    size_t pieces = 0;
  };
  struct Report {
    base::TimePoint made;
    Json json;
  };

  void forget_old(Recent& recent, base::TimePoint now, size_t divisor = 1);
  void bound_total(base::TimePoint now);
  run::Run run_of(const Key& key);

  const Diagnose diagnose_;
  const run::Slo slo_;
  mutable std::mutex mutex_;
  std::map<Key, Recent> recent_;
  size_t requests_ = 0;  // over all tenants and models, as is `pieces_`
  size_t pieces_ = 0;
  std::mutex reporting_;
  std::map<Key, Report> reports_;
};

}  // namespace miser::server
