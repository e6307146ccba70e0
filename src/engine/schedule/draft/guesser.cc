#include "engine/schedule/draft/guesser.h"

#include <algorithm>

namespace miser::schedule {
namespace {

// A match is of the first kind whose length it does not pass.
constexpr std::array kLengths = {1, 2, 3, 5, 9, 15, 1 << 30};
constexpr std::array kMatchPriors = {0.2F, 0.35F, 0.45F, 0.55F, 0.7F, 0.8F, 0.92F};
constexpr int kMatchKinds = 3 * 2 * kLengths.size();

constexpr int kSampleKinds = 8;  // by the draft model's probability
constexpr int kAnySample = kMatchKinds + kSampleKinds;
static_assert(kAnySample < Odds::kKinds);

constexpr float kOwnMemory = 40;
constexpr float kEveryonesMemory = 400;

}  // namespace

Guesser::Kind Guesser::match_kind(Source source, int length, bool contested) {
  const auto band = static_cast<int>(std::ranges::lower_bound(kLengths, length) - kLengths.begin());
  const float prior = source == Source::prediction ? (1 + kMatchPriors[band]) / 2 : kMatchPriors[band];
  return {(band * 3 + static_cast<int>(source)) * 2 + (contested ? 1 : 0), contested ? 0.6F * prior : prior};
}

float Guesser::chance_of_match(Source source, int length, bool contested) const {
  return chance(match_kind(source, length, contested));
}

float Guesser::chance_of_sample() const { return chance({kAnySample, 0.65F}); }

void Guesser::begin(Guess& guess, Source source) {
  guess.size = size_ = marked_ = 0;
  source_ = source;
}

void Guesser::add_match(Guess& guess, api::TokenId token, int length, bool contested) {
  add(guess, token, match_kind(source_, length, contested));
}

void Guesser::add_sample(Guess& guess, api::TokenId token, float probability) {
  const int band = std::clamp(static_cast<int>(probability * kSampleKinds), 0, kSampleKinds - 1);
  add(guess, token, {kMatchKinds + band, 0.3F + 0.65F * static_cast<float>(band) / (kSampleKinds - 1)});
}

void Guesser::add(Guess& guess, api::TokenId token, Kind kind) {
  guess.tokens[size_] = tokens_[size_] = token;
  guess.chances[size_] = chance(kind) * (size_ == 0 ? 1 : guess.chances[size_ - 1]);
  kinds_[size_] = kind.index;
  guess.size = ++size_;
}

void Guesser::mark(api::TokenId real) {
  if (marked_ == size_) return;
  const bool hit = tokens_[marked_] == real;
  note(kinds_[marked_], hit);
  if (source_ == Source::model) note(kAnySample, hit);
  marked_ = hit ? marked_ + 1 : size_;
}

void Guesser::note(int kind, bool hit) {
  own_.note(kind, hit, kOwnMemory);
  everyones_->note(kind, hit, kEveryonesMemory);
}

}  // namespace miser::schedule
