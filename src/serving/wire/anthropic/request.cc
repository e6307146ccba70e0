#include <fmt/format.h>
#include <openssl/sha.h>

#include <algorithm>
#include <array>
#include <limits>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "serving/wire/client/native_members.h"
#include "serving/wire/loose_json.h"
#include "serving/wire/openai/chat.h"
#include "serving/wire/openai/request.h"
#include "serving/wire/translation/translation.h"

namespace miser::wire {
namespace {

// The prefix cache of a local model needs no marks.
Json cache_mark_of(const Json& holder, bool remote) { return remote ? loose::at(holder, "cache_control") : Json(); }

// Returns whether there is a mark.
bool put_cache_mark(Json mark, Json& holder) {
  if (mark.is_null()) return false;
  holder["cache_control"] = std::move(mark);
  return true;
}

// The tools of a Messages request. Its conversation decides which of them the model is offered.
class MessageTools {
 public:
  MessageTools(Field tools, bool remote);

  // Ends a tool's `defer_loading`.
  void load(const std::string& name);
  // For a tool_addition or tool_removal block.
  void change(Field& block, bool adds);
  // Writes the chat's tools and tool_choice.
  void offer(Field choice, Translation& translation);

 private:
  enum class State { offered, deferred, removed };
  struct Declared {
    Json function;
    std::string field;  // where its schema is
    State state = State::offered;
  };

  std::string declare(Field& tool);  // returns its name
  Declared* find(const std::string& name);

