#include "engine/text/chat_variables.h"

#include <algorithm>
#include <array>

#include "engine/text/jinja/from_json.h"
#include "engine/text/jinja/print.h"

namespace miser::text {
namespace {

using jinja::Dict;
using jinja::Origin;
using jinja::Str;
using jinja::Value;

// Some templates spell a control token with the role, as in '<|' + role + '|>', so these count as the model's text.
constexpr std::array<std::string_view, 6> kKnownRoles = {"system",    "developer", "user",
                                                         "assistant", "tool",      "function"};

std::string_view role_of(const Json& message) {
  const Json* role = base::member(message, "role");
  return role != nullptr && role->is_string() ? std::string_view(role->get_ref<const std::string&>()) : "";
}

bool lacks_content(const Json& message) { return base::member(message, "content") == nullptr; }

bool lacks_description(const Json& tool) {
  const Json* function = base::member(tool, "function");
  return function != nullptr && function->is_object() && base::member(*function, "description") == nullptr;
}

// Like transformers, this drops null members and offers the reasoning under the two names that templates read.
std::shared_ptr<Dict> to_message(const Json& message, const InstructionRules& rules, Blank blank) {
  auto out = std::make_shared<Dict>();
  const Json* reasoning = nullptr;
  for (const std::string_view name : {"reasoning_content", "thinking", "reasoning"}) {
    if (reasoning == nullptr) reasoning = base::member(message, name);
  }
  if (reasoning != nullptr) out->set(Str("thinking"), jinja::from_request(*reasoning));
  for (const auto& [name, value] : message.get_ref<const Json::object_t&>()) {
    if (!value.is_null()) out->set(Str(name, Origin::request), jinja::from_request(value));
  }
  if (reasoning != nullptr) out->set(Str("reasoning_content"), jinja::from_request(*reasoning));
  if (lacks_content(message) && blank != Blank::absent) {
    out->set(Str("content"), blank == Blank::null ? Value(jinja::None{}) : Value(Str()));
  }
  const std::string_view role = role_of(message);
  if (std::find(kKnownRoles.begin(), kKnownRoles.end(), role) != kKnownRoles.end()) {
    out->set(Str("role"), Str(role == "developer" && !rules.developer_role ? "system" : role));
  }
  return out;
}

Str merged_content(std::span<const Json* const> messages) {
  jinja::StrBuilder text;
  for (const Json* message : messages) {
    if (!text.str().empty()) text.add("\n\n", Origin::request);
    if (const Json* content = base::member(*message, "content")) text.add(jinja::to_str(jinja::from_request(*content)));
  }
  return text.str();
}

Value to_messages(const Json& messages, const InstructionRules& rules, Blank blank) {
  std::vector<const Json*> order;
  order.reserve(messages.size());
  for (const bool front : {true, false}) {
    for (const Json& message : messages) {
      if ((rules.drops_later && is_instruction(message)) == front) order.push_back(&message);
    }
  }
  const auto instructs = [](const Json* message) { return is_instruction(*message); };
  const size_t leading = std::find_if_not(order.begin(), order.end(), instructs) - order.begin();

  jinja::ListBuilder out;
  for (size_t i = 0; i < order.size(); ++i) {
    std::shared_ptr<Dict> message = to_message(*order[i], rules, blank);
    if (i == 0 && leading > 1 && !rules.several_leading) {
      message->set(Str("content"), merged_content(std::span(order).first(leading)));
      i = leading - 1;
    }
    out.add(Value(std::move(message)).from(Origin::request));
  }
  return Value(out.list()).from(Origin::request);
}

Value to_tools(const Json& tools, Blank blank) {
  if (tools.empty()) return jinja::None{};
  if (blank != Blank::empty) return jinja::from_request(tools);
  Json described = tools;
  for (Json& tool : described) {
    if (lacks_description(tool)) tool["function"]["description"] = "";
  }
  return jinja::from_request(described);
}

}  // namespace

bool is_instruction(const Json& message) { return role_of(message) == "system" || role_of(message) == "developer"; }

bool has_blanks(const api::Chat& chat) {
  return std::any_of(chat.messages.begin(), chat.messages.end(), lacks_content) ||
         std::any_of(chat.tools.begin(), chat.tools.end(), lacks_description);
}

void set_chat_variables(const api::Chat& chat, const SpecialTokens& tokens, const InstructionRules& rules, Blank blank,
                        Dict& variables) {
  variables.set(Str("documents"), chat.documents.empty() ? Value(jinja::None{}) : jinja::from_request(chat.documents));
  for (const auto& option : chat.template_options.items()) {
    variables.set(Str(option.key()), jinja::from_request(option.value()));
  }
  for (const auto& [name, text] : tokens) variables.set(Str(name), Str(text));
  variables.set(Str("messages"), to_messages(chat.messages, rules, blank));
  variables.set(Str("tools"), to_tools(chat.tools, blank));
  variables.set(Str("add_generation_prompt"), chat.add_generation_prompt);
}

}  // namespace miser::text
