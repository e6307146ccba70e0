#include "loop/tune/application/model_port.h"

#include <chrono>
#include <functional>
#include <thread>
#include <utility>
#include <variant>

#include "core/base/memory_budget.h"
#include "core/base/words.h"
#include "serving/policy/context/messages.h"
#include "serving/policy/wrapper.h"

namespace miser::tune {
namespace {

constexpr size_t kMostKeptRequests = 1000;

void put_before_tools(const std::string& nonce, Json& tools) {
  if (!tools.is_array() || tools.empty() || !tools[0].contains("function") || !tools[0]["function"].is_object()) return;
  Json& function = tools[0]["function"];
  function["description"] = nonce + std::string(policy::text_of(function, "description"));
}

// Chat templates often put the tools before everything else.
void put_before_prompt(const std::string& nonce, api::Request& request) {
  if (auto* text = std::get_if<std::string>(&request.prompt)) text->insert(0, nonce);
  auto* chat = std::get_if<api::Chat>(&request.prompt);
  if (chat == nullptr || chat->messages.empty()) return;
  chat->messages[0]["content"] = nonce + std::string(policy::content_of(chat->messages[0]));
  put_before_tools(nonce, chat->tools);
  if (request.unknown.contains("tools")) put_before_tools(nonce, request.unknown["tools"]);
}

// The second field of "00-TRACE-SPAN-01".
std::string trace_id_in(const std::string& traceparent) {
  const std::vector<std::string> fields = base::split(traceparent, '-');
  return fields.size() > 1 ? fields[1] : "";
}

}  // namespace

class ModelPort::Tap final : public policy::Wrapper {
 public:
  Tap(ModelPort& port, std::shared_ptr<const Deployment> deployment, std::shared_ptr<api::Service> model,
      Handling handling)
      : Wrapper(std::move(model)), port_(port), deployment_(std::move(deployment)), handling_(std::move(handling)) {}

  api::Ticket submit(api::Envelope envelope, api::Task task, api::Sink sink) override {
    if (auto* request = std::get_if<api::Request>(&task); request != nullptr && request->verbatim.empty()) {
      port_.note_request(envelope, *request, card());
      if (handling_.greedy) request->sampling.temperature = 0;
      if (!card().remote || card().remote->cache_salt) {
        envelope.cache_salt += handling_.salt;
      } else if (!handling_.salt.empty()) {
        put_before_prompt("[" + handling_.salt + "] ", *request);
      }
    }
    return inner().submit(std::move(envelope), std::move(task), std::move(sink));
  }

 private:
  ModelPort& port_;
  std::shared_ptr<const Deployment> deployment_;
  Handling handling_;
};

Result<std::unique_ptr<ModelPort>> ModelPort::open(int port) {
  std::unique_ptr<ModelPort> opened(new ModelPort());
  Result<std::unique_ptr<server::Server>> server =
      server::Server::listen({.listen = {.port = port},
                              .stored_response_bytes = base::store_share(),
                              .on_ending = std::bind_front(&ModelPort::note_ending, opened.get())});
  if (!server.ok()) {
    return failure(server.error().kind,
                   "{}; tuning serves the application's model calls there, so free that port, or give another with "
                   "--port and point the application at it",
                   server.error().message);
  }
  opened->server_ = *std::move(server);
  return opened;
}

void ModelPort::connect(const Deployment& deployment, const Handling& handling) {
  const auto shared = std::make_shared<const Deployment>(deployment);
  connected_ = shared;
  server::Catalog::Models taps;
  for (const auto& model : deployment.models) taps.push_back(std::make_shared<Tap>(*this, shared, model, handling));
  {
    const std::lock_guard lock(mutex_);
    calls_ = {};
  }
  server_->ready(std::move(taps));
}

ModelCalls ModelPort::disconnect(const std::function<bool()>& stop) {
  server_->ready({});
  while (!connected_.expired() && !stop()) std::this_thread::sleep_for(std::chrono::milliseconds(2));
  const std::lock_guard lock(mutex_);
  return std::exchange(calls_, {});
}

void ModelPort::note_request(const api::Envelope& envelope, const api::Request& request, const api::ModelCard& model) {
  const std::lock_guard lock(mutex_);
  calls_.greedy &= is_greedy(request, model);
  if (calls_.requests.size() < kMostKeptRequests) calls_.requests.push_back({envelope, request});
}

void ModelPort::note_ending(const server::RequestInfo& info, const server::RequestResult& ending) {
  const std::lock_guard lock(mutex_);
  if (ending.finished && api::was_reused(ending.finished->cache)) ++calls_.reused;
  if (info.model.empty()) {
    if (ending.outcome == server::RequestResult::Outcome::invalid && !calls_.refusal) calls_.refusal = ending.error;
  } else if (info.operation == "chat" || info.operation == "text_completion") {
    calls_.records.push_back(server::record_of(info, ending, calls_.origin));
    calls_.records.back().trace_id = trace_id_in(info.traceparent);
  }
}

}  // namespace miser::tune
