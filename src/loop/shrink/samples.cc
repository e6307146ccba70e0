#include "loop/shrink/samples.h"

#include <algorithm>
#include <random>

namespace miser::shrink {

int64_t count_tokens(const Samples& samples) {
  int64_t tokens = 0;
  for (const auto& sample : samples) tokens += std::ssize(sample);
  return tokens;
}

Samples cut(std::span<const api::TokenId> tokens, int length, std::span<const api::TokenId> start) {
  MISER_CHECK(length > std::ssize(start));
  Samples samples;
  while (!tokens.empty() && start.size() + tokens.size() > 1) {
    const auto piece = tokens.first(std::min(tokens.size(), length - start.size()));
    auto& sample = samples.emplace_back(start.begin(), start.end());
    sample.insert(sample.end(), piece.begin(), piece.end());
    tokens = tokens.subspan(piece.size());
  }
  return samples;
}

Result<Samples> cut_text(std::string_view text, const text::Tokenizer& tokenizer, int length) {
  MISER_ASSIGN(const auto tokens, tokenizer.encode(text));
  MISER_ASSIGN(auto start, tokenizer.encode_prompt(""));
  start.resize(!start.empty() && tokenizer.bytes(start.front()) == tokenizer.bos_text() ? 1 : 0);
  return cut(tokens, length, start);
}

Samples take_tokens(Samples& from, int64_t tokens) {
  auto end = from.begin();
  for (; tokens > 0 && end != from.end(); ++end) tokens -= std::ssize(*end);
  Samples taken(std::make_move_iterator(from.begin()), std::make_move_iterator(end));
  from.erase(from.begin(), end);
  return taken;
}

void shuffle(Samples& samples) {
  std::ranges::sort(samples);
  samples.erase(std::unique(samples.begin(), samples.end()), samples.end());
  std::ranges::shuffle(samples, std::mt19937());
}

}  // namespace miser::shrink
