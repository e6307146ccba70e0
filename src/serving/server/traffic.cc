#include "serving/server/traffic.h"

#include <algorithm>

#include "core/run/summary_json.h"

namespace miser::server {
namespace {

size_t pieces_of(const Ending& ending) { return ending.pieces ? ending.pieces->size() : 0; }

run::Outcome outcome_of(const Ending& ending) {
  if (!ending.error) return ending.finished ? run::Outcome::ok : run::Outcome::cancelled;
  if (ending.error->kind == ErrorKind::timeout) return run::Outcome::timeout;
  const bool is_refused = ending.error->kind == ErrorKind::overloaded || ending.error->kind == ErrorKind::unavailable;
  return is_refused ? run::Outcome::refused : run::Outcome::http;
}

run::Record record_of(const Label& label, const Ending& ending, base::TimePoint origin) {
  const auto at = [origin](base::TimePoint moment) { return base::to_ms(moment - origin); };
  run::Record record = {.planned = at(label.received),
                        .sent = at(label.received),
                        .ended = at(ending.at),
                        .outcome = outcome_of(ending),
                        .prompt = label.prompt};
  // An error's message may quote its request.
  if (ending.error) record.error = record.error_code = ending.error->code.empty() ? ending.name() : ending.error->code;
  for (size_t i = 0; i < pieces_of(ending); ++i) record.chunks.push_back({at((*ending.pieces)[i])});
  if (!ending.finished) return record;
  const api::Usage& usage = ending.finished->usage;
  const api::Timeline& times = ending.finished->timeline;
  if (record.chunks.empty()) record.chunks.push_back({at(times.first_token)});
  record.first_answer = ending.first_answer ? at(*ending.first_answer) : record.chunks.back().at;
  record.tokens = {.prompt = usage.prompt_tokens, .cached = usage.cached_tokens, .output = ending.output_tokens};
  record.prompt.repeated = record.prompt.total() * usage.cached_tokens / std::max(usage.prompt_tokens, 1);
  record.server = {.queue = base::to_ms(times.scheduled - times.received),
                   .prefill = base::to_ms(times.first_token - times.scheduled),
                   .decode = base::to_ms(times.last_token - times.first_token),
                   .total = record.ended - record.sent};
  if (const auto& by = ending.finished->served_by) record.served_by = by->text();
  if (!ending.finished->remote) return record;
  const auto queue = ending.finished->queue();
  const auto prefill = ending.finished->prefill();
  record.server.queue = queue ? run::Ms(base::to_ms(*queue + (times.tokenized - times.received))) : std::nullopt;
  record.server.prefill = prefill ? run::Ms(base::to_ms(*prefill)) : std::nullopt;
  record.server.total.reset();
  if (queue && prefill)
    record.server.total =
        base::to_ms(times.tokenized - times.received + *queue + *prefill + (ending.at - times.first_token));
  return record;
}

}  // namespace

void Traffic::forget_old(Recent& recent, base::TimePoint now) {
  auto& requests = recent.requests;
  while (!requests.empty() && (requests.size() > kMostRequests || now - requests.front().second.at > kWindow ||
                               (recent.pieces > kMostPieces && requests.size() > 1))) {
    recent.pieces -= pieces_of(requests.front().second);
    requests.pop_front();
  }
}

void Traffic::add(const Label& label, const Ending& ending) {
  if (label.model.empty() || ending.outcome == Ending::Outcome::invalid) return;
  const std::lock_guard lock(mutex_);
  Recent& recent = recent_[label.model];
  recent.requests.emplace_back(label, ending);
  recent.pieces += pieces_of(ending);
  forget_old(recent, ending.at);
}

std::optional<std::string> Traffic::busiest_model(const std::function<bool(const std::string&)>& is_served) const {
  const base::TimePoint since = base::Clock::now() - kWindow;
  const std::lock_guard lock(mutex_);
  std::optional<std::string> busiest;
  int64_t most = -1;
  for (const auto& [model, recent] : recent_) {
    const int64_t count =
        std::ranges::count_if(recent.requests, [since](const auto& request) { return request.second.at > since; });
    if (count <= most || !is_served(model)) continue;
    busiest = model;
    most = count;
  }
  return busiest;
}

run::Run Traffic::run_of(const std::string& model) {
  std::unique_lock lock(mutex_);
  forget_old(recent_[model], base::Clock::now());
  auto requests = recent_[model].requests;
  lock.unlock();

  run::Run run = {.endpoint = {.model = model, .server = "miser"}, .slo = slo_.text()};
  std::ranges::sort(requests, {}, [](const auto& request) { return request.first.received; });
  for (const auto& [label, ending] : requests) {
    run.requests.push_back(record_of(label, ending, requests.front().first.received));
    run.requests.back().conversation = static_cast<int>(run.requests.size()) - 1;
    if (!ending.finished || !ending.finished->remote || api::was_reused(ending.finished->cache)) continue;
    run.endpoint.round_trips_ms.push_back(base::to_ms(ending.finished->remote->round_trip));
  }
  run.phases.push_back({.sending_end = run.requests.empty() ? 0 : run.requests.back().planned});
  return run;
}

Json Traffic::report(const std::string& model, std::string_view api) {
  const std::lock_guard lock(reporting_);
  Report& report = reports_[model];
  if (!report.json.is_null() && base::Clock::now() - report.made < std::chrono::seconds(1)) return report.json;
  run::Run run = run_of(model);
  run.endpoint.api = api;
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
  report = {base::Clock::now(), json};
  return json;
}

}  // namespace miser::server
