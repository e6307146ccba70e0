#include "serving/server/traffic.h"

#include <algorithm>

#include "core/run/summary_json.h"
#include "serving/wire/openai/error.h"

namespace miser::server {
namespace {

size_t pieces_of(const RequestResult& ending) { return ending.pieces ? ending.pieces->size() : 0; }

run::Outcome outcome_of(const RequestResult& ending) {
  if (!ending.error) return ending.finished ? run::Outcome::ok : run::Outcome::cancelled;
  if (ending.error->kind == ErrorKind::timeout) return run::Outcome::timeout;
  const bool is_refused = ending.error->kind == ErrorKind::overloaded || ending.error->kind == ErrorKind::unavailable;
  return is_refused ? run::Outcome::refused : run::Outcome::http;
}

}  // namespace

run::Record record_of(const RequestInfo& info, const RequestResult& ending, base::TimePoint origin) {
  const auto at = [origin](base::TimePoint moment) { return base::to_ms(moment - origin); };
  run::Record record = {.planned = at(info.received),
                        .sent = at(info.received),
                        .ended = at(ending.at),
                        .outcome = outcome_of(ending),
                        .prompt = info.prompt};
  // An error's message may quote its request.
  if (ending.error) record.error = record.error_code = ending.error->code.empty() ? ending.name() : ending.error->code;
  if (ending.error) record.status = ending.status.value_or(wire::http_status(*ending.error));
  for (size_t i = 0; i < pieces_of(ending); ++i) record.chunks.push_back({at((*ending.pieces)[i])});
  if (!ending.finished) return record;
  const api::Usage& usage = ending.finished->usage;
  const api::Timeline& times = ending.finished->timeline;
  // A result without text, such as an embedding, is its own answer. A reply that ended while reasoning has none.
  if (record.chunks.empty()) record.first_answer = record.chunks.emplace_back(run::Chunk{at(times.first_token)}).at;
  if (ending.first_answer) record.first_answer = at(*ending.first_answer);
  record.tokens = {.prompt = usage.prompt_tokens, .cached = usage.cached_tokens, .output = ending.output_tokens};
  record.prompt.repeated = record.prompt.total() * usage.cached_tokens / std::max(usage.prompt_tokens, 1);
  record.server = {.queue = base::to_ms(times.scheduled - times.tokenized),
                   .prefill = base::to_ms(times.first_token - times.scheduled),
                   .decode = base::to_ms(times.last_token - times.first_token),
                   .total = record.ended - record.sent};
  // Without a context policy, the time before the queue stays unstated: it may be a wait for a worker or a model's
  // load.
  if (const auto& context = ending.finished->context) {
    record.server.stages.push_back(
        {context->documents_kept.empty() ? "context" : "rerank", base::to_ms(times.tokenized - times.received)});
  }
  if (const auto& by = ending.finished->served_by) record.served_by = by->text();
  if (!ending.finished->remote) return record;
  const auto queue = ending.finished->queue();
  const auto prefill = ending.finished->prefill();
  record.server.queue = queue ? run::Ms(base::to_ms(*queue)) : std::nullopt;
  record.server.prefill = prefill ? run::Ms(base::to_ms(*prefill)) : std::nullopt;
  record.server.total.reset();
  if (queue && prefill)
    record.server.total =
        base::to_ms(times.tokenized - times.received + *queue + *prefill + (ending.at - times.first_token));
  return record;
}

// Keeps at most the usual amount over `divisor`.
void Traffic::forget_old(Recent& recent, base::TimePoint now, size_t divisor) {
  auto& requests = recent.requests;
  while (!requests.empty() &&
         (requests.size() > kMostRequests / divisor || now - requests.front().second.at > kWindow ||
          (recent.pieces > kMostPieces / divisor && (requests.size() > 1 || divisor > 1)))) {
    const size_t pieces = pieces_of(requests.front().second);
    recent.pieces -= pieces;
    pieces_ -= pieces;
    requests.pop_front();
    --requests_;
  }
}

// Trims to three quarters of the bound, so that this runs rarely.
void Traffic::bound_total(base::TimePoint now) {
  const auto is_over = [this](size_t multiple) {
    return requests_ > multiple * kMostRequests || pieces_ > multiple * kMostPieces;
  };
  if (!is_over(kTotalMultiple)) return;
  for (size_t divisor = 1; is_over(kTotalMultiple / 4 * 3); divisor *= 2) {
    for (auto& [key, recent] : recent_) forget_old(recent, now, divisor);
  }
  std::erase_if(recent_, [](const auto& entry) { return entry.second.requests.empty(); });
}

void Traffic::add(const RequestInfo& info, const RequestResult& ending) {
  if (info.model.empty() || info.only_prefills || ending.outcome == RequestResult::Outcome::invalid) return;
  const std::lock_guard lock(mutex_);
  Recent& recent = recent_[{info.tenant, info.model}];
  recent.requests.emplace_back(info, ending);
  recent.pieces += pieces_of(ending);
  pieces_ += pieces_of(ending);
  ++requests_;
  forget_old(recent, ending.at);
  bound_total(ending.at);
}

std::optional<std::string> Traffic::busiest_model(int tenant,
                                                  const std::function<bool(const std::string&)>& is_served) const {
  const base::TimePoint since = base::Clock::now() - kWindow;
  const std::lock_guard lock(mutex_);
  std::optional<std::string> busiest;
  int64_t most = -1;
  for (auto entry = recent_.lower_bound({tenant, ""}); entry != recent_.end() && entry->first.first == tenant;
       ++entry) {
    const std::string& model = entry->first.second;
    const Recent& recent = entry->second;
    const int64_t count =
        std::ranges::count_if(recent.requests, [since](const auto& request) { return request.second.at > since; });
    if (count <= most || !is_served(model)) continue;
    busiest = model;
    most = count;
  }
  return busiest;
}

run::Run Traffic::run_of(const Key& key) {
  std::unique_lock lock(mutex_);
  decltype(Recent::requests) requests;
  if (const auto found = recent_.find(key); found != recent_.end()) {
    forget_old(found->second, base::Clock::now());
    requests = found->second.requests;
  }
  lock.unlock();

  run::Run run = {.endpoint = {.model = key.second, .server = "miser"}, .slo = slo_.text()};
  std::ranges::sort(requests, {}, [](const auto& request) { return request.first.received; });
  for (const auto& [info, ending] : requests) {
    run.requests.push_back(record_of(info, ending, requests.front().first.received));
    run.requests.back().conversation = static_cast<int>(run.requests.size()) - 1;
    if (!ending.finished || !ending.finished->remote || api::was_reused(ending.finished->cache)) continue;
    run.endpoint.round_trips_ms.push_back(base::to_ms(ending.finished->remote->round_trip));
  }
  run.phases.push_back({.sending_end = run.requests.empty() ? 0 : run.requests.back().planned});
  return run;
}

Json Traffic::report(int tenant, const api::ModelCard& card) {
  const std::string& model = card.name;
  const Key key(tenant, model);
  {
    const std::lock_guard lock(reporting_);
    const base::TimePoint stale = base::Clock::now() - std::chrono::seconds(1);
    std::erase_if(reports_, [stale](const auto& entry) { return entry.second.made < stale; });
    if (const auto found = reports_.find(key); found != reports_.end()) return found->second.json;
  }
  run::Run run = run_of(key);
  run.endpoint.api = card.tensors ? "tensors" : "chat";
  if (card.remote && card.remote->server != "local") run.endpoint.upstream = card.remote->server;
  Json json = {{"cause", "none"},
               {"headline", fmt::format("No request has ended in the last {} minutes.", kWindow.count())},
               {"target_met", nullptr},
               {"evidence", Json::array()},
               {"actions", Json::array()}};
  if (!run.requests.empty() && diagnose_) json = diagnose_(run, slo_);
  json.update({{"model", model},
               {"slo", slo_.text()},
               {"requests", run.requests.size()},
               {"summary", run.requests.empty() ? Json() : run::to_json(run::summarize(run))}});
  const std::lock_guard lock(reporting_);
  reports_[key] = {base::Clock::now(), json};
  return json;
}

}  // namespace miser::server