  bool remote_;
  std::vector<Declared> declared_;
  std::map<std::string, size_t> places_;  // in declared_
  std::set<std::string> built_in_;
  bool lacks_search_ = false;  // the request counts on Anthropic's own search to find its deferred tools
};

MessageTools::MessageTools(Field tools, bool remote) : remote_(remote) {
  for (Field& tool : tools.items(kMaxTools)) declare(tool);
}

std::string MessageTools::declare(Field& tool) {
  const Field type = tool.take("type");
  const std::string word = Field(type).text().value_or("custom");
  if (word != "custom" && base::member(tool.value(), "input_schema") == nullptr) {
    leave_out_tool(type);
    if (!declared_.empty()) put_cache_mark(cache_mark_of(tool.value(), remote_), declared_.back().function);
    lacks_search_ |= word.starts_with("tool_search_tool");
    return *built_in_.insert(tool.take("name").text().value_or("")).first;
  }
  std::string name = tool.require("name").text().value_or("");
  Declared made = {function_tool(tool, name, "input_schema"), tool.path() + ".input_schema",
                   tool.take("defer_loading").boolean() == true ? State::deferred : State::offered};
  if (const Field examples = tool.take("input_examples"); !examples.value().empty())
    describe_further(made.function, "Examples of input: " + base::to_text(examples.value()));
  put_cache_mark(cache_mark_of(tool.value(), remote_), made.function);
  const auto [place, is_new] = places_.emplace(name, declared_.size());
  if (is_new) declared_.emplace_back();
  declared_[place->second] = std::move(made);
  return name;
}

MessageTools::Declared* MessageTools::find(const std::string& name) {
  const auto place = places_.find(name);
  return place == places_.end() ? nullptr : &declared_[place->second];
}

void MessageTools::load(const std::string& name) {
  if (Declared* tool = find(name); tool != nullptr && tool->state == State::deferred) tool->state = State::offered;
}

void MessageTools::change(Field& block, bool adds) {
  Field tool = block.require("tool");
  const Field type = tool.require("type");
  Field definition = tool.take("definition");
  if (!definition && type.value() != "tool_reference") return leave_out_tool(type);
  if (Declared* known = find(definition ? declare(definition) : tool.require("name").text().value_or("")))
    known->state = adds ? State::offered : State::removed;
}

void MessageTools::offer(Field choice, Translation& translation) {
  const Field whole_choice = choice;
  const std::string type =
      choice ? choice.require("type").one_of({"auto", "any", "tool", "none"}).value_or("") : "auto";
  Json chat_choice = type == "any" ? "required" : type;
  if (type == "tool") {
    const Field name = choice.require("name");
    const std::string word = Field(name).text().value_or("");
    load(word);
    if (const Declared* tool = find(word); tool == nullptr || tool->state == State::removed) {
      if (built_in_.contains(word)) {
        refuse_forced_tool(whole_choice);
      } else {
        name.expected("the name of one of the tools");
      }
    }
    chat_choice = named_tool_choice(word);
  }
  const bool is_single = choice.take("disable_parallel_tool_use").boolean() == true;
  // A deferred tool waits only if there is another tool that may find it.
  const bool defers = !lacks_search_ && std::ranges::count(declared_, State::offered, &Declared::state) > 0;
  for (Declared& tool : declared_) {
    if (tool.state == State::removed || (tool.state == State::deferred && defers)) continue;
    translation.chat["tools"].push_back(std::move(tool.function));
    translation.tool_fields.push_back(std::move(tool.field));
  }
  // Providers refuse a choice without tools.
  if (translation.tool_fields.empty()) {
    if (type == "any") choice.reject("asks for a call, but no tool can be offered");
    return;
  }
  if (choice) translation.chat["tool_choice"] = std::move(chat_choice);
  if (is_single) translation.chat["parallel_tool_calls"] = false;
}

// For the chat API. Null for a source, such as an uploaded file's id, that only Anthropic can resolve.
Json url_of_source(Field& source, const Field& kind) {
  if (kind.value() == "url") return source.take("url").release();
  if (kind.value() != "base64") return nullptr;
  const std::string media_type = source.take("media_type").text().value_or("");
  return fmt::format("data:{};base64,{}", media_type, source.take("data").text().value_or(""));
}

// Claude Code's has about 150 characters, and OpenRouter, for one, refuses more than 128.
std::string short_user_id(const std::string& user) {
  std::array<unsigned char, SHA256_DIGEST_LENGTH> digest{};
  if (user.size() <= 2 * digest.size()) return user;
  SHA256(reinterpret_cast<const unsigned char*>(user.data()), user.size(), digest.data());
  return fmt::format("{:02x}", fmt::join(digest, ""));
}

// Such a turn is an agent's step, not a question. Claude Code puts a PDF that a tool has read beside the result.
bool has_tool_result(const Field& turn) {
  return std::ranges::any_of(loose::at(turn.value(), "content"),
                             [](const Json& block) { return loose::at(block, "type") == "tool_result"; });
}

class TurnReader {
 public:
  TurnReader(MessageTools& tools, bool remote, Json& messages) : tools_(tools), remote_(remote), messages_(messages) {}

  void add_system(Field blocks) {
    Json message = {{"role", "system"}};
    set_content(content_of(std::move(blocks)), message);
    if (message["content"] != "") messages_.push_back(std::move(message));
  }

