#include "loop/isolate/diagnosis.h"

#include <algorithm>
#include <cmath>

#include "core/run/summary_json.h"
#include "core/run/units.h"
#include "loop/isolate/replay.h"

namespace miser::isolate {
namespace {

constexpr size_t kCauses = static_cast<size_t>(Cause::none);
constexpr double kLeastShare = 0.005;

// A set of requests judged against the target.
struct Judgement {
  int phase = 0;
  run::Records records;
  run::Verdict verdict;
  std::vector<LimitBudget> budgets;  // by limit
  std::vector<double> weights;       // by limit: how much it counts
  std::array<double, kCauses> scores = {};

  Cause cause() const { return static_cast<Cause>(std::ranges::max_element(scores) - scores.begin()); }
  bool missed() const { return verdict.met == false; }
};

// A missed limit's weight is the number of times that its figure must be halved to meet it. If all limits are met, only
// the tightest has weight.
void weigh_limits(Judgement& judgement) {
  const auto use = [](const LimitBudget& budget) { return budget.figure() / budget.limit().ms; };
  const auto tightest = std::ranges::max_element(judgement.budgets, {}, use);
  for (const LimitBudget& budget : judgement.budgets) {
    const double weight = budget.missed() ? std::log2(use(budget)) : 0;
    // Failures and interruptions can miss a limit that the successes meet.
    judgement.weights.push_back(std::max(weight, &budget == &*tightest ? 1e-6 : 0));
  }
}

// One failure in ten counts about as much as a figure of twice its limit, and one in two outweighs any figure.
double weight_of_errors(const Judgement& judgement) {
  const double rate = judgement.verdict.error_rate.value_or(0);
  const bool only_explanation = judgement.missed() && std::ranges::none_of(judgement.budgets, &LimitBudget::missed);
  if (judgement.verdict.errors_met && !only_explanation) return 0;
  return rate >= 0.5 ? 1000 * rate : 10 * rate / (1 - rate);
}

Judgement judge_records(const Attribution& attribution, int phase, run::Records records, const run::Slo& slo) {
  Judgement judgement{.phase = phase, .records = std::move(records)};
  judgement.verdict = run::judge(judgement.records, slo);
  for (const run::Limit& limit : slo.limits) judgement.budgets.emplace_back(attribution, judgement.records, limit);
  weigh_limits(judgement);
  for (size_t i = 0; i < judgement.budgets.size(); ++i) {
    for (size_t cause = 0; cause < kCauses; ++cause) {
      judgement.scores[cause] += judgement.weights[i] * judgement.budgets[i].share(static_cast<Cause>(cause));
    }
  }
  const auto failures = std::ranges::count_if(judgement.records, [](const auto* each) { return run::failed(*each); });
  const auto limited = std::ranges::count_if(
      judgement.records, [&](const auto* each) { return rate_limited(*each, attribution.run.endpoint); });
  const double share = failures > 0 ? static_cast<double>(limited) / static_cast<double>(failures) : 0;
  judgement.scores[static_cast<size_t>(Cause::rate_limit)] = share * weight_of_errors(judgement);
  judgement.scores[static_cast<size_t>(Cause::errors)] = (1 - share) * weight_of_errors(judgement);
  return judgement;
}

// The phase to diagnose: the load, or the lowest rate of a sweep that misses the target.
int phase_to_judge(const run::Run& run, const run::Slo& slo) {
  std::vector<int> loads;
  for (size_t i = 0; i < run.phases.size(); ++i) {
    if (run.phases[i].kind == run::Phase::Kind::load) loads.push_back(static_cast<int>(i));
  }
  std::ranges::stable_sort(loads, {},
                           [&](int phase) { return run.phases[static_cast<size_t>(phase)].rate.value_or(0); });
  const auto missing = std::ranges::find_if(loads, [&](int phase) { return run::judge(run, phase, slo).met == false; });
  return missing != loads.end() ? *missing : loads.empty() ? run.main_phase : loads.back();
}

// A load may meet the target only because the server was already warm. The target still counts as missed if cold starts
// push its percentile over the limit, or make a request after an idle time miss it.
std::optional<Judgement> judge_cold(const Attribution& attribution, const Judgement& load, const run::Slo& slo) {
  run::Records with_first;
  run::Records after_idle;
  for (const run::Record& record : attribution.run.requests) {
    const run::Phase& phase = attribution.run.phases[static_cast<size_t>(record.phase)];
    const bool met_it_cold = record.phase < load.phase && attribution.waits.of(record)[Activity::cold] > 0;
    if (phase.kind == run::Phase::Kind::cold || met_it_cold || record.phase == load.phase)
      with_first.push_back(&record);
    if (phase.name == "after_idle") after_idle.push_back(&record);
  }
  for (const run::Records& records : {with_first, after_idle}) {
    Judgement judgement = judge_records(attribution, load.phase, records, slo.tentatively());
    if (judgement.missed() && judgement.cause() == Cause::cold_start) return judgement;
  }
  return std::nullopt;
}

// The budget of the limit to which the main cause adds most.
const LimitBudget* budget_of(const Judgement& judgement) {
  const LimitBudget* best = nullptr;
  double most = -1;
  for (size_t i = 0; i < judgement.budgets.size() && !is_failure(judgement.cause()); ++i) {
    const double score = judgement.weights[i] * judgement.budgets[i].share(judgement.cause());
    if (score > most) best = &judgement.budgets[i];
    most = std::max(most, score);
  }
  return best;
}

std::vector<Share> shares_of(const Judgement& judgement, const LimitBudget* budget) {
  const double all = std::accumulate(judgement.scores.begin(), judgement.scores.end(), 0.0);
  std::vector<Share> shares;
  double kept = 0;
  for (size_t i = 0; i < kCauses; ++i) {
    if (judgement.scores[i] <= kLeastShare * all) continue;
    Share& share = shares.emplace_back(Share{static_cast<Cause>(i), judgement.scores[i]});
    if (budget && budget->share(share.cause) > 0) share.ms = budget->share(share.cause) * budget->slow().total();
    kept += share.share;
  }
  for (Share& share : shares) share.share /= kept;
  std::ranges::stable_sort(shares, std::greater(), &Share::share);
  return shares;
}

void describe_limit(const Judgement& judgement, const LimitBudget* budget, Diagnosis& diagnosis) {
  diagnosis.limit = budget ? budget->limit().name() : "errors";
  diagnosis.allowed = budget ? budget->limit().ms : judgement.verdict.slo.errors;
  if (!budget) {
    diagnosis.measured = judgement.verdict.error_rate;
  } else if (const auto& observed =
                 judgement.verdict.limits[static_cast<size_t>(budget - judgement.budgets.data())].observed) {
    diagnosis.measured = observed->value;
  }
}

std::string headline_of(const Diagnosis& diagnosis, bool of_tensors) {
  if (diagnosis.cause == Cause::unknown) {
    return fmt::format("The cause is unknown: {} of the missed budget is time that this run cannot see into.",
                       run::format_share(diagnosis.shares[0].share));
  }
  if (diagnosis.cause != Cause::none) {
    return fmt::format("The cause is {} ({}), with {} of the missed budget.", name(diagnosis.cause),
                       of_tensors && diagnosis.cause == Cause::prefill ? "running the model" : meaning(diagnosis.cause),
                       run::format_share(diagnosis.shares[0].share));
  }
  if (diagnosis.target_met != true) return "No cause is named, because the target could not be judged.";
  if (diagnosis.shares.empty() || !diagnosis.measured) return "The target is met.";
  return fmt::format(
      "The target is met, with {} to spare on {}; the largest cost is {}, with {} of the slowest values.",
      run::format_ms(diagnosis.allowed - *diagnosis.measured), diagnosis.limit, name(diagnosis.shares[0].cause),
      run::format_share(diagnosis.shares[0].share));
}

bool prompts_matter(const LimitBudget& budget) {
  const Breakdown& slow = budget.slow();
  return slow[Activity::prefill] + slow[Activity::behind_prefill] + slow[Activity::stall] >= 0.25 * slow.total();
}

// The verdict, the phase, the cause's own evidence, and the other limits that are missed.
std::vector<std::string> evidence_of(const Judgement& judgement, const Finding& finding, bool met_when_warm) {
  const Diagnosis& diagnosis = finding.diagnosis;
  std::vector<std::string> evidence;
  const auto loads = std::ranges::count(finding.run().phases, run::Phase::Kind::load, &run::Phase::kind);
  if (loads > 1) {
    evidence.push_back(fmt::format("This is the sweep's {}: {} requests a second.",
                                   judgement.missed() && !met_when_warm ? "lowest rate that misses" : "highest rate",
                                   run::format_number(finding.phase().rate)));
  }
  evidence.push_back((met_when_warm ? "A warm server meets the target, but the cold requests count too. " : "") +
                     judgement.verdict.sentence());
  if (diagnosis.shares.empty()) return evidence;
  std::ranges::move(evidence_for(diagnosis.shares[0].cause, finding), std::back_inserter(evidence));
  if (const run::Record& first = finding.run().requests.front();
      diagnosis.cause != Cause::cold_start && finding.budget &&
      finding.attribution.waits.holds().kind != Holds::Kind::freeze &&
      finding.attribution.waits.of(first)[Activity::cold] >
          0.5 * std::max(finding.budget->limit().ms, run::ttft(first).value_or(0))) {
    evidence.push_back(
        fmt::format("Apart from that, the first request met a cold server, and waited {} for its first token.",
                    run::format_ms(run::ttft(first))));
  }
  for (const LimitBudget& other : judgement.budgets) {
    if (&other == finding.budget || !other.missed()) continue;
    const Share largest =
        std::ranges::max(diagnosis.shares, {}, [&](const Share& each) { return other.share(each.cause); });
    if (other.share(largest.cause) < 0.25) continue;
    evidence.push_back(fmt::format("Of the miss of {}, {} is {}.", other.limit().name(),
                                   run::format_share(other.share(largest.cause)), name(largest.cause)));
  }
  return evidence;
}

using base::text_or_null;
using run::or_null;

Json share_json(const Share& share) {
  return {{"cause", name(share.cause)}, {"share", share.share}, {"ms", or_null(share.ms)}};
}

Json prompt_json(const PromptTokens& prompt) {
  return {{"system", prompt.system},         {"history", prompt.history},   {"documents", prompt.documents},
          {"tools", prompt.tools},           {"question", prompt.question}, {"repeated", prompt.repeated},
          {"cached", or_null(prompt.cached)}};
}

}  // namespace

std::string_view name(Cause cause) {
  constexpr std::array<std::string_view, kCauses + 1> kNames = {
      "network", "application", "queue",  "cold_start", "prefill", "decode", "batching",
      "errors",  "client",      "jitter", "rate_limit", "unknown", "none"};
  return kNames[static_cast<size_t>(cause)];
}

std::string_view meaning(Cause cause) {
  constexpr std::array<std::string_view, kCauses + 1> kMeanings = {
      "the way to the server and back",
      "work before the model",
      "waiting for capacity",
      "slow at first or after idling",
      "reading long prompts",
      "slow tokens, or too many",
      "streams stall behind other requests",
      "too many requests fail",
      "the load generator fell behind",
      "variation that follows neither load, prompt nor reply",
      "the provider's limit on requests or tokens",
      "the evidence does not single out a cause",
      "the target is met",
  };
  return kMeanings[static_cast<size_t>(cause)];
}

Diagnosis diagnose(const run::Run& run, const run::Slo& slo) {
  const Attribution attribution(run);
  const int phase = phase_to_judge(run, slo);
  Judgement judgement = judge_records(attribution, phase, run::records_of(run, phase), slo);
  std::optional<Judgement> cold = run::judge(judgement.records, slo.tentatively()).met == true
                                      ? judge_cold(attribution, judgement, slo)
                                      : std::nullopt;
  const bool is_cold = cold.has_value();
  if (cold) judgement = *std::move(cold);

  Diagnosis diagnosis{.phase = phase, .target_met = judgement.verdict.met};
  const bool loaded = std::ranges::count(run.phases, run::Phase::Kind::load, &run::Phase::kind) > 0;
  if (!loaded && !judgement.missed()) diagnosis.target_met.reset();
  const LimitBudget* budget = budget_of(judgement);
  diagnosis.shares = shares_of(judgement, budget);
  if (judgement.missed() && !diagnosis.shares.empty()) diagnosis.cause = diagnosis.shares[0].cause;
  describe_limit(judgement, budget, diagnosis);
  diagnosis.headline = headline_of(diagnosis, run.endpoint.api == "tensors");
  if (!judgement.verdict.met) diagnosis.headline = judgement.verdict.sentence();
  diagnosis.inferred = std::ranges::none_of(
      judgement.records, [](const run::Record* record) { return record->server.queue && record->server.prefill; });
  if (budget && prompts_matter(*budget) && run.endpoint.api != "tensors") {
    const bool stalled = diagnosis.cause == Cause::batching;
    diagnosis.prompt = mean_prompt_tokens(stalled ? judgement.records : budget->slow_records());
  }

  if (budget && budget->slow()[Activity::stages] > kLeastShare * budget->slow().total()) {
    const std::vector<run::Stage> stages = mean_stages(budget->slow_records());
    if (!stages.empty()) diagnosis.stage = stages.front().name;
  }

  Finding finding{.attribution = attribution,
                  .records = judgement.records,
                  .verdict = judgement.verdict,
                  .budget = budget,
                  .diagnosis = diagnosis};
  std::optional<Replay> replay;
  if (budget && diagnosis.cause != Cause::none) finding.replay = &replay.emplace(finding);
  diagnosis.evidence = evidence_of(judgement, finding, is_cold);
  if (diagnosis.cause != Cause::none) diagnosis.actions = actions_for(finding);
  Doubts doubts = doubts_about(finding);
  diagnosis.doubts = std::move(doubts.sentences);
  diagnosis.next_run = std::move(doubts.next_run);
  return diagnosis;
}

Json to_json(const Diagnosis& diagnosis) {
  Json shares = Json::array();
  for (const Share& share : diagnosis.shares) shares.push_back(share_json(share));
  Json actions = Json::array();
  for (const Action& action : diagnosis.actions) {
    actions.push_back(
        {{"lever", action.lever},
         {"advice", action.advice},
         {"setting", text_or_null(action.setting)},
         {"gain_ms", or_null(action.gain_ms)},
         {"predicted_ms", action.predicted ? Json(action.predicted->ms) : Json()},
         {"interval_ms", action.predicted ? Json{action.predicted->low, action.predicted->high} : Json()}});
  }
  const bool named = diagnosis.cause != Cause::none;
  return {{"cause", name(diagnosis.cause)},
          {"stage", text_or_null(diagnosis.stage)},
          {"share", named ? Json(diagnosis.shares[0].share) : Json()},
          {"headline", diagnosis.headline},
          {"target_met", or_null(diagnosis.target_met)},
          {"phase", diagnosis.phase},
          {"limit", diagnosis.limit},
          {"measured", or_null(diagnosis.measured)},
          {"allowed", diagnosis.allowed},
          {"runner_up", named && diagnosis.runner_up() ? share_json(*diagnosis.runner_up()) : Json()},
          {"shares", shares},
          {"evidence", diagnosis.evidence},
          {"actions", actions},
          {"prompt_tokens", diagnosis.prompt ? prompt_json(*diagnosis.prompt) : Json()},
          {"inferred", diagnosis.inferred},
          {"doubts", diagnosis.doubts},
          {"next_run", text_or_null(diagnosis.next_run)}};
}

}  // namespace miser::isolate
