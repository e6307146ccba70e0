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
  MISER_ASSIGN(Keys keys, Keys::make(options.keys));
  std::unique_ptr<Tracer> tracer;
  if (options.traces) {
    MISER_ASSIGN(tracer, Tracer::start(*options.traces));
  }
  server->ledger_ = std::make_unique<Ledger>(std::move(recording), options.log_requests, std::move(tracer),
                                             options.diagnose, options.slo);
  server->routes_ =
      std::make_unique<Routes>(server->catalog_, std::move(access), std::move(keys), *server->ledger_, options);
  server->http_->start(std::bind_front(&Routes::handle, server->routes_.get()));
  return server;
}

int Server::drain(base::Duration patience) { return ledger_->drain(patience); }

}  // namespace miser::server
