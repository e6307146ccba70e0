#include "loop/measure/client/request_body.h"

#include <algorithm>

#include "core/base/json.h"
#include "core/base/words.h"
#include "loop/measure/client/address.h"
#include "serving/wire/client/native.h"
#include "serving/wire/client/native_members.h"
#include "serving/wire/client/ollama.h"
#include "serving/wire/client/request.h"
#include "serving/wire/loose_json.h"

namespace miser::measure {
namespace {

Result<Json> parsed_object(const std::string& text, std::string_view what) {
  if (text.empty()) return Json::object();
  Result<Json> value = base::parse_json(text);
  if (!value.ok()) return value.error().within(what);
  if (!value->is_object()) return invalid("{} must be a JSON object", what);
  return value;
}

// The words of a string, a message, a content part, or a list of those.
std::string prose_of(const Json& value) {
  if (value.is_string()) return value.get<std::string>();
  for (const char* key : {"content", "text"}) {
    if (const Json* inner = base::member(value, key)) return prose_of(*inner);
  }
  std::string text;
  if (!value.is_array()) return text;
  for (const Json& item : value) text.append(text.empty() ? "" : "\n\n").append(prose_of(item));
  return text;
}

// Puts the nonce at the start of a string, a message or a list of those. Token ids are left as they are.
void put_nonce(Json& value, const std::string& nonce) {
  if (value.is_string()) {
    value.get_ref<std::string&>().insert(0, nonce);
  } else if (value.is_array() && !value.empty() && value[0].contains("type")) {
    value.insert(value.begin(), Json{{"type", "text"}, {"text", nonce}});
  } else if (value.is_array() && !value.empty() && value[0].is_object()) {
    Json& content = value[0]["content"];
    if (content.is_null()) content = "";
    put_nonce(content, nonce);
  } else if (value.is_array()) {
    for (Json& item : value) put_nonce(item, nonce);
  }
}

// A call and its recorded body, merged, in both of the forms that endpoints take.
struct MergedCall {
  Json rest;  // the recorded fields that are not below
  Json messages;
  Json text;  // a recorded one may be a list
  Json tools;
  Json max_tokens;

  Json take(const char* key) {
    Json value = rest.contains(key) ? std::move(rest[key]) : Json();
    rest.erase(key);
    return value;
  }

