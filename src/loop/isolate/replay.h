#pragma once

#include <limits>
#include <vector>

#include "loop/isolate/finding.h"

namespace miser::isolate {

// A change to the endpoint or its requests.
struct Change {
  Breakdown removed;  // the share of each of a request's own activities; the waits follow from the replay
  int slots = 0;      // 0 keeps them
  int replicas = 1;
  bool streams = false;  // a reply that came whole is streamed
  run::Ms hedge_after;
  double allowed_rate = 1;  // a factor on a limiter's rate
  run::Ms longest_step;     // of decode, if fewer streams run at once
};

// Predicts a limit's figure after a change. It fits a model of the server to the judged requests, sends them through it
// again with their times changed, and takes the percentile of the result. What the model does not explain of each
// request's wait is kept, in proportion.
class Replay {
 public:
  // Requests take a slot in order of arrival, and keep it to the end of their reply.
  struct Server {
    static constexpr int kUnlimited = std::numeric_limits<int>::max() / 4;
    int slots = kUnlimited;
    bool serial_prefill = true;  // one prompt at a time, as where prefill uses the whole device
    double pace = 0;             // the least time between two admissions, if a limiter spaces them
  };

  // The finding must have a budget, and outlive this.
  explicit Replay(const Finding& finding);

  // The number of slots, if the server states it or the waits show it.
  std::optional<int> slots() const;

  // The share of the queueing that the model explains, from 0 to 1.
  double explained() const { return explained_; }

  // Whether the server states its queue, or the model makes most of the waiting from the requests' own work.
  bool accounts_for_waits() const;

  double figure(const Change& change) const;
  double missed_share(const Change& change) const;  // of the values, from 0 to 1

  // The interval spans what the change may do at worst and at best, what the run cannot show of the server, and chance.
  Prediction predict(const Change& worst, const Change& likely, const Change& best) const;

 private:
  struct Job {
    const run::Record* record = nullptr;
    Breakdown parts;  // of the whole request
    double wait = 0;
    int streams = 1;  // in the replay without a change
    double replayed_wait = 0;
  };
  struct Served {
    double wait = 0;
    int streams = 1;
  };
  struct Variant {
    Server server;
    double crowding = 0;      // the share by which each further stream slows a step, if the run does not show it
    double steps_waited = 0;  // by a request that gets one of the added slots, for the others' steps to end
    std::optional<double>
        follows;  // the share of a wait outside the model that shrinks with the work, if not the likely one
  };

  double error_of(const Server& server) const;
  void fit_server(const run::Endpoint& endpoint);
  double slowdown(int streams, int before, double crowding) const;
  std::vector<Served> serve(const Variant& variant, const Change& change) const;
  run::Sample values(const Variant& variant, const Change& change, size_t draw = 0) const;
  std::vector<double> likely_values(const Change& change) const;
  double capped_steps(const LimitBudget::Value& value, const Change& change) const;

  const Finding& finding_;
  std::vector<Job> jobs_;
  int clients_ = 0;  // of a closed loop
  double think_ms_ = 0;
  Server server_;
  double explained_ = 0;
  double seen_ = 0;                // the share of the waiting that the model makes by itself, generously counted
  bool waits_are_slight_ = false;  // so small beside the work before the first token that they are the fit's error
  std::optional<double> crowding_;
};

}  // namespace miser::isolate
