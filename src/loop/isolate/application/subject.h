#pragma once

#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "core/run/slo.h"
#include "loop/isolate/application/requests.h"
#include "loop/isolate/application/resources.h"

// Which of an application's requests are judged, and by which limit.
namespace miser::isolate::application {

// The moment that a metric waits for, and since when it counts.
struct Wait {
  int node = 0;
  double from = 0;
  double until = 0;
  double lag = 0;     // comes on top
  double tokens = 1;  // by which a time for each token is divided

  double value() const { return (until - from + lag) / tokens; }
};

// Of a request whose nodes have these times and parts, which a replay may have changed. `streams` says whether the
// user gets the reply as it is made. Nothing for a metric that the trace cannot show.
std::optional<Wait> wait_for(run::Metric metric, const Requests& requests, const Request& request,
                             std::span<const traces::Interval> times, std::span<const Parts> parts, bool streams);

struct Measured {
  const Request* request = nullptr;
  Wait wait;
};

// At most 5,000, at even steps. Of ranked requests, that keeps the percentiles.
std::vector<const Measured*> sampled(std::span<const Measured> all);

// The requests of one endpoint, judged. It refers to the requests and their costs.
struct Subject {
  const Requests& requests;
  const Costs& costs;
  std::string endpoint;
  std::vector<const Request*> members;
  run::Verdict verdict;
  std::optional<run::Limit> limit;  // that is missed by most, or has least headroom; empty if none was measured
  std::vector<Measured> ranked;     // the members that succeeded, from the least value of that limit's metric
  std::vector<std::string> notes;   // on the other endpoints
  std::vector<std::pair<std::string, std::vector<const Request*>>> others;  // by endpoint, those judged by themselves
  std::vector<std::string> unjudged;  // those of them that have too few requests for a verdict
  std::string lost_parent;  // an endpoint that seems to make the calls that are the members here; mostly empty

  std::span<const Parts> parts_of(const Request& request) const {
    return std::span(costs.parts).subspan(request.first, static_cast<size_t>(request.size()));
  }
  const Resource* resource_of(size_t node) const {
    return costs.resource_of[node] < 0 ? nullptr : &costs.resources[costs.resource_of[node]];
  }
  bool awaits_first_token() const;
  double figure() const;                   // the limit's percentile of `ranked`
  std::span<const Measured> slow() const;  // those around that percentile and beyond
  std::span<const Measured> fast() const { return std::span(ranked).first((ranked.size() + 1) / 2); }
};

// The chat preset if most replies are known to be streamed, and otherwise a limit on the whole request.
run::Slo fitting_target(const Requests& requests);

// Judges each endpoint by itself, and returns the one of that name, or else the one that does worst.
Subject choose_subject(const Requests& requests, const Costs& costs, const run::Slo& slo, std::string_view name);

// These requests as the load of a run. A reply is one chunk, at its first token.
run::Run run_of(const Subject& subject, std::span<const Request* const> members);

}  // namespace miser::isolate::application
