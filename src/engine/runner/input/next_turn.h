#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "core/api/event.h"
#include "core/api/request.h"
#include "engine/schedule/sequence.h"

namespace miser::runner {

// Works out how a conversation's next prompt will begin: with this prompt, the reply as the template renders a past
// turn, and the opening of the user's next message or of a tool's result. A wrong guess only wastes idle time.
//
// It keeps the prompt's tokens but not its messages, and finds what follows them from a chat of this reply alone.
class NextTurn {
 public:
  using Tokens = std::vector<api::TokenId>;
  using Encode = std::function<Result<Tokens>(const api::Chat&)>;

  struct Opening {
    schedule::Job job;
    int known = 0;  // so many of its tokens were in the last prompt
  };

  // Null if this chat's next turn cannot be foreseen, or could not use the prefix cache.
  static std::shared_ptr<NextTurn> of(const api::Chat& chat, const schedule::Job& job, Encode encode);

  void add(const api::Delta& delta);

  // Once the reply is whole. It renders and tokenizes the reply.
  std::optional<Opening> opening() const;

 private:
  Result<Tokens> encode(bool with_reply, const char* next_words) const;

  Encode encode_;
  api::Chat chat_;  // only its options
  schedule::Job job_;
  std::optional<bool> gets_reasoning_;  // whether this client sent back that of the last reply, if there was one
  std::string text_;
  std::string reasoning_;
  std::vector<api::CallDelta> calls_;
};

}  // namespace miser::runner
