#pragma once

#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "core/base/result.h"
#include "engine/text/tokenizer/regex.h"

namespace miser::text::tokenizer {

inline constexpr std::string_view kGpt2Pattern =
    R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";
inline constexpr std::string_view kDigitPattern = R"(\p{N})";

// The pieces of a text across which no token reaches.
struct Words {
  std::string text;
  std::vector<Span> spans;  // in order; none is empty
  bool at_start = true;     // `text` is the start of the input
};

// Cuts each word where a pattern matches.
struct Split {
  enum class Matches { removed, isolated, merged_with_previous, merged_with_next, contiguous };

  Regex pattern;
  Matches matches = Matches::isolated;
  bool invert = false;
};

// Writes spaces as `mark`, and puts one before words that start with none.
struct MarkSpaces {
  enum class Prefix { never, first, always };

  std::string mark;
  Prefix prefix = Prefix::always;
};

// Rewrites each word in the alphabet of byte_level.h.
struct SpellBytes {};

using PreTokenizer = std::vector<std::variant<Split, MarkSpaces, SpellBytes>>;

// `text` is not empty.
Result<Words> pre_tokenize(const PreTokenizer& pre_tokenizer, std::string_view text, bool at_start);

}  // namespace miser::text::tokenizer
