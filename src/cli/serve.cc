#include <sys/resource.h>

#include <csignal>
#include <cstdlib>
#include <future>
#include <set>

#include "cli/command.h"
#include "cli/common_settings.h"
#include "cli/find_model.h"
#include "cli/local_model.h"
#include "core/base/log.h"
#include "serving/server/server.h"

namespace miser::cli {
namespace {

using base::Setting;
using base::Settings;

constexpr int kMaxModels = 64;
constexpr double kDaySeconds = 86'400;

constexpr Setting kHost{
    .name = "host",
    .unit = "ADDRESS",
    .preset = "127.0.0.1",
    .help = "Where to listen. With 0.0.0.0 or ::, anyone who can reach this machine can use the models.",
};
constexpr Setting kPort{
    .name = "port",
    .kind = Setting::Kind::integer,
    .unit = "PORT",
    .preset = "8080",
    .max = 65'535,
    .help = "The port to listen on. 0 picks a free one.",
};
constexpr Setting kAllowHost{
    .name = "allow-host",
    .kind = Setting::Kind::list,
    .unit = "NAME",
    .help =
        "A name that clients may use for this server, beside localhost. Without any, a server that does not listen "
        "on loopback answers to every name.",
};
constexpr Setting kAllowOrigin{
    .name = "allow-origin",
    .kind = Setting::Kind::list,
    .unit = "ORIGIN",
    .help =
        "A site whose pages may call the server from a browser, such as https://app.example, or * for all. "
        "Without any, only the server's own page may.",
};
constexpr Setting kMaxBody{
    .name = "max-body",
    .kind = Setting::Kind::bytes,
    .unit = "BYTES",
    .preset = "32MiB",
    .min = 1 << 10,
    .max = 1 << 30,
    .help = "The longest request body.",
};
constexpr Setting kKeepAlive{
    .name = "keep-alive",
    .kind = Setting::Kind::integer,
    .unit = "SECONDS",
    .preset = "120",
    .min = 1,
    .max = kDaySeconds,
    .help = "How long an idle connection stays open. Keep it above the idle time of any proxy in front.",
};
constexpr Setting kClientTimeout{
    .name = "client-timeout",
    .kind = Setting::Kind::integer,
    .unit = "SECONDS",
    .preset = "60",
    .min = 1,
    .max = kDaySeconds,
    .help = "How long to wait for a client that has stopped sending its request or reading its reply.",
};

constexpr Setting kRecord{
    .name = "record",
    .unit = "FILE",
    .help =
        "Append every request, with its prompt, to this file, which `miser measure --workload` replays. "
        "Without it, no prompt is stored.",
};

// SIGINT and SIGTERM, as something to wait for. Make it before any thread, since threads inherit the mask.
class StopSignals {
 public:
  StopSignals() {
    sigemptyset(&signals_);
    sigaddset(&signals_, SIGINT);
    sigaddset(&signals_, SIGTERM);
    pthread_sigmask(SIG_BLOCK, &signals_, nullptr);
  }

  static bool pending() {
    sigset_t waiting;
    sigpending(&waiting);
    return sigismember(&waiting, SIGINT) == 1 || sigismember(&waiting, SIGTERM) == 1;
  }

  // After this, a further signal ends the process at once.
  void wait() const {
    int number = 0;
    sigwait(&signals_, &number);
    pthread_sigmask(SIG_UNBLOCK, &signals_, nullptr);
  }

 private:
  sigset_t signals_{};
};

// The usual soft limit of 1,024 is kept low only for programs that call select().
void allow_many_connections() {
  rlimit limit{};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0) return;
  limit.rlim_cur = limit.rlim_max;
  setrlimit(RLIMIT_NOFILE, &limit);
}

server::Options server_options(const Settings& settings) {
  return {.listen = {.host = settings.text(kHost),
                     .port = static_cast<int>(settings.integer(kPort)),
                     .max_body_bytes = static_cast<size_t>(settings.integer(kMaxBody)),
                     .keep_alive = std::chrono::seconds(settings.integer(kKeepAlive)),
                     .stall_timeout = std::chrono::seconds(settings.integer(kClientTimeout))},
          .allowed_hosts = settings.list(kAllowHost),
          .allowed_origins = settings.list(kAllowOrigin),
          .record_path = settings.has(kRecord) ? settings.text(kRecord) : ""};
}

Result<server::Catalog::Models> load_all(std::vector<std::string> models, const Settings& settings) {
  if (models.empty()) models.emplace_back(kDefaultModel);
  std::set<std::string> names;
  for (const std::string& model : models) {
    MISER_ASSIGN(const hub::LocalModel found, find_model(model, hub::Need::everything));
    if (!names.insert(found.name).second) {
      return failure(ErrorKind::usage, "two models are named \"{}\"; rename one with alias=MODEL", found.name);
    }
  }
  server::Catalog::Models loaded;
  for (const std::string& model : models) {
    MISER_ASSIGN(loaded.emplace_back(), load_engine(model, settings));
  }
  return loaded;
}

Status serve(const std::vector<std::string>& models, const Settings& settings) {
  const StopSignals signals;
  allow_many_connections();
  MISER_ASSIGN(const auto server, server::Server::listen(server_options(settings)));
  const net::HttpServer& http = server->http();
  base::log("loading; listening on port {}{}", http.port(),
            http.loopback() ? "" : ", open to the network without authentication");

  auto loading = std::async(std::launch::async, load_all, models, std::cref(settings));
  while (loading.wait_for(std::chrono::milliseconds(50)) != std::future_status::ready) {
    if (!StopSignals::pending()) continue;
    // A load cannot be interrupted, and need not be: it writes nothing but downloads, which resume.
    server->stop();
    base::log("stopped while loading");
    std::_Exit(EXIT_SUCCESS);
  }
  MISER_ASSIGN(server::Catalog::Models loaded, loading.get());
  server->ready(std::move(loaded));
  base::log("ready at {}", http.url());

  signals.wait();
  server->stop();
  base::log("stopped");
  return {};
}

}  // namespace

Command serve_command() {
  std::vector<const Setting*> settings = {&kHost, &kPort};
  std::ranges::copy(engine_settings(), std::back_inserter(settings));
  settings.insert(settings.end(),
                  {&kAllowHost, &kAllowOrigin, &kMaxBody, &kKeepAlive, &kClientTimeout, &kRecord, &kConfig});
  return {.name = "serve",
          .summary = "Serve models over the OpenAI API.",
          .operand = "MODEL",
          .max_operands = kMaxModels,
          .settings = std::move(settings),
          .run = serve};
}

}  // namespace miser::cli
