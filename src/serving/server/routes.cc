#include "serving/server/routes.h"

#include "core/base/log.h"
#include "serving/server/generation.h"
#include "serving/server/respond.h"
#include "serving/wire/text_calls.h"

namespace miser::server {
namespace {

constexpr std::string_view kModelPrefix = "/v1/models/";
constexpr std::string_view kPage =
#include "page_html.inc"
    ;

void answer_or_refuse(net::Responder& responder, const std::function<Status()>& work) {
  try {
    if (const Status status = work(); !status.ok()) send_error(responder, status.error());
  } catch (const std::exception& error) {
    base::log("a request failed: {}", error.what());
    send_error(responder, failure(ErrorKind::internal, "the request failed: {}", error.what()));
  }
}

Status send_result(net::Responder& responder, const Result<Json>& document) {
  MISER_TRY(document);
  send_json(responder, 200, *document);
  return {};
}

// Answers {`output`: result}. An error that names no field is blamed on `input`.
template <class Input, class Method>
Status convert(const Catalog& catalog, const Result<wire::TextCall<Input>>& call, const char* input, Method method,
               const char* output, net::Responder& responder) {
  MISER_TRY(call);
  MISER_ASSIGN(const api::Service* service, catalog.find(call->model));
  auto result = (service->*method)(call->input);
  if (result.ok()) return send_result(responder, Json::object({{output, *std::move(result)}}));
  Error error = result.error();
  if (error.field.empty()) error.field = input;
  return error;
}

}  // namespace

struct Routes::Route {
  enum class Thread { io, by_size, worker };

