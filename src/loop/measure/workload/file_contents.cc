#include "loop/measure/workload/file_contents.h"

#include <algorithm>
#include <map>
#include <set>

#include "core/base/file.h"
#include "core/base/utf8.h"
#include "core/base/words.h"
#include "loop/measure/workload/dice.h"
#include "loop/measure/workload/entry.h"
#include "loop/measure/workload/file_kinds.h"
#include "loop/measure/workload/lines.h"
#include "loop/measure/workload/table.h"

namespace miser::measure {
namespace {

// Collects the entries of a file, whether they were lines, items of an array or rows.
class EntryList {
 public:
  explicit EntryList(Columns columns) : columns_(std::move(columns)), arrivals_(columns_.time_form) {}

  const Columns& columns() const { return columns_; }

  // An object, a string that is the prompt, or a list of messages.
  Status add(const Json& entry, int64_t line);

  // `remark` reads on from "3 entries, first on line 7, ".
  void remark(std::string remark, int64_t line);

  Result<FileContents> finish();

 private:
  struct RemarkCount {
    int64_t count = 0;
    int64_t first_line = 0;
  };

  Status add_all(const Json& entries, std::string_view name, int64_t line);
  Status add_script(Script script, int64_t line);
  Status add_prompt(const Entry& entry, int64_t line);
  Status add_row(const Entry& entry, int64_t line);
  Status add_squad(const Json& articles, int64_t line);
  Status add_arrival(const Entry& entry, const Field& time, TimeForm usual);
  void review(const Entry& entry, int64_t line);
  std::optional<std::string> unread_note() const;

