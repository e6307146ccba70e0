#include "loop/report/plain_text.h"

#include <utf8proc.h>

#include <algorithm>

#include "core/base/words.h"

namespace miser::report {
namespace {

struct Character {
  int32_t code = -1;  // negative for a byte that is not UTF-8
  size_t bytes = 1;

  size_t width() const { return static_cast<size_t>(utf8proc_charwidth(code)); }
};

Character first_character(std::string_view text) {
  int32_t code = -1;
  const auto bytes = utf8proc_iterate(reinterpret_cast<const uint8_t*>(text.data()), std::ssize(text), &code);
  return bytes > 0 ? Character{code, static_cast<size_t>(bytes)} : Character{};
}

bool is_line_space(int32_t code) { return (code >= '\t' && code <= '\r') || code == 0x2028 || code == 0x2029; }

bool is_unsafe(int32_t code) {
  return code < ' ' || (code >= 0x7f && code <= 0x9f) || (code >= 0x202a && code <= 0x202e) ||
         (code >= 0x2066 && code <= 0x2069);
}

// The bytes of the longest prefix that fits.
size_t fitting_bytes(std::string_view text, size_t width) {
  size_t end = 0;
  while (end < text.size()) {
    const Character next = first_character(text.substr(end));
    if (next.width() > width) break;
    width -= next.width();
    end += next.bytes;
  }
  return end;
}

}  // namespace

std::string printable(std::string_view text) {
  std::string safe;
  while (!text.empty()) {
    const Character next = first_character(text);
    if (is_line_space(next.code)) {
      safe += ' ';
    } else {
      safe += is_unsafe(next.code) ? "\uFFFD" : text.substr(0, next.bytes);
    }
    text.remove_prefix(next.bytes);
  }
  return safe;
}

size_t width_of(std::string_view text) {
  size_t width = 0;
  while (!text.empty()) {
    const Character next = first_character(text);
    width += next.width();
    text.remove_prefix(next.bytes);
  }
  return width;
}

std::string clipped(std::string_view text, size_t width) {
  const std::string safe = printable(text);
  return fitting_bytes(safe, width) == safe.size() ? safe : safe.substr(0, fitting_bytes(safe, width - 1)) + "…";
}

std::vector<std::string> wrapped(std::string_view text, size_t width) {
  const std::string safe = printable(text);
  std::string_view rest = safe;
  std::vector<std::string> lines;
  do {
    size_t end = fitting_bytes(rest, width);
    if (const size_t space = rest.substr(0, end + 1).rfind(' ');
        end < rest.size() && space < rest.size() && space > 0) {
      end = space;
    }
    lines.emplace_back(rest.substr(0, end));
    rest = base::trimmed(rest.substr(end));
  } while (!rest.empty());
  return lines;
}

}  // namespace miser::report
