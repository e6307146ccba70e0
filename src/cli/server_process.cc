#include "cli/server_process.h"

#include <cstdlib>

#include "cli/server_settings.h"
#include "core/base/log.h"
#include "core/base/machine.h"

namespace miser::cli {

Signals::Signals(bool with_hangup) {
  sigemptyset(&signals_);
  sigaddset(&signals_, SIGINT);
  sigaddset(&signals_, SIGTERM);
  if (with_hangup) sigaddset(&signals_, SIGHUP);
  pthread_sigmask(SIG_BLOCK, &signals_, nullptr);
}

int Signals::wait(base::Duration patience) const {
  const int64_t ns = std::chrono::nanoseconds(patience).count();
  const timespec limit = {ns / 1'000'000'000, ns % 1'000'000'000};
  const int number = std::max(sigtimedwait(&signals_, nullptr, &limit), 0);
  if (number == 0 || number == SIGHUP) return number;
  sigset_t stops = signals_;
  sigdelset(&stops, SIGHUP);
  pthread_sigmask(SIG_UNBLOCK, &stops, nullptr);
  return number;
}

Result<std::unique_ptr<server::Server>> listen_as_set(const base::Settings& settings,
                                                      const std::vector<std::string>& keys, const Policies& policies) {
  base::make_room_for_connections();
  MISER_ASSIGN(const server::Options options, server_options(settings, keys, policies));
  MISER_ASSIGN(auto server, server::Server::listen(options));
  const net::HttpServer& http = server->http();
  base::log("loading; listening on port {}{}", http.port(),
            http.loopback() || !keys.empty() ? "" : ", open to the network without authentication");
  return server;
}

void exit_if_stopped(server::Server& server) {
  sigset_t waiting;
  sigpending(&waiting);
  if (sigismember(&waiting, SIGINT) != 1 && sigismember(&waiting, SIGTERM) != 1) return;
  server.stop();
  base::log("stopped while loading");
  std::_Exit(EXIT_SUCCESS);
}

void shut_down(server::Server& server, int signal, const base::Settings& settings) {
  if (signal == SIGTERM) {
    const int open = server.drain(drain_time(settings));
    if (open > 0) base::log("replies cut off after --drain-time: {}", open);
  }
  server.stop();
  base::log("stopped");
}

}  // namespace miser::cli
