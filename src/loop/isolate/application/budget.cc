#include "loop/isolate/application/budget.h"

#include <algorithm>
#include <cmath>
#include <map>

namespace miser::isolate::application {
namespace {

constexpr size_t kMostRows = 40;
constexpr double kLeastItemShare = 0.005;

using StageAndCause = std::pair<int, Cause>;

Cause cause_of(Role role, Part part) {
  if (role == Role::throttled) return Cause::rate_limit;
  if (role == Role::retried) return Cause::application;
  if (role == Role::transport) return Cause::network;
  if (role == Role::caller && (part == Part::work || part == Part::jitter)) return Cause::network;
  switch (part) {
    case Part::queue:
    case Part::slowdown:
      return Cause::queue;
    case Part::cold:
      return Cause::cold_start;
    case Part::jitter:
    case Part::stall:
      return role == Role::call ? Cause::jitter : Cause::application;
    case Part::fixed:
      return Cause::unknown;
    case Part::prefill:
      return Cause::prefill;
    case Part::reasoning:
    case Part::decode:
      return Cause::decode;
    case Part::work:
      break;
  }
  return Cause::application;
}

// A call's parts follow one another, so a stretch of it has those that it overlaps. Others' are spread evenly.
void charge_stretch(const Subject& subject, const Request& request, const traces::Stretch& stretch, double weight,
                    std::vector<Charge>& charges) {
  const Role role = subject.requests.node(request, stretch.span).role;
  const Parts& parts = subject.parts_of(request)[stretch.span];
  const double total = parts.total();
  if (total <= 0) {
    charges.push_back({stretch.span, cause_of(role, Part::work), weight * (stretch.to - stretch.from)});
    return;
  }
  double from = request.timeline[stretch.span].start;
  for (size_t i = 0; i < kParts; from += parts.ms[i++]) {
    const double ms = role == Role::call ? std::min(stretch.to, from + parts.ms[i]) - std::max(stretch.from, from)
                                         : (stretch.to - stretch.from) * parts.ms[i] / total;
    if (ms > 0) charges.push_back({stretch.span, cause_of(role, static_cast<Part>(i)), weight * ms});
  }
}

std::vector<traces::Stretch> path_of(const Measured& measured) {
  std::vector<traces::Stretch> path = measured.request->timeline.critical_path(measured.wait.node, measured.wait.until);
  std::erase_if(path, [&](const traces::Stretch& each) { return each.to <= measured.wait.from; });
  if (!path.empty()) path.front().from = std::max(path.front().from, measured.wait.from);
  return path;
}

struct Tally {
  double score = 0;
  double ms = 0;
  double typical_ms = 0;
  double most = -1;
  size_t node = 0;
};

Budget sum_up(const Subject& subject, const std::map<StageAndCause, Tally>& tallies, bool timed) {
  double all = 0;
  for (const auto& [key, tally] : tallies) all += tally.score;
  Budget budget;
  std::map<Cause, Share> shares;
  for (const auto& [key, tally] : tallies) {
    if (!(tally.score > 0)) continue;
    const auto [stage, cause] = key;
    const Node& node = subject.requests.nodes[tally.node];
    Share& share = shares.try_emplace(cause, Share{cause}).first->second;
    share.share += tally.score / all;
    if (timed) share.ms = share.ms.value_or(0) + tally.ms;
    budget.items.push_back({{.stage = subject.requests.stages.name(stage),
                             .span = node.role == Role::caller ? node.span->name : subject.requests.path(node).name,
                             .cause = cause,
                             .share = tally.score / all,
                             .ms = tally.ms,
                             .typical_ms = tally.typical_ms},
                            stage,
                            tally.node});
  }
  std::map<int, double> by_stage;
  for (const auto& [key, tally] : tallies) by_stage[key.first] += tally.ms;
  for (const auto& [stage, ms] : by_stage) budget.stage_times.emplace_back(subject.requests.stages.name(stage), ms);
  std::ranges::stable_sort(budget.stage_times, std::greater(), [](const auto& each) { return each.second; });
  double kept = 0;
  for (const auto& [cause, share] : shares) {
    if (share.share >= kLeastItemShare) kept += budget.shares.emplace_back(share).share;
  }
  for (Share& share : budget.shares) share.share /= kept;
  std::ranges::stable_sort(budget.shares, std::greater(), &Share::share);
  std::ranges::stable_sort(budget.items, std::greater(), [](const BudgetItem& item) { return item.cost.share; });
  return budget;
}

}  // namespace

std::vector<Charge> charges_of(const Subject& subject, const Measured& measured) {
  std::vector<Charge> charges;
  const Request& request = *measured.request;
  for (const traces::Stretch& stretch : path_of(measured)) {
    charge_stretch(subject, request, stretch, 1 / measured.wait.tokens, charges);
  }
  if (measured.wait.lag <= 0) return charges;
  if (request.lag > 0) {
    charges.push_back(request.delivery_seen ? Charge{request.from_caller() ? 1 : 0, Cause::application, request.lag}
                                            : Charge{request.reply, Cause::network, request.lag});
  }
  if (request.lag_outside > 0) charges.push_back({0, Cause::network, request.lag_outside});
  return charges;
}

const BudgetItem& Budget::leader() const {
  return *std::ranges::find(items, shares.front().cause, [](const BudgetItem& item) { return item.cost.cause; });
}

// What even the median request is over the limit is charged to all of a slow request's parts, by their size. The rest
// of its excess is charged to the parts that took longer than they usually do. So a rare stall is the cause if the
// target would be met without it, although steady decoding may take longer.
Budget budget_of(const Subject& subject, const std::set<int>& overused) {
  if (subject.ranked.empty()) return {};
  std::map<StageAndCause, Tally> tallies;
  const auto key_of = [&](const Measured& measured, const Charge& charge) {
    const int stage = subject.requests.stage(subject.requests.node(*measured.request, charge.node));
    const bool is_service =
        charge.cause == Cause::prefill || charge.cause == Cause::decode || charge.cause == Cause::unknown;
    return StageAndCause(stage, is_service && overused.contains(stage) ? Cause::application : charge.cause);
  };
  const std::vector<const Measured*> fast = sampled(subject.fast());
  for (const Measured* measured : fast) {
    for (const Charge& charge : charges_of(subject, *measured)) {
      tallies[key_of(*measured, charge)].typical_ms += charge.ms / static_cast<double>(fast.size());
    }
  }
  const double figure = subject.figure();
  const double allowed = figure > subject.limit->ms ? subject.limit->ms : 0;
  const double usual_excess = std::max(0.0, subject.fast().back().wait.value() - allowed);
  std::vector<const Measured*> slow = sampled(subject.slow());
  std::erase_if(slow, [&](const Measured* each) { return each->wait.value() <= allowed; });
  for (const Measured* measured : slow) {
    std::map<StageAndCause, double> spent;
    for (const Charge& charge : charges_of(subject, *measured)) {
      const StageAndCause key = key_of(*measured, charge);
      spent[key] += charge.ms;
      if (Tally& tally = tallies[key]; charge.ms > tally.most) {
        tally.most = charge.ms;
        tally.node = measured->request->first + static_cast<size_t>(charge.node);
      }
    }
    const double value = measured->wait.value();
    double surplus = 0;
    for (const auto& [key, ms] : spent) surplus += std::max(0.0, ms - tallies[key].typical_ms);
    const double by_size = allowed == 0 || surplus <= 0 ? 1 : std::min(1.0, usual_excess / (value - allowed));
    // No request counts for more than the percentile, so one outlier cannot decide.
    const double weight = std::min(value, figure) - allowed;
    for (const auto& [key, ms] : spent) {
      Tally& tally = tallies[key];
      tally.ms += ms / static_cast<double>(slow.size());
      tally.score += weight * by_size * ms / value;
      if (by_size < 1) tally.score += weight * (1 - by_size) * std::max(0.0, ms - tally.typical_ms) / surplus;
    }
  }
  return sum_up(subject, tallies, true);
}

Budget budget_of_failures(const Subject& subject) {
  std::map<StageAndCause, Tally> tallies;
  for (const Request* request : subject.members) {
    if (!request->failed) continue;
    // A failure spreads outwards, so it began in the innermost failed span of the last that failed.
    int origin = 0;
    bool throttled = false;
    for (int i = 0; i < request->size(); ++i) {
      const Node& node = subject.requests.node(*request, i);
      if (!node.span || !request->timeline[i].awaited) continue;
      if (!has_failed(*node.span) && node.role != Role::throttled && node.role != Role::retried) continue;
      throttled = (throttled && request->timeline[i].parent == origin) || node.role == Role::throttled ||
                  is_throttled(*node.span);
      origin = i;
    }
    Tally& tally = tallies[{subject.requests.stage(subject.requests.node(*request, origin)),
                            throttled ? Cause::rate_limit : Cause::errors}];
    tally.score += 1;
    tally.node = request->first + static_cast<size_t>(origin);
  }
  return sum_up(subject, tallies, false);
}

SlowRequest draw_slow_request(const Subject& subject) {
  if (subject.ranked.empty()) return {};
  const double rank = subject.limit->percentile / 100 * static_cast<double>(subject.ranked.size() - 1);
  const Measured& measured = subject.ranked[static_cast<size_t>(std::ceil(rank))];
  const Request& request = *measured.request;
  const traces::Timeline& timeline = request.timeline;
  const double origin = timeline[0].start;

  std::vector<DrawnSpan> rows;
  std::vector<double> weights;  // a parent's is never less than its child's, so the rows that are kept form a tree
  for (int i = 0; i < request.size(); ++i) {
    const Node& node = subject.requests.node(request, i);
    const traces::Interval& span = timeline[i];
    const bool is_generation = span.parent >= 0 && subject.requests.node(request, span.parent).span == node.span;
    rows.push_back({.name = !node.span      ? "(back-off)"
                            : is_generation ? "(generation)"
                                            : node.span->name,
                    .depth = span.parent < 0 ? 0 : rows[span.parent].depth + 1,
                    .start = span.start - origin,
                    .end = span.end - origin,
                    .awaited = span.awaited && (span.parent < 0 || rows[span.parent].awaited),
                    .failed = node.span && has_failed(*node.span)});
    weights.push_back(0.1 * (span.end - span.start));
  }
  for (const traces::Stretch& stretch : path_of(measured)) {
    rows[stretch.span].critical.emplace_back(stretch.from - origin, stretch.to - origin);
    weights[stretch.span] += stretch.to - stretch.from;
  }
  std::map<std::pair<int, Cause>, double> spent;
  for (const Charge& charge : charges_of(subject, measured)) spent[{charge.node, charge.cause}] += charge.ms;
  for (const auto& [key, ms] : spent) {
    std::optional<Cause>& cause = rows[key.first].cause;
    if (ms >= 0.01 * measured.wait.value() && (!cause || ms > spent.at({key.first, *cause}))) cause = key.second;
  }
  for (int i = request.size() - 1; i > 0; --i)
    weights[timeline[i].parent] = std::max(weights[timeline[i].parent], weights[i]);
  std::vector<size_t> kept(rows.size());
  std::iota(kept.begin(), kept.end(), 0);
  std::ranges::stable_sort(kept, std::greater(), [&](size_t row) { return weights[row]; });
  kept.resize(std::min(kept.size(), kMostRows));
  std::ranges::sort(kept);

  SlowRequest drawn{.trace_id = request.trace->id, .left_out = rows.size() - kept.size()};
  for (const size_t row : kept) drawn.spans.push_back(std::move(rows[row]));
  if (request.delivery == Delivery::streamed) {
    const run::Metric metric = subject.awaits_first_token() ? subject.limit->metric : run::Metric::ttft;
    drawn.first_token =
        wait_for(metric, subject.requests, request, timeline.spans(), subject.parts_of(request), true)->value();
  }
  return drawn;
}

}  // namespace miser::isolate::application
