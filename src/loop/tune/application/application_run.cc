#include "loop/tune/application/application_run.h"

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <string>
#include <utility>

#include "core/run/timing.h"
#include "loop/tune/application/model_times.h"

namespace miser::tune {
namespace {

constexpr int kMostChecks = 3;  // an application may answer some questions without its model

Result<Application::Run> listen_in(const Application& application, const Deployment& deployment,
                                   const ModelPort::Handling& handling, const measure::Plan& plan,
                                   measure::Workload& workload, const measure::Watcher& watcher) {
  // A reply is reported as it ends, which shows when the run's clock began.
  base::TimePoint began = base::TimePoint::max();
  measure::Watcher timing = watcher;
  timing.reply = [&](const run::Record& record, const std::string& text) {
    const std::chrono::duration<double, std::milli> ended(record.ended);
    began = std::min(began, base::Clock::now() - std::chrono::duration_cast<base::Duration>(ended));
    watcher.reply(record, text);
  };
  application.port.connect(deployment, handling);
  Result<run::Run> run = measure::measure(plan, application.target, workload, timing);
  ModelCalls calls = application.port.disconnect(watcher.stop);
  if (!run.ok()) return run.error().within("the application");
  const Activity activity = add_model_times(calls.records, base::to_ms(began - calls.origin), *run);
  return Application::Run{*std::move(run), std::move(calls), activity};
}

Error refusal_of(const Error& refusal, const std::string& base_url) {
  return invalid("a call of the application to {} was refused: {}{}", base_url, refusal.message,
                 refusal.code == "model_not_found"
                     ? ". To serve a model under the application's name for it, write NAME=URL or NAME=MODEL"
                     : "");
}

}  // namespace

Result<Application::Run> Application::load(const Deployment& deployment, const ModelPort::Handling& handling,
                                           const measure::Plan& plan, measure::Workload& workload,
                                           const measure::Watcher& watcher) const {
  MISER_ASSIGN(Run loaded, listen_in(*this, deployment, handling, plan, workload, watcher));
  if (!loaded.calls.records.empty() || watcher.stop()) return loaded;
  if (loaded.calls.refusal) return refusal_of(*loaded.calls.refusal, port.base_url());
  const run::Record& last = loaded.run.requests.back();
  if (run::failed(last)) return invalid("the application no longer calls its model: {}", last.error);
  return invalid(
      "the application answered a whole run without its model. If it caches replies, turn that off, or make "
      "{{{{salt}}}} in --body-template a part of the cache's key");
}

Status Application::check(const Deployment& deployment, measure::Workload& workload,
                          const measure::Watcher& watcher) const {
  measure::Watcher quiet = watcher;
  quiet.note = [](const std::string&) {};
  std::string outcome;
  for (int requests : {1, kMostChecks}) {
    workload = workload.salted_anew();
    const measure::Plan plan{.cold_requests = 0, .load = {.requests = requests}, .scored = false};
    MISER_ASSIGN(const Run tried, listen_in(*this, deployment, salted_like(workload), plan, workload, quiet));
    const std::vector<run::Record>& records = tried.run.requests;
    const bool answers = std::ranges::any_of(records, run::succeeded);
    const bool calls = !tried.calls.records.empty();
    if ((answers && calls) || watcher.stop()) {
      if (tried.calls.refusal) watcher.note(refusal_of(*tried.calls.refusal, port.base_url()).message);
      workload = workload.salted_anew();
      return {};
    }
    if (tried.calls.refusal) return refusal_of(*tried.calls.refusal, port.base_url());
    const std::string error = records.back().error;
    outcome = calls ? fmt::format("the application calls its model, but then fails: {}", error)
                    : fmt::format(
                          "the application {}, and sent no chat or completion to tuning's port. Set its model's base "
                          "URL to {}, as with OPENAI_BASE_URL, or name the port that it calls with --port",
                          answers ? "answered" : fmt::format("failed ({})", error), port.base_url());
  }
  return invalid("{}", outcome);
}

ModelPort::Handling salted_like(const measure::Workload& workload) {
  const std::optional<uint64_t> salt = workload.options().salt;
  return {.salt = salt ? fmt::format("{:08x}", static_cast<uint32_t>(*salt)) : ""};
}

}  // namespace miser::tune
