#include "serving/wire/client/history.h"

#include <algorithm>
#include <cctype>
#include <cstddef>
#include <functional>
#include <set>
#include <utility>
#include <vector>

#include "core/base/words.h"
#include "serving/wire/client/ollama.h"
#include "serving/wire/client/rules.h"
#include "serving/wire/loose_json.h"
#include "serving/wire/openai/chat.h"
#include "serving/wire/openai/relayed_request.h"

namespace miser::wire {
namespace {

void keep_only(Json& object, std::string_view keys) {
  Json kept = Json::object();
  for (auto& [key, value] : object.get_ref<Json::object_t&>()) {
    if (loose::is_among(key, keys)) kept[key] = std::move(value);
  }
  object = std::move(kept);
}

void add_missing(const Json& members, Json& object) {
  if (!members.is_object()) return;
  for (const auto& [key, value] : members.get_ref<const Json::object_t&>()) {
    if (base::member(object, key) == nullptr) object[key] = value;
  }
}

// Each change depends on the message alone, so a conversation's next turn has the same prefix.
class MessageFitter {
 public:
  MessageFitter(const Recipient& to, UpstreamRequest& sent) : to_(to), sent_(sent) {}

  bool leaves_alone(const Json& message) const {
    const std::string_view role = loose::text_at(message, "role");
    return base::member(message, api::kMessageAsSent) == nullptr && role != "developer" && role != "tool" &&
           !(role == "assistant" && has(Provider::kNeedsReasoning));
  }

  Json fitted(Json message) {
    if (message["role"] == "developer" && has(Provider::kNoDeveloper)) message["role"] = "system";
    if (has(Provider::kPlainText)) join_text(message);
    fit_id(message, "tool_call_id");
    if (message["role"] == "assistant") fit_reasoning(message, fit_calls(message));
    if (has(Provider::kNoTools)) put_calls_in_words(message);
    if (has(Provider::kPlainMessages)) {
      keep_only(message, "role content name tool_calls tool_call_id function_call prefix reasoning");
      if (!has(Provider::kReasoningKey)) message.erase("reasoning");
    }
    if (to_.dialect.lacks("name") && message["role"] != "tool" && message.erase("name") > 0)
      sent_.warn("the upstream has no name for a message");
    return message;
  }

 private:
  bool has(Provider::Trait trait) const { return to_.dialect.has(trait); }

  static void join_text(Json& message) {
    const Json& parts = loose::at(message, "content");
    if (!parts.is_array() ||
        !std::ranges::all_of(parts, [](const Json& part) { return loose::at(part, "type") == "text"; }))
      return;
    Status ignored;
    message["content"] = read_content(Field(parts, "", ignored)).value_or("");
  }

  // In the form of tool_calls.h.
  static void put_calls_in_words(Json& message) {
    join_text(message);
    if (loose::at(message, "content").is_array()) return;
    std::string text(loose::text_at(message, "content"));
    for (const Json& call : loose::taken(message, "tool_calls")) {
      const Json& function = loose::at(call, "function");
      text += fmt::format(R"({}{{"name": {}, "arguments": {}}})", text.empty() ? "" : "\n",
                          base::to_text(loose::at(function, "name")), loose::text_at(function, "arguments"));
    }
    if (message["role"] == "tool") {
      message["role"] = "user";
      text.insert(0, "The tool's result: ");
    }
    message.erase("tool_calls");
    message["content"] = std::move(text);
  }

  // A call and its result get the same new id.
  void fit_id(Json& object, const char* key) const {
    const std::string_view id = loose::text_at(object, key);
    const bool is_nine =
        id.size() == 9 && std::ranges::all_of(id, [](unsigned char c) { return std::isalnum(c) != 0; });
    if (id.empty() ||
        !(has(Provider::kNineCharacterIds) ? !is_nine : has(Provider::kFortyCharacterIds) && id.size() > 40))
      return;
    object[key] = fmt::format("{:016x}", std::hash<std::string_view>()(id)).substr(7);
  }

