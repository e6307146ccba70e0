#pragma once

#include <memory>
#include <string>
#include <vector>

#include "core/base/result.h"
#include "core/net/http_server.h"
#include "serving/policy/cache/response_store.h"
#include "serving/policy/cache/shared_responses.h"
#include "serving/server/catalog.h"
#include "serving/server/keys.h"
#include "serving/server/tracer.h"
#include "serving/server/traffic.h"

namespace miser::server {

class RequestTracker;
class Routes;

struct Options {
  net::ListenOptions listen;
  std::shared_ptr<base::MemoryBudget> memory;  // for bodies and held replies; null sets no bound
  std::vector<std::string> allowed_hosts;
  std::vector<std::string> allowed_origins;
  KeyLines keys;
  std::string record_path;  // of a Recording; empty for none
  bool log_requests = false;
  std::shared_ptr<policy::ResponseStore> responses;  // of the models' response caches, if they have any
  std::shared_ptr<policy::SharedResponses> shared_responses;
  std::shared_ptr<policy::Valkey> valkey;  // for the rate limits; may be null
  std::string reasoning_field = "reasoning_content";
  size_t stored_response_bytes = 0;  // for the Responses API; 0 stores none
  std::optional<Tracer::Options> traces;
  Diagnose diagnose;
  run::Slo slo = run::Slo::chat();
  EndingListener on_ending;  // may be empty
};

// The HTTP API over a set of Services.
class Server {
 public:
  // Answers from now on: /health with a 503, until ready().
  static Result<std::unique_ptr<Server>> listen(const Options& options);
  ~Server();

  // These are for any thread, and take the place of earlier ones.
  Result<Keys::Change> replace_keys(const KeyLines& lines);
  void replace_tls(net::TlsIdentity identity) { http_->replace_tls(std::move(identity)); }
  void ready(Catalog::Models models) { catalog_.fill(std::move(models)); }

  bool needs_key() const { return keys_.required(); }
  // Ends the open requests of those tenants whose keys are still revoked.
  void cut_off(std::vector<int> tenants);
  // Reports itself unready, refuses new work, and waits for open replies to end. Returns how many did not in time.
  int drain(base::Duration patience);
  // Ends every open request with an error, and closes the port.
  void stop() { http_->stop(); }

  const net::HttpServer& http() const { return *http_; }

 private:
  Server();

  // Destroyed in the reverse of this order: the I/O thread, then the workers, then the models that both call.
  Catalog catalog_;
  Keys keys_;
  std::unique_ptr<RequestTracker> tracker_;
  std::unique_ptr<Routes> routes_;
  std::unique_ptr<net::HttpServer> http_;
};

}  // namespace miser::server
