#pragma once

#include <cstddef>
#include <string>
#include <string_view>

#include "core/base/result.h"

namespace miser::text {

inline constexpr std::string_view kReplacementCharacter = "\xEF\xBF\xBD";

// The error gives the offset of the first bad byte.
Status check_utf8(std::string_view bytes);

// Appends `bytes` with one U+FFFD for each maximal ill-formed part (Unicode 3.9, as Python's errors="replace").
// A last character that more bytes could complete is left out; returns its length.
size_t append_repaired(std::string_view bytes, std::string& out);

}  // namespace miser::text
