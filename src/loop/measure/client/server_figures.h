#pragma once

#include <string_view>

#include "core/net/reply_head.h"
#include "core/run/record.h"

namespace simdjson::dom {
class element;
}

// The token counts and times that a server states about one request, in each server's dialect. Later figures replace
// earlier ones. A figure that is negative, absurd or no number is left unread.
namespace miser::measure {

inline constexpr size_t kMaxStages = 32;

// One member of a reply, of an event or of one of its choices. Unknown keys are ignored.
void read_figures(std::string_view key, simdjson::dom::element value, run::Record& record);

// The headers of a stream leave before its work is done, so only Server-Timing is read from them.
void read_figures(const net::ReplyHead& head, bool streamed, run::Record& record);

}  // namespace miser::measure
