#pragma once

#include "engine/text/tokenizer.h"

namespace miser::fuzz {

// Has no normalizer, and a token for every byte. Its other tokens span the parts of JSON. The last one is a stop token.
const text::Tokenizer& lossless_tokenizer();

}  // namespace miser::fuzz
