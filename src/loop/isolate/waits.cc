#include "loop/isolate/waits.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <span>
#include <utility>
#include <vector>

#include "core/run/statistics.h"

namespace miser::isolate {
namespace {

constexpr double kLeastSlowMs = 10;
constexpr double kDriftScatter = 1.5;

// Used when lengths do not vary: how many prompt tokens a server prefills in the time of one decode step.
constexpr double kFewestPrefilledPerStep = 5;
constexpr double kUsuallyPrefilledPerStep = 20;

bool is_answered(const run::Record& record) { return !record.chunks.empty() && !run::failed(record); }

}  // namespace

double prompt_tokens(const run::Record& record) {
  return run::prefill_tokens(record) + record.tokens.cached.value_or(0);
}

double repeated_tokens(const run::Record& record) {
  const auto bytes = static_cast<double>(std::max<int64_t>(record.prompt.total(), 1));
  return prompt_tokens(record) * std::clamp(static_cast<double>(record.prompt.repeated) / bytes, 0.0, 1.0);
}

// A request on its way through the steps below, each of which moves time out of its three remainders into `parts`.
struct Waits::Request {
  const run::Record* record = nullptr;
  Breakdown* parts = nullptr;
  Observation stated;                 // the prefill that the server states
  Observation unstated;               // the time that nothing accounts for
  double queue = 0;                   // stated
  Activity early = Activity::decode;  // what the tokens before the first chunk count as
  double idle_before = 0;
  bool unobstructed = false;
  bool alone = false;
  bool held = false;  // by what Waits::holds() names
  int joined_by = 0;  // other requests that were open while its unstreamed reply was decoded

