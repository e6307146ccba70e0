#include "core/run/answer_text.h"

#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <cmath>
#include <cstdlib>
#include <memory>
#include <utility>

#include "core/base/words.h"
#include "core/run/pattern.h"

namespace miser::run {
namespace {

using Character = utf8proc_int32_t;
using Characters = std::vector<Character>;

constexpr Character kReplacementCharacter = 0xFFFD;

Characters decoded(std::string_view text) {
  Characters characters;
  while (!text.empty()) {
    Character character = 0;
    const auto size =
        utf8proc_iterate(reinterpret_cast<const utf8proc_uint8_t*>(text.data()), std::ssize(text), &character);
    characters.push_back(size > 0 ? character : kReplacementCharacter);
    text.remove_prefix(std::max<utf8proc_ssize_t>(size, 1));
  }
  return characters;
}

void append_character(std::string& text, Character character) {
  std::array<char, 4> bytes = {};
  text.append(bytes.data(), utf8proc_encode_char(character, reinterpret_cast<utf8proc_uint8_t*>(bytes.data())));
}

// Every script's digits lie in runs of ten, from its zero.
Character with_ascii_digit(Character character) {
  Character first = character;
  if (utf8proc_category(character) != UTF8PROC_CATEGORY_ND) return character;
  while (utf8proc_category(first - 1) == UTF8PROC_CATEGORY_ND) --first;
  return '0' + (character - first) % 10;
}

Characters folded(std::string_view text) {
  constexpr auto kFolding = static_cast<utf8proc_option_t>(UTF8PROC_STABLE | UTF8PROC_COMPOSE | UTF8PROC_COMPAT |
                                                           UTF8PROC_CASEFOLD | UTF8PROC_IGNORE);
  const std::string valid = valid_utf8(text);
  utf8proc_uint8_t* bytes = nullptr;
  const auto size =
      utf8proc_map(reinterpret_cast<const utf8proc_uint8_t*>(valid.data()), std::ssize(valid), &bytes, kFolding);
  const std::unique_ptr<void, void (*)(void*)> owner(bytes, std::free);
  MISER_CHECK(size >= 0);
  Characters characters = decoded({reinterpret_cast<const char*>(bytes), static_cast<size_t>(size)});
  std::ranges::transform(characters, characters.begin(), with_ascii_digit);
  return characters;
}

bool is_in(Character character, utf8proc_category_t first, utf8proc_category_t last) {
  const utf8proc_category_t category = utf8proc_category(character);
  return category >= first && category <= last;
}

// With the control characters.
bool is_blank(Character character) { return is_in(character, UTF8PROC_CATEGORY_ZS, UTF8PROC_CATEGORY_CC); }

bool is_punctuation(Character character) {
  return character < 0x80 ? std::ispunct(character) != 0 : is_in(character, UTF8PROC_CATEGORY_PC, UTF8PROC_CATEGORY_PO);
}

// Korean has spaces, but joins its particles to the word before.
bool is_word_by_itself(Character character) {
  constexpr std::array<std::pair<Character, Character>, 9> kBlocks = {{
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
char role_in_number(const Characters& text, size_t at) {
  const auto digit = [&](size_t place) { return place < text.size() && text[place] >= '0' && text[place] <= '9'; };
  if ((text[at] != '.' && text[at] != ',') || at == 0 || !digit(at - 1) || !digit(at + 1)) return 0;
  const bool of_three = digit(at + 3) && !digit(at + 4);
  const bool of_two = digit(at + 4) && text[at + 3] == ',';  // as in India
  return text[at] == ',' && digit(at + 2) && (of_three || of_two) ? ',' : '.';
}

// Not NFKC, which would find a 2 in "m²".
std::string with_ascii_numbers(std::string_view text) {
  std::string plain;
  for (Character character : decoded(text)) {
    if (character == U'−' || character == U'－') character = '-';
    if (character == U'．' || character == U'٫') character = '.';
    if (character == U'٬') character = ',';
    append_character(plain, with_ascii_digit(character));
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

// Not a number if it is too large.
double value_of_number(std::string_view spelling) {
  std::string plain(spelling);
  std::erase_if(plain, [](char c) { return std::string_view("0123456789.eE-/").find(c) == std::string_view::npos; });
  const size_t stroke = plain.find('/');
  const auto value = [](const std::string& digits) { return base::parse_number<double>(digits).value_or(NAN); };
  return value(plain.substr(0, stroke)) / (stroke == std::string::npos ? 1 : value(plain.substr(stroke + 1)));
}

}  // namespace

std::string_view without_reasoning(std::string_view reply) {
  constexpr std::array<std::pair<std::string_view, std::string_view>, 4> kTags = {{
      {"<think>", "</think>"},
      {"<thinking>", "</thinking>"},
      {"[THINK]", "[/THINK]"},
      {"<|channel|>analysis", "<|channel|>final<|message|>"},
  }};
  // Many chat templates put the opening tag in the prompt, so the closing one may come alone.
  for (const auto& [opening, closing] : kTags) {
    if (const size_t end = reply.rfind(closing); end != std::string_view::npos)
      reply.remove_prefix(end + closing.size());
    reply = reply.substr(0, reply.find(opening));
  }
  return base::trimmed(reply);
}

std::string valid_utf8(std::string_view text) {
  std::string valid;
  for (const Character character : decoded(text)) append_character(valid, character);
  return valid;
}

std::vector<std::string> words_of(std::string_view text, Reading reading) {
  const Characters characters = folded(text);
  std::vector<std::string> words;
  enum { nothing, accents, letters } last_takes = nothing;
  for (size_t i = 0; i < characters.size(); ++i) {
    const char role = reading.marks == Marks::spaces ? role_in_number(characters, i) : '\0';
    const Character character = role == '.' ? '.' : characters[i];
    const bool mark = role != '.' && is_punctuation(character);
    if (mark && (reading.marks == Marks::dropped || role == ',')) continue;
    if (is_blank(character) || (mark && reading.marks == Marks::spaces)) {
      last_takes = nothing;
      continue;
    }
    if (last_takes == nothing || !is_in(character, UTF8PROC_CATEGORY_MN, UTF8PROC_CATEGORY_ME)) {
      const bool alone = mark || is_word_by_itself(character);
      if (alone || last_takes != letters) words.emplace_back();
      last_takes = alone ? accents : letters;
    }
    append_character(words.back(), character);
  }
  if (!reading.articles)
    std::erase_if(words, [](const auto& word) { return word == "a" || word == "an" || word == "the"; });
  return words;
}

std::vector<double> numbers_in(std::string_view text) {
  static const Pattern pattern = *Pattern::compile(kNumberPattern, false);
  const std::string plain = with_ascii_numbers(text);
  std::vector<double> numbers;
  size_t at = 0;
  while (const auto found = *pattern.find(plain, at)) {
    numbers.push_back(value_of_number(*found));
    at = static_cast<size_t>(found->data() - plain.data()) + found->size();
  }
  return numbers;
}

}  // namespace miser::run
