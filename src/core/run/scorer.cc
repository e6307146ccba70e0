#include "core/run/scorer.h"

#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <cmath>
#include <cstdlib>
#include <iterator>
#include <memory>
#include <utility>

#include "core/base/json.h"
#include "core/base/reasoning_tags.h"
#include "core/base/regex.h"
#include "core/base/utf8.h"
#include "core/base/words.h"
#include "core/run/visible_text.h"

namespace miser::run {
namespace {

using CodePoint = utf8proc_int32_t;
using CodePoints = std::vector<CodePoint>;

CodePoints decoded(std::string_view text) {
  CodePoints characters;
  for (size_t at = 0; at < text.size();) {
    const base::Character next = base::character_at(text, at);
    characters.push_back(next.code_or_replacement());
    at += next.length;
  }
  return characters;
}

// Every script's digits lie in runs of ten, from its zero.
CodePoint with_ascii_digit(CodePoint character) {
  CodePoint first = character;
  if (utf8proc_category(character) != UTF8PROC_CATEGORY_ND) return character;
  while (utf8proc_category(first - 1) == UTF8PROC_CATEGORY_ND) --first;
  return '0' + (character - first) % 10;
}

CodePoints folded(std::string_view text) {
  constexpr auto kFolding = static_cast<utf8proc_option_t>(UTF8PROC_STABLE | UTF8PROC_COMPOSE | UTF8PROC_COMPAT |
                                                           UTF8PROC_CASEFOLD | UTF8PROC_IGNORE);
  const std::string valid = valid_utf8(text);
  utf8proc_uint8_t* bytes = nullptr;
  const auto size =
      utf8proc_map(reinterpret_cast<const utf8proc_uint8_t*>(valid.data()), std::ssize(valid), &bytes, kFolding);
  const std::unique_ptr<void, void (*)(void*)> owner(bytes, std::free);
  MISER_CHECK(size >= 0);
  CodePoints characters = decoded({reinterpret_cast<const char*>(bytes), static_cast<size_t>(size)});
  std::ranges::transform(characters, characters.begin(), with_ascii_digit);
  return characters;
}

bool is_in(CodePoint character, utf8proc_category_t first, utf8proc_category_t last) {
  const utf8proc_category_t category = utf8proc_category(character);
  return category >= first && category <= last;
}

// Control characters also count as blank.
bool is_blank(CodePoint character) { return is_in(character, UTF8PROC_CATEGORY_ZS, UTF8PROC_CATEGORY_CC); }

bool is_punctuation(CodePoint character) {
  return character < 0x80 ? std::ispunct(character) != 0 : is_in(character, UTF8PROC_CATEGORY_PC, UTF8PROC_CATEGORY_PO);
}

// Korean has spaces, but joins its particles to the word before.
bool is_word_by_itself(CodePoint character) {
  constexpr std::array<std::pair<CodePoint, CodePoint>, 9> kBlocks = {{
      {0x0E00, 0x0FFF},    // Thai, Lao, Tibetan
      {0x1000, 0x109F},    // Myanmar
      {0x1780, 0x17FF},    // Khmer
      {0x3005, 0x3007},    // 々, 〆, 〇
      {0x3040, 0x30FF},    // kana
      {0x3400, 0x9FFF},    // Han
      {0xAC00, 0xD7AF},    // Hangul
      {0xF900, 0xFAFF},    // Han
      {0x20000, 0x3FFFF},  // Han
  }};
  return std::ranges::any_of(kBlocks,
                             [&](auto block) { return character >= block.first && character <= block.second; });
}

// What the character at `at` is to a number: a decimal mark is '.', one between groups of digits is ',', any other 0.
char role_in_number(const CodePoints& text, size_t at) {
  const auto digit = [&](size_t place) { return place < text.size() && text[place] >= '0' && text[place] <= '9'; };
  if ((text[at] != '.' && text[at] != ',') || at == 0 || !digit(at - 1) || !digit(at + 1)) return 0;
  const bool of_three = digit(at + 3) && !digit(at + 4);
  const bool of_two = digit(at + 4) && text[at + 3] == ',';  // as in India
  return text[at] == ',' && digit(at + 2) && (of_three || of_two) ? ',' : '.';
}

// Makes digits, signs and decimal marks ASCII. NFKC is not used, because it would find a 2 in "m²".
std::string with_ascii_numbers(std::string_view text) {
  std::string plain;
  for (CodePoint character : decoded(text)) {
    if (character == U'−' || character == U'－') character = '-';
    if (character == U'．' || character == U'٫') character = '.';
    if (character == U'٬') character = ',';
    base::append_character(plain, with_ascii_digit(character));
  }
  return plain;
}

// A hyphen after a word or a number is no sign. LaTeX groups digits with {,} and typography with a fixed space.
constexpr std::string_view kNumberPattern = R"((?x)
  (?: (?<![A-Za-z0-9)]) - \\? \p{Sc}? )?
  (?: [1-9][0-9]? (?: ,[0-9]{2} ){1,9} ,[0-9]{3} (?![0-9])
    | [1-9][0-9]{0,2} (?: (?: , | \{,\} | [\x{A0}\x{2009}\x{202F}] ) [0-9]{3} (?![0-9]) ){1,99}
    | [0-9]++
    | (?<![\w.]) (?=\.[0-9]) )
  (?: \.[0-9]++ )? (?: [eE][-+]?[0-9]++ | /[1-9][0-9]*+ )?)";

