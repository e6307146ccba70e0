#include "serving/wire/responses_reply.h"

#include <ctime>

#include "serving/wire/openai_logprobs.h"
#include "serving/wire/parts_reply.h"

namespace miser::wire {
namespace {

Json logprobs_json(std::span<const api::ScoredToken> scores) {
  if (scores.empty()) return Json::array();
  LogprobsText logprobs(Endpoint::chat, "");
  for (const api::ScoredToken& token : scores) logprobs.add(token);
  std::string text;
  logprobs.flush(text);
  return Json::parse(text)["content"];
}

class ResponsesReply final : public PartsReply {
 public:
  ResponsesReply(const ReplyForm& form, const api::ModelCard& card) : PartsReply(form.stream) {
    head_ = {{"id", new_reply_id("resp_")}, {"object", "response"}, {"created_at", std::time(nullptr)},
             {"model", card.name},          {"error", nullptr},     {"incomplete_details", nullptr}};
    head_.update(form.repeated);
    if (form.tier) head_["service_tier"] = tier_name(*form.tier);
  }

 private:
  using Kind = Part::Kind;

  static std::string item_id(const Part& part) {
    return (part.kind == Kind::text ? "msg_" : part.kind == Kind::call ? "fc_" : "rs_") + part.id;
  }

  static const char* stem(const Part& part) {
    return part.kind == Kind::text   ? "output_text"
           : part.kind == Kind::call ? "function_call_arguments"
                                     : "reasoning_text";
  }

  static Json content(const Part& part) {
    Json json = {{"type", stem(part)}, {"text", part.text}};
    if (part.kind == Kind::text)
      json.update({{"annotations", Json::array()}, {"logprobs", logprobs_json(part.scores)}});
    return json;
  }

  static Json item(const Part& part, std::string_view status) {
    Json json = {{"id", item_id(part)}, {"status", status}};
    if (part.kind == Kind::call) {
      json.update({{"type", "function_call"}, {"call_id", part.id}, {"name", part.name}, {"arguments", part.text}});
      return json;
    }
    json.update(part.kind == Kind::text ? Json{{"type", "message"}, {"role", "assistant"}}
                                        : Json{{"type", "reasoning"}, {"summary", Json::array()}});
    json["content"] = status == "in_progress" ? Json::array() : Json::array({content(part)});
    return json;
  }

  bool is_cut() const { return finish_reason() == api::FinishReason::length || is_filtered(); }
  bool is_filtered() const { return finish_reason() == api::FinishReason::filtered; }

  Json response(std::string_view status) const {
    Json json = head_;
    json.update({{"status", status}, {"output", Json::array()}});
    for (const Part& part : parts()) {
      json["output"].push_back(
          item(part, &part == &parts().back() && status != "completed" ? "incomplete" : "completed"));
    }
    return json;
  }

  void tell(std::string_view type, const Json& members) {
    Json event = {{"type", fmt::format("response.{}", type)}, {"sequence_number", events_++}};
    event.update(members);
    emit(event);
  }

  void tell_of(const Part& part, std::string_view type, Json members) {
    members.update({{"item_id", item_id(part)}, {"output_index", parts().size() - 1}});
    if (part.kind != Kind::call) members["content_index"] = 0;
    tell(type, members);
  }

  void started(const api::Accepted& /*accepted*/) override {
    for (const char* type : {"created", "in_progress"}) tell(type, {{"response", response("in_progress")}});
  }

  void opened(const Part& part) override {
    tell("output_item.added", {{"output_index", parts().size() - 1}, {"item", item(part, "in_progress")}});
    if (part.kind != Kind::call) tell_of(part, "content_part.added", {{"part", content(part)}});
  }

  void grew(const Part& part, const std::string& piece, std::span<const api::ScoredToken> scores) override {
    Json members = {{"delta", piece}};
    if (part.kind == Kind::text) members["logprobs"] = logprobs_json(scores);
    tell_of(part, fmt::format("{}.delta", stem(part)), std::move(members));
  }

  void closed(const Part& part) override {
    Json members =
        part.kind == Kind::call ? Json{{"name", part.name}, {"arguments", part.text}} : Json{{"text", part.text}};
    if (part.kind == Kind::text) members["logprobs"] = logprobs_json(part.scores);
    tell_of(part, fmt::format("{}.done", stem(part)), std::move(members));
    if (part.kind != Kind::call) tell_of(part, "content_part.done", {{"part", content(part)}});
    tell("output_item.done",
         {{"output_index", parts().size() - 1}, {"item", item(part, is_cut() ? "incomplete" : "completed")}});
  }

  void failed(const Error& error) override {
    Json whole = response("failed");
    whole["error"] = {{"code", error.kind == ErrorKind::overloaded ? "rate_limit_exceeded" : "server_error"},
                      {"message", error.message}};
    tell("failed", {{"response", std::move(whole)}});
  }

  Json ended(const api::Finished& finished, base::TimePoint now) override {
    const char* const status = is_cut() ? "incomplete" : "completed";
    const api::Usage& usage = finished.usage;
    Json whole = response(status);
    if (is_cut()) whole["incomplete_details"] = {{"reason", is_filtered() ? "content_filter" : "max_output_tokens"}};
    whole["usage"] = {{"input_tokens", usage.prompt_tokens},
                      {"input_tokens_details", {{"cached_tokens", usage.cached_tokens}, {"cache_write_tokens", 0}}},
                      {"output_tokens", usage.completion_tokens},
                      {"output_tokens_details", {{"reasoning_tokens", usage.reasoning_tokens}}},
                      {"total_tokens", usage.prompt_tokens + usage.completion_tokens}};
    add_own_members(finished, now, whole);
    tell(status, {{"response", whole}});
    return whole;
  }

  Json head_;
  int events_ = 0;
};

}  // namespace

std::unique_ptr<ReplyWriter> make_responses_reply(const ReplyForm& form, const api::ModelCard& card) {
  return std::make_unique<ResponsesReply>(form, card);
}

}  // namespace miser::wire
