#include "loop/measure/workload/logged_requests.h"

#include <algorithm>
#include <initializer_list>
#include <string>
#include <string_view>
#include <utility>

#include "serving/wire/loose_json.h"
#include "serving/wire/translation/translation.h"

namespace miser::measure {
namespace {

using wire::Endpoint;

bool has_item(const Json& list, const auto& fits) {
  return list.is_array() && std::any_of(list.begin(), list.end(), fits);
}

bool has_typed_item(const Json& list, std::string_view types) {
  return has_item(
      list, [types](const Json& item) { return wire::loose::is_among(wire::loose::text_at(item, "type"), types); });
}

bool has_item_with(const Json& list, const char* key) {
  return has_item(list, [key](const Json& item) { return base::member(item, key) != nullptr; });
}

// These go only by what a chat cannot have.
bool is_messages_request(const Entry& request, const Json& turns) {
  if (!lists_messages(turns) || has_item_with(turns, "tool_calls") || has_item_with(turns, "tool_call_id"))
    return false;
  const auto has_own_block = [](const Json& turn) {
    const Json& blocks = wire::loose::at(turn, "content");
    return has_typed_item(blocks, "tool_use tool_result server_tool_use redacted_thinking") ||
           has_item_with(blocks, "source") || has_item_with(blocks, "signature");
  };
  const Field tools = unpacked(request.peek("tools"));
  if (has_item_with(tools.value(), "function")) return false;
  const Field thinking = unpacked(request.peek("thinking"));  // which some chat APIs have too, with only a type
  return has_item(turns, has_own_block) || has_item_with(tools.value(), "input_schema") ||
         has_typed_item(unpacked(request.peek("system")).value(), "text") || request.peek("stopsequences") ||
         request.peek("outputconfig") || thinking.value().contains("budget_tokens") ||
         wire::loose::at(thinking.value(), "type") == "adaptive";
}

bool is_responses_request(const Entry& request, const Json& input) {
  if (!input.is_string() && !input.is_array()) return false;
  if (has_item_with(input, "tool_calls") || has_item_with(input, "tool_call_id")) return false;
  const auto has_own_part = [](const Json& item) {
    return has_typed_item(wire::loose::at(item, "content"), "input_text output_text input_image input_file");
  };
  const Field tools = unpacked(request.peek("tools"));
  return request.peek("instructions").value().is_string() || has_item(input, has_own_part) ||
         has_typed_item(input, "function_call function_call_output custom_tool_call reasoning") ||
         (has_typed_item(tools.value(), "function") && has_item_with(tools.value(), "name"));
}

// A prompt that happens to be JSON stays text.
Field unpacked_turns(const Field& field) {
  const Field inner = unpacked(field);
  return inner.value().is_array() && !has_item_with(inner.value(), "role") ? field : inner;
}

Field turns_of(const Entry& request) {
  const Field messages = request.peek("messages");
  return unpacked_turns(messages ? messages : request.peek("input"));
}

std::optional<Endpoint> api_of_request(const Entry& request, const Field& turns) {
  if (is_messages_request(request, turns.value())) return Endpoint::messages;
  if (turns.path() != "messages" && is_responses_request(request, turns.value())) return Endpoint::responses;
  return std::nullopt;
}

// So that the entries with the same loss share one note.
std::string without_indexes(std::string_view warning) {
  std::string text;
  for (const char c : warning) {
    if (c < '0' || c > '9' || !text.ends_with('[')) text += c;
  }
  return text;
}

// Null after an error.
Json translated_request(Endpoint api, Json request, const Entry& entry) {
  const char* const name = api == Endpoint::messages ? "Messages" : "Responses";
  request.erase("store");  // a run stores nothing
  base::Warnings warnings;
  Result<Json> chat = wire::translated_body(api, std::move(request), warnings);
  for (const std::string& warning : warnings)
    entry.remark(fmt::format("had a request of {} in which {}", name, without_indexes(warning)));
  if (chat.ok()) return *std::move(chat);
  entry.reject(fmt::format("in this request of {}, {}", name, chat.error().message));
  return nullptr;
}

}  // namespace

Field as_chat_body(const Field& body, const Entry& entry) {
  if (!body.value().is_object()) return body;
  const std::string url = entry.peek("url").text().value_or("");
  const Entry request = entry.nested(body.value());
  std::optional<Endpoint> api;
  if (url.ends_with("/responses")) {
    api = Endpoint::responses;
  } else if (url.ends_with("/messages") || body.path() == "params" ||
             (url.empty() && request.peek("system") && request.peek("messages"))) {
    api = Endpoint::messages;
  } else if (url.empty()) {
    api = api_of_request(request, turns_of(request));
  }
  return api ? body.with(translated_request(*api, body.value(), entry)) : body;
}

std::optional<Json> chat_of_entry(const Entry& entry, const Json& options) {
  const Field turns = entry.is_named(Role::prompt) ? unpacked_turns(entry.find(Role::prompt)) : turns_of(entry);
  if (turns.value().is_object()) {
    const Entry inner = entry.nested(turns.value());
    const std::optional<Endpoint> api = api_of_request(inner, turns_of(inner));
    if (!api) return std::nullopt;
    entry.find({plain_name(turns.path())});  // so that it counts as read
    return translated_request(*api, turns.value(), entry);
  }
  const std::optional<Endpoint> api = api_of_request(entry, turns);
  // In a data set, `instructions` may stand beside a prompt that is not the input.
  if (!api || (turns.value().is_string() && entry.find(Role::prompt).path() != turns.path())) return std::nullopt;
  entry.find({plain_name(turns.path())});
  Json request = options;
  const auto copy = [&](std::initializer_list<const char*> keys) {
    for (const char* key : keys) {
      if (!unpacked(entry.peek(plain_name(key))).value().is_structured()) continue;
      request[key] = unpacked(entry.find({plain_name(key)})).value();
    }
  };
  const bool is_messages = api == Endpoint::messages;
  request[is_messages ? "messages" : "input"] = turns.value();
  if (is_messages) {
    copy({"tools", "thinking", "output_config", "stop_sequences", "cache_control"});
  } else {
    copy({"tools", "reasoning", "text", "include"});
  }
  const Field system =
      !is_messages && entry.peek("instructions") ? entry.find({"instructions"}) : entry.find(Role::system);
  const Field blocks = unpacked(system);
  if (system)
    request[is_messages ? "system" : "instructions"] =
        (has_typed_item(blocks.value(), "text") ? blocks : system).value();
  return translated_request(*api, std::move(request), entry);
}

}  // namespace miser::measure
