#include "serving/wire/openai_error.h"

namespace miser::wire {

int http_status(const Error& error) {
  switch (error.kind) {
    case ErrorKind::invalid:
    case ErrorKind::usage:
      return 400;
    case ErrorKind::not_found:
      return 404;
    case ErrorKind::overloaded:
      return 429;
    case ErrorKind::unavailable:
      return 503;
    case ErrorKind::timeout:
      return 504;
    case ErrorKind::internal:
    case ErrorKind::missed:
      break;
  }
  return 500;
}

Json error_json(const Error& error) {
  const auto or_null = [](const std::string& text) { return text.empty() ? Json() : Json(text); };
  const char* type = http_status(error) >= 500 ? "server_error" : "invalid_request_error";
  if (error.kind == ErrorKind::overloaded) type = "rate_limit_error";
  return {
      {"error",
       {{"message", error.message}, {"type", type}, {"param", or_null(error.field)}, {"code", or_null(error.code)}}}};
}

}  // namespace miser::wire
