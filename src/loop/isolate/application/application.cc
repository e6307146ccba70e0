#include "loop/isolate/application/application.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <set>
#include <utility>

#include "core/base/json.h"
#include "core/run/summary_json.h"
#include "core/run/units.h"
#include "loop/isolate/application/explanation.h"
#include "loop/isolate/application/proposals.h"

namespace miser::isolate {
namespace application {
namespace {

constexpr size_t kMostActions = 5;
constexpr size_t kMostStages = 12;
constexpr size_t kMostSpanNames = 12;
constexpr double kLeastGain = 0.04;    // of the figure
constexpr double kGainOfACause = 0.4;  // of the missed budget

// One failure in ten counts about as much as a figure of twice its limit, as in the diagnosis of a run.
bool failures_lead(const Subject& subject) {
  const double rate = subject.verdict.error_rate.value_or(0);
  if (subject.verdict.met != false || rate == 0) return false;
  if (subject.ranked.empty() || subject.figure() <= subject.limit->ms || rate >= 0.5) return true;
  return !subject.verdict.errors_met && 10 * rate / (1 - rate) > std::log2(subject.figure() / subject.limit->ms);
}

std::vector<std::string> changed_spans(const Subject& subject, const Proposal& proposal) {
  std::set<int> paths;
  for (const auto& [node, parts] : proposal.parts) {
    if (parts.ms != subject.costs.parts[node].ms) paths.insert(subject.requests.nodes[node].path);
  }
  std::vector<std::string> names;
  for (const int path : paths) {
    const std::string& name = subject.requests.stages.path(path).name;
    if (names.size() < kMostSpanNames && std::ranges::count(names, name) == 0) names.push_back(name);
  }
  return names;
}

// The stages whose calls to a model it drops or moves.
std::set<int> rearranged_stages(const Subject& subject, const Proposal& proposal) {
  const Requests& requests = subject.requests;
  std::set<int> stages;
  for (const Measured& measured : subject.slow()) {
    const Request& request = *measured.request;
    int moved_until = 0;
    for (int i = 0; i < request.size(); ++i) {
      const size_t node = request.first + static_cast<size_t>(i);
      if (proposal.starts_with.contains(node)) moved_until = subtree_end(request, i);
      if (requests.nodes[node].role == Role::call && (i < moved_until || proposal.parts.contains(node)))
        stages.insert(requests.stage(requests.nodes[node]));
    }
  }
  return stages;
}

// Returns the stages that are called too often or in series, if the first action mends that and with it much of the
// miss.
std::set<int> add_actions(const Subject& subject, const Budget& budget, bool of_failures,
                          ApplicationDiagnosis& result) {
  struct Ranked {
    Action action;
    AssumedChange change;
    double score = 0;
    std::set<int> overused;
  };
  std::vector<Ranked> ranked;
  const std::optional<Replayer> replayer = of_failures ? std::nullopt : std::optional(Replayer(subject));
  const auto consider = [&](std::vector<Proposal> proposals) {
    for (Proposal& proposal : proposals) {
      Ranked entry{{.lever = proposal.lever, .advice = proposal.advice}, proposal.change};
      if (entry.change.spans.empty()) entry.change.spans = changed_spans(subject, proposal);
      if (replayer) {
        entry.action.predicted = replayer->predict(proposal);
        entry.action.gain_ms = subject.figure() - entry.action.predicted->ms;
        entry.score = *entry.action.gain_ms * proposal.merit;
        if (*entry.action.gain_ms < kLeastGain * subject.figure()) continue;
        if (proposal.rearranges && *entry.action.gain_ms > kGainOfACause * (subject.figure() - subject.limit->ms))
          entry.overused = rearranged_stages(subject, proposal);
      }
      ranked.push_back(std::move(entry));
    }
  };
  consider(propose_for_costs(subject, budget));
  if (!of_failures && subject.limit->metric != run::Metric::tpot) {
    consider(propose_for_structure(subject));
    consider(propose_parallel_calls(subject));
  }
  std::ranges::stable_sort(ranked, std::greater(), &Ranked::score);
  std::set<std::pair<std::string, std::vector<std::string>>> listed;
  for (Ranked& entry : ranked) {
    if (result.changes.size() == kMostActions || !listed.emplace(entry.action.lever, entry.change.spans).second)
      continue;
    result.diagnosis.actions.push_back(std::move(entry.action));
    result.changes.push_back(std::move(entry.change));
  }
  return ranked.empty() ? std::set<int>() : ranked.front().overused;
}

std::string application_headline(const Diagnosis& diagnosis, const Budget& budget) {
  if (budget.shares.empty()) {
    return diagnosis.target_met == true ? "The target is met."
                                        : "No cause is named, because the target could not be judged.";
  }
  const Cause cause = budget.shares[0].cause;
  const std::string share = run::format_share(budget.shares[0].share);
  const std::string& stage = budget.leader().cost.stage;
  if (diagnosis.cause == Cause::unknown) {
    return fmt::format(
        "The cause is unknown: {} of the missed budget is time that the traces do not explain, most of it in {}.",
        share, stage);
  }
  if (diagnosis.cause != Cause::none) {
    return fmt::format("The cause is {} ({}), with {} of the missed budget; the stage is {}.", name(cause),
                       cause == Cause::application ? "its own work, and how it makes its calls" : meaning(cause), share,
                       stage);
  }
  const std::string largest = fmt::format("the largest cost is {} in {}", name(cause), stage);
  if (diagnosis.target_met != true) return fmt::format("The target could not be judged; so far {}.", largest);
  return fmt::format("The target is met, with {} to spare on {}; {}.",
                     run::format_ms(diagnosis.allowed - *diagnosis.measured), diagnosis.limit, largest);
}

Json drawn_json(const SlowRequest& request) {
  if (request.spans.empty()) return {};
  Json spans = Json::array();
  for (const DrawnSpan& span : request.spans) {
    spans.push_back({{"name", span.name},
                     {"depth", span.depth},
                     {"start_ms", span.start},
                     {"end_ms", span.end},
                     {"critical_ms", span.critical},
                     {"cause", span.cause ? Json(name(*span.cause)) : Json()},
                     {"awaited", span.awaited},
                     {"failed", span.failed}});
  }
  return {{"trace_id", request.trace_id},
          {"first_token_ms", run::or_null(request.first_token)},
          {"spans", std::move(spans)},
          {"spans_left_out", request.left_out}};
}

ApplicationDiagnosis diagnose_subject(const traces::TraceSet& set, const Subject& subject, bool target_assumed) {
  const bool of_failures = failures_lead(subject);
  ApplicationDiagnosis result{.diagnosis = {.target_met = subject.verdict.met},
                              .verdict = subject.verdict,
                              .target_assumed = target_assumed,
                              .format = set.format,
                              .traces = set.traces.size(),
                              .endpoint = subject.endpoint,
                              .requests = subject.members.size(),
                              .slow_request = draw_slow_request(subject),
                              .notes = set.notes};
  Budget budget = of_failures ? budget_of_failures(subject) : budget_of(subject);
  const bool is_over = subject.verdict.met == false ||
                       (!subject.verdict.met && !subject.ranked.empty() && subject.figure() > subject.limit->ms);
  if (is_over && !budget.shares.empty()) {
    if (const std::set<int> overused = add_actions(subject, budget, of_failures, result); !overused.empty())
      budget = budget_of(subject, overused);
    result.diagnosis.cause = budget.shares[0].cause;
  }
  result.diagnosis.shares = budget.shares;
  result.notes.insert(result.notes.end(), subject.notes.begin(), subject.notes.end());
  for (const BudgetItem& item : budget.items) {
    if (result.stages.size() < kMostStages && (item.cost.share >= 0.01 || result.stages.empty()))
      result.stages.push_back(item.cost);
  }
  for (const auto& [stage, ms] : budget.stage_times) {
    if (result.stage_times.size() < kMostStages && ms > 0.01 * budget.stage_times[0].second)
      result.stage_times.emplace_back(stage, ms);
  }
  Diagnosis& diagnosis = result.diagnosis;
  const bool of_time = subject.limit && !of_failures;
  diagnosis.limit = of_time ? subject.limit->name() : "errors";
  diagnosis.allowed = of_time ? subject.limit->ms : subject.verdict.slo.errors;
  diagnosis.measured = of_time ? subject.figure() : subject.verdict.error_rate;
  diagnosis.inferred = std::ranges::none_of(subject.costs.resources, &Resource::states_queue);
  diagnosis.evidence = {subject.verdict.sentence()};
  if (!budget.shares.empty()) diagnosis.stage = budget.leader().cost.stage;
  explain(subject, budget, of_failures, diagnosis);
  if (diagnosis.target_met != subject.verdict.met) {
    result.verdict.met.reset();
    for (run::LimitVerdict& limit : result.verdict.limits) limit.met.reset();
  }
  diagnosis.headline = application_headline(diagnosis, budget);
  if (diagnosis.cause != Cause::none && !diagnosis.target_met) {
    diagnosis.headline = "The target is missed so far, on too few requests for a verdict. " + diagnosis.headline;
  }
  return result;
}

// What a diagnosis is drawn from.
struct Analysis {
  Analysis(const traces::TraceSet& set, const std::optional<run::Slo>& slo, std::string_view endpoint)
      : requests(set),
        costs(divide_time(requests)),
        subject(choose_subject(requests, costs, slo ? *slo : fitting_target(requests), endpoint)) {}

