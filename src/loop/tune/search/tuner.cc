#include "loop/tune/search/tuner.h"

#include <algorithm>

#include "core/run/units.h"

namespace miser::tune {
namespace {

constexpr double kLeastRealGain = 0.03;  // in distance, and as a share of goodput
constexpr int kMostRounds = 3;           // of tuning and confirming
constexpr size_t kMostPasses = 40;
constexpr int64_t kFewestUnseen = 10;

class Tuner {
 public:
  Tuner(Bench& bench, const Goal& goal, const Narrator& narrator)
      : bench_(bench),
        goal_(goal),
        narrator_(narrator),
        tuning_{.goal = goal, .simulated = bench.simulates()},
        current_(tuning_.result) {}

  Result<Tuning> run(const Space& space, const Traits& traits, const Config& start) && {
    narrator_.note(fmt::format("measuring the untuned server on {} requests", goal_.requests));
    MISER_ASSIGN(current_, measure(start, {0, goal_.requests}, "untuned"));
    MISER_TRY(check_judged());
    narrator_.note(standing().verdict.sentence());
    const Levers levers(space, traits, goal_.slo, *current_.run);
    for (int round = 1; round <= kMostRounds; ++round) {
      MISER_TRY(search(levers));
      MISER_ASSIGN(const bool settled, confirm(round == kMostRounds));
      if (settled) break;
    }
    if (standing().met()) {
      tuning_.stop = Tuning::Stop::met;
    } else {
      MISER_TRY(fall_short(levers));
    }
    tuning_.elapsed_ms = bench_.elapsed_ms();
    return std::move(tuning_);
  }

 private:
  Standing standing() const { return standing_of(*current_.run, goal_.slo); }
  const Config& untuned() const { return tuning_.trials.front().config; }
  bool has_time() const { return bench_.elapsed_ms() < goal_.time_budget_ms; }
  bool allows(const Quality& quality) const { return quality.loss() <= goal_.max_quality_loss.value_or(0) + 1e-9; }
  static bool is_kept_loss(const Pass& pass) { return pass.fate == Pass::Fate::kept && pass.proposal.change.lossy; }

  Result<Trial> measure(const Config& config, const Slice& slice, std::string_view label) {
    MISER_ASSIGN(Trial trial, bench_.measure(config, slice, label));
    if (std::ranges::count(tuning_.trials, trial.name, &Trial::name) == 0) tuning_.trials.push_back(trial);
    return trial;
  }

  Status check_judged() const {
    const std::vector<run::Record>& records = current_.run->requests;
    const auto is_rejected = [](const run::Record& record) { return record.outcome == run::Outcome::http; };
    if (std::ranges::all_of(records, is_rejected)) return invalid("every request failed: {}", records.back().error);
    if (!standing().verdict.met) return invalid("{}", standing().verdict.sentence());
    return {};
  }

  isolate::Diagnosis diagnose() const {
    isolate::Diagnosis diagnosis = isolate::diagnose(*current_.run, goal_.slo);
    if (diagnosis.cause != isolate::Cause::none) return diagnosis;
    // The target allows as many refusals as there were, but a tuning allows none.
    run::Slo strict = goal_.slo;
    strict.errors = 0;
    return isolate::diagnose(*current_.run, strict);
  }

  Status search(const Levers& levers) {
    while (!standing().met() && has_time() && tuning_.passes.size() < kMostPasses) {
      const isolate::Diagnosis diagnosis = diagnose();
      Proposer proposer(bench_, levers, lessons_, current_, goal_.slo);
      MISER_ASSIGN(std::optional<Proposal> proposal, proposer.exact(diagnosis));
      if (!proposal && goal_.max_quality_loss) {
        MISER_ASSIGN(proposal, proposer.lossy(diagnosis));
      }
      tuning_.simulations += proposer.simulations();
      if (!proposal) break;
      MISER_TRY(attempt({*proposal, diagnosis, current_}));
    }
    return {};
  }

  // A shared machine's speed drifts by more than many a change gains. Where both runs have the same model and replies,
  // simulating the old config on each run's step times tells how much of the difference is the machine's.
  Result<double> drift(Pass& pass, const Trial& trial) {
    if (pass.proposal.change.lossy || !pass.proposal.predicted) return 0;
    MISER_ASSIGN(const run::Run earlier, bench_.simulate(current_.config, current_.slice, current_));
    MISER_ASSIGN(const run::Run later, bench_.simulate(current_.config, current_.slice, trial));
    const Standing then = standing_of(earlier, goal_.slo);
    const Standing now = standing_of(later, goal_.slo);
    const auto figure = [&](const Standing& each) { return each.figure(pass.diagnosis.limit).value_or(0); };
    if (then.refused > 0 || now.refused > 0 || pass.diagnosis.limit == "errors" || figure(then) == 0) return 0;
    pass.unchanged_ms = figure(standing()) * figure(now) / figure(then);
    return now.distance - then.distance;
  }

  Result<bool> helped(Pass& pass, const Trial& trial) {
    const Standing before = standing();
    const Standing after = standing_of(*trial.run, goal_.slo);
    if (after.met()) return true;
    if (pass.proposal.cause == isolate::Cause::none) return after.goodput > (1 + kLeastRealGain) * before.goodput;
    MISER_ASSIGN(const double machine, drift(pass, trial));
    return after.distance <= before.distance + machine - kLeastRealGain;
  }

