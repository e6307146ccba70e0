#pragma once

#include <span>
#include <string>

#include "loop/report/named_run.h"

namespace miser::report {

// RFC 4180 in UTF-8: a header, then a row for each request of each run. What was not measured is empty. No text can be
// taken for a spreadsheet's formula. docs/report.md lists the columns.
std::string csv_text(std::span<const NamedRun> runs, const std::optional<run::Slo>& slo);

}  // namespace miser::report
