// The routes that run a model, and the rest of the Open Inference Protocol's.

#include <memory>
#include <mutex>

#include "core/base/words.h"
#include "serving/server/catalog.h"
#include "serving/server/generation.h"
#include "serving/server/request_info.h"
#include "serving/server/request_memory.h"
#include "serving/server/respond.h"
#include "serving/server/routes.h"
#include "serving/wire/encoders/protocol.h"
#include "serving/wire/openai/relayed_request.h"
#include "serving/wire/openai/reply.h"
#include "serving/wire/policy_fields.h"
#include "serving/wire/tensors/protocol.h"
#include "serving/wire/translation/translation.h"

namespace miser::server {
namespace {

// Up to these sizes, a reply is written by the model's own thread, which takes less than a hand-over.
constexpr size_t kInlineResults = 4;
constexpr size_t kInlineTensorBytes = size_t{8} << 10;

// The responder pays for its own copy of the body.
void leave_to_responder(const std::shared_ptr<base::Reservation>& memory, std::string_view body) {
  if (memory) memory->shrink_to(body.size());
}

// Returns a function that hands a job to the workers. The job reads the model's card and may run after the release, so
// it keeps the model alive. The function itself must not, since it lives in a sink, which the model's thread destroys.
auto offload_to(base::WorkQueue& workers, base::Owner owner, const Catalog::Model& model) {
  return [&workers, owner, weak = std::weak_ptr(model)](std::function<void()> job) {
    workers.post_for(owner, [alive = weak.lock(), job = std::move(job)] { job(); });
  };
}

// A call that has one result, from its submission to its release. The work is cancelled when the client leaves or the
// server stops.
class WholeReply {
 public:
  // Keeps the model alive until the release, after which its sink is not called.
  static std::shared_ptr<WholeReply> open(const Catalog::Model& model, const std::shared_ptr<net::Responder>& responder,
                                          RequestObserver observer, ErrorShape shape) {
    const std::shared_ptr<WholeReply> reply(new WholeReply(responder, std::move(observer), shape));
    responder->on_release([reply, model] { reply->release(); });
    return reply;
  }

  // Keeps the task's one output, and gives it to `answer` together with the ending.
  template <class Output>
  static api::Sink sink_for(std::shared_ptr<WholeReply> reply, std::function<void(Output, api::Finished)> answer) {
    return [reply = std::move(reply), answer = std::move(answer), output = Output(),
            accepted = false](api::Event event) mutable {
      if (const auto* start = std::get_if<api::Accepted>(&event)) {
        accepted = true;
        add_source_headers(*reply->responder_, *start);
      } else if (auto* result = std::get_if<Output>(&event)) {
        output = std::move(*result);
      } else if (auto* finished = std::get_if<api::Finished>(&event)) {
        answer(std::move(output), std::move(*finished));
      } else if (const auto* failed = std::get_if<api::Failed>(&event)) {
        if (!accepted) add_cache_header(*reply->responder_, failed->cache);
        reply->fail(failed->error);
      }
    };
  }

  void send(const api::Finished& finished, base::TimePoint now, std::string_view type, std::string_view body) {
    const std::lock_guard lock(mutex_);
    ending_ = {.at = now, .finished = finished};
    responder_->send(200, type, body);
  }

  void fail(const Error& error) {
    const std::lock_guard lock(mutex_);
    ending_ = RequestResult::of(error);
    send_error(*responder_, error, shape_);
  }

  // As in a Generation, no Ticket is dropped under the lock.
  void keep(api::Ticket& ticket) {
    const std::lock_guard lock(mutex_);
    if (observer_.on_end) ticket_ = std::move(ticket);
  }

 private:
  WholeReply(std::shared_ptr<net::Responder> responder, RequestObserver observer, ErrorShape shape)
      : responder_(std::move(responder)), shape_(shape), observer_(std::move(observer)) {}

  void release() {
    if (responder_->wanted()) fail(responder_->cut_off().value_or(shutting_down()));
    api::Ticket dropped;
    const std::lock_guard lock(mutex_);
    dropped = std::move(ticket_);
    std::exchange(observer_, {})
        .on_end(
            ending_.value_or(RequestResult{.outcome = RequestResult::Outcome::cancelled, .at = base::Clock::now()}));
  }

