#pragma once

#include <vector>

#include "core/api/token.h"
#include "engine/text/tokenizer/pre_tokenizer.h"

namespace miser::text::tokenizer {

// The algorithm that cuts words into tokens. Any thread may use it.
class WordModel {
 public:
  virtual ~WordModel() = default;

  virtual void append_tokens(const Words& words, std::vector<api::TokenId>& out) const = 0;
};

}  // namespace miser::text::tokenizer
