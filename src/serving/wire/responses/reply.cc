#include "serving/wire/responses/reply.h"

#include <ctime>
#include <utility>
#include <vector>

#include "serving/wire/openai/error.h"
#include "serving/wire/openai/logprobs.h"
#include "serving/wire/responses/custom_input.h"
#include "serving/wire/translation/parts_reply.h"

namespace miser::wire {
namespace {

// As text, since a tree of them takes ten times as much.
Json logprobs_json(std::span<const api::ScoredToken> scores) {
  if (scores.empty()) return Json::array();
  LogprobsText logprobs(Endpoint::chat, "");
  for (const api::ScoredToken& token : scores) logprobs.add(token);
  return base::opaque_json(fmt::format("[{}]", logprobs.chat_entries()));
}

// Codex compacts after the first of these, gives up after invalid_prompt, and tries again after the others.
std::string_view failure_code(const Error& error) {
  if (error.code == "context_length_exceeded") return error.code;
  if (error.kind == ErrorKind::overloaded) return "rate_limit_exceeded";
  return error.kind == ErrorKind::invalid || error.kind == ErrorKind::too_large ? "invalid_prompt" : "server_error";
}

class ResponsesReply final : public PartsReply {
 public:
  ResponsesReply(const ReplyForm& form, const api::ModelCard& card)
      : PartsReply(form.stream), form_(form.responses ? form.responses : std::make_shared<const ResponsesForm>()) {
    head_ = {{"id", form_->pending.id()}, {"object", "response"}, {"created_at", std::time(nullptr)},
             {"model", card.name},        {"error", nullptr},     {"incomplete_details", nullptr}};
    head_.update(form_->repeated);
    head_["store"] = form_->store != nullptr;
    if (form.tier) head_["service_tier"] = tier_name(*form.tier);
  }

 private:
  // The names of one kind of output item.
  struct Shape {
    const char* type;
    const char* id_prefix;
    const char* stem;  // of its events, if it has any
    const char* key;   // of its text
  };
  static constexpr Shape kReasoning = {"reasoning", "rs", "reasoning_text", "text"};
  static constexpr Shape kSummary = {"reasoning", "rs", "reasoning_summary_text", "text"};
  static constexpr Shape kMessage = {"message", "msg", "output_text", "text"};
  static constexpr Shape kRefusal = {"message", "msg", "refusal", "refusal"};
  static constexpr Shape kFunction = {"function_call", "fc", "function_call_arguments", "arguments"};
  static constexpr Shape kCustom = {"custom_tool_call", "ctc", "custom_tool_call_input", "input"};
  static constexpr Shape kSearch = {"tool_search_call", "tsc", nullptr, "arguments"};

  struct Item {
    const Shape* shape;
    std::string id;
    ResponseTool tool;
  };

  const Item& item_of(const Part& part) {
    const auto index = static_cast<size_t>(&part - parts().data());
    if (index < items_.size()) return items_[index];
    const ResponseTool tool = part.kind == Part::Kind::call ? form_->tools.called(part.name) : ResponseTool();
    const Shape* const shape = part.kind == Part::Kind::text             ? &kMessage
                               : part.kind == Part::Kind::refusal        ? &kRefusal
                               : part.is_summary                         ? &kSummary
                               : part.kind == Part::Kind::reasoning      ? &kReasoning
                               : tool.kind == ResponseTool::Kind::custom ? &kCustom
                               : tool.kind == ResponseTool::Kind::search ? &kSearch
                                                                         : &kFunction;
    return items_.emplace_back(Item{shape, form_->pending.item_id(shape->id_prefix, index), tool});
  }

  bool follows_items() const override { return true; }

  Json content(const Part& part) {
    if (part.is_summary) return {{"type", "summary_text"}, {"text", part.text}};
    Json json = {{"type", item_of(part).shape->stem}, {item_of(part).shape->key, part.text}};
    if (part.kind == Part::Kind::text)
      json.update({{"annotations", Json::array()}, {"logprobs", logprobs_json(part.scores)}});
    return json;
  }

  Json item_json(const Part& part, std::string_view status) {
    const auto& [shape, id, tool] = item_of(part);
    Json json = {{"id", id}, {"status", status}, {"type", shape->type}};
    if (part.kind != Part::Kind::call) {
      json.update(part.kind != Part::Kind::reasoning ? Json{{"role", "assistant"}} : Json{{"summary", Json::array()}});
      const bool is_empty = status == "in_progress" || (part.is_summary && part.text.empty());
      json[part.is_summary ? "summary" : "content"] = is_empty ? Json::array() : Json::array({content(part)});
      if (!part.phase.empty()) json["phase"] = part.phase;
      if (!part.encrypted.empty()) json["encrypted_content"] = part.encrypted;
      return json;
    }
    json["call_id"] = part.id;
    if (shape == &kSearch) {
      json.update({{"execution", "client"}, {shape->key, arguments_object(part)}});
      return json;
    }
    json.update({{"name", tool.name}, {shape->key, shape == &kCustom ? CustomInput().finish(part.text) : part.text}});
    if (!tool.space.empty()) json["namespace"] = tool.space;
    return json;
  }

  Json response(std::string_view status) {
    Json output = Json::array();
    for (const Part& part : parts()) {
      const bool was_stopped = &part == &parts().back() && (is_cut() || status == "failed");
      output.push_back(item_json(part, was_stopped || part.is_broken ? "incomplete" : "completed"));
    }
    Json json = head_;
    json["status"] = status;
    json["output"] = std::move(output);
    return json;
  }

