#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "core/base/result.h"
#include "engine/text/grammar/grammar.h"

namespace miser::fuzz {

// Writes a reply as a model would that follows `wish` wherever the masks allow, and else takes any token that they do.
// Nothing if it does not end soon. An error is a dead end, or a mask that disagrees with the grammar.
Result<std::optional<std::string>> walk(std::shared_ptr<const text::grammar::Grammar> grammar, std::string_view wish);

}  // namespace miser::fuzz
