#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "loop/traces/trace.h"

// What the attributes and events of spans mean, under the names of OpenTelemetry GenAI, OpenInference, OpenLLMetry,
// the Vercel AI SDK, Langfuse and vLLM.
namespace miser::traces {

enum class Meaning : uint8_t {
  kind,
  model,
  tool_name,
  prompt_tokens,
  cached_tokens,
  cache_write_tokens,
  output_tokens,
  reasoning_tokens,
  usage,  // a JSON object of token counts
  first_token,
  first_token_at,  // a date and time
  queue,
  prefill,
  streamed,
  parameters,  // a JSON object of the request's settings
  error_type,
  exception_type,
  http_status,
  http_method,
  url,
  route,
  rpc,
  database,
  input_sketch,
  output_sketch,
  // A span may have several pieces of each of these.
  tools,
  system,
  input,
  output,
};
inline constexpr size_t kMeanings = static_cast<size_t>(Meaning::output) + 1;

inline constexpr int kIndexedRank = 1;  // of messages that are spread over attributes such as gen_ai.prompt.0.content

struct Rule {
  Meaning meaning;
  int rank = 0;     // of a span's attributes with one meaning, those of the lowest rank count
  double unit = 1;  // a duration's unit in ms
};

// Nothing for an attribute that miser does not read.
std::optional<Rule> rule_for(std::string_view key);

// From a value of Meaning::kind, in any case.
std::optional<SpanKind> kind_named(std::string_view value);
std::string_view name_of(SpanKind kind);

bool is_vector_store(std::string_view database);
bool marks_first_token(std::string_view event);

}  // namespace miser::traces
