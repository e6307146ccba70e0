#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "core/run/record.h"
#include "loop/tune/deployment.h"
#include "serving/server/server.h"

namespace miser::tune {

// What an application asked of its models during one run.
struct ModelCalls {
  base::TimePoint origin = base::Clock::now();  // of the records' times
  std::vector<run::Record> records;             // of chats and completions
  std::vector<api::Submission> requests;        // the first of them, as the application sent them
  bool greedy = true;                           // none asked for sampling
  int64_t reused = 0;                           // replies that the response cache gave
  std::optional<Error> refusal;                 // of the first call that reached no model, such as for its name
};

// The port that an application has as its base URL. It stays open through a whole tuning, while the servers behind it
// change, so the application's pooled connections never break. It takes any API key.
class ModelPort {
 public:
  // What is done to each call on its way.
  struct Handling {
    std::string salt;  // calls share no cached prefix with those under another salt; empty for none
    bool greedy = false;
  };

  static Result<std::unique_ptr<ModelPort>> open(int port);

  std::string base_url() const { return server_->http().url() + "/v1"; }

  // Sends calls to the deployment's models.
  void connect(const Deployment& deployment, const Handling& handling);
  // Answers further calls with a 503, and waits for the open ones to end, or until `stop` is true.
  ModelCalls disconnect(const std::function<bool()>& stop);

 private:
  class Tap;

  ModelPort() = default;

  void note_request(const api::Envelope& envelope, const api::Request& request, const api::ModelCard& model);
  void note_ending(const server::RequestInfo& info, const server::RequestResult& ending);

  std::weak_ptr<const Deployment> connected_;  // the taps own it, and an open call keeps its tap
  std::mutex mutex_;                           // guards `calls_`
  ModelCalls calls_;
  std::unique_ptr<server::Server> server_;  // last, since its threads use the rest
};

}  // namespace miser::tune
