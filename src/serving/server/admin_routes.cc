// The routes about the server itself: its cache, models, health, figures and page.

#include <utility>

#include "serving/server/request_memory.h"
#include "serving/server/routes.h"
#include "serving/wire/policy_fields.h"

namespace miser::server {

Status Routes::purge(Incoming& incoming) {
  if (!responses_)
    return Error{ErrorKind::not_found, "the response cache is off; see --response-cache", "", "cache_off"};
  RequestMemory memory(memory_, incoming.tenant());
  MISER_ASSIGN(const wire::PurgeCall call,
               memory.read(RequestMemory::kPlain, [&] { return wire::parse_purge(incoming.request.body); }));
  if (call.model) MISER_TRY(catalog_.find(call.model));
  const int64_t own = responses_->purge(incoming.tenant(), call.model, call.salt);
  const Result<int64_t> shared =
      shared_responses_ ? shared_responses_->purge(incoming.account ? incoming.account->id : "", call.model, call.salt)
                        : 0;
  if (!shared.ok()) return shared.error().within("the purge is not complete");
  return send_result(*incoming.responder, Json{{"purged", own + *shared}});
}

Status Routes::list_models(Incoming& incoming) {
  // The page must not spend a key's limit on prefilling what is being typed.
  if (incoming.account && (incoming.account->requests || incoming.account->tokens))
    incoming.responder->add_header("x-miser-rate-limited", "true");
  return send_result(*incoming.responder, catalog_.list());
}

Status Routes::describe_model(Incoming& incoming) {
  return send_result(*incoming.responder, catalog_.describe(incoming.request.path.substr(kModelPrefix.size())));
}

Status Routes::metrics(Incoming& incoming) {
  MISER_ASSIGN(const Keys::MetricsView view, keys_.metrics_view(incoming.request));
  const Metrics::Stores stores = {responses_ ? responses_->size(base::Clock::now()) : policy::ResponseStore::Size(),
                                  valkey_ ? std::optional(valkey_->up()) : std::nullopt, memory_.get()};
  incoming.responder->send(200, "text/plain; version=0.0.4; charset=utf-8",
                           view == Keys::MetricsView::totals ? tracker_.metrics().text(catalog_.loads(), stores)
                                                             : Metrics::load_text(catalog_.loads()));
  return {};
}

Status Routes::health(Incoming& incoming) {
  const Catalog::Health health = catalog_.health(tracker_.draining());
  send_json(*incoming.responder, health.ok ? 200 : 503, health.report);
  return {};
}

Status Routes::liveness(Incoming& incoming) { return send_result(*incoming.responder, Json{{"status", "ok"}}); }

Status Routes::diagnosis(Incoming& incoming) {
  const int tenant = incoming.tenant();
  const bool is_named = incoming.route->path == kDiagnosisPrefix;
  const auto is_served = [this](const std::string& name) { return catalog_.find(name).ok(); };
  MISER_ASSIGN(const Catalog::Model service,
               catalog_.find(is_named ? incoming.request.path.substr(kDiagnosisPrefix.size())
                                      : tracker_.traffic().busiest_model(tenant, is_served)));
  Json report = tracker_.traffic().report(tenant, service->card());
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
                                 {"round_trip_ms", base::to_ms(worker.round_trip)}});
    // These count the requests of all keys.
    if (!incoming.account)
      report["workers"].back().update({{"requests", worker.requests}, {"failures", worker.failures}});
  }
  return send_result(*incoming.responder, report);
}

Status Routes::page(Incoming& incoming) {
  const PageFile file = page_file(incoming.request.path).value_or(PageFile());
  incoming.responder->add_header("Content-Security-Policy",
                                 "default-src 'none'; script-src 'self'; style-src 'self'; "
                                 "img-src data:; connect-src 'self'; frame-ancestors 'none'");
  incoming.responder->add_header("Cache-Control", "no-cache");
  incoming.responder->send(200, file.type, file.text);
  return {};
}

std::optional<PageFile> page_file(std::string_view path) {
  static constexpr std::pair<std::string_view, std::string_view> kFiles[] = {
#include "page_files.inc"
  };
  constexpr std::string_view kFolder = "/page/";
  if (path == "/" || path == "//") return PageFile{"text/html; charset=utf-8", kFiles[0].second};
  for (const auto& [name, text] : kFiles) {
    if (!path.starts_with(kFolder) || path.substr(kFolder.size()) != name || name.ends_with(".html")) continue;
    return PageFile{name.ends_with(".css") ? "text/css; charset=utf-8" : "text/javascript; charset=utf-8", text};
  }
  return std::nullopt;
}

}  // namespace miser::server
