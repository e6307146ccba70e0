#pragma once

#include <memory>
#include <vector>

#include "engine/text/tokenizer/vocabulary.h"
#include "engine/text/tokenizer/word_model.h"

namespace miser::text::tokenizer {

// SentencePiece's: the division of a word whose scores add up highest. Unknown characters in a row are one token.
// `scores` and `control` are by id; no control token is ever part of a word.
std::unique_ptr<const WordModel> make_unigram(Vocabulary vocabulary, std::vector<double> scores, TokenId unknown,
                                              std::vector<bool> control);

}  // namespace miser::text::tokenizer