  Status attempt(Pass pass) {
    narrator_.begun(pass);
    const Change& change = pass.proposal.change;
    const Config config = change.applied_to(current_.config);
    Result<Trial> trial = measure(config, current_.slice, change.lever);
    if (!trial.ok() && trial.error().kind != ErrorKind::usage) return trial.error();
    MISER_ASSIGN(const bool has_helped, trial.ok() ? helped(pass, *trial) : false);
    if (!trial.ok()) {
      pass.fate = Pass::Fate::rejected;
      pass.rejection = trial.error().message;
    } else if (pass.after = *trial; !has_helped) {
      pass.fate = Pass::Fate::no_gain;
    } else if (change.lossy) {
      MISER_ASSIGN(const Quality quality, bench_.quality(untuned(), config, current_.slice));
      pass.quality = quality;
      if (!allows(quality)) pass.fate = Pass::Fate::over_budget;
    }
    if (pass.fate == Pass::Fate::kept) {
      current_ = *trial;
    } else {
      pass.fate == Pass::Fate::over_budget ? lessons_.cost_too_much(change) : lessons_.did_not_help(change);
    }
    narrator_.ended(tuning_.passes.emplace_back(std::move(pass)));
    return {};
  }

  // False if there is more to do, now with these requests to tune on.
  Result<bool> confirm(bool is_last) {
    const bool was_met = standing().met();
    const std::vector<Confirmation>& earlier = tuning_.confirmations;
    const bool is_new = current_.config != (earlier.empty() ? untuned() : earlier.back().trial.config);
    if (!is_new && !(was_met && earlier.empty())) return true;

    Slice slice = {current_.slice.skip + current_.slice.requests, goal_.confirm_requests};
    const int64_t left = goal_.conversations ? *goal_.conversations - slice.skip : slice.requests;
    const bool unseen = left >= std::min(slice.requests, kFewestUnseen);
    if (unseen) slice.requests = std::min(slice.requests, left);
    narrator_.note(fmt::format("confirming on {} {} requests", slice.requests, unseen ? "unseen" : "partly repeated"));
    const Trial tuned = current_;
    MISER_ASSIGN(current_, measure(current_.config, slice, "confirmation"));
    narrator_.note(standing().verdict.sentence());
    Confirmation& confirmation = tuning_.confirmations.emplace_back(Confirmation{current_, unseen});

    if (std::ranges::any_of(tuning_.passes, is_kept_loss)) {
      MISER_ASSIGN(const Quality quality, bench_.quality(untuned(), current_.config, slice));
      confirmation.quality = quality;
      confirmation.within_budget = allows(quality);
    }
    // Meeting the target on easier requests does not undo having missed it.
    if (confirmation.within_budget && !was_met && standing().met()) current_ = tuned;
    if (confirmation.within_budget) return standing().met() || !was_met;
    MISER_TRY(withdraw(is_last));
    return false;
  }

  // Goes back to before the latest lossy change. With no round left to check the others, to before the first.
  Status withdraw(bool all) {
    std::vector<Pass>& passes = tuning_.passes;
    const auto from = all ? std::ranges::find_if(passes, is_kept_loss)
                          : std::find_if(passes.rbegin(), passes.rend(), is_kept_loss).base() - 1;
    narrator_.note(
        fmt::format("on these requests the quality is over budget, so {} is undone", from->proposal.change.text()));
    lessons_.cost_too_much(from->proposal.change);
    for (Pass& pass : std::span(from, passes.end())) {
      if (pass.fate == Pass::Fate::kept) pass.fate = Pass::Fate::withdrawn;
    }
    MISER_ASSIGN(current_, measure(from->before.config, current_.slice, "undone"));
    return {};
  }

  Status fall_short(const Levers& levers) {
    tuning_.stop = has_time() ? Tuning::Stop::no_lever : Tuning::Stop::time_budget;
    if (!goal_.max_quality_loss && has_time()) {
      Proposer proposer(bench_, levers, lessons_, current_, goal_.slo);
      MISER_ASSIGN(tuning_.hint, proposer.lossy(diagnose()));
      tuning_.simulations += proposer.simulations();
    }
    if (!bench_.simulates()) return {};
    // What did nothing for the slowest requests may still do something for the rest.
    lessons_ = {};
    while (!standing().met() && has_time() && tuning_.passes.size() < kMostPasses) {
      Proposer proposer(bench_, levers, lessons_, current_, goal_.slo);
      MISER_ASSIGN(const std::optional<Proposal> proposal, proposer.for_goodput());
      tuning_.simulations += proposer.simulations();
      if (!proposal) break;
      MISER_TRY(attempt({*proposal, diagnose(), current_}));
    }
    if (standing().met()) {
      MISER_TRY(confirm(true));
    }
    if (standing().met()) {
      tuning_.stop = Tuning::Stop::met;
      tuning_.hint.reset();
      return {};
    }
    const auto try_for_real = [this](const Slice& slice) -> Result<std::optional<Trial>> {
      if (!has_time()) return std::nullopt;
      narrator_.note(fmt::format("checking that one machine holds {} of the load", run::format_share(slice.pace)));
      MISER_ASSIGN(Trial trial, measure(current_.config, slice, "capacity"));
      return trial;
    };
    MISER_ASSIGN(tuning_.capacity, plan_capacity(bench_, current_, goal_.slo, try_for_real));
    return {};
  }

  Bench& bench_;
  const Goal& goal_;
  const Narrator& narrator_;
  Tuning tuning_;
  Trial& current_;
  Lessons lessons_;
};

}  // namespace

Result<Tuning> tune(Bench& bench, const Space& space, const Traits& traits, const Config& start, const Goal& goal,
                    const Narrator& narrator) {
  return Tuner(bench, goal, narrator).run(space, traits, start);
}

}  // namespace miser::tune
