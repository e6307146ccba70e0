#include "engine/runner/guidance.h"

#include <utility>

namespace miser::runner {

using text::grammar::Guide;

void fit_guess(Guide& guide, schedule::Guess& guess) {
  constexpr float kChanceOfLastForced = 0.7F;
  schedule::Guess given = std::exchange(guess, {});
  Guide::Cursor at = guide.cursor();
  for (float chance = 1; guess.size < schedule::kMaxDraft; ++guess.size) {
    const int i = guess.size;
    const std::optional<Guide::Forced> forced = guide.forced(at);
    std::optional<Guide::Cursor> next = i < given.size ? guide.after(at, given.tokens[i]) : std::nullopt;
    float own_chance = kChanceOfLastForced;
    if (next) {
      guess.tokens[i] = given.tokens[i];
      own_chance = given.chances[i] / (i == 0 ? 1 : given.chances[i - 1]);
    } else if (given.size = 0; forced) {
      guess.tokens[i] = forced->token;
      next = guide.after(at, forced->token);
    }
    if (!next || guide.done(*next)) return;  // nothing is sampled after the last token
    if (forced && forced->token == guess.tokens[i])
      own_chance = forced->certain ? 1 : std::max(own_chance, kChanceOfLastForced);
    guess.chances[i] = chance *= own_chance;
    at = *next;
  }
}

void find_masks(Guide& guide, std::span<const api::TokenId> drafts, std::span<api::TokenMask> masks) {
  std::optional<Guide::Cursor> at = guide.cursor();
  for (size_t i = 0; i < masks.size(); ++i) {
    masks[i] = at ? guide.mask(*at) : nullptr;  // what follows a wrong draft is never used
    if (at && i < drafts.size()) at = guide.after(*at, drafts[i]);
  }
}

}  // namespace miser::runner
