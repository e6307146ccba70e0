#pragma once

#include <string>
#include <string_view>

#include "core/base/result.h"

namespace miser::text::tokenizer {

// Tokenizer files are written for Oniguruma. Rewrites what PCRE2 would read differently, or refuses it by name.
Result<std::string> to_pcre(std::string_view pattern);

}  // namespace miser::text::tokenizer
