#include "serving/upstream/keeper.h"

#include <algorithm>

#include "core/base/log.h"

namespace miser::upstream {
namespace {

constexpr int kListEvery = 15;      // checks
constexpr int kHostedPatience = 5;  // intervals between the checks of a healthy API that is not ours
constexpr int kMostSilences = 2;
constexpr size_t kRoundTripsKept = 5;
constexpr size_t kMostListBytes = size_t{16} << 20;

std::string word_at(const Json& object, std::string_view key) {
  const Json* value = base::member(object, key);
  return value != nullptr && value->is_string() ? value->get<std::string>() : "";
}

}  // namespace

// SGLang's /health runs its model, and other servers may have none.
void Keeper::check() {
  using Kind = wire::UpstreamDialect::Kind;
  const Kind kind = worker_->dialect.kind;
  const bool has_health = kind != Kind::other && kind != Kind::sglang;
  const bool is_full_round = checks_ % kListEvery == 0;
  const bool is_list = !has_health || (is_full_round && worker_->healthy);
  net::AsyncHttp::Request get = worker_->request(is_list ? "/v1/models" : "/health", link_.options);
  get.timeout = link_.options.connect_timeout + link_.options.health_interval;
  const auto body = std::make_shared<std::string>();
  link_.http->send(
      get,
      [body](const net::ReplyHead& /*head*/, std::string_view piece, base::TimePoint /*read_at*/) {
        if (body->size() < kMostListBytes) *body += piece;
      },
      [weak = weak_from_this(), body, is_list](const net::AsyncHttp::Ending& ending) {
        if (const auto self = weak.lock()) self->take(ending, *body, is_list);
      });
  // Requests at the same moment cannot share a connection.
  for (int more = 1; is_full_round && worker_->healthy && more < link_.options.warm_connections; ++more) {
    link_.http->send(get, [](auto&&...) {}, [](auto&&...) {});
  }
}

void Keeper::take(const net::AsyncHttp::Ending& ending, const std::string& body, bool is_list) {
  const bool was_healthy = worker_->healthy;
  judge(ending);
  const int status = ending.head.status;
  if ((status == 401 || status == 403) && !std::exchange(told_of_key_, true)) {
    base::log("the upstream {} answers {} to its list of models; see key-env and key-file", worker_->name, status);
  }
  const bool changed = is_list && status == 200 && read_models(body);
  const bool is_first = ++checks_ == 1;
  if (worker_->healthy && !was_healthy && !is_list) checks_ = kListEvery;  // it may have come back with other models
  const bool is_hosted = worker_->spec.url.scheme == "https" && !worker_->dialect.self_hosted();
  link_.loop.at(ending.ended + link_.options.health_interval * (is_hosted && worker_->healthy ? kHostedPatience : 1),
                [weak = weak_from_this()] {
                  if (const auto self = weak.lock()) self->check();
                });
  if (changed || is_first) on_news_();
}

void Keeper::judge(const net::AsyncHttp::Ending& ending) {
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
  // The least of a few, since a busy server answers late.
  round_trips_.push_back(*ending.answered - *ending.connected);
  if (round_trips_.size() > kRoundTripsKept) round_trips_.pop_front();
  worker_->round_trip = std::ranges::min(round_trips_);
}

bool Keeper::read_models(const std::string& body) {
  const Result<Json> list = base::parse_json(body);
  const Json* cards = !list.ok() ? nullptr : list->is_array() ? &*list : base::member(*list, "data");
  if (cards == nullptr || !cards->is_array() || cards->empty()) return false;
  std::vector<Listed> models;
  for (const Json& card : *cards) {
    const Json* context = base::member(card, "max_model_len");
    const bool has_context = context != nullptr && context->is_number_integer() && *context > 0 && *context < 1 << 30;
    Listed model = {word_at(card, "id"), has_context ? context->get<int>() : 0, word_at(card, "task")};
    if (!model.id.empty() && model.task != "tensors") models.push_back(std::move(model));
  }
  const auto kind = wire::UpstreamDialect::kind_of(word_at(cards->front(), "owned_by"));
  const bool is_same = std::exchange(worker_->dialect.kind, kind) == kind && models == worker_->models;
  worker_->models = std::move(models);
  return !is_same;
}

}  // namespace miser::upstream
