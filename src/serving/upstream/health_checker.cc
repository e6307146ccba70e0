#include "serving/upstream/health_checker.h"

#include <algorithm>
#include <cmath>
#include <ctime>

#include "core/base/hash.h"
#include "core/base/log.h"
#include "serving/wire/client/ollama.h"
#include "serving/wire/loose_json.h"

namespace miser::upstream {
namespace {

constexpr int kListEvery = 15;       // checks
constexpr int kHostedIntervals = 5;  // intervals between the checks of a healthy API that is not ours
constexpr int kMostSilences = 2;
constexpr size_t kRoundTripsKept = 5;
constexpr size_t kMostListBytes = size_t{16} << 20;

// Ollama's `created` is when the model was last changed. Other self-hosted servers give their start or the present, as
// do some hosted APIs.
bool dates_model(const Json& created, const wire::Provider& provider) {
  constexpr double kClockError = 600;  // seconds
  if (provider.name == "ollama") return true;
  return !provider.self_hosted() && created.is_number() &&
         std::abs(created.get<double>() - static_cast<double>(std::time(nullptr))) > kClockError;
}

std::string details_of(const Json& card, const wire::Provider& provider) {
  std::string details;
  if (!card.is_object()) return details;
  for (const auto& [key, value] : card.get_ref<const Json::object_t&>()) {
    const bool is_lasting = key == "created" ? dates_model(value, provider)
                                             : !wire::loose::is_among(key, "permission status state pricing");
    if (is_lasting) details += key + base::to_text(value);
  }
  return base::stable_hash(details);
}

// Nothing that llama-server shows tells of its weights. Its media marker is random for each process, and so tells of a
// restart, however quick.
std::string props_hash(const Json& props) {
  std::string text;
  for (const char* key : {"model_path", "chat_template", "media_marker"}) text += wire::loose::text_at(props, key);
  return base::stable_hash(text);
}

}  // namespace

// SGLang's /health runs its model, and other servers may have none.
void HealthChecker::check() {
  const bool has_health = worker_->provider->has(wire::Provider::kHealthRoute);
  const bool is_full_round = checks_ % kListEvery == 0;
  const bool is_list = !has_health || (is_full_round && worker_->healthy);
  const std::string_view route = is_list ? "/v1/models" : "/health";
  ask(route);
  // Requests at the same moment cannot share a connection.
  for (int more = 1; is_full_round && worker_->healthy && more < state_.options.warm_connections; ++more) {
    fetch(route, [](auto&&...) {});
  }
}

void HealthChecker::ask(std::string_view route) {
  fetch(route, [this, is_list = route != "/health"](const net::AsyncHttp::Ending& ending, const std::string& body) {
    take(ending, body, is_list);
  });
}

void HealthChecker::fetch(std::string_view route, OnPage on_page) {
  net::AsyncHttp::Request get = worker_->request(route, state_.options);
  get.timeout = state_.options.connect_timeout + state_.options.health_interval;
  const auto body = std::make_shared<std::string>();
  state_.http->send(
      std::move(get),
      [body](const net::ReplyHead& /*head*/, std::string_view piece, base::TimePoint /*read_at*/) {
        if (body->size() < kMostListBytes) *body += piece;
      },
      [weak = weak_from_this(), body, on_page = std::move(on_page)](const net::AsyncHttp::Ending& ending) {
        if (const auto self = weak.lock()) on_page(ending, *body);
      });
}

void HealthChecker::take(const net::AsyncHttp::Ending& ending, const std::string& body, bool is_list) {
  const bool was_healthy = worker_->healthy;
  update_health(ending);
  const int status = ending.head.status;
  if ((status == 401 || status == 403) && !std::exchange(told_of_key_, true)) {
    base::log("the upstream {} answers {} to its list of models; see key-env and key-file", worker_->name, status);
  }
  const bool was_known = is_known_;
  is_known_ |= status >= 200 && status < 500 && status != 401 && status != 403 && status != 429;
  // A server that has been down may have another template under the same name.
  if (!worker_->healthy) is_stale_ = true;
  bool changed = is_list && status == 200 && read_models(body);
  if (is_list && status == 200) changed |= std::exchange(is_stale_, false);
  changed |= is_known_ != was_known && checks_ > 0;
  // A server that has only Ollama's own routes lists no models, but still has a version to ask for.
  changed |= is_list && status == 404 && !was_known && worker_->provider->name == "ollama";
  const bool is_back = !was_healthy;  // perhaps with other models
  const std::string_view name = worker_->provider->name;
  if (!is_list && worker_->healthy && silences_ == 0 && (is_back || state_.options.watch_models))
    return ask("/v1/models");
  const bool may_be_ollama = name.empty() || name == "ollama";
  // Requests keep to Ollama's own routes while its version is asked for again.
  if (changed) worker_->traits &= may_be_ollama ? uint32_t{wire::Provider::kOllamaRoutes} : 0;
  const bool watches_props = name == "llama.cpp" && state_.options.watch_models && worker_->healthy && silences_ == 0;
  if (!watches_props && (!changed || !(may_be_ollama || name == "llama.cpp"))) return end_check(changed);
  // Ollama's list may not tell, since its models are owned by whoever published them. llama-server leaves out the tools
  // that its template has no place for, and says so only here.
  fetch(may_be_ollama ? "/api/version" : "/props",
        [this, changed](const net::AsyncHttp::Ending& answer, const std::string& page) {
          if (!changed && answer.head.status != 200) return end_check(false);
          const std::string details = worker_->details;
          const Result<Json> parsed = base::parse_json(answer.head.status == 200 ? page : "");
          const Json document = parsed.ok() ? *parsed : Json();
          is_ollama_ = worker_->provider->name.empty() && wire::is_ollama_version(document);
          if (is_ollama_) worker_->provider = &wire::provider_named("ollama");
          if (worker_->provider->name == "ollama" && (answer.head.status == 0 || answer.head.status >= 500)) {
            is_stale_ = true;  // so the next check asks again
          } else {
            worker_->traits = worker_->provider->name == "ollama" && wire::has_ollama_routes(document)
                                  ? uint32_t{wire::Provider::kOllamaRoutes}
                                  : 0;
          }
          if (wire::loose::at(wire::loose::at(document, "chat_template_caps"), "supports_tools") == false)
            worker_->traits = wire::Provider::kNoTools;
          if (worker_->provider->name == "llama.cpp" && document.is_object()) worker_->details = props_hash(document);
          end_check(changed || worker_->details != details);
        });
}

void HealthChecker::end_check(bool changed) {
  const bool is_first = ++checks_ == 1;
  const bool is_hosted = worker_->spec.url.scheme == "https" && !worker_->provider->self_hosted();
  state_.loop->at(
      base::Clock::now() + state_.options.health_interval * (is_hosted && worker_->healthy ? kHostedIntervals : 1),
      [weak = weak_from_this()] {
        if (const auto self = weak.lock()) self->check();
      });
  if (changed || is_first) on_change_();
}

void HealthChecker::update_health(const net::AsyncHttp::Ending& ending) {
  using Kind = net::AsyncHttp::Ending::Kind;
  if (ending.kind == Kind::timed_out || ending.kind == Kind::broken) {
    if (++silences_ < kMostSilences) return;
    worker_->went_down(ending.reason);
    for (const auto& tell : std::vector(worker_->on_silence.begin(), worker_->on_silence.end())) tell();
    return;
  }
  silences_ = 0;
  if (ending.kind != Kind::complete) return worker_->went_down(ending.reason);
  if (ending.head.status >= 500)
    return worker_->went_down(fmt::format("its health check has status {}", ending.head.status));
  worker_->came_up();
  if (!ending.connected || !ending.answered) return;
  // The round trip is the least of the last few, since a busy server answers late.
  round_trips_.push_back(*ending.answered - *ending.connected);
  if (round_trips_.size() > kRoundTripsKept) round_trips_.pop_front();
  worker_->round_trip = std::ranges::min(round_trips_);
}

bool HealthChecker::read_models(const std::string& body) {
  const Result<Json> list = base::parse_json(body);
  const Json* cards = !list.ok() ? nullptr : list->is_array() ? &*list : base::member(*list, "data");
  if (cards == nullptr || !cards->is_array() || cards->empty()) return false;
  const wire::Provider* provider = worker_->spec.provider;
  if (provider == nullptr) provider = &wire::provider_listing(*cards);
  const wire::Provider& author = provider->name.empty() && is_ollama_ ? wire::provider_named("ollama") : *provider;
  std::vector<ListedModel> models;
  for (const Json& card : *cards) {
    const Json* context = base::member(card, "max_model_len");
    const bool has_context = context != nullptr && context->is_number_integer() && *context > 0 && *context < 1 << 30;
    ListedModel model = {std::string(wire::loose::text_at(card, "id")), has_context ? context->get<int>() : 0,
                         std::string(wire::loose::text_at(card, "task")), details_of(card, author)};
    model.is_hashed = provider->name == "miser" && !wire::loose::text_at(card, "system_fingerprint").empty();
    model.drops_salt = wire::loose::at(wire::loose::at(card, "upstream"), "cache_salt") == false;
    if (!model.id.empty() && model.task != "tensors") models.push_back(std::move(model));
  }
  if (provider->name.empty() && is_ollama_ && models == worker_->models) return false;
  const bool is_same = std::exchange(worker_->provider, provider) == provider && models == worker_->models;
  worker_->models = std::move(models);
  return !is_same;
}

}  // namespace miser::upstream
