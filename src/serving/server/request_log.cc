#include "serving/server/request_log.h"

#include <cmath>

#include "core/base/json.h"
#include "core/base/log.h"
#include "serving/wire/openai_request.h"
#include "serving/wire/timings.h"

namespace miser::server {

std::string request_line(const Label& label, const Ending& ending) {
  const std::chrono::duration<double> since_epoch =
      std::chrono::system_clock::now().time_since_epoch() - (base::Clock::now() - label.received);
  Json line = {{"received", std::round(since_epoch.count() * 1000) / 1000},
               {"route", label.route},
               {"model", base::text_or_null(label.model)},
               {"tenant", label.tenant},
               {"tier", wire::tier_name(label.tier)},
               {"outcome", ending.name()},
               {"total_ms", std::round(base::to_ms(ending.at - label.received) * 1000) / 1000}};
  if (ending.error) line["code"] = base::text_or_null(ending.error->code);
  if (ending.finished && ending.finished->served_by) line["served_by"] = ending.finished->served_by->text();
  if (ending.finished) line.update(Json::parse(wire::timings_text(*ending.finished, ending.at)));
  return base::to_text(line);
}

RequestLog::~RequestLog() {
  for (int waiting = waiting_; waiting > 0; waiting = waiting_) waiting_.wait(waiting);
}

void RequestLog::add(Label label, Ending ending) {
  if (waiting_ >= kMostWaiting) {
    ++dropped_;
    return;
  }
  ++waiting_;
  writer_.post([this, label = std::move(label), ending = std::move(ending)] {
    if (const int64_t dropped = dropped_.exchange(0))
      base::log("{} requests are missing from the log, which was not read", dropped);
    base::log_line(request_line(label, ending));
    if (--waiting_ == 0) waiting_.notify_all();
  });
}

}  // namespace miser::server
