#include "serving/wire/client/native.h"

#include <algorithm>
#include <cstdint>
#include <utility>

#include "core/base/field.h"
#include "core/base/words.h"
#include "serving/wire/client/native_members.h"
#include "serving/wire/loose_json.h"

namespace miser::wire {
namespace {

// A chat's body while its fields are taken out for another API's.
class ChatTranslator {
 public:
  ChatTranslator(Json chat, std::string_view api) : chat_(std::move(chat)), api_(api) {}

 protected:
  Json take(std::string_view key) { return loose::taken(chat_, key); }

  static void put(Json& object, const char* key, Json value) {
    if (!value.is_null()) object[key] = std::move(value);
  }

  Json take_limit() {
    Json old_name = take("max_tokens");
    Json limit = take("max_completion_tokens");
    return limit.is_null() ? old_name : limit;
  }

  void warn(std::string_view what) { out_.warnings.push_back(fmt::format("{} has no {}", api_, what)); }

  void drop(std::string_view fields) {
    for (const std::string& field : base::split(fields, ' ')) {
      const Json value = take(field);
      if (!value.empty() && value != false && value != "" && (value != 0 || field == "seed")) warn(field);
    }
  }

  void drop_reasoning(const Json& message) {
    if (!loose::text_at(message, "reasoning_content").empty() || !loose::text_at(message, "reasoning").empty())
      warn("place for past reasoning that is only text");
  }

  void refuse(std::string_view what, std::string field) {
    if (problem_.ok()) {
      problem_ = Error{ErrorKind::invalid, fmt::format("{} cannot be sent through {}", what, api_), std::move(field),
                       "unsupported_parameter"};
    }
  }

  // A string, or the texts of its parts.
  std::string text_of(const Json& content) {
    if (content.is_string()) return content.get<std::string>();
    std::string text;
    for (const Json& part : content) {
      if (loose::at(part, "type") != "text" && loose::at(part, "type") != "refusal") refuse_part(part);
      text.append(loose::text_at(part, "text")).append(loose::text_at(part, "refusal"));
    }
    return text;
  }

  void refuse_part(const Json& part) {
    refuse(fmt::format("a part of the type {} in this message", base::excerpt(loose::at(part, "type"))), "messages");
  }

  static std::string_view image_url(const Json& part) {
    const Json& image = loose::at(part, "image_url");
    return image.is_string() ? loose::text_at(part, "image_url") : loose::text_at(image, "url");
  }

  Result<NativeBody> finish() {
    if (const Json n = take("n"); !n.is_null() && n != 1) refuse("n", "n");
    MISER_TRY(problem_);
    for (const char* key : {"stream_options", "continue_final_message", "add_generation_prompt"}) take(key);
    const Json rest = loose::left_of(chat_);
    if (rest.is_object()) out_.body.update(rest);
    return std::move(out_);
  }

  Json chat_;
  NativeBody out_{.body = Json::object()};

 private:
  std::string_view api_;
  Status problem_;
};

class MessagesWriter : ChatTranslator {
 public:
  explicit MessagesWriter(Json chat) : ChatTranslator(std::move(chat), "the Messages API") {}

  Result<NativeBody> write(const UpstreamDialect& dialect) && {
    Json& body = out_.body;
    put(body, "model", take("model"));
    body["max_tokens"] = take_limit();
    write_thinking(dialect);
    for (Json& message : take("messages")) add(message);
    write_system();
    body["messages"] = std::move(turns_);
    write_tools();
    write_output();
    if (Json stop = take("stop"); !stop.empty()) body["stop_sequences"] = stop.is_array() ? stop : Json::array({stop});
    if (Json user = take("user"); !user.is_null()) body["metadata"]["user_id"] = std::move(user);
    if (loose::at(chat_, "service_tier") == "default") chat_["service_tier"] = "standard_only";
    drop(
        "seed presence_penalty frequency_penalty logit_bias logprobs top_logprobs prediction verbosity store metadata "
        "prompt_cache_key prompt_cache_retention safety_identifier");
    return finish();
  }

