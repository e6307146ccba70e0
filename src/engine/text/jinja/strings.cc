#include "engine/text/jinja/strings.h"

#include <algorithm>
#include <cstring>

#include "engine/text/jinja/failure.h"
#include "engine/text/jinja/print.h"
#include "engine/text/jinja/unicode.h"

namespace miser::text::jinja {
namespace {

// The bytes at one end of the text whose characters all pass `wanted(code, bytes)`.
template <class Predicate>
size_t run_bytes(std::string_view text, Side side, const Predicate& wanted) {
  size_t run = 0;
  while (run < text.size()) {
    const Character next = side == Side::left ? character_at(text, run) : character_before(text, text.size() - run);
    if (!wanted(next.code, text.substr(side == Side::left ? run : text.size() - run - next.bytes, next.bytes))) break;
    run += next.bytes;
  }
  return run;
}

Str take(const Str& text, size_t bytes, Side side) {
  return side == Side::left ? text.bytes(0, bytes) : text.bytes(text.size() - bytes);
}

Str drop(const Str& text, size_t bytes, Side side) {
  return side == Side::left ? text.bytes(bytes) : text.bytes(0, text.size() - bytes);
}

// Both kinds of splitting give their pieces in the order found, starting at `from`.
List split_at_spaces(const Str& text, int64_t most, Side from) {
  const auto in_word = [](char32_t code, std::string_view /*bytes*/) { return !is_space(code); };
  ListBuilder out;
  for (Str rest = strip(text, nullptr, from); !rest.empty(); --most) {
    const size_t word = most == 0 ? rest.size() : run_bytes(rest.view(), from, in_word);
    out.add(take(rest, word, from));
    rest = strip(drop(rest, word, from), nullptr, from);
  }
  return out.list();
}

List split_at(const Str& text, const Str& separator, int64_t most, Side from) {
  if (separator.empty()) fail("cannot split at an empty separator");
  ListBuilder out;
  Str rest = text;
  for (; most != 0; --most) {
    const size_t at =
        from == Side::left ? find(rest.view(), separator.view()) : find_last(rest.view(), separator.view());
    if (at == Str::npos) break;
    const size_t piece = from == Side::left ? at : rest.size() - at - separator.size();
    out.add(take(rest, piece, from));
    rest = drop(rest, piece + separator.size(), from);
  }
  out.add(rest);
  return out.list();
}

bool capital_follows(char32_t code, Casing casing) {
  if (casing == Casing::title) return !is_upper(code) && !is_lower(code);
  if (casing == Casing::jinja_title) return is_space(code) || std::u32string_view(U"-({[<").find(code) != Str::npos;
  return casing == Casing::upper;
}

}  // namespace

size_t find(std::string_view text, std::string_view part, size_t from) {
  if (from > text.size() || part.size() > text.size() - from) return Str::npos;
  // Unlike string_view::find, memmem is linear in the worst case.
  const void* hit = memmem(text.data() + from, text.size() - from, part.data(), part.size());
  const size_t at = hit != nullptr ? static_cast<const char*>(hit) - text.data() : Str::npos;
  spend_bytes(std::min(at, text.size()) - from + part.size());
  return at;
}

size_t find_last(std::string_view text, std::string_view part) {
  if (part.size() > text.size()) return Str::npos;
  if (part.empty()) return text.size();
  for (size_t end = text.size() - part.size() + 1; end > 0;) {
    const size_t at = text.rfind(part.front(), end - 1);
    spend_bytes(at == Str::npos ? end : end - at + part.size());
    if (at == Str::npos || text.substr(at, part.size()) == part) return at;
    end = at;
  }
  return Str::npos;
}

size_t clamped_offset(const Str& text, int64_t index) {
  const size_t offset = text.offset(index);
  if (offset != Str::npos) return offset;
  return index < 0 ? 0 : text.size();
}

Str strip(const Str& text, const Str* characters, Side side) {
  if (side == Side::both) return strip(strip(text, characters, Side::left), characters, Side::right);
  const auto stripped = [characters](char32_t code, std::string_view bytes) {
    return characters != nullptr ? find(characters->view(), bytes) != Str::npos : is_space(code);
  };
  return drop(text, run_bytes(text.view(), side, stripped), side);
}

List split(const Str& text, const Str* separator, int64_t most, Side from) {
  List found = separator != nullptr ? split_at(text, *separator, most, from) : split_at_spaces(text, most, from);
  if (from == Side::left) return found;
  ListBuilder out;
  for (size_t i = found.size(); i > 0; --i) out.add(found[i - 1]);
  return out.list();
}

List split_lines(const Str& text, bool keep_ends) {
  const auto in_line = [](char32_t code, std::string_view /*bytes*/) { return !is_line_break(code); };
  ListBuilder out;
  for (Str rest = text; !rest.empty();) {
    const std::string_view bytes = rest.view();
    const size_t end = run_bytes(bytes, Side::left, in_line);
    size_t next = end;
    if (end < bytes.size()) next += bytes.substr(end).starts_with("\r\n") ? 2 : character_at(bytes, end).bytes;
    out.add(rest.bytes(0, keep_ends ? next : end));
    rest = rest.bytes(next);
  }
  return out.list();
}

Str replace(const Str& text, const Str& old_part, const Str& new_part, int64_t most) {
  StrBuilder out;
  size_t done = 0;
  for (size_t from = 0; most != 0; --most) {
    const size_t at = find(text.view(), old_part.view(), from);
    if (at == Str::npos) break;
    out.add(text.bytes(done, at)).add(new_part);
    from = done = at + old_part.size();
    if (old_part.empty()) from += at < text.size() ? character_at(text.view(), at).bytes : 1;
  }
  return out.add(text.bytes(done)).str();
}

Str join(const Str& separator, const List& items) {
  StrBuilder out;
  for (size_t i = 0; i < items.size(); ++i) {
    if (i > 0) out.add(separator);
    out.add(to_str(items[i]));
  }
  return out.str();
}

Str change_case(const Str& text, Casing casing) {
  StrBuilder out;
  bool capital = casing != Casing::lower;
  for (size_t at = 0; at < text.size();) {
    const Character next = character_at(text.view(), at);
    out.add(capital ? upper_case(next.code) : lower_case(next.code), text.origin(at));
    capital = capital_follows(next.code, casing);
    at += next.bytes;
  }
  return out.str().as_markup(text.is_markup());
}

bool has_case(const Str& text, Casing casing) {
  bool found = false;
  const auto agrees = [&](char32_t code, std::string_view /*bytes*/) {
    found = found || is_upper(code) || is_lower(code);
    return casing == Casing::upper ? !is_lower(code) : !is_upper(code);
  };
  return run_bytes(text.view(), Side::left, agrees) == text.size() && found;
}

Str pad(const Str& text, int64_t width, const Str& fill, Side side) {
  if (fill.length() != 1) fail("the fill must be one character, not {}", quoted(fill));
  const int64_t missing = width - static_cast<int64_t>(text.length());
  if (missing <= 0) return text;
  int64_t before = side == Side::left ? missing : 0;
  if (side == Side::both) before = missing / 2 + (missing & width & 1);  // where str.center puts the odd one
  return StrBuilder().repeat(fill, before).add(text).repeat(fill, missing - before).str();
}

Str escape_html(const Str& text) {
  if (text.is_markup()) return text;
  return escape(text, "&<>'\"", false,
                [](char32_t code) -> std::string {
                  if (code == '&') return "&amp;";
                  if (code == '<') return "&lt;";
                  if (code == '>') return "&gt;";
                  if (code == '\'') return "&#39;";
                  return code == '"' ? "&#34;" : "";
                })
      .as_markup();
}

}  // namespace miser::text::jinja
