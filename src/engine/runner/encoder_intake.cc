#include "engine/runner/encoder_intake.h"

#include <algorithm>

namespace miser::runner {
namespace {

using TokenList = std::vector<api::TokenId>;

// The longer one gives way, and neither to less than half.
void cut_to(size_t room, TokenList& first, TokenList& second) {
  auto [shorter, longer] = first.size() > second.size() ? std::tie(second, first) : std::tie(first, second);
  shorter.resize(std::min(shorter.size(), room / 2));
  longer.resize(std::min(longer.size(), room - shorter.size()));
}

class InputReader {
 public:
  InputReader(const api::Encoding& encoding, const text::Tokenizer& tokenizer, const EncoderLimits& limits)
      : tokenizer_(tokenizer),
        vocabulary_(limits.vocabulary),
        most_(std::min(limits.context, encoding.most_tokens.value_or(limits.context))),
        may_cut_(encoding.truncate.value_or(limits.truncate)) {}

  Result<model::Encoder::Text> read(const api::EncoderInput& input) {
    if (!input.tokens.empty()) return given(input.tokens);
    const text::Tokenizer::Frame frame = tokenizer_.frame();
    if (input.second && frame.middle.empty()) return invalid("is a pair, which this model's tokenizer does not frame");
    MISER_ASSIGN(TokenList first, tokenizer_.encode(text::MarkedText{input.text}));
    MISER_ASSIGN(TokenList second, tokenizer_.encode(text::MarkedText{input.second.value_or("")}));
    const std::span<const api::TokenId> middle = frame.middle.first(input.second ? frame.middle.size() : 0);
    const size_t framing = frame.prefix.size() + middle.size() + frame.suffix.size();
    if (framing >= most_) return invalid("has no room in {} tokens", most_);
    MISER_TRY(check_length(framing + first.size() + second.size()));
    cut_to(most_ - framing, first, second);
    model::Encoder::Text text;
    for (const std::span<const api::TokenId> part :
         std::initializer_list<std::span<const api::TokenId>>{frame.prefix, first, middle, second, frame.suffix}) {
      text.tokens.insert(text.tokens.end(), part.begin(), part.end());
    }
    if (text.tokens.empty()) return invalid("gives no token");
    const bool has_second = input.second && frame.marks_second;
    text.first_segment = static_cast<int>(text.tokens.size() - (has_second ? second.size() + frame.suffix.size() : 0));
    return text;
  }

  int cuts() const { return cuts_; }
  size_t most() const { return most_; }

 private:
  Result<model::Encoder::Text> given(TokenList tokens) {
    if (const api::TokenId highest = std::ranges::max(tokens); highest >= vocabulary_) {
      return invalid("has the token id {}, but this model's ids go from 0 to {}; send text", highest, vocabulary_ - 1);
    }
    MISER_TRY(check_length(tokens.size()));
    tokens.resize(std::min(tokens.size(), most_));
    return model::Encoder::Text{std::move(tokens), static_cast<int>(most_)};
  }

  Status check_length(size_t tokens) {
    if (tokens <= most_) return {};
    ++cuts_;
    if (may_cut_) return {};
    return Error{ErrorKind::invalid,
                 fmt::format("has {} tokens, but the model takes {}; set truncate to cut it", tokens, most_), "",
                 "context_length_exceeded"};
  }

  const text::Tokenizer& tokenizer_;
  int vocabulary_;
  size_t most_;
  bool may_cut_;
  int cuts_ = 0;
};

}  // namespace

Result<EncoderOrder> encoder_order(const api::Encoding& encoding, const text::Tokenizer& tokenizer,
                                   const EncoderLimits& limits) {
  InputReader reader(encoding, tokenizer, limits);
  EncoderOrder order;
  for (const api::EncoderInput& input : encoding.inputs) {
    Result<model::Encoder::Text> text = reader.read(input);
    if (!text.ok()) {
      Error error =
          invalid_field(fmt::format("{}[{}]", encoding.field, order.texts.size()), "{}", text.error().message);
      error.code = text.error().code;
      return error;
    }
    order.tokens += static_cast<int>(order.texts.emplace_back(*std::move(text)).tokens.size());
  }
  if (reader.cuts() > 0) {
    order.warnings.push_back(
        fmt::format("inputs cut to {} tokens: {} of {}", reader.most(), reader.cuts(), order.texts.size()));
  }
  return order;
}

}  // namespace miser::runner