  // `is_old` says that a user's turn follows.
  void add(Field& turn, MediaUse media, bool is_old) {
    const std::string role = turn.require("role").one_of({"user", "assistant", "system"}).value_or("");
    turn.take("output_config").warn("is not applied; set it for the whole request");
    Field blocks = role == "system" ? turn.take("content") : turn.require("content");
    Json message = {{"role", role}};
    TranslatedContent content(media);
    TranslatedContent reasoning;
    Json signed_blocks;
    if (!blocks.value().is_array() && blocks) content.add_text(blocks.text().value_or(""));
    for (Field& block : blocks.value().is_array() ? blocks.items(kMaxMessages) : std::vector<Field>()) {
      const Field type = block.require("type");
      const bool is_kept = role == "assistant" && keep_signed(block, type, signed_blocks);
      if (type.value() == "tool_use" && role == "assistant") {
        Json call = read_call(block);
        if (put_cache_mark(cache_mark_of(block.value(), remote_), call)) flag(message);
        message["tool_calls"].push_back(std::move(call));
      } else if (type.value() == "tool_result" && role == "user") {
        add_result(block);
      } else if (type.value() == "thinking") {
        reasoning.add_text(block.take("thinking").text().value_or(""));
      } else if (type.value() == "redacted_thinking") {
        if (!is_kept) type.warn("is \"redacted_thinking\", which cannot be read and is left out");
      } else {
        add_marked_block(block, type, content);
      }
    }
    if (!content.empty()) set_content(std::move(content), message);
    if (std::string thought = std::move(reasoning).text(); !thought.empty() && role == "assistant") {
      message["reasoning_content"] = std::move(thought);
      if (!message.contains("tool_calls")) message.emplace("content", "");
    }
    if (!signed_blocks.is_null() && message.size() > 1) {
      flag(message)["thinking"] = std::move(signed_blocks);
    } else if (!signed_blocks.is_null()) {
      turn.warn("has only thinking that cannot be read, and is left out");
    }
    const bool is_cleared = is_old && turn.take("clear_at").value() == "next_user_message";
    if (message.size() > 1 && !is_cleared) messages_.push_back(std::move(message));
  }

 private:
  static Json& flag(Json& message) {
    message.emplace(kFromMessages, Json::object());
    return message[kFromMessages];
  }

  // Anthropic's cache finds a prefix only if it is cut into the same blocks, whichever of them has the mark.
  void set_content(TranslatedContent content, Json& message) const {
    const bool keeps_blocks = remote_ && content.has_blocks();
    message["content"] = keeps_blocks ? std::move(content).blocks() : std::move(content).content();
    if (keeps_blocks) flag(message);
  }

  // Whether the block is thinking that an upstream of this API takes back.
  bool keep_signed(const Field& block, const Field& type, Json& kept) const {
    if (!remote_) return false;
    const auto text = [&](const char* key) { return loose::text_at(block.value(), key); };
    if (type.value() == "redacted_thinking") {
      kept.push_back({{"type", "redacted_thinking"}, {"data", text("data")}});
    } else if (type.value() == "thinking" && !text("signature").empty()) {
      kept.push_back({{"type", "thinking"}, {"thinking", text("thinking")}, {"signature", text("signature")}});
    } else {
      return false;
    }
    return true;
  }

  // Claude Code opens its system prompt with a line that differs on every request. It means nothing to a model, and
  // would defeat the prefix cache.
  TranslatedContent content_of(Field blocks) {
    TranslatedContent content;
    if (!blocks.value().is_array()) {
      content.add_text(blocks.text().value_or(""));
      return content;
    }
    for (Field& block : blocks.items(kMaxMessages)) {
      const bool is_billing = loose::text_at(block.value(), "text").starts_with("x-anthropic-billing-header:");
      if (!is_billing) add_marked_block(block, block.require("type"), content);
    }
    return content;
  }

  std::string text_of(Field blocks) { return content_of(std::move(blocks)).text(); }

  void add_marked_block(Field& block, const Field& type, TranslatedContent& content) {
    Json mark = cache_mark_of(block.value(), remote_);
    add_block(block, type, content);
    content.mark(std::move(mark));
  }

  Json read_call(Field& block) {
    const std::string id = block.require("id").text().value_or("");
    const std::string name = block.require("name").text().value_or("");
    tools_.load(name);
    return function_call(id, name, read_arguments(block.take("input")));
  }

  void add_result(Field& block) {
    const std::string lead = block.take("is_error").boolean() == true ? "Error: " : "";
    const std::string id = block.require("tool_use_id").text().value_or("");
    Json message = {{"role", "tool"}, {"tool_call_id", id}};
    // A result becomes one text, so a mark inside it moves to its end.
    bool is_marked = false;
    for (const Json& inner : loose::at(block.value(), "content"))
      is_marked |= put_cache_mark(cache_mark_of(inner, remote_), message);
    is_marked |= put_cache_mark(cache_mark_of(block.value(), remote_), message);
    if (is_marked) flag(message);
    message["content"] = lead + result_text(block.take("content"));
    messages_.push_back(std::move(message));
  }

