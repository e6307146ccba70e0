#include "loop/reassess/caveats.h"

#include <algorithm>
#include <cmath>

#include "core/run/units.h"
#include "loop/reassess/significance.h"

namespace miser::reassess {
namespace {

using Sentences = std::vector<std::string>;

bool differ(std::optional<double> a, std::optional<double> b) {
  return a && b && std::abs(*a - *b) > kSmallestChange * std::min(*a, *b);
}

void compare_work(const Sides& sides, const Comparison& comparison, Sentences& out) {
  const run::Run& first = sides.before.run;
  const run::Run& second = sides.after.run;
  if (first.workload_hash != second.workload_hash) {
    out.emplace_back(
        "The workloads differ, so a change may not be the server's; `miser measure --like RUN` repeats one.");
  }
  if (!sides.same_load()) {
    out.push_back(
        fmt::format("The loads differ: {} before, {} after.", load_text(sides.before), load_text(sides.after)));
  }
  if (first.endpoint.api != second.endpoint.api || first.endpoint.streamed != second.endpoint.streamed) {
    out.emplace_back("The runs used different APIs, or only one was streamed, so their times mean different things.");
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

void look_at_side(const Side& side, const run::Summary& summary, std::string_view which, Sentences& out) {
  if (static_cast<size_t>(summary.successes) < kFewestRequests) {
    out.push_back(
        fmt::format("Only {} requests of the {} run succeeded, too few to compare times.", summary.successes, which));
  }
  if (!side.run.stopped.empty()) out.push_back(fmt::format("The {} run ended early.", which));
  const run::Spread& ttft = summary[run::Metric::ttft];
  if (summary.lag && ttft && summary.lag->p95.value > std::max(2.0, kSmallestChange * ttft->p95.value)) {
    out.push_back(fmt::format("In the {} run the client sent late, by {} at p95, which is not the server's doing.",
                              which, run::format_ms(summary.lag->p95.value)));
  }
}

void look_at_scores(const Sides& sides, const Comparison& comparison, Sentences& out) {
  const run::Run& first = sides.before.run;
  const run::Run& second = sides.after.run;
  const auto& [before, after] = std::tie(comparison.before.accuracy, comparison.after.accuracy);
  if (before.has_value() != after.has_value()) out.emplace_back("Only one run has scores, so quality is not compared.");
  if (!before || !after) return;
  if (!sides.same_scorer()) {
    out.push_back(fmt::format("The scorers differ, so quality is not compared: {} before, {} after.", first.scorer,
                              second.scorer));
    return;
  }
  if (!first.scorer.empty() && !run::compare_accuracy(sides.before.records, sides.after.records)->paired) {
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

// "No change" must not read as "the same" where the runs are too noisy to tell.
void name_largest_doubt(const Comparison& comparison, Sentences& out) {
  const Check* largest = nullptr;
  double most = 1.2;
  for (const Check& check : comparison.checks) {
    const bool is_headline = check.metric == "ttft" || check.metric == "total" || check.metric == "itl";
    if (!is_headline || !check.large || check.direction != Direction::same) continue;
    const double ratio = std::max(check.before, check.after) / std::max(1e-3, std::min(check.before, check.after));
    if (ratio > most) largest = &check;
    most = std::max(most, ratio);
  }
  if (largest == nullptr) return;
  out.push_back(fmt::format("{}, but these runs cannot tell that from chance; longer ones{} could.", largest->text(),
                            comparison.paired ? "" : ", the second with --like,"));
}

}  // namespace

std::string load_text(const Side& side) {
  const run::Phase& phase = side.run.phases[side.phase];
  if (phase.rate) return fmt::format("{} requests a second", run::format_number(phase.rate));
  if (phase.concurrency) return fmt::format("{} at a time", *phase.concurrency);
  return "a trace's own times";
}

Sentences caveats_of(const Sides& sides, const Comparison& comparison) {
  Sentences out;
  compare_work(sides, comparison, out);
  look_at_side(sides.before, comparison.before, "first", out);
  look_at_side(sides.after, comparison.after, "second", out);
  if (comparison.before.cost.has_value() != comparison.after.cost.has_value()) {
    out.emplace_back("Only one run has prices, so cost is not compared.");
  }
  look_at_scores(sides, comparison, out);
  name_largest_doubt(comparison, out);
  return out;
}

}  // namespace miser::reassess
