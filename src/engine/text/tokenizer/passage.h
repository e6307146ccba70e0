#pragma once

#include <string>

namespace miser::text::tokenizer {

// Whether a byte of text may be part of a control token.
inline constexpr char kTyped = 0;
inline constexpr char kTrusted = 1;

// A stretch of text between added tokens.
struct Passage {
  std::string text;
  std::string trust;     // kTyped or kTrusted for each byte
  bool at_start = true;  // nothing of the input comes before it, not even something that was removed
};

}  // namespace miser::text::tokenizer
