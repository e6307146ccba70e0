#pragma once

#include <optional>
#include <string>
#include <vector>

namespace miser::measure {

struct Message {
  std::string role;
  std::string content;
  // If not empty, the whole message as a JSON object, sent in place of the two above: for tool calls, tool results and
  // content in parts. `content` is then only its text, for endpoints that take no messages.
  std::string json;
};

// What to ask, whatever the endpoint. A chat endpoint gets `text` as one user message; the others get `messages` as
// their contents, joined by blank lines.
struct Call {
  std::vector<Message> messages;
  std::string text;   // used if there are no messages
  std::string tools;  // a JSON array in OpenAI's form, or empty
  // A recorded request, as a JSON object, or empty. Its fields are sent too, but for those that the target or the rest
  // of this call decides: the model, streaming, and the prompt, tools and token limit where they are set here.
  std::string body;

  std::optional<int> max_tokens;
  bool exact_length = false;  // asks the server not to stop before max_tokens, if it is known to take that

  // Calls with different salts share no cached prefix. It goes out as `cache_salt` where the server has that, else as a
  // nonce at the start of the prompt. Keep it short. Empty for neither.
  std::string salt;

  // The client hangs up at whichever comes first, and the outcome is `cancelled`.
  std::optional<int> cancel_after_chunks;
  std::optional<double> cancel_after_ms;  // since it was sent

  // Of the text, the messages' contents and the tools.
  size_t prompt_bytes() const {
    size_t bytes = text.size() + tools.size();
    for (const Message& message : messages) bytes += message.content.size();
    return bytes;
  }
};

}  // namespace miser::measure
