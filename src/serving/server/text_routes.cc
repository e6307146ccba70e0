// The routes that show how a model reads text.
#include "serving/server/routes.h"
#include "serving/wire/context_fields.h"
#include "serving/wire/text_calls.h"

namespace miser::server {
namespace {

// Answers {`output`: result}. An error that names no field is blamed on `input`.
template <class Input, class Method>
Status convert(const Catalog& catalog, const Result<wire::TextCall<Input>>& call, const char* input, Method method,
               const char* output, net::Responder& responder) {
  MISER_TRY(call);
  MISER_ASSIGN(const Catalog::Model service, catalog.find(call->model));
  auto result = ((*service).*method)(call->input);
  if (result.ok()) return send_result(responder, Json::object({{output, *std::move(result)}}));
  Error error = result.error();
  if (error.field.empty()) error.field = input;
  return error;
}

}  // namespace

Status Routes::count_tokens(Visit& visit) {
  MISER_ASSIGN(const wire::GenerationCall call,
               wire::parse_generation(wire::Endpoint::messages, visit.request.body, {}));
  MISER_ASSIGN(const Catalog::Model service, catalog_.find(call.model, can_generate));
  MISER_ASSIGN(const int tokens, service->count_tokens(std::get<api::Chat>(call.requests.front().prompt)));
  return send_result(*visit.responder, Json{{"input_tokens", tokens}});
}

Status Routes::tokenize(Visit& visit) {
  return convert(catalog_, wire::parse_tokenize(visit.request.body), "content", &api::Service::tokenize, "tokens",
                 *visit.responder);
}

Status Routes::detokenize(Visit& visit) {
  return convert(catalog_, wire::parse_detokenize(visit.request.body), "tokens", &api::Service::detokenize, "content",
                 *visit.responder);
}

Status Routes::apply_template(Visit& visit) {
  MISER_ASSIGN(auto call, wire::parse_apply_template(visit.request.body));
  MISER_ASSIGN(const Catalog::Model service, catalog_.find(call.model, can_generate));
  call.input.tenant = visit.account ? visit.account->tenant : 0;
  MISER_ASSIGN(api::Rendering rendering, service->apply_template(call.input));
  Json answer = {{"prompt", std::move(rendering.prompt)}};
  if (rendering.context) answer["context"] = wire::context_json(*rendering.context);
  return send_result(*visit.responder, answer);
}

}  // namespace miser::server
