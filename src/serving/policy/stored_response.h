#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "serving/policy/response.h"

// A reply as another process stores it: a JSON object whose "version" is 1.
namespace miser::policy {

struct StoredResponse {
  Response response;
  int64_t unix_ms = 0;  // when it was stored
};

std::string stored_bytes(const Response& response, int64_t unix_ms);
std::optional<StoredResponse> read_stored(std::string_view bytes);  // nothing if it is damaged or of another version

}  // namespace miser::policy
