#pragma once

#include <string_view>

#include "engine/text/reply/reply_parser.h"

namespace miser::fuzz {

// Three digits choose the format of calls, the reasoning, and whether text may come before calls. It has no tools yet.
text::ReplyOutline outline_named(std::string_view digits);

}  // namespace miser::fuzz
