#include "serving/server/routes.h"

#include "core/base/log.h"
#include "serving/server/label.h"
#include "serving/server/page.h"
#include "serving/wire/cache_fields.h"
#include "serving/wire/context_fields.h"
#include "serving/wire/text_calls.h"

namespace miser::server {
namespace {

constexpr std::string_view kModelPrefix = "/v1/models/";
constexpr std::string_view kInferRoute = "/v2/models/NAME/infer";
constexpr std::string_view kReadyRoute = "/v2/models/NAME/ready";
constexpr std::string_view kDiagnosisPrefix = "/miser/diagnosis/";

ErrorShape error_shape(std::string_view path) {
  if (path.starts_with("/v2")) return ErrorShape::plain;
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
  MISER_ASSIGN(const Catalog::Model service, catalog.find(call->model));
  auto result = ((*service).*method)(call->input);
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
  std::string_view operation;  // as traces name it
};

template <auto Kind>
Status Routes::infer(Visit& visit) {
  Label label = label_of(visit.request, visit.route->path, visit.route->operation, visit.account);
  Status status = submit(Kind, visit, label);
  if (!status.ok()) ledger_.turn_away(label, status.error());
  return status;
}

template <Status (Routes::*Local)(Routes::Visit&)>
Status Routes::read_text(Visit& visit) {
  Label label = label_of(visit.request, visit.route->path, "", visit.account);
  MISER_ASSIGN(const bool relayed, relay(visit, label, [](const api::ModelCard& card) { return !card.tensors; }));
  return relayed ? Status() : (this->*Local)(visit);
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
      {"POST", "/v1/messages/count_tokens", Thread::worker, &Routes::read_text<&Routes::count_tokens>},
      {"POST", "/v1/embeddings", Thread::by_size, &Routes::infer<EncodingRoute::embeddings>, true, "embeddings"},
      {"POST", "/v1/rerank", Thread::by_size, &Routes::infer<EncodingRoute::rerank>, true, "rerank"},
      {"POST", "/v1/classify", Thread::by_size, &Routes::infer<EncodingRoute::classify>, true, "classify"},
      {"POST", kInferRoute, Thread::by_size, &Routes::infer<Tensors{}>, true, "infer"},
      {"GET", kReadyRoute, Thread::io, &Routes::tensor_readiness},
      {"GET", kTensorPrefix, Thread::io, &Routes::tensor_metadata},
      {"GET", "/v2", Thread::io, &Routes::tensor_server},
      {"GET", "/v2/health/ready", Thread::io, &Routes::health, false},
      {"GET", "/v2/health/live", Thread::io, &Routes::liveness, false},
      {"GET", "/v1/models", Thread::io, &Routes::list_models},
      {"GET", kModelPrefix, Thread::io, &Routes::describe_model},
      {"POST", "/tokenize", Thread::worker, &Routes::read_text<&Routes::tokenize>},
      {"POST", "/detokenize", Thread::worker, &Routes::read_text<&Routes::detokenize>},
      {"POST", "/apply-template", Thread::worker, &Routes::read_text<&Routes::apply_template>},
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
  if (path.starts_with(kTensorPrefix))
    path = path.ends_with("/infer") ? kInferRoute : path.ends_with("/ready") ? kReadyRoute : kTensorPrefix;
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
    const Result<Keys::Account> account = needs_key ? keys_.account_of(request) : nullptr;
    if (account.ok()) return run({std::move(request), responder, *account, route});
    ledger_.turn_away({.route = route->path, .received = request.received}, account.error());
    responder->add_header("WWW-Authenticate", "Bearer");
    return refuse(account.error(), 401);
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

Status Routes::count_tokens(Visit& visit) {
  MISER_ASSIGN(const wire::GenerationCall call,
               wire::parse_generation(wire::Endpoint::messages, visit.request.body, {}));
  MISER_ASSIGN(const Catalog::Model service, catalog_.find(call.model, can_generate));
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
  MISER_ASSIGN(const Catalog::Model service, catalog_.find(call.model, can_generate));
  call.input.tenant = visit.account ? visit.account->tenant : 0;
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
  const int64_t own = responses_->purge(visit.account ? visit.account->tenant : 0, call.model, call.salt);
  const Result<int64_t> shared =
      shared_responses_ ? shared_responses_->purge(visit.account ? visit.account->id : "", call.model, call.salt) : 0;
  if (!shared.ok()) return shared.error().within("the purge is not complete");
  return send_result(*visit.responder, Json{{"purged", own + *shared}});
}

Status Routes::list_models(Visit& visit) { return send_result(*visit.responder, catalog_.list()); }

Status Routes::describe_model(Visit& visit) {
  return send_result(*visit.responder, catalog_.describe(visit.request.path.substr(kModelPrefix.size())));
}

Status Routes::metrics(Visit& visit) {
  const auto stored = responses_ ? responses_->size(base::Clock::now()) : policy::ResponseStore::Size();
  visit.responder->send(
      200, "text/plain; version=0.0.4; charset=utf-8",
      ledger_.metrics().text(catalog_.loads(), stored, valkey_ ? std::optional(valkey_->up()) : std::nullopt));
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
  MISER_ASSIGN(const Catalog::Model service, catalog_.find(is_named ? visit.request.path.substr(kDiagnosisPrefix.size())
                                                                    : ledger_.traffic().busiest_model()));
  Json report = ledger_.traffic().report(service->card().name, service->card().tensors ? "tensors" : "chat");
  const api::Load load = service->load();
  report["load"] = {{"running", load.running},           {"waiting", load.waiting},
                    {"kv_pages", load.kv_pages},         {"kv_pages_used", load.kv_pages_used},
                    {"busy_ms", base::to_ms(load.busy)}, {"loaded", !load.unloaded}};
  if (service->card().remote) report["workers"] = Json::array();
  for (const api::WorkerLoad& worker : load.workers) {
    report["workers"].push_back({{"name", worker.name},
                                 {"region", worker.region},
                                 {"up", worker.up},
                                 {"open", worker.open},
                                 {"round_trip_ms", base::to_ms(worker.round_trip)},
                                 {"requests", worker.requests},
                                 {"failures", worker.failures}});
  }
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
