#pragma once

#include <string>

#include "core/base/result.h"
#include "engine/text/tokenizer/blueprint.h"

namespace miser::text::tokenizer {

// Reads the megabytes of a tokenizer.json, its vocabulary and merges, into `out`. Returns the rest as JSON text.
Result<std::string> read_tables(std::string tokenizer_json, Blueprint& out);

}  // namespace miser::text::tokenizer
