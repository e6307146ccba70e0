#include "serving/wire/translation/translation.h"

#include <algorithm>
#include <array>
#include <optional>
#include <utility>

#include "serving/wire/client/native_members.h"
#include "serving/wire/openai/chat.h"

namespace miser::wire {
namespace {

constexpr size_t kLongestPlaceholder = 1024;
constexpr size_t kLongestWord = 512;  // a longer text without a space is taken for encoded data

bool is_opaque(std::string_view key, const Json& value) {
  constexpr std::array kKeys = {"id", "call_id", "tool_use_id", "cache_control", "signature", "fingerprint", "data"};
  if (value.is_null() || key.starts_with("encrypted_") || std::ranges::count(kKeys, key) > 0) return true;
  const auto* text = value.get_ptr<const std::string*>();
  return text != nullptr &&
         (text->starts_with("data:") || (text->size() > kLongestWord && text->find(' ') == std::string::npos));
}

Json readable_part_of(Json value) {
  if (value.is_array()) {
    for (Json& item : value) item = readable_part_of(std::move(item));
  }
  if (!value.is_object()) return value;
  Json kept = Json::object();
  Json::object_t::Container& members = kept.get_ref<Json::object_t&>();
  members.reserve(value.size());
  for (auto& [key, member] : value.get_ref<Json::object_t&>()) {
    if (!is_opaque(key, member)) members.emplace_back(key, readable_part_of(std::move(member)));
  }
  return kept;
}

Translation translate(Endpoint endpoint, Field& body, bool remote, const Storage& storage) {
  return endpoint == Endpoint::responses ? from_responses(body, remote, storage) : from_messages(body, remote);
}

// The fields that the translation has not taken, and then its own.
Json whole_chat(Field& body, Translation& translation) {
  Json chat = body.rest();
  base::reserve_members(chat, translation.chat.size() + 1);
  for (const auto& [key, value] : translation.chat.items()) chat[key] = std::move(value);
  return chat;
}

// Policies and a route's local model read these. An upstream gets the copies that are kept as they were sent.
void drop_native_members_as_read(api::Chat& chat) {
  for (Json& message : chat.messages) drop_native_members(message, "");
  for (Json& tool : chat.tools) tool.erase("cache_control");
}

}  // namespace

Result<Json> translated_body(Endpoint endpoint, Json request, Warnings& warnings) {
  Status problem;
  Field fields(std::move(request), "", problem, &warnings);
  Translation translation = translate(endpoint, fields, true, {});
  MISER_TRY(problem);
  Json chat = whole_chat(fields, translation);
  if (translation.implies_no_thinking) chat.erase("reasoning_effort");
  for (Json& message : chat["messages"]) {
    if (!message.contains("tool_calls")) continue;
    for (Json& call : message["tool_calls"]) {
      if (Json& arguments = call["function"]["arguments"]; !arguments.is_string()) arguments = base::to_text(arguments);
    }
  }
  return chat;
}

Result<GenerationCall> parse_translated(Endpoint endpoint, std::string_view body, base::TimePoint received,
                                        const IsRemote& is_remote, const Storage& storage) {
  Status problem;
  Warnings warnings;
  Field fields = read_body(body, problem, &warnings);
  fields.take("n").integer(1, 1);
  const std::optional<std::string> model = fields.take("model").text();
  const bool remote = problem.ok() && is_remote && is_remote(model);
  Translation translation = translate(endpoint, fields, remote, storage);
  MISER_TRY(problem);

  fields.take("prompt_logprobs").warn("is not applied: this API's reply has no place for it");
  for (const char* key : {"logprobs", "top_logprobs"}) {
    if (endpoint == Endpoint::messages) fields.take(key).warn("is not applied: this API's reply has no place for it");
  }
  Json chat = whole_chat(fields, translation);
  if (model) chat["model"] = *model;
  std::string as_chat = storage.records ? base::to_text(chat) : "";
  MISER_ASSIGN(GenerationCall call, read_chat_call(std::move(chat), received, remote));
  call.as_chat = std::move(as_chat);
  api::Request& request = call.requests.front();
  // Nobody asked for this, and an API whose model cannot think refuses it.
  if (translation.implies_no_thinking) request.unknown.erase("reasoning_effort");
  if (remote) drop_native_members_as_read(std::get<api::Chat>(request.prompt));
  if (request.output.field.starts_with("response_format.") && !translation.format_field.empty())
    request.output.field = translation.format_field;
  request.output.tool_fields = std::move(translation.tool_fields);
  if (translation.truncates && request.context.prompt_budget.value_or(0) == 0)
    request.context.prompt_budget = api::kBudgetToFit;
  call.form.endpoint = endpoint;
  call.form.responses = std::move(translation.responses);
  call.form.warnings.insert(call.form.warnings.end(), warnings.begin(), warnings.end());
  return call;
}

Json function_tool(Field& tool, const std::string& name, std::string_view parameters_key) {
  Json function = {{"name", name}};
  if (auto description = tool.take("description").text()) function["description"] = *std::move(description);
  Field parameters = tool.take(parameters_key);
  for (const char* key : kSchemaKeys) {
    if (!parameters) parameters = tool.take(key);
  }
  if (parameters.object()) function["parameters"] = parameters.release();
  if (tool.take("strict").boolean() == true) function["strict"] = true;
  return {{"type", "function"}, {"function", std::move(function)}};
}

Json function_call(const std::string& id, const std::string& name, Json arguments) {
  return {{"id", id}, {"type", "function"}, {"function", {{"name", name}, {"arguments", std::move(arguments)}}}};
}

Json named_tool_choice(const std::string& name) { return {{"type", "function"}, {"function", {{"name", name}}}}; }

// OpenAI's chat API insists on a name.
Json schema_format(Field& format, const Field& schema, bool strict) {
  schema.object();
  Json named = {{"name", format.take("name").text().value_or("response")}};
  if (auto description = format.take("description").text()) named["description"] = *std::move(description);
  named["schema"] = schema.value();
  named["strict"] = strict;
  return {{"type", "json_schema"}, {"json_schema", std::move(named)}};
}

void describe_further(Json& tool, std::string_view paragraph) {
  const std::string before = tool["function"].value("description", "");
  tool["function"]["description"] = fmt::format("{}{}{}", before, before.empty() ? "" : "\n\n", paragraph);
}

void leave_out_tool(const Field& type) {
  type.warn(fmt::format("is {}, a built-in tool that miser lacks, so it is not offered to the model",
                        base::excerpt(type.value())));
}

void refuse_forced_tool(const Field& choice) { choice.unsupported("built-in tools, and no other tool may be called"); }

void TranslatedContent::add_text(std::string text) { parts_.push_back(std::move(text)); }

void TranslatedContent::add_media(const Field& type, std::string_view noun, Json chat_part) {
  if (media_ == MediaUse::relayed && !chat_part.is_null()) return parts_.push_back(std::move(chat_part));
  // After "Could not process image" or "PDF", Claude Code takes the block out. It would otherwise send it for ever.
  if (media_ != MediaUse::placeholder) {
    return type.reject(fmt::format("is {}. Could not process {}: miser reads only text in the newest user's message",
                                   base::excerpt(type.value()), noun),
                       "unsupported_parameter");
  }
  type.warn(
      fmt::format("is {}, which the model does not get; a placeholder stands for it", base::excerpt(type.value())));
  add_text(fmt::format("[{} omitted]", noun));
}

void TranslatedContent::add_other(const Field& type, Field& part) {
  media_ == MediaUse::placeholder ? add_text(placeholder_for(type, part)) : add_media(type, "part", nullptr);
}

void TranslatedContent::mark(Json cache_control) {
  if (!cache_control.is_null() && !parts_.empty()) marks_.emplace_back(parts_.size() - 1, std::move(cache_control));
}

std::string TranslatedContent::text() && {
  std::string joined;
  const char* separator = "";
  for (const Json& part : parts_) {
    if (part.is_string()) joined.append(std::exchange(separator, "\n")).append(part.get_ref<const std::string&>());
  }
  return joined;
}

Json TranslatedContent::content() && {
  if (std::all_of(parts_.begin(), parts_.end(), [](const Json& part) { return part.is_string(); }))
    return std::move(*this).text();
  return std::move(*this).blocks();
}

Json TranslatedContent::blocks() && {
  for (Json& part : parts_) {
    if (part.is_string()) part = Json{{"type", "text"}, {"text", std::move(part)}};
  }
  for (auto& [place, cache_control] : marks_) parts_[place]["cache_control"] = std::move(cache_control);
  return std::move(parts_);
}

std::string placeholder_for(const Field& type, Field& item) {
  type.warn(fmt::format("is {}, which the model gets only as a short note", base::excerpt(type.value())));
  const Json readable = readable_part_of(item.rest());
  std::string note = Field(type).text().value_or("");
  note += readable.empty() ? " omitted" : ": " + base::to_text(readable);
  if (note.size() <= kLongestPlaceholder) return fmt::format("[{}]", note);
  size_t end = kLongestPlaceholder;
  while ((static_cast<unsigned char>(note[end]) & 0xC0) == 0x80) --end;  // to the start of a character
  return fmt::format("[{}...]", note.substr(0, end));
}

}  // namespace miser::wire
