#include "serving/wire/openai_error.h"

#include <map>

namespace miser::wire {

int http_status(const Error& error) {
  switch (error.kind) {
    case ErrorKind::invalid:
    case ErrorKind::usage:
      return 400;
    case ErrorKind::forbidden:
      return 403;
    case ErrorKind::upstream:
      return 502;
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
  const char* type = http_status(error) >= 500 ? "server_error" : "invalid_request_error";
  if (error.kind == ErrorKind::overloaded) type = "rate_limit_error";
  return {{"error",
           {{"message", error.message},
            {"type", type},
            {"param", base::text_or_null(error.field)},
            {"code", base::text_or_null(error.code)}}}};
}

Json anthropic_error_json(const Error& error, int status) {
  static const std::map<int, std::string_view> kTypes = {
      {401, "authentication_error"}, {403, "permission_error"}, {404, "not_found_error"}, {413, "request_too_large"},
      {429, "rate_limit_error"},     {500, "api_error"},        {502, "api_error"},       {503, "overloaded_error"},
      {504, "timeout_error"}};
  Json json = {{"type", "error"}, {"error", error_json(error)["error"]}};
  if (kTypes.contains(status)) json["error"]["type"] = kTypes.at(status);
  return json;
}

}  // namespace miser::wire