  void tell(std::string_view type, const Json& members) {
    Json event = {{"type", fmt::format("response.{}", type)}, {"sequence_number", events_++}};
    event.update(members);
    emit(event);
  }

  void tell_of(const Part& part, std::string_view type, Json members) {
    members.update({{"item_id", item_of(part).id}, {"output_index", parts().size() - 1}});
    if (part.kind != Part::Kind::call) members[part.is_summary ? "summary_index" : "content_index"] = 0;
    tell(type, members);
  }

  void tell_delta(const Part& part, const std::string& piece, std::span<const api::ScoredToken> scores = {}) {
    const char* const stem = item_of(part).shape->stem;
    if (piece.empty() || stem == nullptr) return;
    Json members = {{"delta", piece}};
    if (part.kind == Part::Kind::text) members["logprobs"] = logprobs_json(scores);
    tell_of(part, fmt::format("{}.delta", stem), std::move(members));
  }

  void tell_of_start() {
    if (events_ > 0) return;
    for (const char* type : {"created", "in_progress"}) tell(type, {{"response", response("in_progress")}});
  }

  void started(const api::Accepted& /*accepted*/) override { tell_of_start(); }

  // Codex's idle timer counts only events. Later ones would make an SDK replace what it has gathered.
  void idled() override {
    if (events_ == 0) return tell_of_start();
    if (parts().empty()) tell("in_progress", {{"response", response("in_progress")}});
  }

  void opened(const Part& part) override {
    custom_input_ = {};
    tell("output_item.added", {{"output_index", parts().size() - 1}, {"item", item_json(part, "in_progress")}});
    if (part.kind != Part::Kind::call && !part.is_summary)
      tell_of(part, "content_part.added", {{"part", content(part)}});
  }

  void grew(const Part& part, const std::string& piece, std::span<const api::ScoredToken> scores) override {
    // An item that has only encrypted reasoning has no summary, so that begins with its first piece.
    if (part.is_summary && part.text.size() == piece.size())
      tell_of(part, "reasoning_summary_part.added", {{"part", content({.is_summary = true})}});
    tell_delta(part, item_of(part).shape == &kCustom ? custom_input_.read(part.text) : piece, scores);
  }

  // A custom tool also takes text that is not JSON.
  bool has_whole_arguments(const Part& call) override {
    if (form_->tools.called(call.name).kind != ResponseTool::Kind::custom) return PartsReply::has_whole_arguments(call);
    CustomInput input;
    input.read(call.text);
    return !input.is_open();
  }

  void closed(const Part& part) override {
    const auto& [shape, id, tool] = item_of(part);
    if (shape == &kCustom) tell_delta(part, custom_input_.finish(part.text));
    Json members = {{shape->key, shape == &kCustom ? custom_input_.text() : part.text}};
    if (shape == &kFunction) members["name"] = tool.name;
    if (shape == &kMessage) members["logprobs"] = logprobs_json(part.scores);
    if (shape->stem != nullptr && !(part.is_summary && part.text.empty())) {
      tell_of(part, fmt::format("{}.done", shape->stem), std::move(members));
      if (part.kind != Part::Kind::call)
        tell_of(part, part.is_summary ? "reasoning_summary_part.done" : "content_part.done", {{"part", content(part)}});
    }
    tell("output_item.done", {{"output_index", parts().size() - 1},
                              {"item", item_json(part, is_cut() || part.is_broken ? "incomplete" : "completed")}});
  }

  void failed(const Error& error) override {
    tell_of_start();
    Json whole = response("failed");
    whole["store"] = false;
    whole["error"] = {{"code", failure_code(error)}, {"message", error_json(error)["error"]["message"]}};
    tell("failed", {{"response", std::move(whole)}});
  }

  Json ended(const api::Finished& finished, base::TimePoint now) override {
    const char* const status = is_incomplete() ? "incomplete" : "completed";
    const api::Usage& usage = finished.usage;
    Json whole = response(status);
    if (is_incomplete()) {
      whole["incomplete_details"] = {
          {"reason", finish_reason() == api::FinishReason::filtered ? "content_filter" : "max_output_tokens"}};
    }
    // The schema requires these details as numbers, even where an upstream did not state them.
    whole["usage"] = {{"input_tokens", usage.prompt_tokens},
                      {"input_tokens_details",
                       {{"cached_tokens", usage.cached_tokens}, {"cache_write_tokens", cache_writes(finished)}}},
                      {"output_tokens", usage.completion_tokens},
                      {"output_tokens_details", {{"reasoning_tokens", usage.reasoning_tokens}}},
                      {"total_tokens", usage.prompt_tokens + usage.completion_tokens}};
    add_own_members(finished, now, whole);
    if (form_->store && !form_->store->keep(form_->pending, whole)) {
      whole["store"] = false;
      whole["warnings"].push_back(
          "the response is not stored: its conversation passes a quarter of --stored-responses");
    }
    if (is_stream()) tell(status, {{"response", whole}});
    return whole;
  }

  std::shared_ptr<const ResponsesForm> form_;
  Json head_;
  std::vector<Item> items_;   // for each part
  CustomInput custom_input_;  // of the open part
  int events_ = 0;
};

}  // namespace

std::unique_ptr<ReplyWriter> make_responses_reply(const ReplyForm& form, const api::ModelCard& card) {
  return std::make_unique<ResponsesReply>(form, card);
}

}  // namespace miser::wire
