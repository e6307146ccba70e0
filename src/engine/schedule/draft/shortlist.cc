#include "engine/schedule/draft/shortlist.h"

#include <algorithm>

namespace miser::schedule {
namespace {

constexpr int kWordBits = 64;

// This part of the vocabulary is always on the list.
constexpr int kFrequentPart = 3;
constexpr int kMostFrequentTokens = 32'768;

// With more of a reply's latest tokens off the list, the lost drafts cost more time than the shorter head saves.
constexpr float kMostMissRate = 0.1F;
constexpr float kMissMemory = 32;  // in tokens

}  // namespace

Shortlist::Shortlist(int vocabulary, const api::Sampling& sampling, std::span<const api::TokenId> prompt) {
  if (sampling.temperature > 0) return;
  words_.resize((vocabulary + kWordBits - 1) / kWordBits);
  const int frequent_words = std::min(vocabulary / kFrequentPart, kMostFrequentTokens) / kWordBits;
  std::fill_n(words_.begin(), std::max(1, frequent_words), ~uint64_t{0});
  for (const api::TokenId token : prompt) add(token);
  for (const api::TokenBias& bias : sampling.logit_bias) {
    if (bias.bias > 0) add(bias.token);
  }
}

void Shortlist::add_reply(std::span<const api::TokenId> tokens) {
  if (words_.empty()) return;
  for (const api::TokenId token : tokens) miss_rate_ += ((add(token) ? 1.0F : 0.0F) - miss_rate_) / kMissMemory;
}

api::TokenMask Shortlist::mask() const {
  return words_.empty() || miss_rate_ > kMostMissRate ? nullptr : words_.data();
}

bool Shortlist::add(api::TokenId token) {
  uint64_t& word = words_[token / kWordBits];
  const uint64_t bit = uint64_t{1} << token % kWordBits;
  const bool is_new = (word & bit) == 0;
  word |= bit;
  return is_new;
}

}  // namespace miser::schedule
