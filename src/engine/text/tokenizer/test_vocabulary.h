#pragma once

#include <string>
#include <string_view>

#include "engine/text/tokenizer.h"

// For tests: a SentencePiece-style tokenizer in which ids 0 to 255 are the bytes.
namespace miser::text::testing {

enum : api::TokenId { kMark = 256, kA, kB, kAb, kMarkAb, kLess, kS, kMore, kLessS, kBos, kEos, kThink, kSize };

inline Tokenizer small_tokenizer(std::string_view config_json = R"({"bos_token": "<s>", "eos_token": "</s>"})") {
  std::string bytes;
  for (int byte = 0; byte < 256; ++byte) bytes += fmt::format(R"("<0x{:02X}>": {},)", byte, byte);
  return *Tokenizer::parse(R"({"model": {"type": "BPE", "byte_fallback": true, "vocab": {)" + bytes + R"(
      "▁": 256, "a": 257, "b": 258, "ab": 259, "▁ab": 260, "<": 261, "s": 262, ">": 263, "<s": 264, "<s>": 265},
      "merges": ["a b", ["▁", "ab"], "< s", "<s >"]},
    "added_tokens": [{"id": 265, "content": "<s>", "special": true}, {"id": 266, "content": "</s>", "special": true},
                     {"id": 267, "content": "<think>", "normalized": false}],
    "normalizer": {"type": "NFKC"},
    "pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": false},
    "post_processor": {"type": "TemplateProcessing", "special_tokens": {"<s>": {"ids": [265]}},
                       "single": [{"SpecialToken": {"id": "<s>"}}, {"Sequence": {"id": "A"}}]},
    "decoder": {"type": "Sequence", "decoders": [
      {"type": "Replace", "pattern": {"String": "▁"}, "content": " "}, {"type": "ByteFallback"}, {"type": "Fuse"},
      {"type": "Strip", "content": " ", "start": 1, "stop": 0}]}})",
                           config_json);
}

}  // namespace miser::text::testing
