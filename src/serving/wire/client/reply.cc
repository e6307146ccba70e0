#include "serving/wire/client/reply.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <utility>

#include "core/api/request.h"
#include "core/base/json.h"
#include "core/base/words.h"
#include "serving/wire/client/error.h"
#include "serving/wire/client/native_members.h"

namespace miser::wire {
namespace {

std::optional<base::Duration> duration_of_ms(std::optional<double> ms) {
  if (!ms) return std::nullopt;
  return std::chrono::duration_cast<base::Duration>(base::Seconds(*ms / 1000));
}

// A call that the model botched is no fault of the server's.
Error failed_ending(const std::string& reason) {
  return {.kind = ErrorKind::upstream,
          .message = fmt::format("it ended the reply with the finish_reason {}", base::excerpt(reason)),
          .code = is_botched_call(reason) ? std::string(kUnreadableOutput) : "upstream_cut"};
}

// A chat's usage has the writes to a cache among its details, and the other APIs' writers read them from there.
void state_cache_writes(int written, const api::Usage& usage, Json& stated) {
  if (stated.is_null() && usage.reasoning_tokens > 0)
    stated["completion_tokens_details"]["reasoning_tokens"] = usage.reasoning_tokens;
  Json& details = stated["prompt_tokens_details"];
  if (!details.is_object()) details = {{"cached_tokens", usage.cached_tokens}};
  details["cache_write_tokens"] = written;
}

Error no_reply(std::string_view document) {
  const std::string quoted = base::excerpt(std::string(document.substr(0, 200)));
  return {.kind = ErrorKind::upstream,
          .message = "it sent what is no reply: " + quoted,
          .code = "upstream_malformed",
          .quoted_bytes = quoted.size()};
}

}  // namespace

UpstreamReply::UpstreamReply(Plan plan)
    : plan_(std::move(plan)),
      choices_(plan_.choices),
      reader_({.format = plan_.format, .relays = true, .raw_logprobs = plan_.own_logprobs}) {}

Result<std::vector<api::Delta>> UpstreamReply::read(std::string_view document) {
  std::optional<Chunk> chunk = reader_.read(document);
  if (chunk && chunk->error) {
    refusal_ = std::move(chunk->error);
    return upstream_error(std::nullopt, *refusal_);
  }
  if (!chunk || chunk->is_malformed) return no_reply(document);
  if (fingerprint_.empty()) fingerprint_ = std::move(chunk->fingerprint);
  std::ranges::move(chunk->warnings, std::back_inserter(warnings_));
  std::vector<api::Delta> deltas;
  for (Chunk::Choice& sent : chunk->choices) {
    if (sent.index >= std::ssize(choices_)) return no_reply(document);
    MISER_ASSIGN(api::Delta delta, read_choice(sent));
    if (!delta.empty()) deltas.push_back(std::move(delta));
  }
  if (!chunk->unknown.is_null())
    api::join_unknown(chunk->unknown, (deltas.empty() ? unknown_ : deltas.front().unknown)["reply"], false);
  return deltas;
}

Result<api::Delta> UpstreamReply::read_choice(Chunk::Choice& sent) {
  ChoiceState& choice = choices_[sent.index];
  const std::string reason = base::lower_case(sent.finish_reason);
  if (is_failure(reason)) return failed_ending(reason);
  // Some repeat the ending beside the usage.
  if (choice.finish && !choice.calls.any()) {
    if (reason.empty() && !sent.text.empty())
      doubt("the upstream sent text after the end of its reply, and it was left out");
    if (sent.calls.empty()) return api::Delta();
    if (choice.ended) {
      doubt("the upstream sent a tool call after the end of its reply, and it was left out");
      return api::Delta();
    }
  }
  api::Delta delta = {.choice = sent.index,
                      .text = std::move(sent.text),
                      .scores = std::move(sent.scores),
                      .reasoning = std::move(sent.reasoning),
                      .unknown = std::move(sent.unknown)};
  output_bytes_ += std::ssize(delta.text) + std::ssize(delta.reasoning);
  drop_repeated(choice, delta.text);
  MISER_TRY(read_calls(sent, choice, delta));
  place_item_note(std::move(sent.item_note), choice, delta);
  if (reason.empty()) return delta;
  if (std::ranges::count(plan_.stops, sent.stop) > 0) choice.stop = sent.stop;
  end_choice(reason, choice, delta);
  return delta;
}

Status UpstreamReply::read_calls(Chunk::Choice& sent, ChoiceState& choice, api::Delta& delta) {
  std::vector<CallPiece>& pieces = sent.calls;
  if (sent.has_legacy_call && choice.has_tool_calls) pieces.clear();
  choice.has_tool_calls |= !sent.has_legacy_call && !pieces.empty();
  if (plan_.no_calls && !pieces.empty()) {
    warn("the upstream called a tool although tool_choice was \"none\", and the call was left out");
    pieces.clear();
  }
  if (auto piece = plan_.calls_as_text ? choice.forced_call.feed(delta.text) : std::nullopt)
    pieces = {*std::move(piece)};
  for (CallPiece& piece : pieces) {
    if (!choice.calls.add(std::move(piece), delta.calls))
      return failure(ErrorKind::upstream, "its reply has more than {} tool calls", kMostRelayedCalls);
  }
  if (plan_.one_call) std::erase_if(delta.calls, [](const api::CallDelta& call) { return call.index > 0; });
  for (const api::CallDelta& call : delta.calls) output_bytes_ += std::ssize(call.name) + std::ssize(call.arguments);
  return {};
}

void UpstreamReply::place_item_note(Json note, ChoiceState& choice, api::Delta& delta) {
  if (!note.is_null()) {
    note["reasoning_at"] = choice.reasoning_bytes;
    note["text_at"] = choice.text_bytes;
    delta.unknown[kItemNotes][std::to_string(choice.item_notes++)] = std::move(note);
  }
  choice.reasoning_bytes += delta.reasoning.size();
  choice.text_bytes += delta.text.size();
}

// Mistral repeats a prefilled start of the reply. Text is held back for as long as it matches that, and dropped.
void UpstreamReply::drop_repeated(ChoiceState& choice, std::string& text) const {
  if (choice.repeated >= plan_.repeated.size()) return;
  const size_t length = std::min(text.size(), plan_.repeated.size() - choice.repeated);
  if (text.compare(0, length, plan_.repeated, choice.repeated, length) == 0) {
    text.erase(0, length);
    choice.repeated += length;
  } else {
    text.insert(0, plan_.repeated, 0, std::exchange(choice.repeated, std::string::npos));
  }
}

void UpstreamReply::warn(std::string warning) {
  if (std::ranges::count(warnings_, warning) == 0) warnings_.push_back(std::move(warning));
}

void UpstreamReply::doubt(std::string warning) {
  doubtful_ = true;
  warn(std::move(warning));
}

void UpstreamReply::end_choice(std::string_view name, ChoiceState& choice, api::Delta& delta) {
  const std::optional<api::FinishReason> reason = finish_named(name);
  if (!reason) {
    doubt(fmt::format("the upstream's finish_reason was {}, so the reply may not be complete",
                      base::excerpt(std::string(name))));
  }
  cut_by_other_name_ |= reason == api::FinishReason::length && name != "length";
  // Only a known word says that a reply is whole, and no later word makes a cut one whole again.
  const auto has_been_cut = [&] {
    return choice.finish == api::FinishReason::length || choice.finish == api::FinishReason::filtered;
  };
  if (!has_been_cut()) choice.finish = reason.value_or(api::FinishReason::length);
  const bool is_cut = has_been_cut();
  if (choice.calls.any()) return;
  if (!is_cut) delta.text += choice.forced_call.rest();
  if (choice.finish == api::FinishReason::tool_calls || (plan_.has_tools && !is_cut)) return;
  choice.ended = true;
  delta.finish = choice.finish;
  if (!is_cut) delta.stop = choice.stop;
}

std::vector<api::Delta> UpstreamReply::endings() {
  using enum api::FinishReason;
  std::vector<api::Delta> deltas;
  for (int index = 0; index < std::ssize(choices_); ++index) {
    ChoiceState& choice = choices_[index];
    if (!choice.finish || std::exchange(choice.ended, true)) continue;
    api::Delta& delta = deltas.emplace_back(api::Delta{.choice = index, .finish = stop});
    if (!choice.calls.any()) {
      delta.stop = choice.stop;
      if (plan_.must_call) doubt("the upstream called no tool, although tool_choice asked for one");
      if (choice.finish == tool_calls && !plan_.no_calls)
        doubt("the upstream ended its reply for tool calls, but sent none");
      continue;
    }
    // Some end a reply with calls as they end any other.
    if (choice.finish == stop) choice.finish = tool_calls;
    delta.finish = choice.finish;
    choice.calls.finish(choice.finish == tool_calls, delta.calls);
    if (plan_.one_call) std::erase_if(delta.calls, [](const api::CallDelta& call) { return call.index > 0; });
    check_calls(choice);
  }
  return deltas;
}

void UpstreamReply::check_calls(const ChoiceState& choice) {
  if (plan_.one_call && choice.calls.count() > 1)
    warn("the upstream made several tool calls where only one was allowed, and all but the first were left out");
  for (const auto& [name, is_object] : choice.calls.outcomes(plan_.one_call ? 1 : choice.calls.count())) {
    if (!is_object && choice.finish == api::FinishReason::tool_calls)
      doubt(fmt::format("the upstream's arguments for {} are not a whole JSON object", base::excerpt(name)));
    if (!plan_.callable.empty() && std::ranges::count(plan_.callable, name) == 0)
      doubt(fmt::format("the upstream called {}, which tool_choice does not allow", base::excerpt(name)));
  }
}

bool UpstreamReply::complete() const {
  return std::ranges::all_of(choices_, [](const ChoiceState& choice) { return choice.finish.has_value(); });
}

api::Finished UpstreamReply::finish(int estimated_prompt_tokens) && {
  const StatedFigures& stated = reader_.figures();
  api::Usage usage = {.prompt_tokens = stated.prompt_tokens.value_or(0),
                      .cached_tokens = stated.cached_tokens.value_or(0),
                      .completion_tokens = stated.output_tokens.value_or(0),
                      .drafts = stated.drafts,
                      .reasoning_tokens = stated.reasoning_tokens.value_or(0),
                      .cached_known = stated.cached_tokens.has_value()};
  const bool has_counts = usage.prompt_tokens > 0 || usage.completion_tokens > 0;
  if (!has_counts) {
    usage.estimated = true;
    usage.prompt_tokens = estimated_prompt_tokens;
    usage.completion_tokens = api::estimated_tokens(output_bytes_);
    warnings_.emplace_back("the upstream stated no usage, so the token counts are estimates");
  } else if (plan_.limit && usage.completion_tokens > int64_t{*plan_.limit} * plan_.choices) {
    warnings_.push_back(
        fmt::format("the upstream wrote {} tokens, although the limit was {}", usage.completion_tokens, *plan_.limit));
  }
  // A short prompt's estimate is too rough, and fits any context.
  constexpr int kShortestCutPrompt = 512;
  if (has_counts && plan_.least_prompt_tokens > std::max(usage.prompt_tokens, kShortestCutPrompt)) {
    doubt(fmt::format("the upstream read only {} tokens, so it has probably cut the prompt to fit its context",
                      usage.prompt_tokens));
  }
  usage.cached_tokens = std::min(usage.cached_tokens, usage.prompt_tokens);
  // Such a name may stand for a limit of the upstream's that holds only now.
  doubtful_ |= cut_by_other_name_ && !(has_counts && plan_.limit && usage.completion_tokens >= *plan_.limit);
  if (!stated.unknown_usage.is_null()) unknown_["usage"] = stated.unknown_usage;
  if (stated.cache_write_tokens > 0) state_cache_writes(*stated.cache_write_tokens, usage, unknown_["usage"]);
  api::Remote remote = {.queue = duration_of_ms(stated.queue_ms),
                        .prefill = duration_of_ms(stated.prefill_ms),
                        .unknown = std::move(unknown_)};
  return {.usage = usage, .warnings = std::move(warnings_), .remote = std::move(remote), .doubtful = doubtful_};
}

std::optional<int> stated_prompt_tokens(std::string_view document) {
  constexpr std::string_view kKey = "\"prompt_tokens\":";
  const size_t at = document.rfind(kKey);
  if (at == std::string_view::npos) return std::nullopt;
  document.remove_prefix(std::min(document.find_first_not_of(' ', at + kKey.size()), document.size()));
  int count = 0;
  std::from_chars(document.data(), document.data() + document.size(), count);
  return std::max(count, 0);
}

}  // namespace miser::wire
