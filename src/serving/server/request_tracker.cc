#include "serving/server/request_tracker.h"

#include <algorithm>
#include <cmath>

#include "core/base/json.h"
#include "core/base/log.h"
#include "core/base/redaction.h"
#include "serving/server/respond.h"
#include "serving/wire/openai/error.h"
#include "serving/wire/openai/request.h"
#include "serving/wire/reply_writer.h"

namespace miser::server {
namespace {

// A message may end by quoting the wrong value. Unless that is a number, a role or a type, it may be the user's own
// text.
std::string without_prompt(const Error& error) {
  constexpr size_t kLongestMessage = 1000;
  if (error.quoted_bytes > 0) {
    const size_t own = error.message.size() - std::min(error.quoted_bytes, error.message.size());
    return (error.message.substr(0, own) + base::common_start(error.message.substr(own))).substr(0, kLongestMessage);
  }
  size_t end = kLongestMessage;
  if (!error.field.ends_with(".role") && !error.field.ends_with(".type")) {
    for (const char* quote : {", not \"", ", not [", ", not {"}) end = std::min(end, error.message.find(quote));
  }
  return error.message.substr(0, end);
}

std::string request_line(const RequestInfo& info, const RequestResult& ending) {
  const std::chrono::duration<double> since_epoch =
      std::chrono::system_clock::now().time_since_epoch() - (base::Clock::now() - info.received);
  Json line = {{"received", std::round(since_epoch.count() * 1000) / 1000},
               {"route", info.route},
               {"model", base::text_or_null(info.model)},
               {"tenant", info.tenant},
               {"tier", wire::tier_name(info.tier)},
               {"outcome", ending.name()},
               {"total_ms", std::round(base::to_ms(ending.at - info.received) * 1000) / 1000}};
  if (const std::optional<Error>& error = ending.error) {
    line["status"] = ending.status.value_or(wire::http_status(*error));
    line["code"] = base::text_or_null(error->code);
    line["param"] = base::text_or_null(error->field);
    line["message"] = without_prompt(*error);
  }
  if (ending.finished && !ending.finished->warnings.empty()) line["warnings"] = ending.finished->warnings;
  if (ending.finished && ending.finished->served_by) line["served_by"] = ending.finished->served_by->text();
  if (ending.finished) line.update(Json::parse(wire::timings_text(*ending.finished, ending.at)));
  return base::to_text(line);
}

}  // namespace

RequestLog::~RequestLog() {
  for (int waiting = waiting_; waiting > 0; waiting = waiting_) waiting_.wait(waiting);
}

void RequestLog::add(RequestInfo info, RequestResult ending) {
  if (waiting_ >= kMostWaiting) {
    ++dropped_;
    return;
  }
  ++waiting_;
  writer_.post([this, info = std::move(info), ending = std::move(ending)] {
    if (const int64_t dropped = dropped_.exchange(0))
      base::log("{} requests are missing from the log, which was not read", dropped);
    base::log_line(request_line(info, ending));
    if (--waiting_ == 0) waiting_.notify_all();
  });
}

RequestTracker::RequestTracker(std::shared_ptr<Recording> recording, bool log_requests, std::unique_ptr<Tracer> tracer,
                               Diagnose diagnose, run::Slo slo, std::shared_ptr<policy::Valkey> valkey)
    : recording_(std::move(recording)),
      tracer_(std::move(tracer)),
      traffic_(std::move(diagnose), std::move(slo)),
      limits_(std::move(valkey)) {
  if (log_requests) log_.emplace();
}

Result<RequestObserver> RequestTracker::open(RequestInfo& info, Recording::Request replay) {
  {
    const std::lock_guard lock(mutex_);
    if (draining_) return shutting_down();
    ++open_;
  }
  const std::shared_ptr<RequestTracker> held_open(this, std::mem_fn(&RequestTracker::close));
  if (info.account) {
    MISER_ASSIGN(const int64_t reserved, limits_.admit(*info.account, info.demand, base::Clock::now()));
    if (info.counts_tokens())
      info.meter = std::make_shared<policy::TokenMeter>(limits_, info.account, info.demand, reserved);
  }
  return RequestObserver{[this, model = info.model](base::Duration gap) { metrics_.add_gap(model, gap); },
                         [held_open, info, replay = std::move(replay)](const RequestResult& ending) mutable {
                           if (info.meter) info.meter->settle(ending.finished, ending.error);
                           held_open->record(info, ending);
                           if (!replay.body.empty()) held_open->recording_->add(std::move(replay), ending);
                         }};
}

void RequestTracker::record(const RequestInfo& info, const RequestResult& ending) {
  metrics_.add(info, ending);
  traffic_.add(info, ending);
  if (tracer_) tracer_->add(info, ending);
  if (log_) log_->add(info, ending);
  if (listener_) listener_(info, ending);
}

void RequestTracker::close() {
  const std::lock_guard lock(mutex_);
  if (--open_ == 0) closed_.notify_all();
}

int RequestTracker::drain(base::Duration patience) {
  std::unique_lock lock(mutex_);
  draining_ = true;
  closed_.wait_for(lock, patience, [this] { return open_ == 0; });
  return open_;
}

bool RequestTracker::draining() const {
  const std::lock_guard lock(mutex_);
  return draining_;
}

}  // namespace miser::server
