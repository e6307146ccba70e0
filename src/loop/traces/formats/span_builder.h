#pragma once

#include <array>
#include <deque>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "loop/traces/formats/conventions.h"
#include "loop/traces/formats/plain_text.h"
#include "loop/traces/span_record.h"

namespace miser::traces {

// An attribute's value. A list or a map is JSON text. Text must stay valid until the span is finished.
using Value = std::variant<std::monostate, bool, double, std::string_view>;

// Makes one span after another from their fields, attributes and events, whichever format they came in.
class SpanBuilder {
 public:
  // Ids may be any text. Hexadecimal ones are equal in any case, and with or without "0x" or in base64.
  struct Fields {
    std::string_view trace_id;
    std::string_view trace_name;
    std::string_view id;
    std::string_view parent_id;
    std::string_view name;
    std::string_view service;
    int64_t start_ns = kNoTime;
    int64_t end_ns = kNoTime;
    Role role = Role::internal;
    bool failed = false;
    bool lost_attributes = false;  // to the SDK's limit on their number
    bool lost_events = false;
  };

  // `value` is called only for an attribute that miser reads.
  void attribute(std::string_view key, const auto& value) {
    ++attributes_;
    if (const std::optional<Rule> rule = rule_for(key)) set(*rule, value(), key);
  }
  void event(std::string_view name, int64_t at_ns);
  void event_attribute(std::string_view event, std::string_view key, const auto& value) {
    if (const std::optional<Rule> rule = rule_in_event(event, key)) set(*rule, value());
  }
  // For formats that have fields in place of attributes.
  void set(const Rule& rule, const Value& value, std::string_view key = {});

  // Holds text until the span is finished.
  std::string_view keep(std::string text) { return kept_.emplace_back(std::move(text)); }

  // Nothing if the span lacks an id or a start. Either way, and after clear(), the next span begins.
  std::optional<SpanRecord> finish(const Fields& fields);
  void clear();

 private:
  struct Piece {
    Rule rule;
    std::string_view key;
    std::string_view text;
  };
  struct Slot {
    Rule rule = {Meaning::kind};
    Value value;
  };

  static std::optional<Rule> rule_in_event(std::string_view event, std::string_view key);
  const Slot& slot(Meaning meaning) const { return slots_[static_cast<size_t>(meaning)]; }
  bool has(Meaning meaning) const { return slot(meaning).value.index() != 0; }
  std::string_view text(Meaning meaning) const;
  std::optional<double> number(Meaning meaning) const;
  std::optional<int> count(Meaning meaning) const;
  run::Ms duration(Meaning meaning) const;

  SpanKind kind(Role role) const;
  std::string name_in_full(const Fields& fields) const;
  void read_usage();
  void read_tokens(ModelCall& call) const;
  std::optional<bool> streamed(std::string_view name);
  void read_timing(const Fields& fields, ModelCall& call);
  void read_outcome(Role role, Span& span) const;
  void append_pieces(Meaning meaning, PlainText::Form form, std::string& out);
  void read_texts(Span& span);

  std::array<Slot, kMeanings> slots_;
  std::vector<Piece> pieces_;
  int64_t attributes_ = 0;
  int64_t events_ = 0;
  int64_t first_token_ns_ = kNoTime;
  std::deque<std::string> kept_;
  std::string input_;
  std::string output_;
  PlainText plain_;
  simdjson::dom::parser parser_;
};

// Nanoseconds since 1970, or kNoTime if they are out of range or the text is no date and time.
int64_t nanoseconds_of(double count, int64_t unit_ns);
int64_t nanoseconds_of(std::string_view iso_time);

std::string hexadecimal(std::string_view bytes);

}  // namespace miser::traces