  std::string_view method;
  std::string_view path;
  Thread thread;
  Status (Routes::*answer)(Visit&);
  bool needs_key = true;
};

const Routes::Route* Routes::find_route(std::string_view path) {
  using Thread = Route::Thread;
  static constexpr Route kRoutes[] = {
      {"POST", "/v1/chat/completions", Thread::by_size, &Routes::chat},
      {"POST", "/v1/completions", Thread::by_size, &Routes::complete},
      {"GET", "/v1/models", Thread::io, &Routes::list_models},
      {"GET", kModelPrefix, Thread::io, &Routes::describe_model},
      {"POST", "/tokenize", Thread::worker, &Routes::tokenize},
      {"POST", "/detokenize", Thread::worker, &Routes::detokenize},
      {"POST", "/apply-template", Thread::worker, &Routes::apply_template},
      {"GET", "/health", Thread::io, &Routes::health, false},
      {"GET", "/health/live", Thread::io, &Routes::liveness, false},
      {"GET", "/metrics", Thread::io, &Routes::metrics, false},
      {"GET", "/", Thread::io, &Routes::page, false},
  };
  if (path.size() > 1 && path.ends_with('/')) path.remove_suffix(1);
  if (path.starts_with(kModelPrefix)) path = kModelPrefix;
  for (const Route& route : kRoutes) {
    if (route.path == path) return &route;
  }
  return nullptr;
}

void Routes::handle(net::IncomingRequest request, const std::shared_ptr<net::Responder>& responder) {
  if (const Status admitted = access_.admit(request, *responder); !admitted.ok()) {
    return send_error(*responder, admitted.error(), 403);
  }
  if (request.fault) return send_error(*responder, invalid("{}", request.fault->message), request.fault->status);
  const Route* route = find_route(request.path);
  if (route == nullptr) {
    const std::string message = fmt::format("there is no route {}", base::excerpt(request.path));
    return send_error(*responder, {ErrorKind::not_found, message, "", "unknown_url"});
  }
  const bool is_get = route->method == "GET";
  if (request.method == route->method || (request.method == "HEAD" && is_get)) {
    const Result<int> tenant = route->needs_key ? keys_.tenant_of(request) : 0;
    if (tenant.ok()) return run(*route, {std::move(request), responder, *tenant});
    ledger_.turn_away({.route = route->path, .received = request.received}, tenant.error());
    responder->add_header("WWW-Authenticate", "Bearer");
    return send_error(*responder, tenant.error(), 401);
  }
  responder->add_header("Allow", is_get ? "GET, HEAD, OPTIONS" : "POST, OPTIONS");
  if (request.method == "OPTIONS") return responder->send(204, "", "");
  send_error(*responder, invalid("{} takes {}, not {}", route->path, route->method, request.method), 405);
}

void Routes::run(const Route& route, Visit visit) {
  const std::shared_ptr<net::Responder> responder = visit.responder;
  const bool here = route.thread == Route::Thread::io ||
                    (route.thread == Route::Thread::by_size && visit.request.body.size() <= kInlineBodyBytes);
  auto work = [this, &route, visit = std::move(visit)]() mutable { return (this->*route.answer)(visit); };
  if (here) return answer_or_refuse(*responder, std::move(work));
  post(responder, std::move(work));
}

void Routes::post(const std::shared_ptr<net::Responder>& responder, std::function<Status()> work) {
  responder->on_release([responder] {
    if (responder->wanted()) send_error(*responder, shutting_down());
  });
  workers_.post([responder, work = std::move(work)] {
    if (responder->wanted()) answer_or_refuse(*responder, work);
  });
}

Status Routes::generate(wire::Endpoint endpoint, Visit& visit) {
  Label label = {
      .route = find_route(visit.request.path)->path, .received = visit.request.received, .tenant = visit.tenant};
  Status status = submit(endpoint, visit, label);
  if (!status.ok()) ledger_.turn_away(label, status.error());
  return status;
}

Status Routes::submit(wire::Endpoint endpoint, Visit& visit, Label& label) {
  MISER_ASSIGN(wire::GenerationCall call, wire::parse_generation(endpoint, visit.request.body, visit.request.received));
  MISER_ASSIGN(api::Service* const service, catalog_.find(call.model));
  for (api::Request& request : call.requests) request.tenant = visit.tenant;
  label.model = service->card().name;
  label.tier = call.requests.front().tier;
  MISER_ASSIGN(Witness witness, ledger_.open(label, std::move(visit.request.body)));
  if (!needs_detokenizing(call))
    return start_generation(*service, std::move(call), visit.responder, std::move(witness));
  post(visit.responder, [this, label, service, call = std::move(call), responder = visit.responder,
                         witness = std::move(witness)]() mutable {
    Status status = start_generation(*service, std::move(call), responder, std::move(witness));
    if (!status.ok()) ledger_.turn_away(label, status.error());
    return status;
  });
  return {};
}

Status Routes::tokenize(Visit& visit) {
  return convert(catalog_, wire::parse_tokenize(visit.request.body), "content", &api::Service::tokenize, "tokens",
                 *visit.responder);
}

Status Routes::detokenize(Visit& visit) {
  return convert(catalog_, wire::parse_detokenize(visit.request.body), "tokens", &api::Service::detokenize, "content",
                 *visit.responder);
}

Status Routes::apply_template(Visit& visit) {
  return convert(catalog_, wire::parse_apply_template(visit.request.body), "messages", &api::Service::apply_template,
                 "prompt", *visit.responder);
}

Status Routes::list_models(Visit& visit) { return send_result(*visit.responder, catalog_.list()); }

Status Routes::describe_model(Visit& visit) {
  return send_result(*visit.responder, catalog_.describe(visit.request.path.substr(kModelPrefix.size())));
}

Status Routes::metrics(Visit& visit) {
  visit.responder->send(200, "text/plain; version=0.0.4; charset=utf-8", ledger_.metrics(catalog_.loads()));
  return {};
}

Status Routes::health(Visit& visit) {
  const Catalog::Health health = catalog_.health(ledger_.draining());
  send_json(*visit.responder, health.ok ? 200 : 503, health.report);
  return {};
}

Status Routes::liveness(Visit& visit) { return send_result(*visit.responder, Json{{"status", "ok"}}); }

Status Routes::page(Visit& visit) {
  visit.responder->add_header("Content-Security-Policy",
                              "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; "
                              "img-src data:; connect-src 'self'; frame-ancestors 'none'");
  visit.responder->send(200, "text/html; charset=utf-8", kPage);
  return {};
}

}  // namespace miser::server
