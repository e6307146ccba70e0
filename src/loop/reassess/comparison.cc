#include "loop/reassess/comparison.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <string>
#include <vector>

#include "core/run/summary_json.h"
#include "core/run/units.h"
#include "loop/reassess/significance.h"
#include "loop/reassess/verdict.h"

namespace miser::reassess {
namespace {

using Sentences = std::vector<std::string>;

// Such as "4 requests a second".
std::string load_text(const ComparedRun& compared) {
  const run::Phase& phase = compared.run.phases[compared.phase];
  if (phase.rate) return fmt::format("{} requests a second", run::format_number(phase.rate));
  if (phase.concurrency) return fmt::format("{} at a time", *phase.concurrency);
  return "a trace's own times";
}

bool differ(std::optional<double> a, std::optional<double> b) {
  return a && b && std::abs(*a - *b) > kSmallestChange * std::min(*a, *b);
}

void compare_work(const RunPair& runs, const Comparison& comparison, Sentences& out) {
  const run::Run& first = runs.before.run;
  const run::Run& second = runs.after.run;
  if (first.workload_hash != second.workload_hash) {
    out.emplace_back(
        "The workloads differ, so a change may not be the server's; `miser measure --like RUN` repeats one.");
  }
  if (!runs.same_load()) {
    out.push_back(fmt::format("The loads differ: {} before, {} after.", load_text(runs.before), load_text(runs.after)));
  }
  if (first.endpoint.api != second.endpoint.api || first.endpoint.streamed != second.endpoint.streamed) {
    out.emplace_back("The runs used different APIs, or only one was streamed, so their times mean different things.");
  } else if (!runs.same_delivery) {
    out.emplace_back(
        "One run's replies came in larger bursts, so itl is the pause between bursts, and decode is not compared.");
  }
  if (const run::Phase& phase = second.phases[runs.after.phase]; phase.name == run::Phase::kInterleaved && phase.rate) {
    out.emplace_back(
        "Each block began on an idle server, so a queue that builds up slowly is not seen; `miser measure` shows "
        "whether the rate is sustained.");
  }
  for (const auto& [what, field] :
       {std::pair{"Prompt", &run::Summary::prompt_length}, {"Output", &run::Summary::output_length}}) {
    const auto before = (comparison.before.*field).actual;
    const auto after = (comparison.after.*field).actual;
    if (!differ(before, after)) continue;
    out.push_back(fmt::format("{} lengths differ: {} tokens on average before, {} after.", what,
                              run::format_number(before), run::format_number(after)));
  }
  const auto before = comparison.before.cached_share;
  const auto after = comparison.after.cached_share;
  if (before && after && std::abs(*before - *after) > 0.1) {
    out.push_back(fmt::format("The cached share of the prompts differs: {} before, {} after.",
                              run::format_share(before), run::format_share(after)));
  }
}

void look_at_run(const ComparedRun& compared, const run::Summary& summary, std::string_view which, Sentences& out) {
  if (static_cast<size_t>(summary.successes) < kFewestRequests) {
    out.push_back(
        fmt::format("Only {} requests of the {} run succeeded, too few to compare times.", summary.successes, which));
  }
  if (!compared.run.stopped.empty()) out.push_back(fmt::format("The {} run ended early.", which));
  const run::Spread& ttft = summary[run::Metric::ttft];
  if (summary.lag && ttft && summary.lag->p95.value > std::max(2.0, kSmallestChange * ttft->p95.value)) {
    out.push_back(fmt::format("In the {} run the client sent late, by {} at p95, which is not the server's doing.",
                              which, run::format_ms(summary.lag->p95.value)));
  }
}

void look_at_scores(const RunPair& runs, const Comparison& comparison, Sentences& out) {
  const run::Run& first = runs.before.run;
  const run::Run& second = runs.after.run;
  const auto& [before, after] = std::tie(comparison.before.accuracy, comparison.after.accuracy);
  if (before.has_value() != after.has_value()) out.emplace_back("Only one run has scores, so quality is not compared.");
  if (!before || !after) return;
  if (!runs.same_scorer()) {
    out.push_back(fmt::format("The scorers differ, so quality is not compared: {} before, {} after.", first.scorer,
                              second.scorer));
    return;
  }
  if (!first.scorer.empty() && !run::compare_accuracy(runs.before.records, runs.after.records)->paired) {
    out.emplace_back("Most questions or expected answers differ, so a change of quality may not be the server's.");
  }
  if (first.salted_prompts || second.salted_prompts) {
    out.emplace_back(
        "Prompts began with a random salt, which can change an answer; `miser eval` sends them as they are.");
  }
  if (before->cut_off != after->cut_off) {
    out.push_back(fmt::format("{} scored replies were cut off at their token limit before, and {} after.",
                              before->cut_off, after->cut_off));
  }
}

// Why the comparison may be unfair or blind, as sentences.
Sentences caveats_of(const RunPair& runs, const Comparison& comparison) {
  Sentences out;
  compare_work(runs, comparison, out);
  look_at_run(runs.before, comparison.before, "first", out);
  look_at_run(runs.after, comparison.after, "second", out);
  if (comparison.before.cost.has_value() != comparison.after.cost.has_value()) {
    out.emplace_back("Only one run has prices, so cost is not compared.");
  }
  look_at_scores(runs, comparison, out);
  return out;
}

void describe_sweeps(const RunPair& runs, Comparison& comparison) {
  if (comparison.before.sweep.empty() && comparison.after.sweep.empty()) return;
  if (runs.same_load()) comparison.findings.push_back(fmt::format("Times are compared at {}.", load_text(runs.after)));
  if (comparison.before.sweep.empty() || comparison.after.sweep.empty() || !comparison.after.target) return;
  const auto rate = [](const run::Summary& summary) {
    return summary.max_rate ? run::format_number(summary.max_rate) : "none";
  };
  comparison.findings.push_back(fmt::format("The highest rate that meets the target was {}, and is {}.",
                                            rate(comparison.before), rate(comparison.after)));
}

// Blocks cut a growing queue short, so its times understate it. A queue that grew at one endpoint only is a change, if
// the first token's tail bears that out.
void weigh_growing_queues(const RunPair& runs, Comparison& comparison) {
  const auto grew = [](const ComparedRun& compared) {
    const run::Phase& phase = compared.run.phases[compared.phase];
    return phase.name == run::Phase::kInterleaved && phase.unsustained;
  };
  const bool worse = grew(runs.after);
  const run::Spread& calm = (worse ? comparison.before : comparison.after)[run::Metric::ttft];
  const run::Spread& queued = (worse ? comparison.after : comparison.before)[run::Metric::ttft];
  if (grew(runs.before) == worse || !calm || !queued || queued->p95.value < kNotableRatio * calm->p95.value) return;
  const std::string fact =
      fmt::format("{} endpoint's queue grew within the blocks, and the other's did not.", worse ? "second" : "first");
  if (comparison.verdict != OverallChange::no_change) return comparison.findings.push_back("The " + fact);
  comparison.verdict = worse ? OverallChange::worse : OverallChange::better;
  comparison.headline = fmt::format("{}: the {}", worse ? "Worse" : "Better", fact);
}

// A sweep goes on until it misses, so it is judged at its highest load that meets the target, else at its lowest.
void judge_target(const run::Run& after, Comparison& comparison) {
  const run::Summary& summary = comparison.after;
  int phase = summary.sweep.empty() ? summary.phase : summary.sweep.front().phase;
  for (const run::SweepStep& step : summary.sweep) {
    if (step.met == true) phase = step.phase;
  }
  const run::Verdict verdict = run::judge(after, phase, summary.target->slo);
  const bool only_for_now = verdict.met != false && after.phases[phase].unsustained;
  if (only_for_now && after.phases[phase].name == run::Phase::kInterleaved) {
    comparison.headline +=
        " Target not judged: the second endpoint's queue grew within the blocks and drained between them, so a steady "
        "load would wait longer; `miser measure` shows how long.";
    comparison.after.target->met.reset();
    for (run::LimitVerdict& limit : comparison.after.target->limits) limit.met.reset();
    return;
  }
  comparison.target_met = only_for_now ? false : verdict.met;
  comparison.headline += only_for_now ? " Target missed: no rate was sustained." : " " + verdict.sentence();
}

Json checks_json(const std::vector<Check>& checks) {
  constexpr std::array<std::string_view, 4> kUnits = {"ms", "share", "money", "score"};
  Json list = Json::array();
  for (const Check& check : checks) {
    list.push_back({{"metric", check.metric},
                    {"statistic", check.statistic},
                    {"unit", kUnits[static_cast<size_t>(check.unit)]},
                    {"before", check.before},
                    {"after", check.after},
                    {"relative", run::or_null(check.relative())},
                    {"p_value", check.p_value},
                    {"direction", name(check.direction)},
                    {"decides", check.decides},
                    {"inferred", check.inferred},
                    {"tag", run::or_null(check.tag)},
                    {"interval", check.interval ? run::to_json(*check.interval) : Json()},
                    {"over_ms", run::or_null(check.over_ms)},
                    {"text", check.text()}});
  }
  return list;
}

}  // namespace

std::string_view name(OverallChange verdict) {
  constexpr std::array<std::string_view, 4> kNames = {"better", "worse", "mixed", "no_change"};
  return kNames[static_cast<size_t>(verdict)];
}

std::vector<Check> Comparison::changes() const {
  std::vector<Check> result = checks;
  std::erase_if(result, [](const Check& check) { return check.direction == Direction::same; });
  return result;
}

bool Comparison::fails() const {
  return verdict == OverallChange::worse || verdict == OverallChange::mixed || target_met == false;
}

Comparison compare(const run::Run& before, const run::Run& after, const std::optional<run::Slo>& slo) {
  std::optional<run::Slo> target = slo ? slo : run::slo_of(after);
  if (!target) target = run::slo_of(before);
  const run::Slo diagnosed = target.value_or(run::Slo::chat());
  const RunPair runs = pair_runs(before, after);
  Comparison comparison{.paired = !runs.pairs.empty(),
                        .before = run::summarize(before, runs.before.phase, target),
                        .after = run::summarize(after, runs.after.phase, target),
                        .diagnosis_before = isolate::diagnose(before, diagnosed),
                        .diagnosis_after = isolate::diagnose(after, diagnosed)};
  comparison.checks = make_checks(runs, comparison.before, comparison.after);
  give_verdict(comparison);
  weigh_growing_queues(runs, comparison);
  if (target) judge_target(after, comparison);
  follow_costs(runs, comparison);
  describe_sweeps(runs, comparison);
  std::ranges::move(caveats_of(runs, comparison), std::back_inserter(comparison.warnings));
  name_largest_doubt(comparison, !comparison.paired);
  return comparison;
}

Json to_json(const Comparison& comparison) {
  Json dominant;
  if (comparison.dominant) {
    dominant = {{"cause", isolate::name(comparison.dominant->cause)},
                {"direction", name(comparison.dominant->direction)}};
  }
  return {{"verdict", name(comparison.verdict)},
          {"target_met", run::or_null(comparison.target_met)},
          {"changes", checks_json(comparison.changes())},
          {"headline", comparison.headline},
          {"dominant", dominant},
          {"next", isolate::name(comparison.next)},
          {"findings", comparison.findings},
          {"warnings", comparison.warnings},
          {"paired", comparison.paired},
          {"checks", checks_json(comparison.checks)},
          {"before", run::to_json(comparison.before)},
          {"after", run::to_json(comparison.after)}};
}

}  // namespace miser::reassess
