#include "loop/tune/application/model_times.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <tuple>
#include <utility>

#include "core/run/segments.h"
#include "core/run/statistics.h"
#include "core/run/timing.h"

namespace miser::tune {
namespace {

// An application may end its reply at the model's last token, a moment before that call ends.
constexpr double kEndingSlackMs = 20;
constexpr double kLeastExplainingShare = 0.25;  // of a missed figure

// The calls of each request; `calls` begins with the one that ended last. Without a trace id, a call goes to one of the
// requests that were open when it began: the one that went on soonest after it, by ending or with its next call. Of
// several that went on at once, as when they share a cached reply, it is the latest, which leaves the earlier requests
// for the earlier calls.
std::vector<run::Records> calls_by_request(const std::vector<run::Record>& calls, const run::Run& run, bool& guessed) {
  const std::vector<run::Record>& requests = run.requests;
  std::map<std::string, size_t> traced;
  for (size_t i = 0; i < requests.size(); ++i) traced.emplace(requests[i].trace_id, i);
  traced.erase("");
  double longest = 0;
  for (const run::Record& request : requests) longest = std::max(longest, run::total(request));

  std::vector<run::Records> owned(requests.size());
  for (const run::Record& call : calls) {
    if (const auto found = traced.find(call.trace_id); found != traced.end()) {
      owned[found->second].push_back(&call);
      continue;
    }
    const auto misfit = [&](size_t i) {
      const double went_on = owned[i].empty() ? requests[i].ended : owned[i].back()->sent;
      const double ended = call.ended - kEndingSlackMs;
      return std::tuple(requests[i].ended < ended, went_on < ended,
                        std::max(std::abs(went_on - call.ended), kEndingSlackMs), -requests[i].sent);
    };
    std::optional<size_t> best;
    const auto earliest = std::ranges::lower_bound(requests, call.sent - longest, {}, &run::Record::planned);
    for (size_t i = earliest - requests.begin(); i < requests.size() && requests[i].planned <= call.sent; ++i) {
      const bool was_open = requests[i].sent <= call.sent && call.sent <= requests[i].ended;
      guessed |= was_open && best.has_value();
      if (was_open && (!best || misfit(i) < misfit(*best))) best = i;
    }
    if (best) owned[*best].push_back(&call);
  }
  return owned;
}

// A gateway holds back the pieces of a reply that is not streamed, so those come later than the first token.
double first_token_of(const run::Record& call) {
  if (call.chunks.empty()) return call.ended;
  return std::min(call.chunks.front().at, call.ended - call.server.decode.value_or(0));
}

// For how long the request's last call had been answering when the user got the first chunk. Reasoning is no answer.
double held_back(const run::Record& call, const run::Record& request) {
  const bool reasoned = !call.chunks.empty() && call.first_answer.value_or(call.ended) > call.chunks.front().at;
  const double answering = reasoned ? call.first_answer.value_or(call.ended) : first_token_of(call);
  return std::max(std::min(request.chunks.front().at, call.ended) - answering, 0.0);
}

// A part of the wait explains a miss if it alone is over the limit, or if it is large and the rest is within the limit.
bool explains_miss(double ms, const isolate::Diagnosis& diagnosis) {
  const double measured = diagnosis.measured.value_or(0);
  return ms > diagnosis.allowed || (measured - ms <= diagnosis.allowed && ms >= kLeastExplainingShare * measured);
}

void add_tokens(const run::Records& calls, run::Record& request) {
  request.prompt = {};
  request.tokens = {.prompt = 0, .output = 0, .reasoning = 0};
  for (const run::Record* call : calls) {
    for (const auto part : {&run::PromptShape::system, &run::PromptShape::history, &run::PromptShape::documents,
                            &run::PromptShape::tools, &run::PromptShape::question, &run::PromptShape::repeated}) {
      request.prompt.*part += call->prompt.*part;
    }
    *request.tokens.prompt += call->tokens.prompt.value_or(0);
    *request.tokens.output += call->tokens.output.value_or(0);
    if (call->tokens.cached) request.tokens.cached = request.tokens.cached.value_or(0) + *call->tokens.cached;
    // What earlier calls wrote delays the reply unseen, as hidden reasoning does.
    if (call != calls.back() && call->ended <= request.chunks.front().at)
      *request.tokens.reasoning += call->tokens.output.value_or(0);
  }
}

// Where calls overlap, each moment counts for the one that began first.
void add_times(const run::Records& calls, double round_trip, run::Record& request) {
  const double first_chunk = request.chunks.front().at;
  double covered = request.sent;
  const auto part = [&](double from, double to) {
    from = std::max(from, covered);
    to = std::min(to, first_chunk);
    covered = std::max(covered, to);
    return std::max(to - from, 0.0);
  };
  double queue = 0;
  double prefill = 0;
  double unstated = 0;
  double decode = 0;
  bool states_queue = true;
  bool states_prefill = true;
  for (const run::Record* call : calls) {
    const double first_token = first_token_of(*call);
    const run::ServerTimes& stated = call->server;
    states_queue &= stated.queue.has_value();
    states_prefill &= stated.prefill.has_value();
    queue += part(call->sent, std::min(call->sent + stated.queue.value_or(0), first_token));
    // Where both are stated, what is left is the way to the model, which must not pass for the application's time.
    (stated.queue && stated.prefill ? prefill : unstated) += part(call->sent, first_token - stated.prefill.value_or(0));
    prefill += part(call->sent, first_token);
    decode += part(first_token, call->ended);
  }

  const run::Connection& connection = request.connection;
  const double network =
      round_trip + connection.dns.value_or(0) + connection.connect.value_or(0) + connection.tls.value_or(0);
  const double own = std::max(first_chunk - request.sent - network - queue - prefill - unstated - decode, 0.0);
  const double named = run::own_stages(request).ms.value_or(0);
  request.server = {.queue = states_queue ? run::Ms(queue) : std::nullopt,
                    .prefill = states_prefill ? run::Ms(prefill) : std::nullopt,
                    .decode = decode + request.ended - first_chunk,
                    .stages = std::move(request.server.stages)};
  if (own > named) request.server.stages.push_back({"application", own - named});
}

}  // namespace

Activity add_model_times(std::vector<run::Record> calls, double offset_ms, run::Run& run) {
  for (run::Record& call : calls) {
    call.sent -= offset_ms;
    call.ended -= offset_ms;
    if (call.first_answer) *call.first_answer -= offset_ms;
    for (run::Chunk& chunk : call.chunks) chunk.at -= offset_ms;
  }
  std::ranges::sort(calls, std::greater(), &run::Record::ended);
  Activity activity;
  std::vector<double> held;
  std::vector<run::Records> owned = calls_by_request(calls, run, activity.guessed);
  const double round_trip = run::median(run.endpoint.round_trips_ms).value_or(0);
  for (size_t i = 0; i < owned.size(); ++i) {
    if (run.requests[i].chunks.empty()) continue;
    std::ranges::sort(owned[i], {}, &run::Record::sent);
    if (!owned[i].empty()) add_tokens(owned[i], run.requests[i]);
    add_times(owned[i], round_trip, run.requests[i]);
    held.push_back(owned[i].empty() ? 0 : held_back(*owned[i].back(), run.requests[i]));
  }
  activity.held_ms = run::median(std::move(held)).value_or(0);
  return activity;
}

run::Ms own_time(const run::Run& run, double percentile) {
  std::vector<double> times;
  for (const run::Record& request : run.requests) {
    if (run::succeeded(request)) times.push_back(run::own_stages(request).ms.value_or(0));
  }
  return run::percentile(std::move(times), percentile);
}

double deciding_own_time(const Trial& trial, const isolate::Diagnosis& diagnosis, const run::Slo& slo) {
  const auto limit = std::ranges::find(slo.limits, diagnosis.limit, &run::Limit::name);
  const bool is_known = limit != slo.limits.end() && !trial.activity.guessed;
  return own_time(*trial.run, is_known ? limit->percentile : 50).value_or(0);
}

bool own_time_explains(const Trial& trial, const isolate::Diagnosis& diagnosis, const run::Slo& slo) {
  return diagnosis.cause == isolate::Cause::application &&
         explains_miss(deciding_own_time(trial, diagnosis, slo), diagnosis);
}

bool holding_explains(const Trial& trial, const isolate::Diagnosis& diagnosis) {
  const bool is_first = diagnosis.limit.starts_with("ttft.") || diagnosis.limit.starts_with("ttfa.");
  return is_first && trial.run->endpoint.streamed && trial.activity.held_ms > 0 &&
         explains_miss(trial.activity.held_ms, diagnosis);
}

}  // namespace miser::tune
