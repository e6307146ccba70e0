#pragma once

#include <array>
#include <span>
#include <string_view>

#include "core/base/result.h"

namespace miser::text::tokenizer {

// A GGUF file only names its pre-tokenizer. This is what the family's own tokenizer.json holds.
struct GgufFamily {
  std::array<std::string_view, 4> names;     // values of tokenizer.ggml.pre
  std::array<std::string_view, 2> patterns;  // each splits what the one before left
  bool nfc = false;
  bool ignore_merges = false;
  bool adds_bos = false;  // unless the file says otherwise
};

std::span<const GgufFamily> gguf_families();
Result<GgufFamily> gguf_family(std::string_view name);

}  // namespace miser::text::tokenizer
