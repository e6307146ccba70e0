#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "core/base/json.h"
#include "loop/measure/workload/columns.h"

// CSV and its relatives, as entries of a workload.
namespace miser::measure {

inline constexpr size_t kHeadBytes = size_t{64} << 10;  // within which a table's header must end

// Rows before it are titles.
struct TableHeader {
  char separator = ',';
  int64_t line = 0;
  std::vector<std::string> names;
  bool trace = false;
  bool certain = false;  // it could not be the first of a list of prompts
};

// The first row that names the prompt or its length, under the separator that gives it the most columns.
std::optional<TableHeader> find_header(std::string_view text, const Columns& columns);

// Why find_header() found none.
Error no_header(std::string_view text, const Columns& columns);

// Whether the line is one that Markdown draws, such as "---" or "|:--|--:|".
bool is_rule_line(std::string_view line);

// Gives each row as an object, without its empty cells. A remark reads on from "3 entries, first on line 7, ".
Status each_table_entry(std::string_view text, const TableHeader& header, const Columns& columns,
                        const std::function<Status(const Json& row, int64_t line)>& read,
                        const std::function<void(std::string remark, int64_t line)>& remark);

// The rows of a table that pandas' to_json() wrote by columns, by index or split. Nothing for any other object.
std::optional<Json> data_frame_rows(const Json& document);

}  // namespace miser::measure
