#include "loop/measure/workload/lines.h"

#include <csv.h>

#include <algorithm>
#include <boost/algorithm/string/replace.hpp>

#include "core/base/words.h"

namespace miser::measure {
namespace {

// A position in a text, with its line number.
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

// libcsv, fed a line at a time so that rows and errors know their line.
class CsvParser {
 public:
  explicit CsvParser(char separator) {
    csv_init(&parser_, kStrict);
    csv_set_delim(&parser_, separator);
    csv_set_space_func(&parser_, [](unsigned char c) { return static_cast<int>(c == ' '); });
    csv_set_blk_size(&parser_, size_t{1} << 20);  // its buffer grows by this much at a time
  }
  CsvParser(const CsvParser&) = delete;
  CsvParser& operator=(const CsvParser&) = delete;
  ~CsvParser() { csv_free(&parser_); }

  // `text` is one line with its line break.
  Status feed(std::string_view text, int64_t line) {
    line_ = line;
    if (row_ended_) {
      cells_.clear();
      row_line_ = cell_line_ = line;
      row_ended_ = false;
    }
    for (text.remove_prefix(parse(text)); !text.empty(); text.remove_prefix(parse(text))) {
      if (csv_error(&parser_) != CSV_EPARSE) return failure(ErrorKind::internal, "out of memory");
      if (parser_.quoted != 0)
        return at_line(cell_line_, invalid("text follows a closing quote; write \"\" for a quote inside a cell"));
      // A quote inside an unquoted cell, as in 5" nail, is only text. Strict mode refuses it.
      csv_set_opts(&parser_, 0);
      text.remove_prefix(parse(text.substr(0, 1)));
      csv_set_opts(&parser_, kStrict);
    }
    return {};
  }

  Status finish() {
    if (csv_fini(&parser_, end_cell, end_row, this) == 0) return {};
    return at_line(cell_line_, invalid("a quote is never closed"));
  }

  // Passes on the row that the last call ended, unless it is empty.
  Status deliver(const RowReader& read) {
    if (!row_ended_ || std::ranges::all_of(cells_, &std::string::empty)) return {};
    const Status status = read(cells_, row_line_);
    cells_.clear();
    return status.ok() ? status : at_line(row_line_, status.error());
  }

 private:
  static constexpr unsigned char kStrict = CSV_STRICT | CSV_STRICT_FINI | CSV_REPALL_NL;

  size_t parse(std::string_view text) { return csv_parse(&parser_, text.data(), text.size(), end_cell, end_row, this); }

  static void end_cell(void* bytes, size_t size, void* context) {
    auto& self = *static_cast<CsvParser*>(context);
    std::string& cell = self.cells_.emplace_back(base::trimmed({static_cast<const char*>(bytes), size}));
    boost::algorithm::replace_all(cell, "\r\n", "\n");
    self.cell_line_ = self.line_;
  }
  static void end_row(int /*line_break*/, void* context) { static_cast<CsvParser*>(context)->row_ended_ = true; }

  csv_parser parser_{};
  std::vector<std::string> cells_;
  bool row_ended_ = true;
  int64_t line_ = 0;
  int64_t row_line_ = 0;   // where the current row began
  int64_t cell_line_ = 0;  // where the current cell began
};

// With their line breaks, and the blank ones too.
Status each_whole_line(std::string_view text, const PieceReader& read) {
  for (TextWalk walk(text); !walk.ended();) {
    const size_t start = walk.at();
    const int64_t line = walk.line();
    while (!walk.ended() && walk.line() == line) walk.take();
    MISER_TRY(read(walk.since(start), line));
  }
  return {};
}

std::vector<std::string> literal_cells(std::string_view line, char separator) {
  std::vector<std::string> cells(1);
  for (const char c : line) {
    if (c != separator) {
      cells.back() += c;
    } else if (c == '|' && cells.back().ends_with('\\')) {
      cells.back().back() = c;
    } else {
      cells.emplace_back();
    }
  }
  for (std::string& cell : cells) cell = std::string(base::trimmed(cell));
  return cells;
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
  CsvParser parser(separator);
  const auto take_line = [&](std::string_view piece, int64_t line) -> Status {
    MISER_TRY(parser.feed(piece, line));
    return parser.deliver(read);
  };
  MISER_TRY(each_whole_line(text, take_line));
  MISER_TRY(parser.finish());
  return parser.deliver(read);
}

bool has_row_on_each_line(std::string_view text, char separator, size_t count, int64_t first) {
  const auto check = [&](std::string_view piece, int64_t line) -> Status {
    const bool fits = static_cast<size_t>(std::ranges::count(piece, separator)) == count;
    return line < first || fits || base::trimmed(piece).empty() ? Status() : Error();
  };
  return each_whole_line(text, check).ok();
}

Status each_line_as_row(std::string_view text, char separator, const RowReader& read,
                        const std::function<void(int64_t line)>& on_stray_quote) {
  return each_whole_line(text, [&](std::string_view piece, int64_t line) -> Status {
    std::vector<std::string> cells = literal_cells(piece, separator);
    if (separator != '|' && piece.find('"') != std::string_view::npos) {
      const auto take_unquoted = [&cells](std::vector<std::string>& unquoted, int64_t /*line*/) -> Status {
        if (unquoted.size() != cells.size()) return Error();
        cells = unquoted;
        return {};
      };
      if (!each_row(piece, separator, take_unquoted).ok()) on_stray_quote(line);
    }
    if (std::ranges::all_of(cells, &std::string::empty)) return {};
    const Status status = read(cells, line);
    return status.ok() ? status : at_line(line, status.error());
  });
}

}  // namespace miser::measure
