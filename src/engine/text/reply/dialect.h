#pragma once

#include <string>
#include <string_view>

#include "core/api/request.h"
#include "engine/text/chat_template.h"
#include "engine/text/grammar/notation.h"

namespace miser::text {

// How a model marks its reasoning.
struct ThinkFormat {
  std::string_view open = "<think>";
  std::string_view close = "</think>";
  std::string_view gap = "\n\n";  // before the answer
};

// How a model writes tool calls: open NAME middle ARGUMENTS, then any more as between NAME middle ARGUMENTS, and close.
// The arguments are an object.
struct CallFormat {
  std::string open;
  std::string middle;
  std::string between;  // empty if a reply can have only one call
  std::string close;
  grammar::Notation notation = grammar::Notation::json;

  std::string after_name() const { return notation == grammar::Notation::bare ? middle + "{" : middle; }

  // The tag at the start of `open`, such as <tool_call>. Without one, a call can only be the whole answer.
  std::string_view marker() const;
};

// What a model's replies may hold beside their text.
struct Dialect {
  enum class Tools {
    native,
    described,   // the template describes them but drops past calls, so miser writes those
    in_message,  // likewise, and it finds them in the system message
    generic,     // miser describes them, and rewrites past calls
    unread,      // the template describes them, in a format that miser cannot read, so only a forced call is parsed
  };

  Tools tools = Tools::generic;
  CallFormat calls;
  bool thinks = false;
  ThinkFormat thinking;
  bool has_system_turn = false;

  bool needs_tools_as_text() const { return tools != Tools::native && tools != Tools::unread; }

  // Learns it from what the template makes of a past call.
  static Dialect of(const ChatTemplate& chat_template, bool generic_tools);
};

}  // namespace miser::text
