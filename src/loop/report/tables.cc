#include "loop/report/tables.h"

#include <algorithm>
#include <cmath>

#include "core/base/words.h"
#include "core/run/units.h"
#include "loop/report/cell.h"
#include "loop/report/plain_text.h"

namespace miser::report {
namespace {

using run::format_ms;
using run::format_number;
using run::format_share;
using run::Metric;

constexpr size_t kMaxStageRows = 12;
constexpr size_t kNameWidth = 22;
constexpr size_t kSubjectWidth = 200;
constexpr size_t kErrorWidth = 300;

// A list of clauses, of which those without a figure are left out.
class Clauses {
 public:
  Clauses& add(bool known, std::string clause) {
    if (known) clauses_.push_back(std::move(clause));
    return *this;
  }
  Clauses& ms(std::string_view before, run::Ms value) {
    return add(value.has_value(), fmt::format("{} {}", before, format_ms(value)));
  }
  Clauses& number(std::optional<double> value, std::string_view after) {
    return add(value.has_value(), fmt::format("{} {}", format_number(value), after));
  }
  std::string text() const { return base::join(clauses_, ", "); }

 private:
  std::vector<std::string> clauses_;
};

run::Ms median_of(const run::Spread& spread) { return spread ? run::Ms(spread->p50.value) : std::nullopt; }
run::Ms p95_of(const run::Spread& spread) { return spread ? run::Ms(spread->p95.value) : std::nullopt; }

std::optional<Cell> sweep_verdict(const run::Summary& summary) {
  if (summary.sweep.empty() || !summary.target) return std::nullopt;
  const auto all = [&](bool met) {
    return std::ranges::all_of(summary.sweep, [met](const run::SweepStep& step) { return step.met == met; });
  };
  if (all(false)) {
    const run::SweepStep& lowest = summary.sweep.front();
    return Cell{
        fmt::format("Target missed at every load tried, down to {}.", load_text(lowest.rate, lowest.concurrency)), "",
        Tone::bad};
  }
  if (!summary.max_rate) return std::nullopt;
  return Cell{fmt::format("Target met {}up to {}.", all(true) ? "at every load tried, " : "",
                          load_text(summary.max_rate, std::nullopt)),
              "", Tone::good};
}

Row percentile_row(Cell name, const run::Distribution& ms) {
  return {std::move(name), estimate_cell(ms.p50), estimate_cell(ms.p95), estimate_cell(ms.p99), {format_ms(ms.max)}};
}

Clauses length_clauses(const run::Lengths& lengths, bool estimated) {
  Clauses clauses;
  if (!lengths.actual) return clauses;
  const auto whole = [](double tokens) { return format_number(std::round(tokens)); };
  clauses.add(true, fmt::format("{} tokens on average{}", whole(*lengths.actual), estimated ? " (estimated)" : ""));
  if (lengths.planned) clauses.add(true, whole(*lengths.planned) + " planned");
  return clauses;
}

void add_fact(Table& table, std::string name, const Clauses& clauses) {
  if (std::string text = clauses.text(); !text.empty()) table.rows.push_back({{std::move(name)}, {std::move(text)}});
}

void add_work_facts(Table& table, const run::Summary& summary) {
  if (const auto& rates = summary.throughput) {
    add_fact(table, "throughput",
             Clauses()
                 .number(rates->requests_per_s, "requests/s")
                 .number(rates->output_tokens_per_s, "output tokens/s")
                 .number(rates->peak_output_tokens_per_s, "at the peak")
                 .ms(rates->steady ? "over a steady" : "over the whole", rates->end - rates->start));
    add_fact(table, "goodput",
             Clauses().number(rates->goodput_rps,
                              summary.target ? "requests/s succeeded within the target" : "requests/s succeeded"));
  }
  add_fact(table, "prompts",
           length_clauses(summary.prompt_length, summary.tokens_estimated)
               .add(summary.cached_share.has_value(), format_share(summary.cached_share) + " cached"));
  const int64_t reasoning = summary.reasoning_tokens.value_or(0);
  const auto output = static_cast<double>(std::max(summary.output_tokens.value_or(0), reasoning));
  if (output > 0) {
    add_fact(table, "replies",
             length_clauses(summary.output_length, summary.tokens_estimated)
                 .add(reasoning > 0, format_share(static_cast<double>(reasoning) / output) + " reasoning"));
  }
  if (const auto& cost = summary.cost) {
    add_fact(table, "cost",
             Clauses()
                 .number(cost->total, "in all")
                 .number(cost->per_request, "per request")
                 .number(cost->per_million_tokens, "per million tokens")
                 .number(cost->per_million_output_tokens, "per million output"));
  }
}

constexpr size_t kTagLabelWidth = 24;

// In their own order, with a row in place of those that are left out.
template <class Figure, class Rank, class MakeRow>
void add_tag_rows(Table& table, std::vector<Figure> tags, Rank rank, MakeRow row_of) {
  const size_t hidden = tags.size() - std::min(tags.size(), kMaxTagRows);
  if (hidden > 0) std::ranges::stable_sort(tags, {}, rank);
  tags.resize(tags.size() - hidden);
  for (const Figure& tag : tags) table.rows.push_back(row_of(tag));
  if (hidden == 0) return;
  table.rows.emplace_back(table.align.size()).front().note =
      fmt::format("{} more", grouped(static_cast<int64_t>(hidden)));
}

template <class MakeRow>
Table change_table(Table table, const run::AccuracyChange& change, MakeRow row_of) {
  table.rows.push_back(row_of(change.overall));
  table.rows[0][0].text = "all";
  add_tag_rows(table, change.tags, [](const run::ScoreChange& tag) { return tag.interval.high; }, row_of);
  return table;
}

std::string change_clause(const run::Evaluation& evaluation, const run::ScoreChange& change) {
  return fmt::format("accuracy{} is {} against {}",
                     &change == &evaluation.change->overall ? "" : " in " + tag_label(change.after.tag),
                     accuracy_cell(change.after).text, accuracy_cell(change.before).text);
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

Focus focus_of(const run::Summary& summary, bool streamed) {
  Focus focus{.metric = streamed ? Metric::ttft : Metric::total};
  if (!summary.target) return focus;
  std::pair<bool, double> tightest = {false, -1};
  for (const run::LimitVerdict& verdict : summary.target->limits) {
    if (!verdict.observed) continue;
    const std::pair<bool, double> pressure = {verdict.met == false, verdict.observed->value / verdict.limit.ms};
    if (pressure <= tightest) continue;
    tightest = pressure;
    focus = {verdict.limit.metric, verdict.limit.percentile, verdict.limit.ms};
  }
  // Without reasoning, the answer begins with the first token.
  const auto& [first, answer] = std::tie(summary[Metric::ttft], summary[Metric::ttfa]);
  if (focus.metric == Metric::ttfa && first && answer && first->mean == answer->mean) focus.metric = Metric::ttft;
  return focus;
}

bool has_limit(const run::Summary& summary, Metric metric) {
  return summary.target && std::ranges::count(summary.target->slo.limits, metric, &run::Limit::metric) > 0;
}

std::vector<Metric> metrics_to_show(const run::Summary& summary, bool streamed) {
  std::vector<Metric> shown;
  for (const Metric metric : run::kMetrics) {
    if (!summary[metric]) continue;
    const auto& first = summary[Metric::ttft];
    const bool repeats = (!streamed && metric != Metric::total) ||
                         (metric == Metric::ttfa && first && first->mean == summary[metric]->mean);
    if (!repeats || has_limit(summary, metric)) shown.push_back(metric);
  }
  return shown;
}

Cell run_verdict(const run::Run& run, const run::Summary& summary) {
  if (summary.successes + summary.errors == 0) return {"Nothing was measured: no request finished.", "", Tone::caution};
  if (const auto verdict = sweep_verdict(summary)) return *verdict;
  if (summary.target) return {summary.target->sentence(), "", met_cell(summary.target->met).tone};
  if (summary.successes == 0) return {"Every request failed.", "", Tone::bad};
  const std::string figures =
      Clauses()
          .ms(label(Metric::ttft), run.endpoint.streamed ? p95_of(summary[Metric::ttft]) : run::Ms())
          .ms(label(Metric::total), p95_of(summary[Metric::total]))
          .text();
  if (summary.errors == 0) return {fmt::format("At p95: {}.", figures), "No target was set."};
  return {fmt::format("At p95: {}; {} failed.", figures, format_share(summary.error_rate)), "No target was set.",
          Tone::caution};
}

std::vector<std::string> run_subject(const run::Run& run, const run::Summary& summary) {
  const run::Endpoint& endpoint = run.endpoint;
  const std::string how = Clauses()
                              .add(!endpoint.api.empty(), clipped(endpoint.api, kNameWidth))
                              .add(!endpoint.streamed, "not streamed")
                              .add(!endpoint.server.empty(), clipped(endpoint.server, kNameWidth))
                              .add(endpoint.slots.has_value(), counted(endpoint.slots.value_or(0), "slot"))
                              .text();
  const std::string model = endpoint.model.empty() ? "" : clipped(endpoint.model, kSubjectWidth) + " at ";
  const run::Phase& phase = run.phases[static_cast<size_t>(summary.phase)];
  const std::string load = load_text(phase.rate, phase.concurrency);
  const std::string outcomes = Clauses()
                                   .add(true, grouped(summary.successes) + " succeeded")
                                   .add(summary.errors > 0, grouped(summary.errors) + " failed")
                                   .add(summary.cancelled > 0, grouped(summary.cancelled) + " cancelled as planned")
                                   .add(summary.interrupted > 0, grouped(summary.interrupted) + " interrupted")
                                   .text();
  return {fmt::format("{}{} ({})", model, clipped(endpoint.url, kSubjectWidth), how),
          fmt::format("{}{}{}: {}", counted(summary.requests, "request"),
                      load.empty() ? "" : (phase.rate ? " at " : " from "), load, outcomes)};
}

Table limit_table(const run::Summary& summary) {
  Table table{"llrrr", {"Target", "", "measured", "allowed", "share over"}};
  if (!summary.target) return table;
  for (const run::LimitVerdict& verdict : summary.target->limits) {
    table.rows.push_back({{verdict.limit.name()},
                          met_cell(verdict.met),
                          verdict.observed ? estimate_cell(*verdict.observed) : Cell{"-"},
                          {format_ms(verdict.limit.ms)},
                          {verdict.values > 0 ? format_share(verdict.missed_share) : "-"}});
  }
  const auto& rate = summary.target->error_rate;
  table.rows.push_back({{"errors"},
                        met_cell(rate ? std::optional(summary.target->errors_met) : std::nullopt),
                        {format_share(rate)},
                        {format_share(summary.target->slo.errors)},
                        {}});
  return table;
}

Table percentile_table(const run::Run& run, const run::Summary& summary) {
  Table table{"lrrrr", {"Latency, warm", "p50", "p95", "p99", "max"}};
  if (summary.successes == 0) return table;
  for (const Metric metric : metrics_to_show(summary, run.endpoint.streamed)) {
    table.rows.push_back(percentile_row({std::string(label(metric)), std::string(name(metric))}, *summary[metric]));
  }
  for (const run::Segment segment : run::kSegments) {
    const auto& [ms, source] = summary[segment];
    if (segment == run::Segment::client || !ms || ms->max == 0) continue;
    // Every run has a little noise.
    if (segment == run::Segment::unknown && ms->p95.value < 0.05 * summary[Metric::ttft]->p95.value) continue;
    table.rows.push_back(percentile_row({std::string(name(segment)), std::string(caveat(source))}, *ms));
  }
  std::vector<run::StageSummary> stages = summary.stages;
  std::ranges::stable_sort(stages, std::greater(), [](const run::StageSummary& stage) { return stage.ms.p95.value; });
  stages.resize(std::min(stages.size(), kMaxStageRows));
  for (const run::StageSummary& stage : stages) {
    table.rows.push_back(percentile_row({clipped(stage.name, kNameWidth), "stage"}, stage.ms));
  }
  return table;
}

Table error_table(const run::Summary& summary) {
  Table table{"lrl", {"Errors", "requests", "the first"}};
  for (const run::ErrorCount& error : summary.errors_by_kind) {
    table.rows.push_back({{std::string(name(error.kind)), "", Tone::bad},
                          {grouped(error.count)},
                          {clipped(error.example, kErrorWidth)}});
  }
  return table;
}

Table sweep_table(const run::Run& run, const run::Summary& summary) {
  const bool streamed = run.endpoint.streamed;
  const bool to_answer = has_limit(summary, Metric::ttfa);
  Table table{"lrrrrrrrl",
              {"Sweep", "sent", "failed", to_answer ? "ttfa.p95" : "ttft.p95", "itl.p95", "total.p95", "tokens/s",
               "goodput", ""}};
  for (const run::SweepStep& step : summary.sweep) {
    const auto& rates = step.throughput;
    Cell met = summary.target ? met_cell(step.met) : Cell();
    if (step.phase == summary.phase) met.note = "shown";
    table.rows.push_back({{step.rate ? format_number(step.rate) + "/s" : load_text(step.rate, step.concurrency)},
                          {grouped(step.requests)},
                          {grouped(step.errors)},
                          {format_ms(streamed ? p95_of(to_answer ? step.ttfa : step.ttft) : std::nullopt)},
                          {format_ms(p95_of(step.itl))},
                          {format_ms(p95_of(step.total))},
                          {format_number(rates ? rates->output_tokens_per_s : std::nullopt)},
                          {rates ? format_number(rates->goodput_rps) + "/s" : "-"},
                          met});
  }
  return table;
}

Table fact_table(const run::Run& run, const run::Summary& summary) {
  Table table{"ll"};
  add_work_facts(table, summary);
  if (const auto& cold = summary.cold) {
    add_fact(table, "cold",
             Clauses()
                 .ms(run.endpoint.streamed ? "the very first token in" : "the very first reply in", cold->first_ttft)
                 .ms("median", cold->requests > 1 ? median_of(cold->ttft) : std::nullopt)
                 .add(true, counted(cold->requests, "request") + " kept out of the other figures"));
  }
  add_fact(table, "network",
           Clauses()
               .ms("round trip", median_of(summary.round_trip))
               .ms("DNS", median_of(summary.dns))
               .ms("connect", median_of(summary.connect))
               .ms("TLS", median_of(summary.tls))
               .add(summary.connect.has_value(),
                    counted(summary.connect ? static_cast<int64_t>(summary.connect->count) : 0, "connection")));
  const auto& memory = summary.server_memory_bytes;
  const auto bytes = static_cast<int64_t>(std::clamp(memory.value_or(0), 0.0, 0x1p62));
  add_fact(table, "server",
           Clauses()
               .add(memory.has_value(), base::format_bytes(bytes) + " of memory at most")
               .add(summary.kv_usage.has_value(), "KV cache at most " + format_share(summary.kv_usage) + " full"));
  add_fact(table, "client",
           Clauses()
               .ms("send lag at p99", summary.lag ? run::Ms(summary.lag->p99.value) : std::nullopt)
               .ms("longest stall", run.client_stall)
               .ms("CPU time", run.client_cpu));
  return table;
}

Cell accuracy_cell(const run::MeanScore& score) {
  return {fmt::format("{:.1f}%", 100 * score.mean),
          fmt::format("({:.1f}–{:.1f})", 100 * score.interval.low, 100 * score.interval.high)};
}

Cell chance_cell(int sign, double p_value) {
  if (sign == 0) return {"", "no"};
  return {sign > 0 ? "better" : "worse", p_value < 0.001 ? "p < 0.001" : fmt::format("p = {:.3f}", p_value),
          sign > 0 ? Tone::good : Tone::bad};
}

std::string tag_label(const std::string& tag) { return tag.empty() ? "(no tag)" : clipped(tag, kTagLabelWidth); }

Table accuracy_table(const std::optional<run::Accuracy>& accuracy, const std::string& scorer) {
  Table table{"lrr", {"Accuracy", "tasks", run::scorer_named(scorer) ? scorer : "score"}};
  if (!accuracy) return table;
  const auto row_of = [](const run::MeanScore& score) {
    return Row{{tag_label(score.tag)}, {grouped(score.tasks)}, accuracy_cell(score)};
  };
  table.rows.push_back(row_of(accuracy->overall));
  table.rows[0][0].text = "all";
  add_tag_rows(table, accuracy->tags, [](const run::MeanScore& score) { return score.interval.high; }, row_of);
  return table;
}

Cell evaluation_verdict(const run::Evaluation& evaluation) {
  if (!evaluation.change) {
    const run::MeanScore all = evaluation.model.accuracy()->overall;
    return {fmt::format("Accuracy is {} on {}.", accuracy_cell(all).text, counted(all.tasks, "task"))};
  }
  const run::ScoreChange* loss = evaluation.loss();
  const run::ScoreChange* gain = evaluation.gain();
  const auto clause = [&](const run::ScoreChange* change) { return change_clause(evaluation, *change); };
  if (loss != nullptr && gain != nullptr) {
    return {fmt::format("Mixed: {}, but {}.", clause(gain), clause(loss)), "", Tone::caution};
  }
  if (loss != nullptr) return {fmt::format("Worse than the reference: {}.", clause(loss)), "", Tone::bad};
  if (gain != nullptr) return {fmt::format("Better than the reference: {}.", clause(gain)), "", Tone::good};
  return {fmt::format("No difference beyond chance: {}.", clause(&evaluation.change->overall))};
}

Table model_and_reference_table(const run::AccuracyChange& change) {
  return change_table({"lrrr", {"Accuracy", "tasks", "model", "reference"}}, change, [](const run::ScoreChange& each) {
    return Row{{tag_label(each.after.tag)},
               {grouped(each.after.tasks)},
               accuracy_cell(each.after),
               accuracy_cell(each.before)};
  });
}

Table difference_table(const run::AccuracyChange& change) {
  const Table empty{"lrrrrl", {"Difference", "points", "95% interval", "gained", "lost", "beyond chance"}};
  return change_table(empty, change, [](const run::ScoreChange& each) {
    return Row{{tag_label(each.after.tag)},
               {fmt::format("{:+.1f}", 100 * each.difference())},
               {fmt::format("{:+.1f} to {:+.1f}", 100 * each.interval.low, 100 * each.interval.high)},
               {grouped(each.gained)},
               {grouped(each.lost)},
               chance_cell(each.sign(run::kEvaluationFalseAlarms), each.p_value)};
  });
}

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
  const isolate::PromptTokens& split = *diagnosis.prompt;
  const double whole = split.total();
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
  if (!action.predicted) return "";
  return fmt::format("{} would be about {}, from {} to {}", diagnosis.limit, run::format_ms(action.predicted->ms),
                     run::format_ms(action.predicted->low), run::format_ms(action.predicted->high));
}

Cell comparison_verdict(const reassess::Comparison& comparison) {
  using reassess::OverallChange;
  Tone tone = comparison.verdict == OverallChange::better ? Tone::good : Tone::plain;
  if (comparison.fails()) tone = comparison.verdict == OverallChange::worse ? Tone::bad : Tone::caution;
  return {comparison.headline, "", tone};
}

Table check_table(const reassess::Comparison& comparison) {
  Table table{"lrrrl", {"Figure", "before", "after", "change", "beyond chance"}};
  size_t tags = 0;
  for (const reassess::Check& check : comparison.checks) {
    if (check.tag && ++tags > kMaxTagRows && check.direction == reassess::Direction::same) continue;
    const std::string note = check.tag ? tag_label(*check.tag) : (check.inferred ? "inferred" : "");
    table.rows.push_back({{fmt::format("{}.{}", check.metric, check.statistic), note},
                          {check.format(check.before)},
                          {check.format(check.after)},
                          {change_text(check)},
                          direction_cell(check)});
  }
  return table;
}

}  // namespace miser::report
