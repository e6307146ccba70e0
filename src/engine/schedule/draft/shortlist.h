#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "core/api/step.h"

namespace miser::schedule {

// The tokens that a draft model scores for one sequence, so that it reads only a part of its output head (as in
// FR-Spec). They are the frequent tokens, those that the sequence has had, and those that its logit_bias favours.
// A tokenizer learns frequent tokens first, so the lowest ids stand for them.
class Shortlist {
 public:
  Shortlist() = default;
  Shortlist(int vocabulary, const api::Sampling& sampling, std::span<const api::TokenId> prompt);

  void add_reply(std::span<const api::TokenId> tokens);

  // nullptr, for the whole head, while the reply brings many tokens that are not on the list, as one in another
  // language does. Likewise above temperature 0, where a draw from fewer tokens would part from the large model's.
  api::TokenMask mask() const;

 private:
  bool add(api::TokenId token);  // whether it is new

  std::vector<uint64_t> words_;  // empty if the list is never used
  float miss_rate_ = 0;
};

}  // namespace miser::schedule
