#pragma once

#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "core/api/token.h"
#include "core/base/result.h"
#include "core/base/time.h"

namespace miser::api {

// The request is valid and will run. HTTP headers wait for this.
struct Accepted {
  int prompt_tokens = 0;
};

struct TokenScore {
  TokenId token = 0;
  std::string bytes;  // may be part of a character
  float logprob = 0;  // of the model's own distribution, before temperature, penalties and bias
};

struct ScoredToken {
  TokenScore chosen;
  std::vector<TokenScore> top;  // most likely first
};

enum class FinishReason { stop, length };

// More of one choice.
struct Delta {
  int choice = 0;
  std::string text;  // valid UTF-8; may be empty
  std::vector<ScoredToken> scores;
  std::optional<FinishReason> finish;  // set on the choice's last delta
};

// Guessed tokens that the model checked.
struct Drafts {
  int tried = 0;
  int accepted = 0;

  void add(Drafts more) { *this = {tried + more.tried, accepted + more.accepted}; }
};

struct Usage {
  int prompt_tokens = 0;
  int cached_tokens = 0;      // the part of the prompt that was not computed
  int completion_tokens = 0;  // over all choices
  Drafts drafts;
  Drafts predicted;  // the drafts that came from the request's prediction
};

// Moments in a request's life, in order.
struct Timeline {
  base::TimePoint received;
  base::TimePoint tokenized;
  base::TimePoint scheduled;  // the start of its first step
  base::TimePoint first_token;
  base::TimePoint last_token;
};

struct Finished {
  Usage usage;
  Timeline timeline;
};

// Before Accepted, this is a refusal.
struct Failed {
  Error error;
};

// A request's events are Failed alone, or else Accepted, any number of Deltas, and one Finished or Failed.
using Event = std::variant<Accepted, Delta, Finished, Failed>;

}  // namespace miser::api
