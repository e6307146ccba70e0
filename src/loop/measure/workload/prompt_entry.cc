#include "loop/measure/workload/prompt_entry.h"

#include <algorithm>
#include <array>

#include "core/base/words.h"
#include "loop/measure/workload/prompt_shape.h"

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

Field text_field(const Fields& entry) {
  return entry.find({"prompt", "question", "instruction", "problem", "query", "text", "textinput", "input", "content"});
}
Field dialogue_field(const Fields& entry) { return entry.find({"conversations", "conversation"}); }

// Every string and number in an answer, a list of answers, or SQuAD's {"text": ...}.
void collect_texts(const Json& value, std::vector<std::string>& texts) {
  if (value.is_array()) {
    for (const Json& item : value) collect_texts(item, texts);
  } else if (value.is_object()) {
    if (const Field text = Fields(value).find({"text", "content", "pagecontent"})) collect_texts(*text.value, texts);
  } else if (!value.is_null() && value != "") {
    texts.push_back(value.is_string() ? value.get<std::string>() : base::to_text(value));
  }
}

std::vector<std::string> texts_in(const Field& field) {
  std::vector<std::string> texts;
  if (field) collect_texts(*field.value, texts);
  return texts;
}

Field answer_field(const Fields& entry) {
  return entry.find({"answer", "answers", "reference", "expected", "expectedanswer", "expectedoutput", "groundtruth",
                     "ideal", "target", "completion", "response", "output"});
}

// An object that is not such a wrapper is itself the answer, as JSON.
std::vector<std::string> answers_in(const Field& field) {
  if (!field || !field.value->is_object() || Fields(*field.value).find({"text", "content"})) return texts_in(field);
  return {base::to_text(*field.value)};
}

Result<std::optional<run::Scorer>> read_scorer(const Field& field) {
  MISER_ASSIGN(const std::string text, field.text());
  const std::optional<run::Scorer> scorer = run::scorer_named(plain_name(text));
  if (scorer || text.empty()) return scorer;
  return field.must_be("exact, contains, f1, number, regex or json");
}

Status check_list(const Field& field, std::string_view of_what) {
  if (field.value->is_array() && !field.value->empty()) return {};
  return field.must_be(fmt::format("a list of {}", of_what));
}

Result<Message> read_message(const Json& value) {
  const Fields fields(value);
  const Field role = fields.find({"role", "from"});
  const Field content = fields.find({"content", "value"});
  const Json* calls = base::member(value, "tool_calls");
  if (!role || (!content && calls == nullptr)) {
    return invalid("a message needs a role and a content, unlike {}", base::excerpt(value));
  }
  if (content && !content.value->is_string() && !content.value->is_array()) return content.must_be("text or a list");
  Message message{.content = base::join(texts_in(content), "\n")};
  MISER_ASSIGN(message.role, role.text());
  message.role = base::lower_case(message.role);
  if (message.role == "human") message.role = "user";
  for (const char* name : {"gpt", "chatgpt", "bing", "bard", "model", "function_call"}) {
    if (message.role == name) message.role = "assistant";
  }
  if (calls != nullptr) message.content += base::to_text(*calls);
  const bool plain =
      calls == nullptr && content.value->is_string() && !fields.find({"name", "toolcallid", "reasoningcontent"});
  if (!plain) message.json = base::to_text(value);
  return message;
}

Result<Step> read_messages(const Field& messages) {
  MISER_TRY(check_list(messages, "messages"));
  Step step;
  for (const Json& value : *messages.value) {
    MISER_ASSIGN(Message message, read_message(value));
    step.parts.push_back(part_of(std::move(message)));
  }
  return step;
}

// Files for fine-tuning end with the answer.
Result<std::vector<Step>> read_chat(const Field& messages, const Fields& entry) {
  MISER_ASSIGN(Step step, read_messages(messages));
  step.answers = answers_in(answer_field(entry));
  if (step.parts.size() > 1 && step.parts.back().message.role == "assistant") {
    step.answers.push_back(std::move(step.parts.back().message.content));
    step.parts.pop_back();
  }
  return std::vector<Step>{std::move(step)};
}

