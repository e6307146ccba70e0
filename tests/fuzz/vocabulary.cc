#include "vocabulary.h"

#include "core/base/json.h"

namespace miser::fuzz {
namespace {

text::Tokenizer make_lossless() {
  constexpr std::pair<const char*, const char*> kMerges[] = {{"a", "b"},  {"ab", "a"}, {" ", "a"},   {"\"", ":"},
                                                             {"\"", "}"}, {"{", "\""}, {"1", "2"},   {"\\", "u"},
                                                             {"]", ","},  {"é", "é"},  {"\",", " "}, {"\"", ","}};
  Json vocabulary, merges;
  const auto add = [&](const std::string& token) { vocabulary.emplace(token, vocabulary.size()); };
  for (int byte = 0; byte < 256; ++byte) add(fmt::format("<0x{:02X}>", byte));
  for (const auto& [left, right] : kMerges) {
    for (const std::string& token : {std::string(left), std::string(right), std::string(left) + right}) add(token);
    merges.push_back(Json::array({left, right}));
  }
  return *text::Tokenizer::parse(fmt::format(
      R"({{"model": {{"type": "BPE", "byte_fallback": true, "vocab": {}, "merges": {}}},
           "added_tokens": [{{"id": {}, "content": "</s>", "special": true}}],
           "pre_tokenizer": {{"type": "Split", "behavior": "Isolated", "pattern": {{"Regex": "\\s+(?!\\S)|\\p{{Han}}+"}}}},
           "decoder": {{"type": "Sequence", "decoders": [{{"type": "ByteFallback"}}, {{"type": "Fuse"}}]}}}})",
      base::to_text(vocabulary), base::to_text(merges), vocabulary.size()));
}

}  // namespace

const text::Tokenizer& lossless_tokenizer() {
  static const text::Tokenizer tokenizer = make_lossless();
  return tokenizer;
}

}  // namespace miser::fuzz
