#pragma once

#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "core/api/token.h"
#include "core/base/result.h"
#include "engine/text/marked_text.h"

namespace miser::weights {
class Checkpoint;
}

namespace miser::text {

namespace tokenizer {
struct Pipeline;
}

// Text to tokens and back. Immutable, so any thread may use it; copies share their tables, and none refers to the
// checkpoint. Encoding fails on text that is not UTF-8.
class Tokenizer {
 public:
  // What an encoder wants around a text or a pair.
  struct Frame {
    std::span<const api::TokenId> prefix, middle, suffix;
    bool marks_second = false;  // the second text and the suffix are of another segment
  };

  // From a folder's tokenizer.json or vocab.txt with its tokenizer_config.json, or from a GGUF file's metadata.
  static Result<Tokenizer> load(const weights::Checkpoint& checkpoint);
  static Result<Tokenizer> parse(std::string tokenizer_json, std::string_view config_json = "{}");

  // Control tokens match anywhere. Adds nothing.
  Result<std::vector<api::TokenId>> encode(std::string_view text) const;

  // For a raw completion: also adds the model's BOS and EOS, but no BOS before text that starts with one.
  Result<std::vector<api::TokenId>> encode_prompt(std::string_view text) const;

  // For a rendered chat: control tokens match only where the template wrote them. Adds nothing.
  Result<std::vector<api::TokenId>> encode(const MarkedText& marked) const;

  // The inverse of encode, control tokens included. Bytes that are not UTF-8 become U+FFFD. Refuses unknown ids.
  Result<std::string> decode(std::span<const api::TokenId> tokens) const;

  // What a token adds in the middle of a text, which may be part of a character; a control token's spelling.
  // Empty for an id past the vocabulary, as a model with a padded output layer can sample.
  std::string_view bytes(api::TokenId token) const;
  bool is_control(api::TokenId token) const;

  // True if encoding puts a space before the text, which decoding takes off again.
  bool strips_leading_space() const;

  int size() const;  // one more than the highest id

  // The tokens that the vocabulary itself says end a turn, in ascending order.
  const std::vector<api::TokenId>& stop_tokens() const;

  Frame frame() const;

  std::string_view bos_text() const;  // empty if there is none
  std::string_view eos_text() const;

 private:
  explicit Tokenizer(tokenizer::Pipeline pipeline);

  std::shared_ptr<const tokenizer::Pipeline> pipeline_;
};

}  // namespace miser::text
