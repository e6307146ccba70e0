#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "core/api/account.h"
#include "core/api/event.h"
#include "core/api/tier.h"
#include "core/net/http_server.h"
#include "core/run/record.h"
#include "serving/policy/limits/token_meter.h"
#include "serving/wire/openai/request.h"

namespace miser::server {

// What the metrics, the log and the traces know of a request. Only the trace's headers are the client's own text.
struct RequestInfo {
  std::string_view route;
  base::TimePoint received;
  int tenant = 0;
  std::string model;  // empty if the request did not get that far
  api::Tier tier = api::Tier::standard;
  run::PromptShape prompt;
  bool only_prefills = false;  // nobody waits for its first token, so its times are no part of the server's latency
  std::shared_ptr<const api::Account> account;  // null without keys
  policy::Demand demand;                        // only if the key has a limit on tokens
  std::shared_ptr<policy::TokenMeter> meter;    // likewise, once the request is admitted

  // For traces.
  std::string_view operation;
  std::string traceparent;
  std::string tracestate;
  std::optional<int> max_tokens;
  std::optional<float> temperature;
  bool stream = false;

  bool counts_tokens() const { return account && account->tokens; }
};

// How a request ended.
struct RequestResult {
  enum class Outcome {
    ok,
    cancelled,  // the client left
    failed,     // through no fault of the request, as when the queue is full
    invalid,
  };
  Outcome outcome = Outcome::ok;
  int output_tokens = 0;  // of one choice
  base::TimePoint at;
  std::optional<api::Finished> finished;
  std::optional<Error> error;
  std::vector<std::string_view> finish_reasons;
  std::shared_ptr<const std::vector<base::TimePoint>> pieces;  // when the first choice's came; may be null
  std::optional<base::TimePoint> first_answer;
  std::optional<int> status;  // of HTTP, if the error's kind does not decide it

  static RequestResult of(const Error& error, std::optional<int> status = std::nullopt) {
    const bool own_fault = error.kind == ErrorKind::invalid || error.kind == ErrorKind::not_found ||
                           error.kind == ErrorKind::forbidden || error.kind == ErrorKind::too_large;
    return {.outcome = own_fault ? Outcome::invalid : Outcome::failed,
            .at = base::Clock::now(),
            .error = error,
            .status = status};
  }

  // For a log or a metric.
  std::string_view name() const {
    if (!error) return outcome == Outcome::ok ? "ok" : "cancelled";
    if (error->kind == ErrorKind::overloaded) return "refused";
    if (error->kind == ErrorKind::timeout) return "timeout";
    return outcome == Outcome::invalid ? "invalid" : "failed";
  }
};

// What is known before the body is read. `route` and `operation` must live for good.
RequestInfo request_info(const net::IncomingRequest& request, std::string_view route, std::string_view operation,
                         std::shared_ptr<const api::Account> account);

void describe(const wire::GenerationCall& call, RequestInfo& info);
void describe(const api::Encoding& encoding, RequestInfo& info);
void describe(const api::Inference& inference, RequestInfo& info);

// An estimate for a request that goes to an upstream unread.
int64_t relayed_tokens(const Json& body, size_t body_bytes);

// Notes the request's tier. One above the key's own is lowered first, which a header and the returned warning then say.
std::optional<std::string> cap_tier(RequestInfo& info, api::Tier& tier, net::Responder& responder);
void cap_tier(RequestInfo& info, wire::GenerationCall& call, net::Responder& responder);

// Writes who asks into the envelope.
void add_caller(const RequestInfo& info, api::Envelope& envelope);

}  // namespace miser::server
