#include "serving/server/server.h"

#include <algorithm>

#include "serving/server/routes.h"

namespace miser::server {
namespace {

constexpr size_t kLeastBufferedBytes = size_t{32} << 20;
constexpr size_t kMostBufferedBytes = size_t{1} << 30;

}  // namespace

Server::Server() = default;
Server::~Server() = default;

Result<std::unique_ptr<Server>> Server::listen(const Options& options) {
  std::unique_ptr<Server> server(new Server());
  net::ListenOptions listen = options.listen;
  listen.memory = options.memory;
  if (options.memory)
    listen.max_buffered_bytes = std::clamp(options.memory->capacity() / 4, kLeastBufferedBytes, kMostBufferedBytes);
  MISER_ASSIGN(server->http_, net::HttpServer::listen(listen));
  if (!server->http_->loopback() && options.keys.clients.empty() && !options.keys.may_be_open) {
    return failure(ErrorKind::usage,
                   "other machines can reach {}, so it needs an API key (--api-key-file or --api-key); "
                   "--no-key lets anyone use the models",
                   listen.host);
  }
  MISER_ASSIGN(Access access, Access::make(server->http_->loopback(), options.allowed_hosts, options.allowed_origins));
  std::shared_ptr<Recording> recording;
  if (!options.record_path.empty()) {
    MISER_ASSIGN(recording, Recording::open(options.record_path));
  }
  std::unique_ptr<Tracer> tracer;
  if (options.traces) {
    MISER_ASSIGN(tracer, Tracer::start(*options.traces));
  }
  server->tracker_ = std::make_unique<RequestTracker>(std::move(recording), options.log_requests, std::move(tracer),
                                                      options.diagnose, options.slo, options.valkey);
  server->tracker_->tell(options.on_ending);
  MISER_TRY(server->replace_keys(options.keys));
  server->routes_ =
      std::make_unique<Routes>(server->catalog_, std::move(access), server->keys_, *server->tracker_, options);
  Routes* const routes = server->routes_.get();
  server->http_->start(std::bind_front(&Routes::handle, routes), std::bind_front(&Routes::screen, routes));
  return server;
}

Result<Keys::Change> Server::replace_keys(const KeyLines& lines) {
  MISER_ASSIGN(Keys::Change change, keys_.replace(lines, !http_->loopback() && !lines.may_be_open));
  for (const Keys::Account& account : change.accounts) tracker_->limits().watch(*account, base::Clock::now());
  return change;
}

void Server::cut_off(std::vector<int> tenants) {
  tenants = keys_.not_in_force(std::move(tenants));
  const auto because = [](const char* reason) { return Error{ErrorKind::forbidden, reason, "", "invalid_api_key"}; };
  if (std::erase(tenants, 0) > 0)
    http_->disconnect({0}, because("the request was ended, since this server has begun to need an API key"));
  http_->disconnect(std::move(tenants), because("the request was ended, since its API key has been revoked"));
}

int Server::drain(base::Duration patience) { return tracker_->drain(patience); }

}  // namespace miser::server
