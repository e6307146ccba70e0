#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace miser::text::tokenizer {

// NFD is {}, NFC {.composed}, NFKD {.compatible}, and NFKC both.
struct UnicodeForm {
  bool composed = false;
  bool compatible = false;
};

// Replaces `out`. `codes` is working space.
void to_form(UnicodeForm form, std::string_view text, std::vector<int32_t>& codes, std::string& out);

// Character by character, so a final sigma is not special. Replaces `out`.
void to_lowercase(std::string_view text, std::string& out);

}  // namespace miser::text::tokenizer
