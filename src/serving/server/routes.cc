#include "serving/server/routes.h"

#include "core/base/log.h"
#include "core/base/words.h"
#include "serving/server/encoding.h"
#include "serving/server/generation.h"
#include "serving/server/label.h"
#include "serving/server/page.h"
#include "serving/wire/cache_fields.h"
#include "serving/wire/context_fields.h"
#include "serving/wire/encoding_reply.h"
#include "serving/wire/text_calls.h"

namespace miser::server {
namespace {

constexpr std::string_view kModelPrefix = "/v1/models/";
constexpr std::string_view kDiagnosisPrefix = "/miser/diagnosis/";

bool generates(const api::ModelCard& card) { return !card.encoder; }

ErrorShape error_shape(std::string_view path) {
  return path.starts_with("/v1/messages") ? ErrorShape::anthropic : ErrorShape::openai;
}

void answer_or_refuse(net::Responder& responder, ErrorShape shape, const std::function<Status()>& work) {
  try {
    if (const Status status = work(); !status.ok()) send_error(responder, status.error(), shape);
  } catch (const std::exception& error) {
    base::log("a request failed: {}", error.what());
    send_error(responder, failure(ErrorKind::internal, "the request failed: {}", error.what()), shape);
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

// Without a response cache, a header that cannot be read asks nothing that matters.
Result<api::CacheControl> cache_control_of(const net::IncomingRequest& request, bool has_cache) {
  std::string directives;
  for (const auto& [name, value] : request.headers) {
    if (name == "cache-control") directives.append(value).append(",");
  }
  const std::string* pragma = request.header("pragma");
  if (directives.empty())
    return api::CacheControl{.no_cache = pragma != nullptr && base::lower_case(*pragma) == "no-cache"};
  Result<api::CacheControl> control = wire::parse_cache_control(directives);
  if (has_cache) return control;
  if (control.ok() && control->only_if_cached) return policy::not_cached();
  return api::CacheControl{};
}

}  // namespace

struct Routes::Route {
  enum class Thread { io, by_size, worker };

  std::string_view method;
  std::string_view path;
  Thread thread;
  Status (Routes::*answer)(Visit&);
  bool needs_key = true;
  std::string_view operation;  // as traces name it
};

template <auto Kind>
Status Routes::infer(Visit& visit) {
  Label label = label_of(visit.request, visit.route->path, visit.route->operation, visit.tenant);
  Status status = submit(Kind, visit, label);
  if (!status.ok()) ledger_.turn_away(label, status.error());
  return status;
}

const Routes::Route* Routes::find_route(std::string_view path) {
  using Thread = Route::Thread;
  using wire::EncodingRoute;
  using wire::Endpoint;
  static constexpr Route kRoutes[] = {
      {"POST", "/v1/chat/completions", Thread::by_size, &Routes::infer<Endpoint::chat>, true, "chat"},
      {"POST", "/v1/completions", Thread::by_size, &Routes::infer<Endpoint::completions>, true, "text_completion"},
      {"POST", "/v1/responses", Thread::by_size, &Routes::infer<Endpoint::responses>, true, "chat"},
      {"POST", "/v1/messages", Thread::by_size, &Routes::infer<Endpoint::messages>, true, "chat"},
      {"POST", "/v1/messages/count_tokens", Thread::worker, &Routes::count_tokens},
      {"POST", "/v1/embeddings", Thread::by_size, &Routes::infer<EncodingRoute::embeddings>, true, "embeddings"},
      {"POST", "/v1/rerank", Thread::by_size, &Routes::infer<EncodingRoute::rerank>, true, "rerank"},
      {"POST", "/v1/classify", Thread::by_size, &Routes::infer<EncodingRoute::classify>, true, "classify"},
      {"GET", "/v1/models", Thread::io, &Routes::list_models},
      {"GET", kModelPrefix, Thread::io, &Routes::describe_model},
      {"POST", "/tokenize", Thread::worker, &Routes::tokenize},
      {"POST", "/detokenize", Thread::worker, &Routes::detokenize},
      {"POST", "/apply-template", Thread::worker, &Routes::apply_template},
      {"POST", "/miser/cache/purge", Thread::worker, &Routes::purge},
      {"GET", "/miser/diagnosis", Thread::worker, &Routes::diagnosis},
      {"GET", kDiagnosisPrefix, Thread::worker, &Routes::diagnosis},
      {"GET", "/health", Thread::io, &Routes::health, false},
      {"GET", "/health/live", Thread::io, &Routes::liveness, false},
      {"GET", "/metrics", Thread::io, &Routes::metrics, false},
      {"GET", "/", Thread::io, &Routes::page, false},
  };
  if (path.size() > 1 && path.ends_with('/')) path.remove_suffix(1);
  for (const std::string_view prefix : {kModelPrefix, kDiagnosisPrefix}) {
    if (path.starts_with(prefix)) path = prefix;
  }
  if (page_file(path)) path = "/";
  for (const Route& route : kRoutes) {
    if (route.path == path) return &route;
  }
  return nullptr;
}

void Routes::handle(net::IncomingRequest request, const std::shared_ptr<net::Responder>& responder) {
  const auto refuse = [&](const Error& error, int status) {
    send_error(*responder, error, error_shape(request.path), status);
  };
  if (const Status admitted = access_.admit(request, *responder); !admitted.ok()) return refuse(admitted.error(), 403);
  if (request.fault) return refuse(invalid("{}", request.fault->message), request.fault->status);
  const Route* route = find_route(request.path);
  if (route == nullptr) {
    return refuse(
        {ErrorKind::not_found, fmt::format("there is no route {}", base::excerpt(request.path)), "", "unknown_url"},
        404);
  }
  const bool is_get = route->method == "GET";
  if (request.method == route->method || (request.method == "HEAD" && is_get)) {
    const bool needs_key = route->needs_key || (private_metrics_ && route->answer == &Routes::metrics);
    const Result<int> tenant = needs_key ? keys_.tenant_of(request) : 0;
    if (tenant.ok()) return run({std::move(request), responder, *tenant, route});
    ledger_.turn_away({.route = route->path, .received = request.received}, tenant.error());
    responder->add_header("WWW-Authenticate", "Bearer");
    return refuse(tenant.error(), 401);
  }
  responder->add_header("Allow", is_get ? "GET, HEAD, OPTIONS" : "POST, OPTIONS");
  if (request.method == "OPTIONS") return responder->send(204, "", "");
  refuse(invalid("{} takes {}, not {}", route->path, route->method, request.method), 405);
}

void Routes::run(Visit visit) {
  const Route& route = *visit.route;
  const std::shared_ptr<net::Responder> responder = visit.responder;
  const bool here = route.thread == Route::Thread::io ||
                    (route.thread == Route::Thread::by_size && visit.request.body.size() <= kInlineBodyBytes);
  auto work = [this, &route, visit = std::move(visit)]() mutable { return (this->*route.answer)(visit); };
  if (here) return answer_or_refuse(*responder, error_shape(route.path), std::move(work));
  post(responder, error_shape(route.path), std::move(work));
}

void Routes::post(const std::shared_ptr<net::Responder>& responder, ErrorShape shape, std::function<Status()> work) {
  responder->on_release([responder, shape] {
    if (responder->wanted()) send_error(*responder, shutting_down(), shape);
  });
  workers_.post([responder, shape, work = std::move(work)] {
    if (responder->wanted()) answer_or_refuse(*responder, shape, work);
  });
}

Status Routes::submit(wire::Endpoint endpoint, Visit& visit, Label& label) {
  MISER_ASSIGN(wire::GenerationCall call, wire::parse_generation(endpoint, visit.request.body, visit.request.received));
  MISER_ASSIGN(api::Service* const service, catalog_.find(call.model, generates));
  label.model = service->card().name;
  describe(call, label);
  call.form.reasoning_field = reasoning_field_;
  MISER_ASSIGN(const api::CacheControl control, cache_control_of(visit.request, responses_ != nullptr));
  for (api::Request& request : call.requests) {
    request.tenant = visit.tenant;
    request.cache_control = control;
  }
  Recording::Request replay;
  if (ledger_.records()) {
    replay = {std::string(label.route), std::move(visit.request.body), label.received};
    if (!call.as_chat.is_null()) replay = {"/v1/chat/completions", base::to_text(call.as_chat), label.received};
  }
  MISER_ASSIGN(Witness witness, ledger_.open(label, std::move(replay)));
  if (!needs_detokenizing(call))
    return start_generation(*service, std::move(call), visit.responder, std::move(witness));
  post(visit.responder, ErrorShape::openai,
       [this, label, service, call = std::move(call), responder = visit.responder,
        witness = std::move(witness)]() mutable {
         Status status = start_generation(*service, std::move(call), responder, std::move(witness));
         if (!status.ok()) ledger_.turn_away(label, status.error());
         return status;
       });
  return {};
}

Status Routes::submit(wire::EncodingRoute route, Visit& visit, Label& label) {
  MISER_ASSIGN(wire::EncodingCall call, wire::parse_encoding(route, visit.request.body, visit.request.received));
  MISER_ASSIGN(api::Service* const service,
               catalog_.find(call.model, [route](const api::ModelCard& card) { return wire::serves(card, route); }));
  label.model = service->card().name;
  label.tier = call.encoding.tier;
  MISER_ASSIGN(Witness witness, ledger_.open(label));
  start_encoding(*service, std::move(call), visit.responder, std::move(witness),
                 std::bind_front(&base::WorkQueue::post, &workers_));
  return {};
}

Status Routes::count_tokens(Visit& visit) {
  MISER_ASSIGN(const wire::GenerationCall call,
               wire::parse_generation(wire::Endpoint::messages, visit.request.body, {}));
  MISER_ASSIGN(const api::Service* service, catalog_.find(call.model, generates));
  MISER_ASSIGN(const int tokens, service->count_tokens(std::get<api::Chat>(call.requests.front().prompt)));
  return send_result(*visit.responder, Json{{"input_tokens", tokens}});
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
  MISER_ASSIGN(auto call, wire::parse_apply_template(visit.request.body));
  MISER_ASSIGN(const api::Service* service, catalog_.find(call.model, generates));
  call.input.tenant = visit.tenant;
  MISER_ASSIGN(api::Rendering rendering, service->apply_template(call.input));
  Json answer = {{"prompt", std::move(rendering.prompt)}};
  if (rendering.context) answer["context"] = wire::context_json(*rendering.context);
  return send_result(*visit.responder, answer);
}

Status Routes::purge(Visit& visit) {
  if (!responses_)
    return Error{ErrorKind::not_found, "the response cache is off; see --response-cache", "", "cache_off"};
  MISER_ASSIGN(const wire::PurgeCall call, wire::parse_purge(visit.request.body));
  if (call.model) MISER_TRY(catalog_.find(call.model));
  return send_result(*visit.responder, Json{{"purged", responses_->purge(visit.tenant, call.model, call.salt)}});
}

Status Routes::list_models(Visit& visit) { return send_result(*visit.responder, catalog_.list()); }

Status Routes::describe_model(Visit& visit) {
  return send_result(*visit.responder, catalog_.describe(visit.request.path.substr(kModelPrefix.size())));
}

Status Routes::metrics(Visit& visit) {
  const auto stored = responses_ ? responses_->size(base::Clock::now()) : policy::ResponseStore::Size();
  visit.responder->send(200, "text/plain; version=0.0.4; charset=utf-8",
                        ledger_.metrics().text(catalog_.loads(), stored));
  return {};
}

Status Routes::health(Visit& visit) {
  const Catalog::Health health = catalog_.health(ledger_.draining());
  send_json(*visit.responder, health.ok ? 200 : 503, health.report);
  return {};
}

Status Routes::liveness(Visit& visit) { return send_result(*visit.responder, Json{{"status", "ok"}}); }

Status Routes::diagnosis(Visit& visit) {
  const bool is_named = visit.route->path == kDiagnosisPrefix;
  MISER_ASSIGN(const api::Service* service, catalog_.find(is_named ? visit.request.path.substr(kDiagnosisPrefix.size())
                                                                   : ledger_.traffic().busiest_model()));
  Json report = ledger_.traffic().report(service->card().name);
  const api::Load load = service->load();
  report["load"] = {{"running", load.running},           {"waiting", load.waiting},
                    {"kv_pages", load.kv_pages},         {"kv_pages_used", load.kv_pages_used},
                    {"busy_ms", base::to_ms(load.busy)}, {"loaded", !load.unloaded}};
  return send_result(*visit.responder, report);
}

Status Routes::page(Visit& visit) {
  const PageFile file = page_file(visit.request.path).value_or(PageFile());
  visit.responder->add_header("Content-Security-Policy",
                              "default-src 'none'; script-src 'self'; style-src 'self'; "
                              "img-src data:; connect-src 'self'; frame-ancestors 'none'");
  visit.responder->add_header("Cache-Control", "no-cache");
  visit.responder->send(200, file.type, file.text);
  return {};
}

}  // namespace miser::server
