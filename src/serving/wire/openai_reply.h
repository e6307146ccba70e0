#pragma once

#include <optional>
#include <string>
#include <vector>

#include "core/api/event.h"
#include "core/api/service.h"
#include "serving/wire/openai_logprobs.h"
#include "serving/wire/openai_request.h"

namespace miser::wire {

// Turns an accepted request's events into its reply's bytes: server-sent events, or one JSON document at the end.
// A whole reply is a stream's chunks, left to pile up.
class OpenAiReply {
 public:
  // `prompts` has an entry for each prompt: its text if the form needs that, else anything.
  // Prompt p's choices are numbered from p * form.choices.
  OpenAiReply(const ReplyForm& form, const api::ModelCard& card, std::vector<std::string> prompts);

  // Each returns the bytes to send now, if any.
  std::string add(const api::Delta& delta);
  std::string finish(const api::Finished& finished, base::TimePoint now);
  std::string fail_stream(const Error& error);

 private:
  // What has not been sent of one choice.
  struct Choice {
    std::string text;
    LogprobsText logprobs;
    std::optional<api::FinishReason> finish;
    bool begun = false;
  };

  void append_choice(std::string& out, size_t index);
  std::string open_chunk(size_t index);

  ReplyForm form_;
  std::string opening_;  // of every chunk or of the document, up to the first choice
  std::vector<std::string> prompts_;
  std::vector<Choice> choices_;
  size_t unfinished_;
  std::string last_chunk_;  // still open, and held back for the timings
};

// An entry of /v1/models. `created` is a Unix time.
Json model_json(const api::ModelCard& card, int64_t created);

}  // namespace miser::wire