// Gives NaN if the number is too large.
double value_of_number(std::string_view spelling) {
  std::string plain(spelling);
  std::erase_if(plain, [](char c) { return std::string_view("0123456789.eE-/").find(c) == std::string_view::npos; });
  const size_t stroke = plain.find('/');
  const auto value = [](const std::string& digits) { return base::parse_number<double>(digits).value_or(NAN); };
  return value(plain.substr(0, stroke)) / (stroke == std::string::npos ? 1 : value(plain.substr(stroke + 1)));
}

using Words = std::vector<std::string>;

constexpr std::string_view kFinalAnswerMark = "####";  // GSM8K's, after the worked solution
constexpr size_t kLongestQuotedAnswer = 8;             // words; a longer one is seldom given word for word
constexpr double kNumberTolerance = 1e-12;

double f1_of(Words expected, Words given) {
  std::ranges::sort(expected);
  std::ranges::sort(given);
  Words shared;
  std::ranges::set_intersection(expected, given, std::back_inserter(shared));
  return 2 * static_cast<double>(shared.size()) / static_cast<double>(expected.size() + given.size());
}

// Normalising drops articles and punctuation, but not from an answer such as "A" or "+", which would become empty and
// match any reply.
double score_words(Scorer scorer, std::string_view answer, std::string_view reply) {
  const Marks marks = scorer == Scorer::contains ? Marks::spaces : Marks::dropped;
  for (const WordOptions options : {WordOptions{marks}, WordOptions{marks, true}, WordOptions{Marks::words, true}}) {
    const Words expected = words_of(answer, options);
    if (expected.empty()) continue;
    const Words given = words_of(reply, options);
    if (scorer == Scorer::f1) return f1_of(expected, given);
    return (scorer == Scorer::exact ? expected == given : !std::ranges::search(given, expected).empty()) ? 1 : 0;
  }
  return 0;
}

bool is_choice_letter(char c) { return c >= 'A' && c <= 'J'; }

// The letter that a reply picks: the first that stands alone after its last "answer", or else the first of all.
char chosen_letter(std::string_view reply) {
  const auto is_letter = [&](size_t at) {
    return at < reply.size() && std::isalnum(static_cast<unsigned char>(reply[at])) != 0;
  };
  const auto first_from = [&](size_t from, bool any_case) {
    for (size_t at = from; at < reply.size(); ++at) {
      const char letter = any_case ? static_cast<char>(std::toupper(static_cast<unsigned char>(reply[at]))) : reply[at];
      const std::string_view rest = reply.substr(at + 1);
      const bool is_joined = is_letter(at - 1) || is_letter(at + 1) ||
                             (at > 0 && reply[at - 1] == '\'' && is_letter(at - 2)) ||
                             ((rest.starts_with('\'') || rest.starts_with('.')) && is_letter(at + 2));
      // "A cat" and "I think" pick nothing, but "A is right" does.
      const bool is_word = (letter == 'A' || letter == 'I') && rest.starts_with(' ') && is_letter(at + 2) &&
                           !rest.starts_with(" is ") && !rest.starts_with(" because ");
      if (is_choice_letter(letter) && !is_joined && !is_word) return letter;
    }
    return '\0';
  };
  for (const bool any_case : {false, true}) {
    for (const size_t from : {base::lower_case(reply).rfind("answer"), size_t{0}}) {
      if (const char letter = first_from(from, any_case)) return letter;
    }
  }
  return '\0';
}

