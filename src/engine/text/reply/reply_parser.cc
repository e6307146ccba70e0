#include "engine/text/reply/reply_parser.h"

#include <algorithm>

namespace miser::text {
namespace {

constexpr std::string_view kReplySpace = " \t\r\n";

// The tool whose name and `middle` the text starts with.
const std::string* called_tool(const ReplyOutline& outline, std::string_view text) {
  const std::string middle = outline.calls.after_name();
  for (size_t end = text.find(middle); end != std::string_view::npos; end = text.find(middle, end + 1)) {
    const auto found = std::ranges::lower_bound(outline.tools, text.substr(0, end));
    if (found != outline.tools.end() && *found == text.substr(0, end)) return &*found;
  }
  return nullptr;
}

}  // namespace

ReplyParser::ReplyParser(std::shared_ptr<const ReplyOutline> outline) : outline_(std::move(outline)) {
  using enum ReplyOutline::Thinking;
  part_ = outline_->thinking == open       ? Part::reasoning
          : outline_->thinking == possible ? Part::start
                                           : Part::answer_start;
  skipping_space_ = reasoning();
}

void ReplyParser::push(std::string_view text, api::Delta& delta) {
  held_ += text;
  for (bool more = true; more && !held_.empty();) {
    skip_leading_space();
    switch (part_) {
      case Part::start:
        more = read_start();
        break;
      case Part::reasoning:
        more = read_reasoning(delta.reasoning);
        break;
      case Part::answer_start:
        more = read_answer_start();
        break;
      case Part::text:
        more = read_text(delta.text);
        break;
      case Part::call_head:
        more = read_call_head(delta);
        break;
      case Part::arguments:
        more = read_arguments(delta);
        break;
    }
  }
}

void ReplyParser::finish(api::Delta& delta) {
  if (part_ < Part::call_head) (reasoning() ? delta.reasoning : delta.text) += held_;
  held_.clear();
}

bool ReplyParser::begin(Part part) {
  part_ = part;
  return true;
}

void ReplyParser::skip_leading_space() {
  if (!skipping_space_) return;
  held_.erase(0, held_.find_first_not_of(kReplySpace));
  skipping_space_ = held_.empty();
}

// Space before a marker belongs to the marker. If it is found, `held_` starts with it.
bool ReplyParser::take_until(std::string_view marker, std::string& out) {
  const size_t end = find_or_begun(held_, marker);
  const bool found = held_.size() - end >= marker.size();
  const size_t taken = std::string_view(held_).substr(0, end).find_last_not_of(kReplySpace) + 1;
  out.append(held_, 0, taken);
  held_.erase(0, found ? end : taken);
  return found;
}

bool ReplyParser::read_start() {
  if (may_become(held_, outline_->marks.open)) return false;
  if (!held_.starts_with(outline_->marks.open)) return begin(Part::answer_start);
  held_.erase(0, outline_->marks.open.size());
  skipping_space_ = true;
  return begin(Part::reasoning);
}

bool ReplyParser::read_reasoning(std::string& out) {
  if (!take_until(outline_->marks.close, out)) return false;
  held_.erase(0, outline_->marks.close.size());
  skipping_space_ = true;
  return begin(Part::answer_start);
}

bool ReplyParser::read_answer_start() {
  if (outline_->tools.empty() || outline_->calls_follow_text) return begin(Part::text);
  const CallFormat& format = outline_->calls;
  if (may_become(held_, format.open)) return false;
  if (!held_.starts_with(format.open)) return begin(Part::text);
  // JSON that only begins like a call is text.
  const std::string_view rest = std::string_view(held_).substr(format.open.size());
  if (called_tool(*outline_, rest) != nullptr) return begin(Part::call_head);
  const auto may_be_called = [&](const std::string& tool) { return may_become(rest, tool + format.after_name()); };
  return std::ranges::none_of(outline_->tools, may_be_called) && begin(Part::text);
}

bool ReplyParser::read_text(std::string& out) {
  if (outline_->calls_follow_text) return take_until(outline_->calls.marker(), out) && begin(Part::call_head);
  out += std::exchange(held_, {});
  return false;
}

bool ReplyParser::read_call_head(api::Delta& delta) {
  const CallFormat& format = outline_->calls;
  const std::string& lead = calls_ == 0 ? format.open : format.between;
  if (lead.empty() || !held_.starts_with(lead)) return false;
  const std::string* const tool = called_tool(*outline_, std::string_view(held_).substr(lead.size()));
  if (tool == nullptr) return false;
  held_.erase(0, lead.size() + tool->size() + format.middle.size());
  delta.calls.push_back({calls_++, *tool});
  arguments_.emplace(format.notation,
                     format.notation == grammar::Notation::tags ? &outline_->parameter_types.at(*tool) : nullptr);
  return begin(Part::arguments);
}

bool ReplyParser::read_arguments(api::Delta& delta) {
  std::string json;
  const bool closed = arguments_->read(held_, json);
  if (delta.calls.empty() && !json.empty()) delta.calls.push_back({calls_ - 1});
  if (!json.empty()) delta.calls.back().arguments += json;
  return closed && begin(Part::call_head);
}

}  // namespace miser::text
