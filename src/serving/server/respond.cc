#include "serving/server/respond.h"

#include "serving/wire/openai_error.h"

namespace miser::server {

void send_json(net::Responder& responder, int status, const Json& document) {
  responder.send(status, kJsonType, base::to_text(document));
}

Status send_result(net::Responder& responder, const Result<Json>& document) {
  MISER_TRY(document);
  send_json(responder, 200, *document);
  return {};
}

ErrorShape error_shape(std::string_view path) {
  if (path.starts_with("/v2")) return ErrorShape::plain;
  return path.starts_with("/v1/messages") ? ErrorShape::anthropic : ErrorShape::openai;
}

void send_error(net::Responder& responder, const Error& error, ErrorShape shape, std::optional<int> status) {
  if (error.kind == ErrorKind::overloaded || error.kind == ErrorKind::unavailable) {
    responder.add_header("Retry-After", std::to_string(error.retry_after));
  }
  const int code = status.value_or(wire::http_status(error));
  if (shape == ErrorShape::plain) return send_json(responder, code, {{"error", error.message}});
  send_json(responder, code,
            shape == ErrorShape::openai ? wire::error_json(error) : wire::anthropic_error_json(error, code));
}

}  // namespace miser::server
