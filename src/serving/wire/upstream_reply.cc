#include "serving/wire/upstream_reply.h"

#include <algorithm>
#include <charconv>

#include "core/api/request.h"
#include "core/base/json.h"

namespace miser::wire {
namespace {

constexpr size_t kLongestQuotedError = 1000;
constexpr double kMostStated = 1e9;

Json taken(Json& object, std::string_view key) {
  if (!object.is_object()) return {};
  for (auto& [name, value] : object.get_ref<Json::object_t&>()) {
    if (name == key) return std::move(value);
  }
  return {};
}

std::string taken_text(Json& object, std::string_view key) {
  Json value = taken(object, key);
  return value.is_string() ? std::move(value.get_ref<std::string&>()) : "";
}

std::optional<double> taken_figure(Json& object, std::string_view key) {
  const Json value = taken(object, key);
  return value.is_number() && value >= 0 && value <= kMostStated ? std::optional(value.get<double>()) : std::nullopt;
}

int taken_count(Json& object, std::string_view key) { return static_cast<int>(taken_figure(object, key).value_or(0)); }

std::optional<base::Duration> taken_ms(Json& object, std::string_view key) {
  const std::optional<double> ms = taken_figure(object, key);
  if (!ms) return std::nullopt;
  return std::chrono::duration_cast<base::Duration>(base::Seconds(*ms / 1000));
}

// The members that have not been taken, or null if there is none.
Json left_of(Json& object) {
  Json rest;
  if (!object.is_object()) return rest;
  for (auto& [key, value] : object.get_ref<Json::object_t&>()) {
    if (value.is_null()) continue;
    if (rest.is_null()) rest = Json::object();
    rest.get_ref<Json::object_t&>().emplace_back(key, std::move(value));
  }
  return rest;
}

void keep_left(Json& object, const char* place, Json& unknown) {
  if (Json rest = left_of(object); !rest.is_null()) unknown[place] = std::move(rest);
}

api::TokenScore score_of(Json& entry) {
  const Json logprob = taken(entry, "logprob");
  api::TokenScore score = {.bytes = taken_text(entry, "token"),
                           .logprob = logprob.is_number() ? logprob.get<float>() : 0};
  if (const Json bytes = taken(entry, "bytes"); bytes.is_array()) {
    score.bytes.clear();
    for (const Json& byte : bytes) score.bytes += static_cast<char>(byte.is_number_integer() ? byte.get<int>() : 0);
  }
  return score;
}

// Chats have `content`; completions have lists side by side.
std::vector<api::ScoredToken> scores_of(Json logprobs) {
  std::vector<api::ScoredToken> scores;
  for (Json& entry : taken(logprobs, "content")) {
    scores.push_back({score_of(entry)});
    for (Json& other : taken(entry, "top_logprobs")) scores.back().top.push_back(score_of(other));
  }
  const Json tokens = taken(logprobs, "tokens");
  const Json values = taken(logprobs, "token_logprobs");
  const Json tops = taken(logprobs, "top_logprobs");
  const auto number = [](const Json& value) { return value.is_number() ? value.get<float>() : 0.0F; };
  for (size_t i = 0; tokens.is_array() && values.is_array() && i < std::min(tokens.size(), values.size()); ++i) {
    scores.push_back({{0, tokens[i].is_string() ? tokens[i].get<std::string>() : "", number(values[i])}});
    if (!tops.is_array() || i >= tops.size() || !tops[i].is_object()) continue;
    for (const auto& [token, value] : tops[i].get_ref<const Json::object_t&>()) {
      scores.back().top.push_back({0, token, number(value)});
    }
  }
  return scores;
}

Error stated_error(ErrorKind kind, Json document, std::string_view text) {
  if (document.is_array() && !document.empty()) document = Json(document[0]);
  Json details = base::member(document, "error") != nullptr ? taken(document, "error") : std::move(document);
  std::string message = details.is_string() ? details.get<std::string>() : taken_text(details, "message");
  if (message.empty()) message = text;
  Error error = {kind, message.substr(0, kLongestQuotedError), taken_text(details, "param"),
                 taken_text(details, "code")};
  if (taken_text(details, "type") == "exceed_context_size_error") error.code = "context_length_exceeded";
  return error;
}

api::FinishReason finish_named(std::string_view name) {
  if (name == "length" || name == "model_length") return api::FinishReason::length;
  if (name == "tool_calls" || name == "function_call") return api::FinishReason::tool_calls;
  return name == "content_filter" ? api::FinishReason::filtered : api::FinishReason::stop;
}

Error no_reply(std::string_view document) {
  return {ErrorKind::upstream, "it sent what is no reply: " + base::excerpt(std::string(document.substr(0, 200))), "",
          "upstream_malformed"};
}

}  // namespace

Result<std::vector<api::Delta>> UpstreamReply::read(std::string_view document) {
  Result<Json> parsed = base::parse_json(document);
  if (!parsed.ok() || !parsed->is_object()) return no_reply(document);
  Json& chunk = *parsed;
  if (base::member(chunk, "error") != nullptr || taken_text(chunk, "object") == "error") {
    return stated_error(ErrorKind::upstream, std::move(chunk), document);
  }
  Json choices = taken(chunk, "choices");
  if (!choices.is_null() && !choices.is_array()) return no_reply(document);
  for (const char* own :
       {"id", "created", "model", "system_fingerprint", "service_tier", "obfuscation", "context", "served_by"}) {
    taken(chunk, own);
  }
  read_totals(chunk);
  std::vector<api::Delta> deltas;
  for (Json& choice : choices) {
    MISER_ASSIGN(api::Delta delta, read_choice(choice));
    if (!delta.empty()) deltas.push_back(std::move(delta));
  }
  const Json rest = left_of(chunk);
  if (!rest.is_null())
    api::join_unknown(rest, (deltas.empty() ? remote_.unknown : deltas.front().unknown)["reply"], false);
  return deltas;
}

Result<api::Delta> UpstreamReply::read_choice(Json& choice) {
  api::Delta delta = {.choice = taken_count(choice, "index"), .text = taken_text(choice, "text")};
  if (!choice.is_object() || delta.choice >= std::ssize(finished_)) return no_reply(base::to_text(choice));
  Json message = taken(choice, choice.contains("delta") ? "delta" : "message");
  taken(message, "role");
  // Content in parts is left as it is.
  if (const Json* content = base::member(message, "content"); content != nullptr && content->is_string()) {
    delta.text = taken_text(message, "content");
  }
  for (const char* key : {"reasoning", "reasoning_content"}) {
    if (std::string text = taken_text(message, key); !text.empty()) delta.reasoning = std::move(text);
  }
  output_bytes_ += std::ssize(delta.text) + std::ssize(delta.reasoning);
  for (Json& call : taken(message, "tool_calls")) {
    Json function = taken(call, "function");
    api::CallDelta& more = delta.calls.emplace_back(api::CallDelta{.name = taken_text(function, "name")});
    more.index = last_call_ =
        static_cast<int>(taken_figure(call, "index").value_or(std::max(0, last_call_ + (more.name.empty() ? 0 : 1))));
    const Json arguments = taken(function, "arguments");
    more.arguments = arguments.is_string() ? arguments.get<std::string>()
                     : arguments.is_null() ? ""
                                           : base::to_text(arguments);
    more.id = taken_text(call, "id");
    taken(call, "type");
    more.unknown = left_of(call);
    output_bytes_ += std::ssize(more.name) + std::ssize(more.arguments);
  }
  delta.scores = scores_of(taken(choice, "logprobs"));
  const std::string reason = taken_text(choice, "finish_reason");
  if (reason == "error" || reason == "abort") {
    return Error{ErrorKind::upstream, fmt::format("it ended the reply with the finish_reason \"{}\"", reason), "",
                 "upstream_cut"};
  }
  // Some repeat the ending beside the usage.
  if (finished_[delta.choice]) return api::Delta();
  if (!reason.empty()) {
    delta.finish = finish_named(reason);
    finished_[delta.choice] = true;
  }
  keep_left(message, "message", delta.unknown);
  keep_left(choice, "choice", delta.unknown);
  return delta;
}

void UpstreamReply::read_totals(Json& chunk) {
  if (Json usage = taken(chunk, "usage"); usage.is_object()) {
    has_usage_ = true;
    usage_.prompt_tokens = taken_count(usage, "prompt_tokens");
    usage_.completion_tokens = taken_count(usage, "completion_tokens");
    taken(usage, "total_tokens");
    Json details = usage;
    Json prompt = taken(details, "prompt_tokens_details");
    Json completion = taken(details, "completion_tokens_details");
    usage_.cached_tokens = taken_count(prompt, "cached_tokens");
    usage_.reasoning_tokens = taken_count(completion, "reasoning_tokens");
    keep_left(usage, "usage", remote_.unknown);
  }
  if (Json timings = taken(chunk, "timings"); timings.is_object()) {
    if (const auto cached = taken_figure(timings, "cache_n")) usage_.cached_tokens = static_cast<int>(*cached);
    usage_.drafts = {taken_count(timings, "draft_n"), taken_count(timings, "draft_n_accepted")};
    remote_.queue = taken_ms(timings, "queue_ms");
    remote_.prefill = taken_ms(timings, "prompt_ms");
    if (remote_.prefill) *remote_.prefill += taken_ms(timings, "tokenize_ms").value_or(base::Duration());
  }
  for (const Json& warning : taken(chunk, "warnings")) {
    warnings_.push_back(warning.is_string() ? warning.get<std::string>() : base::to_text(warning));
  }
}

bool UpstreamReply::complete() const { return std::count(finished_.begin(), finished_.end(), false) == 0; }

api::Finished UpstreamReply::finish(int estimated_prompt_tokens) && {
  if (!has_usage_) {
    usage_.prompt_tokens = estimated_prompt_tokens;
    usage_.completion_tokens = api::estimated_tokens(output_bytes_);
    warnings_.emplace_back("the upstream stated no usage, so the token counts are estimates");
  }
  usage_.cached_tokens = std::min(usage_.cached_tokens, usage_.prompt_tokens);
  return {.usage = usage_, .warnings = std::move(warnings_), .remote = std::move(remote_)};
}

Error upstream_error(std::optional<int> given, std::string_view body) {
  const int status = given.value_or(0);
  // Its words may quote the gateway's own key.
  if (status == 401 || status == 403) {
    return {ErrorKind::upstream, fmt::format("it refused the gateway's key with status {}", status), "",
            "upstream_key"};
  }
  const bool own_fault = status >= 400 && status < 500 && status != 402 && status != 408 && status != 409;
  const ErrorKind kind = status == 429   ? ErrorKind::overloaded
                         : status == 404 ? ErrorKind::not_found
                         : status == 503 ? ErrorKind::unavailable
                         : own_fault     ? ErrorKind::invalid
                                         : ErrorKind::upstream;
  Result<Json> document = base::parse_json(body);
  Error error = stated_error(kind, document.ok() ? *std::move(document) : Json(), body);
  if ((kind == ErrorKind::invalid || !given) && !error.message.empty()) return error;
  return error.within(fmt::format("it answered with status {}", status));
}

std::optional<int> stated_prompt_tokens(std::string_view document) {
  constexpr std::string_view kKey = "\"prompt_tokens\":";
  const size_t at = document.rfind(kKey);
  if (at == std::string_view::npos) return std::nullopt;
  document.remove_prefix(std::min(document.find_first_not_of(' ', at + kKey.size()), document.size()));
  int count = 0;
  std::from_chars(document.data(), document.data() + document.size(), count);
  return std::max(count, 0);
}

}  // namespace miser::wire
