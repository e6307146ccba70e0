#include "loop/report/finding_tables.h"

#include <cmath>

#include "core/run/units.h"
#include "loop/report/accuracy_tables.h"

namespace miser::report {
namespace {

std::string checked_value(reassess::Unit unit, double value) {
  if (unit == reassess::Unit::ms) return run::format_ms(value);
  return unit == reassess::Unit::share ? run::format_share(value) : run::format_number(value);
}

std::string change_text(const reassess::Check& check) {
  const auto relative = check.relative();
  if (!relative) return "-";
  if (*relative >= 9) return fmt::format("×{:.0f}", *relative + 1);
  return std::abs(*relative) < 0.005 ? "0%" : fmt::format("{:+.0f}%", 100 * *relative);
}

Cell direction_cell(const reassess::Check& check) {
  using reassess::Direction;
  return chance_cell(check.direction == Direction::same ? 0 : (check.direction == Direction::better ? 1 : -1),
                     check.p_value);
}

}  // namespace

Cell diagnosis_verdict(const isolate::Diagnosis& diagnosis) {
  if (diagnosis.cause != isolate::Cause::none) return {diagnosis.headline, "", Tone::bad};
  return {diagnosis.headline, "", diagnosis.measured ? Tone::good : Tone::caution};
}

Table share_table(const isolate::Diagnosis& diagnosis) {
  const bool missed = diagnosis.cause != isolate::Cause::none;
  Table table{"lrrl", {missed ? "Causes" : "Largest costs", "share", "time", ""}};
  for (const isolate::Share& share : diagnosis.shares) {
    const bool leads = missed && table.rows.empty();
    if (!table.rows.empty() && &share != diagnosis.runner_up() && share.share < 0.005) break;
    table.rows.push_back({{std::string(name(share.cause)), &share == diagnosis.runner_up() ? "runner-up" : "",
                           leads ? Tone::bad : Tone::plain},
                          {run::format_share(share.share)},
                          {run::format_ms(share.ms)},
                          {std::string(meaning(share.cause))}});
  }
  return table;
}

Table prompt_table(const isolate::Diagnosis& diagnosis) {
  Table table{"lrr", {"The prompt", "tokens", "share"}};
  if (!diagnosis.prompt) return table;
  const isolate::PromptSplit& split = *diagnosis.prompt;
  const double whole = split.system + split.history + split.documents + split.tools + split.question;
  if (whole <= 0) return table;
  const auto add = [&](const char* part, double tokens) {
    table.rows.push_back({{part}, {run::format_number(std::round(tokens))}, {run::format_share(tokens / whole)}});
  };
  for (const auto& [part, tokens] : {std::pair{"system text", split.system},
                                     {"history", split.history},
                                     {"documents", split.documents},
                                     {"tools", split.tools},
                                     {"question", split.question}}) {
    if (tokens > 0) add(part, tokens);
  }
  add("of these, sent before", split.repeated);
  if (split.cached) add("of these, cached", *split.cached);
  return table;
}

std::string gain_text(const isolate::Diagnosis& diagnosis, const isolate::Action& action) {
  return action.gain_ms ? fmt::format("saves about {} of {}", run::format_ms(action.gain_ms), diagnosis.limit) : "";
}

Cell comparison_verdict(const reassess::Comparison& comparison) {
  using reassess::Verdict;
  Tone tone = comparison.verdict == Verdict::better ? Tone::good : Tone::plain;
  if (comparison.fails()) tone = comparison.verdict == Verdict::worse ? Tone::bad : Tone::caution;
  return {comparison.headline, "", tone};
}

Table check_table(const reassess::Comparison& comparison) {
  Table table{"lrrrl", {"Figure", "before", "after", "change", "beyond chance"}};
  size_t tags = 0;
  for (const reassess::Check& check : comparison.checks) {
    if (check.tag && ++tags > kMaxTagRows && check.direction == reassess::Direction::same) continue;
    const std::string note = check.tag ? tag_label(*check.tag) : (check.inferred ? "inferred" : "");
    table.rows.push_back({{fmt::format("{}.{}", check.metric, check.statistic), note},
                          {checked_value(check.unit, check.before)},
                          {checked_value(check.unit, check.after)},
                          {change_text(check)},
                          direction_cell(check)});
  }
  return table;
}

}  // namespace miser::report
