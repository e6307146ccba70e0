#include "loop/measure/workload/file_contents.h"

#include <utf8proc.h>

#include <algorithm>

#include "core/base/file.h"
#include "core/base/words.h"
#include "loop/measure/workload/entry_list.h"
#include "loop/measure/workload/lines.h"

namespace miser::measure {
namespace {

constexpr std::string_view kRecordingStart = R"({"recording":")";  // of each line that `serve --record` writes
constexpr size_t kHeadBytes = size_t{64} << 10;                    // within which a table's header must end
constexpr size_t kMaxColumns = 4096;

Status check_entry_size(std::string_view text) {
  if (text.size() <= kMaxWorkloadEntryBytes) return {};
  return invalid("an entry may have at most {}", base::format_bytes(kMaxWorkloadEntryBytes));
}

Status check_utf8(std::string_view text, int64_t /*line*/) {
  MISER_TRY(check_entry_size(text));
  while (!text.empty()) {
    utf8proc_int32_t character = 0;
    const auto size = utf8proc_iterate(reinterpret_cast<const utf8proc_uint8_t*>(text.data()),
                                       static_cast<utf8proc_ssize_t>(text.size()), &character);
    if (size < 0 || character == 0) return invalid("this is not UTF-8 text; save the file as UTF-8");
    text.remove_prefix(size);
  }
  return {};
}

// The parser counts lines from the start of the piece, which would mislead beside the file's own.
Result<Json> parse_piece(std::string_view piece) {
  MISER_TRY(check_entry_size(piece));
  Result<Json> parsed = base::parse_json(piece);
  if (parsed.ok()) return parsed;
  std::string message = parsed.error().message;
  const size_t place = message.find("parse error at line");
  if (place != std::string::npos) message.erase(place, message.find(": ", place) + 2 - place);
  return invalid("{}", message);
}

bool is_json_object(std::string_view line) { return line.starts_with('{') && parse_piece(line).ok(); }

// Even a line that was torn after its first byte.
bool starts_as_recorded(std::string_view line) {
  return kRecordingStart.starts_with(line.substr(0, kRecordingStart.size()));
}

Status read_json_lines(std::string_view text, bool recording, EntryList& entries) {
  return each_line(text, [&](std::string_view piece, int64_t line) -> Status {
    const Result<Json> entry = parse_piece(piece);
    if (entry.ok()) return entries.add(*entry, line);
    if (!recording || !starts_as_recorded(piece)) return entry.error();
    entries.remark("got cut off while being recorded, and will not be sent", line);
    return {};
  });
}

Status read_json(std::string_view text, bool named_as_lines, EntryList& entries) {
  const std::string_view first = first_line(text);
  const bool one_line = first.size() == base::trimmed(text).size();
  if (first.starts_with('[') && (one_line || !parse_piece(first).ok())) {
    return each_array_item(text, [&](std::string_view piece, int64_t line) -> Status {
      MISER_ASSIGN(const Json entry, parse_piece(piece));
      return entries.add(entry, line);
    });
  }
  const bool indented = first == "{";
  if (!indented && (named_as_lines || parse_piece(first).ok())) return read_json_lines(text, false, entries);
  MISER_TRY(check_entry_size(text));
  MISER_ASSIGN(const Json document, base::parse_json(text));
  return entries.add(document, 1);
}

// The columns of a CSV file. Rows before its header are titles.
struct TableHeader {
  char separator = ',';
  int64_t line = 0;
  std::vector<std::string> names;
  bool trace = false;
};

Json row_object(const std::vector<std::string>& names, const std::vector<std::string>& cells) {
  Json row = Json::object();
  auto& members = static_cast<Json::object_t::Container&>(row.get_ref<Json::object_t&>());
  members.reserve(names.size());
  for (size_t i = 0; i < std::min(names.size(), cells.size()); ++i) {
    if (!cells[i].empty()) members.emplace_back(names[i], cells[i]);
  }
  return row;
}

// The first row that names a known column, under the separator that gives it the most columns.
std::optional<TableHeader> find_header(std::string_view text) {
  std::optional<TableHeader> best;
  for (const char separator : {',', ';', '\t', '|'}) {
    const auto stop_at_header = [&](std::vector<std::string>& cells, int64_t line) -> Status {
      const Json row = row_object(cells, cells);
      if (cells.size() > kMaxColumns || !EntryList::understands(Fields(row))) return {};
      if (!best || line < best->line || (line == best->line && cells.size() > best->names.size())) {
        best = {separator, line, cells, EntryList::is_trace(Fields(row))};
      }
      return Error();
    };
    std::ignore = each_row(text.substr(0, kHeadBytes), separator, stop_at_header);
  }
  return best;
}

Status read_table(std::string_view text, const TableHeader& header, EntryList& entries) {
  return each_row(text, header.separator, [&](std::vector<std::string>& cells, int64_t line) -> Status {
    if (line < header.line) entries.remark("came before the header, and will not be sent", line);
    if (line <= header.line || cells == header.names) return {};
    while (cells.back().empty()) cells.pop_back();
    if (cells.size() > header.names.size()) {
      return invalid("there are {} cells, but the header has {}; put quotes around a cell that holds '{}'",
                     cells.size(), header.names.size(), header.separator);
    }
    Json row = row_object(header.names, cells);
    if (!EntryList::understands(Fields(row)))
      return invalid("the prompt{} is missing", header.trace ? "'s length" : "");
    return entries.add(row, line);
  });
}

Status read_entries(std::string_view text, std::string_view extension, EntryList& entries) {
  const std::string_view first = first_line(text);
  if (first.empty()) return {};
  if (starts_as_recorded(first) && text.find(kRecordingStart) != std::string_view::npos) {
    return read_json_lines(text, true, entries);
  }
  const bool json_lines = extension == "jsonl" || extension == "ndjson";
  const bool opens_json = first == "{" || first == "[" || first.starts_with("[{") || first.starts_with("[\"");
  if (json_lines || extension == "json" || is_json_object(first) || (opens_json && extension != "txt")) {
    if (text.substr(0, kHeadBytes).find('\0') != std::string_view::npos) MISER_TRY(each_line(text, check_utf8));
    return read_json(text, json_lines, entries);
  }
  MISER_TRY(each_line(text, check_utf8));
  const bool table = extension == "csv" || extension == "tsv";
  const std::optional<TableHeader> header = find_header(text);
  if (header && (table || (header->trace && header->names.size() > 1))) return read_table(text, *header, entries);
  if (table) {
    return invalid(
        "no header names a column such as prompt, ContextTokens or input_length, in a row of at most {}; the file "
        "starts with {}",
        kMaxColumns, base::excerpt(std::string(first.substr(0, kHeadBytes))));
  }
  return each_line(text, [&](std::string_view prompt, int64_t line) { return entries.add(std::string(prompt), line); });
}

}  // namespace

Result<FileContents> read_workload_file(const std::string& path) {
  // Mapped, since ShareGPT's usual file alone has 640 MiB.
  MISER_ASSIGN(const base::MappedFile file, base::MappedFile::open(path));
  std::string_view text(reinterpret_cast<const char*>(file.bytes().data()), file.bytes().size());
  if (text.size() > kMaxWorkloadFileBytes) {
    return invalid("{} is larger than {}; use a part of it", path, base::format_bytes(kMaxWorkloadFileBytes));
  }
  text = base::without_bom(text);

  EntryList entries;
  const Status read = read_entries(text, base::lower_case(path.substr(path.rfind('.') + 1)), entries);
  Result<FileContents> contents = read.ok() ? entries.finish() : read.error();
  if (!contents.ok()) return contents.error().within(path);
  return contents;
}

}  // namespace miser::measure
