#include "loop/watch/watch.h"

#include <algorithm>
#include <csignal>
#include <cstdio>

#include "app/common_settings.h"
#include "app/server/server_settings.h"
#include "app/terminal.h"
#include "core/base/log.h"
#include "core/base/setting_table.h"
#include "loop/report/application.h"
#include "loop/watch/receiver.h"

namespace miser::watch {
namespace {

using base::Clock;

constexpr std::chrono::milliseconds kTick{100};
constexpr std::chrono::seconds kLeastPause{1};  // between two diagnoses
constexpr int kPauseFactor = 10;                // they take at most a tenth of a core

struct WatchOptions {
  Receiver::Options receiver;
  Window::Options window;
  std::optional<std::string> key_file;
  std::optional<base::Duration> duration;
};

constexpr Setting kWatchedFile{.name = "output",
                               .type = takes::text("FILE"),
                               .help = "Where to save all spans, for `miser isolate`. Without it, none are saved.",
                               .letter = 'o'};

const base::SettingTable<WatchOptions> kWatchTable = {
    &app::kSlo,
    {MISER_FIELD(window.path), &kWatchedFile},
    {MISER_FIELD(window.keep_text), &app::kKeepText},
    {MISER_FIELD(duration),
     {.name = "duration",
      .type = takes::duration(1, 7 * app::kDayMs),
      .help = "How long to watch. Without it, until Ctrl-C or SIGTERM."}},
    {MISER_FIELD(window.most_traces),
     {.name = "window",
      .type = takes::integer("TRACES", 1, kMostTraces),
      .preset = "10000",
      .help = "How many of the latest traces are judged."}},
    {MISER_FIELD(receiver.listen.host),
     {.name = "host",
      .type = takes::text("ADDRESS"),
      .preset = "127.0.0.1",
      .help = "Where to listen. An address beyond loopback, such as 0.0.0.0 or ::, needs an API key or --no-key."}},
    {MISER_FIELD(receiver.listen.port),
     {.name = "port",
      .type = takes::integer("PORT", 0, 65'535),
      .preset = "4318",
      .help = "The port to listen on. 0 picks a free one."}},
    {MISER_FIELD(receiver.keys.clients),
     {.name = "api-key",
      .type = takes::list("KEY"),
      .help = "A key that exporters send as x-api-key or as a bearer token. Without any, none is needed."}},
    {MISER_FIELD(key_file),
     {.name = "api-key-file", .type = takes::text("FILE"), .help = "More keys, one on each line."}},
    {MISER_FIELD(receiver.keys.may_be_open),
     {.name = "no-key",
      .type = takes::toggle(),
      .preset = "false",
      .help = "Listen beyond loopback without an API key, so that anyone who can reach the port can send traces."}},
    {MISER_FIELD(receiver.allowed_hosts),
     {.name = "allow-host",
      .type = takes::list("NAME"),
      .help = "A name that exporters may use for this server, beside localhost. Without any, a server that does not "
              "listen on loopback answers to every name."}},
    {MISER_FIELD(receiver.allowed_origins),
     {.name = "allow-origin",
      .type = takes::list("ORIGIN"),
      .help = "A site whose pages may send traces from a browser, such as https://app.example, or * for all. Without "
              "any, none may."}},
    {MISER_FIELD(receiver.listen.max_body_bytes),
     {.name = "max-body",
      .type = takes::bytes(1 << 10, 1 << 30),
      .preset = "32MiB",
      .help = "The longest request body, also once it is unpacked."}},
};

Result<WatchOptions> watch_options(const Settings& settings) {
  MISER_ASSIGN(WatchOptions options, kWatchTable.read(settings, WatchOptions()));
  MISER_ASSIGN(options.receiver.listen.tls, app::tls_identity(settings));
  if (options.window.path.empty() && settings.has(kWatchedFile))
    return failure(ErrorKind::usage, "-o needs a file's name");
  if (options.window.path.empty() && settings.typed(app::kKeepText)) {
    return failure(ErrorKind::usage, "--keep-text has no use without -o");
  }
  server::KeyLines& keys = options.receiver.keys;
  if (options.key_file) {
    MISER_ASSIGN(const server::KeyFile file, server::read_key_file(*options.key_file));
    if (file.lines.empty()) return invalid("{} holds no API key", *options.key_file);
    keys.clients.insert(keys.clients.begin(), file.lines.begin(), file.lines.end());
    keys.client_places = file.places;
  }
  if (keys.clients.empty()) MISER_TRY(app::check_no_blank_key());
  return options;
}

// While it exists, SIGINT, SIGTERM and SIGHUP wait to be asked for. Afterwards they end the program as usual.
class StopSignals {
 public:
  StopSignals() {
    sigemptyset(&signals_);
    for (const int number : {SIGINT, SIGTERM}) sigaddset(&signals_, number);
    pthread_sigmask(SIG_BLOCK, &signals_, nullptr);
    app::catch_hangup();
  }
  StopSignals(const StopSignals&) = delete;
  StopSignals& operator=(const StopSignals&) = delete;
  ~StopSignals() { pthread_sigmask(SIG_UNBLOCK, &signals_, nullptr); }

  bool came_within(std::chrono::milliseconds patience) const {
    const timespec limit = {0, std::chrono::nanoseconds(patience).count()};
    return sigtimedwait(&signals_, nullptr, &limit) > 0 || app::hung_up();
  }

 private:
  sigset_t signals_{};
};

// Prints the diagnosis when its verdict changes, and when it rests on twice the traces. A terminal also has a last
// line that counts them.
class LiveView {
 public:
  LiveView(const Window& window, std::optional<run::Slo> slo) : window_(window), slo_(std::move(slo)) {}
  LiveView(const LiveView&) = delete;
  LiveView& operator=(const LiveView&) = delete;
  ~LiveView() { erase_count(); }

  void update() {
    const base::TimePoint now = Clock::now();
    if (const int64_t spans = window_.spans_received(); spans != std::exchange(spans_, spans))
      settles_ = now + kLateness;
    if (now < next_ || judged_ > settles_ || spans_ == 0) return;
    show(window_.snapshot(now - kLateness));
    judged_ = now;
    next_ = now + std::max<base::Duration>(kLeastPause, kPauseFactor * (Clock::now() - now));
  }

 private:
  void erase_count() const {
    if (on_terminal_) std::fputs("\r\x1b[K", stderr);
  }

  void show(const traces::TraceSet& set) {
    if (set.traces.empty()) return;
    const isolate::ApplicationDiagnosis application = isolate::diagnose_traces(set, slo_);
    const Json json = isolate::to_json(application);
    const Json verdict = Json::array({json["cause"], json["stage"], json["target_met"]});
    erase_count();
    if (verdict != verdict_ || set.traces.size() >= 2 * shown_traces_) {
      std::fputs((report::application_text(application, report::Style()) + "\n").c_str(), stderr);
      verdict_ = verdict;
      shown_traces_ = set.traces.size();
    }
    // The cursor returns to the line's start, so that a line of the log writes over the count.
    if (on_terminal_) std::fputs(fmt::format("{} traces; Ctrl-C ends\r", set.traces.size()).c_str(), stderr);
  }

  const Window& window_;
  const std::optional<run::Slo> slo_;
  const bool on_terminal_ = app::can_draw_on_stderr();
  int64_t spans_ = 0;
  base::TimePoint settles_;  // after this, the traces stay as they are until another span comes
  base::TimePoint judged_;
  base::TimePoint next_;
  Json verdict_;
  size_t shown_traces_ = 0;
};

Status receive(const WatchOptions& options, const std::optional<run::Slo>& slo, Window& window) {
  const StopSignals stop;
  MISER_ASSIGN(const auto receiver, Receiver::start(options.receiver, window));
  const net::HttpServer& http = receiver->http();
  base::log("listening on port {}{}", http.port(),
            http.loopback() || receiver->needs_key() ? "" : ", open to the network without authentication");
  base::log("start the application with OTEL_EXPORTER_OTLP_ENDPOINT={}", http.url());
  const base::TimePoint end = options.duration ? Clock::now() + *options.duration : base::TimePoint::max();
  for (LiveView view(window, slo); !stop.came_within(kTick) && Clock::now() < end;) view.update();
  return {};
}

}  // namespace

SettingList watch_settings() { return base::concat({kWatchTable.settings(), app::tls_settings(), {&app::kJson}}); }

Result<Watched> watch(const Settings& settings) {
  MISER_ASSIGN(const std::optional<run::Slo> slo, app::slo_if_given(settings));
  MISER_ASSIGN(const WatchOptions options, watch_options(settings));
  MISER_ASSIGN(const auto window, Window::open(options.window));
  MISER_TRY(receive(options, slo, *window));
  if (window->spans_received() == 0) {
    return invalid("no spans came; an exporter that speaks gRPC needs OTEL_EXPORTER_OTLP_PROTOCOL=http/protobuf");
  }
  const Status saved = window->save();
  if (saved.ok() && !options.window.path.empty()) base::log("saved the spans to {}", options.window.path);
  return Watched{isolate::diagnose_traces(window->snapshot(), slo), saved};
}

}  // namespace miser::watch
