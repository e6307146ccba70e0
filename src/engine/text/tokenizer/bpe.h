#pragma once

#include <memory>
#include <vector>

#include "engine/text/tokenizer/merges.h"
#include "engine/text/tokenizer/vocabulary.h"
#include "engine/text/tokenizer/word_model.h"

namespace miser::text::tokenizer {

struct BpeOptions {
  // A character outside the vocabulary becomes tokens such as <0xE2>, else the unknown token, else nothing.
  bool byte_fallback = false;
  TokenId unknown = kNoToken;
  bool fuse_unknown = false;   // one unknown token for a run of such characters
  bool ignore_merges = false;  // a word that is in the vocabulary is one token
};

// Byte-pair encoding, in n log n of a word's length. It never builds a token that `control` marks.
std::unique_ptr<WordModel> make_bpe(Vocabulary vocabulary, Merges merges, BpeOptions options,
                                    const std::vector<bool>& control);

}  // namespace miser::text::tokenizer
