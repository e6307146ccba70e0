#include "loop/report/screen.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>
#include <utility>

#include "core/base/words.h"
#include "loop/report/plain_text.h"

namespace miser::report {
namespace {

// Parameters of the terminal's "select graphic rendition".
constexpr std::string_view kBold = "1";
constexpr std::string_view kDim = "2";
constexpr std::array<std::string_view, 4> kToneLooks = {"", "32", "31", "33"};
constexpr std::array<std::string_view, 4> kBoldToneLooks = {"1", "1;32", "1;31", "1;33"};

constexpr size_t kGap = 2;  // before each column

// The columns that one of a table's takes. If it is right-aligned, its notes line up in a field of their own.
struct Extent {
  size_t text = 0;
  size_t note = 0;  // with the space before it

  size_t whole() const { return text + note; }
};

std::string with_note(const Cell& cell) {
  return cell.text + (cell.text.empty() || cell.note.empty() ? "" : " ") + cell.note;
}

std::vector<Extent> fitted_extents(const Table& table) {
  std::vector<Extent> extents(table.align.size());
  for (size_t i = 0; i < extents.size(); ++i) {
    Extent& extent = extents[i];
    if (!table.header.empty()) extent.text = width_of(printable(table.header[i]));
    for (const Row& row : table.rows) {
      const bool apart = table.align[i] == 'r';
      extent.text = std::max(extent.text, width_of(printable(apart ? row[i].text : with_note(row[i]))));
      if (apart && !row[i].note.empty()) extent.note = std::max(extent.note, 1 + width_of(printable(row[i].note)));
    }
    extent = {std::min(extent.text, kScreenWidth), std::min(extent.note, kScreenWidth / 6)};
  }
  size_t used = std::transform_reduce(extents.begin(), extents.end(), kGap * extents.size(), std::plus(),
                                      [](const Extent& extent) { return extent.whole(); });
  for (; used > kScreenWidth; --used) --std::ranges::max_element(extents, {}, &Extent::text)->text;
  return extents;
}

// One line of one cell.
struct Piece {
  std::string text;
  std::string note;
};

std::vector<Piece> pieces_of(const Cell& cell, const Extent& extent) {
  std::vector<Piece> pieces;
  for (std::string& line : wrapped(cell.text, std::max<size_t>(extent.text, 2))) pieces.push_back({std::move(line)});
  if (cell.note.empty()) return pieces;
  if (extent.note > 0) {
    pieces.front().note = " " + clipped(cell.note, std::max<size_t>(extent.note - 1, 3));
  } else if (const std::string note = (cell.text.empty() ? "" : " ") + printable(cell.note);
             width_of(pieces.back().text + note) <= extent.text) {
    pieces.back().note = note;
  } else {
    for (std::string& line : wrapped(cell.note, extent.text)) pieces.push_back({"", std::move(line)});
  }
  return pieces;
}

std::string spaces_after(size_t used, size_t room) { return std::string(room - std::min(used, room), ' '); }

}  // namespace

std::string Screen::painted(std::string_view text, std::string_view look) const {
  return colour_ && !look.empty() && !text.empty() ? fmt::format("\x1b[{}m{}\x1b[0m", look, text) : std::string(text);
}

void Screen::begin_block() {
  if (!text_.empty()) text_ += '\n';
}

void Screen::paragraph(std::string_view text, size_t indent, std::string_view look) {
  for (const std::string& line : wrapped(text, kScreenWidth - indent)) {
    text_ += fmt::format("{:{}}{}\n", "", indent, painted(line, look));
  }
}

void Screen::verdict(const Cell& verdict, const std::vector<std::string>& context) {
  heading(with_note(verdict), verdict.tone);
  for (const std::string& line : context) paragraph(line, 0, "");
}

void Screen::heading(std::string_view title, Tone tone) {
  begin_block();
  paragraph(title, 0, kBoldToneLooks[static_cast<size_t>(tone)]);
}

void Screen::footnote(std::string_view text) { paragraph(text, kGap, kDim); }

void Screen::table(const Table& table) {
  if (table.rows.empty()) return;
  begin_block();
  rows(table);
}

void Screen::rows(const Table& table) {
  const std::vector<Extent> extents = fitted_extents(table);
  // A header's first word hangs to the left, as the title of its block.
  const auto draw = [&](const Row& row, bool is_header) {
    std::vector<std::vector<Piece>> cells;
    for (size_t i = 0; i < row.size(); ++i) cells.push_back(pieces_of(row[i], extents[i]));
    const size_t height = std::ranges::max_element(cells, {}, [](const auto& cell) { return cell.size(); })->size();
    for (size_t y = 0; y < height; ++y) {
      std::string line;
      for (size_t i = 0; i < row.size(); ++i) {
        const Piece piece = y < cells[i].size() ? cells[i][y] : Piece();
        const bool hangs = is_header && i == 0;
        const std::string lead = table.align[i] == 'r' ? spaces_after(width_of(piece.text), extents[i].text) : "";
        line += std::string(hangs ? 0 : kGap, ' ') + lead;
        line += painted(piece.text, is_header ? kBold : kToneLooks[static_cast<size_t>(row[i].tone)]);
        line += painted(piece.note, kDim);
        line += spaces_after(lead.size() + width_of(piece.text + piece.note), extents[i].whole() + (hangs ? kGap : 0));
      }
      text_ += line.substr(0, line.find_last_not_of(' ') + 1) + '\n';
    }
  };
  Row header;
  for (const std::string& title : table.header) header.push_back({title});
  if (!header.empty()) draw(header, true);
  for (const Row& row : table.rows) draw(row, false);
}

void Screen::list(std::string_view title, const std::vector<std::string>& sentences, Tone tone) {
  if (sentences.empty()) return;
  heading(title, tone);
  for (const std::string& sentence : sentences) {
    std::string_view bullet = "-";
    for (const std::string& line : wrapped(sentence, kScreenWidth - 2 * kGap)) {
      text_ += fmt::format("  {} {}\n", std::exchange(bullet, " "), line);
    }
  }
}

void Screen::command(std::string_view line) {
  constexpr size_t kRoom = kScreenWidth - 8;
  const std::string safe = printable(line);
  std::vector<std::string> lines;
  for (size_t begin = 0, end = 0; end != std::string::npos; begin = end + 1) {
    end = safe.find(" --", begin);
    const std::string option = safe.substr(begin, end - begin);
    if (lines.empty() || width_of(lines.back()) + 1 + width_of(option) > kRoom) {
      lines.push_back(option);
    } else {
      lines.back() += " " + option;
    }
  }
  text_ += fmt::format("    {}\n", base::join(lines, " \\\n      "));
}

std::string text_bar(double start, double end, size_t width, bool inferred) {
  if (!(end > start)) return "";
  const auto column = [width](double share) {
    return static_cast<size_t>(std::lround(std::clamp(share, 0.0, 1.0) * static_cast<double>(width)));
  };
  const size_t first = std::min(column(start), width - 1);
  const size_t last = column(end);
  std::string bar(first, ' ');
  if (last <= first) return bar + "▏";
  const bool overflows = (end - 1) * static_cast<double>(width) > 0.5;
  for (size_t i = first; i < last; ++i) bar += overflows && i + 1 == last ? "▶" : (inferred ? "▒" : "█");
  return bar;
}

}  // namespace miser::report
