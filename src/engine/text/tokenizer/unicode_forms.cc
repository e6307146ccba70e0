#include "engine/text/tokenizer/unicode_forms.h"

#include <utf8proc.h>

#include <algorithm>
#include <array>

#include "core/base/check.h"
#include "engine/text/tokenizer/characters.h"

namespace miser::text::tokenizer {
namespace {

constexpr int kLongestDecomposition = 18;  // of U+FDFA
// Combines with nothing, but utf8proc's composition swallows it after a Hangul syllable.
constexpr int32_t kHangulOYae = 0x11A7;
constexpr int32_t kCapitalIWithDot = 0x130;  // the one character whose lower case is two

int combining_class(int32_t code) { return utf8proc_get_property(code)->combining_class; }
bool is_starter(int32_t code) { return combining_class(code) == 0; }

// utf8proc's own ordering swaps neighbours, which takes quadratic time on a long run of marks.
void order_marks(std::vector<int32_t>& codes) {
  for (auto run = codes.begin(); run != codes.end();) {
    run = std::find_if_not(run, codes.end(), is_starter);
    const auto end = std::find_if(run, codes.end(), is_starter);
    if (end - run > 1) std::ranges::stable_sort(run, end, {}, combining_class);
    run = end;
  }
}

}  // namespace

void to_form(UnicodeForm form, std::string_view text, std::vector<int32_t>& codes, std::string& out) {
  const auto decompose = static_cast<utf8proc_option_t>(UTF8PROC_DECOMPOSE | (form.compatible ? UTF8PROC_COMPAT : 0));
  const auto compose = static_cast<utf8proc_option_t>(UTF8PROC_COMPOSE | UTF8PROC_STABLE);

  codes.clear();
  std::array<int32_t, kLongestDecomposition> parts = {};
  for (size_t at = 0; at < text.size();) {
    const Character next = character_at(text, at);
    const auto count = utf8proc_decompose_char(next.code, parts.data(), kLongestDecomposition, decompose, nullptr);
    MISER_CHECK(count >= 0 && count <= kLongestDecomposition);
    codes.insert(codes.end(), parts.begin(), parts.begin() + count);
    at += next.length;
  }
  order_marks(codes);

  out.clear();
  for (auto begin = codes.begin(); begin != codes.end();) {
    const auto end = std::find(begin + 1, codes.end(), kHangulOYae);
    const auto count = form.composed ? utf8proc_normalize_utf32(&*begin, end - begin, compose) : end - begin;
    std::for_each_n(begin, count, [&out](int32_t code) { append_character(code, out); });
    begin = end;
  }
}

void to_lowercase(std::string_view text, std::string& out) {
  out.clear();
  for (size_t at = 0; at < text.size();) {
    const Character next = character_at(text, at);
    append_character(utf8proc_tolower(next.code), out);
    if (next.code == kCapitalIWithDot) out += "\u0307";
    at += next.length;
  }
}

}  // namespace miser::text::tokenizer