  Columns columns_;
  Status problem_;  // the first error of any field; it ends the reading
  FileContents contents_;
  int64_t first_line_ = 0;  // of the first entry that was kept
  size_t text_bytes_ = 0;
  ArrivalColumn arrivals_;
  std::set<Role> found_;             // of those that --column names
  std::vector<std::string> unread_;  // members of the first entries
  std::map<std::string, RemarkCount> remarks_;
};

const Json& list_in(const Json& object, std::string_view key) {
  static const Json none = Json::array();
  const Json* list = base::member(object, key);
  return list != nullptr && list->is_array() ? *list : none;
}

std::vector<uint64_t> read_blocks(const Field& ids) {
  std::vector<uint64_t> blocks;
  if (!ids) return blocks;
  for (const Json& id : read_list(ids, "a list of ids")) {
    if (!id.is_number() && !id.is_string()) ids.expected("a list of ids");
    const std::string name = id.is_string() ? id.get<std::string>() : base::to_text(id);
    blocks.push_back(mixed(0, std::string_view(name).substr(0, name.size() - (name.ends_with(".0") ? 2 : 0))));
  }
  return blocks;
}

void EntryList::remark(std::string remark, int64_t line) {
  ++remarks_.try_emplace(std::move(remark), RemarkCount{.first_line = line}).first->second.count;
}

Status EntryList::add(const Json& entry, int64_t line) {
  if (!entry.is_object() && !columns_.named.empty()) return invalid("this entry has no names for --column to pick");
  if (entry.is_string()) return add(Json{{"prompt", entry}}, line);
  if (entry.is_array()) return add(Json{{"messages", entry}}, line);
  if (!entry.is_object()) return invalid("an entry must be an object or a string, not {}", base::excerpt(entry));
  if (const std::optional<Json> rows = data_frame_rows(entry)) return add_all(*rows, "rows", line);
  if (entry.contains("role") && entry.contains("content")) {
    return invalid(R"(this is one message, not a prompt; write each prompt as {{"messages": [...]}})");
  }
  if (contents_.scripts.empty() && contents_.rows.empty()) first_line_ = line;
  const Entry fields(entry, problem_, &columns_);
  if (is_other_span(fields)) {
    remark("had a span that is no call of a model, and will not be sent", line);
    return {};
  }
  const bool prompt = has_prompt(fields);
  const Json& articles = list_in(entry, "data");
  if (!prompt && !articles.empty()) {
    return base::member(articles.front(), "paragraphs") != nullptr ? add_squad(articles, line)
                                                                   : add_all(articles, "data", line);
  }
  if (!prompt && !fields.find(Role::prompt_tokens)) {
    if (fields.find({"resourcespans", "observations", "spans"}))
      return invalid("this holds an application's traces, which miser isolate reads, and not prompts");
    if (const auto named = columns_.named.find(Role::prompt); named != columns_.named.end())
      return invalid("there is no {} in {}", base::excerpt(named->second), base::excerpt(entry));
    return invalid(
        "there is no prompt, question, messages, turns, conversations, body or input_length in {}; name one with "
        "--column prompt=NAME",
        base::excerpt(entry));
  }
  if (!(prompt ? contents_.rows.empty() : contents_.scripts.empty())) {
    return invalid("this entry has {} prompt, unlike the one on line {}", prompt ? "a" : "no", first_line_);
  }
  MISER_TRY(prompt ? add_prompt(fields, line) : add_row(fields, line));
  review(fields, line);
  return {};
}

// Keeps what the user should hear of an entry that has been read.
void EntryList::review(const Entry& entry, int64_t line) {
  constexpr size_t kReviewedEntries = 100;
  constexpr size_t kMostUnread = 1000;
  for (const std::string& text : entry.remarks()) remark(text, line);
  for (const auto& [role, name] : columns_.named) {
    if (!found_.contains(role) && entry.find(role)) found_.insert(role);
  }
  if (contents_.scripts.size() + contents_.rows.size() > kReviewedEntries || entry.find({"body"})) return;
  for (std::string& name : entry.unread()) {
    if (unread_.size() < kMostUnread && std::ranges::count(unread_, name) == 0) unread_.push_back(std::move(name));
  }
}

// An unread column may be the expected answer or the time, under a name that is not known.
std::optional<std::string> EntryList::unread_note() const {
  constexpr size_t kListed = 8;
  const bool trace = !contents_.rows.empty();
  if (unread_.empty() || (trace && !contents_.arrivals.empty())) return std::nullopt;
  std::vector<std::string> names;
  for (size_t i = 0; i < std::min(unread_.size(), kListed); ++i) names.push_back(base::excerpt(unread_[i]));
  return fmt::format(
      "Not read: {}{}. --column gives a column its role, as in --column {}=NAME.", base::join(names, ", "),
      unread_.size() > kListed ? fmt::format(" and {} more", unread_.size() - kListed) : "", trace ? "time" : "answer");
}

Status EntryList::add_all(const Json& entries, std::string_view name, int64_t line) {
  for (size_t i = 0; i < entries.size(); ++i) {
    if (const Status added = add(entries[i], line); !added.ok())
      return added.error().within(fmt::format("{}[{}]", name, i));
  }
  return {};
}

Status EntryList::add_script(Script script, int64_t line) {
  script.line = line;
  for (const ScriptTurn& step : script.steps) {
    for (const Part& part : step.parts) text_bytes_ += part.message.content.size();
  }
  if (contents_.scripts.size() == kMaxWorkloadPrompts || text_bytes_ > kMaxWorkloadTextBytes) {
    return invalid("a workload may have at most {} conversations, with {} of text", kMaxWorkloadPrompts,
                   base::format_bytes(kMaxWorkloadTextBytes));
  }
  contents_.scripts.push_back(std::move(script));
  return {};
}

Status EntryList::add_prompt(const Entry& entry, int64_t line) {
  Script script = read_prompt_entry(entry);
  MISER_TRY(problem_);
  if (script.steps.empty()) {
    remark("had no message from a user, and will not be sent", line);
    return {};
  }
  const std::string route = entry.find({"body"}) ? entry.find({"url"}).text().value_or("") : "";
  MISER_TRY(problem_);
  if (!route.empty() && !route.ends_with("/chat/completions") && !route.ends_with("/responses") &&
      !route.ends_with("/messages")) {
    remark("had a url other than the chat route's; every entry goes to the one route that is measured", line);
  }
  // In a data set, a timestamp says when the text was collected, so only offset_ms sets the timing unasked.
  const Field time = entry.is_named(Role::time) ? entry.find(Role::time) : entry.find({"offsetms"});
  if (const Field other = time ? entry.find({}) : entry.find(Role::time); other && base::is_visible_ascii(other.path()))
    remark(fmt::format("had a time, which is replayed only with --column time={}", other.path()), line);
  MISER_TRY(add_arrival(entry, time, TimeForm::seconds));
  return add_script(std::move(script), line);
}

Status EntryList::add_row(const Entry& entry, int64_t line) {
  const Field prompt = entry.find(Role::prompt_tokens);
  const Field output = entry.find(Role::output_tokens);
  if (!output) {
    return invalid("there is {}, but no output length such as output_tokens; name one with --column output_tokens=NAME",
                   prompt.path());
  }
  if (contents_.rows.size() == kMaxTraceRows) return invalid("a trace may have at most {} requests", kMaxTraceRows);
  TraceRow row{.prompt_tokens = read_token_count(prompt),
               .output_tokens = read_token_count(output),
               .blocks = read_blocks(entry.find({"hashids"})),
               .line = line};
  MISER_TRY(problem_);
  if (row.prompt_tokens == 0) {
    remark("had a prompt of 0 tokens, and will not be sent", line);
    return {};
  }
  const Field time = entry.find(Role::time);
  const bool is_mooncake = plain_name(time.path()) == "timestamp" && plain_name(prompt.path()) == "inputlength";
  MISER_TRY(add_arrival(entry, time, is_mooncake ? TimeForm::milliseconds : TimeForm::seconds));
  contents_.rows.push_back(std::move(row));
  return {};
}

Status EntryList::add_squad(const Json& articles, int64_t line) {
  for (size_t a = 0; a < articles.size(); ++a) {
    const Json& paragraphs = list_in(articles[a], "paragraphs");
    for (size_t p = 0; p < paragraphs.size(); ++p) {
      const std::string place = fmt::format("data[{}].paragraphs[{}]", a, p);
      const std::string passage = Entry(paragraphs[p], problem_).find({"context"}).text().value_or("");
      if (passage.empty()) return invalid("{} needs a string as its context", place);
      const Json& questions = list_in(paragraphs[p], "qas");
      for (size_t q = 0; q < questions.size(); ++q) {
        const Entry question(questions[q], problem_);
        Script script = read_squad_question(passage, question);
        if (!problem_.ok()) return problem_.error().within(fmt::format("{}.qas[{}]", place, q));
        MISER_TRY(add_arrival(question, question.find({}), TimeForm::seconds));
        MISER_TRY(add_script(std::move(script), line));
      }
    }
  }
  return {};
}

Status EntryList::add_arrival(const Entry& entry, const Field& time, TimeForm usual) {
  const bool first = contents_.scripts.empty() && contents_.rows.empty();
  if (!first && arrivals_.empty() == static_cast<bool>(time)) {
    return invalid("this entry has {} time, unlike the one on line {}", time ? "a" : "no", first_line_);
  }
  if (!time) return {};
  arrivals_.add(time, entry.find({"recording"}).text().value_or(""), usual);
  return problem_;
}

Result<FileContents> EntryList::finish() {
  for (const auto& [text, counted] : remarks_) {
    contents_.notes.push_back(
        counted.count == 1 ? fmt::format("The entry on line {} {}.", counted.first_line, text)
                           : fmt::format("{} entries, first on line {}, {}.", counted.count, counted.first_line, text));
  }
  if (contents_.scripts.empty() && contents_.rows.empty()) {
    return invalid("there is nothing to send{}{}", contents_.notes.empty() ? "" : ". ",
                   base::join(contents_.notes, " "));
  }
  for (const auto& [role, name] : columns_.named) {
    if (!found_.contains(role))
      return invalid("no entry has {}, which --column names for the {}", base::excerpt(name), name_of(role));
  }
  MISER_ASSIGN(contents_.arrivals, std::move(arrivals_).finish(contents_.notes));
  if (std::optional<std::string> note = unread_note()) contents_.notes.push_back(*std::move(note));
  return std::move(contents_);
}

constexpr std::string_view kRecordingStart = R"({"recording":")";  // of each line that `serve --record` writes

Status check_entry_size(std::string_view text) {
  if (text.size() <= kMaxWorkloadEntryBytes) return {};
  return invalid("an entry may have at most {}", base::format_bytes(kMaxWorkloadEntryBytes));
}

Status check_utf8(std::string_view text, int64_t /*line*/) {
  MISER_TRY(check_entry_size(text));
  if (base::check_utf8(text).ok() && text.find('\0') == std::string_view::npos) return {};
  return invalid("this is not UTF-8 text; save the file as UTF-8");
}

// The parser counts lines from the start of the piece, which would mislead beside the file's own.
Result<Json> parse_piece(std::string_view piece) {
  MISER_TRY(check_entry_size(piece));
  Result<Json> parsed = base::parse_json(piece);
  if (parsed.ok()) return parsed;
  std::string message = parsed.error().message;
  const size_t place = message.find("parse error at line");
  if (place != std::string::npos) message.erase(place, message.find(": ", place) + 2 - place);
  return invalid("{}", message);
}

bool is_json_object(std::string_view line) { return line.starts_with('{') && parse_piece(line).ok(); }

// Also true of a line that was cut off after its first byte.
bool starts_as_recorded(std::string_view line) {
  return kRecordingStart.starts_with(line.substr(0, kRecordingStart.size()));
}

Status read_json_lines(std::string_view text, bool recording, EntryList& entries) {
  return each_line(text, [&](std::string_view piece, int64_t line) -> Status {
    const Result<Json> entry = parse_piece(piece);
    if (entry.ok()) return entries.add(*entry, line);
    if (!recording || !starts_as_recorded(piece)) return entry.error();
    entries.remark("got cut off while being recorded, and will not be sent", line);
    return {};
  });
}

Status read_json(std::string_view text, bool named_as_lines, EntryList& entries) {
  const std::string_view first = first_line(text);
  const bool one_line = first.size() == base::trimmed(text).size();
  if (first.starts_with('[') && (one_line || !parse_piece(first).ok())) {
    return each_array_item(text, [&](std::string_view piece, int64_t line) -> Status {
      MISER_ASSIGN(const Json entry, parse_piece(piece));
      return entries.add(entry, line);
    });
  }
  const bool indented = first == "{";
  if (!indented && (named_as_lines || parse_piece(first).ok())) return read_json_lines(text, false, entries);
  MISER_TRY(check_entry_size(text));
  MISER_ASSIGN(const Json document, base::parse_json(text));
  return entries.add(document, 1);
}

Status read_prompt_lines(std::string_view text, EntryList& entries) {
  MISER_TRY(check_not_log(text));
  const std::string title = plain_name(first_line(text).substr(0, kHeadBytes));
  bool is_header = first_line(text).size() <= title.size() + 1 &&
                   (title == "prompt" || title == "prompts" || title == "question" || title == "questions");
  return each_line(text, [&](std::string_view prompt, int64_t line) -> Status {
    if (std::exchange(is_header, false)) {
      entries.remark("is a header, and will not be sent", line);
      return {};
    }
    if (is_rule_line(prompt)) {
      entries.remark("had only a rule of dashes, and will not be sent", line);
      return {};
    }
    if (prompt.find('\t') != std::string_view::npos)
      entries.remark("had a tab, and will be sent whole; --column prompt=NAME reads the file as a table", line);
    return entries.add(std::string(prompt), line);
  });
}

Status read_entries(std::string_view text, std::string_view extension, EntryList& entries) {
  const std::string_view first = first_line(text);
  if (first.empty()) return {};
  if (starts_as_recorded(first) && text.find(kRecordingStart) != std::string_view::npos) {
    return read_json_lines(text, true, entries);
  }
  const bool json_lines = extension == "jsonl" || extension == "ndjson";
  const bool opens_json = first == "{" || first == "[" || first.starts_with("[{") || first.starts_with("[\"");
  if (json_lines || extension == "json" || is_json_object(first) || (opens_json && extension != "txt")) {
    if (text.substr(0, kHeadBytes).find('\0') != std::string_view::npos) MISER_TRY(each_line(text, check_utf8));
    return read_json(text, json_lines, entries);
  }
  MISER_TRY(each_line(text, check_utf8));
  const Columns& columns = entries.columns();
  const bool table = extension == "csv" || extension == "tsv" || !columns.named.empty() ||
                     (extension == "md" && first.starts_with('|'));
  const std::optional<TableHeader> header = find_header(text, columns);
  if (!header || !(table || header->certain)) {
    if (table) MISER_TRY(check_not_log(text));
    return table ? no_header(text, columns) : read_prompt_lines(text, entries);
  }
  return each_table_entry(
      text, *header, columns, [&](const Json& row, int64_t line) { return entries.add(row, line); },
      [&](std::string remark, int64_t line) { entries.remark(std::move(remark), line); });
}

Result<FileContents> read_contents(std::string_view bytes, std::string_view extension, Columns columns) {
  MISER_TRY(check_not_binary(bytes));
  MISER_ASSIGN(const std::optional<std::string> converted, from_utf16(bytes));
  EntryList entries(std::move(columns));
  MISER_TRY(read_entries(converted ? std::string_view(*converted) : base::without_bom(bytes), extension, entries));
  return entries.finish();
}

}  // namespace

Result<FileContents> read_workload_file(const std::string& path, const std::vector<std::string>& columns) {
  MISER_ASSIGN(Columns chosen, Columns::parse(columns));
  // Mapped, since ShareGPT's usual file alone has 640 MiB.
  MISER_ASSIGN(const base::MappedFile file, base::MappedFile::open(path));
  const std::string_view text(reinterpret_cast<const char*>(file.bytes().data()), file.bytes().size());
  if (text.size() > kMaxWorkloadFileBytes) {
    return invalid("{} is larger than {}; use a part of it", path, base::format_bytes(kMaxWorkloadFileBytes));
  }
  Result<FileContents> contents =
      read_contents(text, base::lower_case(path.substr(path.rfind('.') + 1)), std::move(chosen));
  if (!contents.ok()) return contents.error().within(path);
  return contents;
}

}  // namespace miser::measure
