#include "core/run/kept_text.h"

#include <algorithm>
#include <array>
#include <cctype>
#include <utility>

#include "core/base/redaction.h"
#include "core/base/words.h"

namespace miser::run {
namespace {

constexpr std::string_view kNotJson = "the reply is not JSON: ";

// Where the server's own words start in the record's error.
size_t quoted_from(const Record& record) {
  const std::string& error = record.error;
  if (error.starts_with("miser cannot write the request: ")) return error.size();
  const std::string status = "HTTP " + std::to_string(record.status.value_or(0));
  for (const std::string_view lead : {std::string_view("the server reported an error: "), kNotJson}) {
    if (error.starts_with(lead)) return lead.size();
  }
  if (const size_t at = error.find(status); at != std::string::npos) return at + status.size();
  constexpr std::array kUnanswered = {Outcome::connection, Outcome::timeout, Outcome::truncated, Outcome::empty};
  return std::ranges::count(kUnanswered, record.outcome) > 0 ? error.size() : 0;
}

// Drops an error code or finish reason that is not one word, since a server may have put the prompt there.
void drop_odd_labels(Record& record) {
  for (std::string* label : {&record.error_code, &record.finish_reason}) {
    if (!base::is_visible_ascii(*label)) *label = base::common_start(*label);
  }
}

// Whether the error code repeats a word of `sources`, ignoring case and separators.
bool repeats_a_word(std::string code, std::span<const std::string_view> sources) {
  constexpr size_t kShortestWord = 4;
  std::ranges::replace_if(code, [](unsigned char c) { return std::isalnum(c) == 0; }, ' ');
  return std::ranges::any_of(base::split(base::lower_case(code), ' '), [&](const std::string& word) {
    const auto has_it = [&](std::string_view text) { return base::lower_case(text).find(word) != std::string::npos; };
    return word.size() >= kShortestWord && base::common_start(word) != word && std::ranges::any_of(sources, has_it);
  });
}

bool names_prompt_part(std::string_view key) {
  constexpr std::array kParts = {"content",     "context",  "description", "document", "input",
                                 "instruction", "message",  "predict",     "prefix",   "prompt",
                                 "query",       "question", "suffix",      "system",   "text"};
  const std::string name = base::lower_case(key);
  return std::ranges::any_of(kParts, [&](const char* part) { return name.find(part) != std::string::npos; });
}

// `value` is as JSON spells it.
bool is_prompt_text(std::string_view key, std::string_view value) {
  constexpr size_t kLongestOption = 40;
  std::string rest;
  bool has_placeholder = false;
  for (size_t at = 0; at < value.size(); ++at) {
    const size_t end = value.substr(at).starts_with("{{") ? value.find("}}", at) : std::string_view::npos;
    if (end != std::string_view::npos) {
      has_placeholder = true;
      at = end + 1;
    } else if (value[at] == '\\' && !value.substr(at).starts_with("\\u")) {
      rest += ' ';
      ++at;
    } else {
      rest += value[at];
    }
  }
  const std::string_view text = base::trimmed(rest);
  if (std::ranges::none_of(text, [](unsigned char c) { return std::isalnum(c) != 0 || c >= 0x80; })) return false;
  return has_placeholder || names_prompt_part(key) || text.size() > kLongestOption || !base::is_visible_ascii(text) ||
         text.find('\\') != std::string_view::npos;
}

}  // namespace

int prompt_digest(const Record& record) {
  if (record.prompt_digest) return *record.prompt_digest;
  uint32_t hash = 2166136261;  // FNV-1a
  for (const char c : record.excerpt) hash = (hash ^ static_cast<unsigned char>(c)) * 16777619;
  return static_cast<int>((hash ^ (hash >> 8) ^ (hash >> 16) ^ (hash >> 24)) & 0xff);
}

void drop_excerpt(Record& record) {
  record.prompt_digest = prompt_digest(record);
  record.excerpt.clear();
}

void drop_echoes(Record& record, std::span<const std::string_view> sources) {
  drop_odd_labels(record);
  if (record.error.empty()) return;
  if (repeats_a_word(record.error_code, sources)) record.error_code = "***";
  const size_t from = quoted_from(record);
  const std::string words = record.error.substr(from);
  record.error.resize(from);
  // If the reply was not JSON, the quoted words are the reply's own text.
  record.error += record.error == kNotJson ? base::common_start(words) : base::without_echoes(words, sources);
}

void drop_error_text(Record& record) {
  drop_odd_labels(record);
  const size_t from = quoted_from(record);
  record.error = record.error.substr(0, from) + base::common_start(record.error.substr(from));
}

// A template need not be JSON, so this only looks for strings.
bool holds_prompt_text(std::string_view body) {
  std::string_view key;
  for (size_t start = body.find('"'); start != std::string_view::npos;) {
    size_t end = start + 1;
    while (end < body.size() && body[end] != '"') end += body[end] == '\\' ? 2 : 1;
    const std::string_view value = body.substr(start + 1, end - start - 1);
    const size_t next = body.find_first_not_of(" \t\r\n", end + 1);
    if (next != std::string_view::npos && body[next] == ':') {
      key = value;
    } else if (is_prompt_text(key, value)) {
      return true;
    }
    start = body.find('"', end + 1);
  }
  return false;
}

void drop_text(Run& run) {
  for (Record& record : run.requests) drop_error_text(record);
  if (!std::exchange(run.holds_text, false)) return;
  for (Record& record : run.requests) drop_excerpt(record);
  for (const std::string name : {"extra-body", "body-template"}) {
    const auto body = run.settings.find(name);
    if (body == run.settings.end() || std::ranges::none_of(body->second, holds_prompt_text)) continue;
    run.settings.erase(body);
    run.settings[std::string(kWithheld)].push_back("--" + name);
  }
}

}  // namespace miser::run
