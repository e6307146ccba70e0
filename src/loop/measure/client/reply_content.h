#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "core/base/result.h"
#include "core/run/record.h"
#include "loop/measure/client/target.h"

namespace miser::measure {

// What one JSON document holds: an event, a line or a whole reply.
struct Content {
  std::string text;
  size_t reasoning_bytes = 0;
  size_t tool_bytes = 0;
  bool other_output = false;  // a tool call, an embedding, or whatever else than text a pointer leads to
  std::string finish_reason;
  std::optional<bool> done;  // as Ollama marks each line
  std::optional<std::string> error;
};

// Nothing if it is not JSON. The server's figures go to `record`.
std::optional<Content> read_content(std::string_view document, const Target& target, run::Record& record);

Status check_pointer(const std::string& pointer);

}  // namespace miser::measure
