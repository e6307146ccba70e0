#pragma once

#include <string>
#include <string_view>

#include "core/base/result.h"
#include "engine/text/tokenizer/pipeline.h"
#include "engine/weights/checkpoint.h"

namespace miser::text::tokenizer {

// The values of tokenizer.ggml.token_type, which are SentencePiece's.
enum TokenType : uint8_t { kNormal = 1, kUnknown, kControl, kUserDefined, kUnused, kByte };

// The full key for a name such as "tokens".
std::string ggml_key(std::string_view name);

// The tokenizer in a GGUF file's metadata.
Result<Pipeline> from_gguf(const weights::Checkpoint& checkpoint);
Result<Pipeline> from_gguf(const weights::GgufMetadata& gguf);

}  // namespace miser::text::tokenizer
