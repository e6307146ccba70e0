#pragma once

#include <vector>

#include "core/api/service.h"
#include "core/base/result.h"
#include "engine/runner/input/chat_prompter.h"
#include "engine/runner/input/next_turn.h"
#include "engine/runner/options.h"
#include "engine/runner/output/reply_planner.h"
#include "engine/runner/output/token_filter.h"
#include "engine/schedule/draft/speculator.h"
#include "engine/text/chat_template.h"
#include "engine/text/infill.h"
#include "engine/text/tokenizer.h"

namespace miser::runner {

// A request, as the step loop takes it.
struct PreparedRequest {
  std::vector<schedule::Job> jobs;  // one for each choice
  std::optional<schedule::Speculator::Sources> speculation;
  ReplyPlan reply;
  std::vector<api::TokenId> stop_tokens;      // beside the model's own
  std::shared_ptr<const TokenFilter> filter;  // null if any token will do
  std::shared_ptr<NextTurn> next_turn;        // null if none is to be prefilled
};

// Renders, tokenizes and checks a request to generate. The result is jobs for the scheduler, or an error that names
// the field at fault. Any thread may use it.
class InputProcessor {
 public:
  struct Limits {
    int vocabulary = 0;
    int context = 0;
  };

  InputProcessor(text::Tokenizer tokenizer, text::ChatTemplate chat_template, Options options, Limits limits);

  Result<PreparedRequest> prepare(const api::Envelope& envelope, const api::Request& request) const;

  const text::Tokenizer& tokenizer() const { return tokenizer_; }
  const text::Dialect& dialect() const { return planner_->dialect(); }
  Result<ChatPrompter::Prompt> render(const api::Chat& chat) const;
  Result<std::vector<api::TokenId>> encode_chat(const api::Chat& chat) const;

 private:
  struct Prompt {
    std::vector<api::TokenId> tokens;
    std::string text;  // of a chat
    std::vector<std::string> warnings;
  };

  Result<Prompt> encode(const api::Request& request) const;
  Result<Prompt> encode_infill(const std::string& prefix, const api::Request& request) const;
  Status add_token_rules(const api::Request& request, PreparedRequest& prepared) const;
  Result<Prompt> encode(const api::Chat& chat, bool must_fit) const;
  Status check_bytes(std::string_view text, std::string_view field) const;
  Status check_prompt(std::span<const api::TokenId> tokens, std::string_view field) const;
  Status check_token(api::TokenId token, std::string_view field) const;
  Result<api::Sampling> sampling_for(const api::Request& request) const;
  Result<schedule::Job> generation_job(const api::Envelope& envelope,
                                       const api::Request& request) const;  // without its prompt

  text::Tokenizer tokenizer_;
  ChatPrompter prompter_;
  std::optional<text::InfillFormat> infill_;
  Options options_;
  Limits limits_;
  std::shared_ptr<ReplyPlanner> planner_;
};

// A job that has only what the envelope says: whose it is, its deadline, and its scope in the prefix cache.
schedule::Job job_for(const api::Envelope& envelope, const Options& options);

// TokenizerService::tokenize() for a text or for token ids. A chat needs a template, so it is refused here.
Result<api::Tokenized> tokenize_text(const text::Tokenizer& tokenizer, const api::Prompt& prompt,
                                     api::TokenizeOptions options);

}  // namespace miser::runner
