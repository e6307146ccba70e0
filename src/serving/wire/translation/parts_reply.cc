#include "serving/wire/translation/parts_reply.h"

#include <algorithm>
#include <cstdint>
#include <utility>

#include "core/base/field.h"
#include "core/base/words.h"
#include "serving/wire/client/native_members.h"
#include "serving/wire/loose_json.h"

namespace miser::wire {
namespace {

std::string refusal_in(const api::Delta& delta) {
  return std::string(loose::text_at(loose::at(delta.unknown, "message"), "refusal"));
}

// Takes from the front of `rest` what comes before the place `at`. `placed` bytes came before `rest`.
std::string words_before(const Json& at, std::string_view& rest, size_t& placed) {
  const auto place = static_cast<size_t>(base::whole_number(at, 0, INT64_MAX).value_or(0));
  std::string words(rest.substr(0, place - std::min(place, placed)));
  rest.remove_prefix(words.size());
  placed += words.size();
  return words;
}

}  // namespace

std::string PartsReply::begin(const api::Accepted& accepted) {
  if (stream_) started(accepted);
  return std::exchange(out_, {});
}

std::string PartsReply::add(const api::Delta& delta) {
  unplaced_.insert(unplaced_.end(), delta.scores.begin(), delta.scores.end());
  if (!(delta.reasoning.empty() && delta.text.empty() && item_notes(delta).empty()) && must_wait()) {
    api::join_unknown(item_notes(delta), waiting_->unknown[kItemNotes], false);
    waiting_->reasoning += delta.reasoning;
    waiting_->text += delta.text;
  } else {
    add_words(delta);
  }
  if (!refusal_in(delta).empty()) {
    must_wait() ? api::join_unknown_members(delta.unknown, waiting_->unknown)
                : append(Part::Kind::refusal, refusal_in(delta));
  }
  for (const api::CallDelta& call : delta.calls) {
    const bool continues = call.name.empty() && call.index == open_call_;
    if (!continues && must_wait()) {
      api::join_calls({call}, waiting_->calls);
    } else {
      add_call(call);
    }
  }
  if (const auto native = loose::text_at(loose::at(delta.unknown, "choice"), "native_finish_reason"); !native.empty())
    native_finish_ = native;
  if (delta.finish) {
    finish_ = delta.finish;
    stop_ = delta.stop;
  }
  return std::exchange(out_, {});
}

// An upstream's calls may be interleaved, but a part cannot be opened again.
bool PartsReply::must_wait() {
  if (!waiting_ && open_call_ && !Json::accept(parts_.back().text)) waiting_.emplace();
  return waiting_.has_value();
}

const Json& PartsReply::item_notes(const api::Delta& delta) const {
  static const Json kNone;
  return follows_items() ? loose::at(delta.unknown, kItemNotes) : kNone;
}

void PartsReply::take_item_note(const Json& note) {
  const std::string_view opens = loose::text_at(note, "opens");
  if (!opens.empty() || parts_.empty() || parts_.back().kind != Part::Kind::reasoning) {
    open({.kind = opens == "message" ? Part::Kind::text : Part::Kind::reasoning,
          .is_summary = opens != "message" && loose::at(note, "is_summary") != false,
          .phase = std::string(loose::text_at(note, "phase"))});
  }
  parts_.back().encrypted = loose::text_at(note, "encrypted_content");
}

// Deltas that were joined may have several items' words, which their notes cut apart again.
void PartsReply::add_words(const api::Delta& delta) {
  std::string_view reasoning = delta.reasoning;
  std::string_view text = delta.text;
  for (const Json& note : item_notes(delta)) {
    append(Part::Kind::reasoning, words_before(loose::at(note, "reasoning_at"), reasoning, reasoning_bytes_));
    append(Part::Kind::text, words_before(loose::at(note, "text_at"), text, text_bytes_));
    take_item_note(note);
  }
  reasoning_bytes_ += reasoning.size();
  text_bytes_ += text.size();
  append(Part::Kind::reasoning, std::string(reasoning));
  append(Part::Kind::text, std::string(text), unplaced_);
  if (delta.says_anything()) unplaced_.clear();
}

void PartsReply::add_call(const api::CallDelta& call) {
  if (!call.name.empty()) {
    open({Part::Kind::call, call.id, call.name});
    open_call_ = call.index;
  }
  if (call.index == open_call_ || !base::trimmed(call.arguments).empty()) append(Part::Kind::call, call.arguments);
}

std::string PartsReply::finish(const api::Finished& finished, base::TimePoint now) {
  if (waiting_) {
    add_words(*waiting_);
    append(Part::Kind::refusal, refusal_in(*waiting_));
    for (const api::CallDelta& call : waiting_->calls) add_call(call);
  }
  if (parts_.empty()) open({Part::Kind::text});
  close();
  const Json whole = ended(finished, now);
  return stream_ ? std::exchange(out_, {}) : base::to_text(whole);
}

std::string PartsReply::fail_stream(const Error& error) {
  failed(error);
  return std::exchange(out_, {});
}

std::string PartsReply::keep_alive() {
  idled();
  return out_.empty() ? ReplyWriter::keep_alive() : std::exchange(out_, {});
}

void PartsReply::emit(const Json& event) {
  if (stream_) out_ += fmt::format("event: {}\ndata: {}\n\n", event["type"].get<std::string>(), base::to_text(event));
}

Json PartsReply::arguments_object(const Part& call) {
  Result<Json> parsed = base::parse_json(call.text);
  return parsed.ok() && parsed->is_object() ? *std::move(parsed) : Json::object();
}

int PartsReply::cache_writes(const api::Finished& finished) {
  if (!finished.remote) return 0;
  const Json& details = loose::at(loose::at(finished.remote->unknown, "usage"), "prompt_tokens_details");
  const int uncached = finished.usage.prompt_tokens - finished.usage.cached_tokens;
  return static_cast<int>(base::whole_number(loose::at(details, "cache_write_tokens"), 0, uncached).value_or(0));
}

bool PartsReply::has_whole_arguments(const Part& call) {
  const Result<Json> parsed = base::parse_json(call.text);
  return parsed.ok() && parsed->is_object();
}

bool PartsReply::is_incomplete() const { return is_cut() || std::ranges::any_of(parts_, &Part::is_broken); }

// An upstream may send no arguments at all for a tool that takes none, which clients cannot parse.
void PartsReply::close() {
  if (Part& part = parts_.back(); part.kind == Part::Kind::call) {
    if (base::trimmed(part.text).empty() && !is_cut()) append(Part::Kind::call, "{}");
    part.is_broken = !has_whole_arguments(part);
  }
  if (stream_) closed(parts_.back());
}

void PartsReply::open(Part part) {
  if (!parts_.empty()) close();
  if (part.kind == Part::Kind::call && part.id.empty()) part.id = new_call_id();
  parts_.push_back(std::move(part));
  open_call_.reset();
  if (stream_) opened(parts_.back());
}

void PartsReply::append(Part::Kind kind, const std::string& piece, std::span<const api::ScoredToken> scores) {
  if (piece.empty()) return;
  if (parts_.empty() || parts_.back().kind != kind) open({kind});
  Part& part = parts_.back();
  part.text += piece;
  part.scores.insert(part.scores.end(), scores.begin(), scores.end());
  if (stream_) grew(part, piece, scores);
}

}  // namespace miser::wire
