#include "loop/measure/client/reply_reader.h"

#include <algorithm>

#include "core/api/request.h"
#include "core/base/words.h"
#include "core/run/scorer.h"
#include "core/run/visible_text.h"
#include "loop/measure/client/server_figures.h"
#include "serving/wire/client/error.h"

namespace miser::measure {
namespace {

using run::Outcome;

constexpr size_t kTellingBytes = 16;  // enough to tell a web page, an event and JSON apart
constexpr size_t kAudioMagicBytes = 4;
constexpr size_t kMaxLabelBytes = 64;
constexpr std::string_view kWhiteSpace = " \t\r\n";

bool is_success(int status) { return status >= 200 && status < 300; }

int tokens_in_bytes(size_t bytes) { return api::estimated_tokens(static_cast<int64_t>(bytes)); }

wire::ChunkReader::Format format_of_api(Api api) {
  using enum wire::ChunkReader::Format;
  if (api == Api::custom) return application;
  return api == Api::messages ? messages : api == Api::responses ? responses : api == Api::ollama ? ollama : openai;
}

}  // namespace

ReplyReader::ReplyReader(const Target& target, const Faults& faults, const Call& call, run::Record record)
    : target_(target),
      faults_(faults),
      max_tokens_(call.max_tokens),
      cancel_after_chunks_(call.cancel_after_chunks),
      prompt_bytes_(call.prompt_bytes() > 0 ? call.prompt_bytes() : call.body.size()),
      record_(std::move(record)),
      chunks_({.format = format_of_api(target.api), .pointer = target.text_pointer}) {}

void ReplyReader::take(const net::ReplyHead& head, std::string_view piece, double at) {
  if (settled()) return;
  now_ = at;
  bytes_ += piece.size();
  if (bytes_ > kMaxReplyBytes) {
    return fail({Outcome::malformed, "the reply is longer than " + base::format_bytes(kMaxReplyBytes)});
  }
  if (target_.api == Api::tensors && is_success(head.status)) {
    const size_t json_bytes =
        base::parse_number<size_t>(head.header("inference-header-content-length")).value_or(kMaxReplyBytes);
    form_ = Form::whole;
    held_ += piece.substr(0, json_bytes - held_.size());
    return;
  }
  if (form_ != Form::unknown) return feed(piece);
  start_.add(piece, at);
  choose_form(head, false);
}

// Applications often stream under their framework's default content type, so the bytes have the last word.
void ReplyReader::choose_form(const net::ReplyHead& head, bool at_end) {
  const std::string type = base::lower_case(head.header("content-type"));
  const auto type_has = [&type](const char* word) { return type.find(word) != std::string::npos; };
  std::string_view start = base::without_bom(start_.bytes());
  start.remove_prefix(std::min(start.find_first_not_of(kWhiteSpace), start.size()));
  const bool any_bytes = target_.api == Api::custom && target_.text_pointer.empty() && !type_has("json");
  const auto starts = [start](std::initializer_list<std::string_view> words, bool so_far) {
    return std::ranges::any_of(words,
                               [&](auto word) { return so_far ? word.starts_with(start) : start.starts_with(word); });
  };
  const std::initializer_list<std::string_view> fields = {"data:", "event:", "id:", "retry:", ":"};
  std::optional<size_t> audio_header = any_bytes && !type.starts_with("text/") ? audio_header_bytes(start_.bytes()) : 0;
  if (!audio_header && at_end) audio_header = start.size() < kAudioMagicBytes ? 0 : start_.bytes().size();
  if (!is_success(head.status)) {
    form_ = Form::refusal;
  } else if (is_web_page(start)) {
    return fail(faults_.web_page());
  } else if (starts(fields, false)) {
    form_ = Form::events;
  } else if (!at_end && start_.bytes().size() < kMaxErrorBodyBytes &&
             (!audio_header || starts(fields, true) || starts({"\xEF\xBB"}, true) ||
              (start.starts_with('<') && start.size() < kTellingBytes))) {
    return;
  } else if (type_has("event-stream") && !start.starts_with('{')) {
    form_ = Form::events;
  } else if (any_bytes && (audio_header > 0U || (!type.empty() && !type.starts_with("text/")))) {
    form_ = Form::binary;
    header_bytes_ = audio_header.value_or(0);
  } else {
    form_ = any_bytes ? Form::text : Form::lines;
  }
  std::exchange(start_, {}).replay([this](std::string_view piece, double at) {
    if (settled()) return;
    now_ = at;
    feed(piece);
  });
}

void ReplyReader::feed(std::string_view bytes) {
  Status framed;
  if (form_ == Form::events) {
    framed = events_.feed(bytes, [this](auto type, auto data) { take_event(type, data); });
  } else if (form_ == Form::text) {
    text_framer_.feed(bytes, now_, text_sink());
  } else if (form_ == Form::binary) {
    if (bytes.size() > header_bytes_) take_output("", false, true);
    header_bytes_ -= std::min(header_bytes_, bytes.size());
  } else if (form_ == Form::refusal) {
    held_ += bytes.substr(0, kMaxErrorBodyBytes - held_.size());
    if (held_.size() == kMaxErrorBodyBytes) settled_at_ = now_;
  } else {
    framed = lines_.feed(bytes, [this](auto line) { take_line(line); });
  }
  if (!framed.ok()) fail({Outcome::malformed, framed.error().message});
}

void ReplyReader::take_event(std::string_view type, std::string_view data) {
  if (settled()) return;
  if (type == "error") return take_error(data, wire::error_words(data));
  // An application's own stream may have any word as its output.
  if (wire::is_keep_alive(type, target_.api == Api::custom ? "{}" : data)) return;
  if (base::trimmed(data) == "[DONE]") {
    // Many home-made chat servers have no other ending. In the other APIs only a proxy adds it, also after a failure.
    const bool has_own_ending = target_.api == Api::messages || target_.api == Api::responses;
    if (!has_ending_ && has_own_ending && !record_.chunks.empty())
      return fail({Outcome::truncated, "the reply has [DONE], but no reason for its ending"});
    has_ending_ = true;
    settled_at_ = now_;
  } else if (!data.empty()) {
    take_document(data, type);
  }
}

// A reply on one line is NDJSON of one line. If the first line is not JSON, the document is laid out over several.
void ReplyReader::take_line(std::string_view line) {
  if (settled() || base::trimmed(line).empty()) return;
  if (form_ == Form::lines) take_document(line);
  if (form_ == Form::whole) held_.append(line).push_back('\n');
}

TextFramer::Sink ReplyReader::text_sink() {
  return {.document =
              [this](std::string_view document, std::string_view label, double at) {
                if (settled()) return true;
                now_ = at;
                return take_if_json(document, label);
              },
          .text =
              [this](std::string_view text, double at) {
                if (settled()) return;
                now_ = at;
                take_output(text, false, false);
              }};
}

bool ReplyReader::take_if_json(std::string_view document, std::string_view label) {
  const std::optional<wire::Chunk> chunk = chunks_.read(document, label);
  if (!chunk) return false;
  ++documents_;
  take_chunk(*chunk);
  return true;
}

void ReplyReader::take_document(std::string_view document, std::string_view label) {
  // A token such as " 42" or "true" is no document.
  const bool may_be_text = form_ == Form::events && target_.api == Api::custom && target_.text_pointer.empty();
  const bool is_text = may_be_text && base::trimmed(document).find_first_of("{[\"") != 0;
  if (!is_text && take_if_json(document, label)) return;
  if (form_ == Form::lines && documents_ == 0) {
    form_ = Form::whole;
  } else if (may_be_text) {
    take_chunk(wire::application_text(document, label));
  } else if (target_.api == Api::custom && wire::application_text(document, label).error) {
    take_error("", document);
  } else if (flushing_ && form_ != Form::whole) {
    fail({Outcome::truncated, "the reply stopped in the middle of an event"});
  } else if (form_ != Form::events || target_.api != Api::custom || document.starts_with('{')) {
    // An application may put plain words, such as its own end mark, between its JSON events.
    fail({Outcome::malformed, "the reply is not JSON: " + faults_.secrets().quote(document)});
  }
}

// A server that has sent its headers early, to keep the connection alive, refuses with an event.
void ReplyReader::take_error(std::string_view document, std::string_view words) {
  const int status = record_.chunks.empty() || has_only_asides() ? wire::stated_status(document).value_or(0) : 0;
  record_.error_code = error_code(document);
  fail({status == 429 || status == 503 ? Outcome::refused : Outcome::stream,
        "the server reported an error: " + faults_.secrets().quote(words)});
}

void ReplyReader::take_chunk(const wire::Chunk& chunk) {
  if (chunk.error) return take_error(*chunk.error, wire::error_words(*chunk.error));
  std::string text;
  const size_t reasoning_before = reasoning_bytes_;
  const size_t tools_before = tool_bytes_;
  for (const wire::Chunk::Choice& choice : chunk.choices) {
    const std::string& reason = choice.finish_reason;
    if (wire::is_failure(reason)) return take_error("", fmt::format("its finish_reason is \"{}\"", reason));
    // A run's readers know a reply that hit its limit by OpenAI's word.
    if (!reason.empty())
      record_.finish_reason = wire::finish_named(reason) == api::FinishReason::length ? "length" : reason;
    has_ending_ |= !reason.empty();
    if (!choice.is_commentary) text += choice.text;
    text += choice.refusal;
    reasoning_bytes_ += choice.reasoning.size() + (choice.is_commentary ? choice.text.size() : 0);
    for (const wire::CallPiece& call : choice.calls) tool_bytes_ += call.name.size() + call.arguments.size();
  }
  awaits_ending_ |= chunk.done.has_value();
  has_ending_ |= chunk.done == true && target_.api != Api::messages;  // whose message_stop needs a stop_reason
  const bool has_reasoning = reasoning_bytes_ > reasoning_before;
  const bool has_result = chunk.has_other_output || (target_.api == Api::embeddings && chunk.has_embedding) ||
                          (target_.api == Api::tensors && chunk.has_tensors);
  take_output(text, has_reasoning, has_result || tool_bytes_ > tools_before, chunk.standing);
}

// What an application sent before its answer is taken for output only until something likelier comes.
void ReplyReader::take_output(std::string_view text, bool has_reasoning, bool other_output, Standing standing) {
  if (standing < standing_) std::tie(text, other_output) = std::pair("", false);
  if (text.empty() && !has_reasoning && !other_output) return;
  if (!text.empty() || other_output) {
    if (standing_ && standing > standing_) drop_output();
    standing_ = standing;
  }
  const int counted = chunks_.figures().output_tokens.value_or(0);
  record_.chunks.push_back({now_, std::max(counted - counted_tokens_, 0)});
  counted_tokens_ = counted;
  text_ += text;
  marks_.push_back({text_.size(), other_output, has_reasoning});
  if (cancel_after_chunks_ && std::ssize(marks_) >= *cancel_after_chunks_ && streamed() && !flushing_ &&
      (has_reasoning || standing != Standing::aside)) {
    abandon(Outcome::cancelled, now_);
  }
}

// Keeps only the chunks of reasoning.
void ReplyReader::drop_output() {
  size_t kept = 0;
  for (size_t i = 0; i < marks_.size(); ++i) {
    if (marks_[i].reasoning) record_.chunks[kept++] = record_.chunks[i];
  }
  record_.chunks.resize(kept);
  marks_.assign(kept, {.reasoning = true});
  text_.clear();
}

void ReplyReader::abandon(Outcome outcome, double at) {
  if (has_ending_ || settled()) return;
  now_ = std::max(now_, at);
  fail({outcome});
}

void ReplyReader::fail(Fault fault) {
  if (settled()) return;
  fault_ = std::move(fault);
  settled_at_ = now_;
}

void ReplyReader::flush(const net::ReplyHead& head) {
  flushing_ = true;
  if (form_ == Form::unknown) choose_form(head, true);
  events_.finish([this](auto type, auto data) { take_event(type, data); });
  lines_.finish([this](auto line) { take_line(line); });
  if (form_ == Form::whole && !settled()) take_document(held_);
  if (text_framer_.lone_object().empty()) return;
  const std::optional<wire::Chunk> lone = chunks_.read(text_framer_.lone_object());
  if (lone && lone->error) take_chunk(*lone);
}

std::optional<Fault> ReplyReader::judge(const net::ReplyHead& head, const std::optional<Fault>& broken) const {
  if (head.status >= 300) return faults_.of_status(head, held_);
  if (fault_) return fault_;
  if (broken && !has_ending_) return broken;
  const bool needs_ending = target_.api == Api::custom ? streamed() && awaits_ending_ : streamed() || awaits_ending_;
  if (needs_ending && !has_ending_) return Fault{Outcome::truncated, "the reply stopped without an ending"};
  if (!record_.chunks.empty()) return std::nullopt;
  if (!target_.text_pointer.empty()) return Fault{Outcome::empty, "the reply has nothing at " + target_.text_pointer};
  if (has_only_asides())
    return Fault{Outcome::empty,
                 "the reply has events such as sources, but no output; --text-pointer says where that is"};
  return Fault{Outcome::empty, "the reply has no output"};
}

// An estimate goes by the joined text, so it does not depend on how the server cut it into chunks.
void ReplyReader::count_tokens() {
  run::Tokens& tokens = record_.tokens;
  // Tensor requests take only their schedule from the workload, so its prompt's figures do not apply.
  if (target_.api == Api::tensors) {
    tokens = {};
    record_.prompt = {};
    return record_.excerpt.clear();
  }
  // Usage that came with only some chunks, such as the last, says nothing about each.
  if (record_.chunks.size() == 1 || std::ranges::count(record_.chunks, 0, &run::Chunk::tokens) > 0) {
    for (run::Chunk& chunk : record_.chunks) chunk.tokens = 0;
  }
  if (target_.api == Api::embeddings) tokens.output.reset();
  if (tokens.output && tokens.reasoning > tokens.output) *tokens.output += *tokens.reasoning;  // not yet included
  const bool hung_up = record_.outcome == Outcome::cancelled || record_.outcome == Outcome::interrupted;
  if (record_.chunks.empty() && !hung_up) return;
  if (tokens.prompt.value_or(0) == 0) {
    tokens.prompt = tokens.planned_prompt.value_or(tokens_in_bytes(prompt_bytes_));
    tokens.estimated = true;
  }
  const size_t output_bytes = text_.size() + reasoning_bytes_ + tool_bytes_;
  if (tokens.output.value_or(0) == 0 && output_bytes > 0) {
    const bool at_limit = record_.outcome == Outcome::ok && record_.finish_reason == "length" && max_tokens_;
    tokens.output = at_limit ? *max_tokens_ : tokens_in_bytes(output_bytes);
    tokens.estimated = true;
  }
}

// A server without a reasoning parser leaves it in the text. Nobody can read an answer's leading white space.
std::string ReplyReader::take_answer() {
  const size_t reasoned = run::reasoning_end(text_);
  const bool has_reasoned = reasoned > 0 || reasoning_bytes_ > 0;
  const size_t start = run::first_visible(text_, reasoned);
  const auto first =
      std::ranges::find_if(marks_, [start](const Mark& mark) { return mark.other_output || mark.text_bytes > start; });
  if (first != marks_.end()) record_.first_answer = record_.chunks[first - marks_.begin()].at;
  // An application's whole reply may give its reasons beside a result that is not text.
  if (target_.api == Api::custom && !streamed() && text_.empty() && record_.finish_reason.empty() && !marks_.empty())
    record_.first_answer = record_.chunks.front().at;
  return std::move(text_.erase(0, has_reasoned ? start : 0));
}

Reply ReplyReader::finish(const net::ReplyHead& head, const std::optional<Fault>& broken, double at) && {
  if (!broken && !settled()) flush(head);
  text_framer_.finish(text_sink());
  if (has_only_asides()) drop_output();
  record_.ended = flushing_ ? at : settled_at_.value_or(at);
  if (head.status != 0) record_.status = head.status;
  const Fault fault = judge(head, broken).value_or(Fault{Outcome::ok});
  record_.outcome = fault.outcome;
  record_.error = fault.sentence;
  read_figures(chunks_.figures(), head, streamed(), record_);
  count_tokens();
  std::string answer = take_answer();
  const auto tidy = [this](std::string& label) { label = faults_.secrets().quote(label).substr(0, kMaxLabelBytes); };
  if (head.status >= 300) record_.error_code = error_code(held_);
  if (record_.outcome == Outcome::refused) read_rate_limit(head, record_);
  record_.served_by = faults_.secrets().quote(head.header("x-miser-served-by"));
  tidy(record_.error_code);
  tidy(record_.finish_reason);
  for (run::Stage& stage : record_.server.stages) tidy(stage.name);
  record_.chunks.shrink_to_fit();
  return {std::move(record_), std::move(answer), fault.hopeless};
}

}  // namespace miser::measure
