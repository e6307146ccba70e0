#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "core/api/event.h"
#include "serving/wire/client/surrogates.h"

// The one reader of other servers' replies, for the gateway and for `miser measure`. It knows every provider's spelling
// of text, reasoning, tool calls, endings, errors, token counts and times. A member of the wrong type counts as absent.
namespace miser::wire {

// Part of a tool call, as the server sent it.
struct CallPiece {
  std::optional<double> index;
  std::string id;
  std::string name;
  std::string arguments;  // or a custom tool's input
  bool is_custom = false;
  Json unknown;  // its other members, or null
};

// One JSON document of a reply: an event, a line, or all of it.
struct Chunk {
  struct Choice {
    int index = 0;
    std::string text;
    std::string reasoning;
    std::string refusal;  // also among the unknown members
    std::vector<CallPiece> calls;
    bool has_legacy_call = false;  // the one call is a `function_call`
    std::string finish_reason;     // as it was spelt; see finish_named() and is_failure()
    std::string stop;              // the stop string, if the server names it
    std::vector<api::ScoredToken> scores;
    Json unknown;                // the other members, under "message" and "choice"; or null
    bool is_commentary = false;  // the text is a remark on the way to the answer, by its `phase` in Responses
    Json item_note;              // as in native_members.h, but without its place; or null
  };

  // How surely an application's event is its answer. Only a reply's events of the highest standing count.
  enum class Standing {
    aside,    // sources, a status or the like, which count only if the reply is that one document
    unknown,  // of no known shape
    closing,  // a last event, which may repeat the whole answer
    output,
  };

  std::vector<Choice> choices;
  std::optional<std::string> error;  // the JSON that reports one
  bool is_malformed = false;         // it is JSON, but not of a reply's shape
  std::optional<bool> done;          // false says that an ending must follow
  bool has_embedding = false;
  bool has_tensors = false;
  Standing standing = Standing::output;
  bool has_other_output = false;  // of an application: a score, a vector, or whatever else is not text
  std::string fingerprint;
  std::vector<std::string> warnings;
  Json unknown;  // the other members, or null
};

// The counts and times that a server has stated so far. A later figure replaces an earlier one, and one that is
// negative or absurd is left unread.
struct StatedFigures {
  std::optional<int> prompt_tokens;
  std::optional<int> output_tokens;
  std::optional<int> cached_tokens;
  std::optional<int> cache_write_tokens;
  std::optional<int> reasoning_tokens;
  api::Drafts drafts;

  std::optional<double> load_ms;
  std::optional<double> queue_ms;
  std::optional<double> prefill_ms;
  std::optional<double> decode_ms;
  std::optional<double> total_ms;

  bool has_usage = false;  // the counts are from a `usage`, which llama.cpp's `timings` do not replace
  Json unknown_usage;      // its other members, or null
};

// These leave the figure as it is if the value is missing, negative or absurd.
void set_count(std::optional<int>& count, std::optional<double> value);
void set_ms(std::optional<double>& ms, std::optional<double> value, double ms_per_unit = 1);

// Nothing if the name is not known.
std::optional<api::FinishReason> finish_named(std::string_view finish_reason);
// Whether a finish_reason says that the reply failed, and whether that is because the model botched a tool call.
bool is_failure(std::string_view finish_reason);
bool is_botched_call(std::string_view finish_reason);

// An event of an application's that is plain text. `label` is its type, if any.
Chunk application_text(std::string_view text, std::string_view label);

// The label of a line such as 0:"Hi", in the data stream of Vercel's AI SDK 4. Empty if no part has that code.
std::string_view vercel_part_label(char code);

// What the readers of Messages and Responses carry from one event to the next.
struct EventState {
  std::optional<int> uncached_tokens;  // Messages counts a prompt in three parts, and may state each apart
  std::optional<double> server_call;   // the index of the last block with a call that the provider runs itself
  int last_streamed = -1;              // the index of the last output item that has given something
  int summary_index = 0;               // of the last piece of that item
  std::string phase;                   // of the last output item
  bool has_calls = false;
  bool relays = false;  // as in ChunkReader::Options
};

// Reads the documents of one reply, in order.
class ChunkReader {
 public:
  enum class Format {
    openai,
    ollama,        // /api/chat and /api/generate
    llama_server,  // /completion and /infill
    messages,      // Anthropic's
    responses,
    application,  // any of the above where it is recognised, or else the application's own events
  };

  struct Options {
    Format format = Format::openai;
    bool relays = false;        // also read scores, warnings, the fingerprint and unknown members
    bool raw_logprobs = false;  // leave `logprobs` among the unknown members
    std::string pointer;        // a JSON pointer to an application's output, or empty
  };

  explicit ChunkReader(Options options) : options_(std::move(options)), events_{.relays = options_.relays} {}

  // Nothing if it is not JSON. `label` is the type of an application's server-sent event.
  std::optional<Chunk> read(std::string_view document, std::string_view label = "");

  const StatedFigures& figures() const { return figures_; }

 private:
  Options options_;
  StatedFigures figures_;
  EventState events_;
  SurrogateJoiner surrogates_;
};

}  // namespace miser::wire