  Requests requests;
  Costs costs;
  Subject subject;
};

}  // namespace
}  // namespace application

ApplicationDiagnosis diagnose_traces(const traces::TraceSet& set, const std::optional<run::Slo>& slo) {
  return application::diagnose_subject(set, application::Analysis(set, slo, {}).subject, !slo);
}

JudgedTraces judge_traces(const traces::TraceSet& set, const std::optional<run::Slo>& slo, std::string_view endpoint) {
  const application::Analysis analysis(set, slo, endpoint);
  const application::Subject& subject = analysis.subject;
  JudgedTraces judged{application::diagnose_subject(set, subject, !slo), application::run_of(subject, subject.members)};
  for (const auto& [name, members] : subject.others)
    judged.others.emplace_back(name, application::run_of(subject, members));
  return judged;
}

std::optional<ApplicationDiagnosis> explain_verdict(const traces::TraceSet& set, const run::Verdict& verdict,
                                                    std::string_view limit) {
  application::Analysis analysis(set, verdict.slo, {});
  const run::Verdict own = std::exchange(analysis.subject.verdict, verdict);
  const auto is_over = [&](const run::LimitVerdict& each) {
    return each.limit.name() == limit && each.observed && each.observed->value > each.limit.ms;
  };
  const bool shows_miss = limit == "errors" ? !own.errors_met : std::ranges::any_of(own.limits, is_over);
  if (verdict.met == false && !shows_miss) return std::nullopt;
  return application::diagnose_subject(set, analysis.subject, false);
}

Json to_json(const ApplicationDiagnosis& result) {
  Json json = to_json(result.diagnosis);
  for (size_t i = 0; i < result.changes.size(); ++i) {
    const AssumedChange& change = result.changes[i];
    Json& action = json["actions"][i];
    action["stage"] = change.stage;
    action["spans"] = change.spans;
    action["change"] = Json::object();
    for (const auto& [name, amount] : change.amounts) {
      action["change"][name] = amount == std::round(amount) ? Json(std::llround(amount)) : Json(amount);
    }
  }
  Json stages = Json::array();
  for (const StageCost& cost : result.stages) {
    const bool timed = result.diagnosis.limit != "errors";
    stages.push_back({{"stage", cost.stage},
                      {"span", cost.span},
                      {"cause", name(cost.cause)},
                      {"share", cost.share},
                      {"ms", timed ? Json(cost.ms) : Json()},
                      {"typical_ms", timed ? Json(cost.typical_ms) : Json()}});
  }
  json["slo"] = result.verdict.slo.text();
  json["slo_assumed"] = result.target_assumed;
  json["format"] = result.format;
  json["traces"] = result.traces;
  json["endpoint"] = base::text_or_null(result.endpoint);
  json["requests"] = result.requests;
  json["stages"] = std::move(stages);
  json["slow_request"] = application::drawn_json(result.slow_request);
  json["notes"] = result.notes;
  return json;
}

}  // namespace miser::isolate
