#include "loop/report/application.h"

#include <fmt/format.h>

#include <algorithm>

#include "core/run/units.h"
#include "loop/report/plain_text.h"
#include "loop/report/screen.h"
#include "loop/report/tables.h"

namespace miser::report {
namespace {

constexpr size_t kSpanNameWidth = 34;
constexpr size_t kStageNameWidth = 50;
constexpr int kDeepestIndent = 14;
constexpr int kSpanBarWidth = 38;

// Solid where the critical path runs through the span's own time.
std::string span_bar(const isolate::DrawnSpan& span, double whole) {
  const double step = std::max(whole, 1e-6) / kSpanBarWidth;
  const auto column = [&](double ms) { return static_cast<int>(std::clamp(ms / step, 0.0, kSpanBarWidth - 1.0)); };
  const int first = column(span.start + std::min(step, span.end - span.start) / 2);
  const int last = std::max(first, column(span.end - step / 2));
  std::string bar(static_cast<size_t>(first), ' ');
  for (int i = first; i <= last; ++i) {
    double critical = 0;
    for (const auto& [from, to] : span.critical)
      critical += std::max(0.0, std::min(to, (i + 1) * step) - std::max(from, i * step));
    const bool runs_over = i == last && span.end > whole + step;
    bar += runs_over                                               ? "▶"
           : span.end - span.start < step / 4                      ? "▏"
           : critical >= std::min(step, span.end - span.start) / 3 ? "█"
                                                                   : "░";
  }
  return bar;
}

void draw_slow_request(Screen& screen, const isolate::SlowRequest& request) {
  if (request.spans.empty()) return;
  Table table{"lrll", {"A typical slow request", "time", "", ""}};
  for (const isolate::DrawnSpan& span : request.spans) {
    const std::string indent(static_cast<size_t>(std::min(span.depth, kDeepestIndent)), ' ');
    table.rows.push_back({{indent + clipped(span.name, kSpanNameWidth - indent.size())},
                          {run::format_ms(span.end - span.start)},
                          {span_bar(span, request.spans[0].end)},
                          {span_note(span), "", span.failed ? Tone::bad : Tone::plain}});
  }
  screen.table(table);
  screen.footnote(fmt::format(
      "█ is the critical path.{} Trace {}{}.",
      request.first_token ? fmt::format(" The first token came after {}.", run::format_ms(request.first_token)) : "",
      clipped(request.trace_id, kStageNameWidth),
      request.left_out > 0 ? ", without " + counted(static_cast<int64_t>(request.left_out), "shorter span") : ""));
}

}  // namespace

Cell application_verdict(const isolate::ApplicationDiagnosis& application) {
  const std::optional<bool> met = application.diagnosis.target_met;
  return {application.diagnosis.headline, "", !met ? Tone::caution : *met ? Tone::good : Tone::bad};
}

std::vector<std::string> application_subject(const isolate::ApplicationDiagnosis& application) {
  std::vector<std::string> lines = {
      fmt::format("{}{}, from {}{}", counted(static_cast<int64_t>(application.requests), "request"),
                  application.endpoint.empty() ? "" : " of " + clipped(application.endpoint, kStageNameWidth),
                  counted(static_cast<int64_t>(application.traces), "trace"),
                  application.format.empty() ? "" : " (" + application.format + ")")};
  if (application.target_assumed) {
    const run::Limit& limit = application.verdict.slo.limits.front();
    lines.push_back(fmt::format("Without --slo the target is {}, since the traces {} when a streamed reply begins.",
                                limit.text(), limit.metric == run::Metric::total ? "do not show" : "show"));
  }
  return lines;
}

Table stage_table(const isolate::ApplicationDiagnosis& application) {
  const isolate::Diagnosis& diagnosis = application.diagnosis;
  const bool timed = diagnosis.limit != "errors";
  Table table{"llrrr",
              {timed ? "Stages on the critical path" : "Where failures begin", "cause", "share",
               timed ? "when slow" : "", timed ? "usually" : ""}};
  for (const isolate::StageCost& cost : application.stages) {
    const bool leads = cost.cause == diagnosis.cause && cost.stage == diagnosis.stage;
    table.rows.push_back({{clipped(cost.stage, kStageNameWidth), "", leads ? Tone::bad : Tone::plain},
                          {std::string(name(cost.cause))},
                          {run::format_share(cost.share)},
                          {timed ? run::format_ms(cost.ms) : ""},
                          {timed ? run::format_ms(cost.typical_ms) : ""}});
  }
  return table;
}

Table stage_table(const reassess::ApplicationComparison& compared) {
  Table table{"lrr", {"Stages on the slow requests' critical path", "before", "after"}};
  for (const auto& [stage, before, after] : compared.stages) {
    table.rows.push_back({{clipped(stage, kStageNameWidth)}, {run::format_ms(before)}, {run::format_ms(after)}});
  }
  return table;
}

std::string span_note(const isolate::DrawnSpan& span) {
  if (span.cause) return std::string(name(*span.cause));
  return span.failed ? "failed" : span.awaited ? "" : "not awaited";
}

std::string application_text(const isolate::ApplicationDiagnosis& application, Style style) {
  Screen screen(style.colour);
  screen.verdict(application_verdict(application), application_subject(application));
  screen.table(limit_table({.target = application.verdict}));
  draw_slow_request(screen, application.slow_request);
  screen.table(stage_table(application));
  draw_advice(screen, application.diagnosis);
  screen.list("Notes", application.notes);
  return screen.text();
}

std::string stages_text(const isolate::ApplicationDiagnosis& application, Style style) {
  Screen screen(style.colour);
  draw_slow_request(screen, application.slow_request);
  screen.table(stage_table(application));
  screen.list("Doubts", application.diagnosis.doubts, Tone::caution);
  screen.list("Notes", application.notes);
  return screen.text();
}

std::string comparison_text(const reassess::ApplicationComparison& compared, Style style) {
  Screen screen(style.colour);
  screen.verdict(comparison_verdict(compared.comparison), compared.comparison.findings);
  Table limits = limit_table(compared.comparison.after);
  limits.header.front() += ", after";
  screen.table(limits);
  screen.table(stage_table(compared));
  screen.table(check_table(compared.comparison));
  screen.list("Warnings", compared.comparison.warnings, Tone::caution);
  return screen.text();
}

}  // namespace miser::report
