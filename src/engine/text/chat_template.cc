#include "engine/text/chat_template.h"

#include <algorithm>
#include <array>

#include "core/api/documents.h"
#include "core/base/file.h"
#include "engine/text/chat_template_files.h"
#include "engine/text/chat_variables.h"
#include "engine/text/jinja/template.h"

namespace miser::text {
namespace {

constexpr std::string_view kAdvice = "use /v1/completions, or name a template with --chat-template";
constexpr std::array<std::string_view, 10> kReservedVariables = {
    "messages",  "tools",     "add_generation_prompt", "bos_token", "eos_token", "unk_token", "sep_token", "pad_token",
    "cls_token", "mask_token"};

// Learns what a template does with instructions and documents by rendering a few short conversations.
class Probe {
 public:
  Probe(const jinja::Template& program, const SpecialTokens& tokens) : program_(program), tokens_(tokens) {
    if (run({"user"}) != Outcome::refused) return;
    // A template for tool use may work only with tools.
    tools_ = *base::parse_json(R"([{"type": "function", "function": {"name": "f", "description": "d",
        "parameters": {"type": "object", "properties": {}, "required": []}}}])");
  }

  InstructionRules rules(std::string_view source) const {
    InstructionRules found;
    // A template that prints whatever role it is given does not thereby know the role.
    const bool names_developer =
        source.find("'developer'") != std::string_view::npos || source.find("\"developer\"") != std::string_view::npos;
    found.developer_role = names_developer && run({"developer", "user"}) == Outcome::kept;
    const char* other = found.developer_role ? "developer" : "system";
    found.drops_all = run({"system", "user"}) == Outcome::dropped;
    found.several_leading = run({"system", other, "system", "user"}) == Outcome::kept;
    found.drops_later = run({"system", "user", "assistant", other, "system", "user"}) == Outcome::dropped;
    return found;
  }

  bool shows_documents() const {
    const Json documents = Json::array({{{"text", "271828"}}});
    const auto shows = [](const Result<MarkedText>& prompt) {
      return prompt.ok() && prompt->text.find("271828") != std::string::npos;
    };
    const Result<MarkedText> instructed = render(chat_of({"system", "user"}, documents));
    return shows(render(chat_of({"user"}, documents))) && (!instructed.ok() || shows(instructed));
  }

 private:
  enum class Outcome { kept, dropped, refused };

  static constexpr int64_t kSteps = 1'000'000;

  api::Chat chat_of(std::initializer_list<const char*> roles, const Json& documents = Json::array()) const {
    api::Chat chat;
    chat.documents = documents;
    chat.tools = tools_;
    for (const char* role : roles) {
      chat.messages.push_back({{"role", role}, {"content", fmt::format("314159{}", chat.messages.size())}});
    }
    return chat;
  }

  Result<MarkedText> render(const api::Chat& chat) const {
    return program_.render(
        [&](jinja::Dict& variables) { set_chat_variables(chat, tokens_, {}, Blank::absent, variables); }, {kSteps});
  }

  Outcome run(std::initializer_list<const char*> roles) const {
    const api::Chat chat = chat_of(roles);
    const Result<MarkedText> prompt = render(chat);
    if (!prompt.ok()) return Outcome::refused;
    const auto shown = [&](const Json& message) {
      return prompt->text.find(message["content"].get_ref<const std::string&>()) != std::string::npos;
    };
    const auto lost = [&](const Json& message) { return is_instruction(message) && !shown(message); };
    // One that shows no message as it is, such as a fixed text, tells nothing.
    const bool dropped = std::any_of(chat.messages.begin(), chat.messages.end(), lost) && shown(chat.messages.back());
    return dropped ? Outcome::dropped : Outcome::kept;
  }

  const jinja::Template& program_;
  const SpecialTokens& tokens_;
  Json tools_;
};

Status check_chat(const api::Chat& chat, const SpecialTokens& tokens) {
  const auto is_object = [](const Json& message) { return message.is_object(); };
  if (!chat.messages.is_array() || !std::all_of(chat.messages.begin(), chat.messages.end(), is_object)) {
    return invalid_field("messages", "must be a list of objects");
  }
  for (const auto& option : chat.template_options.items()) {
    const std::string& name = option.key();
    if (tokens.contains(name) || std::count(kReservedVariables.begin(), kReservedVariables.end(), name) > 0) {
      return invalid_field("chat_template_kwargs", "may not set {}", name);
    }
  }
  return {};
}

}  // namespace

