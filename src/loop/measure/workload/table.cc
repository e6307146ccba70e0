#include "loop/measure/workload/table.h"

#include <algorithm>

#include "core/base/words.h"
#include "loop/measure/workload/entry.h"
#include "loop/measure/workload/lines.h"

namespace miser::measure {
namespace {

constexpr size_t kMaxColumns = 4096;
constexpr int kMostTitleRows = 4;

Json row_object(const std::vector<std::string>& names, const std::vector<std::string>& cells) {
  Json row = Json::object();
  auto& members = static_cast<Json::object_t::Container&>(row.get_ref<Json::object_t&>());
  members.reserve(names.size());
  for (size_t i = 0; i < std::min(names.size(), cells.size()); ++i) {
    if (!cells[i].empty()) members.emplace_back(names[i], cells[i]);
  }
  return row;
}

std::optional<TableHeader> as_header(const std::vector<std::string>& cells, char separator, const Columns& columns) {
  if (cells.size() > kMaxColumns) return std::nullopt;
  Status unused;
  const Json row = row_object(cells, cells);
  const Entry entry(row, unused, &columns);
  const bool trace = !has_prompt(entry);
  if (trace && !entry.find(Role::prompt_tokens)) return std::nullopt;
  const bool has_second = trace || separator == '\t' || (separator == '|' && cells.front().empty()) ||
                          entry.find(Role::answer) || entry.find(Role::category) || entry.find(Role::system) ||
                          entry.find(Role::context) || entry.find({"id", "a"});
  return TableHeader{.separator = separator, .names = cells, .trace = trace, .certain = cells.size() > 1 && has_second};
}

// Older versions of Langfuse write each cell as JSON, so that a text has quotes and escapes of its own.
bool has_json_cells(const TableHeader& header) {
  const auto has = [&](const char* name) { return std::ranges::count(header.names, name) > 0; };
  return has("id") && has("input") && has("output") && (has("startTime") || has("timestamp"));
}

void unquote(std::string& cell) {
  if (!cell.starts_with('"')) return;
  if (const Result<Json> text = base::parse_json(cell); text.ok()) cell = text->get<std::string>();
}

bool is_markdown(const TableHeader& header) {
  return header.separator == '|' && header.names.front().empty() && header.names.back().empty();
}

// A quote that opens a prompt and one that ends a later prompt make one cell of the rows between them.
bool has_swallowed_rows(const std::string& cell, const TableHeader& header) {
  const auto breaks = std::ranges::count(cell, '\n');
  return breaks > 0 && header.names.size() > 1 &&
         std::ranges::count(cell, header.separator) == breaks * (std::ssize(header.names) - 1);
}

const Json::object_t::Container& members_in(const Json& object) { return object.get_ref<const Json::object_t&>(); }

// As a data frame's rows are by default.
bool is_numbered(const Json& object) {
  const auto is_number = [](const auto& member) { return base::parse_number<int64_t>(member.first).has_value(); };
  return object.is_object() && !object.empty() && std::ranges::all_of(members_in(object), is_number);
}

std::optional<Json> split_frame_rows(const Json& names, const Json& data) {
  Json rows = Json::array();
  for (const Json& cells : data) {
    if (!cells.is_array() || cells.size() != names.size()) return std::nullopt;
    Json& row = rows.emplace_back(Json::object());
    for (size_t i = 0; i < names.size(); ++i)
      row[names[i].is_string() ? names[i].get<std::string>() : base::to_text(names[i])] = cells[i];
  }
  return rows;
}

}  // namespace

bool is_rule_line(std::string_view line) {
  return line.find_first_not_of("-:|+ ") == std::string_view::npos && std::ranges::count(line, '-') > 0 &&
         line.size() > 2;
}

std::optional<Json> data_frame_rows(const Json& document) {
  const Json* names = base::member(document, "columns");
  const Json* data = base::member(document, "data");
  if (names != nullptr && data != nullptr && names->is_array() && data->is_array())
    return split_frame_rows(*names, *data);
  const auto is_object = [](const Json& value) { return value.is_object(); };
  if (document.empty() || !std::all_of(document.begin(), document.end(), is_object)) return std::nullopt;
  Json rows = Json::array();
  if (is_numbered(document) && !is_numbered(document.front())) {
    for (const Json& row : document) rows.push_back(row);
    return rows;
  }
  if (document.size() > kMaxColumns) return std::nullopt;
  for (const auto& [name, column] : members_in(document)) {
    if (!is_numbered(column) || column.size() != document.front().size()) return std::nullopt;
    size_t index = 0;
    for (const Json& cell : column) rows[index++][name] = cell;
  }
  return rows;
}

std::optional<TableHeader> find_header(std::string_view text, const Columns& columns) {
  std::optional<TableHeader> best;
  for (const char separator : {',', ';', '\t', '|'}) {
    int rows = 0;
    const auto stop_at_header = [&](std::vector<std::string>& cells, int64_t line) -> Status {
      const bool is_early = ++rows <= kMostTitleRows;
      std::optional<TableHeader> header = as_header(cells, separator, columns);
      if (!header) return {};
      header->line = line;
      header->certain &= header->trace || is_early;  // far down a list of prompts, one may look like a header
      if (!best || line < best->line || (line == best->line && cells.size() > best->names.size()))
        best = std::move(header);
      return Error();
    };
    std::ignore = each_row(text.substr(0, kHeadBytes), separator, stop_at_header);
  }
  return best;
}

Error no_header(std::string_view text, const Columns& columns) {
  const std::string start = base::excerpt(std::string(first_line(text).substr(0, kHeadBytes)));
  for (const Role role : {Role::prompt, Role::prompt_tokens}) {
    if (columns.named.contains(role))
      return invalid("no column is named {}; the file starts with {}", base::excerpt(columns.named.at(role)), start);
  }
  return invalid(
      "no header names a column such as prompt, question or prompt_tokens, in a row of at most {}; the file starts "
      "with {}. Name one with --column prompt=NAME",
      kMaxColumns, start);
}

Status each_table_entry(std::string_view text, const TableHeader& header, const Columns& columns,
                        const std::function<Status(const Json& row, int64_t line)>& read,
                        const std::function<void(std::string remark, int64_t line)>& remark) {
  const bool json_cells = has_json_cells(header);
  const auto read_row = [&](std::vector<std::string>& cells, int64_t line) -> Status {
    if (line < header.line) remark("came before the header, and will not be sent", line);
    if (line <= header.line || cells == header.names) return {};
    if (header.separator == '|' && is_rule_line(base::join(cells, "|"))) return {};
    if (std::ranges::any_of(cells, [&](const std::string& cell) { return has_swallowed_rows(cell, header); })) {
      remark(R"(had a quoted cell whose lines look like rows; write "" for a quote inside a quoted cell)", line);
    }
    while (cells.back().empty()) cells.pop_back();
    if (cells.size() == 1 && cells[0] == "```") return {};  // closes a table that was copied from Markdown
    if (cells.size() > header.names.size()) {
      return invalid("there are {} cells, but the header has {}; put quotes around a cell that holds '{}'",
                     cells.size(), header.names.size(), header.separator);
    }
    if (json_cells) std::ranges::for_each(cells, unquote);
    const Json row = row_object(header.names, cells);
    Status unused;
    const Entry entry(row, unused, &columns);
    if (!has_prompt(entry) && !entry.find(Role::prompt_tokens) && !is_other_span(entry))
      return invalid("the prompt{} is missing", header.trace ? "'s length" : "");
    return read(row, line);
  };
  // Many programs write tabs between cells and quote nothing, so that a prompt may begin with a quote of its own.
  const bool has_plain_rows =
      is_markdown(header) || (header.separator == '\t' && header.names.size() > 1 &&
                              has_row_on_each_line(text, '\t', header.names.size() - 1, header.line));
  if (!has_plain_rows) return each_row(text, header.separator, read_row);
  return each_line_as_row(text, header.separator, read_row, [&](int64_t line) {
    remark("had a quote that encloses no cell, which is sent as text", line);
  });
}

}  // namespace miser::measure
