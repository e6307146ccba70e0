#include "engine/text/reply/dialect.h"

#include <algorithm>
#include <optional>

#include "core/base/reasoning_tags.h"
#include "core/base/words.h"

namespace miser::text {
namespace {

constexpr std::string_view kProbeName = "probe_name";
constexpr std::string_view kProbeArguments = R"({"probe_key": 1})";
constexpr std::string_view kProbeId = "probe1234";
constexpr std::string_view kProbeText = "probe text";

constexpr std::pair<grammar::Notation, std::string_view> kProbeSpellings[] = {
    {grammar::Notation::json, kProbeArguments},
    {grammar::Notation::tags, "<parameter=probe_key>\n1\n</parameter>\n"},
    {grammar::Notation::inline_tags, "<parameter=probe_key>1</parameter>\n"},
    {grammar::Notation::keyed_tags, "<arg_key>probe_key</arg_key>\n<arg_value>1</arg_value>\n"},
    {grammar::Notation::bare, "{probe_key:1}"}};

// Gemma 4's turn does not end after its calls: it goes on with their results.
constexpr std::string_view kResultsFollow = "<|tool_response>";

constexpr ThinkFormat kThinkFormats[] = {
    {base::kGemmaThinkTags.open, base::kGemmaThinkTags.close, ""},  // Gemma 4
    {"<|channel|>analysis<|message|>", "<|end|><|start|>assistant", "", "<|channel|>final<|message|>", "", true, true},
    {base::kCommandThinkTags.open, base::kCommandThinkTags.close, "", "<|START_RESPONSE|>", "<|END_RESPONSE|>",
     true},                                                                            // Command R7B
    {base::kThinkTags.open, base::kThinkTags.close, "", "<response>", "</response>"},  // Granite 3.3
    {base::kMistralThinkTags.open, base::kMistralThinkTags.close, ""},                 // Mistral
    {base::kSeedThinkTags.open, base::kSeedThinkTags.close, ""},
    {base::kApertusThinkTags.open, base::kApertusThinkTags.close, ""},  // Apertus
    {}};

bool knows(const ChatTemplate& chat_template, const ThinkFormat& format) {
  if (format.answer_open.empty()) return chat_template.mentions(format.close);
  return chat_template.mentions(format.open) && chat_template.mentions(format.answer_open);
}

// gpt-oss names the function as the recipient of a message, before or after the message's channel.
CallFormat harmony_format() {
  return {.open = " to=functions.",
          .middle = "<|channel|>commentary <|constrain|>json<|message|>",
          .open_pattern = R"((<\|channel\|>(commentary|analysis) | ?)to=functions\.)",
          .middle_pattern = R"((<\|channel\|>(commentary|analysis))? ?((<\|constrain\|>)?json)?<\|message\|)"};
}

CallFormat command_format() {
  return {.open = "<|START_ACTION|>[\n    {\"tool_call_id\": \"0\", \"tool_name\": \"",
          .middle = R"(", "parameters": )",
          .between = "},\n    {\"tool_call_id\": \"1\", \"tool_name\": \"",
          .close = "}\n]<|END_ACTION|>"};
}

CallFormat list_format(std::string_view open, std::string_view close) {
  return {.open = fmt::format(R"({}[{{"name": ")", open),
          .middle = R"(", "arguments": )",
          .between = R"(}, {"name": ")",
          .close = fmt::format("}}]{}", close)};
}

// What SmolLM3's template asks for.
CallFormat hermes_format() {
  const std::string open = "<tool_call>\n{\"name\": \"";
  const std::string close = "}\n</tool_call>";
  return {.open = open, .middle = R"(", "arguments": )", .between = close + "\n" + open, .close = close};
}

std::optional<std::string> render_turn(const ChatTemplate& chat_template, int calls) {
  const Json arguments = *base::parse_json(kProbeArguments);
  const Json schema = *base::parse_json(
      R"({"type": "object", "properties": {"probe_key": {"type": "integer", "description": "d"}}, "required": []})");
  api::Chat chat = {.add_generation_prompt = false};
  chat.tools.push_back(
      {{"type", "function"}, {"function", {{"name", kProbeName}, {"description", "d"}, {"parameters", schema}}}});
  Json turn = {{"role", "assistant"}, {"content", calls == 0 ? kProbeText : ""}};
  for (int i = 0; i < calls; ++i) {
    turn["tool_calls"].push_back(
        {{"id", kProbeId}, {"type", "function"}, {"function", {{"name", kProbeName}, {"arguments", arguments}}}});
  }
  chat.messages = Json::array({{{"role", "user"}, {"content", "q"}}, turn});
  const Result<MarkedText> prompt = chat_template.render(chat, ChatTemplate::Fit::as_given);
  return prompt.ok() ? std::optional(prompt->text) : std::nullopt;
}

