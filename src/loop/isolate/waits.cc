#include "loop/isolate/waits.h"

#include <algorithm>
#include <cmath>
#include <functional>

namespace miser::isolate {
namespace {

constexpr double kWarmIdleMs = 100;  // no server goes cold sooner

// For when lengths do not vary: how many prompt tokens a server reads in the time that it writes one.
constexpr double kFewestReadPerStep = 5;
constexpr double kUsuallyReadPerStep = 20;

}  // namespace

double prompt_tokens(const run::Record& record) {
  return run::tokens_to_read(record) + record.tokens.cached.value_or(0);
}

double repeated_tokens(const run::Record& record) {
  const auto bytes = static_cast<double>(std::max<int64_t>(record.prompt.total(), 1));
  return prompt_tokens(record) * std::clamp(static_cast<double>(record.prompt.repeated) / bytes, 0.0, 1.0);
}

// A request on its way through the steps below, each of which moves time out of its three remainders into `parts`.
struct Waits::Request {
  const run::Record* record = nullptr;
  Parts* parts = nullptr;
  Observation stated;          // the prefill that the server states
  Observation unstated;        // the time that nothing accounts for
  double queue = 0;            // stated
  Item early = Item::writing;  // what the tokens before the first chunk count as
  double idle_before = 0;
  bool unobstructed = false;
  bool alone = false;
  int joined_by = 0;  // the others that were open while its reply, which came whole, was written

