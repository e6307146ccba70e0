#include "loop/tune/sim/replies.h"

#include "loop/measure/workload/dice.h"

namespace miser::tune {

api::TokenId Lines::at(size_t place) const {
  return place < tokens.size() ? tokens[place] : static_cast<api::TokenId>(measure::mixed(seed, place) >> 34);
}

Lines Replies::lines_for(int64_t conversation, int turn, bool may_stop, const text::Tokenizer& tokenizer) const {
  Lines lines{.seed = measure::mixed(conversation, turn)};
  if (heard_.empty()) return lines;
  auto found = heard_.find({conversation, turn});
  if (found == heard_.end()) {
    found = std::next(heard_.begin(), (conversation + turn) % std::ssize(heard_));
  } else if (Result<Tokens> tokens = tokenizer.encode(found->second.text); tokens.ok()) {
    lines.tokens = *std::move(tokens);
    lines.text = found->second.text;
  }
  const Heard& heard = found->second;
  if (!may_stop || !heard.stopped || heard.tokens < 1) return lines;
  while (std::ssize(lines.tokens) < heard.tokens) lines.tokens.push_back(lines.at(lines.tokens.size()));
  lines.tokens.resize(heard.tokens);
  lines.tokens.back() = Lines::kEnd;
  return lines;
}

}  // namespace miser::tune
