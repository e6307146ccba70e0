#include <limits>

#include "serving/wire/openai_chat.h"
#include "serving/wire/translation.h"

namespace miser::wire {
namespace {

std::string item_text(Field content) {
  if (!content.value().is_array()) return content.text().value_or("");
  std::string joined;
  const char* separator = "";
  for (Field& part : content.items(kMaxMessages)) {
    const Field type = part.require("type");
    const bool is_refusal = type.value() == "refusal";
    if (!is_refusal && !type.value().dump().ends_with("text\"")) type.unsupported("parts other than text");
    joined.append(std::exchange(separator, "\n"))
        .append(part.require(is_refusal ? "refusal" : "text").text().value_or(""));
  }
  return joined;
}

// An assistant's reasoning, text and calls are items of their own, but one message.
void add_item(Field& item, Json& messages) {
  const Field type = item.take("type");
  const auto turn_without = [&](std::initializer_list<const char*> keys) -> Json& {
    const bool goes_on = !messages.empty() && messages.back()["role"] == "assistant" &&
                         std::ranges::none_of(keys, [&](const char* key) { return messages.back().contains(key); });
    if (!goes_on) messages.push_back({{"role", "assistant"}});
    return messages.back();
  };
  if (!type || type.value() == "message") {
    const std::string role = item.require("role").one_of({"system", "developer", "user", "assistant"}).value_or("");
    if (role != "assistant") messages.push_back({{"role", role}});
    (role == "assistant" ? turn_without({"content", "tool_calls"}) : messages.back())["content"] =
        item_text(item.require("content"));
  } else if (type.value() == "reasoning") {
    std::string text = item_text(item.take("content"));
    turn_without({"reasoning_content", "content", "tool_calls"})["reasoning_content"] =
        text.empty() ? item_text(item.take("summary")) : text;
  } else if (type.value() == "function_call") {
    const std::string id = item.require("call_id").text().value_or("");
    const std::string name = item.require("name").text().value_or("");
    turn_without({})["tool_calls"].push_back(function_call(id, name, read_arguments(item.take("arguments"))));
  } else if (type.value() == "function_call_output") {
    messages.push_back({{"role", "tool"},
                        {"tool_call_id", item.require("call_id").text().value_or("")},
                        {"content", item_text(item.require("output"))}});
  } else {
    type.unsupported("items other than messages, reasoning and function calls");
  }
}

Json read_input(Field& body) {
  Json messages = Json::array();
  if (auto instructions = body.take("instructions").text())
    messages.push_back({{"role", "system"}, {"content", *std::move(instructions)}});
  Field input = body.require("input");
  if (input.value().is_string()) {
    messages.push_back({{"role", "user"}, {"content", input.text().value_or("")}});
    return messages;
  }
  if (!input.value().is_array() || input.value().empty()) input.expected("a string or an array of at least one item");
  for (Field& item : input.items(kMaxMessages)) add_item(item, messages);
  return messages;
}

void read_response_tools(Field& body, Json& chat) {
  for (Field& tool : body.take("tools").items(kMaxTools)) {
    if (const Field type = tool.require("type"); type.value() != "function")
      type.unsupported("tools other than functions");
    chat["tools"].push_back(function_tool(tool, "parameters"));
  }
  Field choice = body.take("tool_choice");
  if (!choice.value().is_object()) {
    chat["tool_choice"] = choice.value();
  } else if (choice.require("type").one_of({"function", "allowed_tools"}) == "function") {
    chat["tool_choice"] = named_tool_choice(choice);
  } else {
    Json allowed = {{"mode", choice.require("mode").one_of({"auto", "required"}).value_or("")},
                    {"tools", Json::array()}};
    for (Field& tool : choice.require("tools").items(kMaxTools)) allowed["tools"].push_back(named_tool_choice(tool));
    chat["tool_choice"] = {{"type", "allowed_tools"}, {"allowed_tools", std::move(allowed)}};
  }
}

void read_response_output(Field& body, Json& chat, Translation& translation) {
  Field text = body.take("text");
  if (const Field level = text.take("verbosity"); level.value() != "medium") level.unsupported("setting verbosity");
  if (Field format = text.take("format")) {
    const std::string type = format.require("type").one_of({"text", "json_object", "json_schema"}).value_or("");
    chat["response_format"] = type == "json_schema" ? schema_format(format.require("schema")) : Json{{"type", type}};
  }
  Field reasoning = body.take("reasoning");
  if (const auto effort = read_effort(reasoning.take("effort"))) chat["reasoning_effort"] = *effort;
  if (reasoning.take("summary").one_of({"auto", "concise", "detailed"}).value_or("auto") != "auto") {
    translation.warnings.emplace_back("reasoning.summary is not written: the reasoning comes whole");
  }
  if (const auto limit = body.take("max_output_tokens").integer(1, std::numeric_limits<int>::max()))
    chat["max_completion_tokens"] = *limit;
  // Reasoning is sent in the clear, so a client needs no encrypted copy to hand back.
  for (const Field& extra : body.take("include").items(kMaxTools)) {
    if (extra.one_of({"reasoning.encrypted_content", "message.output_text.logprobs"}) == "message.output_text.logprobs")
      chat["logprobs"] = true;
  }
  if (base::member(body.value(), "top_logprobs") != nullptr) chat["logprobs"] = true;
}

void refuse_state(Field& body) {
  for (const char* key : {"previous_response_id", "conversation", "prompt", "context_management"}) {
    body.take(key).unsupported("state on the server; send the whole conversation as input");
  }
  if (const Field background = body.take("background"); background.boolean() == true)
    background.unsupported("replies in the background");
  if (const Field cut = body.take("truncation"); cut.value() != "disabled")
    cut.unsupported("this truncation; use prompt_budget");
}

}  // namespace

Translation from_responses(Field& body) {
  Translation translation = {.format_field = "text.format.schema", .parameters_field = "parameters"};
  Json& repeated = translation.repeated = {{"instructions", nullptr},      {"tools", Json::array()},
                                           {"tool_choice", "auto"},        {"parallel_tool_calls", true},
                                           {"temperature", nullptr},       {"top_p", nullptr},
                                           {"max_output_tokens", nullptr}, {"text", {{"format", {{"type", "text"}}}}},
                                           {"reasoning", nullptr},         {"metadata", Json::object()}};
  for (const auto& [key, value] : repeated.items()) {
    if (const Json* given = base::member(body.value(), key)) value = *given;
  }
  for (Json& tool : repeated["tools"]) {
    if (tool.is_object())
      tool.update({{"strict", tool.value("strict", Json(false))}, {"parameters", tool.value("parameters", Json())}});
  }
  Json chat = {{"messages", read_input(body)}};
  read_response_tools(body, chat);
  read_response_output(body, chat, translation);
  refuse_state(body);
  translation.chat = body.rest();
  translation.chat.update(chat);
  return translation;
}

}  // namespace miser::wire