  void fit_arguments(Json& arguments) {
    if (!arguments.is_string()) arguments = arguments.is_null() ? "{}" : base::to_text(arguments);
    if (!has(Provider::kObjectArguments)) return;
    const std::string_view text = base::trimmed(arguments.get_ref<const std::string&>());
    if (text.starts_with('{') && base::parse_json(text).ok()) return;
    if (!text.empty()) sent_.warn("past arguments that are no JSON object were put inside one, for the upstream");
    arguments = text.empty() ? "{}" : base::to_text({{"arguments", text}});
  }

  // Returns the reasoning that came with the calls, if it was noted.
  std::string fit_calls(Json& message) {
    if (!loose::at(message, "tool_calls").is_array()) {
      if (!has(Provider::kAnyField) && base::member(message, "content") == nullptr) message["content"] = "";
      return "";
    }
    std::string reasoning;
    Json members;
    for (Json& call : message["tool_calls"]) {
      if (!loose::at(call, "function").is_object()) continue;
      fit_arguments(call["function"]["arguments"]);
      if (const auto note = to_.notes != nullptr ? to_.notes->find(to_.model, call) : nullptr) {
        add_missing(note->call, call);
        add_missing(note->message, members.is_null() ? members = Json::object() : members);
        if (reasoning.empty()) reasoning = note->reasoning;
      }
      fit_id(call, "id");
      if (has(Provider::kPlainMessages)) keep_only(call, "id type function");
    }
    add_missing(members, message);
    // Google's stand-in, for a call that another model made or that the gateway has forgotten.
    if (Json& calls = message["tool_calls"]; has(Provider::kNeedsSignature) && !calls.empty() && calls[0].is_object() &&
                                             base::member(calls[0], "extra_content") == nullptr) {
      calls[0]["extra_content"]["google"]["thought_signature"] = "skip_thought_signature_validator";
    }
    return reasoning;
  }

  void fit_reasoning(Json& message, const std::string& noted) {
    std::string text(loose::text_at(message, "reasoning_content"));
    if (text.empty()) text = loose::text_at(message, "reasoning");
    if (has(Provider::kNoReasoning)) {
      for (const char* key : {"reasoning_content", "reasoning", "reasoning_details"}) message.erase(key);
      if (!text.empty()) sent_.warn("the upstream takes no reasoning in past messages, so that was left out");
    } else if (has(Provider::kNeedsReasoning)) {
      message.erase("reasoning");
      message["reasoning_content"] = !text.empty() ? text : !noted.empty() ? noted : " ";
    } else if (has(Provider::kReasoningKey) && !text.empty()) {
      message.erase("reasoning_content");
      message["reasoning"] = text;
    } else if (has(Provider::kBothReasoningKeys) && !text.empty()) {
      message["reasoning"] = text;
      message["reasoning_content"] = text;
    }
  }

  const Recipient& to_;
  UpstreamRequest& sent_;
};

Json with_instruction(Json message, std::string_view instruction) {
  Json& content = message["content"];
  if (content.is_array()) {
    content.push_back({{"type", "text"}, {"text", instruction}});
  } else {
    content = fmt::format("{}\n\n{}", loose::text_at(message, "content"), instruction);
  }
  return message;
}

// A call without a result gets one that says so, and a result without a call becomes the user's message.
class CallPairer {
 public:
  void add(const Json& message) {
    const std::string_view role = loose::text_at(message, "role");
    if (role == "tool") return add_result(message);
    end_results();
    messages_.push_back(message);
    if (role != "assistant") return;
    const Json whole = restored_message(message);
    for (const Json& call : loose::at(whole, "tool_calls")) open_.emplace(loose::text_at(call, "id"));
  }

  // Null if nothing had to change.
  Json finish() && {
    end_results();
    return changed_ ? std::move(messages_) : Json();
  }

