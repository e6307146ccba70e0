#pragma once

#include <cstddef>
#include <functional>
#include <memory>

#include "core/base/work_queue.h"
#include "core/net/http_server.h"
#include "serving/policy/response_store.h"
#include "serving/server/access.h"
#include "serving/server/catalog.h"
#include "serving/server/keys.h"
#include "serving/server/ledger.h"
#include "serving/wire/openai_request.h"

namespace miser::server {

// A generation request up to this size is parsed on the I/O thread, which saves it a hand-over.
inline constexpr size_t kInlineBodyBytes = size_t{32} << 10;

// Decides what answers a request, and on which thread.
class Routes {
 public:
  // `responses` is null while the response cache is off.
  Routes(const Catalog& catalog, Access access, Keys keys, Ledger& ledger,
         std::shared_ptr<policy::ResponseStore> responses)
      : catalog_(catalog),
        access_(std::move(access)),
        keys_(std::move(keys)),
        ledger_(ledger),
        responses_(std::move(responses)) {}

  // Runs on the I/O thread.
  void handle(net::IncomingRequest request, const std::shared_ptr<net::Responder>& responder);

 private:
  static constexpr int kWorkers = 4;

  struct Visit {
    net::IncomingRequest request;
    std::shared_ptr<net::Responder> responder;
    int tenant = 0;
  };
  struct Route;

  static const Route* find_route(std::string_view path);
  void run(const Route& route, Visit visit);
  void post(const std::shared_ptr<net::Responder>& responder, std::function<Status()> work);

  // Each answers its request, now or later, unless it returns an error.
  Status chat(Visit& visit) { return generate(wire::Endpoint::chat, visit); }
  Status complete(Visit& visit) { return generate(wire::Endpoint::completions, visit); }
  Status generate(wire::Endpoint endpoint, Visit& visit);
  Status submit(wire::Endpoint endpoint, Visit& visit, Label& label);
  Status tokenize(Visit& visit);
  Status detokenize(Visit& visit);
  Status apply_template(Visit& visit);
  Status purge(Visit& visit);
  Status list_models(Visit& visit);
  Status describe_model(Visit& visit);
  Status health(Visit& visit);
  Status liveness(Visit& visit);
  Status metrics(Visit& visit);
  Status page(Visit& visit);

  const Catalog& catalog_;
  Access access_;
  Keys keys_;
  Ledger& ledger_;
  std::shared_ptr<policy::ResponseStore> responses_;
  base::WorkQueue workers_{kWorkers};
};

}  // namespace miser::server
