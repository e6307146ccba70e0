#pragma once

#include <string>
#include <vector>

#include "loop/isolate/application/application.h"
#include "loop/reassess/applications.h"
#include "loop/report/cell.h"
#include "loop/report/terminal.h"

// An application's diagnosis for the terminal, and the parts that the page shares with it.
namespace miser::report {

Cell application_verdict(const isolate::ApplicationDiagnosis& application);

// What was judged, and by which target if none was given.
std::vector<std::string> application_subject(const isolate::ApplicationDiagnosis& application);

Table stage_table(const isolate::ApplicationDiagnosis& application);
Table stage_table(const reassess::ApplicationComparison& compared);

// Such as "prefill", "failed" or "not awaited"; may be empty.
std::string span_note(const isolate::DrawnSpan& span);

std::string application_text(const isolate::ApplicationDiagnosis& application, Style style = standard_output_style());

// Only where the time goes, without a verdict or advice.
std::string stages_text(const isolate::ApplicationDiagnosis& application, Style style = standard_output_style());
std::string comparison_text(const reassess::ApplicationComparison& compared, Style style = standard_output_style());

}  // namespace miser::report