std::string_view final_part(std::string_view answer) {
  const size_t mark = answer.rfind(kFinalAnswerMark);
  return mark == std::string_view::npos ? answer : answer.substr(mark + kFinalAnswerMark.size());
}

std::optional<double> expected_number(std::string_view answer) {
  const std::vector<double> numbers = numbers_in(final_part(answer));
  return numbers.size() == 1 && std::isfinite(numbers[0]) ? std::optional(numbers[0]) : std::nullopt;
}

bool ends_with_number(std::string_view answer, std::string_view reply) {
  const std::optional<double> expected = expected_number(answer);
  const std::vector<double> given = numbers_in(reply);
  return expected && !given.empty() && std::abs(given.back() - *expected) <= kNumberTolerance * std::abs(*expected);
}

// Parses into a form that ignores the order of keys.
std::optional<nlohmann::json> json_value(std::string_view text) {
  const Result<Json> parsed = base::parse_json(text);
  if (!parsed.ok()) return std::nullopt;
  return std::optional<nlohmann::json>(std::in_place, *parsed);
}

Result<base::Regex> compile_answer(std::string_view answer) {
  size_t at = 0;
  Result<base::Regex> pattern = base::Regex::compile(answer, {.timed = true}, &at);
  if (!pattern.ok()) return invalid("{} at byte {}", pattern.error().message, at);
  return pattern;
}

Result<double> score_one(Scorer scorer, const std::string& answer, std::string_view reply) {
  if (scorer == Scorer::number) return ends_with_number(answer, reply) ? 1.0 : 0.0;
  if (scorer == Scorer::json) return json_value(answer) == json_value(reply) ? 1.0 : 0.0;
  if (const std::string_view letter = base::trimmed(answer);
      scorer == Scorer::contains && letter.size() == 1 && is_choice_letter(letter[0]))
    return chosen_letter(reply) == letter[0] ? 1.0 : 0.0;
  if (scorer != Scorer::regex) return score_words(scorer, answer, reply);
  MISER_ASSIGN(const base::Regex pattern, compile_answer(answer));
  const std::string text = valid_utf8(reply);
  const auto found = base::RegexMatcher().find(pattern, text);
  if (!found.ok()) return invalid("the pattern {} takes too long: {}", base::excerpt(answer), found.error().message);
  return *found ? 1.0 : 0.0;
}

// Many chat templates put the opening tag in the prompt, so the closing one may come alone.
size_t unopened_reasoning_end(std::string_view reply) {
  for (const base::ReasoningTags& tags : base::kReasoningTags) {
    const size_t end = reply.find(tags.close);
    if (end != std::string_view::npos && reply.find(tags.open) > end) return end + tags.close.size();
  }
  return 0;
}

}  // namespace

std::string_view without_reasoning(std::string_view reply) {
  reply.remove_prefix(reasoning_end(reply));
  for (const auto& [opening, closing, only_leading] : base::kReasoningTags) {
    if (only_leading) continue;
    if (const size_t end = reply.rfind(closing); end != std::string_view::npos)
      reply.remove_prefix(end + closing.size());
    reply = reply.substr(0, reply.find(opening));
  }
  return base::trimmed(reply);
}

size_t reasoning_end(std::string_view reply) {
  for (size_t end = unopened_reasoning_end(reply);;) {
    const std::string_view rest = reply.substr(first_visible(reply, end));
    const auto opens = [rest](const base::ReasoningTags& tags) { return rest.starts_with(tags.open); };
    const auto* const tags = std::ranges::find_if(base::kReasoningTags, opens);
    if (tags == base::kReasoningTags.end()) return end;
    const size_t close = reply.find(tags->close, end);
    if (close == std::string_view::npos) return reply.size();
    end = close + tags->close.size();
  }
}

std::string valid_utf8(std::string_view text) {
  std::string valid;
  for (const CodePoint character : decoded(text)) base::append_character(valid, character);
  return valid;
}

