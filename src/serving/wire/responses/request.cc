#include <algorithm>
#include <limits>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "serving/wire/client/native_members.h"
#include "serving/wire/field.h"
#include "serving/wire/loose_json.h"
#include "serving/wire/openai/chat.h"
#include "serving/wire/responses/reply.h"
#include "serving/wire/responses/store.h"
#include "serving/wire/responses/tools.h"
#include "serving/wire/translation/translation.h"

namespace miser::wire {
namespace {

// OpenAI's SDKs may leave a reference's type out.
bool is_item_reference(const Json& item) {
  const Json* type = base::member(item, "type");
  if (type != nullptr) return *type == "item_reference";
  return base::member(item, "id") != nullptr && base::member(item, "role") == nullptr;
}

// As /input_items lists it. No model gets the images in a tool's result, and they would soon fill the store.
StoredResponses::Item item_to_store(Json item, const StoredResponses::PendingResponse& pending) {
  base::reserve_members(item, 3);
  if (base::member(item, "type") == nullptr) item["type"] = "message";
  const bool is_message = item["type"] == "message";
  if (const Json* id = base::member(item, "id"); id == nullptr || !id->is_string())
    item["id"] = pending.item_id(is_message ? "msg" : "item");
  if (base::member(item, "status") == nullptr && is_message) item["status"] = "completed";
  if (const Json* text = base::member(item, "content"); is_message && text != nullptr && text->is_string()) {
    Json part = {{"type", "input_text"}, {"text", std::move(item["content"])}};
    if (item["role"] == "assistant") part.update({{"type", "output_text"}, {"annotations", Json::array()}});
    item["content"] = Json::array({std::move(part)});
  }
  if (base::member(item, "output") != nullptr) {
    const auto drop_image = [](Json& part) {
      if (base::member(part, "image_url") != nullptr && base::member(part, "type") != nullptr) part.erase("image_url");
    };
    drop_image(item["output"]);
    for (Json& part : item["output"]) drop_image(part);
  }
  return {item["id"].get<std::string>(), base::to_text(item)};
}

Field stored_item(const Field& like, const StoredResponses::Item& item, std::string path) {
  Result<Json> parsed = base::parse_json(item.json);
  if (!parsed.ok()) like.reject(fmt::format("stands for an item that is {}", parsed.error().message));
  return like.with(parsed.ok() ? *std::move(parsed) : Json::object(), std::move(path));
}

void recall_previous(Field previous, StoredResponses* store, StoredResponses::PendingResponse& pending,
                     std::vector<Field>& items) {
  const std::string id = previous.text().value_or("");
  const Result<StoredResponses::Items> earlier =
      store != nullptr ? store->continue_from(id, pending) : StoredResponses::unknown("response", id);
  if (!earlier.ok())
    return previous.reject("cannot be used: " + earlier.error().message, "previous_response_not_found");
  for (const auto& item : *earlier)
    items.push_back(stored_item(previous, *item, fmt::format("{}[{}]", previous.path(), items.size())));
}

// False if there is no such item.
bool resolve_reference(Field& item, StoredResponses* store, StoredResponses::PendingResponse& pending) {
  Field reference = item.require("id");
  const std::string id = reference.text().value_or("");
  const auto found = store != nullptr ? store->refer_to(id, pending) : StoredResponses::unknown("item", id);
  if (found.ok()) {
    item = stored_item(item, **found, item.path());
  } else {
    reference.reject("cannot be used: " + found.error().message,
                     found.error().kind == ErrorKind::not_found ? "item_not_found" : "");
  }
  return found.ok();
}

// A request's whole conversation: what `previous_response_id` stands for, and then `input` with its references
// resolved. With `stores`, the input goes into the pending response too. `store` may be null.
std::vector<Field> read_conversation(Field& body, StoredResponses* store, bool stores,
                                     StoredResponses::PendingResponse& pending) {
  std::vector<Field> items;
  const Field previous = body.take("previous_response_id");
  const bool continues = previous && previous.value() != "";
  if (continues) recall_previous(previous, store, pending, items);

  Field input = continues ? body.take("input") : body.require("input");
  if (input.value().is_string()) input = input.with(Json::array({{{"role", "user"}, {"content", input.release()}}}));
  if (input && (!input.value().is_array() || (input.value().empty() && !continues)))
    input.expected("a string or an array of at least one item");
  for (Field& item : input.items(kMaxMessages)) {
    if (!item.object()) return {};
    if (is_item_reference(item.value())) {
      if (!resolve_reference(item, store, pending)) return {};
    } else if (stores) {
      pending.add(item_to_store(item.value(), pending));
    }
    items.push_back(std::move(item));
  }
  return items;
}

void add_input_file(const Field& type, Field& part, TranslatedContent& content) {
  if (const std::optional<std::string> document = text_of_file(part.value())) return content.add_text(*document);
  const std::string name = part.take("filename").text().value_or("file");
  Field data = part.take("file_data");
  content.add_media(
      type, "file",
      data ? Json{{"type", "file"}, {"file", {{"filename", name}, {"file_data", data.release()}}}} : Json());
}

void add_input_image(const Field& type, Field& part, TranslatedContent& content) {
  Field url = part.take("image_url");
  if (!url) return content.add_media(type, "image", nullptr);
  Json image = {{"url", url.release()}};
  if (const Field detail = part.take("detail"); detail.value() == "low" || detail.value() == "high")
    image["detail"] = detail.value();
  content.add_media(type, "image", {{"type", "image_url"}, {"image_url", std::move(image)}});
}

// `parts` is a text, a list of parts, or one part.
TranslatedContent item_content(Field parts, MediaUse media = MediaUse::placeholder) {
  TranslatedContent content(media);
  if (!parts.value().is_structured()) {
    content.add_text(parts.text().value_or(""));
    return content;
  }
  for (Field& part : parts.value().is_array() ? parts.items(kMaxMessages) : std::vector{parts}) {
    const Field type = part.require("type");
    const std::string word = Field(type).text().value_or("");
    if (word == "refusal" || word == "text" || word.ends_with("_text")) {
      content.add_text(part.take(word == "refusal" ? "refusal" : "text").text().value_or(""));
    } else if (word == "input_image" || word == "computer_screenshot") {
      add_input_image(type, part, content);
    } else if (word == "input_file") {
      add_input_file(type, part, content);
    } else {
      content.add_other(type, part);
    }
  }
  return content;
}

// A built-in tool's result may be any JSON.
std::string output_text(Field output) {
  const auto is_part = [](const Json& part) { return base::member(part, "type") != nullptr; };
  const Json& value = output.value();
  const bool is_data = value.is_array() ? !std::all_of(value.begin(), value.end(), is_part)
                                        : !value.is_null() && !value.is_string() && !is_part(value);
  return is_data ? base::to_text(value) : item_content(std::move(output)).text();
}

bool item_has(const Field& item, const char* key, std::string_view word) {
  return loose::text_at(item.value(), key) == word;
}

constexpr std::string_view kUnreadReasoning = "is another provider's reasoning, which cannot be read and is left out";

// An assistant's reasoning, text and calls are items of their own, but one message.
class ItemReader {
 public:
  ItemReader(ResponseTools& tools, bool remote, Json& messages) : tools_(tools), remote_(remote), messages_(messages) {}