  double surplus() const { return stated.ms + unstated.ms + queue; }
  double own_work() const { return (*parts)[Item::reading] + (*parts)[early]; }
  bool slow() const { return surplus() + (*parts)[Item::cold] > std::max(0.5 * own_work(), 10.0); }
  // Sharing the server with those that joined it cannot explain that.
  bool slow_by_itself() const { return slow() && surplus() + (*parts)[Item::cold] > joined_by * own_work(); }
  void take(Item item, double ms) {
    const double share = std::min(ms / std::max(surplus(), 1e-9), 1.0);
    (*parts)[item] += share * surplus();
    for (double* left : {&stated.ms, &unstated.ms, &queue}) *left *= 1 - share;
  }
};

Waits::Waits(const run::Run& run, const Timeline& timeline, const Pace& pace) : run_(run), parts_(run.requests.size()) {
  const run::Splitter splitter(run);
  std::vector<Request> requests;
  for (size_t i = 0; i < run.requests.size(); ++i) {
    const run::Record& record = run.requests[i];
    if (record.chunks.empty() || run::failed(record)) {
      parts_[i][Item::lag] = run::lag(record);
      parts_[i][timeline.idle_before(record) > 0 ? Item::behind_strangers : Item::behind_replies] =
          std::max(first_of(record) - record.sent, 0.0);
    } else {
      requests.push_back(observe(record, splitter, timeline, pace));
    }
  }
  learn_own_time(requests);
  settle_fixed_time(requests, pace.step(1));
  for (Request& request : requests) {
    take_own_time(request);
    // A load generator that stood still reads several chunks at once, and late.
    if (!run.client_stall || pace.buffer() || lump_at(*request.record, 0) < kLeastBuffer) continue;
    if ((*request.parts)[Item::buffering] <= *run.client_stall) request.parts->move(Item::buffering, Item::lag);
    request.take(Item::lag, *run.client_stall);
  }
  learn_cold_after(requests);
  take_cold_time(requests);
  take_queue_time(requests);
}

double Waits::tokens_read(const run::Record& record) const {
  return run::tokens_to_read(record) - (seems_to_cache_ && !record.tokens.cached ? repeated_tokens(record) : 0);
}

Waits::Request Waits::observe(const run::Record& record, const run::Splitter& splitter, const Timeline& timeline,
                              const Pace& pace) {
  using run::Segment;
  const run::Split split = splitter.split(record);
  double left = std::max(*run::ttft(record), 0.0);
  const auto take = [&left](double ms) {
    const double taken = std::clamp(ms, 0.0, left);
    left -= taken;
    return taken;
  };
  const auto known = [&](Segment segment) {
    return take(split.source(segment) == run::Source::inferred ? 0 : split[segment].value_or(0));
  };
  Parts& parts = parts_[static_cast<size_t>(&record - run_.requests.data())];
  Request request{.record = &record, .parts = &parts, .idle_before = timeline.idle_before(record)};
  const run::Connection& connection = record.connection;
  parts[Item::lag] = take(run::lag(record));
  parts[Item::set_up] = take(connection.dns.value_or(0) + connection.connect.value_or(0) + connection.tls.value_or(0));
  parts[Item::round_trip] = take(splitter.round_trip().value_or(0));
  parts[Item::stages] = known(Segment::application);
  parts[Item::cold] = known(Segment::load);
  request.queue = known(Segment::queue);
  if (record.server.prefill) request.stated.ms = known(Segment::prefill);

  const bool streamed = run_.endpoint.streamed && record.chunks.size() > 1;
  const bool thought = streamed && run::hidden_tokens(record) > 0;
  request.early = thought ? Item::thinking : streamed ? Item::buffering : Item::writing;
  const double held = !streamed       ? std::max(record.tokens.output.value_or(1) - 1, 0)
                      : pace.buffer() ? static_cast<double>(lump_at(record, 0) - 1)
                                      : 0;
  const double early_tokens = held + (thought ? run::hidden_tokens(record) : 0);
  if (record.server.decode) {
    parts[request.early] = take(split.early_decode + split.held);
  } else if (const run::Ms step = pace.step(timeline.streams_at(first_of(record)))) {
    parts[request.early] = take(early_tokens * *step);
  } else {
    request.unstated.output = early_tokens;
    if (early_tokens > 0) request.joined_by = timeline.waiting_within(record.sent, first_of(record)) - 1;
  }
  request.unstated.ms = left;
  request.alone = request.idle_before > 0;
  request.unobstructed = timeline.unobstructed(record) && request.joined_by == 0;
  request.stated.clean = request.unstated.clean = request.unobstructed && request.idle_before < kWarmIdleMs;
  return request;
}

void Waits::learn_own_time(std::vector<Request>& requests) {
  const auto fit = [&](bool caches) {
    seems_to_cache_ = caches;
    std::vector<Observation> stated;
    std::vector<Observation> unstated;
    for (Request& request : requests) {
      (request.record->server.prefill ? request.stated : request.unstated).prompt = tokens_read(*request.record);
      if (request.record->server.prefill) stated.push_back(request.stated);
      unstated.push_back(request.unstated);
    }
    stated_ = fit_own_time(stated);
    unstated_ = fit_own_time(unstated);
    prefill_stated_ = 2 * stated.size() > unstated.size();
    return stated_.loss + unstated_.loss;
  };
  const auto may_be_cached = [](const Request& each) {
    return !each.record->tokens.cached && each.record->prompt.repeated > 0;
  };
  const double without_cache = fit(false);
  if (std::ranges::any_of(requests, may_be_cached) && fit(true) > 0.9 * without_cache) fit(false);
}

// What lengths that never vary cost cannot be told from a fixed delay, so it is put at what is usual.
void Waits::settle_fixed_time(const std::vector<Request>& requests, run::Ms step) {
  double prompt = 0;
  double output = 0;
  double stated_prompt = 0;
  for (const Request& request : requests) {
    prompt += request.unstated.prompt / static_cast<double>(requests.size());
    output += request.unstated.output / static_cast<double>(requests.size());
    stated_prompt += request.stated.prompt / static_cast<double>(requests.size());
  }
  OwnTime& own = unstated_;
  if (!own.outputs_vary && output > 0) {
    own.per_output_token = own.fixed / (output + 1 + (own.prompts_vary ? 0 : prompt / kUsuallyReadPerStep));
    own.fixed -= own.per_output_token * output;
  }
  if (output > 0) step = own.per_output_token;
  if (!own.prompts_vary && prompt > 0) {
    own.per_prompt_token = std::min(own.fixed / prompt, step.value_or(own.fixed) / kFewestReadPerStep);
    own.fixed -= own.per_prompt_token * prompt;
  }
  // Even an empty prompt costs a step, after waiting for the one in progress.
  constexpr double kTokensInAPass = 32;
  if (!prefill_stated_) forward_pass_ = step ? 2 * *step : kTokensInAPass * own.per_prompt_token;
  per_prompt_token_ = !prefill_stated_       ? own.per_prompt_token
                      : stated_.prompts_vary ? stated_.per_prompt_token
                                             : stated_.fixed / std::max(stated_prompt, 1.0);
}

void Waits::take_own_time(Request& request) {
  Parts& parts = *request.parts;
  parts[Item::reading] = stated_.own_part(request.stated);
  request.stated.ms -= parts[Item::reading];

  Observation& unstated = request.unstated;
  const double own = unstated_.own_part(unstated);
  if (own <= 0) return;
  const double scale = own / unstated_.at(unstated);
  const double pass = std::min(forward_pass_, unstated_.fixed);
  parts[Item::reading] += scale * (pass + unstated_.per_prompt_token * unstated.prompt);
  parts[request.early] += scale * unstated_.per_output_token * unstated.output;
  parts[Item::unnamed] += scale * (unstated_.fixed - pass);
  unstated.ms -= own;
}

// The idle time that best parts the slow requests from the others, among those that met an empty server.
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
    if (score <= best || !others_are_fast) continue;
    best = score;
    cold_after_ = alone[i]->idle_before;
  }
}

