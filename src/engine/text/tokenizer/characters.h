#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

// Code points of text that is known to be valid UTF-8.
namespace miser::text::tokenizer {

// SentencePiece's spelling of a space.
inline constexpr std::string_view kSpaceMark = "\u2581";

struct Character {
  int32_t code = 0;
  size_t length = 1;  // in bytes
};

inline Character character_at(std::string_view text, size_t at) {
  const auto lead = static_cast<uint8_t>(text[at]);
  if (lead < 0x80) return {lead, 1};
  const size_t length = lead < 0xE0 ? 2 : lead < 0xF0 ? 3 : 4;
  int32_t code = lead & (0x7F >> length);
  for (size_t i = 1; i < length; ++i) code = (code << 6) | (text[at + i] & 0x3F);
  return {code, length};
}

inline Character character_before(std::string_view text, size_t end) {
  size_t at = end - 1;
  while ((text[at] & 0xC0) == 0x80) --at;
  return character_at(text, at);
}

void append_character(int32_t code, std::string& out);

// Unicode's White_Space at either end of a text, in bytes.
size_t leading_space(std::string_view text);
size_t trailing_space(std::string_view text);

// \w as Unicode's report on regular expressions defines it.
bool is_word_character(int32_t code);

}  // namespace miser::text::tokenizer
