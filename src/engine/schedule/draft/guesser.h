#pragma once

#include <array>

#include "engine/schedule/draft/odds.h"
#include "engine/schedule/sequence.h"

namespace miser::schedule {

// Where a guess comes from.
enum class Source { context, prediction, history, model };

// Builds one sequence's guesses, and learns from its real tokens how good they were. Even a guess that no step had
// room for is marked, so learning costs no rows.
class Guesser {
 public:
  explicit Guesser(Odds& everyones) : everyones_(&everyones) {}

  void begin(Guess& guess, Source source);
  void add_match(Guess& guess, api::TokenId token, int length, bool contested);
  void add_sample(Guess& guess, api::TokenId token, float probability);  // by the draft model's own reckoning

  // Of a next token, if all before it are right.
  float chance_of_match(Source source, int length, bool contested) const;
  float chance_of_sample() const;

  Source source() const { return source_; }
  void mark(api::TokenId real);

 private:
  struct Kind {
    int index;
    float prior;
  };
  static Kind match_kind(Source source, int length, bool contested);
  float chance(Kind kind) const { return own_.chance(kind.index, everyones_->chance(kind.index, kind.prior)); }
  void add(Guess& guess, api::TokenId token, Kind kind);
  void note(int kind, bool hit);

  Odds* everyones_;
  Odds own_;
  Source source_ = Source::context;
  std::array<api::TokenId, kMaxDraft> tokens_{};
  std::array<int, kMaxDraft> kinds_{};
  int size_ = 0;
  int marked_ = 0;
};

}  // namespace miser::schedule
