#pragma once

#include <string_view>

#include "engine/text/chat_template.h"
#include "engine/text/tokenizer.h"
#include "engine/weights/checkpoint.h"
#include "target.h"

// The properties that several targets share. An error is a broken one.
namespace miser::fuzz {

Status check_json(std::string_view text);  // by another reader than base's
Status check_marked(const text::MarkedText& marked);
Status check_tokenizer(const text::Tokenizer& tokenizer, std::string_view text);

// Reads the tensors, and the configuration of a decoder or an encoder. Taken if there are tensors or one of those.
Result<Verdict> probe_model(const weights::Checkpoint& checkpoint);

}  // namespace miser::fuzz
