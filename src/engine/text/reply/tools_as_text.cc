#include "engine/text/reply/tools_as_text.h"

#include <utility>

#include "engine/text/chat_variables.h"

namespace miser::text {
namespace {

std::string tool_instructions(const Json& tools, const CallFormat& format) {
  return fmt::format(
      "You can call functions. You have access to the following tools:\n<tools>{}</tools>\n\n"
      "If the user's request needs a tool, reply with only this, listing one call or several:\n"
      "{}function_name{}{{\"argument\": \"value\"}}{}\n"
      "Otherwise, and once you have a tool's result, answer the user in plain words.",
      grammar::laid_out(tools), format.open, format.middle, format.close);
}

std::string content_of(const Json& message) {
  const Json* content = base::member(message, "content");
  return content != nullptr && content->is_string() ? content->get<std::string>() : "";
}

void write_calls_as_text(Json& message, const CallFormat& format) {
  const Json* calls = base::member(message, "tool_calls");
  if (calls == nullptr || calls->empty()) return;
  std::string text = content_of(message);
  for (const Json& call : *calls) {
    text += (&call == &calls->front() ? format.open : format.between) + call["function"].value("name", "");
    text += format.middle + grammar::laid_out(call["function"].value("arguments", Json::object()));
  }
  message["content"] = text + format.close;
  message.erase("tool_calls");
}

Json with_results_from_the_user(Json given) {
  Json messages = Json::array();
  bool after_result = false;
  for (Json& message : given) {
    const bool is_result = message.value("role", "") == "tool";
    if (is_result)
      message = {{"role", "user"}, {"content", "<tool_response>\n" + content_of(message) + "\n</tool_response>"}};
    if (std::exchange(after_result, is_result) && is_result) {
      messages.back()["content"].get_ref<std::string&>() += "\n" + content_of(message);
    } else {
      messages.push_back(std::move(message));
    }
  }
  return messages;
}

void list_in_system_message(const Json& tools, Json& messages) {
  if (!is_instruction(messages[0])) messages.insert(messages.begin(), Json{{"role", "system"}, {"content", ""}});
  Json functions = Json::array();
  for (const Json& tool : tools) functions.push_back(tool["function"]);
  messages[0]["tools"] = grammar::laid_out(functions);
}

}  // namespace

api::Chat with_tools_as_text(api::Chat chat, const Dialect& dialect) {
  const CallFormat& format = dialect.calls;
  for (Json& message : chat.messages) write_calls_as_text(message, format);
  if (dialect.tools == Dialect::Tools::described) return chat;
  if (dialect.tools == Dialect::Tools::generic) chat.messages = with_results_from_the_user(std::move(chat.messages));
  const Json tools = std::exchange(chat.tools, nullptr);
  if (tools.empty() || !chat.may_call_tools) return chat;
  if (dialect.tools == Dialect::Tools::in_message) {
    list_in_system_message(tools, chat.messages);
    return chat;
  }
  const std::string instructions = tool_instructions(tools, format);
  Json& first = chat.messages[0];
  if (is_instruction(first)) {
    first["content"] = content_of(first) + "\n\n" + instructions;
  } else if (dialect.has_system_turn) {
    chat.messages.insert(chat.messages.begin(), Json{{"role", "system"}, {"content", instructions}});
  } else {
    first["content"] = instructions + "\n\n" + content_of(first);
  }
  return chat;
}

}  // namespace miser::text