 private:
  void add_result(const Json& message) {
    const Json whole = restored_message(message);
    if (const auto call = open_.find(std::string(loose::text_at(whole, "tool_call_id"))); call != open_.end()) {
      open_.erase(call);
      return messages_.push_back(message);
    }
    strays_.push_back(
        {{"role", "user"}, {"content", fmt::format("A tool's result: {}", loose::text_at(message, "content"))}});
  }

  void end_results() {
    changed_ |= !open_.empty() || !strays_.empty();
    for (const std::string& id : std::exchange(open_, {}))
      messages_.push_back({{"role", "tool"}, {"tool_call_id", id}, {"content", "This call has no result."}});
    for (Json& stray : std::exchange(strays_, {})) messages_.push_back(std::move(stray));
  }

  Json messages_ = Json::array();
  std::multiset<std::string> open_;  // the ids of the calls that wait for a result
  std::vector<Json> strays_;
  bool changed_ = false;
};

}  // namespace

std::optional<api::Chat> with_last_turns_joined(const api::Chat& chat) {
  const auto is_words = [](const Json& message) {
    return loose::at(message, "role") == "assistant" && loose::at(message, "tool_calls").empty();
  };
  size_t first = chat.messages.size();
  while (first > 0 && is_words(chat.messages[first - 1])) --first;
  if (chat.messages.size() - first + (chat.prefill ? 1 : 0) < 2) return std::nullopt;
  std::string text;
  const auto add = [&](std::string_view more) { text.append(text.empty() || more.empty() ? "" : "\n\n") += more; };
  for (size_t i = first; i < chat.messages.size(); ++i) add(loose::text_at(chat.messages[i], "content"));
  api::Chat joined = chat;
  joined.messages.erase(joined.messages.begin() + static_cast<std::ptrdiff_t>(first), joined.messages.end());
  if (chat.prefill) {
    add(*chat.prefill);
    joined.prefill = std::move(text);
  } else {
    joined.messages.push_back({{"role", "assistant"}, {"content", std::move(text)}});
  }
  return joined;
}

Result<std::string> upstream_messages(const api::Chat& chat, const Recipient& to, std::string_view instruction,
                                      UpstreamRequest& sent) {
  MessageFitter fitter(to, sent);
  std::string out;
  std::string_view last_role;
  Json paired;
  const auto is_about_calls = [](const Json& message) {
    return loose::at(message, "role") == "tool" || message.contains("tool_calls");
  };
  if (to.dialect.has(Provider::kPairedCalls) &&
      std::any_of(chat.messages.begin(), chat.messages.end(), is_about_calls)) {
    CallPairer pairer;
    for (const Json& message : chat.messages) pairer.add(message);
    paired = std::move(pairer).finish();
    if (!paired.is_null())
      sent.warn("a past call without a result, or a result without a call, was rewritten for the upstream");
  }
  OllamaMessages ollama;
  const auto put = [&](const Json& message) -> Status {
    if (!to.dialect.has(Provider::kOllamaRoutes)) {
      base::append_text(next_item(out), message);
    } else if (!ollama.append(out, message)) {
      return unsupported_by_upstream("a part that is not text or base64 data", to.dialect, "messages");
    }
    return {};
  };
  for (const Json& message : paired.is_null() ? chat.messages : paired) {
    const std::string_view role = loose::text_at(message, "role");
    if (std::exchange(last_role, role) == "tool" && role == "user" && to.dialect.has(Provider::kNoUserAfterTool))
      next_item(out) += R"({"role":"assistant","content":"Done."})";
    const auto restored = [&] {
      Json whole = restored_message(message);
      drop_other_apis_members(whole, to, sent);
      return whole;
    };
    const std::string_view due = std::exchange(instruction, "");
    if (!due.empty() && (role == "system" || role == "developer")) {
      MISER_TRY(put(fitter.fitted(with_instruction(restored(), due))));
      continue;
    }
    if (!due.empty()) next_item(out) += base::to_text({{"role", "system"}, {"content", due}});
    MISER_TRY(fitter.leaves_alone(message) ? put(message) : put(fitter.fitted(restored())));
  }
  return out;
}

}  // namespace miser::wire
