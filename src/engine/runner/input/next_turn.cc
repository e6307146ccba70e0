#include "engine/runner/input/next_turn.h"

#include <algorithm>
#include <utility>

#include "engine/text/chat/repairs.h"

namespace miser::runner {
namespace {

// The step loop renders the opening, so nothing that a request chooses may make that slow.
constexpr size_t kMostOptionBytes = 1024;
constexpr size_t kMostReplyBytes = size_t{64} << 10;

// Some templates take only ids of nine letters and digits.
std::string call_id(int index) { return fmt::format("call{:05}", index); }

size_t common_length(std::span<const api::TokenId> a, std::span<const api::TokenId> b) {
  return std::ranges::mismatch(a, b).in1 - a.begin();
}

}  // namespace

std::shared_ptr<NextTurn> NextTurn::of(const api::Chat& chat, const schedule::Job& job, Encode encode) {
  if (job.scope.empty() || job.prefill_only || chat.prefill || !chat.add_generation_prompt) return nullptr;
  if (base::to_text(chat.template_options).size() + chat.reasoning_effort.size() > kMostOptionBytes) return nullptr;
  auto next = std::make_shared<NextTurn>();
  next->encode_ = std::move(encode);
  next->chat_ = {.template_options = chat.template_options, .reasoning_effort = chat.reasoning_effort};
  next->job_ = {.prompt = job.prompt,
                .tenant = schedule::Job::kOwn,
                .tier = api::Tier::flex,
                .scope = job.scope,
                .disk_scope = job.disk_scope,
                .prefill_only = true};
  next->job_.sampling.temperature = 0;
  for (const Json& message : chat.messages) {
    if (text::role_of(message) == "assistant")
      next->gets_reasoning_ = !text::text_at(message, "reasoning_content").empty();
  }
  return next;
}

void NextTurn::add(const api::Delta& delta) {
  text_ += delta.text;
  reasoning_ += delta.reasoning;
  api::join_calls(delta.calls, calls_);
}

Result<NextTurn::Tokens> NextTurn::encode(bool with_reply, const char* next_words) const {
  api::Chat chat = chat_;
  chat.messages.push_back({{"role", "user"}, {"content", "q"}});
  if (!with_reply) return encode_(chat);
  Json reply = {{"role", "assistant"}, {"content", text_}};
  // An agent's loop usually sends the reply back as it came, and a chat only its text.
  if (!reasoning_.empty() && gets_reasoning_.value_or(!calls_.empty())) reply["reasoning_content"] = reasoning_;
  for (const api::CallDelta& call : calls_) {
    MISER_ASSIGN(Json arguments, base::parse_json(call.arguments));
    reply["tool_calls"].push_back({{"id", call_id(call.index)},
                                   {"type", "function"},
                                   {"function", {{"name", call.name}, {"arguments", std::move(arguments)}}}});
  }
  chat.messages.push_back(std::move(reply));
  for (const api::CallDelta& call : calls_)
    chat.messages.push_back({{"role", "tool"}, {"tool_call_id", call_id(call.index)}, {"content", next_words}});
  if (calls_.empty()) chat.messages.push_back({{"role", "user"}, {"content", next_words}});
  return encode_(chat);
}

std::optional<NextTurn::Opening> NextTurn::opening() const {
  size_t bytes = text_.size() + reasoning_.size();
  for (const api::CallDelta& call : calls_) bytes += call.arguments.size();
  if (bytes > kMostReplyBytes) return std::nullopt;
  const Result<Tokens> asked = encode(false, "");
  const Result<Tokens> one = encode(true, "a");
  const Result<Tokens> other = encode(true, "7");
  if (!asked.ok() || !one.ok() || !other.ok()) return std::nullopt;

  // A template may drop the end of a prompt once the reply follows, such as an opening <think>.
  const size_t kept = common_length(*asked, *one);
  const size_t end = common_length(*one, *other);
  const std::span<const api::TokenId> dropped = std::span(*asked).subspan(kept);
  const std::span<const api::TokenId> prompt = job_.prompt;
  if (end <= kept || dropped.size() > prompt.size() || !std::ranges::equal(dropped, prompt.last(dropped.size())))
    return std::nullopt;

  Opening opening = {job_, static_cast<int>(prompt.size() - dropped.size())};
  Tokens& tokens = opening.job.prompt;
  tokens.resize(opening.known);
  // With one token more, since a prompt's last token never comes from the cache, and a snapshot is taken before it.
  const auto added = std::span(*one).first(std::min(end + 1, one->size())).subspan(kept);
  tokens.insert(tokens.end(), added.begin(), added.end());
  return opening;
}

}  // namespace miser::runner