// What stands around the names and arguments of a turn's calls. Empty if the turn is not of that form.
std::vector<std::string> call_pieces(const ChatTemplate& chat_template, int calls, std::string_view arguments) {
  const std::optional<std::string> plain = render_turn(chat_template, 0);
  std::optional<std::string> text = render_turn(chat_template, calls);
  const size_t start = plain ? plain->find(kProbeText) : std::string::npos;
  if (!text || start == std::string::npos) return {};
  const std::string ending =
      text->ends_with(kResultsFollow) ? std::string(kResultsFollow) : plain->substr(start + kProbeText.size());
  if (!text->starts_with(plain->substr(0, start)) || !text->substr(start).ends_with(ending)) return {};
  *text = text->substr(start, text->size() - start - ending.size());
  // Mistral's templates repeat the id that the server gave a call.
  for (const std::string& id : {fmt::format(R"(, "id": "{}")", kProbeId), fmt::format("[CALL_ID]{}", kProbeId)}) {
    for (size_t at = 0; (at = text->find(id, at)) != std::string::npos;) text->erase(at, id.size());
  }
  std::vector<std::string> pieces;
  std::string_view rest = base::trimmed(*text);
  for (int i = 0; i < 2 * calls; ++i) {
    const std::string_view slot = i % 2 == 0 ? kProbeName : arguments;
    const size_t at = rest.find(slot);
    if ((at == 0 && i % 2 == 0) || at == std::string_view::npos) return {};
    pieces.emplace_back(rest.substr(0, at));
    rest.remove_prefix(at + slot.size());
  }
  pieces.emplace_back(rest);
  const auto has_more = [](const std::string& piece) { return piece.find("probe") != std::string::npos; };
  return std::ranges::any_of(pieces, has_more) ? std::vector<std::string>() : pieces;
}

std::optional<CallFormat> learn_format(const ChatTemplate& chat_template) {
  for (const auto& [notation, arguments] : kProbeSpellings) {
    const std::vector<std::string> one = call_pieces(chat_template, 1, arguments);
    if (one.empty()) continue;
    const std::vector<std::string> two = call_pieces(chat_template, 2, arguments);
    // Kimi's template numbers the calls.
    const auto unnumbered = [](std::string text) {
      std::ranges::replace(text, '1', '0');
      return text;
    };
    const bool repeats =
        !two.empty() && two[0] == one[0] && unnumbered(two[3]) == unnumbered(one[1]) && two[4] == one[2];
    const CallFormat format = {
        .open = one[0], .middle = one[1], .between = repeats ? two[2] : "", .close = one[2], .notation = notation};
    const bool ends_name = !format.middle.empty() || notation == grammar::Notation::bare;
    if (ends_name && (grammar::tags_of(notation) == nullptr || !format.close.empty())) return format;
  }
  return std::nullopt;
}

}  // namespace

std::span<const ThinkFormat> think_formats() { return kThinkFormats; }

// A list within one tag is what SmolLM2 was trained on, and other models follow it from the description.
CallFormat CallFormat::generic() { return list_format("<tool_call>", "</tool_call>"); }

std::string_view CallFormat::marker() const {
  const size_t end = open.starts_with('<')   ? open.find('>')
                     : open.starts_with('[') ? open.find(']')
                                             : std::string::npos;
  return std::string_view(open).substr(0, end + 1);
}

Dialect Dialect::of(const ChatTemplate& chat_template, bool generic_tools) {
  Dialect dialect = {.calls = CallFormat::generic(), .shows_calls = chat_template.quirks(true).shows_calls};
  const auto* const thinking =
      std::ranges::find_if(kThinkFormats, [&](const ThinkFormat& format) { return knows(chat_template, format); });
  dialect.thinks = thinking != std::end(kThinkFormats);
  if (dialect.thinks) dialect.thinking = *thinking;
  const auto with = [&](Tools tools, CallFormat calls) {
    dialect.tools = tools;
    dialect.calls = std::move(calls);
    return dialect;
  };
  if (generic_tools) return dialect;
  if (!chat_template.uses_tools()) {
    if (!chat_template.mentions("<|/tool|>")) return dialect;
    return with(Tools::in_message, list_format("<|tool_call|>", "<|/tool_call|>"));
  }
  // These two begin a turn with calls otherwise than one with text, so the probe cannot tell where the calls begin.
  if (chat_template.mentions("<|channel|>commentary")) return with(Tools::native, harmony_format());
  if (chat_template.mentions("<|START_ACTION|>")) return with(Tools::native, command_format());
  if (const std::optional<CallFormat> learned = learn_format(chat_template)) return with(Tools::native, *learned);
  const std::optional<std::string> turn = render_turn(chat_template, 1);
  const bool drops_calls = turn && turn == render_turn(chat_template, 2);
  if (drops_calls && turn->find("<tool_call>\n{") != std::string::npos) return with(Tools::described, hermes_format());
  if (drops_calls && turn->find("<|tool_call|> followed by a JSON list") != std::string::npos)
    return with(Tools::described, list_format("<|tool_call|>", ""));
  return with(Tools::unread, CallFormat::generic());
}

}  // namespace miser::text
