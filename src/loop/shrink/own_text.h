#pragma once

#include "engine/model/model.h"
#include "engine/text/chat_template.h"
#include "loop/shrink/original.h"
#include "loop/shrink/workshop.h"

// Calibration text that the model writes itself. The same model and instruction set write the same text.
namespace miser::shrink {

// About `tokens` tokens of articles, code and answers, in twelve languages. Half are chats, if the model has a
// template.
Result<Samples> write_own_text(const Original& original, int64_t tokens, const Workshop& workshop);

// The prompts in pieces, the last of each followed by the model's reply. Takes prompts until there are `tokens` tokens.
Result<Samples> answer_prompts(const Original& original, Samples prompts, int64_t tokens, const Workshop& workshop);

}  // namespace miser::shrink