  // OpenAI refuses reasoning that no message or call of the assistant's follows.
  void drop_unfollowed_reasoning() {
    for (const Field& item : std::exchange(encrypted_, {})) item["encrypted_content"].warn(kUnreadReasoning);
  }

  // `media` is for a user's message.
  void add(Field& item, MediaUse media) {
    const Field type = item.take("type");
    const std::string word = Field(type).text().value_or("message");
    if (word == "message") return add_message(item, media);
    if (word == "reasoning") return add_reasoning(item);
    if (word == "function_call" || word == "custom_tool_call") return add_call(item, word == "custom_tool_call");
    if (word == "function_call_output" || word == "custom_tool_call_output") return add_output(item);
    if (word == "additional_tools") return tools_.declare(item.require("tools"), true);
    if (word == "compaction_trigger") return type.warn("is \"compaction_trigger\", which is passed over");
    if (word == "tool_search_output") return add_found_tools(item);
    const bool has_call_id = base::member(item.value(), "call_id") != nullptr;
    if (has_call_id && word.ends_with("_call")) return add_built_in_call(item, word);
    if (word.ends_with("_call_output")) return add_output(item);
    if (Field content = item.take("content")) {  // as in a message between Codex's agents
      type.warn(fmt::format("is {}, which the model gets as a user's message", base::excerpt(word)));
      return say("user", output_text(std::move(content)));
    }
    const bool is_models = word.ends_with("_call") || word.starts_with("program") ||
                           (word.starts_with("mcp_") && word != "mcp_approval_response");
    const std::string note = placeholder_for(type, item);
    if (is_models) {
      append(assistant(false), "content", note);
    } else {
      say("user", note);
    }
  }

