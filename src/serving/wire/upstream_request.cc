#include "serving/wire/upstream_request.h"

#include <algorithm>

#include "core/api/documents.h"
#include "serving/wire/json_text.h"
#include "serving/wire/openai_chat.h"
#include "serving/wire/openai_request.h"

namespace miser::wire {
namespace {

using UpstreamKind = UpstreamDialect::Kind;

// A changed text takes the place of the text parts. Images and the like stay.
Json content_with(const std::string& text, Json sent) {
  Status ignored;
  if (read_content(Field(sent, "", ignored)).value_or("") == text) return sent;
  if (!sent.is_array()) return text;
  Json parts = Json::array({{{"type", "text"}, {"text", text}}});
  for (Json& part : sent) {
    if (base::member(part, "text") == nullptr) parts.push_back(std::move(part));
  }
  return parts;
}

Json restored_message(const Json& message, Json result) {
  if (const Json* text = base::member(message, "content")) {
    result["content"] = content_with(text->get_ref<const std::string&>(), result["content"]);
  }
  if (base::member(result, "tool_calls") == nullptr) return result;
  for (Json& call : result["tool_calls"]) {
    const Json* function = base::member(call, "function");
    const Json* arguments = function == nullptr ? nullptr : base::member(*function, "arguments");
    if (arguments != nullptr && !arguments->is_string()) call["function"]["arguments"] = base::to_text(*arguments);
  }
  return result;
}

// Returns the messages, as a list without its brackets: they are the bulk, and need no copy.
std::string write_chat(const api::Chat& chat, UpstreamDialect dialect, Json& body) {
  if (!chat.documents.empty() && dialect.kind != UpstreamKind::miser) {
    return write_chat(api::with_documents_in_message(chat), dialect, body);
  }
  std::string messages;
  for (const Json& message : chat.messages) {
    const Json* sent = base::member(message, api::kMessageAsSent);
    next_item(messages) += sent == nullptr ? base::to_text(message) : base::to_text(restored_message(message, *sent));
  }
  if (chat.prefill) next_item(messages) += base::to_text({{"role", "assistant"}, {"content", *chat.prefill}});
  if (!chat.documents.empty()) body["documents"] = chat.documents;
  if (dialect.self_hosted() && !chat.template_options.empty()) body["chat_template_kwargs"] = chat.template_options;
  return messages;
}

void write_sampling(const api::Request& request, UpstreamDialect dialect, bool is_chat, Json& body) {
  if (request.max_tokens) {
    const bool modern = body.contains("max_completion_tokens") || (is_chat && dialect.max_completion_tokens);
    body.erase("max_tokens");
    body[modern ? "max_completion_tokens" : "max_tokens"] = *request.max_tokens;
  }
  if (const auto temperature = request.sampling.temperature) {
    const Json* sent = base::member(body, "temperature");
    if (sent == nullptr || !sent->is_number() || sent->get<float>() != *temperature) body["temperature"] = *temperature;
  }
  if (request.top_logprobs && (base::member(body, "logprobs") == nullptr || body["logprobs"] == false)) {
    body["logprobs"] = is_chat ? Json(true) : Json(*request.top_logprobs);
  }
}

// All tenants reach an upstream under one key, so only a salt keeps their prompts apart in its cache.
void write_own_fields(const api::Request& request, UpstreamDialect dialect, base::TimePoint now, Json& body,
                      std::vector<std::string>& warnings) {
  const bool is_miser = dialect.kind == UpstreamKind::miser;
  const auto lacks = [&](const char* field) { warnings.push_back(fmt::format("the upstream has no {}", field)); };
  if (const std::string salt = (request.account ? request.account->id : "") + request.cache_salt; dialect.salts()) {
    if (!salt.empty()) body["cache_salt"] = salt;
  } else if (!request.cache_salt.empty()) {
    lacks("cache_salt");
  }
  if (!request.cache)
    is_miser || dialect.kind == UpstreamKind::llama ? void(body["cache_prompt"] = false) : lacks("cache_prompt");
  if (!request.speculate) is_miser ? void(body["speculate"] = false) : lacks("speculate");
  if (!is_miser) return;
  if (request.tier != api::Tier::standard) body["service_tier"] = tier_name(request.tier);
  if (request.deadline) body["deadline_ms"] = std::max(1.0, base::to_ms(request.received + *request.deadline - now));
}

}  // namespace

UpstreamDialect::Kind UpstreamDialect::kind_of(std::string_view owned_by) {
  if (owned_by == "miser") return Kind::miser;
  if (owned_by == "vllm") return Kind::vllm;
  if (owned_by == "llamacpp") return Kind::llama;
  return owned_by == "sglang" ? Kind::sglang : Kind::other;
}

UpstreamRequest upstream_request(const api::Request& request, const std::string& model, UpstreamDialect dialect,
                                 base::TimePoint now) {
  constexpr size_t kMostAddedMembers = 16;
  Json body = request.unknown;
  // An ordered object copies all its members whenever it grows.
  body.get_ref<Json::object_t&>().reserve(body.size() + kMostAddedMembers);
  body["model"] = model;
  if (!request.verbatim.empty()) return {request.verbatim, base::to_text(body)};

  const auto* chat = std::get_if<api::Chat>(&request.prompt);
  UpstreamRequest sent = {chat != nullptr ? "/v1/chat/completions" : "/v1/completions"};
  const std::string messages = chat != nullptr ? write_chat(*chat, dialect, body) : "";
  if (const auto* text = std::get_if<std::string>(&request.prompt)) body["prompt"] = *text;
  if (const auto* tokens = std::get_if<std::vector<api::TokenId>>(&request.prompt)) body["prompt"] = *tokens;
  write_sampling(request, dialect, chat != nullptr, body);
  write_own_fields(request, dialect, now, body, sent.warnings);
  body["stream"] = true;
  body["stream_options"]["include_usage"] = true;
  sent.body = base::to_text(body);
  if (chat == nullptr) return sent;
  sent.body.pop_back();
  sent.body.append(R"(,"messages":[)").append(messages).append("]}");
  return sent;
}

}  // namespace miser::wire
