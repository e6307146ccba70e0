#include "serving/server/server.h"

#include "serving/server/routes.h"

namespace miser::server {

Server::Server() = default;
Server::~Server() = default;

Result<std::unique_ptr<Server>> Server::listen(const Options& options) {
  std::unique_ptr<Server> server(new Server());
  MISER_ASSIGN(server->http_, net::HttpServer::listen(options.listen));
  MISER_ASSIGN(Access access, Access::make(server->http_->loopback(), options.allowed_hosts, options.allowed_origins));
  std::shared_ptr<Recording> recording;
  if (!options.record_path.empty()) {
    MISER_ASSIGN(recording, Recording::open(options.record_path));
  }
  std::unique_ptr<Tracer> tracer;
  if (options.traces) {
    MISER_ASSIGN(tracer, Tracer::start(*options.traces));
  }
  server->ledger_ = std::make_unique<Ledger>(std::move(recording), options.log_requests, std::move(tracer),
                                             options.diagnose, options.slo, options.valkey);
  MISER_TRY(server->replace_keys(options.keys));
  server->routes_ =
      std::make_unique<Routes>(server->catalog_, std::move(access), server->keys_, *server->ledger_, options);
  server->http_->start(std::bind_front(&Routes::handle, server->routes_.get()));
  return server;
}

Status Server::replace_keys(const std::vector<std::string>& entries) {
  MISER_ASSIGN(const std::vector<Keys::Account> accounts, keys_.replace(entries));
  for (const Keys::Account& account : accounts) ledger_->limits().watch(*account, base::Clock::now());
  has_keys_ = !accounts.empty();
  return {};
}

int Server::drain(base::Duration patience) { return ledger_->drain(patience); }

}  // namespace miser::server