 private:
  void say(const std::string& role, Json content) {
    if (role != "assistant") drop_unfollowed_reasoning();
    messages_.push_back({{"role", role}, {"content", std::move(content)}});
    has_spoken_ = false;
  }

  // Nothing may come between a call and its result, so a message with calls takes in all that follows.
  Json& assistant(bool ends_speech) {
    const bool goes_on = !messages_.empty() && messages_.back()["role"] == "assistant" &&
                         (messages_.back().contains("tool_calls") || !(ends_speech && has_spoken_));
    if (!goes_on) say("assistant", "");
    return messages_.back();
  }

  static void append(Json& message, const char* key, const std::string& text) {
    Json& member = message[key];
    if (!member.is_string()) member = "";
    auto& whole = member.get_ref<std::string&>();
    whole.append(whole.empty() || text.empty() ? "" : "\n").append(text);
  }

  void add_message(Field& item, MediaUse media) {
    if (item_has(item, "role", "tool")) return add_result(item, output_text(item.take("content")));
    const std::string role = item.require("role").one_of({"system", "developer", "user", "assistant"}).value_or("");
    if (role != "assistant")
      return say(role,
                 item_content(media == MediaUse::placeholder ? item.take("content") : item.require("content"), media)
                     .content());
    Json& message = assistant(true);
    append(message, "content", item_content(item.take("content")).text());
    if (auto phase = item.take("phase").text(); phase && remote_) message[kFromResponses]["phase"] = *std::move(phase);
    place_encrypted_reasoning(message);
    has_spoken_ = true;
  }

  void place_encrypted_reasoning(Json& message) {
    for (Field& item : std::exchange(encrypted_, {})) message[kFromResponses]["reasoning"].push_back(item.release());
  }

  void add_reasoning(Field& item) {
    if (remote_ && !loose::text_at(item.value(), "encrypted_content").empty()) {
      encrypted_.push_back(item.with({{"summary", loose::at(item.value(), "summary")},
                                      {"encrypted_content", item.take("encrypted_content").release()}}));
    }
    std::string text = item_content(item.take("content")).text();
    if (text.empty()) {
      item.take("encrypted_content").warn(kUnreadReasoning);
      text = item_content(item.take("summary")).text();
    }
    if (!text.empty()) append(assistant(true), "reasoning_content", text);
  }

  void add_chat_call(Field& item, const std::string& name, Json arguments) {
    std::string id = item.take("call_id").text().value_or("");
    if (id.empty()) id = item.take("id").text().value_or(fmt::format("call_{}", call_ids_.size()));
    const std::string chat_name = tools_.name_of_past_call(item.take("namespace").text().value_or(""), name);
    Json& message = assistant(false);
    place_encrypted_reasoning(message);
    if (message["content"] == "") message["content"] = nullptr;
    message["tool_calls"].push_back(function_call(id, chat_name, std::move(arguments)));
    call_ids_.insert(id);
  }

  void add_call(Field& item, bool is_custom) {
    const std::string name = item.take("name").text().value_or("");
    add_chat_call(item, name,
                  is_custom ? Json{{kCustomArgument, item.take("input").text().value_or("")}}
                            : read_arguments(item.take("arguments")));
  }

  // Of a tool that the client ran, such as `shell` or `apply_patch`.
  void add_built_in_call(Field& item, std::string_view type) {
    Json arguments = Json::object();
    for (const char* key : {"arguments", "action", "actions", "operation"}) {
      if (Field member = item.take(key))
        arguments = member.value().is_object() ? member.release() : Json{{key, member.release()}};
    }
    add_chat_call(item, std::string(type.substr(0, type.rfind('_'))), std::move(arguments));
  }

