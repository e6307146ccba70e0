#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "serving/wire/field.h"
#include "serving/wire/openai/request.h"

// Other APIs' requests become chat requests. Each checks its own fields, so that an error names what the client sent.
// What it does not know, such as the sampling fields, passes through.
namespace miser::wire {

class StoredResponses;

struct Translation {
  Json chat = Json::object();
  std::string format_field;  // where the schema was, for errors; likewise the next
  std::vector<std::string> tool_fields;
  std::shared_ptr<const ResponsesForm> responses;
  bool truncates = false;            // the oldest turns go if the prompt does not fit
  bool implies_no_thinking = false;  // the chat's reasoning_effort is "none", though the request did not ask for that
};

// Whose stored responses a request may read and add to.
struct Storage {
  std::shared_ptr<StoredResponses> store;  // null if none are kept
  int tenant = 0;
  bool records = false;  // the call gets its `as_chat`
};

// For Endpoint::responses and Endpoint::messages.
Result<GenerationCall> parse_translated(Endpoint endpoint, std::string_view body, base::TimePoint received,
                                        const IsRemote& is_remote, const Storage& storage = {});

// The body of a chat that asks another server the same as a request of Endpoint::responses or Endpoint::messages.
Result<Json> translated_body(Endpoint endpoint, Json request, Warnings& warnings);

// `remote` says that the model is on another server.
Translation from_responses(Field& body, bool remote, const Storage& storage);
Translation from_messages(Field& body, bool remote);

// The parts of a chat request, for both.
Json function_tool(Field& tool, const std::string& name, std::string_view parameters_key);
Json function_call(const std::string& id, const std::string& name, Json arguments);
Json named_tool_choice(const std::string& name);
Json schema_format(Field& format, const Field& schema, bool strict);

// Adds a paragraph to the description of a function_tool().
void describe_further(Json& tool, std::string_view paragraph);

// These are for a tool that only its provider can run or describe to a model.
void leave_out_tool(const Field& type);
void refuse_forced_tool(const Field& choice);

// What becomes of an image, a file or another part that is not text.
enum class MediaUse {
  placeholder,
  refused,  // the newest question is about it, so an answer without it would be wrong
  relayed,  // an upstream may be able to read it
};

// For the last user's message. `answered` says that the conversation has gone on since.
inline MediaUse media_of_last_question(bool remote, bool answered) {
  return remote ? MediaUse::relayed : answered ? MediaUse::placeholder : MediaUse::refused;
}

class TranslatedContent {
 public:
  explicit TranslatedContent(MediaUse media = MediaUse::placeholder) : media_(media) {}

  void add_text(std::string text);
  // `noun` is such as "image". `chat_part` is the same for the chat API, or null if that has no form for it.
  void add_media(const Field& type, std::string_view noun, Json chat_part);
  // A part of a type that miser does not know.
  void add_other(const Field& type, Field& part);
  // Gives the last part a `cache_control`, unless that is null.
  void mark(Json cache_control);

  bool empty() const { return parts_.empty(); }
  std::string text() &&;  // its texts, a line each
  Json content() &&;      // that, or a list of parts if any is relayed
  bool has_blocks() const { return parts_.size() > 1 || !marks_.empty(); }  // which text() would not show
  Json blocks() &&;                                                         // a list of parts, with their marks

 private:
  MediaUse media_;
  std::vector<std::pair<size_t, Json>> marks_;  // by the place of their part
  Json parts_ = Json::array();                  // strings and relayed parts
};

// One line of at most about a kilobyte with what is readable in an item, such as a built-in tool's call. It warns.
std::string placeholder_for(const Field& type, Field& item);

}  // namespace miser::wire
