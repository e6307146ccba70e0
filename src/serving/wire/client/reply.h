#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "core/api/event.h"

#include "serving/wire/client/tool_calls.h"

namespace miser::wire {

// Turns an upstream's chat or completion into miser's own deltas and ending, a chunk or a whole document at a time. It
// mends what the request's Plan and the client's API need, and warns of what it cannot mend.
class UpstreamReply {
 public:
  // What the request that went out says about its reply.
  struct Plan {
    int choices = 1;
    bool has_tools = false;
    bool must_call = false;
    bool one_call = false;       // any further ones are dropped
    bool no_calls = false;       // all are dropped
    bool calls_as_text = false;  // see tool_calls.h
    bool own_logprobs = false;   // they begin in the prompt, and are passed on unread
    ChunkReader::Format format = ChunkReader::Format::openai;
    std::string repeated;  // a start of the text that the client already has
    std::vector<std::string> stops;
    std::vector<std::string> callable;  // empty for all
    std::optional<int> limit;
    int least_prompt_tokens = 0;  // fewer mean that the upstream has cut the prompt
  };

  explicit UpstreamReply(Plan plan);

  // An error is the upstream's own, or says that this is no reply.
  Result<std::vector<api::Delta>> read(std::string_view document);

  // The JSON of the error that read() returned, if that was the upstream's own.
  const std::optional<std::string>& refusal() const { return refusal_; }
  bool complete() const;                                           // every choice has its finish_reason
  const std::string& fingerprint() const { return fingerprint_; }  // the first system_fingerprint, if any

  // The last deltas of the choices that may have calls, once the stream has ended. Some servers end a choice before or
  // after each call.
  std::vector<api::Delta> endings();

  // All but the timeline. Counts that the upstream did not state are estimated, and marked so.
  api::Finished finish(int estimated_prompt_tokens) &&;

 private:
  struct ChoiceState {
    std::optional<api::FinishReason> finish;
    bool ended = false;           // its ending has been passed on
    bool has_tool_calls = false;  // so a function_call only repeats one
    std::string stop;
    ToolCallAssembler calls;
    ForcedCallReader forced_call;
    size_t reasoning_bytes = 0;
    size_t text_bytes = 0;
    int item_notes = 0;
    size_t repeated = 0;  // bytes of the plan's so far, or npos once that is over
  };

  Result<api::Delta> read_choice(Chunk::Choice& sent);
  Status read_calls(Chunk::Choice& sent, ChoiceState& choice, api::Delta& delta);
  static void place_item_note(Json note, ChoiceState& choice, api::Delta& delta);
  void drop_repeated(ChoiceState& choice, std::string& text) const;
  void end_choice(std::string_view name, ChoiceState& choice, api::Delta& delta);
  void check_calls(const ChoiceState& choice);
  void warn(std::string warning);   // once
  void doubt(std::string warning);  // likewise, and no cache is to keep the reply

  Plan plan_;
  std::vector<ChoiceState> choices_;
  ChunkReader reader_;
  int64_t output_bytes_ = 0;
  std::string fingerprint_;
  bool doubtful_ = false;
  bool cut_by_other_name_ = false;  // than "length"
  std::optional<std::string> refusal_;
  Json unknown_;  // members of chunks that had no delta to carry them
  std::vector<std::string> warnings_;
};

// Of a document that is passed on unread, such as embeddings.
std::optional<int> stated_prompt_tokens(std::string_view document);

}  // namespace miser::wire