struct ChatTemplate::Variant {
  jinja::Template program;
  InstructionRules rules;
  bool shows_documents = false;
  std::string source;

  static Result<std::shared_ptr<const Variant>> parse(std::string_view source, const SpecialTokens& tokens) {
    MISER_ASSIGN(const jinja::Template parsed, jinja::Template::parse(source));
    const Probe probe(parsed, tokens);
    return std::make_shared<const Variant>(Variant{
        parsed, probe.rules(source), parsed.reads("documents") && probe.shows_documents(), std::string(source)});
  }
};

Result<ChatTemplate> ChatTemplate::parse(std::string_view source, const SpecialTokens& tokens) {
  ChatTemplate made;
  made.tokens_ = tokens;
  MISER_ASSIGN(made.plain_.variant, Variant::parse(source, tokens));
  made.with_tools_ = made.plain_;
  return made;
}

Result<ChatTemplate> ChatTemplate::load(const weights::Checkpoint& checkpoint, const std::string& override_path) {
  ChatTemplate made;
  MISER_ASSIGN(made.tokens_, read_special_tokens(checkpoint));
  if (!override_path.empty()) {
    MISER_ASSIGN(const std::string source, base::read_text_file(override_path));
    if (source.find_first_not_of(" \t\r\n") == std::string::npos) return invalid("{} is empty", override_path);
    Result<ChatTemplate> parsed = parse(source, made.tokens_);
    if (!parsed.ok()) return parsed.error().within(override_path);
    return parsed;
  }

  MISER_ASSIGN(const TemplateSources sources, read_template_sources(checkpoint));
  const auto compile = [&made](const std::optional<std::string>& source, std::string_view what, Choice& choice) {
    if (!source || source->empty()) {
      choice.problem = invalid("this model has no {}: {}", what, kAdvice);
    } else if (const auto parsed = Variant::parse(*source, made.tokens_); parsed.ok()) {
      choice.variant = *parsed;
    } else {
      choice.problem = invalid("this model's {} does not parse ({}): {}", what, parsed.error().message, kAdvice);
    }
  };
  compile(sources.plain, sources.with_tools ? "default chat template" : "chat template", made.plain_);
  if (sources.with_tools) {
    compile(sources.with_tools, "chat template for tools", made.with_tools_);
  } else {
    made.with_tools_ = made.plain_;
  }
  return made;
}

bool ChatTemplate::uses_tools() const { return with_tools_.variant && with_tools_.variant->program.reads("tools"); }

bool ChatTemplate::mentions(std::string_view text) const {
  return plain_.variant && plain_.variant->source.find(text) != std::string::npos;
}

Result<MarkedText> ChatTemplate::render(const api::Chat& chat) const {
  const Choice& choice = chat.tools.empty() ? plain_ : with_tools_;
  if (choice.problem) return *choice.problem;
  MISER_TRY(check_chat(chat, tokens_));
  if (!chat.documents.empty() && !choice.variant->shows_documents) return render(api::with_documents_in_message(chat));
  const InstructionRules& rules = choice.variant->rules;
  if (rules.drops_all && std::any_of(chat.messages.begin(), chat.messages.end(), is_instruction)) {
    return invalid_field("messages", "may hold no system or developer message: the chat template would leave it out");
  }

  Error error;
  for (const Blank blank : {Blank::absent, Blank::null, Blank::empty}) {
    Result<MarkedText> prompt = choice.variant->program.render(
        [&](jinja::Dict& variables) { set_chat_variables(chat, tokens_, rules, blank, variables); });
    if (prompt.ok()) return prompt;
    error = prompt.error();
    if (error.code == jinja::kLimitCode || !has_blanks(chat)) break;
  }
  if (error.code == jinja::kRaisedCode) {
    return invalid_field("messages", "were refused by the chat template: {}", error.message);
  }
  return invalid_field("messages", "could not be rendered by the chat template: {}", error.message);
}

}  // namespace miser::text
