#include "serving/wire/client/error.h"

#include <algorithm>
#include <cctype>
#include <charconv>
#include <initializer_list>
#include <utility>

#include "core/api/service.h"
#include "core/base/words.h"
#include "serving/wire/loose_json.h"

namespace miser::wire {
namespace {

using Phrases = std::initializer_list<std::string_view>;

constexpr size_t kLongestQuotedError = 1000;
constexpr std::string_view kOverflowCode = "context_length_exceeded";

// The object that has the message. Gemini sends it in a list.
Json error_details(std::string_view body) {
  Result<Json> parsed = base::parse_json(body);
  Json document = parsed.ok() ? *std::move(parsed) : Json();
  if (document.is_array() && !document.empty()) document = Json(document[0]);
  return base::member(document, "error") != nullptr ? loose::taken(document, "error") : document;
}

// Empty if there is no string where servers put one.
std::string_view message_in(const Json& error) {
  if (error.is_string()) return error.get_ref<const std::string&>();
  if (error.is_array() && !error.empty()) return message_in(error[0]);
  for (const char* key : {"error", "message", "detail", "errorText"}) {
    const Json* inner = base::member(error, key);
    if (const std::string_view words = inner != nullptr ? message_in(*inner) : ""; !words.empty()) return words;
  }
  return {};
}

bool says_any(std::string_view words, Phrases phrases) {
  return std::ranges::any_of(phrases, [&](auto phrase) { return words.find(phrase) != std::string_view::npos; });
}

// The number that follows the first of the phrases to have one, or 0. Counts of characters or of output are passed
// over.
int number_after(std::string_view words, Phrases phrases) {
  for (const std::string_view phrase : phrases) {
    const size_t found = words.find(phrase);
    if (found == std::string_view::npos) continue;
    int number = 0;
    const char* const end = words.data() + words.size();
    const std::string_view unit(std::from_chars(words.data() + found + phrase.size(), end, number).ptr, end);
    const auto is_unit = [&](std::string_view other) { return unit.starts_with(other); };
    if (number > 0 && std::ranges::none_of(Phrases{" characters", " input characters", " output"}, is_unit))
      return number;
  }
  return 0;
}

// The providers' sentences are in error_test.cc. The words are in lower case.
bool says_overflow(std::string_view words) {
  return says_any(words, {"maximum context length",
                          "prompt is too long",
                          "prompt too long",
                          "input is too long",
                          "exceeds the context window",
                          "exceeds the available context size",
                          "exceeds the context length",
                          "than the context length",
                          "than the model's context length",
                          "context length is only",
                          "maximum model length",
                          "maximum prompt length",
                          "maximum allowed input length",
                          "exceeds the maximum number of tokens allowed",
                          "reduce the length of the messages",
                          "tokens exceed the configured limit",
                          "tokens) exceeds the maximum allowed length",
                          "larger than the max context size",
                          "exceed context limit",
                          "context window exceeds limit",
                          "exceeded model token limit",
                          "context length exceeded",
                          "`inputs` tokens + `max_new_tokens`"});
}

// Where a sentence counts the prompt apart from the reply, the prompt's count is taken.
base::Overflow stated_sizes(std::string_view words) {
  const int tokens = number_after(words, {"your request has ", "contains at least ",
                                          "resulted in ",      "prompt is too long: ",
                                          "request (",         "input token count (",
                                          "request contains ", "prompt contains ",
                                          "input (",           "input length (",
                                          "input length ",     "prompt (length ",
                                          "context limit: ",   "n_keep: ",
                                          "given: ",           "you passed ",
                                          "tokens (",          " tokens: ",
                                          "a total of ",       "you requested about ",
                                          "you requested ",    "(requested: "});
  const int limit = number_after(
      words, {"maximum context length is ", "maximum context length of ", "context size (", "tokens > ",
              "tokens allowed (", "maximum prompt length is ", "too large for model with ", "context length (",
              "n_ctx: ", "configured limit of ", "context length is only ", "maximum model length of ",
              "token limit: ", "must be <= ", "allowed length (", "allowed input length of ", " > "});
  return {tokens, limit};
}

Error relayed_overflow(std::string_view message, base::Overflow sizes, std::string_view field) {
  if (sizes.limit > 0 && sizes.tokens >= sizes.limit) return api::context_overflow(sizes.tokens, sizes.limit, field);
  const std::string limit = sizes.limit > 0 ? fmt::format("{} tokens", sizes.limit) : "exceeded";
  return {.message = fmt::format("This model's maximum context length is {}. Your input exceeds the context window of "
                                 "this model. The upstream says: {}",
                                 limit, message),
          .field = std::string(field),
          .code = std::string(kOverflowCode),
          .overflow = sizes,
          .quoted_bytes = message.size()};
}

ErrorKind kind_of_status(int status) {
  const bool own_fault = status >= 400 && status < 500 && status != 402 && status != 408 && status != 409;
  return status == 429                    ? ErrorKind::overloaded
         : status == 404                  ? ErrorKind::not_found
         : status == 503 || status == 529 ? ErrorKind::unavailable
         : own_fault                      ? ErrorKind::invalid
                                          : ErrorKind::upstream;
}

std::optional<int> status_in(const Json& details) {
  for (const char* key : {"code", "status_code", "status"}) {
    const Json& value = loose::at(details, key);
    const std::optional<int> number =
        base::parse_number<int>(value.is_number() ? value.dump() : loose::text_at(details, key));
    if (number >= 400 && number < 600) return number;
  }
  constexpr std::pair<int, std::string_view> kNames[] = {
      {404, "model_not_found not_found_error"},
      {429, "rate_limit_error rate_limit_exceeded"},
      {503, "shutting_down model_loading circuit_open no_upstream overloaded_error unavailable_error"},
      {401, "authentication_error invalid_api_key"},
      {400, "invalid_request_error"}};
  for (const char* key : {"code", "type"}) {
    for (const auto& [status, names] : kNames) {
      if (loose::is_among(loose::text_at(details, key), names)) return status;
    }
  }
  return std::nullopt;
}

// Where the name stands as a word of its own, or npos.
size_t place_of_name(std::string_view words, std::string_view name) {
  const auto is_inner = [&](size_t i) {
    return i < words.size() && (std::isalnum(static_cast<unsigned char>(words[i])) != 0 || words[i] == '_');
  };
  size_t found = words.find(name);
  while (found != std::string_view::npos && (is_inner(found - 1) || is_inner(found + name.size())))
    found = words.find(name, found + 1);
  return found;
}

// Without a limit the reply ends at the server's own, which is the lower.
bool blames_limit(std::string_view words) {
  const base::Overflow sizes = stated_sizes(words);
  if (sizes.limit > 0 && sizes.tokens >= sizes.limit) return false;
  if (says_any(words, {"max_tokens is too large", "'max_completion_tokens' is too large",
                       "max_completion_tokens is too large", "cannot be greater than max_model_len"}))
    return true;
  return says_overflow(words) && says_any(words, {" in the completion", " for the completion", " output tokens",
                                                  " in the output", "`max_tokens` exceed", "+ `max_new_tokens`"});
}

uint32_t traits_asked_for(std::string_view words) {
  uint32_t traits = 0;
  if (says_any(words, {"missing a thought_signature", "missing a `thought_signature`"}))
    traits |= Provider::kNeedsSignature;
  if (says_any(words, {"reasoning_content"}) && says_any(words, {"must be passed back", "is missing", "missing `"}))
    traits |= Provider::kNeedsReasoning;
  if (says_any(words, {"does not support tools"})) traits |= Provider::kNoTools;
  if (says_any(words, {"with a length of 9"})) traits |= Provider::kNineCharacterIds;
  if (says_any(words, {"role 'user' after role 'tool'"})) traits |= Provider::kNoUserAfterTool;
  if (says_any(words, {"must be followed by tool messages", "with role 'tool' must be a response to"}))
    traits |= Provider::kPairedCalls;
  // OpenRouter passes this on from OpenAI's models. Its other models take any shape.
  if (says_any(words, {"invalid schema for response_format"})) traits |= Provider::kClosedSchemas;
  if (says_any(words, {"2 or more assistant messages at the end"})) traits |= Provider::kOneLastAssistant;
  if (says_any(words, {"invalid tool_choice type"})) traits |= Provider::kWordChoice;
  if (says_any(words, {"'response_format.type' must be 'json_schema'"})) traits |= Provider::kNoJsonMode;
  return traits;
}

}  // namespace

bool is_caused_by_request(const Error& error) {
  return error.code == kUnreadableOutput ||
         loose::is_among(error.code, "unsupported_parameter deadline_unreachable deadline_missed");
}

std::string error_words(std::string_view body) {
  const Json details = error_details(body);
  const std::string_view words = message_in(details);
  return std::string(words.empty() ? body : words);
}

std::optional<int> stated_status(std::string_view event) { return status_in(error_details(event)); }

Error upstream_error(std::optional<int> given, std::string_view body, std::string_view prompt_field) {
  Json details = error_details(body);
  const int status = given ? *given : status_in(details).value_or(0);
  // Its words may quote the gateway's own key.
  if (status == 401 || status == 403) {
    return {ErrorKind::upstream, fmt::format("it refused the gateway's key with status {}", status), "",
            "upstream_key"};
  }
  std::string message(message_in(details));
  // OpenRouter's own message may only say that its provider failed.
  if (const auto raw = loose::text_at(loose::at(details, "metadata"), "raw"); !raw.empty()) message.append(": ") += raw;
  if (message.empty()) message = body;
  Error error = {kind_of_status(status), message.substr(0, kLongestQuotedError), loose::taken_text(details, "param"),
                 loose::taken_text(details, "code")};
  error.quoted_bytes = error.message.size();
  const auto as_invalid = [&error](std::string_view code) {
    return Error{
        .message = error.message, .field = error.field, .code = std::string(code), .quoted_bytes = error.quoted_bytes};
  };

  const std::string words = base::lower_case(error.message);
  const bool is_named = error.code == kOverflowCode || loose::text_at(details, "type") == "exceed_context_size_error" ||
                        loose::text_at(loose::at(details, "metadata"), "error_type") == kOverflowCode;
  if (error.kind != ErrorKind::overloaded && (is_named || says_overflow(words))) {
    if (prompt_field.empty()) return as_invalid(kOverflowCode);
    base::Overflow sizes = stated_sizes(words);
    if (const int context = loose::taken_count(details, "n_ctx"); context > 0)
      sizes = {loose::taken_count(details, "n_prompt_tokens"), context};
    return relayed_overflow(error.message, sizes, prompt_field);
  }
  // llama-server and Ollama give these the status 500.
  if (error.kind == ErrorKind::upstream) {
    if (says_any(words, {"json schema conversion failed", "invalid json schema in format",
                         "vocabulary required for format", "jinja exception"})) {
      return as_invalid("unsupported_parameter");
    }
    if (says_any(words, {"failed to parse input at pos", "failed to parse tool call", "error parsing tool call",
                         "unexpected empty grammar stack"}))
      error.code = kUnreadableOutput;
  }
  if ((error.kind == ErrorKind::invalid || !given) && !error.message.empty()) return error;
  return error.within(fmt::format("it answered with status {}", status));
}

bool is_keep_alive(std::string_view type, std::string_view data) {
  constexpr std::string_view kNames = "ping keepalive keep-alive keep_alive heartbeat";
  constexpr size_t kLongestPing = 64;
  data = base::trimmed(data);
  if (data.empty() || data.starts_with(':') || (!type.empty() && loose::is_among(type, kNames))) return true;
  if (data.size() > kLongestPing) return false;
  const Result<Json> document = base::parse_json(data);
  return loose::is_among(document.ok() ? loose::text_at(*document, "type") : data, kNames);
}

std::optional<UpstreamDialect> corrected(UpstreamDialect dialect, std::string_view refusal, std::string_view fields) {
  // Fields that can be dropped: the answer is still right without them, or the gateway does their job itself.
  constexpr std::string_view kDispensable =
      "stream_options reasoning_effort thinking_token_budget parallel_tool_calls verbosity store user metadata "
      "prompt_cache_key prompt_cache_retention safety_identifier service_tier add_generation_prompt "
      "continue_final_message reasoning.summary";
  const UpstreamDialect before = dialect;
  const std::string words = base::lower_case(refusal);
  const auto names = [&](std::string_view name) { return place_of_name(words, name) != std::string_view::npos; };
  const auto refuse = [&](std::string_view field) {
    if (loose::is_among(field, fields) && !dialect.refuses(field)) dialect.refused.append(field) += ' ';
  };
  const bool has_limit = loose::is_among("max_tokens", fields) || loose::is_among("max_completion_tokens", fields);
  dialect.learned |= traits_asked_for(words);
  if (says_any(words, {"does not support thinking", "invalid reasoning value"})) refuse("reasoning_effort");
  // Another account's cannot be decrypted, and a model that does not reason has none.
  if (says_any(words, {"encrypted content", "invalid_encrypted_content"})) refuse("encrypted_content");
  if (has_limit && blames_limit(words)) {
    // A completion without a limit would get OpenAI's default of 16 tokens.
    if (!loose::is_among("prompt", fields)) dialect.learned |= Provider::kNoLimit;
  } else if (says_any(words, {"unsupported", "not supported", "does not support", "not permitted", "not allowed",
                              "unknown ", "unrecognized", "unexpected", "additional properties", " both "})) {
    for (const std::string& field : base::split(kDispensable, ' ')) {
      if (names(field)) refuse(field);
    }
    if (names("reasoning.effort")) refuse("reasoning_effort");
    const bool in_messages = names("messages");
    if (!dialect.has(Provider::kNeedsReasoning) &&
        (names("reasoning_content") || (in_messages && (names("reasoning") || names("reasoning_details")))))
      dialect.learned |= Provider::kNoReasoning;
    if (in_messages &&
        std::ranges::any_of(Phrases{"extra_content", "provider_specific_fields", "annotations", "refusal"}, names))
      dialect.learned |= Provider::kPlainMessages;
    // A message such as "max_tokens is not supported, use max_completion_tokens" names the refused field first.
    const size_t old_name = place_of_name(words, "max_tokens");
    const size_t new_name = place_of_name(words, "max_completion_tokens");
    if (old_name < new_name && new_name != std::string_view::npos && !dialect.refuses("max_completion_tokens"))
      refuse("max_tokens");
    if (new_name < old_name && !dialect.refuses("max_tokens")) refuse("max_completion_tokens");
  }
  dialect.learned &= ~dialect.provider->traits;
  return dialect == before ? std::nullopt : std::optional(std::move(dialect));
}

UpstreamDialect lasting(UpstreamDialect dialect) {
  dialect.learned &= ~uint32_t{Provider::kNoLimit};
  for (const std::string& field : base::split(std::exchange(dialect.refused, ""), ' ')) {
    if (!loose::is_among(field, "reasoning_effort verbosity service_tier encrypted_content"))
      dialect.refused.append(field) += ' ';
  }
  return dialect;
}

}  // namespace miser::wire