// A slow request that was the first, or came after such an idle time, was cold. So were those that came while it
// waited, and the unbroken row of slow ones behind it, if the load itself sees that row end.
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
    opener->take(Item::cold, opener->surplus());
    const double cold = (*opener->parts)[Item::cold];
    for (auto next = opener + 1; next != end && next->idle_before < cold_after_.value_or(HUGE_VAL); ++next) {
      const double overlap = first_of(*opener->record) - next->record->sent;
      if (!ends && overlap <= 0) break;
      next->take(Item::cold, std::max((ends ? kScatter * cold : overlap) - (*next->parts)[Item::cold], 0.0));
    }
  }
}

void Waits::take_queue_time(std::vector<Request>& requests) {
  for (Request& request : requests) {
    // With nobody in the way, the server's word on its prefill stands; and so does its word on its queue.
    if (request.unobstructed) (*request.parts)[Item::reading] += std::exchange(request.stated.ms, 0);
    if (request.record->server.queue) (*request.parts)[Item::unnamed] += std::exchange(request.unstated.ms, 0);
    // A buffer that holds the whole reply hides whether it waited or was written slowly, so it takes the blame.
    double& held = (*request.parts)[Item::buffering];
    if (request.unstated.output > 0 && held > 0.5 * request.parts->total())
      held += std::exchange(request.unstated.ms, 0);
  }
  const auto first = [](const Request& request) { return first_of(*request.record); };
  std::ranges::sort(requests, {}, first);
  std::vector<double> read_by = {0};  // the reading time of the first so many
  for (const Request& request : requests) read_by.push_back(read_by.back() + (*request.parts)[Item::reading]);
  const auto read_until = [&](double moment) {
    return read_by[static_cast<size_t>(std::ranges::upper_bound(requests, moment, {}, first) - requests.begin())];
  };
  for (Request& request : requests) {
    Parts& parts = *request.parts;
    const double others =
        read_until(first(request) + kSameStepMs) - read_until(request.record->sent) - parts[Item::reading];
    parts[Item::behind_prompts] = std::clamp(others, 0.0, request.surplus());
    parts[request.alone ? Item::behind_strangers : Item::behind_replies] =
        request.surplus() - parts[Item::behind_prompts];
  }
}

}  // namespace miser::isolate
