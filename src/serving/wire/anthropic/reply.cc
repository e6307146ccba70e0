#include "serving/wire/reply_writer.h"

#include <algorithm>

#include "serving/wire/client/native_members.h"
#include "serving/wire/loose_json.h"
#include "serving/wire/openai/error.h"
#include "serving/wire/translation/parts_reply.h"

namespace miser::wire {
namespace {

class MessagesReply final : public PartsReply {
 public:
  MessagesReply(const ReplyForm& form, const api::ModelCard& card)
      : PartsReply(form.stream),
        head_(Json{{"id", new_reply_id("msg_")},
                   {"type", "message"},
                   {"role", "assistant"},
                   {"model", card.name},
                   {"content", Json::array()}}) {}

 private:
  static Json usage_json(const api::Usage& usage, int written = 0) {
    return {{"input_tokens", usage.prompt_tokens - usage.cached_tokens - written},
            {"cache_read_input_tokens", usage.cached_known ? Json(usage.cached_tokens) : Json()},
            {"cache_creation_input_tokens", usage.cached_known || written > 0 ? Json(written) : Json()},
            {"output_tokens", usage.completion_tokens}};
  }

  static Json block(const Part& part) {
    if (part.kind == Part::Kind::text || part.kind == Part::Kind::refusal)
      return {{"type", "text"}, {"text", part.text}};
    if (part.kind == Part::Kind::reasoning) return {{"type", "thinking"}, {"thinking", part.text}, {"signature", ""}};
    return {{"type", "tool_use"}, {"id", part.id}, {"name", part.name}, {"input", arguments_object(part)}};
  }

  size_t index() const { return parts().size() - 1; }

  void started(const api::Accepted& accepted) override {
    Json message = head_;
    message.update({{"stop_reason", nullptr},
                    {"stop_sequence", nullptr},
                    {"usage", usage_json({.prompt_tokens = accepted.prompt_tokens, .cached_known = false})}});
    emit({{"type", "message_start"}, {"message", std::move(message)}});
  }

  void opened(const Part& part) override {
    emit({{"type", "content_block_start"}, {"index", index()}, {"content_block", block(part)}});
  }

  void grew(const Part& part, const std::string& piece, std::span<const api::ScoredToken> /*scores*/) override {
    constexpr std::pair<const char*, const char*> kNames[] = {{"thinking_delta", "thinking"},
                                                              {"text_delta", "text"},
                                                              {"input_json_delta", "partial_json"},
                                                              {"text_delta", "text"}};
    const auto [type, key] = kNames[static_cast<size_t>(part.kind)];
    emit({{"type", "content_block_delta"}, {"index", index()}, {"delta", {{"type", type}, {key, piece}}}});
  }

  void closed(const Part& /*part*/) override { emit({{"type", "content_block_stop"}, {"index", index()}}); }

  void idled() override { emit({{"type", "ping"}}); }

  void failed(const Error& error) override { emit(anthropic_error_json(error, http_status(error))); }

  // Agents run the calls only after tool_use, whatever an upstream gave as its reason.
  std::string_view stop_reason() const {
    if (is_cut() && loose::is_among(native_finish_reason(), kOwnStopReasons)) return native_finish_reason();
    if (is_incomplete()) return finish_reason() == api::FinishReason::filtered ? "refusal" : "max_tokens";
    if (std::ranges::count(parts(), Part::Kind::refusal, &Part::kind) > 0) return "refusal";
    if (std::ranges::count(parts(), Part::Kind::call, &Part::kind) > 0) return "tool_use";
    return stop_string().empty() ? "end_turn" : "stop_sequence";
  }

  Json ended(const api::Finished& finished, base::TimePoint now) override {
    const std::string_view reason = stop_reason();
    const Json ending = {{"stop_reason", reason},
                         {"stop_sequence", reason == "stop_sequence" ? Json(stop_string()) : Json()}};
    Json totals = {{"usage", usage_json(finished.usage, cache_writes(finished))}};
    add_own_members(finished, now, totals);
    Json event = {{"type", "message_delta"}, {"delta", ending}};
    event.update(totals);
    emit(event);
    emit({{"type", "message_stop"}});

    Json message = head_;
    for (const Part& part : parts()) message["content"].push_back(block(part));
    message.update(ending);
    message.update(totals);
    return message;
  }

  Json head_;
};

}  // namespace

std::unique_ptr<ReplyWriter> make_messages_reply(const ReplyForm& form, const api::ModelCard& card) {
  return std::make_unique<MessagesReply>(form, card);
}

}  // namespace miser::wire