 private:
  // Turns alternate, so the results of parallel calls share one.
  void add(Json& message) {
    const std::string role = loose::taken_text(message, "role");
    Json content = loose::taken(message, "content");
    if (role == "system" || role == "developer") return add_system(message, content);
    Json blocks = signed_thinking(message);
    if (role == "tool") {
      blocks.push_back({{"type", "tool_result"},
                        {"tool_use_id", loose::taken_text(message, "tool_call_id")},
                        {"content", text_of(content)}});
      for (const Json& part : content) copy_mark(part, blocks);
    } else if (content.is_array()) {
      for (const Json& part : content) add_part(part, blocks);
    } else {
      add_text(content.is_string() ? std::move(content) : Json(""), blocks);
    }
    for (const Json& call : loose::at(message, "tool_calls")) {
      blocks.push_back(tool_use(call));
      copy_mark(call, blocks);
    }
    copy_mark(message, blocks);
    if (blocks.empty()) return;
    const char* const speaker = role == "assistant" ? "assistant" : "user";
    if (turns_.empty() || turns_.back()["role"] != speaker)
      turns_.push_back({{"role", speaker}, {"content", Json::array()}});
    for (Json& block : blocks) turns_.back()["content"].push_back(std::move(block));
  }

  // Puts the holder's cache_control, if it has one, on the last of `items`.
  static void copy_mark(const Json& holder, Json& items) {
    if (!items.empty()) put(items.back(), "cache_control", loose::at(holder, "cache_control"));
  }

  void add_system(const Json& message, const Json& content) {
    system_has_blocks_ |= content.is_array() || message.contains("cache_control");
    if (!content.is_array()) add_text(text_of(content), system_);
    for (size_t i = 0; content.is_array() && i < content.size(); ++i) {
      if (loose::at(content[i], "type") != "text") refuse_part(content[i]);
      add_part(content[i], system_);
    }
    copy_mark(message, system_);
  }

  void write_system() {
    if (system_.empty()) return;
    if (system_has_blocks_) return put(out_.body, "system", std::move(system_));
    std::vector<std::string> texts;
    for (Json& block : system_) texts.push_back(loose::taken_text(block, "text"));
    out_.body["system"] = base::join(texts, "\n\n");
  }

  // Anthropic takes past thinking only with its signature. A client of Messages sends that, and for others the reader
  // keeps it in OpenRouter's form.
  Json signed_thinking(const Json& message) {
    if (const Json& own = loose::at(loose::at(message, kFromMessages), "thinking"); own.is_array()) return own;
    Json blocks = Json::array();
    for (const Json& detail : loose::at(message, "reasoning_details")) {
      const std::string_view signature = loose::text_at(detail, "signature");
      if (!signature.empty())
        blocks.push_back(
            {{"type", "thinking"}, {"thinking", loose::text_at(detail, "text")}, {"signature", signature}});
      if (loose::at(detail, "type") == "reasoning.encrypted")
        blocks.push_back({{"type", "redacted_thinking"}, {"data", loose::text_at(detail, "data")}});
    }
    if (blocks.empty()) drop_reasoning(message);
    return blocks;
  }

  // Anthropic refuses a block without text.
  static void add_text(Json text, Json& blocks) {
    if (text != "") blocks.push_back({{"type", "text"}, {"text", std::move(text)}});
  }

  static Json source_of(std::string_view url) {
    constexpr std::string_view kScheme = "data:", kMark = ";base64,";
    const size_t mark = url.starts_with(kScheme) ? url.find(kMark) : std::string_view::npos;
    if (mark == std::string_view::npos) return {{"type", "url"}, {"url", url}};
    return {{"type", "base64"},
            {"media_type", url.substr(kScheme.size(), mark - kScheme.size())},
            {"data", url.substr(mark + kMark.size())}};
  }

  void add_part(const Json& part, Json& blocks) {
    const std::string_view type = loose::text_at(part, "type");
    const std::string_view file = loose::text_at(loose::at(part, "file"), "file_data");
    if (type == "text" || type == "refusal") {
      add_text(loose::text_at(part, type), blocks);
    } else if (type == "image_url") {
      blocks.push_back({{"type", "image"}, {"source", source_of(image_url(part))}});
    } else if (type == "file" && file.starts_with("data:")) {
      blocks.push_back({{"type", "document"}, {"source", source_of(file)}});
    } else {
      return refuse_part(part);
    }
    copy_mark(part, blocks);
  }

