#pragma once

#include "core/base/result.h"
#include "engine/text/tokenizer/pipeline.h"
#include "engine/weights/checkpoint.h"

namespace miser::text::tokenizer {

// The tokenizer in a GGUF file's metadata.
Result<Pipeline> from_gguf(const weights::Checkpoint& checkpoint);

}  // namespace miser::text::tokenizer
