#include "loop/measure/workload/entry_list.h"

#include "core/base/words.h"
#include "loop/measure/workload/dice.h"
#include "loop/measure/workload/prompt_entry.h"

namespace miser::measure {
namespace {

constexpr double kSecondMs = 1000;

Field prompt_tokens_field(const Fields& entry) {
  return entry.find({"inputlength", "contexttokens", "requesttokens", "numprefilltokens", "prompttokens", "inputtokens",
                     "inputlen", "promptlen"});
}

const Json& list_in(const Json& object, std::string_view key) {
  static const Json none = Json::array();
  const Json* list = base::member(object, key);
  return list != nullptr && list->is_array() ? *list : none;
}

Result<std::vector<uint64_t>> read_blocks(const Field& ids) {
  std::vector<uint64_t> blocks;
  if (!ids) return blocks;
  // A spreadsheet's cell holds the list as text.
  const Result<Json> list = ids.value->is_string() ? base::parse_json(ids.value->get<std::string>()) : *ids.value;
  if (!list.ok() || !list->is_array()) return ids.must_be("a list of ids");
  for (const Json& id : *list) {
    if (!id.is_number() && !id.is_string()) return ids.must_be("a list of ids");
    const std::string name = id.is_string() ? id.get<std::string>() : base::to_text(id);
    blocks.push_back(mixed(0, std::string_view(name).substr(0, name.size() - (name.ends_with(".0") ? 2 : 0))));
  }
  return blocks;
}

}  // namespace

bool EntryList::is_trace(const Fields& entry) { return !has_prompt(entry) && prompt_tokens_field(entry); }

bool EntryList::understands(const Fields& entry) { return has_prompt(entry) || prompt_tokens_field(entry); }

void EntryList::remark(std::string remark, int64_t line) {
  ++remarks_.try_emplace(std::move(remark), Tally{.first_line = line}).first->second.count;
}

Status EntryList::add(const Json& entry, int64_t line) {
  if (entry.is_string()) return add(Json{{"prompt", entry}}, line);
  if (entry.is_array()) return add(Json{{"messages", entry}}, line);
  if (!entry.is_object()) return invalid("an entry must be an object or a string, not {}", base::excerpt(entry));
  if (entry.contains("role") && entry.contains("content")) {
    return invalid(R"(this is one message, not a prompt; write each prompt as {{"messages": [...]}})");
  }
  if (contents_.scripts.empty() && contents_.rows.empty()) first_line_ = line;
  const Fields fields(entry);
  const bool prompt = has_prompt(fields);
  const Json& articles = list_in(entry, "data");
  if (!prompt && !articles.empty()) {
    return base::member(articles.front(), "paragraphs") != nullptr ? add_squad(articles, line)
                                                                   : add_all(articles, line);
  }
  if (!understands(fields)) {
    return invalid("there is no prompt, question, messages, turns, conversations, body or input_length in {}",
                   base::excerpt(entry));
  }
  if (!(prompt ? contents_.rows.empty() : contents_.scripts.empty())) {
    return invalid("this entry has {} prompt, unlike the one on line {}", prompt ? "a" : "no", first_line_);
  }
  return prompt ? add_prompt(fields, line) : add_row(fields, line);
}

Status EntryList::add_all(const Json& entries, int64_t line) {
  for (size_t i = 0; i < entries.size(); ++i) {
    if (const Status added = add(entries[i], line); !added.ok())
      return added.error().within(fmt::format("data[{}]", i));
  }
  return {};
}

Status EntryList::add_script(Script script, int64_t line) {
  script.line = line;
  for (const Step& step : script.steps) {
    for (const Part& part : step.parts) text_bytes_ += part.message.content.size();
  }
  if (contents_.scripts.size() == kMaxWorkloadPrompts || text_bytes_ > kMaxWorkloadTextBytes) {
    return invalid("a workload may have at most {} conversations, with {} of text", kMaxWorkloadPrompts,
                   base::format_bytes(kMaxWorkloadTextBytes));
  }
  contents_.scripts.push_back(std::move(script));
  return {};
}

Status EntryList::add_prompt(const Fields& entry, int64_t line) {
  MISER_ASSIGN(Script script, read_prompt_entry(entry));
  if (script.steps.empty()) {
    remark("had no message from a user, and will not be sent", line);
    return {};
  }
  const Field url = entry.find({"body"}) ? entry.find({"url"}) : Field();
  MISER_ASSIGN(const std::string route, url.text());
  if (!route.empty() && !route.ends_with("/chat/completions")) {
    remark("had a url other than the chat route's; every entry goes to the one route that is measured", line);
  }
  // In a data set, that is when the text was collected.
  const Field offset = entry.find({"offsetms"});
  if (!offset && entry.find({"timestamp"}))
    remark("had a timestamp; prompts keep their timing only by offset_ms", line);
  MISER_TRY(add_arrival(entry, offset, 1));
  return add_script(std::move(script), line);
}

Status EntryList::add_row(const Fields& entry, int64_t line) {
  const Field prompt = prompt_tokens_field(entry);
  const Field output = output_tokens_field(entry);
  if (!output)
    return invalid("there is {}, but no output length such as output_length or GeneratedTokens", prompt.name);
  if (contents_.rows.size() == kMaxTraceRows) return invalid("a trace may have at most {} requests", kMaxTraceRows);
  TraceRow row{.line = line};
  MISER_ASSIGN(row.prompt_tokens, prompt.tokens());
  MISER_ASSIGN(row.output_tokens, output.tokens());
  MISER_ASSIGN(row.blocks, read_blocks(entry.find({"hashids"})));
  if (row.prompt_tokens == 0) {
    remark("had a prompt of 0 tokens, and will not be sent", line);
    return {};
  }
  const Field ms = entry.find({"offsetms", "timestampms"});
  const Field stamp = ms ? ms : entry.find({"timestamp"});
  const bool in_ms = ms || (stamp && plain_name(prompt.name) == "inputlength");  // as Mooncake has it
  MISER_TRY(
      add_arrival(entry, stamp ? stamp : entry.find({"arrivedat", "arrivaltime", "time"}), in_ms ? 1 : kSecondMs));
  contents_.rows.push_back(std::move(row));
  return {};
}

Status EntryList::add_squad(const Json& articles, int64_t line) {
  for (size_t a = 0; a < articles.size(); ++a) {
    const Json& paragraphs = list_in(articles[a], "paragraphs");
    for (size_t p = 0; p < paragraphs.size(); ++p) {
      const std::string place = fmt::format("data[{}].paragraphs[{}]", a, p);
      const Result<std::string> passage = Fields(paragraphs[p]).find({"context"}).text();
      if (!passage.ok() || passage->empty()) return invalid("{} needs a string as its context", place);
      const Json& questions = list_in(paragraphs[p], "qas");
      for (size_t q = 0; q < questions.size(); ++q) {
        Result<Script> script = read_squad_question(*passage, Fields(questions[q]));
        if (!script.ok()) return script.error().within(fmt::format("{}.qas[{}]", place, q));
        MISER_TRY(add_arrival(Fields(questions[q]), {}, 1));
        MISER_TRY(add_script(*std::move(script), line));
      }
    }
  }
  return {};
}

Status EntryList::add_arrival(const Fields& entry, const Field& time, double unit_ms) {
  const bool first = contents_.scripts.empty() && contents_.rows.empty();
  if (!first && contents_.arrivals.empty() == static_cast<bool>(time)) {
    return invalid("this entry has {} time, unlike the one on line {}", time ? "a" : "no", first_line_);
  }
  if (!time) return {};
  MISER_ASSIGN(const int64_t microseconds, time.moment(unit_ms));
  MISER_ASSIGN(std::string session, entry.find({"recording"}).text());
  const int number = sessions_.try_emplace(std::move(session), sessions_.size()).first->second;
  contents_.arrivals.push_back({number, microseconds});
  return {};
}

Result<FileContents> EntryList::finish() {
  for (const auto& [text, tally] : remarks_) {
    contents_.notes.push_back(
        tally.count == 1 ? fmt::format("The entry on line {} {}.", tally.first_line, text)
                         : fmt::format("{} entries, first on line {}, {}.", tally.count, tally.first_line, text));
  }
  if (!contents_.scripts.empty() || !contents_.rows.empty()) return std::move(contents_);
  return invalid("there is nothing to send{}{}", contents_.notes.empty() ? "" : ". ", base::join(contents_.notes, " "));
}

}  // namespace miser::measure
