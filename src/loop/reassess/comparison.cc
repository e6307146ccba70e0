#include "loop/reassess/comparison.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "core/run/units.h"
#include "loop/reassess/caveats.h"

namespace miser::reassess {
namespace {

using isolate::Cause;

// The largest change in that direction among the checks that pass the filter; the first where they are alike.
template <class Filter>
const Check* largest_change(const std::vector<Check>& checks, Direction direction, Filter filter) {
  const auto size = [](const Check& check) {
    return std::abs(check.after - check.before) / (check.after + check.before);
  };
  const Check* largest = nullptr;
  for (const Check& check : checks) {
    if (check.direction != direction || !filter(check)) continue;
    if (largest == nullptr || size(check) > 1.1 * size(*largest)) largest = &check;
  }
  return largest;
}

// What users feel comes before the segments that explain it.
const Check* leading_change(const std::vector<Check>& checks, Direction direction) {
  const Check* felt = largest_change(checks, direction, [](const Check& check) {
    return std::ranges::none_of(run::kSegments, [&](run::Segment segment) { return name(segment) == check.metric; });
  });
  return felt != nullptr ? felt : largest_change(checks, direction, [](const Check&) { return true; });
}

bool bears_on(const Check& check, Cause cause) {
  switch (cause) {
    case Cause::decode:
      return check.metric == "decode" || check.metric == "tpot" || (check.metric == "itl" && check.statistic == "p50");
    case Cause::batching:
      return (check.metric == "itl" || check.metric == "tpot") && check.statistic != "p50";
    case Cause::cold_start:
      return check.metric == "load" || (check.metric == "ttft" && check.statistic != "p50");
    case Cause::client:
      return check.metric == "ttft";
    default:
      return check.metric == isolate::name(cause);
  }
}

Cause largest_cost(const isolate::Diagnosis& diagnosis) {
  return diagnosis.cause != Cause::none || diagnosis.shares.empty() ? diagnosis.cause : diagnosis.shares.front().cause;
}

void follow_dominant(Comparison& comparison) {
  const Cause cause = largest_cost(comparison.diagnosis_before);
  if (cause == Cause::none) return;
  const auto bears = [cause](const Check& check) { return bears_on(check, cause); };
  const Check* change = largest_change(comparison.checks, Direction::worse, bears);
  if (change == nullptr) change = largest_change(comparison.checks, Direction::better, bears);
  comparison.dominant = {cause, change != nullptr ? change->direction : Direction::same};
  const std::string fate = change == nullptr                        ? "did not change beyond chance"
                           : change->direction == Direction::better ? "shrank: " + change->text()
                                                                    : "grew: " + change->text();
  comparison.findings.push_back(fmt::format("The dominant cost, {}, {}.", isolate::name(cause), fate));
}

void name_next(Comparison& comparison) {
  const Cause next = comparison.next = largest_cost(comparison.diagnosis_after);
  if (next == Cause::none) return;
  const bool still = comparison.dominant && comparison.dominant->cause == next;
  comparison.findings.push_back(fmt::format("The largest cost is {} {}: {}.", still ? "still" : "now",
                                            isolate::name(next), isolate::meaning(next)));
}

void describe_sweeps(const Sides& sides, Comparison& comparison) {
  if (comparison.before.sweep.empty() && comparison.after.sweep.empty()) return;
  if (sides.same_load())
    comparison.findings.push_back(fmt::format("Times are compared at {}.", load_text(sides.after)));
  if (comparison.before.sweep.empty() || comparison.after.sweep.empty() || !comparison.after.target) return;
  const auto rate = [](const run::Summary& summary) {
    return summary.max_rate ? run::format_number(summary.max_rate) : "none";
  };
  comparison.findings.push_back(fmt::format("The highest rate that meets the target was {}, and is {}.",
                                            rate(comparison.before), rate(comparison.after)));
}

// A sweep goes on until it misses, so it is judged at its highest load that meets the target, else at its lowest.
void judge_target(const run::Run& after, Comparison& comparison) {
  const run::Summary& summary = comparison.after;
  int phase = summary.sweep.empty() ? summary.phase : summary.sweep.front().phase;
  for (const run::Step& step : summary.sweep) {
    if (step.met == true) phase = step.phase;
  }
  const run::Verdict verdict = run::judge(after, phase, summary.target->slo);
  const bool only_for_now = verdict.met != false && after.phases[phase].unsustained;
  comparison.target_met = only_for_now ? false : verdict.met;
  comparison.headline += only_for_now ? " Target missed: no rate was sustained." : " " + verdict.sentence();
}

void give_verdict(Comparison& comparison) {
  const Check* better = leading_change(comparison.checks, Direction::better);
  const Check* worse = leading_change(comparison.checks, Direction::worse);
  if (better != nullptr && worse != nullptr) {
    comparison.verdict = Verdict::mixed;
    comparison.headline = fmt::format("Mixed: {}, but {}.", better->text(), worse->text());
  } else if (better != nullptr) {
    comparison.verdict = Verdict::better;
    comparison.headline = fmt::format("Better: {}.", better->text());
  } else if (worse != nullptr) {
    comparison.verdict = Verdict::worse;
    comparison.headline = fmt::format("Worse: {}.", worse->text());
  } else {
    comparison.headline = "No change beyond chance.";
  }
}

}  // namespace

std::string_view name(Verdict verdict) {
  constexpr std::array<std::string_view, 4> kNames = {"better", "worse", "mixed", "no_change"};
  return kNames[static_cast<size_t>(verdict)];
}

std::vector<Check> Comparison::changes() const {
  std::vector<Check> result = checks;
  std::erase_if(result, [](const Check& check) { return check.direction == Direction::same; });
  return result;
}

bool Comparison::fails() const { return verdict == Verdict::worse || verdict == Verdict::mixed || target_met == false; }

Comparison compare(const run::Run& before, const run::Run& after, const std::optional<run::Slo>& slo) {
  std::optional<run::Slo> target = slo ? slo : run::slo_of(after);
  if (!target) target = run::slo_of(before);
  const Sides sides = sides_of(before, after);
  Comparison comparison{.paired = !sides.pairs.empty(),
                        .before = run::summarize(before, sides.before.phase, target),
                        .after = run::summarize(after, sides.after.phase, target),
                        .diagnosis_before = isolate::diagnose(before, target.value_or(run::Slo::chat())),
                        .diagnosis_after = isolate::diagnose(after, target.value_or(run::Slo::chat()))};
  comparison.checks = make_checks(sides, comparison.before, comparison.after);
  give_verdict(comparison);
  if (target) judge_target(after, comparison);
  follow_dominant(comparison);
  name_next(comparison);
  describe_sweeps(sides, comparison);
  comparison.warnings = caveats_of(sides, comparison);
  return comparison;
}

}  // namespace miser::reassess
