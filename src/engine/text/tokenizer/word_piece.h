#pragma once

#include <memory>
#include <string>

#include "engine/text/tokenizer/vocabulary.h"
#include "engine/text/tokenizer/word_model.h"

namespace miser::text::tokenizer {

struct WordPieceOptions {
  std::string continuation = "##";  // before a piece that does not start its word
  int longest_word = 100;           // in characters; a longer one is unknown
};

// BERT's: the longest piece that fits, again and again. A word that gets stuck is unknown as a whole.
std::unique_ptr<const WordModel> make_word_piece(Vocabulary vocabulary, WordPieceOptions options, TokenId unknown);

}  // namespace miser::text::tokenizer
