#include "loop/isolate/diagnosis.h"

#include <algorithm>
#include <cmath>

#include "core/run/units.h"
#include "loop/isolate/finding.h"

namespace miser::isolate {
namespace {

constexpr size_t kCauses = static_cast<size_t>(Cause::none);
constexpr double kLeastShare = 0.005;

// Some requests against the target.
struct Trial {
  int phase = 0;
  run::Records records;
  run::Verdict verdict;
  std::vector<Budget> budgets;  // by limit
  std::vector<double> weights;  // by limit: how much it counts
  std::array<double, kCauses> scores = {};

  Cause cause() const { return static_cast<Cause>(std::ranges::max_element(scores) - scores.begin()); }
  bool missed() const { return verdict.met == false; }
};

// A missed limit counts by how often its figure must be halved. If all are met, only the tightest counts.
void weigh_limits(Trial& trial) {
  const auto use = [](const Budget& budget) { return budget.figure() / budget.limit().ms; };
  const auto tightest = std::ranges::max_element(trial.budgets, {}, use);
  for (const Budget& budget : trial.budgets) {
    const double weight = budget.missed() ? std::log2(use(budget)) : 0;
    // Failures and interruptions can miss a limit that the successes meet.
    trial.weights.push_back(std::max(weight, &budget == &*tightest ? 1e-6 : 0));
  }
}

// One failure in ten counts about as much as a figure of twice its limit, and one in two outweighs any figure.
double weight_of_errors(const Trial& trial) {
  const double rate = trial.verdict.error_rate.value_or(0);
  const bool only_explanation = trial.missed() && std::ranges::none_of(trial.budgets, &Budget::missed);
  if (trial.verdict.errors_met && !only_explanation) return 0;
  return rate >= 0.5 ? 1000 * rate : 10 * rate / (1 - rate);
}

Trial try_records(const Attribution& attribution, int phase, run::Records records, const run::Slo& slo) {
  Trial trial{.phase = phase, .records = std::move(records)};
  trial.verdict = run::judge(trial.records, slo);
  for (const run::Limit& limit : slo.limits) trial.budgets.emplace_back(attribution, trial.records, limit);
  weigh_limits(trial);
  for (size_t i = 0; i < trial.budgets.size(); ++i) {
    for (size_t cause = 0; cause < kCauses; ++cause) {
      trial.scores[cause] += trial.weights[i] * trial.budgets[i].share(static_cast<Cause>(cause));
    }
  }
  trial.scores[static_cast<size_t>(Cause::errors)] = weight_of_errors(trial);
  return trial;
}

// The load, or a sweep's lowest rate that misses.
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

// A load that meets the target may do so only because it found the server warm. The target is still missed if the cold
// requests tip its percentile, or if a request after idling misses it, provided that being cold is why.
std::optional<Trial> try_cold(const Attribution& attribution, const Trial& load, const run::Slo& slo) {
  run::Records with_first;
  run::Records after_idle;
  for (const run::Record& record : attribution.run.requests) {
    const run::Phase& phase = attribution.run.phases[static_cast<size_t>(record.phase)];
    const bool met_it_cold = record.phase < load.phase && attribution.waits.of(record)[Item::cold] > 0;
    if (phase.kind == run::Phase::Kind::cold || met_it_cold || record.phase == load.phase)
      with_first.push_back(&record);
    if (phase.name == "after_idle") after_idle.push_back(&record);
  }
  for (const run::Records& records : {with_first, after_idle}) {
    Trial trial = try_records(attribution, load.phase, records, slo);
    if (trial.missed() && trial.cause() == Cause::cold_start) return trial;
  }
  return std::nullopt;
}

// The limit to which the cause adds most.
const Budget* budget_of(const Trial& trial) {
  const Budget* best = nullptr;
  double most = -1;
  for (size_t i = 0; i < trial.budgets.size() && trial.cause() != Cause::errors; ++i) {
    const double score = trial.weights[i] * trial.budgets[i].share(trial.cause());
    if (score > most) best = &trial.budgets[i];
    most = std::max(most, score);
  }
  return best;
}

std::vector<Share> shares_of(const Trial& trial, const Budget* budget) {
  const double all = std::accumulate(trial.scores.begin(), trial.scores.end(), 0.0);
  std::vector<Share> shares;
  double kept = 0;
  for (size_t i = 0; i < kCauses; ++i) {
    if (trial.scores[i] <= kLeastShare * all) continue;
    Share& share = shares.emplace_back(Share{static_cast<Cause>(i), trial.scores[i]});
    if (budget && budget->share(share.cause) > 0) share.ms = budget->share(share.cause) * budget->slow().total();
    kept += share.share;
  }
  for (Share& share : shares) share.share /= kept;
  std::ranges::stable_sort(shares, std::greater(), &Share::share);
  return shares;
}

void describe_limit(const Trial& trial, const Budget* budget, Diagnosis& diagnosis) {
  diagnosis.limit = budget ? budget->limit().name() : "errors";
  diagnosis.allowed = budget ? budget->limit().ms : trial.verdict.slo.errors;
  if (!budget) {
    diagnosis.measured = trial.verdict.error_rate;
  } else if (const auto& observed = trial.verdict.limits[static_cast<size_t>(budget - trial.budgets.data())].observed) {
    diagnosis.measured = observed->value;
  }
}

std::string headline_of(const Diagnosis& diagnosis, bool of_tensors) {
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

bool prompts_matter(const Budget& budget) {
  const Parts& slow = budget.slow();
  return slow[Item::reading] + slow[Item::behind_prompts] + slow[Item::stall] >= 0.25 * slow.total();
}

// The verdict, the phase, the cause's own evidence, and the other limits that are missed.
std::vector<std::string> evidence_of(const Trial& trial, const Finding& finding, bool met_when_warm) {
  const Diagnosis& diagnosis = finding.diagnosis;
  std::vector<std::string> evidence;
  const auto loads = std::ranges::count(finding.run().phases, run::Phase::Kind::load, &run::Phase::kind);
  if (loads > 1) {
    evidence.push_back(fmt::format("This is the sweep's {}: {} requests a second.",
                                   trial.missed() && !met_when_warm ? "lowest rate that misses" : "highest rate",
                                   run::format_number(finding.phase().rate)));
  }
  evidence.push_back((met_when_warm ? "A warm server meets the target, but the cold requests count too. " : "") +
                     trial.verdict.sentence());
  if (diagnosis.shares.empty()) return evidence;
  std::ranges::move(evidence_for(diagnosis.shares[0].cause, finding), std::back_inserter(evidence));
  if (const run::Record& first = finding.run().requests.front();
      diagnosis.cause != Cause::cold_start && finding.budget &&
      finding.attribution.waits.of(first)[Item::cold] >
          0.5 * std::max(finding.budget->limit().ms, run::ttft(first).value_or(0))) {
    evidence.push_back(
        fmt::format("Apart from that, the first request met a cold server, and waited {} for its first token.",
                    run::format_ms(run::ttft(first))));
  }
  for (const Budget& other : trial.budgets) {
    if (&other == finding.budget || !other.missed()) continue;
    const Share largest =
        std::ranges::max(diagnosis.shares, {}, [&](const Share& each) { return other.share(each.cause); });
    if (other.share(largest.cause) < 0.25) continue;
    evidence.push_back(fmt::format("Of the miss of {}, {} is {}.", other.limit().name(),
                                   run::format_share(other.share(largest.cause)), name(largest.cause)));
  }
  return evidence;
}

}  // namespace

std::string_view name(Cause cause) {
  constexpr std::array<std::string_view, kCauses + 1> kNames = {
      "network", "application", "queue", "cold_start", "prefill", "decode", "batching", "errors", "client", "none"};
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
      "the target is met",
  };
  return kMeanings[static_cast<size_t>(cause)];
}

Diagnosis diagnose(const run::Run& run, const run::Slo& slo) {
  const Attribution attribution(run);
  const int phase = phase_to_judge(run, slo);
  Trial trial = try_records(attribution, phase, run::records_of(run, phase), slo);
  std::optional<Trial> cold = trial.verdict.met == true ? try_cold(attribution, trial, slo) : std::nullopt;
  const bool is_cold = cold.has_value();
  if (cold) trial = *std::move(cold);

  Diagnosis diagnosis{.phase = phase, .target_met = trial.verdict.met};
  const bool loaded = std::ranges::count(run.phases, run::Phase::Kind::load, &run::Phase::kind) > 0;
  if (!loaded && !trial.missed()) diagnosis.target_met.reset();
  const Budget* budget = budget_of(trial);
  diagnosis.shares = shares_of(trial, budget);
  if (trial.missed() && !diagnosis.shares.empty()) diagnosis.cause = diagnosis.shares[0].cause;
  describe_limit(trial, budget, diagnosis);
  diagnosis.headline = headline_of(diagnosis, run.endpoint.api == "tensors");
  diagnosis.inferred = std::ranges::none_of(
      trial.records, [](const run::Record* record) { return record->server.queue && record->server.prefill; });
  if (budget && prompts_matter(*budget) && run.endpoint.api != "tensors") {
    const bool stalled = diagnosis.cause == Cause::batching;
    diagnosis.prompt = split_prompts(stalled ? trial.records : budget->slow_records());
  }

  const Finding finding{attribution, trial.records, trial.verdict, budget, diagnosis};
  diagnosis.evidence = evidence_of(trial, finding, is_cold);
  if (diagnosis.cause != Cause::none) diagnosis.actions = actions_for(finding);
  Doubts doubts = doubts_about(finding);
  diagnosis.doubts = std::move(doubts.sentences);
  diagnosis.next_run = std::move(doubts.next_run);
  return diagnosis;
}

}  // namespace miser::isolate
