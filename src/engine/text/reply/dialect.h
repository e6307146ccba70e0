#pragma once

#include <string>
#include <string_view>

#include "core/api/request.h"
#include "engine/text/chat_template.h"

namespace miser::text {

inline constexpr std::string_view kThinkOpen = "<think>";
inline constexpr std::string_view kThinkClose = "</think>";

// How a model writes tool calls: open NAME middle ARGUMENTS, then any more as between NAME middle ARGUMENTS, and close.
// The arguments are a JSON object.
struct CallFormat {
  std::string open;
  std::string middle;
  std::string between;  // empty if a reply can have only one call
  std::string close;

  // The tag at the start of `open`, such as <tool_call>. Without one, a call can only be the whole answer.
  std::string_view marker() const;

  bool operator==(const CallFormat&) const = default;
};

// What a model's replies may hold beside their text.
struct Dialect {
  enum class Tools {
    native,
    generic,  // miser describes them, and rewrites past calls
    unread,   // the template describes them, in a format that miser cannot read, so only a forced call is parsed
  };

  Tools tools = Tools::generic;
  CallFormat calls;
  bool thinks = false;
  bool has_system_turn = false;

  // Learns it from what the template makes of a past call.
  static Dialect of(const ChatTemplate& chat_template, bool generic_tools);
};

// The same conversation for a template that knows no tools.
api::Chat with_generic_tools(api::Chat chat, const Dialect& dialect);

}  // namespace miser::text
