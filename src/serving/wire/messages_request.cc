#include <limits>

#include "serving/wire/openai_chat.h"
#include "serving/wire/openai_request.h"
#include "serving/wire/translation.h"

namespace miser::wire {
namespace {

void append_line(Json& message, const char* key, const std::string& text) {
  if (!message.contains(key)) {
    message[key] = text;
  } else {
    message[key].get_ref<std::string&>().append("\n").append(text);
  }
}

std::string block_text(Field& block, const Field& type) {
  if (type.value() == "document") {
    Field source = block.require("source");
    if (const Field kind = source.require("type"); kind.value() != "text")
      kind.unsupported("documents other than plain text");
    return fmt::format("<document>\n{}\n</document>", source.require("data").text().value_or(""));
  }
  if (type.value() != "text") type.unsupported("this kind of block");
  return block.require("text").text().value_or("");
}

// Claude Code opens its system prompt with a line that differs on every request. It means nothing to a model, and
// would defeat the prefix cache.
std::string joined_text(Field content) {
  if (!content.value().is_array()) return content.text().value_or("");
  Json joined = Json::object();
  for (Field& block : content.items(kMaxMessages)) {
    const std::string text = block_text(block, block.require("type"));
    if (!text.starts_with("x-anthropic-billing-header:")) append_line(joined, "text", text);
  }
  return joined.value("text", "");
}

void add_turn(Field& turn, Json& messages) {
  const std::string role = turn.require("role").one_of({"user", "assistant", "system"}).value_or("");
  Json message = {{"role", role}};
  Field content = turn.require("content");
  if (!content.value().is_array())
    return messages.push_back({{"role", role}, {"content", content.text().value_or("")}});
  for (Field& block : content.items(kMaxMessages)) {
    const Field type = block.require("type");
    if (type.value() == "tool_use" && role == "assistant") {
      const std::string id = block.require("id").text().value_or("");
      const std::string name = block.require("name").text().value_or("");
      const Field input = block.require("input");
      message["tool_calls"].push_back(function_call(id, name, input.object() ? input.value() : Json()));
    } else if (type.value() == "tool_result" && role == "user") {
      const std::string lead = block.take("is_error").boolean() == true ? "Error: " : "";
      messages.push_back({{"role", "tool"},
                          {"tool_call_id", block.require("tool_use_id").text().value_or("")},
                          {"content", lead + joined_text(block.take("content"))}});
    } else if (type.value() == "thinking") {
      append_line(message, "reasoning_content", block.require("thinking").text().value_or(""));
    } else if (type.value() != "redacted_thinking") {
      append_line(message, "content", block_text(block, type));
    }
  }
  if (message.size() > 1) messages.push_back(std::move(message));
}

void read_turns(Field& body, Json& chat) {
  Json& messages = chat["messages"] = Json::array();
  if (std::string system = joined_text(body.take("system")); !system.empty())
    messages.push_back({{"role", "system"}, {"content", std::move(system)}});
  Field turns = body.require("messages");
  if (turns.value().empty()) turns.expected("an array of at least one message");
  for (Field& turn : turns.items(kMaxMessages)) add_turn(turn, messages);
  const bool prefills =
      messages.size() > 1 && messages.back()["role"] == "assistant" && !messages.back().contains("tool_calls");
  if (prefills) chat["continue_final_message"] = true;
}

void read_message_tools(Field& body, Json& chat) {
  for (Field& tool : body.take("tools").items(kMaxTools)) {
    if (const Field type = tool.take("type"); type.value() != "custom")
      type.unsupported("tools without an input_schema");
    chat["tools"].push_back(function_tool(tool, "input_schema"));
  }
  Field choice = body.take("tool_choice");
  if (!choice) return;
  const std::string type = choice.require("type").one_of({"auto", "any", "tool", "none"}).value_or("");
  chat["tool_choice"] = type == "tool" ? named_tool_choice(choice) : Json(type == "any" ? "required" : type);
  chat["parallel_tool_calls"] = choice.take("disable_parallel_tool_use").boolean() != true;
}

// Here a model thinks only if it is asked to.
void read_message_output(Field& body, Json& chat, Translation& translation) {
  Field config = body.take("output_config");
  for (Field format : {body.take("output_format"), config.take("format")}) {
    if (!format) continue;
    format.require("type").one_of({"json_schema"});
    const Field schema = format.require("schema");
    chat["response_format"] = schema_format(schema);
    translation.format_field = schema.path();
  }
  const std::string effort = read_effort(config.take("effort")).value_or("high");
  Field thinking = body.take("thinking");
  const std::string mode =
      thinking ? thinking.require("type").one_of({"enabled", "adaptive", "disabled"}).value_or("") : "disabled";
  chat["reasoning_effort"] = mode == "disabled" ? "none" : effort;
  if (mode == "enabled")
    chat["thinking_token_budget"] =
        thinking.require("budget_tokens").integer(0, std::numeric_limits<int>::max()).value_or(0);
}

}  // namespace

Translation from_messages(Field& body) {
  Translation translation = {.parameters_field = "input_schema"};
  Json chat = Json::object();
  read_turns(body, chat);
  read_message_tools(body, chat);
  read_message_output(body, chat, translation);
  if (Field stops = body.take("stop_sequences")) chat["stop"] = read_stops(std::move(stops));
  if (auto user = body.take("metadata").take("user_id").text()) chat["user"] = *std::move(user);
  if (const Field tier = body.take("service_tier"))
    chat["service_tier"] = tier.value() == "standard_only" ? Json("default") : tier.value();
  for (const char* key : {"container", "mcp_servers"}) body.take(key).unsupported("running tools on the server");
  if (body.take("context_management"))
    translation.warnings.emplace_back("context_management is not applied; see prompt_budget");
  translation.chat = body.rest();
  translation.chat.update(chat);
  return translation;
}

}  // namespace miser::wire
