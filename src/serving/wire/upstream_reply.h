#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "core/api/event.h"

namespace miser::wire {

// Reads an upstream's chat or completion, a chunk or a whole document at a time.
class UpstreamReply {
 public:
  explicit UpstreamReply(int choices) : finished_(choices) {}

  // An error is the upstream's own, or says that this is no reply.
  Result<std::vector<api::Delta>> read(std::string_view document);

  bool complete() const;  // every choice has its finish_reason

  // All but the timeline. Counts that the upstream did not state are estimated, and marked so.
  api::Finished finish(int estimated_prompt_tokens) &&;

 private:
  Result<api::Delta> read_choice(Json& choice);
  void read_totals(Json& chunk);

  std::vector<bool> finished_;  // by choice
  int64_t output_bytes_ = 0;
  int last_call_ = -1;
  bool has_usage_ = false;
  api::Usage usage_;
  api::Remote remote_;
  std::vector<std::string> warnings_;
};

// What an upstream's refusal becomes for our client. `upstream` is the kind of all that is not the request's fault.
// An error event in a stream has no status.
Error upstream_error(std::optional<int> status, std::string_view body);

// Of a document that is passed on unread, such as embeddings.
std::optional<int> stated_prompt_tokens(std::string_view document);

}  // namespace miser::wire
