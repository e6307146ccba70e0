#pragma once

#include "core/base/json.h"
#include "core/base/result.h"
#include "engine/text/tokenizer/blueprint.h"

namespace miser::text::tokenizer {

// The added_tokens of a tokenizer.json. `out` already has its vocabulary.
Status read_added_tokens(const Json& root, Blueprint& out);

// The tokens that a tokenizer_config.json adds or changes, and its BOS and EOS.
Status read_config_tokens(const Json& config, Blueprint& out);

}  // namespace miser::text::tokenizer
