#include "outline.h"

namespace miser::fuzz {

text::ReplyOutline outline_named(std::string_view digits) {
  using enum text::grammar::Notation;
  static const text::CallFormat kFormats[] = {
      {R"(<tool_call>[{"name": ")", R"(", "arguments": )", R"(}, {"name": ")", "}]</tool_call>"},
      {R"({"name": ")", R"(", "parameters": )", "", "}"},
      {"[TOOL_CALLS]", "[ARGS]", "[TOOL_CALLS]", ""},
      {"<tool_call>\n<function=", ">\n",
       "</function>\n</tool_call>\n<tool_call>\n<function=", "</function>\n</tool_call>", tags},
      {"<|tool_call>call:", "", "<tool_call|><|tool_call>call:", "<tool_call|>", bare}};
  const auto digit = [&](size_t at) { return at < digits.size() ? digits[at] & 15 : 0; };
  text::ReplyOutline outline = {.thinking = static_cast<text::ReplyOutline::Thinking>(digit(1) % 3),
                                .calls = kFormats[digit(0) % std::size(kFormats)]};
  outline.calls_follow_text = digit(2) % 2 == 1 && !outline.calls.marker().empty();
  if (outline.calls.notation == bare) outline.marks = {"<|channel>thought", "<channel|>", ""};
  return outline;
}

}  // namespace miser::fuzz
