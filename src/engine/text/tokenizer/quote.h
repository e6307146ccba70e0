#pragma once

#include <string>
#include <string_view>

namespace miser::text::tokenizer {

// A name or a token from a file, quoted and shortened for an error message.
std::string quote(std::string_view text);

}  // namespace miser::text::tokenizer
