#include "loop/tune/search/proposal.h"

#include <algorithm>
#include <cmath>

namespace miser::tune {
namespace {

constexpr double kAim = 0.85;                 // of a limit
constexpr double kLeastSimulatedGain = 0.05;  // in distance, and as a share of goodput
constexpr double kTie = 0.02;                 // in strain; the earlier lever or rung wins
constexpr double kLeastCauseShare = 0.2;
constexpr int kMostFailures = 2;      // of one lever
constexpr int kLookAhead = 2;         // exact changes after a lossy one
constexpr double kWithinReach = 1.5;  // in distance

std::vector<isolate::Cause> causes_in(const isolate::Diagnosis& diagnosis) {
  std::vector<isolate::Cause> causes = {diagnosis.cause};
  for (const isolate::Share& share : diagnosis.shares) {
    if (share.cause != diagnosis.cause && share.share >= kLeastCauseShare) causes.push_back(share.cause);
  }
  // If requests would be late even without waiting, the queue is a symptom.
  const isolate::Share* const own = diagnosis.runner_up();
  if (diagnosis.cause == isolate::Cause::queue && own != nullptr && own->ms > diagnosis.allowed) {
    std::erase(causes, own->cause);
    causes.insert(causes.begin(), own->cause);
  }
  return causes;
}

}  // namespace

void RuledOut::did_not_help(const Change& change) {
  useless_.insert(change.text());
  ++failures_[change.lever];
}

void RuledOut::cost_too_much(const Change& change) {
  int& rung = too_strong_.try_emplace(change.lever, change.rung).first->second;
  rung = std::min(rung, change.rung);
}

bool RuledOut::allow(const Change& change) const {
  if (useless_.contains(change.text())) return false;
  if (failures_.contains(change.lever) && failures_.at(change.lever) >= kMostFailures) return false;
  return !too_strong_.contains(change.lever) || change.rung < too_strong_.at(change.lever);
}

Result<const Proposer::Forecast*> Proposer::forecast(const Config& config) {
  if (const auto found = known_.find(config.key()); found != known_.end()) return &found->second;
  const Result<run::Run> run = testbed_.simulate(config, current_.slice, current_);
  if (!run.ok() && run.error().kind == ErrorKind::usage && config != current_.config) return nullptr;
  MISER_TRY(run);
  if (errors_.size() < slo_.limits.size()) {
    MISER_CHECK(config == current_.config);
    const SloScore real = score_of(*current_.run, slo_);
    const SloScore simulated = score_of(*run, slo_);
    for (const run::Limit& limit : slo_.limits) {
      const double ratio = simulated.figure(limit.name()).value_or(0) / real.figure(limit.name()).value_or(0);
      errors_.push_back(std::isnormal(ratio) ? ratio : 1);
    }
  }
  const auto against = [&](double share) {
    run::Slo slo = slo_;
    for (size_t i = 0; i < errors_.size(); ++i) slo.limits[i].ms *= share * errors_[i];
    return score_of(*run, slo);
  };
  Forecast& forecast = known_[config.key()] = {against(kAim), against(1)};
  for (size_t i = 0; i < errors_.size(); ++i) {
    run::LimitVerdict& verdict = forecast.corrected.verdict.limits[i];
    verdict.limit = slo_.limits[i];
    if (verdict.observed) verdict.observed = {verdict.observed->value / errors_[i]};
  }
  return &forecast;
}

Result<std::vector<Proposer::Candidate>> Proposer::helpful(const std::vector<Ladder>& ladders, const Config& config,
                                                           std::string_view limit) {
  MISER_ASSIGN(const Forecast* const before, forecast(config));
  std::vector<Candidate> candidates;
  for (const Ladder& ladder : ladders) {
    for (const Change& change : ladder) {
      if (!ruled_out_.allow(change)) continue;
      MISER_ASSIGN(const Forecast* const after, forecast(change.applied_to(config)));
      if (after == nullptr || after->aimed.refused > before->aimed.refused) continue;
      // What helps only another limit waits until that one dominates.
      const bool is_timed = !limit.empty() && limit != "errors";
      if (is_timed && after->aimed.figure(limit) > (1 - kTie) * before->aimed.figure(limit).value_or(INFINITY))
        continue;
      if (before->aimed.distance - after->aimed.distance >= kLeastSimulatedGain) candidates.push_back({change, after});
    }
  }
  return candidates;
}

Result<std::optional<Proposer::Candidate>> Proposer::best_of(const std::vector<Ladder>& ladders, const Config& config,
                                                             std::string_view limit) {
  MISER_ASSIGN(const std::vector<Candidate> candidates, helpful(ladders, config, limit));
  std::optional<Candidate> best;
  for (const Candidate& candidate : candidates) {
    const SloScore& score = candidate.forecast->aimed;
    // Once one lever is enough, a later one is not taken for being more than enough.
    if (best && best->forecast->aimed.met() && best->change.lever != candidate.change.lever) break;
    if (!best || score.rank < best->forecast->aimed.rank - kTie) best = candidate;
  }
  return best;
}

std::optional<Proposal> Proposer::next_untried(const isolate::Diagnosis& diagnosis, Tradeoff tradeoff) const {
  for (const isolate::Cause cause : causes_in(diagnosis)) {
    for (const Ladder& ladder : levers_.against(cause, tradeoff, current_.config)) {
      const auto change = std::ranges::find_if(ladder, std::bind_front(&RuledOut::allow, &ruled_out_));
      if (change != ladder.end()) return Proposal{*change, cause};
    }
  }
  return std::nullopt;
}

Result<std::optional<Proposal>> Proposer::exact(const isolate::Diagnosis& diagnosis) {
  if (!testbed_.simulates()) return next_untried(diagnosis, Tradeoff::none);
  for (const isolate::Cause cause : causes_in(diagnosis)) {
    const std::vector<Ladder> ladders = levers_.against(cause, Tradeoff::none, current_.config);
    MISER_ASSIGN(const std::optional<Candidate> best, best_of(ladders, current_.config, diagnosis.limit));
    if (best) return Proposal{best->change, cause, best->forecast->corrected};
    for (const Ladder& ladder : ladders) {
      const Change& change = ladder.front();
      if (change.values.contains("draft") && ruled_out_.allow(change)) return Proposal{change, cause};
    }
  }
  return std::nullopt;
}

Result<bool> Proposer::reaches_target(const Candidate& candidate) {
  Config config = candidate.change.applied_to(current_.config);
  const SloScore* score = &candidate.forecast->aimed;
  for (int ahead = 0; ahead < kLookAhead && !score->met() && score->distance < kWithinReach; ++ahead) {
    MISER_ASSIGN(const std::optional<Candidate> next,
                 best_of(levers_.against(std::nullopt, Tradeoff::none, config), config, ""));
    if (!next) break;
    config = next->change.applied_to(config);
    score = &next->forecast->aimed;
  }
  return score->met();
}

Result<std::optional<Proposal>> Proposer::lossy(const isolate::Diagnosis& diagnosis) {
  if (!testbed_.simulates()) {
    const std::optional<Proposal> omission = next_untried(diagnosis, Tradeoff::content);
    const bool is_decode = diagnosis.cause == isolate::Cause::decode;
    return omission || !is_decode ? omission : next_untried(diagnosis, Tradeoff::precision);
  }
  for (const isolate::Cause cause : causes_in(diagnosis)) {
    std::vector<Ladder> ladders;
    if (cause == diagnosis.cause) ladders = levers_.against(cause, Tradeoff::precision, current_.config);
    // Fewer bits change a word here and there, which is less than cutting a reply short; another model is more.
    const auto last = std::ranges::find_if(ladders, [](const Ladder& each) { return !each.front().model.empty(); });
    const std::vector<Ladder> omissions = levers_.against(cause, Tradeoff::content, current_.config);
    ladders.insert(last, omissions.begin(), omissions.end());

    MISER_ASSIGN(const std::vector<Candidate> candidates, helpful(ladders, current_.config, diagnosis.limit));
    if (candidates.empty()) continue;
    const auto proposal = [&](const Candidate& each) { return Proposal{each.change, cause, each.forecast->corrected}; };
    for (const Candidate& candidate : candidates) {
      MISER_ASSIGN(const bool enough, reaches_target(candidate));
      if (enough) return proposal(candidate);
    }
    const auto distance = [](const Candidate& each) { return each.forecast->aimed.distance; };
    const double halfway =
        (known_.at(current_.config.key()).aimed.distance + distance(std::ranges::min(candidates, {}, distance))) / 2;
    return proposal(
        *std::ranges::find_if(candidates, [&](const Candidate& each) { return distance(each) <= halfway; }));
  }
  return std::nullopt;
}

Result<std::optional<Proposal>> Proposer::for_goodput() {
  // The error in an overloaded run's figures says nothing of a run that keeps up by refusing.
  MISER_CHECK(known_.empty());
  errors_.assign(slo_.limits.size(), 1);
  MISER_ASSIGN(const Forecast* const plain, forecast(current_.config));
  std::optional<Proposal> best;
  double bar = (1 + kLeastSimulatedGain) * plain->corrected.goodput;
  for (const Ladder& ladder : levers_.against(std::nullopt, Tradeoff::none, current_.config)) {
    for (const Change& change : ladder) {
      if (!ruled_out_.allow(change)) continue;
      MISER_ASSIGN(const Forecast* const after, forecast(change.applied_to(current_.config)));
      if (after == nullptr || after->corrected.goodput <= bar) continue;
      best = {change, isolate::Cause::none, after->corrected};
      bar = (1 + kTie) * after->corrected.goodput;
    }
  }
  return best;
}

}  // namespace miser::tune
