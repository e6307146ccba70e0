#include "loop/measure/workload/lines.h"

#include <algorithm>

#include "core/base/words.h"

namespace miser::measure {
namespace {

// Goes through text and knows its line.
class TextWalk {
 public:
  explicit TextWalk(std::string_view text) : text_(text) {}

  bool ended() const { return at_ == text_.size(); }
  char peek() const { return ended() ? '\n' : text_[at_]; }
  bool at_break() const { return peek() == '\n' || peek() == '\r'; }
  size_t at() const { return at_; }
  int64_t line() const { return line_; }
  std::string_view since(size_t start) const { return text_.substr(start, at_ - start); }

  char take() {
    if (ended()) return '\n';
    const char c = text_[at_++];
    if (c == '\n' || (c == '\r' && peek() != '\n')) ++line_;
    return c;
  }

  void skip(std::string_view blanks) {
    while (!ended() && blanks.find(peek()) != std::string_view::npos) take();
  }

 private:
  std::string_view text_;
  size_t at_ = 0;
  int64_t line_ = 1;
};

constexpr std::string_view kBlanks = " \t\r\n";

// Stops at the comma or bracket after the value, or at a line break inside a string, which JSON forbids.
void skip_json_value(TextWalk& walk) {
  for (int64_t depth = 0; !walk.ended() && (depth > 0 || (walk.peek() != ',' && walk.peek() != ']'));) {
    const char c = walk.take();
    if (c == '[' || c == '{') ++depth;
    if (c == ']' || c == '}') --depth;
    if (c != '"') continue;
    while (!walk.at_break() && walk.peek() != '"') {
      if (walk.take() == '\\') walk.take();
    }
    if (walk.take() != '"') return;
  }
}

Result<std::string> take_cell(TextWalk& walk, char separator) {
  const auto at_end = [&] { return walk.at_break() || walk.peek() == separator; };
  const int64_t line = walk.line();
  walk.skip(" ");
  const size_t start = walk.at();
  if (walk.peek() != '"') {
    while (!at_end()) walk.take();
    return std::string(base::trimmed(walk.since(start)));
  }
  walk.take();
  std::string cell;
  for (;;) {
    if (walk.ended()) return at_line(line, invalid("a quote is never closed"));
    const char c = walk.take();
    if (c == '"' && walk.peek() != '"') break;
    if (c == '"') walk.take();
    if (c != '\r' || walk.peek() != '\n') cell += c;
  }
  walk.skip(" ");
  if (!at_end()) return at_line(line, invalid("text follows a closing quote; write \"\" for a quote inside a cell"));
  return std::string(base::trimmed(cell));
}

}  // namespace

Error at_line(int64_t line, const Error& error) { return error.within(fmt::format("line {}", line)); }

std::string_view first_line(std::string_view text) {
  text = base::trimmed(text);
  return base::trimmed(text.substr(0, std::min(text.find('\r'), text.find('\n'))));
}

Status each_line(std::string_view text, const PieceReader& read) {
  TextWalk walk(text);
  for (walk.skip(kBlanks); !walk.ended(); walk.skip(kBlanks)) {
    const size_t start = walk.at();
    while (!walk.at_break()) walk.take();
    if (const Status status = read(base::trimmed(walk.since(start)), walk.line()); !status.ok()) {
      return at_line(walk.line(), status.error());
    }
  }
  return {};
}

Status each_array_item(std::string_view text, const PieceReader& read) {
  TextWalk walk(text);
  walk.skip(kBlanks);
  for (char before = walk.take(); before != ']'; before = walk.take()) {
    if (before != '[' && before != ',') return at_line(walk.line(), invalid("the array has no closing bracket"));
    walk.skip(kBlanks);
    if (walk.peek() == ']') continue;
    const size_t start = walk.at();
    const int64_t line = walk.line();
    skip_json_value(walk);
    if (const Status status = read(walk.since(start), line); !status.ok()) return at_line(line, status.error());
  }
  walk.skip(kBlanks);
  if (!walk.ended()) return at_line(walk.line(), invalid("text follows the end of the array"));
  return {};
}

Status each_row(std::string_view text, char separator, const RowReader& read) {
  std::vector<std::string> cells;
  for (TextWalk walk(text); !walk.ended(); cells.clear()) {
    const int64_t line = walk.line();
    do {
      MISER_ASSIGN(cells.emplace_back(), take_cell(walk, separator));
    } while (walk.take() == separator);
    if (std::ranges::all_of(cells, &std::string::empty)) continue;
    if (const Status status = read(cells, line); !status.ok()) return at_line(line, status.error());
  }
  return {};
}

}  // namespace miser::measure
