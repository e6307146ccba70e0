#include "serving/wire/client/events.h"

#include <algorithm>
#include <utility>

#include "serving/wire/client/figures.h"
#include "serving/wire/client/native_members.h"
#include "serving/wire/loose_json.h"

namespace miser::wire {
namespace {

using namespace nodes;

// Messages

// output_tokens is read only at the end: message_start states a token or two before any has come.
void read_messages_usage(const Node& usage, bool is_final, EventState& state, StatedFigures& figures) {
  if (!node_as<dom::object>(usage)) return;
  const bool has_prompt = count_at(usage["input_tokens"]) + count_at(usage["cache_read_input_tokens"]) > 0 ||
                          count_at(usage["cache_creation_input_tokens"]) > 0;
  if (has_prompt) {
    set_count(state.uncached_tokens, number_at(usage["input_tokens"]));
    set_count(figures.cache_write_tokens, number_at(usage["cache_creation_input_tokens"]));
    set_count(figures.cached_tokens, number_at(usage["cache_read_input_tokens"]));
    set_count(figures.prompt_tokens, static_cast<double>(state.uncached_tokens.value_or(0)) +
                                         figures.cache_write_tokens.value_or(0) + figures.cached_tokens.value_or(0));
  }
  if (!is_final) return;
  set_count(figures.output_tokens, number_at(usage["output_tokens"]));
  set_count(figures.reasoning_tokens, number_at(usage["output_tokens_details"]["thinking_tokens"]));
  figures.has_usage = figures.prompt_tokens.has_value();
}

// Anthropic wants a turn's thinking back beside its calls. As `reasoning_details`, CallNotes keeps it for that.
void keep_thinking(const Node& piece, std::optional<double> index, const EventState& state, Chunk::Choice& choice) {
  if (!state.relays) return;
  std::optional<int> place;
  set_count(place, index);
  Json detail = {{"type", "reasoning.text"}, {"index", place.value_or(0)}};
  if (is_filled(piece["thinking"])) detail["text"] = string_at(piece["thinking"]);
  if (is_filled(piece["signature"])) detail["signature"] = string_at(piece["signature"]);
  if (string_at(piece["type"]) == "redacted_thinking")
    detail.update({{"type", "reasoning.encrypted"}, {"data", string_at(piece["data"])}});
  if (detail.size() > 2) choice.unknown["message"]["reasoning_details"].push_back(std::move(detail));
}

// In a stream, a block starts empty, and a call's input as {}.
void read_content_block(const Node& block, std::optional<double> index, EventState& state, Chunk::Choice& choice) {
  const std::string_view type = string_at(block["type"]);
  if (type == "text") choice.text += string_at(block["text"]);
  if (type == "thinking") choice.reasoning += string_at(block["thinking"]);
  if (type.ends_with("thinking")) keep_thinking(block, index, state, choice);
  if (type == "tool_use") {
    choice.calls.push_back({.index = index,
                            .id = std::string(string_at(block["id"])),
                            .name = std::string(string_at(block["name"])),
                            .arguments = is_filled(block["input"]) ? node_text(block["input"]) : ""});
  } else if (type.ends_with("tool_use")) {
    state.server_call = index;
  }
}

void read_block_delta(const Node& delta, std::optional<double> index, const EventState& state, Chunk::Choice& choice) {
  choice.text = string_at(delta["text"]);
  choice.reasoning = string_at(delta["thinking"]);
  if (choice.text.empty()) keep_thinking(delta, index, state, choice);
  const std::string_view arguments = string_at(delta["partial_json"]);
  if (!arguments.empty() && !(index && index == state.server_call))
    choice.calls.push_back({.index = index, .arguments = std::string(arguments)});
}

void read_stop(const Node& holder, Chunk::Choice& choice) {
  choice.finish_reason = string_at(holder["stop_reason"]);
  choice.stop = string_at(holder["stop_sequence"]);
  // A chat has only "length" for these. OpenRouter, too, puts the provider's own word beside it.
  if (loose::is_among(choice.finish_reason, kOwnStopReasons))
    choice.unknown["choice"]["native_finish_reason"] = choice.finish_reason;
}

// Responses

// For the first piece of a message or a reasoning item.
void note_item_start(bool is_summary, const EventState& state, Chunk::Choice& choice) {
  if (!state.relays) return;
  if (!choice.reasoning.empty()) choice.item_note = {{"opens", "reasoning"}, {"is_summary", is_summary}};
  if (!choice.text.empty() && !state.phase.empty()) choice.item_note = {{"opens", "message"}, {"phase", state.phase}};
}

// Only a finished item has all of its encrypted_content. `is_new` says that none of its text has come before.
void note_encrypted_reasoning(const Node& item, bool is_new, const EventState& state, Chunk::Choice& choice) {
  const std::string_view encrypted = string_at(item["encrypted_content"]);
  if (!state.relays || encrypted.empty() || string_at(item["type"]) != "reasoning") return;
  if (is_new) choice.item_note["opens"] = "reasoning";
  choice.item_note["encrypted_content"] = encrypted;
}

// Returns whether it had anything. A call of a tool that the provider runs itself is no output.
bool read_output_item(const Node& item, std::optional<double> index, EventState& state, Chunk::Choice& choice) {
  const auto size = [&] { return choice.text.size() + choice.refusal.size() + choice.reasoning.size(); };
  const size_t before = size();
  const std::string_view type = string_at(item["type"]);
  state.phase = string_at(item["phase"]);
  choice.is_commentary = state.phase == "commentary";
  if (type == "function_call" || type == "custom_tool_call") {
    const bool is_custom = type != "function_call";
    choice.calls.push_back({.index = index,
                            .id = std::string(string_at(item["call_id"])),
                            .name = std::string(string_at(item["name"])),
                            .arguments = std::string(string_at(item[is_custom ? "input" : "arguments"])),
                            .is_custom = is_custom});
    state.has_calls = true;
    return !choice.calls.back().arguments.empty();
  }
  if (type == "message") {
    for_items(item["content"], [&](const Node& part) {
      choice.text += string_at(part["text"]);
      choice.refusal += string_at(part["refusal"]);
    });
  } else if (type == "reasoning") {
    for_items(item[is_filled(item["content"]) ? "content" : "summary"],
              [&](const Node& part) { choice.reasoning += string_at(part["text"]); });
  }
  note_item_start(!is_filled(item["content"]), state, choice);
  return size() > before;
}

// `kind` is the event's type, between "response." and ".delta". Returns whether it was output.
bool read_response_delta(std::string_view kind, std::string_view piece, std::optional<double> index,
                         Chunk::Choice& choice) {
  if (kind == "output_text") {
    choice.text = piece;
  } else if (kind == "refusal") {
    choice.refusal = piece;
  } else if (kind.starts_with("reasoning")) {
    choice.reasoning = piece;
  } else if (kind == "function_call_arguments" || kind == "custom_tool_call_input") {
    choice.calls.push_back({.index = index, .arguments = std::string(piece), .is_custom = kind.starts_with("custom")});
  } else {
    return false;
  }
  return !piece.empty();
}

// Marks where a delta stands in its item. The parts of a summary become paragraphs.
void place_response_delta(const Node& event, bool is_first, EventState& state, Chunk::Choice& choice) {
  choice.is_commentary = state.phase == "commentary";
  const int part = count_at(event["summary_index"]);
  if (std::exchange(state.summary_index, part) < part && !is_first) choice.reasoning.insert(0, "\n\n");
  if (is_first) note_item_start(string_at(event["type"]) == "response.reasoning_summary_text.delta", state, choice);
}

// A whole reply, or the copy of it in a stream's last event.
void read_response(const Node& response, std::string_view status, EventState& state, StatedFigures& figures,
                   Chunk& chunk) {
  chunk.done = status != "in_progress" && status != "queued";
  if (!*chunk.done) return;
  read_usage(response["usage"], figures);
  read_server_extras(response, figures, chunk);
  if (reports_error(response["error"])) {
    chunk.error = fmt::format(R"({{"error":{}}})", node_text(response["error"]));
    return;
  }
  if (state.last_streamed < 0 && !state.has_calls) {
    double index = 0;
    for_items(response["output"], [&](const Node& item) {
      read_output_item(item, index++, state, chunk.choices.back());
      note_encrypted_reasoning(item, true, state, chunk.choices.back());
      chunk.choices.emplace_back();
    });
  }
  Chunk::Choice& choice = chunk.choices.back();
  const std::string_view reason = string_at(response["incomplete_details"]["reason"]);
  if (status == "incomplete") {
    choice.finish_reason = reason.empty() || reason == "max_output_tokens" ? "length" : reason;
  } else if (status == "completed" || status.empty()) {
    choice.finish_reason = state.has_calls ? "tool_calls" : "stop";
  } else {
    choice.finish_reason = status;
  }
}

}  // namespace

void read_server_extras(const Node& reply, StatedFigures& figures, Chunk& chunk) {
  if (node_as<dom::object>(reply["timings"])) read_timings(reply["timings"], figures);
  for_items(reply["warnings"], [&](const Node& warning) { chunk.warnings.emplace_back(string_at(warning)); });
}

void read_messages_event(const Node& event, EventState& state, StatedFigures& figures, Chunk& chunk) {
  const std::string_view type = string_at(event["type"]);
  const std::optional<double> index = number_at(event["index"]);
  Chunk::Choice& choice = chunk.choices.emplace_back();
  if (type == "content_block_delta") return read_block_delta(event["delta"], index, state, choice);
  if (type == "error" || reports_error(event["error"])) {
    chunk.error = node_text(event);
  } else if (type == "content_block_start") {
    read_content_block(event["content_block"], index, state, choice);
  } else if (type == "message_start") {
    chunk.done = false;
    read_messages_usage(event["message"]["usage"], false, state, figures);
  } else if (type == "message_stop") {
    chunk.done = true;
  } else if (type == "message_delta" || type == "message") {
    double place = 0;
    for_items(event["content"], [&](const Node& block) { read_content_block(block, place++, state, choice); });
    read_stop(type == "message" ? event : event["delta"], choice);
    read_messages_usage(event["usage"], true, state, figures);
    read_server_extras(event, figures, chunk);
  }
}

// Text comes as deltas and is then repeated, item by item and as a whole. A repeat counts only if no delta came.
void read_responses_event(const Node& event, EventState& state, StatedFigures& figures, Chunk& chunk) {
  constexpr std::string_view kPrefix = "response.";
  constexpr std::string_view kDelta = ".delta";
  std::string_view type = string_at(event["type"]);
  Chunk::Choice& choice = chunk.choices.emplace_back();
  if (!type.starts_with(kPrefix)) {
    if (node_as<dom::array>(event["output"]))
      return read_response(event, string_at(event["status"]), state, figures, chunk);
    if (type == "error" || reports_error(event["error"])) chunk.error = node_text(event);
    return;
  }
  type.remove_prefix(kPrefix.size());
  const std::optional<double> index = number_at(event["output_index"]);
  const int place = count_at(event["output_index"]);
  bool gave = false;
  if (type.ends_with(kDelta)) {
    gave = read_response_delta(type.substr(0, type.size() - kDelta.size()), string_at(event["delta"]), index, choice);
    if (gave) place_response_delta(event, place > state.last_streamed, state, choice);
  } else if (type == "output_item.added" || (type == "output_item.done" && place > state.last_streamed)) {
    gave = read_output_item(event["item"], index, state, choice);
  } else if (loose::is_among(type, "completed incomplete failed cancelled")) {
    // Some end every stream with response.completed, and say only in its status how it went.
    const std::string_view status = string_at(event["response"]["status"]);
    const bool overrules = type == "completed" && (status == "incomplete" || is_failure(status));
    read_response(event["response"], overrules ? status : type, state, figures, chunk);
    read_server_extras(event, figures, chunk);
  } else if (type == "created") {
    chunk.done = false;
  } else if (type == "error") {
    chunk.error = node_text(event);
  }
  if (type == "output_item.done") note_encrypted_reasoning(event["item"], place > state.last_streamed, state, choice);
  if (gave) state.last_streamed = std::max(state.last_streamed, place);
}

}  // namespace miser::wire
