#pragma once

#include <map>
#include <string>

#include "engine/text/tokenizer.h"
#include "loop/tune/tap.h"

namespace miser::tune {

// A reply that a real model gave.
struct Heard {
  int64_t conversation = 0;  // counted from the start of the whole workload
  int turn = 0;
  std::string text;
  int tokens = 0;
  bool stopped = false;  // by itself, not at a limit
};

// What a simulated model says.
struct Lines {
  static constexpr api::TokenId kEnd = std::numeric_limits<api::TokenId>::max();

  Tokens tokens;
  uint64_t seed = 0;  // of those that follow, which cannot be guessed
  std::string text;

  api::TokenId at(size_t place) const;
};

// A simulated model repeats real replies, so that they are as long, and as easy to guess, as real ones.
class Replies {
 public:
  void add(Heard heard) { heard_[{heard.conversation, heard.turn}] = std::move(heard); }

  // A request that has no real reply borrows the length of another's.
  Lines lines_for(int64_t conversation, int turn, bool may_stop, const text::Tokenizer& tokenizer) const;

 private:
  std::map<std::pair<int64_t, int>, Heard> heard_;
};

}  // namespace miser::tune