  Json tool_use(const Json& call) {
    const Json& function = loose::at(call, "function");
    if (!function.is_object()) refuse("a call that is not a function's", "messages");
    const Json& given = loose::at(function, "arguments");
    const std::string_view text = base::trimmed(loose::text_at(function, "arguments"));
    Result<Json> input = given.is_object() ? given : base::parse_json(text.empty() ? "{}" : text);
    return {{"type", "tool_use"},
            {"id", loose::text_at(call, "id")},
            {"name", loose::text_at(function, "name")},
            {"input", input.ok() && input->is_object() ? *std::move(input) : Json{{"arguments", text}}}};
  }

  void write_tools() {
    Json& body = out_.body;
    for (Json& tool : take("tools")) {
      Json function = loose::taken(tool, "function");
      if (!function.is_object()) refuse("a tool that is not a function", "tools");
      Json own = {{"name", loose::taken(function, "name")}};
      put(own, "description", loose::taken(function, "description"));
      const Json schema = loose::taken(function, "parameters");
      own["input_schema"] = schema.is_object() ? schema : Json::object();
      own["input_schema"].emplace("type", "object");
      if (loose::at(function, "strict") == true) own["strict"] = true;
      body["tools"].push_back(std::move(own));
      copy_mark(function, body["tools"]);
      copy_mark(tool, body["tools"]);
    }
    const Json choice = take("tool_choice");
    const bool is_single = take("parallel_tool_calls") == false;
    if (!body.contains("tools") || (choice.is_null() && !is_single)) return;
    const std::string_view name = loose::text_at(loose::at(choice, "function"), "name");
    if (choice.is_object() && name.empty()) refuse("this tool_choice", "tool_choice");
    Json& own = body["tool_choice"];
    own["type"] = !name.empty()          ? Json("tool")
                  : choice == "required" ? Json("any")
                  : choice.is_null()     ? "auto"
                                         : choice;
    if (!name.empty()) own["name"] = name;
    if (is_single && choice != "none") own["disable_parallel_tool_use"] = true;
  }

  void write_output() {
    Json& body = out_.body;
    const Json format = take("response_format");
    if (loose::at(format, "type") == "json_object") refuse("JSON mode without a schema", "response_format");
    if (loose::at(format, "type") == "json_schema") {
      body["output_config"]["format"] = {{"type", "json_schema"},
                                         {"schema", loose::at(loose::at(format, "json_schema"), "schema")}};
    }
  }

  // A chat's effort decides whether the model thinks too. A client of Messages says each by itself.
  void write_thinking(const UpstreamDialect& dialect) {
    Json& body = out_.body;
    const Json own = take(kFromMessages);
    std::string effort = loose::taken_text(chat_, "reasoning_effort");
    const std::optional<int64_t> asked = base::whole_number(take("thinking_token_budget"), 0, INT32_MAX);
    std::string mode = effort == "none" ? "disabled" : asked ? "enabled" : effort.empty() ? "" : "adaptive";
    if (mode == "enabled") effort.clear();  // most models that take a budget refuse an effort
    if (!own.is_null()) {
      mode = loose::text_at(own, "thinking");
      effort = loose::text_at(own, "effort");
    }
    int64_t budget = mode == "enabled" ? asked.value_or(0) : 0;
    if (body["max_tokens"].is_null()) {
      body["max_tokens"] = kDefaultMessagesLimit + budget;
      warn(fmt::format("request without a limit, so it is {} tokens", kDefaultMessagesLimit + budget));
    }
    if (mode == "enabled" && !dialect.provider->self_hosted()) {
      budget = fitted_budget(budget, base::whole_number(body["max_tokens"], 0, INT32_MAX).value_or(INT32_MAX));
      if (budget == 0) mode = "disabled";
    }
    if (!mode.empty()) body["thinking"]["type"] = mode;
    if (mode == "enabled") body["thinking"]["budget_tokens"] = budget;
    if (!effort.empty() && effort != "none") body["output_config"]["effort"] = effort == "minimal" ? "low" : effort;
  }

  // The nearest budget that Anthropic takes, or 0 if the model is not to think.
  int64_t fitted_budget(int64_t budget, int64_t limit) {
    const bool thinks = budget > 0 && limit > kLeastThinkingBudget;
    const int64_t fitted = thinks ? std::clamp<int64_t>(budget, kLeastThinkingBudget, limit - 1) : 0;
    if (fitted != budget) {
      warn(fmt::format("thinking budget under {} tokens or as large as max_tokens, so {}", kLeastThinkingBudget,
                       thinks ? fmt::format("it is {}", fitted) : "the model does not think"));
    }
    return fitted;
  }

