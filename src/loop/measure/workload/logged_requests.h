#pragma once

#include <optional>

#include "loop/measure/workload/entry.h"

// Requests that were logged in the form of Anthropic's Messages or OpenAI's Responses. The server's own readers turn
// them into chats. Errors, and what is left out, are recorded through the entry.
namespace miser::measure {

// The `body` or `params` of an entry. One of any other API stays as it is.
Field as_chat_body(const Field& body, const Entry& entry);

// The body of a chat, if the entry is such a request or has one as its prompt. `options` are the entry's for sampling.
std::optional<Json> chat_of_entry(const Entry& entry, const Json& options);

}  // namespace miser::measure
