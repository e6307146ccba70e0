#include "serving/wire/client/request.h"

#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "core/api/documents.h"
#include "core/base/hash.h"
#include "core/base/words.h"
#include "serving/wire/client/history.h"
#include "serving/wire/client/native.h"
#include "serving/wire/client/native_members.h"
#include "serving/wire/client/ollama.h"
#include "serving/wire/client/rules.h"
#include "serving/wire/loose_json.h"
#include "serving/wire/openai/request.h"

namespace miser::wire {
namespace {

// The fields beyond OpenAI's that a provider has only if its row says so. Those for the form of the output are in
// rules.cc. Any other field goes out as it was sent.
constexpr std::string_view kExtensionFields =
    "ignore_eos chat_template_kwargs top_k min_p repetition_penalty min_tokens stop_token_ids bad_words "
    "prompt_logprobs thinking_token_budget add_generation_prompt allowed_token_ids include_stop_str_in_output "
    "repeat_last_n "
    "input_extra";
// Dropping one of these would change what is asked, so the request is refused instead.
constexpr std::string_view kEssentialFields = "n echo suffix prompt_logprobs add_generation_prompt allowed_token_ids";
constexpr std::string_view kLimitFields = "max_tokens max_completion_tokens n_predict";
// The gateway does the job of these itself, so dropping one needs no warning.
constexpr std::string_view kMadeUpFields = "stream_options parallel_tool_calls response_format";

bool asks_nothing(std::string_view field, const Json& value) {
  if (field == "add_generation_prompt") return value == true;
  if (field == "n" || field == "best_of" || field == "repetition_penalty") return value == 1;
  if (loose::is_among(field, "seed prompt_logprobs thinking_token_budget")) return value.is_null();
  return value == false || value == 0 || value == "" || value.empty() || (field == "top_k" && value == -1);
}

// Renames the fields that the upstream knows by other names, and removes those that it lacks.
Status fit_fields(const UpstreamDialect& dialect, Json& body, UpstreamRequest& sent) {
  const Provider& provider = *dialect.provider;
  const bool takes_all = dialect.has(Provider::kAnyField);
  if (takes_all && dialect.refused.empty()) return {};
  Json fitted = Json::object();
  auto& members = fitted.get_ref<Json::object_t&>();
  members.reserve(body.size() + 1);
  const bool has_both_penalties = body.contains("repetition_penalty") && body.contains("repeat_penalty");
  for (auto& [key, value] : body.get_ref<Json::object_t&>()) {
    if (key == "repeat_penalty" && has_both_penalties) continue;
    const std::string_view field = key == "repeat_penalty" ? "repetition_penalty" : std::string_view(key);
    const std::string_view name = provider.name_of(field);
    if (!dialect.lacks(field) && (takes_all || !name.empty() || !loose::is_among(field, kExtensionFields))) {
      if (name.empty() || name == key) {
        members.emplace_back(key, std::move(value));
      } else if (field != key || base::member(body, name) == nullptr) {
        members.emplace_back(name, std::move(value));
      }
    } else if (!asks_nothing(field, value) && !loose::is_among(field, kMadeUpFields)) {
      if (loose::is_among(field, kEssentialFields)) return unsupported_by_upstream(key, dialect);
      sent.warn(fmt::format("the upstream has no {}", key));
    }
  }
  body = std::move(fitted);
  return {};
}

// Returns the last message.
Result<Json> write_prefill(const std::string& prefill, const UpstreamDialect& dialect, Json& body,
                           UpstreamRequest& sent) {
  using enum Provider::Prefill;
  const bool refuses_flags = dialect.refuses("continue_final_message") || dialect.refuses("add_generation_prompt");
  const Provider::Prefill way = refuses_flags ? unsure : dialect.provider->prefill;
  if (way == none) {
    return unsupported_by_upstream("a last message of the assistant's, to go on from,", dialect, "messages");
  }
  body.erase("continue_final_message");
  body.erase("add_generation_prompt");
  Json message = {{"role", "assistant"}, {"content", prefill}};
  if (way == flags) body["continue_final_message"] = true;
  if (way == prefix || way == repeated_prefix) message["prefix"] = true;
  if (way == repeated_prefix) sent.reading.repeated = prefill;
  if (way == unsure) sent.warn("the upstream may begin a new message, and not go on from the assistant's last");
  return message;
}

// Returns the messages, as a list without its brackets.
Result<std::string> write_chat(const api::Chat& chat, const Recipient& to, std::string_view instruction, Json& body,
                               UpstreamRequest& sent) {
  const Provider& provider = *to.dialect.provider;
  if (!chat.documents.empty() && !provider.reads("documents"))
    return write_chat(api::with_documents_in_message(chat), to, instruction, body, sent);
  if (const auto joined = to.dialect.has(Provider::kOneLastAssistant) ? with_last_turns_joined(chat) : std::nullopt)
    return write_chat(*joined, to, instruction, body, sent);
  MISER_ASSIGN(std::string messages, upstream_messages(chat, to, instruction, sent));
  if (chat.prefill) {
    MISER_ASSIGN(const Json last, write_prefill(*chat.prefill, to.dialect, body, sent));
    next_item(messages) += base::to_text(last);
  } else if (loose::at(body, "continue_final_message") == false && !to.dialect.has(Provider::kAnyField)) {
    body.erase("continue_final_message");
  }
  if (!chat.documents.empty()) body["documents"] = chat.documents;
  if (provider.reads("chat_template_kwargs") && !chat.template_options.empty())
    body["chat_template_kwargs"] = chat.template_options;
  if (provider.has(Provider::kCutsPrompts) && !to.dialect.has(Provider::kOllamaRoutes))
    sent.reading.least_prompt_tokens = api::estimated_tokens(chat) / 2;
  return messages;
}

void write_limit(const api::Request& request, const UpstreamDialect& dialect, bool is_chat, Json& body,
                 UpstreamRequest& sent) {
  const bool sent_new_name = body.contains("max_completion_tokens");
  // A value that miser could not read stays, for the upstream to judge.
  if (!request.max_tokens && request.beyond && loose::is_among(request.beyond->field, kLimitFields)) return;
  for (const std::string& key : base::split(kLimitFields, ' ')) body.erase(key);
  if (!request.max_tokens) {
    if (is_chat) return;
    if (!dialect.has(Provider::kEndless)) return sent.warn("the upstream's default for max_tokens applies");
    body["max_tokens"] = -1;
    return;
  }
  sent.reading.limit = request.max_tokens;
  if (dialect.has(Provider::kNoLimit))
    return sent.warn(fmt::format("the upstream has no room for {} tokens, so its own limit held", *request.max_tokens));
  write_token_limit(dialect, is_chat, *request.max_tokens, body);
  // A server that is not known may read only the name that the client chose.
  if (is_chat && sent_new_name && dialect.provider->name.empty() && !dialect.refuses("max_completion_tokens"))
    body["max_completion_tokens"] = *request.max_tokens;
}

void write_sampling(const api::Request& request, bool is_chat, Json& body) {
  if (const auto temperature = request.sampling.temperature) {
    const Json* sent = base::member(body, "temperature");
    if (sent == nullptr || !sent->is_number() || sent->get<float>() != *temperature) body["temperature"] = *temperature;
  }
  if (request.top_logprobs && (base::member(body, "logprobs") == nullptr || body["logprobs"] == false)) {
    body["logprobs"] = is_chat ? Json(true) : Json(*request.top_logprobs);
  }
}

// llama-server ignores a completion's suffix.
void write_infill(const Provider& provider, Json& body, UpstreamRequest& sent) {
  if (!provider.reads("input_extra") && loose::at(body, "input_extra").empty()) body.erase("input_extra");
  if (!provider.has(Provider::kInfillRoute)) return;
  sent.route = "/infill";
  sent.reading.format = ChunkReader::Format::llama_server;
  body["input_prefix"] = loose::taken(body, "prompt");
  body["input_suffix"] = loose::taken_text(body, "suffix");
  if (const Json top = loose::taken(body, "logprobs"); top.is_number()) body["n_probs"] = std::max(top, Json(1));
  for (const char* key : {"prompt", "suffix", "logprobs"}) body.erase(key);
}

// All tenants reach an upstream under one key, so to its prefix cache they are one client unless it is told otherwise.
// Whatever a client sent comes after its account's id, so it cannot pass for another's.
void write_separation(const api::Envelope& envelope, const Recipient& to, Json& body, UpstreamRequest& sent) {
  const std::string account = envelope.account ? envelope.account->id : "";
  const std::string salt = account + envelope.cache_salt;
  if (to.separation == Separation::no_reuse) {
    body["cache_prompt"] = false;
  } else if (to.separation == Separation::user_id) {
    body["user_id"] = account + "-" +
                      base::stable_hash(base::to_text(Json::array({envelope.cache_salt, loose::at(body, "user_id")})));
  } else if (to.separation == Separation::cache_salt || to.dialect.provider->reads("cache_salt")) {
    if (!salt.empty()) body["cache_salt"] = salt;
  } else if (!envelope.cache_salt.empty()) {
    sent.warn("the upstream has no cache_salt");
  }
}

// vLLM caches the prefixes of what a decoder embeds or scores too. miser's encoders cache no prefixes.
void write_relayed_salt(const api::Envelope& envelope, const Recipient& to, Json& body) {
  if (envelope.account && to.separation == Separation::cache_salt && to.dialect.provider->name != "miser")
    body["cache_salt"] = envelope.account->id + std::string(loose::text_at(body, "cache_salt"));
}

void write_own_fields(const api::Submission& submission, const Provider& provider, base::TimePoint now, Json& body,
                      UpstreamRequest& sent) {
  const auto& [envelope, request] = submission;
  const auto write = [&](const char* field, Json value) {
    if (!provider.reads(field)) return sent.warn(fmt::format("the upstream has no {}", field));
    body[field] = std::move(value);
  };
  if (!envelope.cache) write("cache_prompt", false);
  if (!request.speculate) write("speculate", false);
  if (!provider.reads("deadline_ms")) return;
  if (envelope.tier != api::Tier::standard) body["service_tier"] = tier_name(envelope.tier);
  if (envelope.deadline) body["deadline_ms"] = std::max(1.0, base::to_ms(envelope.received + *envelope.deadline - now));
}

// A stream shows a stall even when the client does not stream. But servers score a prompt only in a whole reply.
void write_streaming(const UpstreamDialect& dialect, bool is_chat, Json& body, UpstreamRequest& sent) {
  sent.reading.own_logprobs = !is_chat && loose::at(body, "echo") == true && loose::at(body, "logprobs").is_number();
  if (sent.reading.own_logprobs || base::member(body, "prompt_logprobs") != nullptr) {
    body.erase("stream_options");
    return;
  }
  write_stream_request(dialect, body);
}

Result<UpstreamRequest> openai_request(const api::Submission& submission, const Recipient& to, base::TimePoint now) {
  const auto& [envelope, request] = submission;
  constexpr size_t kMostAddedMembers = 16;
  Json body = request.unknown;
  base::reserve_members(body, kMostAddedMembers);
  body["model"] = to.model;
  if (!request.verbatim.empty()) {
    if (request.relays_encoding()) write_relayed_salt(envelope, to, body);
    return UpstreamRequest{request.verbatim, base::to_text(body)};
  }

  const auto* chat = std::get_if<api::Chat>(&request.prompt);
  UpstreamRequest sent = {.route = chat != nullptr ? "/v1/chat/completions" : "/v1/completions",
                          .reading = {.choices = request.choices, .stops = request.stop}};
  drop_other_apis_members(body, to, sent);
  MISER_ASSIGN(const std::string instruction, write_output_rules(request, to.dialect, body, sent));
  std::string messages;
  if (chat != nullptr) {
    MISER_ASSIGN(messages, write_chat(*chat, to, instruction, body, sent));
  }
  if (const auto* text = std::get_if<std::string>(&request.prompt)) body["prompt"] = *text;
  if (const auto* tokens = std::get_if<std::vector<api::TokenId>>(&request.prompt))
    body["prompt"] = base::opaque_json(fmt::format("[{}]", fmt::join(*tokens, ",")));
  write_limit(request, to.dialect, chat != nullptr, body, sent);
  write_sampling(request, chat != nullptr, body);
  if (request.infill) write_infill(*to.dialect.provider, body, sent);
  write_streaming(to.dialect, chat != nullptr, body, sent);
  MISER_TRY(fit_fields(to.dialect, body, sent));
  write_separation(envelope, to, body, sent);
  write_own_fields(submission, *to.dialect.provider, now, body, sent);
  if (chat != nullptr && chat->prefill && body.contains("continue_final_message"))
    body["add_generation_prompt"] = false;
  for (const auto& [key, value] : body.get_ref<const Json::object_t&>()) sent.fields.append(key) += ' ';
  if (to.dialect.has(Provider::kOllamaRoutes)) {
    sent.route = chat != nullptr ? "/api/chat" : "/api/generate";
    sent.reading.format = ChunkReader::Format::ollama;
    MISER_ASSIGN(body, ollama_body(std::move(body), chat != nullptr));
  }
  sent.body = base::to_text(body);
  if (chat == nullptr) return sent;
  sent.body.pop_back();
  constexpr size_t kFrameBytes = 16;
  sent.body.reserve(sent.body.size() + messages.size() + kFrameBytes);
  sent.body.append(R"(,"messages":[)").append(messages).append("]}");
  return sent;
}

// A chat is first fitted to what the API has, and then translated.
Result<UpstreamRequest> native_request(const api::Submission& submission, Recipient to, base::TimePoint now) {
  const ChunkReader::Format format = to.chat_api;
  const bool is_messages = format == ChunkReader::Format::messages;
  const UpstreamDialect server = to.dialect;
  Provider provider = provider_through(format, *server.provider);
  // Messages has only strict schemas, and no JSON mode.
  const api::OutputRules& rules = submission.request.output;
  if (is_messages && rules.schema &&
      (rules.field == "response_format" || (!rules.strict && provider.name != "miser"))) {
    provider.traits = (provider.traits | Provider::kNoSchemas) & ~uint32_t{Provider::kAnyField};
    provider.lacks = "n response_format";
  }
  to.dialect.provider = &provider;
  to.dialect.learned &= ~uint32_t{Provider::kOllamaRoutes};
  MISER_ASSIGN(UpstreamRequest sent, openai_request(submission, to, now));
  MISER_ASSIGN(Json chat, base::parse_json(std::exchange(sent.body, "")));
  MISER_ASSIGN(NativeBody native,
               is_messages ? messages_body(std::move(chat), server) : responses_body(std::move(chat), to.dialect));
  for (std::string& warning : native.warnings) sent.warn(std::move(warning));
  sent.route = is_messages ? "/v1/messages" : "/v1/responses";
  sent.reading.format = format;
  sent.fields += native.dispensable;
  sent.body = base::to_text(native.body);
  return sent;
}

}  // namespace

// Nearly every server reads max_tokens, and many ignore its successor. If one refuses either, the gateway sends the
// request again with the other.
void write_token_limit(const UpstreamDialect& dialect, bool is_chat, Json limit, Json& body) {
  const bool needs_new_name = is_chat && !dialect.refuses("max_completion_tokens") &&
                              (dialect.has(Provider::kCompletionTokens) || dialect.refuses("max_tokens"));
  body[needs_new_name ? "max_completion_tokens" : "max_tokens"] = std::move(limit);
}

void write_stream_request(const UpstreamDialect& dialect, Json& body) {
  body["stream"] = true;
  if (!dialect.lacks("stream_options")) body["stream_options"]["include_usage"] = true;
}

void UpstreamRequest::warn(std::string warning) {
  if (std::ranges::count(warnings, warning) == 0) warnings.push_back(std::move(warning));
}

// A server of one's own caches prefixes without marks.
void drop_other_apis_members(Json& holder, const Recipient& to, UpstreamRequest& sent) {
  for (std::string& warning : drop_native_members(holder, native_member_of(to.chat_api))) {
    if (warning != kMarksLost || !to.dialect.provider->self_hosted()) sent.warn(std::move(warning));
  }
}

Result<UpstreamRequest> upstream_request(const api::Submission& submission, const Recipient& to, base::TimePoint now) {
  const api::Request& request = submission.request;
  if (to.chat_api != ChunkReader::Format::openai && request.verbatim.empty() &&
      std::holds_alternative<api::Chat>(request.prompt))
    return native_request(submission, to, now);
  return openai_request(submission, to, now);
}

}  // namespace miser::wire
