#include "loop/isolate/replay.h"

#include <algorithm>
#include <cmath>
#include <queue>
#include <vector>

namespace miser::isolate {
namespace {

constexpr size_t kMostJobs = 20'000;  // the waits of later requests change by the mean ratio of these

// From a GPU that batches almost for free to a CPU that is short of arithmetic.
constexpr double kLeastCrowding = 0;
constexpr double kUsualCrowding = 0.05;
constexpr double kMostCrowding = 0.4;

constexpr size_t kHedgeDraws = 8;  // of each request's second attempt, in a short run

constexpr double kMachineDrift = 0.05;  // from one run to the next

using Moments = std::priority_queue<double, std::vector<double>, std::greater<>>;  // earliest first

double pop(Moments& moments) {
  const double earliest = moments.top();
  moments.pop();
  return earliest;
}

Breakdown left_after(Breakdown parts, const Breakdown& removed) {
  for (size_t i = 0; i < kActivities; ++i) parts.values[i] *= 1 - removed.values[i];
  return parts;
}

double before_the_queue(const Breakdown& parts) {
  using enum Activity;
  return parts.of({set_up, round_trip, stages, fixed_delay, unexplained, jitter, frozen, cold});
}

double generating(const Breakdown& parts) { return parts.of({Activity::reasoning, Activity::decode}); }

// The part of a wait that a second attempt would draw anew.
double left_to_chance(const Breakdown& parts) {
  return parts.of({Activity::fixed_delay, Activity::unexplained, Activity::jitter});
}

}  // namespace

Replay::Replay(const Finding& finding) : finding_(finding) {
  const Attribution& attribution = finding.attribution;
  for (const run::Record* record : finding.records) {
    if (record->chunks.empty() || run::failed(*record) || jobs_.size() == kMostJobs) continue;
    const Breakdown parts = attribution.whole(*record);
    jobs_.push_back({record, parts, parts.of(Cause::queue)});
  }
  if (jobs_.empty()) return;

  // A client of a closed loop sends again when its reply has ended and it has thought.
  clients_ = finding.phase().concurrency.value_or(0);
  std::vector<double> ends;
  for (const Job& job : jobs_) ends.push_back(job.record->ended);
  std::ranges::sort(ends);
  std::vector<double> pauses;
  for (auto i = static_cast<size_t>(clients_); clients_ > 0 && i < jobs_.size(); ++i) {
    pauses.push_back(jobs_[i].record->sent - ends[i - static_cast<size_t>(clients_)]);
  }
  think_ms_ = std::max(run::mean(pauses).value_or(0), 0.0);

  const int most = attribution.occupancy.most_streams();
  if (const run::Ms alone = attribution.step_times.step(1); alone > 0 && most > 1) {
    crowding_ = std::max(*attribution.step_times.step(most) / *alone - 1, 0.0) / (most - 1);
  }
  fit_server(finding.run().endpoint);
  const std::vector<Served> unchanged = serve({server_, -1}, {});
  double measured = 1e-9;
  double replayed = 0;
  double work = 0;
  for (size_t i = 0; i < jobs_.size(); ++i) {
    jobs_[i].streams = unchanged[i].streams;
    jobs_[i].replayed_wait = unchanged[i].wait;
    measured += jobs_[i].wait;
    replayed += unchanged[i].wait;
    const Breakdown& first = attribution.waits.of(*jobs_[i].record);
    work += first[Activity::prefill] + generating(first);
  }
  seen_ = std::min(1.5 * replayed / measured, 1.0);
  waits_are_slight_ = measured < 0.1 * work;
}

bool Replay::accounts_for_waits() const { return finding_.attribution.waits.queue_stated() || seen_ >= 0.5; }

// Predicts each wait from when the earlier requests really ended, so that errors do not pile up along a queue.
double Replay::error_of(const Server& server) const {
  Moments latest_ends;
  double prefill_free = -HUGE_VAL;
  double error = 0;
  for (const Job& job : jobs_) {
    const double arrived = job.record->sent + before_the_queue(job.parts);
    double start = server.serial_prefill ? std::max(arrived, prefill_free) : arrived;
    if (std::ssize(latest_ends) >= server.slots) start = std::max(start, latest_ends.top());
    error += std::abs(start - arrived - job.wait);
    prefill_free = arrived + job.wait + job.parts[Activity::prefill];
    latest_ends.push(job.record->ended);
    if (std::ssize(latest_ends) > server.slots) latest_ends.pop();
  }
  return error;
}

void Replay::fit_server(const run::Endpoint& endpoint) {
  if (const Holds& holds = finding_.attribution.waits.holds(); holds.kind == Holds::Kind::pace) {
    server_ = {endpoint.slots > 0 ? *endpoint.slots : Server::kUnlimited, false, holds.ms};
    return;
  }
  constexpr double kClearlyBetter = 0.9;
  std::vector<int> counts = {Server::kUnlimited};
  if (endpoint.streamed) {
    counts.push_back(std::max(finding_.attribution.occupancy.most_streams(), 1));
  } else {
    counts.insert(counts.end(), {256, 128, 64, 48, 32, 24, 16, 12, 10, 8, 7, 6, 5, 4, 3, 2, 1});
  }
  if (endpoint.slots > 0) counts = {*endpoint.slots};
  double least = HUGE_VAL;
  for (const int count : counts) {
    const double serial = error_of({count, true});
    const double parallel = error_of({count, false});
    if (std::min(serial, parallel) >= kClearlyBetter * least) continue;
    least = std::min(serial, parallel);
    server_ = {count, parallel >= kClearlyBetter * serial};
  }
  double waits = 0;
  for (const Job& job : jobs_) waits += job.wait;
  explained_ = waits > 0 ? std::max(1 - least / waits, 0.0) : 0;
}

std::optional<int> Replay::slots() const {
  constexpr double kLeastExplained = 0.3;
  const bool shown = server_.slots != Server::kUnlimited && explained_ >= kLeastExplained;
  return shown ? std::optional(server_.slots) : finding_.run().endpoint.slots;
}

// A negative `crowding` leaves every step as it was measured.
double Replay::slowdown(int streams, int before, double crowding) const {
  if (crowding < 0) return 1;
  const double each = crowding_.value_or(crowding);
  return (1 + each * (streams - 1)) / (1 + each * (before - 1));
}

std::vector<Replay::Served> Replay::serve(const Variant& variant, const Change& change) const {
  const int slots = change.replicas * (change.slots > 0 ? change.slots : variant.server.slots);
  Moments running;
  Moments prefill_free;
  Moments clients_free;
  for (int i = 0; i < change.replicas; ++i) prefill_free.push(-HUGE_VAL);
  double admitted = -HUGE_VAL;
  std::vector<Served> served;
  for (const Job& job : jobs_) {
    const Breakdown parts = left_after(job.parts, change.removed);
    const bool follows = clients_ > 0 && std::ssize(clients_free) == clients_;
    const double arrived = (follows ? pop(clients_free) + think_ms_ : job.record->sent) + before_the_queue(parts);
    admitted =
        variant.server.pace > 0 ? std::max(arrived, admitted + variant.server.pace / change.allowed_rate) : arrived;
    double start = std::ssize(running) >= slots ? std::max(admitted, pop(running)) : admitted;
    while (!running.empty() && running.top() <= start) running.pop();
    if (variant.server.serial_prefill) {
      start = std::max(start, pop(prefill_free));
      prefill_free.push(start + parts[Activity::prefill]);
    }
    const int streams = static_cast<int>(running.size()) / change.replicas + 1;
    // Tokens that a buffer holds back had to be decoded, with or without it.
    const double end = start + parts.of({Activity::prefill, Activity::stall}) + job.parts[Activity::buffering] +
                       generating(parts) * slowdown(streams, job.streams, variant.crowding);
    running.push(end);
    if (clients_ > 0) clients_free.push(end);
    served.push_back({start - arrived, streams});
  }
  return served;
}

// The factor on a value's decode, if no step may take longer than the change allows.
double Replay::capped_steps(const LimitBudget::Value& value, const Change& change) const {
  const run::Record& record = *value.record;
  if (!change.longest_step || record.chunks.empty()) return 1;
  const Attribution& attribution = finding_.attribution;
  const double from = value.chunk > 0 ? record.chunks[value.chunk - 1].at : first_of(record);
  const double to = value.chunk > 0 ? record.chunks[value.chunk].at : record.ended;
  const run::Ms step = attribution.step_times.step(attribution.occupancy.streams_at((from + to) / 2));
  return step > 0 ? std::min(*change.longest_step / *step, 1.0) : 1;
}

run::Sample Replay::values(const Variant& variant, const Change& change, size_t draw) const {
  const std::vector<Served> served = serve(variant, change);
  double before = 0;
  double after = 0;
  double work_before = 1e-9;
  double work_after = 1e-9;
  for (size_t i = 0; i < jobs_.size(); ++i) {
    before += jobs_[i].replayed_wait;
    after += served[i].wait;
    const Breakdown left = left_after(jobs_[i].parts, change.removed);
    work_before += jobs_[i].parts[Activity::prefill] + generating(jobs_[i].parts);
    work_after += left[Activity::prefill] + generating(left);
  }
  // A wait that the model does not see shrinks with the work if the server calls it a queue, as behind other people's
  // requests. Otherwise that is likely only as far as the model explains the other waits.
  const double follows =
      finding_.attribution.waits.queue_stated() || waits_are_slight_ ? 1 : variant.follows.value_or(seen_);
  const double unseen = 1 - follows + follows * work_after / work_before / change.replicas;
  const double ratio = (seen_ > 0 ? seen_ * after / before : 0) + (1 - seen_) * unseen;

  const LimitBudget& budget = *finding_.budget;
  const run::Metric metric = budget.limit().metric;
  const bool from_the_send = metric != run::Metric::itl && metric != run::Metric::tpot;
  const std::vector<LimitBudget::Value>& all = budget.values();
  const double step = finding_.attribution.step_times.step(1).value_or(0);
  run::Sample sample;
  size_t job = 0;
  for (size_t i = 0; i < all.size(); ++i) {
    while (job < jobs_.size() && jobs_[job].record < all[i].record) ++job;
    const bool replayed = job < jobs_.size() && jobs_[job].record == all[i].record;
    const Breakdown parts = left_after(all[i].parts, change.removed);
    const double wait = parts.of(Cause::queue);
    double ms = parts.total() - wait - (change.streams ? parts[Activity::decode] : 0);
    ms -= generating(parts) * (1 - capped_steps(all[i], change));
    if (all[i].unanswered && change.removed[Activity::reasoning] < 1) ms += budget.limit().ms;
    if (replayed && !change.streams) {
      ms += generating(parts) * (slowdown(served[job].streams, jobs_[job].streams, variant.crowding) - 1);
    }
    if (from_the_send) {
      ms += replayed ? std::max(served[job].wait + (wait - jobs_[job].replayed_wait) * ratio, 0.0) : wait * ratio;
    }
    if (from_the_send && replayed && change.slots > 0 && served[job].streams > 1) {
      ms += variant.steps_waited * step * slowdown(served[job].streams, 1, variant.crowding);
    }
    // The second attempt fares as a request from elsewhere in the run did.
    if (change.hedge_after && from_the_send) {
      const size_t other = (i + all.size() * (3 + draw) / (kHedgeDraws + 3)) % all.size();
      const double again = *change.hedge_after + left_to_chance(all[other].parts);
      ms -= std::max(left_to_chance(parts) - again, 0.0);
    }
    sample.add(std::max(ms, 0.0));
  }
  return sample;
}

std::vector<double> Replay::likely_values(const Change& change) const {
  const size_t draws =
      change.hedge_after && kHedgeDraws * finding_.budget->values().size() <= kMostJobs ? kHedgeDraws : 1;
  std::vector<double> all;
  for (size_t draw = 0; draw < draws; ++draw) {
    const run::Sample sample = values({server_, kUsualCrowding, 0.5}, change, draw);
    all.insert(all.end(), sample.values().begin(), sample.values().end());
  }
  return all;
}

double Replay::figure(const Change& change) const {
  return run::percentile(likely_values(change), finding_.budget->limit().percentile).value_or(0);
}

double Replay::missed_share(const Change& change) const {
  const std::vector<double> all = likely_values(change);
  const auto over = std::ranges::count_if(all, [&](double ms) { return ms > finding_.budget->limit().ms; });
  return static_cast<double>(over) / std::max(static_cast<double>(all.size()), 1.0);
}

Prediction Replay::predict(const Change& worst, const Change& likely, const Change& best) const {
  const double ms = figure(likely);
  Prediction prediction{ms, ms, ms};
  const auto widen = [&](const Variant& variant, const Change& change) {
    const run::Sample sample = values(variant, change);
    const auto found = run::estimate(sample, finding_.budget->limit().percentile);
    if (!found) return;
    // A sample that cannot bound the percentile says only that the next may lie beyond its extremes.
    const auto [least, most] = std::ranges::minmax(sample.values());
    prediction.low = std::min(prediction.low, found->low.value_or(least));
    prediction.high = std::max(prediction.high, found->high.value_or(2 * most - found->value));
  };
  // While requests wait for slots, their prompts seldom meet, so the run does not show whether prefill is serial.
  const bool adds_slots = likely.slots > 0;
  widen({{server_.slots, server_.serial_prefill || adds_slots, server_.pace}, kMostCrowding, 4, 0.0}, worst);
  widen({{server_.slots, server_.serial_prefill && !adds_slots, server_.pace}, kLeastCrowding, 0, 1.0}, best);
  prediction.low *= 1 - kMachineDrift;
  prediction.high *= 1 + kMachineDrift;
  return prediction;
}

}  // namespace miser::isolate