  Json system_ = Json::array();
  bool system_has_blocks_ = false;
  Json turns_ = Json::array();
};

class ResponsesWriter : ChatTranslator {
 public:
  explicit ResponsesWriter(Json chat) : ChatTranslator(std::move(chat), "the Responses API") {}

  Result<NativeBody> write(const UpstreamDialect& dialect) && {
    Json& body = out_.body;
    put(body, "model", take("model"));
    if (loose::at(chat_, "continue_final_message") == true)
      refuse("a last message of the assistant's, to go on from,", "messages");
    for (Json& message : take("messages")) add(message, dialect);
    body["input"] = std::move(items_);
    Json limit = take_limit();
    if (has_least_response_limit(dialect) && limit.is_number() && limit < kLeastOpenAiResponseLimit) {
      limit = kLeastOpenAiResponseLimit;
      warn(fmt::format("limit below {} tokens", kLeastOpenAiResponseLimit));
    }
    put(body, "max_output_tokens", std::move(limit));
    write_tools();
    write_output();
    write_reasoning(dialect);
    body["store"] = take("store") == true;  // unlike a chat, a response is stored unless it says otherwise
    drop("stop seed presence_penalty frequency_penalty logit_bias logprobs top_logprobs prediction cache_control");
    return finish();
  }

 private:
  // Whether the member goes out. A later refusal may name it.
  bool may_send(std::string_view member, const UpstreamDialect& dialect) {
    if (dialect.refuses(member)) {
      out_.warnings.push_back(fmt::format("the upstream refused {}, so it was left out", member));
      return false;
    }
    if (!loose::is_among(member, out_.dispensable)) out_.dispensable.append(member) += ' ';
    return true;
  }

  void write_reasoning(const UpstreamDialect& dialect) {
    const Json own = take(kFromResponses);
    if (const Json& summary = loose::at(own, "summary"); !summary.is_null() && may_send("reasoning.summary", dialect))
      out_.body["reasoning"]["summary"] = summary;
    if (loose::at(own, "encrypted") == true && may_send("encrypted_content", dialect))
      out_.body["include"] = Json::array({"reasoning.encrypted_content"});
  }

  // The items go without ids: OpenAI refuses any but the one that it gave, and the client has only the gateway's.
  void add_reasoning(const Json& message, const UpstreamDialect& dialect) {
    const Json& items = loose::at(loose::at(message, kFromResponses), "reasoning");
    if (items.empty()) return drop_reasoning(message);
    if (!may_send("encrypted_content", dialect)) return;
    for (const Json& item : items) {
      const Json& summary = loose::at(item, "summary");
      items_.push_back({{"type", "reasoning"},
                        {"summary", summary.is_array() ? summary : Json::array()},
                        {"encrypted_content", loose::text_at(item, "encrypted_content")}});
    }
  }

  void warn_of_mark(const Json& holder) {
    if (holder.contains("cache_control")) warn("cache_control");
  }

  void add(Json& message, const UpstreamDialect& dialect) {
    const std::string role = loose::taken_text(message, "role");
    Json content = loose::taken(message, "content");
    warn_of_mark(message);
    for (const Json& part : content) warn_of_mark(part);
    if (role == "tool") {
      return items_.push_back({{"type", "function_call_output"},
                               {"call_id", loose::taken_text(message, "tool_call_id")},
                               {"output", text_of(content)}});
    }
    add_reasoning(message, dialect);
    const Json calls = loose::taken(message, "tool_calls");
    if (role == "user" && content.is_array()) {
      for (Json& part : content) part = input_part(part);
    } else if (!content.is_string()) {
      content = text_of(content);
    }
    if (content != "" || calls.empty()) {
      items_.push_back({{"type", "message"}, {"role", role}, {"content", std::move(content)}});
      put(items_.back(), "phase", loose::at(loose::at(message, kFromResponses), "phase"));
    }
    for (const Json& call : calls) {
      const Json& function = loose::at(call, "function");
      if (!function.is_object()) refuse("a call that is not a function's", "messages");
      const Json& arguments = loose::at(function, "arguments");
      items_.push_back({{"type", "function_call"},
                        {"call_id", loose::text_at(call, "id")},
                        {"name", loose::text_at(function, "name")},
                        {"arguments", arguments.is_string() ? arguments : Json(base::to_text(arguments))}});
    }
  }