  double surplus() const { return stated.ms + unstated.ms + queue; }
  double own_work() const { return (*parts)[Activity::prefill] + (*parts)[early]; }
  bool slow() const { return surplus() + (*parts)[Activity::cold] > std::max(0.5 * own_work(), kLeastSlowMs); }
  // Whether it is slower than sharing the server with those requests can explain.
  bool slow_by_itself() const { return slow() && surplus() + (*parts)[Activity::cold] > joined_by * own_work(); }
  void take(Activity item, double ms) {
    const double share = std::min(ms / std::max(surplus(), 1e-9), 1.0);
    (*parts)[item] += share * surplus();
    for (double* left : {&stated.ms, &unstated.ms, &queue}) *left *= 1 - share;
  }
};

Waits::Waits(const run::Run& run, const Occupancy& occupancy, const StepTimes& step_times)
    : run_(run), parts_(run.requests.size()) {
  const run::Splitter splitter(run);
  std::vector<Request> requests;
  for (const run::Record& record : run.requests) {
    if (is_answered(record)) requests.push_back(observe(record, splitter, occupancy, step_times));
  }
  learn_service_time(requests);
  learn_holds(requests, occupancy, step_times.step(1).value_or(0));
  queue_stated_ = std::ranges::any_of(
      requests, [](const Request& request) { return request.queue > request.stated.ms + request.unstated.ms; });
  attribute_unanswered(occupancy);
  settle_fixed_time(requests, step_times.step(1));
  for (Request& request : requests) {
    take_service_time(request);
    // A load generator that stood still reads several chunks at once, and late.
    if (!run.client_stall || step_times.buffer() || burst_at(*request.record, 0) < kLeastBuffer) continue;
    if ((*request.parts)[Activity::buffering] <= *run.client_stall)
      request.parts->move(Activity::buffering, Activity::lag);
    request.take(Activity::lag, *run.client_stall);
  }
  const auto take_held_time = [&](Holds::Kind kind, Activity item) {
    for (Request& request : requests) {
      if (request.held && holds_.kind == kind) (*request.parts)[item] += std::exchange(request.unstated.ms, 0);
    }
  };
  take_held_time(Holds::Kind::new_instance, Activity::cold);
  take_held_time(Holds::Kind::pace, Activity::throttled);
  learn_drift(requests);
  if (!drift_) learn_cold_after(requests);
  take_cold_time(requests);
  // A server that loads its model also lets nobody in, so only what is no cold start is a freeze.
  take_held_time(Holds::Kind::freeze, Activity::frozen);
  for (Request& request : requests) take_unloaded_time(request);
  take_queue_time(requests);
}

double Waits::prefilled_tokens(const run::Record& record) const {
  return run::prefill_tokens(record) - (seems_to_cache_ && !record.tokens.cached ? repeated_tokens(record) : 0);
}

Waits::Request Waits::observe(const run::Record& record, const run::Splitter& splitter, const Occupancy& occupancy,
                              const StepTimes& step_times) {
  using run::Segment;
  const run::SegmentTimes split = splitter.split(record);
  double left = std::max(*run::ttft(record), 0.0);
  const auto take = [&left](double ms) {
    const double taken = std::clamp(ms, 0.0, left);
    left -= taken;
    return taken;
  };
  const auto known = [&](Segment segment) {
    return take(split.source(segment) == run::Source::inferred ? 0 : split[segment].value_or(0));
  };
  const auto index = static_cast<int>(&record - run_.requests.data());
  Breakdown& parts = parts_[static_cast<size_t>(index)];
  Request request{.record = &record, .parts = &parts, .idle_before = occupancy.idle_before(record)};
  const run::Connection& connection = record.connection;
  parts[Activity::lag] = take(run::lag(record));
  parts[Activity::set_up] =
      take(connection.dns.value_or(0) + connection.connect.value_or(0) + connection.tls.value_or(0));
  parts[Activity::round_trip] = take(splitter.round_trip().value_or(0));
  parts[Activity::stages] =
      take(std::min(run::own_stages(record).ms.value_or(0), split[Segment::application].value_or(0)));
  parts[Activity::cold] = known(Segment::load);
  request.queue = known(Segment::queue);
  if (record.server.prefill) request.stated.ms = known(Segment::prefill);

  const bool streamed = run_.endpoint.streamed && record.chunks.size() > 1;
  const bool thought = streamed && run::hidden_tokens(record) > 0;
  request.early = thought ? Activity::reasoning : streamed ? Activity::buffering : Activity::decode;
  const double held = !streamed             ? std::max(record.tokens.output.value_or(1) - 1, 0)
                      : step_times.buffer() ? static_cast<double>(burst_at(record, 0) - 1)
                                            : 0;
  const double early_tokens = held + (thought ? run::hidden_tokens(record) : 0);
  if (record.server.decode) {
    parts[request.early] = take(split.early_decode + split.held);
  } else if (const run::Ms step = step_times.step(occupancy.streams_at(first_of(record)))) {
    parts[request.early] = take(early_tokens * *step);
  } else {
    request.unstated.output = early_tokens;
    if (early_tokens > 0) request.joined_by = occupancy.waiting_within(record.sent, first_of(record)) - 1;
  }
  request.unstated.ms = left;
  request.alone = request.idle_before > 0;
  request.unobstructed = occupancy.unobstructed(record) && request.joined_by == 0;
  for (Observation* each : {&request.stated, &request.unstated}) {
    each->open = occupancy.open_before(index, record.sent);
    each->waiting = occupancy.waiting_before(index, record.sent);
    each->unobstructed = request.unobstructed;
    each->rested = request.idle_before >= kWarmIdleMs;
  }
  return request;
}

void Waits::learn_service_time(std::vector<Request>& requests) {
  const auto fit = [&](bool caches) {
    seems_to_cache_ = caches;
    std::vector<Observation> stated;
    std::vector<Observation> unstated;
    for (Request& request : requests) {
      Observation& with_prefill = request.record->server.prefill ? request.stated : request.unstated;
      with_prefill.prompt = prefilled_tokens(*request.record);
      if (request.held) continue;
      if (request.record->server.prefill) stated.push_back(request.stated);
      unstated.push_back(request.unstated);
    }
    stated_ = fit_service_time(stated);
    unstated_ = fit_service_time(unstated);
    prefill_stated_ = 2 * stated.size() > unstated.size();
    return stated_.loss + unstated_.loss;
  };
  const auto may_be_cached = [](const Request& each) {
    return !each.record->tokens.cached && each.record->prompt.repeated > 0;
  };
  const double without_cache = fit(false);
  if (std::ranges::any_of(requests, may_be_cached) && fit(true) > 0.9 * without_cache) fit(false);
}

// Held requests would pass for a queue, so the fit is made again without them.
void Waits::learn_holds(std::vector<Request>& requests, const Occupancy& occupancy, double step) {
  std::vector<FirstWait> waits;
  waits.reserve(requests.size());
  for (const Request& request : requests) {
    const run::Record& record = *request.record;
    const Observation& unstated = request.unstated;
    const double usual = unstated_.at(unstated);
    waits.push_back(
        {.record = &record,
         .ms = unstated.ms,
         .usual = usual,
         .known = request.stated.ms + (*request.parts)[request.early],
         .prompt = unstated.prompt,
         .reading = record.server.prefill    ? request.stated.ms
                    : unstated_.prompts_vary ? unstated_.per_prompt_token * unstated.prompt
                                             : usual,
         .passed = first_of(record) - occupancy.first_after(static_cast<size_t>(&record - run_.requests.data())),
         .whole = unstated.output > 0,
         .closed = run_.phases[static_cast<size_t>(record.phase)].concurrency.has_value()});
  }
  holds_ = find_holds(waits, occupancy, step);
  if (holds_.kind == Holds::Kind::none) return;
  for (size_t i = 0; i < requests.size(); ++i) requests[i].held = holds_.held[i];
  learn_service_time(requests);
}

// A request without a reply waited as the others did. If nothing shows a queue and later requests were served
// meanwhile, it had bad luck.
void Waits::attribute_unanswered(const Occupancy& occupancy) {
  const bool queues = queue_stated_ || unstated_.queues();
  for (size_t i = 0; i < run_.requests.size(); ++i) {
    const run::Record& record = run_.requests[i];
    if (is_answered(record)) continue;
    const bool passed = occupancy.first_after(i) < first_of(record);
    Activity wait = passed ? Activity::jitter : Activity::unexplained;
    if (queues && occupancy.idle_before(record) <= 0) wait = Activity::behind_decode;
    if (holds_.kind == Holds::Kind::pace) wait = Activity::throttled;
    if (holds_.kind == Holds::Kind::freeze && !passed) wait = Activity::frozen;
    parts_[i][Activity::lag] = run::lag(record);
    parts_[i][wait] = std::max(first_of(record) - record.sent, 0.0);
  }
}

// If lengths never vary, their cost cannot be told from a fixed delay, so typical speeds are assumed.
void Waits::settle_fixed_time(const std::vector<Request>& requests, run::Ms step) {
  double prompt = 0;
  double output = 0;
  double stated_prompt = 0;
  for (const Request& request : requests) {
    prompt += request.unstated.prompt / static_cast<double>(requests.size());
    output += request.unstated.output / static_cast<double>(requests.size());
    stated_prompt += request.stated.prompt / static_cast<double>(requests.size());
  }
  ServiceTime& own = unstated_;
  if (!own.outputs_vary && output > 0) {
    own.per_output_token = own.fixed / (output + 1 + (own.prompts_vary ? 0 : prompt / kUsuallyPrefilledPerStep));
    own.fixed -= own.per_output_token * output;
  }
  if (output > 0) step = own.per_output_token;
  if (!own.prompts_vary && prompt > 0) {
    own.per_prompt_token = std::min(own.fixed / prompt, step.value_or(own.fixed) / kFewestPrefilledPerStep);
    own.fixed -= own.per_prompt_token * prompt;
  }
  // Even an empty prompt costs a step, after waiting for the one in progress.
  constexpr double kTokensInAPass = 32;
  if (!prefill_stated_) forward_pass_ = step ? 2 * *step : kTokensInAPass * own.per_prompt_token;
  per_prompt_token_ = !prefill_stated_       ? own.per_prompt_token
                      : stated_.prompts_vary ? stated_.per_prompt_token
                                             : stated_.fixed / std::max(stated_prompt, 1.0);
}

void Waits::take_service_time(Request& request) {
  Breakdown& parts = *request.parts;
  parts[Activity::prefill] = stated_.own_part(request.stated);
  request.stated.ms -= parts[Activity::prefill];

  Observation& unstated = request.unstated;
  const double own = unstated_.own_part(unstated);
  if (own <= 0) return;
  const double scale = own / unstated_.at(unstated);
  const double pass = std::min(forward_pass_, unstated_.fixed);
  parts[Activity::prefill] += scale * (pass + unstated_.per_prompt_token * unstated.prompt);
  parts[request.early] += scale * unstated_.per_output_token * unstated.output;
  const Activity delay = run::may_hide_prefill(*request.record) ? Activity::unexplained
                         : unstated_.unsteady                   ? Activity::jitter
                                                                : Activity::fixed_delay;
  parts[delay] += scale * (unstated_.fixed - pass);
  unstated.ms -= own;
}

// The endpoint itself has changed if all the probes after the load are much slower than most of those before it. So few
// may all stall by chance, so the end of the load must show the change too.
void Waits::learn_drift(const std::vector<Request>& requests) {
  constexpr size_t kLastOfLoad = 8;
  std::vector<double> load;
  std::vector<double> before;
  std::vector<double> after;
  for (const Request& request : requests) {
    const run::Phase& phase = run_.phases[static_cast<size_t>(request.record->phase)];
    const std::string& probe = phase.name;
    const double ms = *run::ttft(*request.record);
    if (phase.kind == run::Phase::Kind::load) load.push_back(ms);
    if (probe == "short") before.push_back(ms);
    if (probe == "after_load") after.push_back(ms);
  }
  if (before.size() < 3 || after.size() < 3) return;
  if (std::ranges::min(after) < 1.5 * *run::percentile(before, 75) + kLeastSlowMs) return;
  const double usual = *run::median(before);
  const double drift = *run::median(after) - usual;
  const auto last = std::span(load).last(std::min(load.size(), kLastOfLoad));
  if (std::ranges::count_if(last, [&](double ms) { return ms < usual + drift / 2; }) <= 1) drift_ = drift;
}

// Finds the idle time that best separates slow requests from fast ones, among those that found the server empty.
void Waits::learn_cold_after(const std::vector<Request>& requests) {
  std::vector<const Request*> alone;
  for (const Request& request : requests) {
    const bool tells = request.slow() == request.slow_by_itself();
    if (request.alone && std::isfinite(request.idle_before) && tells) alone.push_back(&request);
  }
  std::ranges::sort(alone, std::greater(), &Request::idle_before);
  auto slow_left = std::ranges::count_if(alone, &Request::slow);
  int score = 0;
  int best = 0;
  for (size_t i = 0; i < alone.size() && alone[i]->idle_before >= kWarmIdleMs; ++i) {
    score += alone[i]->slow() ? 1 : -3;
    slow_left -= alone[i]->slow() ? 1 : 0;
    const bool others_are_fast = 2 * slow_left <= std::ssize(alone) - 1 - static_cast<int64_t>(i);
    // An endpoint that stalls at random will now and then do so after a pause too.
    const auto others = static_cast<double>(alone.size() - 1 - i);
    const double by_chance = std::pow(static_cast<double>(slow_left) / std::max(others, 1.0), score);
    const bool splits_equals = others > 0 && alone[i + 1]->idle_before > 0.98 * alone[i]->idle_before;
    if (score <= best || !others_are_fast || by_chance > 0.05 || splits_equals) continue;
    best = score;
    cold_after_ = alone[i]->idle_before;
  }
}

// A slow request counts as a cold start if it was the first or followed such an idle time. So do the requests that
// arrived while it waited, and the unbroken run of slow ones after it if that run ends during the load.
void Waits::take_cold_time(std::vector<Request>& requests) {
  constexpr double kScatter = 1.3;
  const auto load =
      std::ranges::find(run_.phases.rbegin(), run_.phases.rend(), run::Phase::Kind::load, &run::Phase::kind);
  const auto last_load = run_.phases.rend() - load - 1;
  for (auto opener = requests.begin(), end = opener; opener != requests.end(); ++opener) {
    const bool rested = opener == requests.begin() || (cold_after_ && opener->idle_before >= *cold_after_);
    if (!rested || !opener->slow_by_itself()) continue;
    if (end <= opener) end = std::find_if_not(opener, requests.end(), std::mem_fn(&Request::slow));
    const bool ends = end != requests.end() && end->record->phase <= last_load;
    opener->take(Activity::cold, opener->surplus());
    const double cold = (*opener->parts)[Activity::cold];
    for (auto next = opener + 1; next != end && next->idle_before < cold_after_.value_or(HUGE_VAL); ++next) {
      const double overlap = first_of(*opener->record) - next->record->sent;
      if (!ends && overlap <= 0) break;
      next->take(Activity::cold, std::max((ends ? kScatter * cold : overlap) - (*next->parts)[Activity::cold], 0.0));
    }
  }
}

// Takes the part of the surplus that is no queue.
void Waits::take_unloaded_time(Request& request) const {
  Breakdown& parts = *request.parts;
  // The server's own prefill time is trusted, unless it grows with the load and a request was ahead.
  if (request.unobstructed || !stated_.queues()) parts[Activity::prefill] += std::exchange(request.stated.ms, 0);
  double& surplus = request.unstated.ms;
  // If a buffer holds the whole reply, queueing and slow decode cannot be told apart, so the time counts as buffering.
  double& held = parts[Activity::buffering];
  if (request.unstated.output > 0 && held > 0.5 * parts.total()) held += std::exchange(surplus, 0);
  const double drifted = std::min(surplus, kDriftScatter * drift_.value_or(0));
  parts[Activity::unexplained] += drifted;
  surplus -= drifted;
  if (!unstated_.queues()) parts[Activity::jitter] += std::exchange(surplus, 0);
}

void Waits::take_queue_time(std::vector<Request>& requests) {
  const auto first = [](const Request& request) { return first_of(*request.record); };
  std::ranges::sort(requests, {}, first);
  std::vector<double> prefill_sums = {0};  // prefix sums of the prefill times
  for (const Request& request : requests)
    prefill_sums.push_back(prefill_sums.back() + (*request.parts)[Activity::prefill]);
  const auto prefill_until = [&](double moment) {
    return prefill_sums[static_cast<size_t>(std::ranges::upper_bound(requests, moment, {}, first) - requests.begin())];
  };
  for (Request& request : requests) {
    Breakdown& parts = *request.parts;
    const double others =
        prefill_until(first(request) + kSameStepMs) - prefill_until(request.record->sent) - parts[Activity::prefill];
    parts[Activity::behind_prefill] = std::clamp(others, 0.0, request.surplus());
    parts[request.alone ? Activity::behind_other_traffic : Activity::behind_decode] =
        request.surplus() - parts[Activity::behind_prefill];
  }
}

}  // namespace miser::isolate