// ShareGPT. The file's replies only set the lengths of the endpoint's own.
Result<std::vector<Step>> read_dialogue(const Field& dialogue) {
  if (!dialogue.value->is_array()) return dialogue.must_be("a list of messages");
  std::vector<Step> steps(1);
  for (const Json& value : *dialogue.value) {
    MISER_ASSIGN(Message message, read_message(value));
    if (message.content.empty()) continue;
    Step& step = steps.back();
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

Result<std::string> question_text(const Field& field) {
  MISER_ASSIGN(std::string text, field.text());
  if (base::trimmed(text).empty()) return invalid("{} is empty", field.name);
  return text;
}

// MT-Bench, whose reference has an item for each turn.
Result<std::vector<Step>> read_turns(const Field& turns, const Fields& entry) {
  MISER_TRY(check_list(turns, "strings"));
  const Field answers = answer_field(entry);
  const bool by_turn = answers && answers.value->is_array() && answers.value->size() == turns.value->size();
  std::vector<Step> steps;
  for (const Json& value : *turns.value) {
    MISER_ASSIGN(std::string text, question_text({"each turn", &value}));
    Step step{.parts = {part_of({"user", std::move(text)})}};
    if (by_turn) collect_texts((*answers.value)[steps.size()], step.answers);
    steps.push_back(std::move(step));
  }
  if (!by_turn) steps.back().answers = answers_in(answers);
  return steps;
}

Step asking_about(const std::string& documents, const std::string& question, const Fields& entry) {
  Part part = part_of({"user", documents.empty() ? question : documents + "\n\n" + question});
  if (!documents.empty()) part.document_bytes = static_cast<int64_t>(documents.size());
  return {.parts = {std::move(part)}, .answers = answers_in(answer_field(entry))};
}

Result<std::vector<Step>> read_question(const Field& field, const Fields& entry) {
  MISER_ASSIGN(const std::string question, question_text(field));
  Field documents = entry.find({"context", "documents", "passage"});
  if (!documents && plain_name(field.name) == "instruction") documents = entry.find({"input"});
  return std::vector<Step>{asking_about(base::join(texts_in(documents), "\n\n"), question, entry)};
}

// The tools and the token limit.
Status read_request_settings(const Fields& request, Script& script) {
  if (const Field tools = request.find({"tools"})) {
    const Result<Json> list =
        tools.value->is_string() ? base::parse_json(tools.value->get<std::string>()) : *tools.value;
    if (!list.ok() || !list->is_array()) return tools.must_be("a list");
    if (!list->empty()) script.tools = base::to_text(*list);
    script.tools_tokens = estimated_tokens(script.tools);
  }
  const Field limit = request.find({"maxcompletiontokens", "maxtokens"});
  if (!limit || *limit.value == -1) return {};  // llama-server's way to say that there is none
  MISER_ASSIGN(const int tokens, limit.tokens());
  for (Step& step : script.steps) {
    step.max_tokens = tokens;
    step.exact_length = false;
  }
  return {};
}

// OpenAI's batch files and miser's recordings.
Result<Script> read_body(const Field& body, bool exact_length) {
  if (!body.value->is_object()) return body.must_be("an object");
  const Fields request(*body.value);
  const Field messages = request.find({"messages"});
  const Field text = messages ? Field() : request.find({"prompt", "input"});
  if (!messages && !text) return invalid("{} has no messages, prompt or input", body.name);

  Script script{.steps = {Step()}};
  if (messages) {
    MISER_ASSIGN(script.steps[0], read_messages(messages));
  } else if (text.value->is_string()) {
    script.steps[0].parts = {part_of({"user", text.value->get<std::string>()})};
  }
  MISER_TRY(read_request_settings(request, script));

  // Token ids, or several prompts, stay in the body.
  Json rest = *body.value;
  for (const std::string_view name : kDecidedMembers) rest.erase(std::string(name));
  if (text && text.value->is_string()) rest.erase(std::string(text.name));
  if (exact_length) rest.erase("stop");
  if (const Json* documents = base::member(rest, "documents"))
    script.body_documents = std::ssize(base::to_text(*documents));
  if (!rest.empty()) script.body = base::to_text(rest);
  return script;
}

Result<std::vector<Step>> read_steps(const Fields& entry) {
  if (const Field messages = entry.find({"messages"})) return read_chat(messages, entry);
  if (const Field dialogue = dialogue_field(entry)) return read_dialogue(dialogue);
  if (const Field turns = entry.find({"turns"})) return read_turns(turns, entry);
  const Field text = text_field(entry);
  const bool lists_messages = text.value->is_array() && !text.value->empty() && text.value->front().is_object();
  return lists_messages ? read_chat(text, entry) : read_question(text, entry);
}

Result<Script> read_flat_entry(const Fields& entry) {
  Script script;
  MISER_ASSIGN(script.steps, read_steps(entry));
  MISER_ASSIGN(std::string system, entry.find({"system", "systemprompt"}).text());
  if (!system.empty() && !script.steps.empty()) {
    std::vector<Part>& parts = script.steps[0].parts;
    parts.insert(parts.begin(), part_of({"system", std::move(system)}));
  }
  MISER_TRY(read_request_settings(entry, script));
  Json options = Json::object();
  for (const std::string_view name : kRequestOptions) {
    if (const Field option = entry.find({plain_name(name)})) options[std::string(name)] = *option.value;
  }
  if (!options.empty()) script.body = base::to_text(options);
  return script;
}

}  // namespace

Field output_tokens_field(const Fields& entry) {
  return entry.find({"outputtokens", "outputlength", "outputlen", "generatedtokens", "responsetokens",
                     "numdecodetokens", "completiontokens"});
}

bool has_prompt(const Fields& entry) {
  return entry.find({"body", "messages", "turns"}) || dialogue_field(entry) || text_field(entry);
}

Result<Script> read_prompt_entry(const Fields& entry) {
  const Field length = output_tokens_field(entry);
  const Field body = entry.find({"body"});
  MISER_ASSIGN(Script script, body ? read_body(body, length.value != nullptr) : read_flat_entry(entry));
  if (script.steps.size() > kMaxTurns) return invalid("a conversation may have at most {} turns", kMaxTurns);
  script.tag = base::join(texts_in(entry.find({"category", "tag", "tags", "language", "lang"})), ", ");
  MISER_ASSIGN(script.scorer, read_scorer(entry.find({"scorer"})));
  // Beside a body, `response` and `output` are a log's, and not what was expected.
  if (body) script.steps[0].answers = answers_in(entry.find({"answer", "answers", "expected"}));
  if (!length) return script;
  MISER_ASSIGN(const int tokens, length.tokens());
  for (Step& step : script.steps) {
    step.max_tokens = std::max(tokens, 1);
    step.exact_length = true;
  }
  return script;
}

Result<Script> read_squad_question(const std::string& passage, const Fields& question) {
  const Field field = question.find({"question"});
  if (!field) return invalid("it has no question");
  MISER_ASSIGN(const std::string text, question_text(field));
  return Script{.steps = {asking_about(passage, text, question)}};
}

}  // namespace miser::measure