std::vector<std::string> words_of(std::string_view text, WordOptions options) {
  const CodePoints characters = folded(text);
  std::vector<std::string> words;
  enum { nothing, accents, letters } last_takes = nothing;
  for (size_t i = 0; i < characters.size(); ++i) {
    const char role = options.marks == Marks::spaces ? role_in_number(characters, i) : '\0';
    const CodePoint character = role == '.' ? '.' : characters[i];
    const bool mark = role != '.' && is_punctuation(character);
    if (mark && (options.marks == Marks::dropped || role == ',')) continue;
    if (is_blank(character) || (mark && options.marks == Marks::spaces)) {
      last_takes = nothing;
      continue;
    }
    if (last_takes == nothing || !is_in(character, UTF8PROC_CATEGORY_MN, UTF8PROC_CATEGORY_ME)) {
      const bool alone = mark || is_word_by_itself(character);
      if (alone || last_takes != letters) words.emplace_back();
      last_takes = alone ? accents : letters;
    }
    base::append_character(words.back(), character);
  }
  if (!options.articles)
    std::erase_if(words, [](const auto& word) { return word == "a" || word == "an" || word == "the"; });
  return words;
}

std::vector<double> numbers_in(std::string_view text) {
  static const base::Regex pattern = *base::Regex::compile(kNumberPattern);
  const std::string plain = with_ascii_numbers(text);
  base::RegexMatcher matcher;
  std::vector<double> numbers;
  for (auto found = *matcher.find(pattern, plain, 0); found; found = *matcher.find(pattern, plain, found->end))
    numbers.push_back(value_of_number(found->in(plain)));
  return numbers;
}

std::string_view name(Scorer scorer) {
  constexpr std::array<std::string_view, kScorers.size()> kNames = {"exact",  "contains", "f1",
                                                                    "number", "regex",    "json"};
  return kNames[static_cast<size_t>(scorer)];
}

std::optional<Scorer> scorer_named(std::string_view text) {
  const auto found = std::ranges::find(kScorers, text, [](Scorer scorer) { return name(scorer); });
  return found == kScorers.end() ? std::nullopt : std::optional(*found);
}

Status check_answer(Scorer scorer, const std::string& answer) {
  const auto is = [&](std::string_view what) { return invalid("the answer {} is {}", base::excerpt(answer), what); };
  if (answer.size() > kMaxScoredBytes) return is("longer than " + base::format_bytes(kMaxScoredBytes));
  if (scorer == Scorer::number && !expected_number(answer)) return is("not one number, such as -1234.5");
  if (scorer == Scorer::json && !json_value(answer)) return is("not JSON");
  if (scorer != Scorer::regex) return {};
  const Result<base::Regex> pattern = compile_answer(answer);
  return pattern.ok() ? Status() : is("no regular expression: " + pattern.error().message);
}

Scorer fitting_scorer(std::span<const std::string_view> answers) {
  static const base::Regex letter = *base::Regex::compile(R"((?!(?<=\d)[eE][-+]?\d)\p{L})");
  const auto is_number = [](std::string_view answer) {
    const std::string text = valid_utf8(final_part(answer));
    return !*base::RegexMatcher().find(letter, text) && expected_number(answer);
  };
  const auto is_object = [](std::string_view answer) { return answer.starts_with('{') && json_value(answer); };
  const auto is_long = [](std::string_view answer) { return words_of(answer).size() > kLongestQuotedAnswer; };
  if (std::ranges::all_of(answers, is_number)) return Scorer::number;
  if (std::ranges::all_of(answers, is_object)) return Scorer::json;
  return 2 * std::ranges::count_if(answers, is_long) > std::ssize(answers) ? Scorer::f1 : Scorer::contains;
}

Result<double> score(Scorer scorer, std::span<const std::string> answers, std::string_view reply) {
  reply = without_reasoning(reply);
  if (reply.size() > kMaxScoredBytes)
    return invalid("the reply is longer than {}", base::format_bytes(kMaxScoredBytes));
  if (scorer == Scorer::json && answers.empty()) return json_value(reply) ? 1.0 : 0.0;
  double best = 0;
  for (const std::string& answer : answers) {
    MISER_ASSIGN(const double each, score_one(scorer, answer, reply));
    best = std::max(best, each);
  }
  return best;
}

}  // namespace miser::run
