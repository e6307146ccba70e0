#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "core/base/result.h"

// Cutting a file's text into records. Lines end in LF, CRLF or CR, and count from 1. An error starts with "line N: ".
namespace miser::measure {

using PieceReader = std::function<Status(std::string_view piece, int64_t line)>;

Error at_line(int64_t line, const Error& error);

// The first line that is not blank, trimmed.
std::string_view first_line(std::string_view text);

// Each line that is not blank, trimmed.
Status each_line(std::string_view text, const PieceReader& read);

// The text of each item of a JSON array, unchecked, so that a huge array need not be one tree. `text` starts with '['
// after any blanks.
Status each_array_item(std::string_view text, const PieceReader& read);

// The trimmed cells of each row that has a value, as in RFC 4180: a quoted cell may hold separators, "" and lines.
using RowReader = std::function<Status(std::vector<std::string>& cells, int64_t line)>;
Status each_row(std::string_view text, char separator, const RowReader& read);

// Whether each line from `first` on that is not blank has `count` separators, so that no cell goes on over lines.
bool has_row_on_each_line(std::string_view text, char separator, size_t count, int64_t first);

// Like each_row(), for a table with a row on each line. A quote that encloses no cell is text, and `on_stray_quote`
// gets its line. With '|' as the separator all quotes are text, and so is "\|", as in Markdown.
Status each_line_as_row(std::string_view text, char separator, const RowReader& read,
                        const std::function<void(int64_t line)>& on_stray_quote);

}  // namespace miser::measure