  // A result that answers no call is still something that the model should know.
  void add_result(Field& item, std::string text) {
    std::optional<std::string> id = item.take("call_id").text();
    if (!id) id = item.take("tool_call_id").text();
    if (!id) id = item.take("id").text();  // as local_shell_call_output has it
    if (id && call_ids_.contains(*id)) {
      say("tool", std::move(text));
      messages_.back()["tool_call_id"] = *id;
      return;
    }
    item.warn("answers no earlier call, so the model gets it as a user's message");
    say("user", fmt::format("Result of {}:\n{}", item.take("name").text().value_or("a tool"), text));
  }

  void add_output(Field& item) {
    const Field output = item.take("output");
    add_result(item, output ? output_text(output) : item.take("status").text().value_or(""));
  }

  void add_found_tools(Field& item) {
    Field found = item.take("tools");
    Json names = Json::array();
    for (const Json& tool : found.value()) {
      if (const Json* name = base::member(tool, "name")) names.push_back(*name);
    }
    tools_.declare(std::move(found), true);
    const std::string text = "Tools found: " + base::to_text(names);
    if (base::member(item.value(), "call_id") != nullptr) return add_result(item, text);
    append(assistant(false), "content", text);
  }

  ResponseTools& tools_;
  bool remote_;
  Json& messages_;
  std::vector<Field> encrypted_;  // reasoning items that wait for their message
  std::set<std::string> call_ids_;
  bool has_spoken_ = false;  // the last message has an assistant's own text
};

// Adds the chat's messages for a conversation's items, in which references are already resolved. Items may declare
// tools too.
void add_response_items(std::vector<Field> items, ResponseTools& tools, bool remote, Json& messages) {
  if (!items.empty() && item_has(items.back(), "type", "compaction_trigger"))
    items.back().take("type").unsupported("compacting on the server; ask the model for a summary");
  const auto question =
      std::find_if(items.rbegin(), items.rend(), [](const Field& item) { return item_has(item, "role", "user"); });
  const bool answered = !std::all_of(items.rbegin(), question, [](const Field& item) {
    return item_has(item, "role", "system") || item_has(item, "role", "developer");
  });
  ItemReader reader(tools, remote, messages);
  for (Field& item : items) {
    const bool is_question = question != items.rend() && &item == &*question;
    reader.add(item, is_question ? media_of_last_question(remote, answered) : MediaUse::placeholder);
  }
  reader.drop_unfollowed_reasoning();
}

Json repeated_fields(const Json& body) {
  Json repeated = {{"instructions", nullptr},      {"tools", Json::array()},
                   {"tool_choice", "auto"},        {"parallel_tool_calls", true},
                   {"temperature", nullptr},       {"top_p", nullptr},
                   {"max_output_tokens", nullptr}, {"text", {{"format", {{"type", "text"}}}}},
                   {"reasoning", nullptr},         {"metadata", Json::object()},
                   {"truncation", "disabled"},     {"previous_response_id", nullptr}};
  for (const auto& [key, value] : repeated.items()) {
    if (const Json* given = base::member(body, key)) value = *given;
  }
  for (Json& tool : repeated["tools"]) {
    if (tool.is_object() && tool.value("type", Json()) == "function")
      tool.update({{"strict", tool.value("strict", Json(false))}, {"parameters", tool.value("parameters", Json())}});
  }
  // As text they are cheap to copy into each event, which a gateway does on its I/O thread.
  for (Json& value : repeated) {
    if (value.is_structured() && !value.empty()) value = base::opaque_json(base::to_text(value));
  }
  return repeated;
}

void read_response_text(Field text, bool remote, Translation& translation) {
  Json& chat = translation.chat;
  if (Field level = text.take("verbosity"); level && level.value() != "medium") {
    if (!remote) level.warn("is not applied: the model has no such setting");
    if (auto word = level.text(); word && remote) chat["verbosity"] = *std::move(word);
  }
  if (Field format = text.take("format")) {
    const std::string type = format.require("type").one_of({"text", "json_object", "json_schema"}).value_or("");
    const bool strict = format.take("strict").boolean().value_or(false);
    chat["response_format"] =
        type == "json_schema" ? schema_format(format, format.require("schema"), strict) : Json{{"type", type}};
    translation.format_field = "text.format.schema";
  }
  text.warn_of_rest();
}

void read_response_reasoning(Field reasoning, bool remote, Json& chat) {
  if (const auto effort = read_effort(reasoning.take("effort"))) chat["reasoning_effort"] = *effort;
  for (const char* key : {"generate_summary", "summary"}) {
    const Field summary = reasoning.take(key);
    if (!summary || summary.value() == "none") continue;
    if (remote) chat[kFromResponses]["summary"] = summary.value();
    if (!remote && summary.value() != "auto") summary.warn("is not written: the reasoning comes whole");
  }
  if (const Field context = reasoning.take("context"); context.value() != "auto")
    context.warn("is not applied: the chat template decides which earlier reasoning the model reads");
  reasoning.warn_of_rest();
}

void read_response_output(Field& body, bool remote, Json& chat) {
  if (const auto limit = body.take("max_output_tokens").integer(1, std::numeric_limits<int>::max()))
    chat["max_completion_tokens"] = *limit;
  for (Field& extra : body.take("include").items(kMaxTools)) {
    const std::string what = Field(extra).text().value_or("");
    // Only an upstream of this API hides its reasoning, so only there a client needs an encrypted copy to hand back.
    if (what == "message.output_text.logprobs") {
      chat["logprobs"] = true;
    } else if (what != "reasoning.encrypted_content") {
      extra.warn(fmt::format("is {}, which no reply of miser's has", base::excerpt(what)));
    } else if (remote) {
      chat[kFromResponses]["encrypted"] = true;
    }
  }
  // Some clients always send a 0, and some providers refuse any log-probabilities.
  if (Field top = body.take("top_logprobs"); top && (top.value() != 0 || chat.contains("logprobs"))) {
    chat["logprobs"] = true;
    chat["top_logprobs"] = top.release();
  }
}

void read_hosted_features(Field& body) {
  body.take("conversation").unsupported("the Conversations API; use previous_response_id");
  body.take("prompt").unsupported("stored prompts; send instructions");
  if (const Field background = body.take("background"); background.boolean() == true)
    background.warn("is not applied: the reply comes when it is complete");
  if (const Field management = body.take("context_management"); !management.value().empty())
    management.warn("is not applied; see truncation and prompt_budget");
  for (const char* key : {"access_programs", "background_options", "image", "storage_routing"})
    body.take(key).warn("is not applied");
  // The first counts only the calls of built-in tools. The second is Codex's label for its session.
  body.take("max_tool_calls").integer(0, std::numeric_limits<int>::max());
  body.take("client_metadata").object();
  // These differ from the chat API's fields of the same names, so an upstream must not get them.
  body.take("metadata").object();
  Field streaming = body.take("stream_options");
  if (const Field padding = streaming.take("include_obfuscation"); padding.boolean() == true)
    padding.warn("is not applied: events are not padded");
  streaming.warn_of_rest();
}

// A request that keeps out of the caches is stored only if it asks for that.
bool read_store(Field& body, const Storage& storage) {
  const Field store = body.take("store");
  const bool wanted = store.boolean().value_or(loose::at(body.value(), "cache_prompt") != false);
  if (wanted && !storage.store) store.warn("is not applied: this server stores no responses");
  return wanted && storage.store;
}

}  // namespace

Translation from_responses(Field& body, bool remote, const Storage& storage) {
  const auto form = std::make_shared<ResponsesForm>(ResponsesForm{
      repeated_fields(body.value()), ResponseTools(remote),
      StoredResponses::PendingResponse({storage.tenant, std::string(loose::text_at(body.value(), "cache_salt"))}),
      read_store(body, storage) ? storage.store : nullptr});
  Translation translation = {.responses = form};
  read_response_text(body.take("text"), remote, translation);
  read_response_reasoning(body.take("reasoning"), remote, translation.chat);
  read_response_output(body, remote, translation.chat);
  read_hosted_features(body);
  translation.truncates = body.take("truncation").one_of({"auto", "disabled"}) == "auto";

  form->tools.declare(body.take("tools"));
  Json messages = Json::array();
  if (auto instructions = body.take("instructions").text())
    messages.push_back({{"role", "system"}, {"content", *std::move(instructions)}});
  add_response_items(read_conversation(body, storage.store.get(), form->store != nullptr, form->pending), form->tools,
                     remote, messages);
  if (messages.empty()) body.take("input").reject("has nothing for the model to read");
  form->tools.offer(body.take("tool_choice"), translation);
  if (translation.tool_fields.empty()) body.take("parallel_tool_calls").boolean();
  translation.chat["messages"] = std::move(messages);
  return translation;
}

}  // namespace miser::wire
