#pragma once

#include "core/base/json.h"
#include "core/base/result.h"
#include "engine/text/tokenizer/blueprint.h"

namespace miser::text::tokenizer {

// Reads a tokenizer.json's normalizer, pre_tokenizer, post_processor and decoder into `out`.
Status read_stages(const Json& root, Blueprint& out);

}  // namespace miser::text::tokenizer
