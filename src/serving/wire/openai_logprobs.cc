#include "serving/wire/openai_logprobs.h"

#include <algorithm>
#include <iterator>
#include <vector>

#include "serving/wire/json_text.h"

namespace miser::wire {
namespace {

// Counts the bytes that begin a character, so one split between tokens counts once.
size_t characters(std::string_view bytes) {
  return std::ranges::count_if(bytes, [](char c) { return (c & 0xc0) != 0x80; });
}

// Leaves the object open.
void append_score(std::string& out, const api::TokenScore& score) {
  out += R"({"token":)";
  append_string(out, score.bytes);
  out += R"(,"logprob":)";
  append_logprob(out, score.logprob);
  out += R"(,"bytes":[)";
  const char* separator = "";
  for (const char byte : score.bytes) {
    out.append(std::exchange(separator, ",")).append(std::to_string(static_cast<unsigned char>(byte)));
  }
  out += ']';
}

// The legacy shape has no member for bytes, so a part of a character is spelled as in "bytes:\xe6\xad".
std::string legacy_spelling(const std::string& bytes) {
  if (is_utf8(bytes)) return bytes;
  std::string spelled = "bytes:";
  for (const char byte : bytes) spelled += fmt::format("\\x{:02x}", static_cast<unsigned char>(byte));
  return spelled;
}

}  // namespace

LogprobsText::LogprobsText(Endpoint endpoint, std::string_view prompt)
    : endpoint_(endpoint), offset_(characters(prompt)) {}

void LogprobsText::add(const api::ScoredToken& token) {
  if (endpoint_ == Endpoint::chat) {
    add_for_chat(token);
  } else {
    add_for_completions(token);
  }
}

void LogprobsText::add_for_chat(const api::ScoredToken& token) {
  append_score(next_item(tokens_), token.chosen);
  tokens_ += R"(,"top_logprobs":[)";
  const char* separator = "";
  for (const api::TokenScore& score : token.top) {
    append_score(tokens_ += std::exchange(separator, ","), score);
    tokens_ += '}';
  }
  tokens_ += "]}";
}

void LogprobsText::add_for_completions(const api::ScoredToken& token) {
  append_string(next_item(tokens_), legacy_spelling(token.chosen.bytes));
  append_logprob(next_item(logprobs_), token.chosen.logprob);
  next_item(offsets_) += std::to_string(offset_);
  offset_ += characters(token.chosen.bytes);

  // An object from spellings to scores, which always holds the chosen token.
  std::vector<std::string> keys;
  const auto add_once = [&](const api::TokenScore& score) {
    std::string key = legacy_spelling(score.bytes);
    if (std::ranges::count(keys, key) > 0) return;
    append_string(tops_ += keys.empty() ? "" : ",", key);
    append_logprob(tops_ += ':', score.logprob);
    keys.push_back(std::move(key));
  };
  next_item(tops_) += '{';
  std::ranges::for_each(token.top, add_once);
  add_once(token.chosen);
  tops_ += '}';
}

void LogprobsText::flush(std::string& out) {
  if (endpoint_ == Endpoint::chat) {
    out.append(R"({"content":[)").append(tokens_).append(R"(],"refusal":null})");
  } else {
    fmt::format_to(std::back_inserter(out),
                   R"({{"tokens":[{}],"token_logprobs":[{}],"top_logprobs":[{}],"text_offset":[{}]}})", tokens_,
                   logprobs_, tops_, offsets_);
  }
  for (std::string* list : {&tokens_, &logprobs_, &tops_, &offsets_}) list->clear();
}

}  // namespace miser::wire