  const std::shared_ptr<net::Responder> responder_;
  const ErrorShape shape_;
  std::mutex mutex_;
  RequestObserver observer_;
  std::optional<RequestResult> ending_;
  api::Ticket ticket_;
};

void start_encoding(const Catalog::Model& model, wire::EncodingCall call,
                    const std::shared_ptr<net::Responder>& responder, RequestObserver observer,
                    base::WorkQueue& workers) {
  const auto reply = WholeReply::open(model, responder, std::move(observer), ErrorShape::openai);
  const auto answer = [reply, memory = call.memory, form = std::make_shared<wire::EncodingForm>(std::move(call.form)),
                       &card = model->card()](const api::Encoded& result, api::Finished finished) {
    finished.warnings.insert(finished.warnings.begin(), form->warnings.begin(), form->warnings.end());
    const base::TimePoint now = base::Clock::now();
    const std::string body = wire::encoding_reply(*form, card, result, finished, now);
    leave_to_responder(memory, body);
    reply->send(finished, now, kJsonType, body);
  };
  const auto on_result = [answer, offload = offload_to(workers, call.envelope.owner(), model)](api::Encoded result,
                                                                                               api::Finished finished) {
    if (result.rows.size() <= kInlineResults) return answer(result, std::move(finished));
    offload(std::bind_front(answer, std::move(result), std::move(finished)));
  };
  api::Ticket ticket = model->submit(std::move(call.envelope), std::move(call.encoding),
                                     WholeReply::sink_for<api::Encoded>(reply, on_result));
  reply->keep(ticket);
}

void start_inference(const Catalog::Model& model, wire::TensorCall call,
                     const std::shared_ptr<net::Responder>& responder, RequestObserver observer,
                     base::WorkQueue& workers) {
  const auto reply = WholeReply::open(model, responder, std::move(observer), ErrorShape::plain);
  const auto answer = [reply, responder, memory = call.memory, form = std::move(call.form), &card = model->card()](
                          const api::Inferred& result, const api::Finished& finished) {
    const Status room = memory ? memory->grow_to(wire::inference_reply_bytes(form, result), "the reply") : Status();
    if (!room.ok()) return reply->fail(room.error());
    const base::TimePoint now = base::Clock::now();
    const wire::TensorReply bytes = wire::inference_reply(form, card, result, finished, now);
    leave_to_responder(memory, bytes.body);
    if (bytes.header_length)
      responder->add_header("Inference-Header-Content-Length", std::to_string(*bytes.header_length));
    reply->send(finished, now, bytes.header_length ? "application/octet-stream" : kJsonType, bytes.body);
  };
  const auto on_result = [answer, offload = offload_to(workers, call.envelope.owner(), model)](api::Inferred result,
                                                                                               api::Finished finished) {
    size_t bytes = 0;
    for (const api::Tensor& tensor : result.outputs) bytes += tensor.data.size();
    if (bytes <= kInlineTensorBytes) return answer(result, finished);
    offload(std::bind_front(answer, std::move(result), std::move(finished)));
  };
  api::Ticket ticket = model->submit(std::move(call.envelope), std::move(call.inference),
                                     WholeReply::sink_for<api::Inferred>(reply, on_result));
  reply->keep(ticket);
}

// Without a response cache, only only-if-cached has an effect, and a malformed header is ignored.
Result<api::CacheControl> cache_control_of(const net::IncomingRequest& request, bool has_cache) {
  std::string directives;
  for (const auto& [name, value] : request.headers) {
    if (name == "cache-control") directives.append(value).append(",");
  }
  const std::string* pragma = request.header("pragma");
  if (directives.empty())
    return api::CacheControl{.no_cache = pragma != nullptr && base::lower_case(*pragma) == "no-cache"};
  Result<api::CacheControl> control = wire::parse_cache_control(directives);
  if (has_cache) return control;
  if (control.ok() && control->only_if_cached) return policy::not_cached();
  return api::CacheControl{};
}

// From /v2/models/NAME[/versions/VERSION][/infer or /ready]. A name may hold slashes.
Result<Catalog::Model> tensor_model(const Catalog& catalog, std::string_view path, std::string_view action) {
  constexpr std::string_view kVersions = "/versions/";
  if (path.ends_with('/')) path.remove_suffix(1);
  path = path.substr(0, path.size() - action.size());
  path.remove_prefix(std::min(path.size(), kTensorPrefix.size()));
  const size_t versions = path.rfind(kVersions);
  if (versions != std::string_view::npos && path.substr(versions + kVersions.size()) != "1") {
    return failure(ErrorKind::not_found, "a model has only the version 1");
  }
  return catalog.find(std::string(path.substr(0, versions)),
                      [](const api::ModelCard& card) { return card.tensors.has_value(); });
}

}  // namespace

bool can_generate(const api::ModelCard& card) { return wire::task_of(card) == "generate"; }

Status Routes::submit(wire::Endpoint endpoint, Incoming& incoming, RequestInfo& info) {
  // Looked up once, so that a reload cannot give a request that was read for an upstream to a local model.
  Result<Catalog::Model> found = Error();
  const auto is_remote = [&](const std::optional<std::string>& name) {
    found = catalog_.find(name, can_generate);
    return found.ok() && (*found)->card().remote;
  };
  const std::string& body = incoming.request.body;
  const bool is_translated = endpoint == wire::Endpoint::responses || endpoint == wire::Endpoint::messages;
  const auto parse = [&] {
    return is_translated ? wire::parse_translated(endpoint, body, incoming.request.received, is_remote,
                                                  {stored_, info.tenant, tracker_.records()})
                         : wire::parse_generation(endpoint, body, incoming.request.received, is_remote);
  };
  RequestMemory memory(memory_, info.tenant);
  MISER_ASSIGN(wire::GenerationCall call,
               memory.read(is_translated ? RequestMemory::kTranslated : RequestMemory::kGeneration, parse));
  MISER_ASSIGN(Catalog::Model model, std::move(found));
  info.model = model->card().name;
  if (call.requests.front().context.prompt_budget == api::kBudgetToFit && model->card().context_tokens == 0)
    call.form.warnings.emplace_back(
        "truncation needs --prompt-budget here: the upstream does not state its context length");
  describe(call, info);
  info.demand.remote = model->card().remote.has_value();
  if (info.only_prefills && !info.demand.remote && call.envelope.tier == api::Tier::standard)
    call.form.tier = call.envelope.tier = api::Tier::flex;
  cap_tier(info, call, *incoming.responder);
  call.form.reasoning_field = reasoning_field_;
  MISER_ASSIGN(call.envelope.cache_control, cache_control_of(incoming.request, responses_ != nullptr));
  add_caller(info, call.envelope);
  Recording::Request replay;
  // A workload has no requests without a reply, and what is prefilled ahead may never be sent.
  if (tracker_.records() && !info.only_prefills) {
    replay = {std::string(info.route), std::move(incoming.request.body), info.received};
    if (!call.as_chat.empty()) replay = {"/v1/chat/completions", std::move(call.as_chat), info.received};
  }
  free_body(incoming.request);
  MISER_TRY(std::move(memory).hand_to(call, model->card(), tracker_.records()));
  MISER_ASSIGN(RequestObserver observer, tracker_.open(info, std::move(replay)));
  if (info.meter) model = policy::metered(std::move(model), info.meter);
  const ErrorShape shape = error_shape(info.route);
  if (!needs_detokenizing(call))
    return start_generation(model, std::move(call), incoming.responder, shape, std::move(observer));
  post(incoming, shape,
       [this, info, model, shape, call = std::move(call), responder = incoming.responder,
        observer = std::move(observer)]() mutable {
         Status status = start_generation(model, std::move(call), responder, shape, std::move(observer));
         if (!status.ok()) tracker_.record_refusal(info, status.error());
         return status;
       });
  return {};
}

Result<bool> Routes::relay(Incoming& incoming, RequestInfo& info,
                           const std::function<bool(const api::ModelCard&)>& fits) {
  if (!catalog_.has_remote()) return false;
  RequestMemory memory(memory_, info.tenant);
  Result<Json> body = memory.read(RequestMemory::kPlain, [&] {
    return base::parse_json(incoming.request.body, [](int depth, std::string_view key) {
      return depth == 1 && key != "documents" && key != "texts";  // which relayed_tokens() counts
    });
  });
  if (!body.ok() && body.error().kind != ErrorKind::invalid) return body.error();
  const Json* name = body.ok() ? base::member(*body, "model") : nullptr;
  if (!body.ok() || !body->is_object() || (name != nullptr && !name->is_string())) return false;
  const Result<Catalog::Model> model =
      catalog_.find(name == nullptr ? std::nullopt : std::optional(name->get<std::string>()), fits);
  if (!model.ok() || !(*model)->card().remote) return false;
  if (info.counts_tokens()) info.demand.prompt = relayed_tokens(*body, incoming.request.body.size());
  MISER_ASSIGN(wire::GenerationCall call, wire::verbatim_call(info.route, *std::move(body), info.received));
  free_body(incoming.request);
  MISER_TRY(std::move(memory).hand_to(call, (*model)->card(), false));
  // A route that runs no model, such as /tokenize, stays out of the model's metrics.
  if (!info.operation.empty()) info.model = (*model)->card().name;
  cap_tier(info, call, *incoming.responder);
  add_caller(info, call.envelope);
  if (call.requests.front().relays_encoding()) {
    MISER_ASSIGN(call.envelope.cache_control, cache_control_of(incoming.request, responses_ != nullptr));
  }
  MISER_ASSIGN(RequestObserver observer, tracker_.open(info));
  MISER_TRY(
      start_generation(*model, std::move(call), incoming.responder, error_shape(info.route), std::move(observer)));
  return true;
}

Status Routes::submit(wire::EncodingRoute route, Incoming& incoming, RequestInfo& info) {
  const auto fits = [route](const api::ModelCard& card) { return wire::serves(card, route); };
  MISER_ASSIGN(const bool relayed, relay(incoming, info, fits));
  if (relayed) return {};
  RequestMemory memory(memory_, info.tenant);
  const auto parse = [&] { return wire::parse_encoding(route, incoming.request.body, incoming.request.received); };
  MISER_ASSIGN(wire::EncodingCall call, memory.read(RequestMemory::kPlain, parse));
  free_body(incoming.request);
  MISER_ASSIGN(Catalog::Model model, catalog_.find(call.model, fits));
  info.model = model->card().name;
  if (auto warning = cap_tier(info, call.envelope.tier, *incoming.responder))
    call.form.warnings.push_back(*std::move(warning));
  add_caller(info, call.envelope);
  MISER_ASSIGN(call.envelope.cache_control, cache_control_of(incoming.request, responses_ != nullptr));
  describe(call.encoding, info);
  MISER_TRY(std::move(memory).hand_to(call, model->card()));
  MISER_ASSIGN(RequestObserver observer, tracker_.open(info));
  if (info.meter) model = policy::metered(std::move(model), info.meter);
  start_encoding(model, std::move(call), incoming.responder, std::move(observer), workers_);
  return {};
}

Status Routes::submit(Tensors /*kind*/, Incoming& incoming, RequestInfo& info) {
  const net::IncomingRequest& request = incoming.request;
  MISER_ASSIGN(const Catalog::Model model, tensor_model(catalog_, request.path, "/infer"));
  info.model = model->card().name;
  if (const std::string* coding = request.header("content-encoding"); coding != nullptr && *coding != "identity") {
    return invalid("a compressed body is not supported, and this one's Content-Encoding is {}", base::excerpt(*coding));
  }
  RequestMemory memory(memory_, info.tenant);
  const auto parse = [&] {
    return wire::parse_inference(request.body, request.header(wire::kHeaderLength), request.received);
  };
  MISER_ASSIGN(wire::TensorCall call, memory.read(RequestMemory::kPlain, parse));
  free_body(incoming.request);
  MISER_TRY(std::move(memory).hand_to(call));
  cap_tier(info, call.envelope.tier, *incoming.responder);
  add_caller(info, call.envelope);
  describe(call.inference, info);
  MISER_ASSIGN(RequestObserver observer, tracker_.open(info));
  start_inference(model, std::move(call), incoming.responder, std::move(observer), workers_);
  return {};
}

Status Routes::tensor_server(Incoming& incoming) {
  send_json(*incoming.responder, 200,
            {{"name", "miser"}, {"version", MISER_VERSION}, {"extensions", {"binary_tensor_data"}}});
  return {};
}

Status Routes::tensor_metadata(Incoming& incoming) {
  MISER_ASSIGN(const Catalog::Model model, tensor_model(catalog_, incoming.request.path, ""));
  send_json(*incoming.responder, 200,
            wire::model_metadata(model->card(), model->card().tensors.value_or(api::Signature())));
  return {};
}

Status Routes::tensor_readiness(Incoming& incoming) {
  MISER_ASSIGN(const Catalog::Model model, tensor_model(catalog_, incoming.request.path, "/ready"));
  if (tracker_.draining()) return shutting_down();
  send_json(*incoming.responder, 200, {{"name", model->card().name}, {"ready", true}});
  return {};
}

}  // namespace miser::server
