#pragma once

#include <string>
#include <string_view>

#include "core/base/json.h"

namespace miser::text::tokenizer {

// The tokenizer.json that an older BERT folder's vocab.txt and tokenizer_config.json stand for.
Result<std::string> bert_tokenizer_json(std::string_view vocab_txt, const Json& config);

}  // namespace miser::text::tokenizer
