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
  server->routes_ = std::make_unique<Routes>(server->catalog_, std::move(access), std::move(recording));
  server->http_->start(std::bind_front(&Routes::handle, server->routes_.get()));
  return server;
}

}  // namespace miser::server
