#include "loop/reassess/applications.h"

#include <algorithm>
#include <iterator>
#include <tuple>
#include <unordered_map>

#include "core/run/summary_json.h"
#include "core/run/units.h"
#include "loop/reassess/significance.h"
#include "loop/reassess/verdict.h"

namespace miser::reassess {
namespace {

using isolate::ApplicationDiagnosis;
using isolate::JudgedTraces;

std::vector<StageChange> stage_changes(const ApplicationDiagnosis& before, const ApplicationDiagnosis& after) {
  std::vector<StageChange> changes;
  if (before.diagnosis.limit != after.diagnosis.limit || after.diagnosis.limit == "errors") return changes;
  for (const auto& [side, ms] : {std::pair{&before, &StageChange::before}, {&after, &StageChange::after}}) {
    for (const auto& [stage, spent] : side->stage_times) {
      const auto known = std::ranges::find(changes, stage, &StageChange::stage);
      (known != changes.end() ? *known : changes.emplace_back(StageChange{stage})).*ms = spent;
    }
  }
  return changes;
}

void follow_stages(ApplicationComparison& compared) {
  Comparison& comparison = compared.comparison;
  const isolate::Diagnosis& first = compared.before.diagnosis;
  const isolate::Diagnosis& second = compared.after.diagnosis;
  const auto change = std::ranges::find(compared.stages, first.stage, &StageChange::stage);
  if (!first.shares.empty()) comparison.dominant = Dominant{first.shares[0].cause};
  if (change != compared.stages.end() && change->before) {
    // A stage's time is not tested by itself, so it has moved only if the whole has.
    const double ratio = change->after.value_or(0) / *change->before;
    if (ratio < 1 - kSmallestChange && comparison.verdict == OverallChange::better)
      comparison.dominant->direction = Direction::better;
    if (ratio > 1 + kSmallestChange && comparison.verdict == OverallChange::worse)
      comparison.dominant->direction = Direction::worse;
    comparison.findings.push_back(
        fmt::format("The largest cost was {} in {}. In the slow requests that stage took {}, and {}.",
                    name(first.shares[0].cause), first.stage, run::format_ms(change->before),
                    change->after ? "now takes " + run::format_ms(change->after) : "no longer matters"));
  }
  if (second.shares.empty()) return;
  comparison.next = second.shares[0].cause;
  comparison.findings.push_back(fmt::format("The largest cost now is {} in {}.", name(comparison.next), second.stage));
}

void warn_of_unlike_traces(const JudgedTraces& before, const JudgedTraces& after, Comparison& comparison) {
  if (before.application.endpoint != after.application.endpoint) {
    comparison.warnings.push_back(fmt::format("The root spans differ: {} before, {} after.",
                                              before.application.endpoint, after.application.endpoint));
  }
  const auto rate = [](const run::Run& run) {
    return 1000 * static_cast<double>(run.requests.size()) / std::max(1.0, run.phases[0].sending_end);
  };
  // The same clients send more often once their replies are faster, but keep as many requests open.
  const auto open = [&](const run::Run& run) {
    return rate(run) * run::mean(run::sample_of(run::Metric::total, run::records_of(run, 0)).values()).value_or(0);
  };
  const auto differs = [&](const auto& load, double factor) {
    return std::max(load(before.run), load(after.run)) > factor * std::min(load(before.run), load(after.run));
  };
  if (const int64_t fewest = std::min(comparison.before.successes, comparison.after.successes);
      static_cast<size_t>(fewest) < kFewestRequests) {
    comparison.warnings.push_back(
        fmt::format("Only {} requests of one set succeeded, too few to compare times.", fewest));
  } else if (differs(rate, 1.5) && differs(open, 1.2)) {
    comparison.warnings.push_back(fmt::format("The loads differ: {} requests a second before, {} after.",
                                              run::format_number(rate(before.run)),
                                              run::format_number(rate(after.run))));
  }
}

// Nothing says which trace of one set repeats which of the other.
Comparison compare_requests(const run::Run& before, const run::Run& after) {
  const RunPair runs{.before = {before, 0, run::records_of(before, 0)}, .after = {after, 0, run::records_of(after, 0)}};
  Comparison comparison{.before = run::summarize(before, 0, std::nullopt),
                        .after = run::summarize(after, 0, std::nullopt)};
  comparison.checks = make_checks(runs, comparison.before, comparison.after);
  const bool streamed = before.endpoint.streamed || after.endpoint.streamed;
  std::erase_if(comparison.checks, [&](const Check& check) {
    return check.metric != "total" && check.metric != "errors" &&
           !(streamed && (check.metric == "ttft" || check.metric == "ttfa"));
  });
  give_verdict(comparison);
  return comparison;
}

struct OtherEndpoints {
  std::string worse;  // one that got worse, or empty
  std::vector<std::string> findings;
};

OtherEndpoints compare_others(const JudgedTraces& before, const JudgedTraces& after) {
  OtherEndpoints others;
  std::vector<std::tuple<std::string_view, const run::Run*, const run::Run*>> pairs;
  std::unordered_map<std::string_view, const run::Run*> later;
  for (const auto& [name, run] : after.others) later.emplace(name, &run);
  for (const auto& [name, run] : before.others) {
    if (run.requests.size() < kFewestRequests || name == after.application.endpoint) continue;
    if (const auto found = later.find(name); found != later.end()) {
      pairs.emplace_back(name, &run, found->second);
    } else {
      others.findings.push_back(fmt::format("{} is judged only in the first file.", name));
    }
  }
  for (const auto& [name, first, second] : pairs) {
    const Comparison comparison = compare_requests(*first, *second);
    // Each further endpoint is one more chance of a false alarm.
    const auto is_clear = [&](const Check& check) {
      return check.decides && check.p_value * static_cast<double>(pairs.size() + 1) < kFalseAlarms;
    };
    if (std::ranges::none_of(comparison.checks, is_clear)) continue;
    others.findings.push_back(fmt::format("{}: {}", name, comparison.headline));
    if (comparison.verdict != OverallChange::better && others.worse.empty()) others.worse = name;
  }
  return others;
}

}  // namespace

ApplicationComparison compare_applications(const traces::TraceSet& before, const traces::TraceSet& after,
                                           const std::optional<run::Slo>& slo) {
  JudgedTraces first = isolate::judge_traces(before, slo);
  const run::Slo target = first.application.verdict.slo;
  JudgedTraces second = isolate::judge_traces(after, target, slo ? "" : first.application.endpoint);
  if (second.application.endpoint != first.application.endpoint && slo) {
    if (second.application.diagnosis.target_met != true) {
      first = isolate::judge_traces(before, slo, second.application.endpoint);
    } else {
      second = isolate::judge_traces(after, slo, first.application.endpoint);
    }
  }
  OtherEndpoints others = compare_others(first, second);
  const bool misses = slo && second.application.diagnosis.target_met == false;
  if (!others.worse.empty() && !misses && compare_requests(first.run, second.run).verdict != OverallChange::worse) {
    first = isolate::judge_traces(before, slo, others.worse);
    second = isolate::judge_traces(after, target, others.worse);
    others = compare_others(first, second);
  }
  second.application.target_assumed = !slo;

  Comparison comparison = compare_requests(first.run, second.run);
  comparison.diagnosis_before = first.application.diagnosis;
  comparison.diagnosis_after = second.application.diagnosis;
  if (!first.others.empty() || !second.others.empty()) {
    comparison.findings.insert(comparison.findings.begin(),
                               fmt::format("This compares {}.", second.application.endpoint));
  }
  if (slo) {
    comparison.before.target = first.application.verdict;
    comparison.after.target = second.application.verdict;
    comparison.target_met = second.application.diagnosis.target_met;
    comparison.headline += " " + second.application.diagnosis.evidence.front();
  }
  warn_of_unlike_traces(first, second, comparison);
  name_largest_doubt(comparison, false);
  ApplicationComparison compared{std::move(comparison), std::move(first.application), std::move(second.application)};
  compared.stages = stage_changes(compared.before, compared.after);
  follow_stages(compared);
  std::ranges::move(others.findings, std::back_inserter(compared.comparison.findings));
  return compared;
}

Json to_json(const ApplicationComparison& compared) {
  Json json = to_json(compared.comparison);
  json["before"] = isolate::to_json(compared.before);
  json["after"] = isolate::to_json(compared.after);
  json["endpoint"] = compared.after.endpoint;
  json["stages"] = Json::array();
  for (const StageChange& change : compared.stages) {
    json["stages"].push_back({{"stage", change.stage},
                              {"before_ms", run::or_null(change.before)},
                              {"after_ms", run::or_null(change.after)}});
  }
  return json;
}

}  // namespace miser::reassess
