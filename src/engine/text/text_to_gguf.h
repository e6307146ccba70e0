#pragma once

#include <span>

#include "core/api/token.h"
#include "core/base/result.h"
#include "engine/weights/checkpoint.h"

namespace miser::text {

// Sets the keys for a folder's tokenizer and chat templates, with the vocabulary padded to `rows` tokens. Fails if GGUF
// cannot describe a tokenizer that gives the same tokens.
Status write_text_gguf(const weights::Checkpoint& folder, int rows, std::span<const api::TokenId> stop_tokens,
                       weights::GgufMetadata& out);

}  // namespace miser::text
