#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "core/base/json.h"

// What Messages and Responses have and a chat has not. It travels with the chat and its reply, so that nothing is lost
// between a client and an upstream of the same API.
namespace miser::wire {

// A member of a chat's body or of a message that came from Messages.
// - In the body, it has the request's own "thinking" type and "effort", if any.
// - In a message, it has the signed "thinking" blocks, if any.
// It also says that the `cache_control` marks beside it, and the cut of a text into parts, are only for that API.
inline constexpr const char* kFromMessages = "miser:messages";

// Likewise from Responses.
// - In the body, it has the "summary" that is asked for, and whether "encrypted" reasoning is.
// - In an assistant's message, it has the "phase", and the "reasoning" items that have encrypted_content.
inline constexpr const char* kFromResponses = "miser:responses";

// Makes a chat's body or one of its messages fit for a server that is not of the API that it came from. `kept` is one
// of the two names above, or empty. Returns a warning for each thing that is lost.
std::vector<std::string> drop_native_members(Json& holder, std::string_view kept);

inline constexpr std::string_view kMarksLost = "cache_control reaches only an upstream of the Messages API";

// The stop reasons of Messages that a choice carries as its `native_finish_reason`.
inline constexpr std::string_view kOwnStopReasons = "pause_turn model_context_window_exceeded";

// The place in a Delta's `unknown` for notes on the output items of a Responses upstream. They are keyed by their
// number, so that joining deltas keeps them all, in order. A note has:
// - "reasoning_at" and "text_at", the bytes of each that came before it;
// - "opens", if a "reasoning" item or a "message" starts there;
// - that item's "phase" and "encrypted_content", and whether its text "is_summary".
inline constexpr const char* kItemNotes = "items";

}  // namespace miser::wire
