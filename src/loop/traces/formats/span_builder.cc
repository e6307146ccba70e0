#include "loop/traces/formats/span_builder.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <cstring>

#include "core/base/base64.h"
#include "core/base/hash.h"
#include "core/base/iso_time.h"
#include "core/base/utf8.h"
#include "core/base/words.h"
#include "loop/traces/formats/stored_sketch.h"

namespace miser::traces {
namespace {

constexpr double kMostTokens = 1e8;
constexpr int64_t kLongestSpanNs = int64_t{30} * 86'400'000'000'000;  // a longer one has a wrong time
constexpr int kEventRank = 9;
// The SDKs' default limit on a span's attributes and on its events. Python's drops the oldest, and not every format
// says that it did.
constexpr int kUsualLimit = 128;

std::string short_name(std::string_view text) {
  text = text.substr(0, kMaxNameBytes);
  if (std::ranges::all_of(text, [](char each) { return (each & 0x80) == 0; })) return std::string(text);
  std::string name;
  base::append_repaired(text, name);
  name.resize(base::floor_character(name, kMaxNameBytes));
  return name;
}

std::string_view without_0x(std::string_view id) { return id.substr(id.starts_with("0x") ? 2 : 0); }

// Protobuf's JSON printer writes ids in base64. They have 8 or 16 bytes, so that always ends in padding.
std::optional<std::string> hex_of_base64(std::string_view id) {
  const std::optional<std::string> bytes = id.ends_with('=') ? base::decode_base64(id) : std::nullopt;
  return bytes ? std::optional(hexadecimal(*bytes)) : std::nullopt;
}

uint64_t span_number(std::string_view id) {
  if (const std::optional<std::string> hex = hex_of_base64(id)) return span_number(*hex);
  id = without_0x(id);
  if (id.empty()) return 0;
  uint64_t number = 0;
  const auto [end, error] = std::from_chars(id.data(), id.data() + id.size(), number, 16);
  // Only a whole id of zeros means "none". Others, such as UUIDs or a count from 0, are hashed.
  if (error == std::errc() && end == id.data() + id.size() && id.size() == 16) return number;
  return std::stoull(base::stable_hash(id), nullptr, 16);
}

std::string trace_key(std::string_view id) {
  if (const std::optional<std::string> hex = hex_of_base64(id)) return trace_key(*hex);
  const std::string_view digits = without_0x(id);
  const bool is_hex = std::ranges::all_of(digits, [](unsigned char each) { return std::isxdigit(each) != 0; });
  return is_hex && !digits.empty() ? base::lower_case(digits.substr(0, kMaxNameBytes)) : short_name(id);
}

// The order of keys such as "messages.9.content" and "messages.10.content", and a tool's name before its arguments.
bool key_precedes(std::string_view one, std::string_view other) {
  const auto part = [](std::string_view& key) {
    const std::string_view first = key.substr(0, key.find('.'));
    key.remove_prefix(std::min(first.size() + 1, key.size()));
    const bool is_index = !first.empty() && std::isdigit(static_cast<unsigned char>(first[0])) != 0;
    return std::tuple(first != "name", is_index ? first.size() : 0, first);
  };
  while (!one.empty() && !other.empty()) {
    const auto left = part(one), right = part(other);
    if (left != right) return left < right;
  }
  return one.empty() && !other.empty();
}

// In whole nanoseconds, so that a saved duration reads back the same.
run::Ms plausible_ms(double ms) {
  if (!(ms >= 0 && ms * 1e6 <= kLongestSpanNs)) return std::nullopt;
  return std::round(std::abs(ms) * 1e6) / 1e6;  // abs() for -0
}

}  // namespace

int64_t nanoseconds_of(double count, int64_t unit_ns) {
  if (!(count >= 0 && count * static_cast<double>(unit_ns) < static_cast<double>(kLatestNs))) return kNoTime;
  const double whole = std::floor(count);
  return static_cast<int64_t>(whole) * unit_ns + std::llround((count - whole) * static_cast<double>(unit_ns));
}

int64_t nanoseconds_of(std::string_view iso_time) {
  return nanoseconds_of(static_cast<double>(base::iso_microseconds(iso_time).value_or(-1)), 1000);
}

std::string hexadecimal(std::string_view bytes) {
  constexpr std::string_view kDigits = "0123456789abcdef";
  std::string text(2 * bytes.size(), '0');
  for (size_t i = 0; i < bytes.size(); ++i) {
    text[2 * i] = kDigits[static_cast<uint8_t>(bytes[i]) >> 4];
    text[2 * i + 1] = kDigits[bytes[i] & 15];
  }
  return text;
}

void SpanBuilder::event(std::string_view name, int64_t at_ns) {
  ++events_;
  if (at_ns <= 0 || !marks_first_token(name)) return;
  first_token_ns_ = first_token_ns_ == kNoTime ? at_ns : std::min(first_token_ns_, at_ns);
}

// Earlier GenAI conventions put each message in an event.
std::optional<Rule> SpanBuilder::rule_in_event(std::string_view event, std::string_view key) {
  if (event.starts_with("gen_ai.") && (key == "content" || key == "message" || key == "gen_ai.event.content")) {
    if (event.ends_with(".message")) return Rule{Meaning::input, kEventRank};
    if (event == "gen_ai.choice") return Rule{Meaning::output, kEventRank};
  }
  return event.starts_with("gen_ai.") || event == "exception" ? rule_for(key) : std::nullopt;
}

void SpanBuilder::set(const Rule& rule, const Value& value, std::string_view key) {
  const auto* words = std::get_if<std::string_view>(&value);
  if (value.index() == 0 || (words != nullptr && words->empty())) return;
  if (rule.meaning >= Meaning::tools) {
    if (words != nullptr) pieces_.push_back({rule, key, *words});
    return;
  }
  if (rule.meaning == Meaning::kind && (words == nullptr || !kind_named(*words))) return;
  Slot& held = slots_[static_cast<size_t>(rule.meaning)];
  if (held.value.index() == 0 || rule.rank < held.rule.rank) held = {rule, value};
}

std::string_view SpanBuilder::text(Meaning meaning) const {
  const auto* words = std::get_if<std::string_view>(&slot(meaning).value);
  return words == nullptr ? std::string_view() : *words;
}

std::optional<double> SpanBuilder::number(Meaning meaning) const {
  if (const auto* given = std::get_if<double>(&slot(meaning).value)) return *given;
  return has(meaning) ? base::parse_number<double>(text(meaning)) : std::nullopt;
}

std::optional<int> SpanBuilder::count(Meaning meaning) const {
  const double given = number(meaning).value_or(-1);
  return given >= 0 && given <= kMostTokens ? std::optional(static_cast<int>(given)) : std::nullopt;
}

run::Ms SpanBuilder::duration(Meaning meaning) const {
  return plausible_ms(number(meaning).value_or(-1) * slot(meaning).rule.unit);
}

SpanKind SpanBuilder::kind(Role role) const {
  if (has(Meaning::kind)) return kind_named(text(Meaning::kind)).value_or(SpanKind::other);
  // vLLM's spans name no operation, and some no model.
  if (has(Meaning::queue) || (has(Meaning::model) && has(Meaning::output_tokens))) return SpanKind::model;
  if (is_vector_store(text(Meaning::database))) return SpanKind::retrieval;
  return role == Role::client && (has(Meaning::http_method) || has(Meaning::rpc)) ? SpanKind::http : SpanKind::other;
}

// The AI SDK gives the spans of all tools one name, Haystack those of all components, and some web servers those of all
// routes.
std::string SpanBuilder::name_in_full(const Fields& fields) const {
  constexpr std::array<std::string_view, 5> kMethods = {"GET", "POST", "PUT", "PATCH", "DELETE"};
  const std::string_view name = fields.name;
  std::string_view more;
  if (name == "ai.toolCall" || name == "haystack.component.run") more = text(Meaning::tool_name);
  if (fields.role == Role::server && std::ranges::count(kMethods, name.substr(name.starts_with("HTTP ") ? 5 : 0)) > 0) {
    more = text(Meaning::route).substr(0, text(Meaning::route).find('?'));
  }
  return short_name(more.empty() ? name : fmt::format("{} {}", name, more));
}

// Langfuse's usage. Some of its integrations take the cached and the reasoning tokens out of `input` and `output`, and
// others leave them in; only `total` tells which.
void SpanBuilder::read_usage() {
  const std::string_view json = text(Meaning::usage);
  simdjson::dom::object usage;
  if (json.empty() || parser_.parse(json.data(), json.size()).get(usage) != simdjson::SUCCESS) return;
  std::optional<double> input, output, total;
  double other_input = 0, other_output = 0;
  for (const auto [key, member] : usage) {
    double tokens = 0;
    if (member["cached_tokens"].get(tokens) == simdjson::SUCCESS) set({Meaning::cached_tokens}, tokens);
    if (member["reasoning_tokens"].get(tokens) == simdjson::SUCCESS) set({Meaning::reasoning_tokens}, tokens);
    std::string_view digits;
    const auto spelled = member.get(digits) == simdjson::SUCCESS ? base::parse_number<double>(digits) : std::nullopt;
    tokens = spelled.value_or(0);
    if (!spelled && member.get(tokens) != simdjson::SUCCESS) continue;
    const auto has_word = [name = key](std::string_view word) { return name.find(word) != std::string_view::npos; };
    if (key == "input" || key == "input_tokens" || key == "prompt_tokens") {
      input = tokens;
    } else if (key == "output" || key == "output_tokens" || key == "completion_tokens") {
      output = tokens;
    } else if (key == "total" || key == "total_tokens") {
      total = tokens;
    } else if (has_word("cache") || has_word("input")) {
      other_input += tokens;
      if (has_word("cache_read") || has_word("cached")) set({Meaning::cached_tokens}, tokens);
    } else if (has_word("reasoning") || has_word("output")) {
      other_output += tokens;
      if (has_word("reasoning")) set({Meaning::reasoning_tokens}, tokens);
    }
  }
  const bool are_apart = !total || *total > input.value_or(0) + output.value_or(0);
  if (input) set({Meaning::prompt_tokens, kEventRank}, *input + (are_apart ? other_input : 0));
  if (output) set({Meaning::output_tokens, kEventRank}, *output + (are_apart ? other_output : 0));
}

void SpanBuilder::read_tokens(ModelCall& call) const {
  call.prompt_tokens = count(Meaning::prompt_tokens);
  call.cached_tokens = count(Meaning::cached_tokens);
  call.output_tokens = count(Meaning::output_tokens);
  call.reasoning_tokens = count(Meaning::reasoning_tokens);
  // Anthropic counts what is read from its cache, or written to it, apart from the prompt.
  const int in_cache = call.cached_tokens.value_or(0) + count(Meaning::cache_write_tokens).value_or(0);
  if (call.prompt_tokens && *call.prompt_tokens < in_cache) *call.prompt_tokens += in_cache;
  if (call.output_tokens && *call.output_tokens < call.reasoning_tokens.value_or(0)) {
    *call.output_tokens += *call.reasoning_tokens;
  }
  // No prompt is empty. Zeros stand for a stream that carried no usage.
  if (call.prompt_tokens != 0) return;
  call.prompt_tokens = call.cached_tokens = std::nullopt;
  if (call.output_tokens == 0) call.output_tokens = call.reasoning_tokens = std::nullopt;
}

std::optional<bool> SpanBuilder::streamed(std::string_view name) {
  if (const auto* given = std::get_if<bool>(&slot(Meaning::streamed).value)) return *given;
  if (has(Meaning::streamed)) return base::lower_case(text(Meaning::streamed)) == "true";
  if (text(Meaning::kind).ends_with(".doStream")) return true;
  if (text(Meaning::kind).ends_with(".doGenerate")) return false;
  const std::string_view json = text(Meaning::parameters);
  simdjson::dom::object parameters;
  if (json.empty() || parser_.parse(json.data(), json.size()).get(parameters) != simdjson::SUCCESS) return std::nullopt;
  bool stream = false;
  const bool is_stated = parameters["stream"].get(stream) == simdjson::SUCCESS;
  // LangChain, which adds "_type", records the model's default even if the call streams.
  if (is_stated && (stream || parameters["_type"].error() != simdjson::SUCCESS)) return stream;
  // OpenInference's spans of OpenAI's client have the request's own body, where the default is not to stream.
  return name == "ChatCompletion" || name == "Completion" ? std::optional(false) : std::nullopt;
}

void SpanBuilder::read_timing(const Fields& fields, ModelCall& call) {
  call.queue = duration(Meaning::queue);
  call.prefill = duration(Meaning::prefill);
  call.streamed = streamed(fields.name);
  call.first_token = duration(Meaning::first_token);
  // With an event for each chunk, the first one that is left of a long reply is not its first.
  if (first_token_ns_ != kNoTime && (fields.lost_events || events_ == kUsualLimit)) {
    first_token_ns_ = kNoTime;
    call.streamed = true;
  }
  if (std::string_view at = text(Meaning::first_token_at); first_token_ns_ == kNoTime && !at.empty()) {
    if (at.size() > 2 && at.front() == '"') at = at.substr(1, at.size() - 2);
    first_token_ns_ = nanoseconds_of(at);
  }
  if (!call.first_token && first_token_ns_ != kNoTime) {
    call.first_token = plausible_ms(static_cast<double>(first_token_ns_ - fields.start_ns) / 1e6);
  }
  // A time well beyond the span's end is in another unit, or from another clock.
  const double length =
      fields.end_ns < fields.start_ns ? 0 : static_cast<double>(fields.end_ns - fields.start_ns) / 1e6;
  for (run::Ms* time : {&call.first_token, &call.queue, &call.prefill}) {
    if (*time && **time > length) *time = **time > 1.05 * length + 1 ? run::Ms() : length;
  }
  // A server knows its first token even if it sends the reply whole.
  if (call.first_token && fields.role != Role::server && !has(Meaning::streamed)) call.streamed = true;
}

void SpanBuilder::read_outcome(Role role, Span& span) const {
  span.failed |= has(Meaning::error_type);
  std::optional<int> status = count(Meaning::http_status);
  if (!status && span.failed) status = count(Meaning::error_type);
  for (const Meaning type : {Meaning::error_type, Meaning::exception_type}) {
    if (!status && span.failed && text(type).ends_with("RateLimitError")) status = 429;
  }
  if (!status || *status < 100 || *status > 599) return;
  span.http_status = status;
  // A server's 4xx is its client's fault, but a refused request is still no success.
  span.failed |= *status >= 500 || *status == 429 || (*status >= 400 && role == Role::client);
}

void SpanBuilder::append_pieces(Meaning meaning, PlainText::Form form, std::string& out) {
  std::optional<int> rank;
  for (const Piece& piece : pieces_) {
    if (piece.rule.meaning != meaning || piece.rule.rank != rank.value_or(piece.rule.rank)) continue;
    const size_t before = out.size();
    plain_.append(piece.text, piece.key.ends_with("arguments") ? PlainText::Form::data : form, out);
    if (out.size() > before) rank = piece.rule.rank;
  }
}

void SpanBuilder::read_texts(Span& span) {
  using enum PlainText::Form;
  std::ranges::stable_sort(pieces_, [](const Piece& one, const Piece& other) {
    if (one.rule.meaning != other.rule.meaning) return one.rule.meaning < other.rule.meaning;
    return one.rule.rank != other.rule.rank ? one.rule.rank < other.rule.rank : key_precedes(one.key, other.key);
  });
  input_.clear();
  output_.clear();
  const bool is_model = span.kind == SpanKind::model;
  if (is_model) {
    append_pieces(Meaning::tools, data, input_);
    append_pieces(Meaning::system, messages, input_);
  }
  const size_t preamble = input_.size();
  append_pieces(Meaning::input, is_model ? messages : data, input_);
  // Without their messages, all calls with the same tools would look identical.
  if (input_.size() == preamble) input_.clear();
  if (input_.empty() && span.kind == SpanKind::http && text(Meaning::http_method) == "GET") input_ = text(Meaning::url);
  if (span.kind != SpanKind::embedding) append_pieces(Meaning::output, messages, output_);
  const auto sketch = [&](Meaning stored, std::string& words) {
    if (words.ends_with('\n')) words.pop_back();
    // OpenInference and LiteLLM put these in the place of hidden texts, which would then all look identical.
    if (words.ends_with("__REDACTED__") || words.ends_with("redacted-by-litellm")) words.clear();
    if (std::optional<TextSketch> saved = parse_sketch(text(stored))) return *std::move(saved);
    return words.empty() ? TextSketch() : sketch_of(words);
  };
  span.input = sketch(Meaning::input_sketch, input_);
  span.output = sketch(Meaning::output_sketch, output_);
}

std::optional<SpanRecord> SpanBuilder::finish(const Fields& fields) {
  std::optional<SpanRecord> record(std::in_place);
  LinkedSpan& linked = record->linked;
  linked = {span_number(fields.id), span_number(fields.parent_id), fields.start_ns, fields.end_ns, fields.role};
  if (fields.trace_id.empty() || linked.id == 0 || fields.start_ns < 0 || fields.end_ns >= kLatestNs ||
      fields.end_ns - fields.start_ns > kLongestSpanNs) {
    clear();
    return std::nullopt;
  }
  record->trace_id = trace_key(fields.trace_id);
  record->trace_name = short_name(fields.trace_name);
  Span& span = linked.span;
  span.name = name_in_full(fields);
  span.service = short_name(fields.service);
  span.failed = fields.failed;
  read_usage();
  span.kind = kind(fields.role);
  if (span.kind == SpanKind::model || span.kind == SpanKind::embedding || span.kind == SpanKind::rerank) {
    span.call.model = short_name(text(Meaning::model));
    read_tokens(span.call);
  }
  read_timing(fields, span.call);
  read_outcome(fields.role, span);
  // A prompt that lost its first messages would seem to have a changing prefix.
  if (fields.lost_attributes || attributes_ == kUsualLimit) {
    std::erase_if(pieces_, [](const Piece& piece) {
      return piece.rule.meaning != Meaning::output && piece.rule.rank == kIndexedRank;
    });
  }
  read_texts(span);
  record->input_text = input_;
  record->output_text = output_;
  clear();
  return record;
}

void SpanBuilder::clear() {
  slots_ = {};
  pieces_.clear();
  kept_.clear();
  attributes_ = events_ = 0;
  first_token_ns_ = kNoTime;
}

}  // namespace miser::traces