  // Programs also send their tool's own JSON, which is no list of blocks.
  std::string result_text(Field content) {
    const Json& value = content.value();
    const auto is_block = [](const Json& each) { return loose::at(each, "type").is_string(); };
    if (value.is_null() || value.is_string() || (value.is_array() && std::all_of(value.begin(), value.end(), is_block)))
      return text_of(std::move(content));
    return base::to_text(content.release());
  }

  void add_block(Field& block, const Field& type, TranslatedContent& content) {
    const Json& word = type.value();
    if (word == "text") return content.add_text(block.take("text").text().value_or(""));
    if (word == "image") return add_image(block, type, content);
    if (word == "document") return add_document(block, type, content);
    if (word == "search_result") return content.add_text(document_text(block, text_of(block.require("content"))));
    if (word == "tool_addition" || word == "tool_removal") return tools_.change(block, word == "tool_addition");
    if (word == "compaction") return add_compaction(block, content);
    if (word != "tool_reference") return content.add_other(type, block);
    const std::string name = block.require("tool_name").text().value_or("");
    tools_.load(name);
    content.add_text(name);
  }

  static void add_image(Field& block, const Field& type, TranslatedContent& content) {
    Field source = block.take("source");
    Json url = url_of_source(source, source.take("type"));
    content.add_media(type, "image",
                      url.is_null() ? Json() : Json{{"type", "image_url"}, {"image_url", {{"url", std::move(url)}}}});
  }

  void add_document(Field& block, const Field& type, TranslatedContent& content) {
    Field source = block.require("source");
    const Field kind = source.require("type");
    if (kind.value() == "text" || kind.value() == "content")
      return content.add_text(
          document_text(block, text_of(source.require(kind.value() == "text" ? "data" : "content"))));
    const Json file = {{"filename", "document.pdf"}, {"file_data", url_of_source(source, kind)}};
    content.add_media(type, "PDF", kind.value() == "base64" ? Json{{"type", "file"}, {"file", file}} : Json());
  }

  static std::string document_text(Field& block, const std::string& text) {
    Field citations = block.take("citations");
    if (citations.take("enabled").boolean() == true) citations.warn("are not written");
    std::string head;
    for (const char* key : {"title", "source", "context"}) {
      if (const auto value = block.take(key).text()) head += fmt::format("{}: {}\n", key, *value);
    }
    return fmt::format("<document>\n{}{}\n</document>", head, text);
  }

  void add_compaction(Field& block, TranslatedContent& content) {
    if (const auto summary = block.take("content").text())
      content.add_text("Summary of the conversation so far:\n" + *summary);
    for (Field& change : block.take("tool_changes").items(kMaxTools))
      tools_.change(change, change.require("type").value() == "tool_addition");
  }

