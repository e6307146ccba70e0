// The replies follow the section "OTLP/HTTP Response" of OTLP's specification.
#include "loop/watch/receiver.h"

#include <protozero/pbf_writer.hpp>

#include "core/base/json.h"
#include "core/base/log.h"
#include "core/base/words.h"
#include "loop/watch/inflate.h"

namespace miser::watch {
namespace {

constexpr std::string_view kSpansPath = "/v1/traces";
constexpr std::string_view kProtobufType = "application/x-protobuf";
constexpr std::string_view kJsonType = "application/json";
constexpr size_t kWaitingBodies = 4;  // the memory for bodies, in multiples of the largest

// Vendors' SDKs put a prefix before it, as Langfuse's does /api/public/otel.
bool is_for_spans(std::string_view path) { return path.ends_with(kSpansPath); }

// One variable points an application's metrics and logs here too. Refusing them would fill its own log with errors.
bool is_ignored_signal(std::string_view path) { return path == "/v1/metrics" || path == "/v1/logs"; }

// Without its parameters, and in lower case.
std::string header_word(const net::IncomingRequest& request, std::string_view name) {
  const std::string* value = request.header(name);
  return value == nullptr ? "" : base::lower_case(base::trimmed(std::string_view(*value).substr(0, value->find(';'))));
}

bool is_packed(const net::IncomingRequest& request) {
  const std::string coding = header_word(request, "content-encoding");
  return coding == "gzip" || coding == "deflate";
}

void send_message(net::Responder& responder, int status, Encoding encoding, const Json& json,
                  const std::string& protobuf) {
  if (encoding == Encoding::json) return responder.send(status, kJsonType, base::to_text(json));
  responder.send(status, kProtobufType, protobuf);
}

// An ExportTraceServiceResponse.
void acknowledge(net::Responder& responder, Encoding encoding, int64_t rejected) {
  Json json = Json::object();
  std::string protobuf;
  if (rejected > 0) {
    const std::string why = "spans need a trace id, a span id and valid times";
    json["partialSuccess"] = {{"rejectedSpans", std::to_string(rejected)}, {"errorMessage", why}};
    protozero::pbf_writer response(protobuf);
    protozero::pbf_writer partial_success(response, 1);
    partial_success.add_int64(1, rejected);
    partial_success.add_string(2, why);
  }
  send_message(responder, 200, encoding, json, protobuf);
}

}  // namespace

Result<std::unique_ptr<Receiver>> Receiver::start(const Options& options, Window& window) {
  std::unique_ptr<Receiver> receiver(new Receiver(window, options.listen.max_body_bytes));
  net::ListenOptions listen = options.listen;
  listen.memory =
      std::make_shared<base::MemoryBudget>(std::max(kWaitingBodies * listen.max_body_bytes, size_t{64} << 20));
  MISER_ASSIGN(receiver->http_, net::HttpServer::listen(listen));
  const bool loopback = receiver->http_->loopback();
  const bool must_be_closed = !loopback && !options.keys.may_be_open;
  if (must_be_closed && options.keys.clients.empty()) {
    return failure(ErrorKind::usage,
                   "other machines can reach {}, so it needs an API key (--api-key-file or --api-key); "
                   "--no-key lets anyone send traces",
                   listen.host);
  }
  MISER_ASSIGN(receiver->access_, server::Access::make(loopback, options.allowed_hosts, options.allowed_origins));
  MISER_TRY(receiver->keys_.replace(options.keys, must_be_closed));
  receiver->http_->start(std::bind_front(&Receiver::handle, receiver.get()),
                         [self = receiver.get()](const net::IncomingRequest& head) {
                           return net::Admission{0, is_for_spans(head.path), self->check_head(head)};
                         });
  return receiver;
}

Receiver::~Receiver() {
  if (http_) http_->stop();
}

std::optional<Receiver::Fault> Receiver::check_head(const net::IncomingRequest& head) const {
  if (const Status admitted = access_.admit(head); !admitted.ok()) return Fault{403, admitted.error()};
  if (head.method == "OPTIONS") return std::nullopt;  // a browser sends no key with it
  if (!keys_.account_of(head).ok()) {
    return Fault{401, invalid("a valid key is needed; set OTEL_EXPORTER_OTLP_HEADERS=x-api-key=KEY")};
  }
  if (!is_for_spans(head.path) && !is_ignored_signal(head.path)) {
    return Fault{404, invalid("there is no {}; traces go to {}", base::excerpt(head.path), kSpansPath)};
  }
  if (head.method != "POST") return Fault{405, invalid("{} takes only POST", head.path)};
  if (const std::string type = header_word(head, "content-type"); type != kProtobufType && type != kJsonType) {
    return Fault{415, invalid("Content-Type must be {} or {}, not {}", kProtobufType, kJsonType, base::excerpt(type))};
  }
  const std::string coding = header_word(head, "content-encoding");
  if (coding.empty() || coding == "identity" || is_packed(head)) return std::nullopt;
  return Fault{415, invalid("Content-Encoding must be gzip or deflate, not {}", base::excerpt(coding))};
}

void Receiver::handle(net::IncomingRequest request, const std::shared_ptr<net::Responder>& responder) {
  const Encoding encoding = header_word(request, "content-type") == kProtobufType ? Encoding::protobuf : Encoding::json;
  access_.add_cors_headers(request, *responder);
  if (request.fault && request.fault->status == 400 && request.method.empty()) {
    log_once(0, "a client does not speak HTTP/1.1; for gRPC, set OTEL_EXPORTER_OTLP_PROTOCOL=http/protobuf");
  }
  if (request.fault) return refuse(*request.fault, encoding, *responder);
  if (request.method == "OPTIONS") return responder->send(204, "", "");
  if (!is_for_spans(request.path)) return acknowledge(*responder, encoding, 0);
  // A body stays charged to the budget while it waits, so a sender that is too fast gets a 429.
  decoder_.post([this, waiting = std::move(request), responder, encoding]() mutable {
    const Result<int64_t> rejected = take_spans(waiting, encoding);
    if (rejected.ok()) return acknowledge(*responder, encoding, *rejected);
    refuse({rejected.error().kind == ErrorKind::too_large ? 413 : 400, rejected.error()}, encoding, *responder);
  });
}

Result<int64_t> Receiver::take_spans(net::IncomingRequest& request, Encoding encoding) {
  request.join_body();
  if (is_packed(request)) {
    MISER_ASSIGN(request.body, inflated(request.body, max_body_bytes_));
  }
  return window_.add(request.body, encoding, request.received);
}

// Exporters seldom show why they were refused, and they try again every few seconds.
void Receiver::log_once(int kind, std::string_view line) {
  const std::lock_guard lock(mutex_);
  if (logged_.insert(kind).second) base::log_line(line);
}

// The body is a google.rpc.Status.
void Receiver::refuse(const Fault& fault, Encoding encoding, net::Responder& responder) {
  const std::string& message = fault.error.message;
  log_once(fault.status, fmt::format("refused a request with {}: {}", fault.status, message));
  if (fault.status == 401) responder.add_header("WWW-Authenticate", "Bearer");
  if (fault.status == 405) responder.add_header("Allow", "POST, OPTIONS");
  if (fault.status == 429) responder.add_header("Retry-After", std::to_string(fault.error.retry_after));
  std::string protobuf;
  protozero::pbf_writer(protobuf).add_string(2, message);
  send_message(responder, fault.status, encoding, {{"message", message}}, protobuf);
}

}  // namespace miser::watch
