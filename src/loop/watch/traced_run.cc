#include "loop/watch/traced_run.h"

#include <algorithm>
#include <chrono>
#include <filesystem>
#include <thread>

#include "app/common_settings.h"
#include "app/overwrite.h"
#include "app/terminal.h"
#include "core/base/log.h"
#include "loop/loadtest/flags.h"
#include "loop/loadtest/progress.h"
#include "loop/watch/receiver.h"

namespace miser::watch {
namespace {

constexpr Setting kWatch{
    .name = "watch",
    .type = takes::toggle(),
    .help =
        "Receive the application's traces on 127.0.0.1 meanwhile, and join them to the requests. They are saved "
        "beside the run."};
constexpr Setting kWatchPort{.name = "watch-port",
                             .type = takes::integer("PORT", 1, 65'535),
                             .preset = "4318",
                             .help = "Where --watch receives OTLP/HTTP."};

// Empty if the run is not saved either.
Result<std::string> spans_path(const Settings& settings) {
  const bool named = settings.has(loadtest::kRunOutput);
  if (named ? settings.text(loadtest::kRunOutput) == "/dev/null" : settings.toggle(app::kJson)) return std::string();
  std::filesystem::path path = named ? settings.text(loadtest::kRunOutput) : app::unused_result_name("run");
  path.replace_extension(".traces.jsonl");
  Settings writing = settings;
  writing.replace(loadtest::kRunOutput, {path});
  MISER_TRY(app::refuse_overwriting(loadtest::measure_settings(loadtest::Probes::no), writing));
  return path.string();
}

}  // namespace

SettingList traced_run_settings() { return {&kWatch, &kWatchPort}; }

Result<TracedRun> measure_traced(const std::string& url, const Settings& settings, loadtest::Probes probes) {
  if (!settings.toggle(kWatch)) {
    if (settings.typed(kWatchPort)) return failure(ErrorKind::usage, "--watch-port has no use without --watch");
    MISER_ASSIGN(run::Run run, loadtest::measure_url(url, settings, probes));
    return TracedRun{std::move(run)};
  }
  Window::Options kept{.most_traces = kMostTraces, .keep_text = settings.toggle(app::kKeepText)};
  MISER_ASSIGN(kept.path, spans_path(settings));
  MISER_ASSIGN(const auto window, Window::open(kept));
  const Receiver::Options options{.listen = {.port = static_cast<int>(settings.integer(kWatchPort))}};
  Result<std::unique_ptr<Receiver>> receiver = Receiver::start(options, *window);
  if (!receiver.ok()) return receiver.error().within("--watch-port");
  base::log("receiving traces; the application needs OTEL_EXPORTER_OTLP_ENDPOINT={}", (*receiver)->http().url());

  MISER_ASSIGN(run::Run run, loadtest::measure_url(url, settings, probes));
  // Ctrl-C ends the wait, unless one has already ended the run.
  loadtest::RunProgress progress;
  const auto is_stopped = progress.watcher().stop;
  const bool was_stopped = is_stopped();
  base::log("waiting {} s for the last spans", kLateness.count());
  for (const auto end = base::Clock::now() + kLateness; base::Clock::now() < end && is_stopped() == was_stopped;) {
    std::this_thread::sleep_for(std::chrono::milliseconds(50));
  }
  receiver->reset();
  if (const Status saved = window->save(); !saved.ok()) {
    base::log("the spans were not saved: {}", saved.error().message);
  } else if (!kept.path.empty() && window->spans_received() > 0) {
    base::log("saved the spans to {}", kept.path);
  }
  return TracedRun{std::move(run), window->snapshot()};
}

}  // namespace miser::watch