  MessageTools& tools_;
  bool remote_;
  Json& messages_;
};

void read_turns(Field& body, MessageTools& tools, bool remote, Json& chat) {
  Json messages = Json::array();
  TurnReader reader(tools, remote, messages);
  reader.add_system(body.take("system"));
  Field list = body.require("messages");
  if (list.value().empty()) list.expected("an array of at least one message");
  std::vector<Field> turns = list.items(kMaxMessages);
  // What follows the last user's turn is at most a prefill, and does not answer it.
  const auto last = std::find_if(turns.rbegin(), turns.rend(),
                                 [](const Field& turn) { return loose::at(turn.value(), "role") == "user"; });
  const auto later = static_cast<size_t>(last - turns.rbegin());
  for (size_t i = 0; i < turns.size(); ++i) {
    const size_t following = turns.size() - 1 - i;
    reader.add(turns[i],
               following == later ? media_of_last_question(remote, has_tool_result(turns[i])) : MediaUse::placeholder,
               following > later);
  }
  // llama-server and vLLM refuse the first of these without the second.
  if (messages.size() > 1 && messages.back()["role"] == "assistant" && !messages.back().contains("tool_calls"))
    chat.update({{"continue_final_message", true}, {"add_generation_prompt", false}});
  chat["messages"] = std::move(messages);
}

// Here a model thinks only if it is asked to. An upstream gets only what the client has said.
void read_message_output(Field& body, bool remote, Translation& translation) {
  Json& chat = translation.chat;
  Field config = body.take("output_config");
  for (Field format : {body.take("output_format"), config.take("format")}) {
    if (!format) continue;
    format.require("type").one_of({"json_schema"});
    const Field schema = format.require("schema");
    chat["response_format"] = schema_format(format, schema, true);
    translation.format_field = schema.path();
  }
  const Field asked = config.take("effort");
  const std::optional<std::string> effort = read_effort(asked);
  config.warn_of_rest();
  Field thinking = body.take("thinking");
  const std::string mode =
      thinking ? thinking.require("type").one_of({"enabled", "adaptive", "between_tools", "disabled"}).value_or("")
               : "disabled";
  const bool relays_effort = remote && effort && !thinking;
  chat["reasoning_effort"] = mode == "disabled" && !relays_effort ? "none" : effort.value_or("high");
  translation.implies_no_thinking = !thinking && !relays_effort;
  if (remote) chat[kFromMessages] = {{"thinking", thinking ? mode : ""}, {"effort", effort.value_or("")}};
  if (!remote && effort && !thinking) asked.warn("is not applied: without thinking, the model does not think");
  if (mode == "between_tools") thinking.warn("is \"between_tools\", but the model may think before any reply");
  if (mode == "enabled")
    chat["thinking_token_budget"] =
        thinking.require("budget_tokens").integer(0, std::numeric_limits<int>::max()).value_or(0);
  if (const Field display = thinking.take("display"); display.value() != "summarized")
    display.warn("is not applied: the thinking comes whole");
}

void read_platform_fields(Field& body) {
  body.take("compaction").unsupported("compacting on the server; ask the model for a summary");
  Field thread = body.take("thread");
  thread.take("previous_message_id").unsupported("threads; send the whole conversation");
  thread.warn("is not kept; send the whole conversation each time");
  for (const char* key : {"container", "mcp_servers"}) {
    if (const Field hosted = body.take(key); !hosted.value().empty())
      hosted.warn("is not applied: miser runs no tools, so the model is not offered these");
  }
  body.take("context_management").warn("is not applied; see prompt_budget");
  // These would make an upstream's chat API refuse the request.
  for (const char* key : {"billing_policy", "diagnostics", "fallback_credit_token", "fallbacks", "inference_geo",
                          "resumption", "server_timeout_minutes", "speed"}) {
    body.take(key).warn("is not applied");
  }
}

}  // namespace

Translation from_messages(Field& body, bool remote) {
  Translation translation;
  Json& chat = translation.chat;
  read_message_output(body, remote, translation);
  if (Field mark = body.take("cache_control"); remote) put_cache_mark(mark.release(), chat);
  read_platform_fields(body);
  if (Field stops = body.take("stop_sequences"); !stops.value().empty()) chat["stop"] = read_stops(std::move(stops));
  if (auto user = body.take("metadata").take("user_id").text()) chat["user"] = remote ? short_user_id(*user) : *user;
  if (const Field tier = body.take("service_tier"))
    chat["service_tier"] = tier.value() == "standard_only" ? Json("default") : tier.value();
  MessageTools tools(body.take("tools"), remote);
  read_turns(body, tools, remote, chat);
  tools.offer(body.take("tool_choice"), translation);
  return translation;
}

}  // namespace miser::wire
