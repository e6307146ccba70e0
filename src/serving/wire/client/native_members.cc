#include "serving/wire/client/native_members.h"

#include <algorithm>
#include <utility>

#include "core/base/words.h"
#include "serving/wire/loose_json.h"

namespace miser::wire {
namespace {

// These return whether there was a mark.
bool erase_cache_mark(Json& holder) { return holder.is_object() && holder.erase("cache_control") > 0; }

bool erase_cache_marks(Json& holder) {
  bool had_mark = erase_cache_mark(holder);
  for (const char* key : {"content", "tool_calls", "tools"}) {
    if (!loose::at(holder, key).is_array()) continue;
    for (Json& item : holder[key]) had_mark |= erase_cache_mark(item);
  }
  return had_mark;
}

void join_text_blocks(Json& message) {
  const Json& parts = loose::at(message, "content");
  const auto is_text = [](const Json& part) { return loose::at(part, "type") == "text"; };
  if (!parts.is_array() || !std::all_of(parts.begin(), parts.end(), is_text)) return;
  std::vector<std::string> lines;
  for (const Json& part : parts) lines.emplace_back(loose::text_at(part, "text"));
  message["content"] = base::join(lines, "\n");
}

Json removed_member(Json& holder, std::string_view key) {
  Json member = loose::taken(holder, key);
  if (!member.is_null()) holder.erase(std::string(key));
  return member;
}

}  // namespace

std::vector<std::string> drop_native_members(Json& holder, std::string_view kept) {
  std::vector<std::string> lost;
  if (const Json own = kept == kFromMessages ? Json() : removed_member(holder, kFromMessages); !own.is_null()) {
    if (erase_cache_marks(holder)) lost.emplace_back(kMarksLost);
    join_text_blocks(holder);
    const Json& thinking = loose::at(own, "thinking");
    const auto is_redacted = [](const Json& block) { return loose::at(block, "type") == "redacted_thinking"; };
    if (std::any_of(thinking.begin(), thinking.end(), is_redacted))
      lost.emplace_back("redacted_thinking reaches only an upstream of the Messages API, so it is left out");
  }
  if (const Json own = kept == kFromResponses ? Json() : removed_member(holder, kFromResponses); !own.is_null()) {
    const auto lose = [&](std::string_view what) {
      lost.push_back(fmt::format("{} reaches only an upstream of the Responses API, so it is left out", what));
    };
    // With "auto", the whole reasoning serves as well.
    if (own.contains("summary") && loose::at(own, "summary") != "auto") lose("reasoning.summary");
    if (own.contains("reasoning")) lose("encrypted_content");
    if (own.contains("phase")) lose("phase");
  }
  return lost;
}

}  // namespace miser::wire
