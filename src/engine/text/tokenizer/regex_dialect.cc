#include "engine/text/tokenizer/regex_dialect.h"

#include <algorithm>

namespace miser::text::tokenizer {
namespace {

// Unicode's White_Space. PCRE2's own \s also takes U+180E.
constexpr std::string_view kSpaces =
    R"(\t-\r\x20\x{85}\x{a0}\x{1680}\x{2000}-\x{200a}\x{2028}\x{2029}\x{202f}\x{205f}\x{3000})";
constexpr std::string_view kNonSpaces = R"(\x00-\x08\x0e-\x1f!-\x{84}\x{86}-\x{9f}\x{a1}-\x{167f}\x{1681}-\x{1fff})"
                                        R"(\x{200b}-\x{2027}\x{202a}-\x{202e}\x{2030}-\x{205e}\x{2060}-\x{2fff})"
                                        R"(\x{3001}-\x{10ffff})";
// Escaped letters that both engines read alike.
constexpr std::string_view kCommonEscapes = "ADZadefnrtxz";

bool is_letter(char c) { return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z'); }

Error unsupported(std::string_view construct) { return invalid("{} in a pattern is not supported", construct); }

// `rest` starts with a backslash and one more byte. Returns how much of it the escape takes.
Result<size_t> append_escape(std::string_view rest, bool in_class, std::string& out) {
  const char letter = rest[1];
  if (letter == 's' || letter == 'S') {
    const std::string_view members = letter == 's' ? kSpaces : kNonSpaces;
    out += in_class ? std::string(members) : fmt::format("[{}]", members);
    return 2;
  }
  if (letter == 'u') {
    out += fmt::format("\\x{{{}}}", rest.substr(2, 4));
    return std::min<size_t>(6, rest.size());
  }
  const size_t close = rest.find('}');
  if (rest.substr(2).starts_with('{') && close != std::string_view::npos &&
      (letter == 'p' || letter == 'P' || letter == 'x')) {
    const std::string_view name = rest.substr(3, close - 3);
    // Longer names than a category's are scripts, which PCRE2 would widen to their extensions.
    const bool script = letter != 'x' && name.size() > 2 && name[0] != '^';
    out += fmt::format("\\{}{{{}{}}}", letter, script ? "sc:" : "", name);
    return close + 1;
  }
  if (is_letter(letter) && kCommonEscapes.find(letter) == std::string_view::npos) return unsupported(rest.substr(0, 2));
  out += rest.substr(0, 2);
  return 2;
}

// The construct at the front of `rest` if it means something else to PCRE2, or else nothing.
std::string_view foreign_construct(std::string_view rest, bool in_class) {
  const auto first_of = [rest](std::initializer_list<std::string_view> constructs) {
    const auto* found = std::ranges::find_if(constructs, [rest](auto text) { return rest.starts_with(text); });
    return found == constructs.end() ? std::string_view() : *found;
  };
  return in_class ? first_of({"&&", "[^", "[:"}) : first_of({"}+", "{,", "(?m", "(?im", "(?x", "(*", "[]", "[^]"});
}

}  // namespace

Result<std::string> to_pcre(std::string_view pattern) {
  std::string out;
  int depth = 0;  // of character classes; an inner one joins its members to the outer
  while (!pattern.empty()) {
    if (const auto construct = foreign_construct(pattern, depth > 0); !construct.empty()) return unsupported(construct);
    size_t taken = 1;
    if (pattern[0] == '\\' && pattern.size() > 1) {
      MISER_ASSIGN(taken, append_escape(pattern, depth > 0, out));
    } else if (pattern[0] == '[') {
      if (depth++ == 0) out += '[';
    } else if (pattern[0] == ']' && depth > 0) {
      if (--depth == 0) out += ']';
    } else {
      out += pattern[0];
    }
    pattern.remove_prefix(taken);
  }
  return out;
}

}  // namespace miser::text::tokenizer
