#pragma once

#include <string>
#include <string_view>

#include "engine/text/jinja/value.h"

namespace miser::text::jinja {

// Python's str() and repr().
Str to_str(const Value& value);
Str to_repr(const Value& value);

// The start of a string, quoted, for an error message.
std::string quoted(const Str& text);

// Asks `spell` about each control character, each one of `special` and, if `beyond_ascii`, each one from U+007F up.
// The answer replaces the character and takes its origin; an empty answer leaves it be.
Str escape(const Str& text, std::string_view special, bool beyond_ascii, std::string (*spell)(char32_t code));

}  // namespace miser::text::jinja
