#include "loop/report/terminal.h"

#include <unistd.h>

#include <utility>

#include "core/base/words.h"
#include "core/run/units.h"
#include "loop/report/accuracy_tables.h"
#include "loop/report/finding_tables.h"
#include "loop/report/page.h"
#include "loop/report/phrases.h"
#include "loop/report/run_tables.h"
#include "loop/report/screen.h"
#include "loop/report/waterfall.h"

namespace miser::report {
namespace {

constexpr size_t kBarWidth = 25;

void draw_waterfall(Screen& screen, const Waterfall& chart) {
  Table table{chart.groups.size() == 1 ? "lrl" : "lrlrl", {"Where the time goes"}};
  for (const Waterfall::Group& group : chart.groups) table.header.insert(table.header.end(), {"", group.title});
  std::vector<double> ends(chart.groups.size());
  for (const run::Segment segment : chart.segments) {
    Row& row = table.rows.emplace_back(1, Cell{std::string(name(segment))});
    for (size_t i = 0; i < ends.size(); ++i) {
      const auto& [ms, source] = chart.groups[i][segment];
      const double start = std::exchange(ends[i], ends[i] + ms.value_or(0));
      const bool inferred = !caveat(source).empty();
      if (inferred) row.front().note = caveat(source);
      row.insert(row.end(),
                 {{run::format_ms(ms)}, {text_bar(start / chart.span, ends[i] / chart.span, kBarWidth, inferred)}});
    }
  }
  screen.table(table);
}

void draw_actions(Screen& screen, const isolate::Diagnosis& diagnosis) {
  if (diagnosis.actions.empty()) return;
  screen.heading("What to change");
  Table table{"ll"};
  int rank = 0;
  for (const isolate::Action& action : diagnosis.actions) {
    const std::string gain = gain_text(diagnosis, action);
    table.rows.push_back({{fmt::format("{}.", ++rank)}, {action.advice, gain.empty() ? "" : "(" + gain + ")"}});
    if (!action.setting.empty()) table.rows.push_back({{}, {action.setting, "", Tone::good}});
  }
  screen.rows(table);
}

std::string summary_text(const run::Run& run, const run::Summary& summary, Style style) {
  Screen screen(style.colour);
  screen.verdict(run_verdict(run, summary), run_subject(run, summary));
  screen.table(sweep_table(run, summary));
  screen.table(limit_table(summary));
  draw_waterfall(screen, waterfall_of(run, run::Splitter(run), summary));
  if (const Table percentiles = percentile_table(run, summary); !percentiles.rows.empty()) {
    screen.table(percentiles);
    screen.footnote("In brackets: the 95% interval; ? where there are too few requests to bound it.");
  }
  screen.table(accuracy_table(summary.accuracy, run.scorer));
  screen.table(error_table(summary));
  if (const Table facts = fact_table(run, summary); !facts.rows.empty()) {
    screen.heading("Throughput and resources");
    screen.rows(facts);
  }
  screen.list("Warnings", summary.warnings, Tone::caution);
  return screen.text();
}

}  // namespace

Style standard_output_style() {
  return {.colour = isatty(STDOUT_FILENO) != 0 && base::environment_variable("NO_COLOR").empty() &&
                    base::environment_variable("TERM") != "dumb"};
}

std::string run_text(const run::Run& run, const run::Slo* slo, Style style) {
  const std::optional<run::Slo> target = slo != nullptr ? std::optional(*slo) : std::nullopt;
  return summary_text(run, run::summarize(run, run.main_phase, target), style);
}

std::string diagnosis_text(const run::Run& run, const run::Slo& slo, const isolate::Diagnosis& diagnosis, Style style) {
  const run::Summary summary = run::summarize(run, diagnosis.phase, slo);
  Screen screen(style.colour);
  screen.verdict(diagnosis_verdict(diagnosis), run_subject(run, summary));
  screen.table(limit_table(summary));
  draw_waterfall(screen, waterfall_of(run, run::Splitter(run), summary));
  screen.table(share_table(diagnosis));
  if (diagnosis.runner_up() != nullptr) screen.footnote(kShareNote);
  screen.table(prompt_table(diagnosis));
  screen.table(error_table(summary));
  screen.list("Evidence", diagnosis.evidence);
  draw_actions(screen, diagnosis);
  screen.list("The evidence is thin", diagnosis.doubts, Tone::caution);
  if (!diagnosis.next_run.empty()) {
    screen.heading("The run that would settle it");
    screen.command(diagnosis.next_run);
  }
  return screen.text();
}

std::string comparison_text(const reassess::Comparison& comparison, Style style) {
  Screen screen(style.colour);
  screen.verdict(comparison_verdict(comparison), comparison.findings);
  Table limits = limit_table(comparison.after);
  limits.header.front() += ", after";
  screen.table(limits);
  draw_waterfall(screen, waterfall_of(comparison));
  screen.table(check_table(comparison));
  screen.list("Warnings", comparison.warnings, Tone::caution);
  return screen.text();
}

std::string report_text(const Report& report, Style style) {
  if (report.runs.size() == 2) return comparison_text(*report.comparison, style);
  return summary_text(report.runs.back().named->run, report.runs.back().summary, style);
}

std::string story_text(const Story& story, Style style) {
  Screen screen(style.colour);
  screen.verdict(story.verdict, story.context);
  for (const Chapter& chapter : story.chapters) {
    if (chapter.table.rows.empty()) {
      screen.list(chapter.title, chapter.sentences);
      continue;
    }
    screen.heading(chapter.title);
    screen.rows(chapter.table);
    for (const std::string& sentence : chapter.sentences) screen.footnote(sentence);
  }
  return screen.text();
}

}  // namespace miser::report
