#pragma once

#include <cstddef>
#include <string>
#include <string_view>

#include "core/api/event.h"
#include "serving/wire/openai_request.h"

namespace miser::wire {

// Collects one choice's scored tokens as the text of its `logprobs` member.
class LogprobsText {
 public:
  LogprobsText(Endpoint endpoint, std::string_view prompt);

  void add(const api::ScoredToken& token);
  // Appends the tokens added since the last call, as a JSON object.
  void flush(std::string& out);

 private:
  void add_for_chat(const api::ScoredToken& token);
  void add_for_completions(const api::ScoredToken& token);

  Endpoint endpoint_;
  size_t offset_;  // characters before the next token, the prompt's included
  // Lists without their brackets. Chat uses only the first.
  std::string tokens_, logprobs_, tops_, offsets_;
};

}  // namespace miser::wire
