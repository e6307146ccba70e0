// Turns an entry of a workload file into a script of requests.

#include <algorithm>
#include <array>
#include <optional>
#include <utility>

#include "core/base/words.h"
#include "loop/measure/workload/arrivals.h"
#include "loop/measure/workload/entry.h"
#include "loop/measure/workload/logged_requests.h"
#include "loop/measure/workload/options.h"
#include "loop/measure/workload/prompt_shape.h"
#include "serving/wire/client/native_members.h"

namespace miser::measure {
namespace {

// Taken from an entry that is not in a `body`. Its other members may be a data set's own, which a server could refuse.
constexpr std::array<std::string_view, 16> kRequestOptions = {"temperature",
                                                              "top_p",
                                                              "top_k",
                                                              "min_p",
                                                              "seed",
                                                              "stop",
                                                              "presence_penalty",
                                                              "frequency_penalty",
                                                              "repetition_penalty",
                                                              "logit_bias",
                                                              "response_format",
                                                              "tool_choice",
                                                              "parallel_tool_calls",
                                                              "reasoning_effort",
                                                              "chat_template_kwargs",
                                                              "cache_salt"};
// Of a `body`, what the target or the script decides.
constexpr std::array<std::string_view, 8> kDecidedMembers = {
    "model", "stream", "stream_options", "messages", "tools", "max_tokens", "max_completion_tokens", "ignore_eos"};

bool is_message(const Json& value) { return base::member(value, "role") != nullptr; }

// A member that holds a whole request or conversation. A column that is named for the prompt replaces it, and
// LiteLLM's logs have {} where they keep no messages.
Field structure_field(const Entry& entry, std::initializer_list<std::string_view> names) {
  const Field field = entry.find(names);
  const bool is_blank = field.value() == "{}" || field.value() == Json::object();
  return entry.is_named(Role::prompt) || (is_blank && field.path() == "messages") ? entry.find({}) : field;
}
Field dialogue_field(const Entry& entry) { return structure_field(entry, {"conversations", "conversation"}); }

// Anthropic's batches have the request as `params`.
Field body_field(const Entry& entry) {
  if (entry.peek("params").value().contains("messages")) return structure_field(entry, {"body", "params"});
  return structure_field(entry, {"body"});
}

// Every string and number in an answer, a list of answers, or SQuAD's {"text": ...}.
void collect_texts(const Json& value, const Entry& entry, std::vector<std::string>& texts) {
  if (value.is_array()) {
    for (const Json& item : value) collect_texts(item, entry, texts);
  } else if (value.is_object()) {
    collect_texts(entry.nested(value).find({"text", "content", "pagecontent", "contents"}).value(), entry, texts);
  } else if (!value.is_null() && value != "") {
    texts.push_back(value.is_string() ? value.get<std::string>() : base::to_text(value));
  }
}

std::vector<std::string> texts_in(const Field& field, const Entry& entry) {
  std::vector<std::string> texts;
  collect_texts(field.value(), entry, texts);
  return texts;
}

// A is the answer to Q, unless it is the first of several choices.
Field answer_field(const Entry& entry) {
  const Field answer = entry.find(Role::answer);
  const bool may_be_a = !answer && !entry.is_named(Role::answer) && entry.find({"q"});
  return may_be_a && std::ranges::none_of(entry.unread(), [](const auto& name) { return plain_name(name) == "b"; })
             ? entry.find({"a"})
             : answer;
}

// The message in a logged reply, or nullptr.
const Json* logged_message(const Json& reply) {
  if (lists_messages(reply)) return &reply.back();
  const Json* choices = base::member(reply, "choices");
  if (choices != nullptr && choices->is_array() && !choices->empty()) return base::member(choices->front(), "message");
  return is_message(reply) && reply["role"] == "assistant" ? &reply : nullptr;
}

// An object that does not wrap a text is itself the answer, as JSON.
std::vector<std::string> answers_in(const Field& field, const Entry& entry) {
  const Field reply = unpacked(field);
  if (const Json* message = logged_message(reply.value())) return texts_in(reply.view(*message, ""), entry);
  if (!field.value().is_object() || entry.nested(field.value()).find({"text", "content"}))
    return texts_in(field, entry);
  return {base::to_text(field.value())};
}

std::optional<run::Scorer> read_scorer(Field field) {
  const std::string text = field.text().value_or("");
  const std::optional<run::Scorer> scorer = run::scorer_named(plain_name(text));
  if (!scorer && !text.empty()) field.expected("exact, contains, f1, number, regex or json");
  return scorer;
}

bool check_list(const Field& field, std::string_view of_what) {
  const bool is_list = field.value().is_array() && !field.value().empty();
  if (!is_list) field.expected(fmt::format("a list of {}", of_what));
  return is_list;
}

Message read_message(const Json& value, const Entry& entry) {
  const Entry fields = entry.nested(value);
  Field role = fields.find({"role", "from"});
  const Field content = fields.find({"content", "value"});
  const Json* calls = base::member(value, "tool_calls");
  if (!role || (!content && calls == nullptr))
    entry.reject("a message needs a role and a content, unlike " + base::excerpt(value));
  if (content && !content.value().is_string() && !content.value().is_array()) content.expected("text or a list");
  Message message{.role = base::lower_case(role.text().value_or("")),
                  .content = base::join(texts_in(content, entry), "\n")};
  if (message.role == "human") message.role = "user";
  for (const char* name : {"gpt", "chatgpt", "bing", "bard", "model", "function_call"}) {
    if (message.role == name) message.role = "assistant";
  }
  if (calls != nullptr) message.content += base::to_text(*calls);
  const bool plain = !value.contains(wire::kFromMessages) && !value.contains(wire::kFromResponses) &&
                     calls == nullptr && content.value().is_string() &&
                     !fields.find({"name", "toolcallid", "reasoningcontent"});
  if (!plain) message.json = base::to_text(value);
  return message;
}

ScriptTurn read_messages(const Field& messages, const Entry& entry) {
  ScriptTurn step;
  if (!check_list(messages, "messages")) return step;
  for (const Json& value : messages.value()) step.parts.push_back(part_of(read_message(value, entry)));
  return step;
}

// Files for fine-tuning end with the answer.
ScriptTurn with_answers(ScriptTurn step, const Entry& entry) {
  step.answers = answers_in(answer_field(entry), entry);
  if (step.parts.size() > 1 && step.parts.back().message.role == "assistant") {
    step.answers.push_back(std::move(step.parts.back().message.content));
    step.parts.pop_back();
  }
  return step;
}

ScriptTurn read_chat(const Field& messages, const Entry& entry) {
  return with_answers(read_messages(messages, entry), entry);
}

// ShareGPT. The file's replies are not sent: they only set how long the endpoint's replies must be.
std::vector<ScriptTurn> read_dialogue(const Field& dialogue, const Entry& entry) {
  if (!dialogue.value().is_array()) {
    dialogue.expected("a list of messages");
    return {};
  }
  std::vector<ScriptTurn> steps(1);
  for (const Json& value : dialogue.value()) {
    Message message = read_message(value, entry);
    if (message.content.empty()) continue;
    ScriptTurn& step = steps.back();
    if (message.role != "assistant") {
      step.parts.push_back(part_of({is_system(message) ? message.role : "user", std::move(message.content)}));
    } else if (last_question(step.parts) != nullptr) {
      step.max_tokens = estimated_tokens(message.content);
      step.exact_length = true;
      step.answers = {std::move(message.content)};
      steps.emplace_back();
    }
  }
  if (last_question(steps.back().parts) == nullptr) steps.pop_back();
  return steps;
}

std::string question_text(Field field) {
  if (!field) field.expected("a string");  // a null among the turns
  std::string text = field.text().value_or("");
  if (base::trimmed(text).empty()) field.reject("is empty");
  return text;
}

ScriptTurn asking_about(const std::string& documents, const std::string& question, const Entry& entry) {
  Part part = part_of({"user", documents + (documents.empty() || question.empty() ? "" : "\n\n") + question});
  if (!documents.empty()) part.document_bytes = static_cast<int64_t>(documents.size());
  return {.parts = {std::move(part)}, .answers = answers_in(answer_field(entry), entry)};
}

// AIPerf's `texts` are strings, or objects with `contents`.
ScriptTurn read_question(const Field& field, const Entry& entry) {
  Field documents = entry.find(Role::context);
  if (!documents && plain_name(field.path()) == "instruction") documents = entry.find({"input"});
  if (entry.find({"image", "images", "audio", "audios", "video", "videos"}))
    entry.remark("had an image, a sound or a video, which is not sent");
  const std::string context = base::join(texts_in(documents, entry), "\n\n");
  // LongBench's tasks of summarising and completing code have no question.
  if (field.value() == "" && !base::trimmed(context).empty()) {
    entry.remark("had an empty prompt, so only the context is sent");
    return asking_about(context, "", entry);
  }
  const bool several = field.path() == "texts";
  return asking_about(context, question_text(several ? field.with(base::join(texts_in(field, entry), "\n\n")) : field),
                      entry);
}

void force_length(const Field& length, ScriptTurn& step) {
  step.max_tokens = std::max(read_token_count(length), 1);
  step.exact_length = true;
}

// One of AIPerf's.
ScriptTurn read_turn_object(const Entry& turn) {
  const Field text = turn.find(Role::prompt);
  if (!text) turn.reject("each turn needs a text");
  if (turn.find({"delay", "timestamp"})) turn.remark("had turns with their own times; --think-time sets the pauses");
  ScriptTurn step = read_question(text, turn);
  if (const Field length = turn.find(Role::output_tokens)) force_length(length, step);
  return step;
}

// MT-Bench, whose reference has an item for each turn, and AIPerf.
std::vector<ScriptTurn> read_turns(const Field& turns, const Entry& entry) {
  if (!check_list(turns, "strings or objects")) return {};
  if (lists_messages(turns.value()) && turns.value().front().contains("content")) return read_dialogue(turns, entry);
  const Field answers = answer_field(entry);
  const bool by_turn = answers.value().is_array() && answers.value().size() == turns.value().size();
  std::vector<ScriptTurn> steps;
  for (const Json& value : turns.value()) {
    ScriptTurn step = value.is_object()
                          ? read_turn_object(entry.nested(value))
                          : ScriptTurn{.parts = {part_of({"user", question_text(turns.view(value, "each turn"))})}};
    if (by_turn) collect_texts(answers.value()[steps.size()], entry, step.answers);
    steps.push_back(std::move(step));
  }
  if (!by_turn && answers) steps.back().answers = answers_in(answers, entry);
  return steps;
}

void read_limit(const Entry& request, Script& script) {
  const Field limit = request.find(Role::max_tokens);
  if (!limit || limit.value() == -1) return;  // llama-server's way to say that there is none
  const int tokens = read_token_count(limit);
  for (ScriptTurn& step : script.steps) {
    step.max_tokens = tokens;
    step.exact_length = false;
  }
}

// The tools and the token limit.
void read_request_settings(const Entry& request, Script& script) {
  if (const Field tools = request.find({"tools"})) {
    const Json list = read_list(tools, "a list");
    if (!list.empty()) script.tools = base::to_text(list);
    script.tools_tokens = estimated_tokens(script.tools);
  }
  read_limit(request, script);
}

// Batch files and miser's recordings.
Script read_body(const Field& body, const Entry& entry, bool exact_length) {
  Script script{.steps = {ScriptTurn()}};
  if (!body.object()) return script;
  const Entry request = entry.nested(body.value());
  const Field messages = request.find({"messages"});
  const Field text = request.find({"prompt", "input"});
  const bool is_text = !messages && text.value().is_string();
  if (!messages && !text) body.reject("has no messages, prompt or input");
  if (messages) script.steps[0] = read_messages(messages, entry);
  if (is_text) script.steps[0].parts = {part_of({"user", text.value().get<std::string>()})};
  read_request_settings(request, script);

  // Token ids, or several prompts, stay in the body.
  Json rest = body.value();
  for (const std::string_view name : kDecidedMembers) rest.erase(std::string(name));
  if (is_text) rest.erase(text.path());
  if (exact_length) rest.erase("stop");
  if (const Json* documents = base::member(rest, "documents"))
    script.body_documents = std::ssize(base::to_text(*documents));
  if (!rest.empty()) script.body = base::to_text(rest);
  return script;
}

Script read_steps(const Entry& entry) {
  if (const Field messages = structure_field(entry, {"messages"}))
    return {.steps = {read_chat(unpacked(messages), entry)}};
  if (const Field dialogue = dialogue_field(entry)) return {.steps = read_dialogue(unpacked(dialogue), entry)};
  if (const Field turns = structure_field(entry, {"turns"})) return {.steps = read_turns(unpacked(turns), entry)};
  const Field text = entry.find(Role::prompt);
  const Field inner = unpacked(text);
  const Json& value = inner.value();
  const bool lists_objects = text.value().is_array() && !value.empty() && value.front().is_object();
  if (lists_messages(value) || (lists_objects && text.path() != "texts")) return {.steps = {read_chat(inner, entry)}};
  // Logs hold the whole request, and data sets the arguments of an application's function.
  const Entry request = entry.nested(value);
  if (const Field messages = request.find({"messages"}); lists_messages(messages.value())) {
    Script script{.steps = {read_chat(messages, entry)}};
    read_request_settings(request, script);
    return script;
  }
  if (const Field question = request.find(Role::prompt); question && text.value().is_object())
    return {.steps = {read_question(question, entry)}};
  if (value.is_structured() && text.value().is_string()) entry.remark("had JSON as the prompt, which is sent as text");
  return {.steps = {read_question(text, entry)}};
}

// A table's cells are all text, so a string may spell a number, a flag, a list or an object.
Json option_value(std::string_view name, const Field& option) {
  if (!option.value().is_string() || name == "cache_salt") return option.value();
  std::string text = option.value().get<std::string>();
  if (const Result<Json> parsed = base::parse_json(text); parsed.ok() && parsed->is_structured()) return *parsed;
  if (name == "stop") return text;
  std::ranges::replace(text, ',', '.');
  const Result<Json> parsed = base::parse_json(base::lower_case(text));
  return parsed.ok() && (parsed->is_number() || parsed->is_boolean()) ? *parsed : option.value();
}

// As in a chat's own entry, a last message of the assistant's is the answer.
Script read_translated_entry(Json chat, const Entry& entry) {
  for (const char* key : {"continue_final_message", "add_generation_prompt"}) chat.erase(key);
  Script script = read_body(entry.find({}).with(std::move(chat)), entry, false);
  script.steps[0] = with_answers(std::move(script.steps[0]), entry);
  read_limit(entry, script);
  return script;
}

Script read_flat_entry(const Entry& entry) {
  Json options = Json::object();
  for (const std::string_view name : kRequestOptions) {
    if (const Field option = entry.find({plain_name(name)})) options[std::string(name)] = option_value(name, option);
  }
  if (std::optional<Json> chat = chat_of_entry(entry, options)) return read_translated_entry(*std::move(chat), entry);
  Script script = read_steps(entry);
  std::string system = entry.find(Role::system).text().value_or("");
  if (!system.empty() && !script.steps.empty()) {
    std::vector<Part>& parts = script.steps[0].parts;
    parts.insert(parts.begin(), part_of({"system", std::move(system)}));
  }
  read_request_settings(entry, script);
  if (!options.empty()) script.body = base::to_text(options);
  return script;
}

}  // namespace

bool lists_messages(const Json& value) { return value.is_array() && !value.empty() && is_message(value.front()); }

// Naming the column of the prompts' lengths makes a trace of a log that also has their text.
bool has_prompt(const Entry& entry) {
  if (entry.is_named(Role::prompt_tokens) && !entry.is_named(Role::prompt)) return false;
  return body_field(entry) || structure_field(entry, {"messages"}) || structure_field(entry, {"turns"}) ||
         dialogue_field(entry) || entry.find(Role::prompt);
}

bool is_other_span(const Entry& entry) {
  if (!entry.find({"traceid"})) return false;
  const Field type = entry.find({"type"});
  return type.value().is_string() && type.value() != "GENERATION" && entry.find(Role::time);
}

Script read_prompt_entry(const Entry& entry) {
  const Field length = entry.find(Role::output_tokens);
  const Field body = as_chat_body(unpacked(body_field(entry)), entry);
  Script script = body ? read_body(body, entry, static_cast<bool>(length)) : read_flat_entry(entry);
  if (script.steps.size() > kMaxTurns) entry.reject(fmt::format("a conversation may have at most {} turns", kMaxTurns));
  script.tag = base::join(texts_in(unpacked(entry.find(Role::category)), entry), ", ");
  script.scorer = read_scorer(entry.find({"scorer"}));
  // Beside a body, `response` and `output` are what a log recorded, and not the expected answer.
  if (body) {
    const bool named = entry.is_named(Role::answer);
    script.steps[0].answers =
        answers_in(named ? entry.find(Role::answer) : entry.find({"answer", "answers", "expected"}), entry);
  }
  if (!length) return script;
  entry.find(Role::prompt_tokens);  // which the prompt itself replaces, so it is not reported as unread
  for (ScriptTurn& step : script.steps) force_length(length, step);
  return script;
}

Script read_squad_question(const std::string& passage, const Entry& question) {
  const Field field = question.find({"question"});
  if (!field) question.reject("it has no question");
  return {.steps = {asking_about(passage, question_text(field), question)}};
}

}  // namespace miser::measure
