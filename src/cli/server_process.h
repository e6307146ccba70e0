#pragma once

#include <csignal>
#include <future>

#include "cli/policy_settings.h"
#include "serving/server/server.h"

// A server's life as a process.
namespace miser::cli {

// SIGINT and SIGTERM, and perhaps SIGHUP, as something to wait for. Make it before any thread, since threads inherit
// the mask.
class Signals {
 public:
  explicit Signals(bool with_hangup);

  // 0 if none came in that time. After one that stops, a further one ends the process at once.
  int wait(base::Duration patience) const;

 private:
  sigset_t signals_{};
};

Result<std::unique_ptr<server::Server>> listen_as_set(const base::Settings& settings,
                                                      const std::vector<std::string>& keys, const Policies& policies);

// Ends the process if it has been told to stop.
void exit_if_stopped(server::Server& server);

// A load cannot be interrupted, and need not be: it writes nothing but downloads, which resume.
auto load_or_exit(server::Server& server, auto load) {
  auto loading = std::async(std::launch::async, std::move(load));
  while (loading.wait_for(std::chrono::milliseconds(50)) != std::future_status::ready) exit_if_stopped(server);
  return loading.get();
}

// Drains first, after SIGTERM.
void shut_down(server::Server& server, int signal, const base::Settings& settings);

}  // namespace miser::cli
