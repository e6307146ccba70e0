#include "core/base/redaction.h"

#include <algorithm>
#include <cctype>
#include <vector>

#include "core/base/words.h"

namespace miser::base {
namespace {

constexpr std::string_view kRedacted = "***";

constexpr std::string_view kErrorVocabulary =
    " a about after again all allowed already alternate an and answer answered api are argument arguments array as "
    "assistant at available bad be been before between body boolean broke busy but by cache call calls can cannot "
    "capacity chat client closed code completion completions connection content context conversation could crashed "
    "credits cuda deadline delay detail did does empty engine error errors event exceed exceeded exceeds exception "
    "expected failed failure field finish_reason first for forbidden format found from full function gateway got "
    "grammar greater "
    "has have header however http id if image in input integer internal invalid is it its json key large last later "
    "least length less limit limits line list loaded loading logit_bias logprobs long longer malformed many "
    "max_completion_tokens max_tokens maximum may memory message messages mib minimum missing model models more most "
    "ms must n name need needs no not null number object occurred of on one only oom or out output over overloaded "
    "page parameter parse past per permitted please processing prompt provider queue quota rate reached reduce "
    "refused rejected reply request requested requests required response response_format retry role roles s schema "
    "second seconds seed server service should shutting size status stop stream stream_options string support "
    "supported system take target temperature template than that the this time timed timeout to token tokens too tool "
    "tool_choice tools top_k top_p try type unable unauthorized unavailable unexpected unknown unreachable "
    "unrecognized unsupported upstream use user valid validation value was web were while will with would wrong you "
    "your ";

// An escape or a character beyond ASCII is part of a word.
bool is_word_byte(char c) {
  const auto byte = static_cast<unsigned char>(c);
  return std::isalnum(byte) != 0 || c == '_' || c == '\\' || byte >= 0x80;
}

std::vector<std::string_view> message_words(std::string_view message) {
  std::vector<std::string_view> words;
  for (auto end = message.begin();;) {
    const auto start = std::find_if(end, message.end(), is_word_byte);
    if (start == message.end()) return words;
    end = std::find_if_not(start, message.end(), is_word_byte);
    words.emplace_back(start, end);
  }
}

bool is_common_word(std::string_view word) {
  return kErrorVocabulary.find(" " + lower_case(word) + " ") != std::string_view::npos;
}

// An echo may cut a word short, so only a short one must stand alone. JSON's keys and numbers are no text.
bool occurs_in_text(std::string_view word, std::string_view source) {
  constexpr size_t kShortestPart = 4;
  for (size_t at = source.find(word); at != std::string_view::npos; at = source.find(word, at + 1)) {
    const std::string_view before = source.substr(0, at);
    const std::string_view after = source.substr(at + word.size());
    if (after.starts_with("\":") || before.ends_with("\":")) continue;
    const bool follows_escape = at >= 2 && source[at - 2] == '\\';
    const auto is_letter = [](std::string_view side) {
      return !side.empty() && std::isalnum(static_cast<unsigned char>(side.front())) != 0;
    };
    if (word.size() >= kShortestPart) return true;
    if ((at == 0 || follows_escape || !is_letter(source.substr(at - 1))) && !is_letter(after)) return true;
  }
  return false;
}

// Where the message begins to quote more than a name.
size_t quote_start(std::string_view message) {
  constexpr size_t kLongestName = 40;
  // llama-server goes on with the model's output.
  const size_t output = std::min(message.find(" at pos "), message.size());
  for (size_t at = 0; at < output; ++at) {
    const char mark = message[at];
    if ((mark != '"' && mark != '\'' && mark != '`') || (at > 0 && is_word_byte(message[at - 1]))) continue;
    const size_t end = message.find(mark, at + 1);
    const std::string_view quoted = message.substr(at + 1, end - at - 1);
    if (end == std::string_view::npos || quoted.size() > kLongestName || !is_visible_ascii(quoted)) return at;
    at = end;
  }
  return output;
}

}  // namespace

std::string common_start(std::string_view message) {
  constexpr size_t kLongestCount = 7;
  bool quotes = false;
  const char* last = message.data();
  for (const std::string_view word : message_words(message)) {
    quotes = quotes || std::string_view(last, word.data()).find_first_of("\"'`") != std::string_view::npos;
    last = word.data();
    const bool is_count = !quotes && word.size() <= kLongestCount && parse_number<int>(word);
    if (!is_count && !is_common_word(word)) return std::string(message.data(), word.data()).append(kRedacted);
  }
  return std::string(message);
}

std::string without_echoes(std::string_view message, std::span<const std::string_view> sources) {
  const size_t quote = quote_start(message);
  const std::string kept = std::string(message.substr(0, quote)) + common_start(message.substr(quote));
  const std::vector<std::string_view> words = message_words(kept);
  const auto occurs = [&](std::string_view text) {
    return std::ranges::any_of(sources, [&](std::string_view source) { return occurs_in_text(text, source); });
  };
  // A common word is taken for an echo only within a phrase of the sources, or beside another echo.
  std::vector<bool> echoed(words.size());
  for (size_t i = 0; i < words.size(); ++i) {
    const bool is_plain = is_visible_ascii(words[i]) && words[i].find('\\') == std::string_view::npos;
    if (!is_plain || (!is_common_word(words[i]) && occurs(words[i]))) echoed[i] = true;
    if (i >= 2 && occurs({words[i - 2].begin(), words[i].end()})) echoed[i - 2] = echoed[i - 1] = echoed[i] = true;
  }
  for (size_t i = 1; i < words.size(); ++i) echoed[i] = echoed[i] || (echoed[i - 1] && occurs(words[i]));
  for (size_t i = words.size(); i-- > 1;) echoed[i - 1] = echoed[i - 1] || (echoed[i] && occurs(words[i - 1]));

  std::string text;
  const char* from = kept.data();
  for (size_t i = 0; i < words.size(); ++i) {
    if (!echoed[i]) continue;
    if (i == 0 || !echoed[i - 1]) text.append(from, words[i].data()).append(kRedacted);
    from = words[i].data() + words[i].size();
  }
  return text.append(from, kept.data() + kept.size());
}

}  // namespace miser::base
