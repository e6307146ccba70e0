#pragma once

#include <string>
#include <string_view>

#include "core/base/json.h"

// JSON written straight into a buffer, for the path that every token takes.
namespace miser::wire {

using base::append_string;

// Appends the shortest digits that read back as the same float. JSON has no infinity, so it is held between OpenAI's
// floor, -9999, and 9999.
void append_logprob(std::string& out, float logprob);

// Adds the comma that a further item of a list needs, and returns `list`, which holds no brackets.
inline std::string& next_item(std::string& list) { return list.empty() ? list : list += ','; }

bool is_utf8(std::string_view bytes);

}  // namespace miser::wire
