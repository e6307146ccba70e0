#include "loop/isolate/application/replay.h"

#include <algorithm>
#include <cmath>
#include <queue>

#include "core/run/correlation.h"
#include "core/run/statistics.h"

namespace miser::isolate::application {
namespace {

constexpr double kNinetyPercent = 1.645;  // standard deviations on each side
constexpr double kDrift = 0.05;           // by which two runs of one application differ beyond sampling
constexpr double kLongestSpell = 8;       // in requests; a longer one is drift
constexpr double kRequeueError = 0.3;     // of what shorter queues add to a gain

// In a closed loop each request starts when another has ended, so faster replies bring more load.
bool is_closed_loop(const Subject& subject) {
  constexpr double kPromptMs = 15;
  std::vector<double> ends;
  for (const Request* request : subject.members) ends.push_back(request->trace->started + request->timeline[0].end);
  std::ranges::sort(ends);
  const auto after_an_end = [&](double delay) {
    return static_cast<size_t>(std::ranges::count_if(subject.members, [&](const Request* request) {
      const double start = request->trace->started + request->timeline[0].start + delay;
      const auto end = std::ranges::lower_bound(ends, start - kPromptMs);
      return end != ends.end() && *end <= start + traces::kOverlapMs;
    }));
  };
  // At a high rate some end precedes any moment.
  return 2 * after_an_end(0) > subject.members.size() + after_an_end(-3 * kPromptMs);
}

double waiting_in(const Parts& parts) { return parts[Part::queue] + parts[Part::slowdown]; }
double service_in(const Parts& parts) { return parts.total() - waiting_in(parts); }

// Beyond the largest value the tail is taken to go on as it began.
double at_percentile(std::span<const double> sorted, double p, double from) {
  if (p <= 100) return run::percentile_of_sorted(sorted, std::max(0.0, p));
  return sorted.back() + 0.5 * (sorted.back() - run::percentile_of_sorted(sorted, from));
}

}  // namespace

Replayer::Replayer(const Subject& subject) : subject_(subject), closed_loop_(is_closed_loop(subject)) {
  for (const Measured* measured : sampled(subject.ranked)) sample_.push_back(measured->request);
  std::ranges::sort(sample_);
}

std::vector<double> Replayer::replay(const Proposal& proposal, const std::vector<Parts>& parts) const {
  std::vector<double> values;
  std::vector<traces::Retiming> changes;
  for (const Request* request : sample_) {
    changes.assign(static_cast<size_t>(request->size()), {});
    for (size_t i = 0; i < changes.size(); ++i) {
      const size_t node = request->first + i;
      if (const double before = subject_.costs.parts[node].total(); before > 0)
        changes[i].scale = parts[node].total() / before;
      if (const auto with = proposal.starts_with.find(node); with != proposal.starts_with.end())
        changes[i].starts_with = with->second;
    }
    values.push_back(wait_for(subject_.limit->metric, subject_.requests, *request, request->timeline.replay(changes),
                              std::span(parts).subspan(request->first), request->streams() || proposal.streams)
                         ->value());
    // The way back takes the first chunk as long as the last.
    if (proposal.unbuffered && request->from_caller()) {
      values.back() -= std::max(0.0, request->lag_outside - (request->timeline[0].end - request->timeline[1].end));
    }
  }
  return values;
}

// Less work for a resource also shortens the waits for it. Returns whether any changed.
bool Replayer::requeue(std::vector<Parts>& parts) const {
  const std::vector<Parts>& before = subject_.costs.parts;
  bool changed = false;
  for (const Resource& resource : subject_.costs.resources) {
    double old_service = 0;
    double new_service = 0;
    double waiting = 0;
    for (const Visit& visit : resource.visits) {
      old_service += service_in(before[visit.node]);
      new_service += service_in(parts[visit.node]);
      waiting += waiting_in(parts[visit.node]);
    }
    if (waiting == 0 || !(new_service < 0.999 * old_service)) continue;
    changed = true;
    const bool simulated = resource.slots && !closed_loop_;
    std::priority_queue<double, std::vector<double>, std::greater<>> free_at;
    for (const Visit& visit : resource.visits) {
      Parts& now = parts[visit.node];
      const auto ratio = static_cast<float>(new_service / old_service);
      now[Part::slowdown] *= ratio;
      if (!simulated) {
        now[Part::queue] *= ratio;
        continue;
      }
      if (now.total() == 0) continue;
      double begins = visit.start;
      if (std::ssize(free_at) == *resource.slots) {
        begins = std::max(begins, free_at.top());
        free_at.pop();
      }
      now[Part::queue] = std::min(now[Part::queue], static_cast<float>(begins - visit.start));
      free_at.push(begins + visit.end - visit.start - before[visit.node].total() + now.total() - now[Part::queue]);
    }
  }
  return changed;
}

Prediction Replayer::predict(const Proposal& proposal) const {
  const double p = subject_.limit->percentile;
  std::vector<Parts> parts = subject_.costs.parts;
  for (const auto& [node, changed] : proposal.parts) parts[node] = changed;
  std::vector<double> values = replay(proposal, parts);
  const double direct = *run::percentile(values, p);
  if (requeue(parts)) values = replay(proposal, parts);
  const double spell = std::min(run::correlation_time(values), kLongestSpell);
  std::ranges::sort(values);
  const double ms = run::percentile_of_sorted(values, p);

  // Both these traces and the next run of as many are samples, so the variance of the percentile's rank counts twice.
  // Requests that are slow in spells are fewer independent samples.
  const double count = std::max(1.0, static_cast<double>(values.size()) / spell);
  const double spread = kNinetyPercent * std::sqrt(2 * std::max(p * (100 - p), 1e4 / count) / count);
  const double sampling_below = ms - at_percentile(values, p - spread, 0);
  const double sampling_above = at_percentile(values, p + spread, std::max(0.0, p - spread)) - ms;
  const double measured = subject_.figure();
  const double model = std::hypot(proposal.error * (measured - direct), kRequeueError * (direct - ms), kDrift * ms);
  Prediction prediction{ms, std::max(0.0, ms - std::hypot(sampling_below, model)),
                        ms + std::hypot(sampling_above, model)};
  if (proposal.may_gain_nothing) prediction.high = std::max(prediction.high, measured);
  return prediction;
}

}  // namespace miser::isolate::application
