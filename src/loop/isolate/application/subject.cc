#include "loop/isolate/application/subject.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <map>

#include "core/base/words.h"

namespace miser::isolate::application {
namespace {

using run::Metric;

constexpr size_t kLeastRequests = 5;  // rarer root names are judged together
constexpr size_t kMostNamed = 5;
constexpr size_t kMostSampled = 5000;

struct Endpoint {
  std::string name;
  std::vector<const Request*> members;
  size_t with_ai = 0;
  size_t repaired = 0;
  run::Verdict verdict;
};

bool uses_ai(const Request& request) {
  using traces::SpanKind;
  return std::ranges::any_of(request.trace->spans, [](const traces::Span& span) {
    return span.kind != SpanKind::other && span.kind != SpanKind::http;
  });
}

std::optional<Wait> measured_wait(Metric metric, const Requests& requests, const Costs& costs, const Request& request) {
  return wait_for(metric, requests, request, request.timeline.spans(), std::span(costs.parts).subspan(request.first),
                  request.streams());
}

// `at_latest` puts a first token whose time was only estimated at the end of its call.
run::Record record_of(const Requests& requests, const Costs& costs, const Request& request, bool at_latest) {
  const auto value = [&](Metric metric) {
    const std::optional<Wait> wait = measured_wait(metric, requests, costs, request);
    return wait ? run::Ms(wait->value()) : std::nullopt;
  };
  run::Record record{.first_answer = value(Metric::ttfa), .ended = *value(Metric::total)};
  record.outcome = request.failed ? run::Outcome::http : run::Outcome::ok;
  record.chunks = {{*value(Metric::ttft)}};
  if (at_latest && request.delivery == Delivery::estimated) {
    record.first_answer = record.chunks[0].at = request.timeline[request.reply].end - request.timeline[0].start;
  }
  // Two tokens that lie one mean step apart.
  if (const run::Ms step = value(Metric::tpot)) {
    record.chunks.push_back({record.chunks[0].at + *step});
    record.tokens.output = 2;
  }
  return record;
}

run::Verdict judge_requests(const Requests& requests, const Costs& costs, std::span<const Request* const> members,
                            const run::Slo& slo, bool at_latest) {
  std::vector<run::Record> records;
  records.reserve(members.size());
  for (const Request* request : members) records.push_back(record_of(requests, costs, *request, at_latest));
  run::Records pointers;
  for (const run::Record& record : records) pointers.push_back(&record);
  // Traces do not have the gaps between tokens.
  run::Slo measurable = slo;
  std::erase_if(measurable.limits, [](const run::Limit& limit) { return limit.metric == Metric::itl; });
  run::Verdict verdict = run::judge(pointers, measurable);
  verdict.slo = slo;
  for (const run::Limit& limit : slo.limits) {
    if (limit.metric != Metric::itl) continue;
    verdict.limits.push_back({.limit = limit});
    if (verdict.met == true) verdict.met.reset();
  }
  return verdict;
}

// An estimate is never enough for "met".
run::Verdict judge_endpoint(const Requests& requests, const Costs& costs, const Endpoint& endpoint,
                            const run::Slo& slo) {
  run::Verdict verdict = judge_requests(requests, costs, endpoint.members, slo, false);
  if (std::ranges::count(endpoint.members, Delivery::estimated, &Request::delivery) == 0) return verdict;
  const run::Verdict at_latest = judge_requests(requests, costs, endpoint.members, slo, true);
  for (size_t i = 0; i < verdict.limits.size(); ++i) {
    if (verdict.limits[i].met != true || at_latest.limits[i].met == true) continue;
    verdict.limits[i].met.reset();
    verdict.limits[i].values = 0;
    if (verdict.met == true) verdict.met.reset();
  }
  return verdict;
}

std::string listed(const std::vector<Endpoint>& endpoints) {
  std::vector<std::string> names;
  for (const Endpoint& each : std::span(endpoints).first(std::min(endpoints.size(), kMostNamed))) {
    names.push_back(fmt::format("{} ({})", each.name, each.members.size()));
  }
  if (endpoints.size() > kMostNamed) names.push_back(fmt::format("{} more", endpoints.size() - kMostNamed));
  return base::join(names, ", ");
}

// Moves out those that match, unless all do.
template <class Match>
std::vector<Endpoint> set_aside(std::vector<Endpoint>& endpoints, Match match) {
  const auto matching = std::ranges::stable_partition(endpoints, std::not_fn(match));
  if (matching.size() == endpoints.size()) return {};
  std::vector<Endpoint> aside(std::make_move_iterator(matching.begin()), std::make_move_iterator(matching.end()));
  endpoints.erase(matching.begin(), matching.end());
  return aside;
}

// Whether most of the calls began in a request of that endpoint, or right after one: a generator or a thread has then
// lost the trace's context.
bool seems_to_make(const Endpoint& endpoint, std::span<const Request* const> calls) {
  constexpr double kSoonMs = 50;
  size_t within = 0;
  double covered_until = 0;
  auto request = endpoint.members.begin();
  for (const Request* call : calls) {
    for (; request != endpoint.members.end() && (*request)->trace->started <= call->trace->started; ++request) {
      covered_until = std::max(covered_until, (*request)->trace->started + (*request)->timeline[0].end);
    }
    within += call->trace->spans[0].kind == traces::SpanKind::model && call->trace->started < covered_until + kSoonMs;
  }
  return 2 * within > calls.size();
}

// `without_ai` gets those that are not judged for that reason.
std::vector<Endpoint> find_endpoints(const Requests& requests, std::vector<Endpoint>& without_ai,
                                     std::vector<std::string>& notes) {
  std::map<int, Endpoint> by_path;
  for (const Request& request : requests.all) {
    if (request.trace->is_bystander) continue;
    Endpoint& endpoint = by_path[requests.node(request, 0).path];
    endpoint.members.push_back(&request);
    endpoint.with_ai += uses_ai(request) ? 1 : 0;
    endpoint.repaired += request.trace->repaired ? 1 : 0;
  }
  std::vector<Endpoint> endpoints;
  for (auto& [path, endpoint] : by_path) {
    endpoint.name = requests.stages.path(path).name;
    endpoints.push_back(std::move(endpoint));
  }
  std::ranges::stable_sort(endpoints, std::greater(), [](const Endpoint& each) { return each.members.size(); });
  // One that always fails may do so before it gets to its model.
  without_ai = set_aside(endpoints, [](const Endpoint& each) {
    return each.with_ai == 0 &&
           (each.members.size() < kLeastRequests || !std::ranges::all_of(each.members, &Request::failed));
  });
  if (!without_ai.empty()) {
    notes.push_back(fmt::format("Not judged, since they call no model, retriever or tool: {}.", listed(without_ai)));
  }
  const size_t most = endpoints.empty() ? 0 : endpoints.front().members.size();
  const auto is_fragment = [&](const Endpoint& each) {
    return each.repaired == each.members.size() && each.repaired < most;
  };
  if (const auto aside = set_aside(endpoints, is_fragment); !aside.empty()) {
    notes.push_back(fmt::format("Not judged, since their traces are incomplete: {}.", listed(aside)));
  }
  const auto rare =
      std::ranges::find_if(endpoints, [](const Endpoint& each) { return each.members.size() < kLeastRequests; });
  if (const auto count = endpoints.end() - rare; count > 1) {
    for (auto other = rare + 1; other != endpoints.end(); ++other) {
      rare->members.insert(rare->members.end(), other->members.begin(), other->members.end());
    }
    rare->name = fmt::format("{} and {} more", rare->name, count - 1);
    std::ranges::sort(rare->members);
    endpoints.erase(rare + 1, endpoints.end());
  }
  return endpoints;
}

double use_of(const run::LimitVerdict& limit) { return limit.observed ? limit.observed->value / limit.limit.ms : 0; }

// A miss comes first, the more requests it affects. An endpoint that has too few requests for a verdict comes next if
// it is over a limit so far, so that "met" does not hide it.
std::pair<int, double> badness(const Endpoint& endpoint) {
  double use = 0;
  double missing = endpoint.verdict.error_rate.value_or(0);
  for (const run::LimitVerdict& limit : endpoint.verdict.limits) {
    use = std::max(use, use_of(limit));
    missing = std::max(missing, limit.missed_share);
  }
  const auto count = static_cast<double>(endpoint.members.size());
  if (endpoint.verdict.met == false) return {3, missing * count};
  if (endpoint.verdict.met == true) return {1, use};
  return {use > 1 ? 2 : 0, count};
}

}  // namespace

std::optional<Wait> wait_for(Metric metric, const Requests& requests, const Request& request,
                             std::span<const traces::Interval> times, std::span<const Parts> parts, bool streams) {
  if (metric == Metric::itl || (metric == Metric::tpot && request.reply < 0)) return std::nullopt;
  if (metric != Metric::total && request.shown_in) {
    const auto [node, share] = *request.shown_in;
    return Wait{.node = node, .from = times[0].start, .until = std::lerp(times[node].start, times[node].end, share)};
  }
  if (metric == Metric::total || request.reply < 0 || (!streams && metric != Metric::tpot)) {
    return Wait{.from = times[0].start, .until = times[0].end};
  }
  const Call& call = requests.calls[requests.node(request, request.reply).call];
  const traces::Interval& reply = times[request.reply];
  const bool counts_reasoning = call.reasoning_streamed && !request.hides_reasoning && metric != Metric::ttfa;
  const double first = reply.start + parts[request.reply].before(counts_reasoning ? Part::reasoning : Part::decode);
  if (metric != Metric::tpot)
    return Wait{
        .node = request.reply, .from = times[0].start, .until = first, .lag = request.lag + request.lag_outside};
  const double steps =
      call.output_tokens.value_or(0) - 1.0 - (counts_reasoning ? 0 : call.reasoning_tokens.value_or(0));
  if (!call.first_token || steps < 1) return std::nullopt;
  return Wait{.node = request.reply, .from = std::min(first, reply.end), .until = reply.end, .tokens = steps};
}

std::vector<const Measured*> sampled(std::span<const Measured> all) {
  std::vector<const Measured*> sample;
  const size_t count = std::min(all.size(), kMostSampled);
  for (size_t i = 0; i < count; ++i) sample.push_back(&all[(2 * i + 1) * all.size() / (2 * count)]);
  return sample;
}

bool Subject::awaits_first_token() const {
  return limit && (limit->metric == Metric::ttft || limit->metric == Metric::ttfa);
}

double Subject::figure() const {
  const double rank = limit->percentile / 100 * static_cast<double>(ranked.size() - 1);
  const auto below = static_cast<size_t>(rank);
  return std::lerp(ranked[below].wait.value(), ranked[std::min(below + 1, ranked.size() - 1)].wait.value(),
                   rank - static_cast<double>(below));
}

std::span<const Measured> Subject::slow() const {
  const double share = std::min(0.5, 2 * (1 - limit->percentile / 100));
  const auto count = static_cast<size_t>(std::ceil(share * static_cast<double>(ranked.size())));
  return std::span(ranked).last(std::min(std::max<size_t>(count, 3), (ranked.size() + 1) / 2));
}

run::Slo fitting_target(const Requests& requests) {
  const auto replies = std::ranges::count_if(requests.all, [](const Request& each) { return each.reply >= 0; });
  const auto timed = std::ranges::count(requests.all, Delivery::streamed, &Request::delivery);
  return 2 * timed > replies ? run::Slo::chat() : run::Slo{.limits = {{.metric = Metric::total, .ms = 3000}}};
}

Subject choose_subject(const Requests& requests, const Costs& costs, const run::Slo& slo, std::string_view name) {
  Subject subject{.requests = requests, .costs = costs};
  std::vector<Endpoint> without_ai;
  std::vector<Endpoint> endpoints = find_endpoints(requests, without_ai, subject.notes);
  if (endpoints.empty()) endpoints.emplace_back();
  for (Endpoint& endpoint : endpoints) endpoint.verdict = judge_endpoint(requests, costs, endpoint, slo);
  std::ranges::stable_sort(endpoints, std::greater(), badness);
  std::ranges::stable_partition(endpoints, [&](const Endpoint& each) { return !name.empty() && each.name == name; });
  for (const Endpoint& other : std::span(endpoints).subspan(1, std::min(endpoints.size() - 1, kMostNamed))) {
    subject.notes.push_back(fmt::format("{} ({}): {}", other.name, other.members.size(), other.verdict.sentence()));
  }
  if (endpoints.size() > kMostNamed + 1) {
    subject.notes.push_back(fmt::format("{} more endpoints do no worse.", endpoints.size() - kMostNamed - 1));
  }
  for (Endpoint& other : std::span(endpoints).subspan(1)) {
    if (!other.verdict.met) subject.unjudged.push_back(other.name);
    subject.others.emplace_back(std::move(other.name), std::move(other.members));
  }
  for (const Endpoint& other : std::span(without_ai).first(std::min(without_ai.size(), kMostNamed))) {
    if (subject.lost_parent.empty() && seems_to_make(other, endpoints[0].members)) subject.lost_parent = other.name;
  }
  subject.endpoint = std::move(endpoints[0].name);
  subject.members = std::move(endpoints[0].members);
  subject.verdict = std::move(endpoints[0].verdict);

  const auto& limits = subject.verdict.limits;
  const auto worst = std::ranges::max_element(limits, {}, [](const run::LimitVerdict& each) {
    return std::pair(each.met == false && each.observed, use_of(each));
  });
  if (worst == limits.end() || !worst->observed) return subject;
  subject.limit = worst->limit;
  for (const Request* request : subject.members) {
    const std::optional<Wait> wait = measured_wait(worst->limit.metric, requests, costs, *request);
    if (wait && !request->failed) subject.ranked.push_back({request, *wait});
  }
  std::ranges::stable_sort(subject.ranked, {}, [](const Measured& each) { return each.wait.value(); });
  return subject;
}

run::Run run_of(const Subject& subject, std::span<const Request* const> members) {
  run::Run run{
      .endpoint = {.streamed = std::ranges::any_of(members, &Request::streams)}, .holds_text = false, .phases = {{}}};
  for (const Request* request : members) {
    run::Record& record = run.requests.emplace_back(record_of(subject.requests, subject.costs, *request, false));
    record.conversation = static_cast<int>(run.requests.size());
    record.planned = record.sent = request->trace->started - members.front()->trace->started;
    record.chunks = {{record.planned + record.chunks[0].at}};
    record.tokens = {};
    *record.first_answer += record.planned;
    record.ended += record.planned;
    run.phases[0].sending_end = record.planned;
  }
  return run;
}

}  // namespace miser::isolate::application
