#pragma once

#include <span>

#include "engine/schedule/sequence.h"
#include "engine/text/grammar/guide.h"

// Where a reply's grammar meets its drafts.
namespace miser::runner {

// Cuts the guess where the grammar rules it out, and carries it on through the text that the grammar forces.
void fit_guess(text::grammar::Guide& guide, schedule::Guess& guess);

// One for the next token, and one after each draft.
void find_masks(text::grammar::Guide& guide, std::span<const api::TokenId> drafts, std::span<api::TokenMask> masks);

}  // namespace miser::runner
