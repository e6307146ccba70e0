#include "loop/reassess/verdict.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "core/run/units.h"

namespace miser::reassess {
namespace {

using isolate::Cause;
using Checks = std::vector<Check>;

// Gaps that grow by less than this are a slower pace; by more, they are stalls.
constexpr double kStallFactor = 2;
// About this many outliers in one run, and none in the other, are beyond chance.
constexpr double kConvincingOutliers = 10;

bool is_wait(const Check& check) { return check.metric == "ttft" || check.metric == "ttfa"; }
bool is_pace(const Check& check) { return check.metric == "itl" || check.metric == "tpot"; }
bool is_total(const Check& check) { return check.metric == "total"; }
bool is_felt_time(const Check& check) { return is_wait(check) || is_pace(check) || is_total(check); }

// A part of one of those times, which explains a change of it.
bool is_part(const Check& check) { return check.unit == Unit::ms && !is_felt_time(check); }
bool is_part_of_wait(const Check& check) { return is_part(check) && check.metric != "decode"; }

double relative_size(const Check& check) { return std::abs(check.after - check.before) / (check.after + check.before); }

// A share, such as that of errors, outweighs any time.
double size_in_ms(const Check& check) {
  return check.unit == Unit::ms ? std::abs(check.after - check.before) : std::numeric_limits<double>::infinity();
}

// Among the changes that pass the filter; the first where they are alike.
template <class Filter>
const Check* largest_change(const Checks& checks, double (*size)(const Check&), Filter filter) {
  const Check* largest = nullptr;
  for (const Check& check : checks) {
    if (check.direction == Direction::same || !filter(check)) continue;
    if (largest == nullptr || size(check) > 1.1 * size(*largest)) largest = &check;
  }
  return largest;
}

// The most that such a figure moved in that direction, in ms; 0 if none did.
double moved_by(const Checks& checks, bool (*is_of_kind)(const Check&), Direction direction) {
  const Check* largest = largest_change(
      checks, size_in_ms, [&](const Check& check) { return is_of_kind(check) && check.direction == direction; });
  return largest != nullptr ? size_in_ms(*largest) : 0;
}

bool has_changed(const Checks& checks, bool (*is_of_kind)(const Check&)) {
  return largest_change(checks, size_in_ms, is_of_kind) != nullptr;
}

// Where the time that a part belongs to has changed, that time decides. Otherwise the part has a say, since a queue's
// noise can hide a real change of it, unless another part made up for at least half of it.
bool part_has_a_say(const Check& check, const Checks& checks) {
  if (!is_part_of_wait(check)) return !has_changed(checks, is_felt_time);
  const Direction other = check.direction == Direction::better ? Direction::worse : Direction::better;
  return !has_changed(checks, is_wait) &&
         2 * moved_by(checks, is_part_of_wait, other) < moved_by(checks, is_part_of_wait, check.direction);
}

// If replies begin no later and end sooner, a slower pace kept nobody waiting. It still counts if the target limits it.
bool pace_has_a_say(const Check& check, const Comparison& comparison) {
  const Checks& checks = comparison.checks;
  const auto limits_pace = [](const run::LimitVerdict& each) {
    return each.limit.metric == run::Metric::itl || each.limit.metric == run::Metric::tpot;
  };
  const auto is_typical_total = [](const Check& each) { return is_total(each) && each.statistic == "p50"; };
  const bool ends_sooner =
      moved_by(checks, is_typical_total, Direction::better) > 0 && moved_by(checks, is_total, Direction::worse) == 0;
  return check.direction == Direction::better || check.after >= kStallFactor * check.before || !ends_sooner ||
         moved_by(checks, is_wait, Direction::worse) > 0 ||
         (comparison.after.target && std::ranges::any_of(comparison.after.target->limits, limits_pace));
}

// A wait takes precedence over the pace, and both over the parts that explain them.
const Check* leading_change(const Checks& checks, Direction direction) {
  const auto counts = [&](const Check& check) { return check.decides && check.direction == direction; };
  const auto felt = [&](const Check& check) { return counts(check) && !is_part(check); };
  const auto not_pace = [&](const Check& check) { return felt(check) && !is_pace(check); };
  const Check* leading = largest_change(checks, relative_size, not_pace);
  if (leading == nullptr) leading = largest_change(checks, relative_size, felt);
  return leading != nullptr ? leading : largest_change(checks, relative_size, counts);
}

void name_what_was_outweighed(Comparison& comparison) {
  if (comparison.verdict == OverallChange::worse || comparison.verdict == OverallChange::mixed) return;
  const auto worst = [&](bool (*is_of_kind)(const Check&)) {
    return largest_change(comparison.checks, relative_size,
                          [&](const Check& check) { return is_of_kind(check) && check.direction == Direction::worse; });
  };
  if (const Check* pace = worst(is_pace)) {
    comparison.findings.push_back(
        fmt::format("Replies end sooner, though their tokens come more slowly: {}.", pace->text()));
  }
  if (const Check* part = worst(is_part)) {
    comparison.findings.push_back(
        fmt::format("Time moved between segments, and nobody waits longer: {}.", part->text()));
  }
}

// A few outliers cannot be told from chance, but "no change" must not hide them.
void name_possible_tail(Comparison& comparison) {
  const auto tail = std::ranges::find_if(comparison.checks, [](const Check& check) {
    return check.over_ms && check.large && check.direction == Direction::same && check.after > check.before;
  });
  if (tail == comparison.checks.end()) return;
  comparison.headline += fmt::format(" There may be a new tail: {}.", tail->text());
  const auto metric = *std::ranges::find(run::kMetrics, tail->metric, [](run::Metric each) { return name(each); });
  const double requests = std::max(kConvincingOutliers / (tail->after - tail->before), 2.0 * comparison.after.requests);
  comparison.warnings.push_back(fmt::format(
      "The tail of {} reaches {}, against {} before, but chance could explain so few slow requests; runs of "
      "about {:.0f} requests could tell.",
      tail->metric, run::format_ms(comparison.after[metric]->max), run::format_ms(comparison.before[metric]->max),
      10 * std::ceil(requests / 10)));
}

// The metric of the limit that a diagnosis is about. Where `ttfa` equals `ttft`, only `ttft` is checked.
bool is_of_limit(const Check& check, const isolate::Diagnosis& diagnosis) {
  const std::string metric = diagnosis.limit.substr(0, diagnosis.limit.find('.'));
  return check.metric == metric || (metric == "ttfa" && check.metric == "ttft");
}

// Whether the figure measures that cost. Decode is the time that a request spends in it, however many tokens that are,
// unless the target is about the pace.
bool bears_on(const Check& check, Cause cause, const isolate::Diagnosis& diagnosis, const RunPair& runs) {
  const bool is_tail = check.statistic != "p50";
  switch (cause) {
    case Cause::network:
      return check.metric == "network" || (!runs.same_delivery && is_of_limit(check, diagnosis));
    case Cause::decode:
      if (diagnosis.limit.starts_with("itl") || diagnosis.limit.starts_with("tpot")) {
        return check.metric == "tpot" || (check.metric == "itl" && !is_tail);
      }
      if (diagnosis.limit.starts_with("ttfa") || !runs.same_delivery) {
        return check.metric == "ttfa" || (!runs.same_delivery && is_of_limit(check, diagnosis));
      }
      return check.metric == "decode";
    case Cause::batching:
      return is_pace(check) && is_tail;
    case Cause::cold_start:
      return check.metric == "load" || (check.metric == "ttft" && is_tail);
    case Cause::client:
      return check.metric == "ttft";
    case Cause::jitter:
      return is_of_limit(check, diagnosis) && is_tail;
    case Cause::rate_limit:
      return check.metric == "errors" || is_of_limit(check, diagnosis);
    case Cause::unknown:
      return is_of_limit(check, diagnosis);
    default:
      return check.metric == isolate::name(cause);
  }
}

// A cost may be in no segment, or in another than the diagnosis finds. A change of the limit's own figure is then that
// cost's, if the two diagnoses put at least half of it there.
const Check* change_by_diagnoses(const Comparison& comparison, Cause cause) {
  const isolate::Diagnosis& before = comparison.diagnosis_before;
  const isolate::Diagnosis& after = comparison.diagnosis_after;
  if (before.limit != after.limit || after.shares.empty()) return nullptr;
  const auto ms_in = [cause](const isolate::Diagnosis& diagnosis) {
    const auto share = std::ranges::find(diagnosis.shares, cause, &isolate::Share::cause);
    return share != diagnosis.shares.end() ? share->ms.value_or(0) : 0;
  };
  return largest_change(comparison.checks, size_in_ms, [&](const Check& check) {
    return check.unit == Unit::ms && is_of_limit(check, before) &&
           (ms_in(after) - ms_in(before)) / (check.after - check.before) >= 0.5;
  });
}

Cause largest_cost(const isolate::Diagnosis& diagnosis) {
  return diagnosis.cause != Cause::none || diagnosis.shares.empty() ? diagnosis.cause : diagnosis.shares.front().cause;
}

void follow_dominant(const RunPair& runs, Comparison& comparison) {
  const Cause cause = largest_cost(comparison.diagnosis_before);
  if (cause == Cause::none) return;
  const Check* change = largest_change(comparison.checks, size_in_ms, [&](const Check& check) {
    return bears_on(check, cause, comparison.diagnosis_before, runs);
  });
  if (change == nullptr) change = change_by_diagnoses(comparison, cause);
  comparison.dominant = {cause, change != nullptr ? change->direction : Direction::same};
  const std::string fate = change == nullptr                        ? "did not change beyond chance"
                           : change->direction == Direction::better ? "shrank: " + change->text()
                                                                    : "grew: " + change->text();
  comparison.findings.push_back(fmt::format("The dominant cost, {}, {}.", isolate::name(cause), fate));
}

}  // namespace

void give_verdict(Comparison& comparison) {
  for (Check& check : comparison.checks) {
    check.decides = check.direction != Direction::same && (is_part(check)   ? part_has_a_say(check, comparison.checks)
                                                           : is_pace(check) ? pace_has_a_say(check, comparison)
                                                                            : true);
  }
  const Check* better = leading_change(comparison.checks, Direction::better);
  const Check* worse = leading_change(comparison.checks, Direction::worse);
  if (better != nullptr && worse != nullptr) {
    comparison.verdict = OverallChange::mixed;
    comparison.headline = fmt::format("Mixed: {}, but {}.", better->text(), worse->text());
  } else if (better != nullptr) {
    comparison.verdict = OverallChange::better;
    comparison.headline = fmt::format("Better: {}.", better->text());
  } else if (worse != nullptr) {
    comparison.verdict = OverallChange::worse;
    comparison.headline = fmt::format("Worse: {}.", worse->text());
  } else {
    comparison.headline = "No change beyond chance.";
  }
  name_what_was_outweighed(comparison);
  name_possible_tail(comparison);
}

void name_largest_doubt(Comparison& comparison, bool could_be_paired) {
  const Check* largest = nullptr;
  double most = kNotableRatio;
  for (const Check& check : comparison.checks) {
    const bool is_headline =
        check.metric == "ttft" || check.metric == "ttfa" || check.metric == "total" || check.metric == "itl";
    if (!is_headline || check.over_ms || !check.large || check.direction != Direction::same) continue;
    const double ratio = std::max(check.before, check.after) / std::max(1e-3, std::min(check.before, check.after));
    if (ratio > most) largest = &check;
    most = std::max(most, ratio);
  }
  if (largest == nullptr) return;
  comparison.warnings.push_back(fmt::format("{}, but these runs cannot tell that from chance; longer ones{} could.",
                                            largest->text(), could_be_paired ? ", the second with --like," : ""));
}

void follow_costs(const RunPair& runs, Comparison& comparison) {
  follow_dominant(runs, comparison);
  const Cause next = comparison.next = largest_cost(comparison.diagnosis_after);
  if (next == Cause::none) return;
  const bool still = comparison.dominant && comparison.dominant->cause == next;
  comparison.findings.push_back(fmt::format("The largest cost is {} {}: {}.", still ? "still" : "now",
                                            isolate::name(next), isolate::meaning(next)));
}

}  // namespace miser::reassess
