#pragma once

#include <cstddef>
#include <span>

#include "core/api/token.h"

namespace miser::schedule {

inline constexpr int kLongestMatch = 16;

// A place in a corpus that the end of a sequence has been before.
struct Match {
  int length = 0;          // of the common suffix, up to kLongestMatch; 0 if not even the last token occurs
  size_t next = 0;         // where the corpus goes on
  bool contested = false;  // an equally long match goes on differently
};

// Of equally long matches, short ones vote on the next token. Among long ones it takes the first from `cursor` on,
// since a copy goes forwards. A plain scan needs no index, and takes microseconds where a step takes milliseconds.
// Negative tokens in the corpus separate texts.
Match find_match(std::span<const api::TokenId> corpus, std::span<const api::TokenId> sequence, size_t cursor);

}  // namespace miser::schedule
