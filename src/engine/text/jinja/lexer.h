#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace miser::text::jinja {

struct Token {
  enum class Kind : char { text, print_begin, print_end, tag_begin, tag_end, name, symbol, string, integer, real, end };

  Kind kind = Kind::end;
  std::string text;  // of a string, with its escapes resolved; of a number, without underscores
  int line = 0;
};

// Drops comments, and the white space that trim_blocks, lstrip_blocks and "-" remove. The last token is `end`.
std::vector<Token> lex(std::string_view source);

}  // namespace miser::text::jinja
