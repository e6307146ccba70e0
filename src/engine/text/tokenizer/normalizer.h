#pragma once

#include <string>
#include <variant>
#include <vector>

#include "core/base/result.h"
#include "engine/text/tokenizer/character_map.h"
#include "engine/text/tokenizer/passage.h"
#include "engine/text/tokenizer/regex.h"
#include "engine/text/tokenizer/unicode_forms.h"

namespace miser::text::tokenizer {

struct Lowercase {};

struct Prepend {
  std::string text;
};

struct Replace {
  Regex pattern;
  std::string content;
};

struct Strip {
  bool left = false;
  bool right = false;
};

struct BertCleaning {
  bool controls = true;    // drops them, and makes all white space plain
  bool ideographs = true;  // makes each a word
};

using Normalizer =
    std::vector<std::variant<UnicodeForm, Lowercase, Prepend, Replace, Strip, BertCleaning, CharacterMap>>;

// A new byte is trusted only if all those that it replaces were.
Status normalize(const Normalizer& normalizer, Passage& passage);

}  // namespace miser::text::tokenizer
