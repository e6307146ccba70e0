#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "core/base/result.h"

namespace miser::text::tokenizer {

// SentencePiece's compiled normalisation: a double-array trie that leads to replacements.
class CharacterMap {
 public:
  static Result<CharacterMap> parse(std::string_view base64);

  // For the shortest start of the text that has one.
  std::optional<std::string_view> replacement(std::string_view text) const;

 private:
  uint32_t unit(size_t index) const { return index < units_.size() ? units_[index] : 0; }

  std::vector<uint32_t> units_;
  std::string replacements_;  // each ends with a zero
};

}  // namespace miser::text::tokenizer
