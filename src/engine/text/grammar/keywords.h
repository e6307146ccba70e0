#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "engine/text/grammar/subschema.h"

namespace miser::text::grammar {

// Enters a keyword in the subschema. If it cannot be enforced, returns why, to be read on from its path.
std::optional<std::string> enter_keyword(std::string_view name, const Json& value, Subschema& schema);

}  // namespace miser::text::grammar
