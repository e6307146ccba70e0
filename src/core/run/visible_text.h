#pragma once

#include <utf8proc.h>

#include <cstddef>
#include <string_view>

#include "core/base/utf8.h"

namespace miser::run {

// The place of the first character from `at` on that a reader can see, or the text's size. Spaces of any width,
// controls and the characters that Unicode has a display ignore are not seen.
inline size_t first_visible(std::string_view text, size_t at) {
  while (at < text.size()) {
    const base::Character next = base::character_at(text, at);
    const utf8proc_property_t& traits = *utf8proc_get_property(next.code_or_replacement());
    const bool is_unseen = traits.category >= UTF8PROC_CATEGORY_ZS && traits.category <= UTF8PROC_CATEGORY_CF;
    if (!is_unseen && traits.ignorable == 0) return at;
    at += next.length;
  }
  return text.size();
}

}  // namespace miser::run
