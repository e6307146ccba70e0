#pragma once

#include <map>

#include "loop/measure/workload/fields.h"
#include "loop/measure/workload/file_contents.h"

namespace miser::measure {

// Collects the entries of a file, whether they were lines, items of an array or rows.
class EntryList {
 public:
  // Whether an object with these members is an entry; and whether it is one of a trace.
  static bool understands(const Fields& entry);
  static bool is_trace(const Fields& entry);

  // An object, a string that is the prompt, or a list of messages.
  Status add(const Json& entry, int64_t line);

  // `remark` reads on from "3 entries, first on line 7, ".
  void remark(std::string remark, int64_t line);

  Result<FileContents> finish();

 private:
  struct Tally {
    int64_t count = 0;
    int64_t first_line = 0;
  };

  Status add_all(const Json& entries, int64_t line);
  Status add_script(Script script, int64_t line);
  Status add_prompt(const Fields& entry, int64_t line);
  Status add_row(const Fields& entry, int64_t line);
  Status add_squad(const Json& articles, int64_t line);
  Status add_arrival(const Fields& entry, const Field& time, double unit_ms);

  FileContents contents_;
  int64_t first_line_ = 0;  // of the first entry that was kept
  size_t text_bytes_ = 0;
  std::map<std::string, int> sessions_;
  std::map<std::string, Tally> remarks_;
};

}  // namespace miser::measure