  Json input_part(const Json& part) {
    const std::string_view type = loose::text_at(part, "type");
    if (type == "text") return {{"type", "input_text"}, {"text", loose::text_at(part, "text")}};
    if (type == "image_url") {
      const std::string_view detail = loose::text_at(loose::at(part, "image_url"), "detail");
      return {{"type", "input_image"}, {"image_url", image_url(part)}, {"detail", detail.empty() ? "auto" : detail}};
    }
    if (type != "file") refuse_part(part);
    return flattened("input_file", loose::at(part, "file"));
  }

  // A chat nests what a response has beside the type.
  static Json flattened(const Json& type, const Json& members) {
    Json flat = {{"type", type}};
    if (members.is_object()) flat.update(members);
    return flat;
  }

  void write_tools() {
    Json& body = out_.body;
    for (const Json& tool : take("tools")) {
      const Json& function = loose::at(tool, "function");
      if (!function.is_object()) refuse("a tool that is not a function", "tools");
      warn_of_mark(tool);
      Json own = flattened("function", function);
      own.emplace("parameters", nullptr);
      own["strict"] = loose::at(function, "strict") == true;  // which is the default here
      body["tools"].push_back(std::move(own));
    }
    Json choice = take("tool_choice");
    if (choice.is_object() && loose::at(choice, "type") != "function") refuse("this tool_choice", "tool_choice");
    put(body, "tool_choice", choice.is_object() ? flattened("function", loose::at(choice, "function")) : choice);
  }

  void write_output() {
    Json& body = out_.body;
    if (const Json format = take("response_format"); format.is_object())
      body["text"]["format"] = flattened(loose::at(format, "type"), loose::at(format, "json_schema"));
    if (Json level = take("verbosity"); !level.is_null()) body["text"]["verbosity"] = std::move(level);
    if (Json effort = take("reasoning_effort"); !effort.is_null()) body["reasoning"]["effort"] = std::move(effort);
  }

  Json items_ = Json::array();
};

}  // namespace

ChunkReader::Format chat_api_at(const net::Url& url) {
  const std::string path = url.path.substr(0, url.path.find_last_not_of('/') + 1);
  if (path.ends_with("/messages")) return ChunkReader::Format::messages;
  return path.ends_with("/responses") ? ChunkReader::Format::responses : ChunkReader::Format::openai;
}

Provider provider_through(ChunkReader::Format api, const Provider& provider) {
  using enum Provider::Trait;
  if (api == ChunkReader::Format::openai || provider.name == "miser") return provider;
  const bool is_messages = api == ChunkReader::Format::messages;
  constexpr uint32_t kKept = kHealthRoute | kTokenizeRoute | kCutsPrompts | kCompletionTokens | kNoDeveloper |
                             kFortyCharacterIds | kClosedSchemas;
  Provider through = provider;
  through.traits = (provider.traits & kKept) | kPairedCalls | kObjectArguments;
  through.prefill = is_messages ? Provider::Prefill::trailing : Provider::Prefill::none;
  through.takes = is_messages ? "top_k thinking_token_budget" : "";
  through.lacks = "n";
  through.separation = Separation::none;
  if (through.name.empty())
    through.name = is_messages ? "a server of the Messages API" : "a server of the Responses API";
  return through;
}

std::string_view native_member_of(ChunkReader::Format api) {
  if (api == ChunkReader::Format::messages) return kFromMessages;
  return api == ChunkReader::Format::responses ? kFromResponses : "";
}

Result<NativeBody> messages_body(Json chat, const UpstreamDialect& dialect) {
  return MessagesWriter(std::move(chat)).write(dialect);
}

Result<NativeBody> responses_body(Json chat, const UpstreamDialect& dialect) {
  return ResponsesWriter(std::move(chat)).write(dialect);
}

bool has_least_response_limit(const UpstreamDialect& dialect) {
  return dialect.has(Provider::kCompletionTokens) && dialect.provider->name != "groq";
}

// Later versions refuse temperature and top_p. Servers that imitate the API read either header for the key.
std::vector<std::string> messages_headers(const Provider& provider, std::string_view key) {
  std::vector<std::string> lines;
  if (!key.empty() && provider.name != "anthropic") lines = key_headers(provider, key);
  if (!key.empty()) lines.push_back(fmt::format("x-api-key: {}", key));
  lines.emplace_back("anthropic-version: 2023-06-01");
  return lines;
}

}  // namespace miser::wire