  // Chat templates often put the tools before everything else.
  void add_nonce(const std::string& salt) {
    if (salt.empty()) return;
    const std::string nonce = "[" + salt + "] ";
    put_nonce(messages, nonce);
    put_nonce(text, nonce);
    if (tools.is_array() && !tools.empty() && tools[0].contains("function") && tools[0]["function"].is_object()) {
      Json& description = tools[0]["function"]["description"];
      description = nonce + prose_of(description);
    }
  }
};

// A request that was logged in Messages or Responses has members that only the same API takes.
void drop_native_members(Api api, const Dialect& dialect, Json& holder) {
  const std::string_view kept = api == Api::messages    ? wire::kFromMessages
                                : api == Api::responses ? wire::kFromResponses
                                                        : "";
  if (api != Api::messages && holder.contains(wire::kFromMessages) && !dialect.server.provider->self_hosted())
    holder.erase("thinking_token_budget");
  wire::drop_native_members(holder, kept);
}

Result<MergedCall> merged_call(const Call& call, Api api, const Dialect& dialect) {
  MergedCall merged;
  MISER_ASSIGN(merged.rest, parsed_object(call.body, "the recorded request"));
  if (!call.tools.empty()) {
    MISER_ASSIGN(merged.rest["tools"], base::parse_json(call.tools));
  }
  drop_native_members(api, dialect, merged.rest);
  merged.messages = merged.take("messages");
  merged.text = merged.take("prompt");
  if (Json input = merged.take("input"); !input.is_null()) merged.text = std::move(input);
  merged.tools = merged.take("tools");
  merged.max_tokens = merged.take("max_tokens");
  if (Json limit = merged.take("max_completion_tokens"); !limit.is_null()) merged.max_tokens = std::move(limit);
  if (call.max_tokens) merged.max_tokens = *call.max_tokens;
  if (!call.messages.empty()) {
    merged.messages = Json::array();
    std::vector<std::string> contents;
    for (const auto& [role, content, json] : call.messages) {
      MISER_ASSIGN(Json message, parsed_object(json, "a message"));
      merged.messages.push_back(json.empty() ? Json{{"role", role}, {"content", content}} : std::move(message));
      contents.push_back(content);
    }
    merged.text = base::join(contents, "\n\n");
  } else if (!call.text.empty()) {
    merged.messages = nullptr;
    merged.text = call.text;
  }
  for (Json& message : merged.messages) drop_native_members(api, dialect, message);
  if (merged.text.is_null()) merged.text = prose_of(merged.messages);
  if (merged.messages.is_null()) {
    merged.messages = Json::array({Json{{"role", "user"}, {"content", prose_of(merged.text)}}});
  }
  return merged;
}

// A recorded cache_salt stays a part of the new one, so that its tenants stay apart.
Json openai_body(const Target& target, const Dialect& dialect, const Call& call, MergedCall merged) {
  const bool embeds = target.api == Api::embeddings;
  const std::string salt = call.salt + prose_of(merged.take("cache_salt"));
  const bool ignore_eos = merged.take("ignore_eos") == true || (call.exact_length && !merged.max_tokens.is_null());
  for (const char* key : {"model", "stream", "stream_options"}) merged.take(key);
  if (salts_prompts(target, dialect)) merged.add_nonce(salt);

  Json body = std::move(merged.rest);
  if (!target.model.empty()) body["model"] = target.model;
  if (embeds) {
    body["input"] = std::move(merged.text);
    return body;
  }
  const bool chat = target.api != Api::completions && !(target.api == Api::ollama && is_ollama_generate(target.url));
  body[chat ? "messages" : "prompt"] = std::move(chat ? merged.messages : merged.text);
  if (chat && !merged.tools.empty()) body["tools"] = std::move(merged.tools);
  if (!merged.max_tokens.is_null()) wire::write_token_limit(dialect.server, chat, std::move(merged.max_tokens), body);
  if (dialect.cache_salt && !salt.empty()) body["cache_salt"] = salt;
  if (dialect.ignore_eos && ignore_eos) body["ignore_eos"] = true;
  body["stream"] = target.stream;
  if (target.stream) wire::write_stream_request(dialect.server, body);
  if (target.stream && dialect.usage_per_chunk) body["stream_options"]["continuous_usage_stats"] = true;
  return body;
}

// Without `shift`, since Ollama may load the model again when that differs from its other clients'.
Result<Json> ollama_request(Json chat, bool streams) {
  const bool is_chat = chat.contains("messages");
  std::string messages;
  wire::OllamaMessages writer;
  for (Json& message : wire::loose::taken(chat, "messages")) {
    if (!writer.append(messages, std::move(message))) return invalid("Ollama takes only text and base64 data");
  }
  if (Json limit = wire::loose::taken(chat, "max_completion_tokens"); !limit.is_null()) chat["max_tokens"] = limit;
  MISER_ASSIGN(Json body, wire::ollama_body(std::move(chat), is_chat));
  body["stream"] = streams;
  body.erase("shift");
  if (is_chat) {
    MISER_ASSIGN(body["messages"], base::parse_json("[" + messages + "]"));
  }
  return body;
}

Result<Json> native_body(const Target& target, const Dialect& dialect, Json chat) {
  if (target.api == Api::ollama) return ollama_request(std::move(chat), target.stream);
  MISER_ASSIGN(wire::NativeBody native, target.api == Api::messages
                                            ? wire::messages_body(std::move(chat), dialect.server)
                                            : wire::responses_body(std::move(chat), dialect.server));
  return std::move(native.body);
}

// A piece of a template, and the placeholder that follows it, if any.
struct TemplatePart {
  std::string_view literal;
  std::string_view name;
  bool in_string = false;
};

std::vector<TemplatePart> template_parts(std::string_view text) {
  std::vector<TemplatePart> parts;
  bool in_string = false;
  size_t start = 0;
  for (size_t at = 0; at < text.size(); ++at) {
    if (in_string && text[at] == '\\') {
      ++at;
    } else if (text[at] == '"') {
      in_string = !in_string;
    } else if (text.substr(at).starts_with("{{")) {
      const size_t end = text.find_first_not_of(" _abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ", at + 2);
      if (end == std::string_view::npos || !text.substr(end).starts_with("}}")) continue;
      const std::string_view name = base::trimmed(text.substr(at + 2, end - at - 2));
      if (name.empty()) continue;
      parts.push_back({text.substr(start, at - start), name, in_string});
      start = end + 2;
      at = end + 1;
    }
  }
  parts.push_back({text.substr(start)});
  return parts;
}

// Inside a JSON string a placeholder becomes escaped text; elsewhere it becomes a JSON value.
Result<std::string> filled_template(const Target& target, const Call& call, MergedCall merged) {
  const std::vector<TemplatePart> parts = template_parts(target.body_template);
  if (salts_prompts(target, {})) merged.add_nonce(call.salt);
  const Json values = {{"prompt", std::move(merged.text)},
                       {"messages", std::move(merged.messages)},
                       {"tools", merged.tools.is_null() ? Json::array() : std::move(merged.tools)},
                       {"model", target.model},
                       {"max_tokens", std::move(merged.max_tokens)},
                       {"salt", call.salt}};
  std::string body;
  for (const auto& [literal, name, in_string] : parts) {
    body += literal;
    if (name.empty()) continue;
    const auto value = values.find(std::string(name));
    if (value == values.end()) {
      return invalid(
          "the template has {{{{{}}}}}, but the placeholders are prompt, messages, tools, model, max_tokens "
          "and salt",
          name);
    }
    if (name == "model" && target.model.empty())
      return invalid("the template has {{{{model}}}}, but no model is named");
    const std::string text = base::to_text(in_string && !value->is_string() ? Json(base::to_text(*value)) : *value);
    body += in_string ? std::string_view(text).substr(1, text.size() - 2) : text;
  }
  return body;
}

}  // namespace

bool salts_prompts(const Target& target, const Dialect& dialect) {
  if (target.api != Api::custom) return target.api == Api::embeddings || !dialect.cache_salt;
  return std::ranges::count(template_parts(target.body_template), "salt", &TemplatePart::name) == 0;
}

std::optional<std::string> why_unscorable(const Target& target) {
  if (has_no_text(target.api)) return fmt::format("{} have no text", name_of(target.api));
  const Json extra = *parsed_object(target.extra_body, "the extra body");
  const auto above = [&](const char* key, int least) {
    const Json* value = base::member(extra, key);
    return value != nullptr && value->is_number() && *value > least;
  };
  if (extra.value("ignore_eos", Json()) == true || above("min_tokens", 1)) return "--extra-body forces their length";
  if (above("n", 1)) return "--extra-body asks for several at once";
  return std::nullopt;
}

Result<std::string> request_body(const Target& target, const Dialect& dialect, const Call& call) {
  MISER_ASSIGN(MergedCall merged, merged_call(call, target.api, dialect));
  MISER_ASSIGN(const Json extra, parsed_object(target.extra_body, "the extra body"));
  Json body;
  if (target.api == Api::custom) {
    MISER_ASSIGN(const std::string text, filled_template(target, call, std::move(merged)));
    Result<Json> filled = base::parse_json(text);
    if (!filled.ok()) return filled.error().within("the template, once filled in");
    body = *std::move(filled);
  } else {
    // The run would name one model, and its requests another.
    if (extra.contains("model") && !extra["model"].is_null()) {
      return invalid("the extra body names a model; name it with --model");
    }
    body = openai_body(target, dialect, call, std::move(merged));
    if (is_native(target.api)) {
      MISER_ASSIGN(body, native_body(target, dialect, std::move(body)));
    }
  }
  if (!extra.empty()) body.merge_patch(extra);
  return base::to_text(body);
}

}  // namespace miser::measure
