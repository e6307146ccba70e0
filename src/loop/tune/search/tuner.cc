#include "loop/tune/search/tuner.h"

#include <algorithm>
#include <cmath>
#include <optional>

#include "core/run/summary.h"
#include "core/run/units.h"
#include "loop/measure/traffic.h"
#include "loop/tune/application/model_times.h"
#include "loop/tune/testbed.h"

namespace miser::tune {
namespace {

constexpr int64_t kSimulatedRequests = 200;  // a short run would hide a growing queue
constexpr double kLowestPace = 1.0 / 4096;
constexpr int kHalvings = 5;
constexpr double kRelaxedBy = 2;
constexpr int kRealTries = 3;
constexpr double kStepDown = 0.8;

bool holds(const run::Run& run, const run::Slo& slo) {
  return score_of(run, slo).met() && !measure::queue_is_growing(run::records_of(run, run.main_phase));
}

double two_digits_up(double value) {
  const double unit = std::pow(10, std::floor(std::log10(value)) - 1);
  return std::ceil(value / unit) * unit;
}

// The highest pace below 1 that holds; 0 if none does.
Result<double> highest_pace(Testbed& testbed, const Trial& current, const run::Slo& slo) {
  Slice slice = {current.slice.skip, std::max(current.slice.requests, kSimulatedRequests)};
  double held = 0;
  double missed = 1;
  for (int halvings = 0; halvings < kHalvings && missed > kLowestPace; halvings += held > 0 ? 1 : 0) {
    slice.pace = (held + missed) / 2;
    MISER_ASSIGN(const run::Run run, testbed.simulate(current.config, slice, current));
    (holds(run, slo) ? held : missed) = slice.pace;
  }
  return held;
}

void describe_load(const run::Run& run, const Trial& current, double pace, Capacity& capacity) {
  const run::Summary summary = run::summarize(run);
  const run::Phase& held = run.phases[static_cast<size_t>(run.main_phase)];
  const run::Phase& whole = current.run->phases[static_cast<size_t>(current.run->main_phase)];
  capacity.rate = held.rate.value_or(summary.throughput.value_or(run::Throughput()).requests_per_s);
  capacity.clients = held.concurrency;
  if (held.concurrency && whole.concurrency) pace = static_cast<double>(*held.concurrency) / *whole.concurrency;
  capacity.replicas = static_cast<int>(std::ceil(1 / pace - 1e-9));
  capacity.prompt_tokens = summary.prompt_length.actual.value_or(0);
  capacity.output_tokens = summary.output_length.actual.value_or(0);
}

// A real run, or nothing if there is no time for one.
using TryForReal = std::function<Result<std::optional<Trial>>(const Slice&)>;

// Searches in the simulator, and steps down from there until a real run holds. Nothing if no rate does, as when
// requests fail whatever the load.
Result<std::optional<Capacity>> plan_capacity(Testbed& testbed, const Trial& current, const run::Slo& slo,
                                              const TryForReal& try_for_real) {
  Capacity capacity{.slo = slo};
  const Slice one_by_one = {current.slice.skip, std::max(current.slice.requests, kSimulatedRequests), 0};
  MISER_ASSIGN(const run::Run lone, testbed.simulate(current.config, one_by_one, current));
  const SloScore alone = score_of(lone, slo);
  MISER_ASSIGN(double pace, alone.met() ? highest_pace(testbed, current, slo) : 0.0);
  if (pace == 0) {
    capacity.alone = alone.verdict;
    for (size_t i = 0; i < slo.limits.size(); ++i) {
      const std::optional<run::Estimate>& observed = capacity.alone->limits[i].observed;
      if (observed) capacity.slo.limits[i].ms = std::max(slo.limits[i].ms, two_digits_up(kRelaxedBy * observed->value));
    }
    if (holds(*current.run, capacity.slo)) {
      describe_load(*current.run, current, 1, capacity);
      capacity.confirmed = current;
      return capacity;
    }
    MISER_ASSIGN(pace, highest_pace(testbed, current, capacity.slo));
    if (pace == 0) return std::nullopt;
  }

  Slice slice = {current.slice.skip, current.slice.requests, pace};
  for (int tries = 0; tries < kRealTries; ++tries, slice.pace *= kStepDown) {
    MISER_ASSIGN(const std::optional<Trial> trial, try_for_real(slice));
    if (!trial) break;
    if (!holds(*trial->run, capacity.slo)) continue;
    describe_load(*trial->run, current, slice.pace, capacity);
    capacity.confirmed = trial;
    return capacity;
  }
  MISER_ASSIGN(const run::Run run, testbed.simulate(current.config, slice, current));
  describe_load(run, current, slice.pace, capacity);
  return capacity;
}

constexpr double kLeastRealGain = 0.03;  // in distance, and as a share of goodput
constexpr int kMostRounds = 3;           // of tuning and confirming
constexpr size_t kMostPasses = 40;
constexpr int64_t kFewestUnseen = 10;
constexpr double kQuickerPercentile = 25;

// Whether the run shows that the change did nothing, so that any gain is chance.
bool never_acted(const Change& change, const Trial& trial) {
  if (change.lever == "response_cache") return trial.activity.reused == 0;
  if (change.lever == "hedge") return trial.activity.hedges == 0;
  if (change.lever != "prefix_cache" && change.lever != "warm_prompts") return false;
  std::optional<int> most_cached;
  for (const run::Record& record : trial.run->requests) most_cached = std::max(most_cached, record.tokens.cached);
  return most_cached == 0;
}

class Tuner {
 public:
  Tuner(Testbed& testbed, const Goal& goal, const Observer& observer)
      : testbed_(testbed),
        goal_(goal),
        observer_(observer),
        tuning_{.goal = goal, .simulated = testbed.simulates()},
        current_(tuning_.result) {}

  Result<Tuning> run(const SettingSpace& space, const Traits& traits, const Config& start) && {
    has_application_ = traits.application.has_value();
    MISER_ASSIGN(current_, measure(start, {0, goal_.requests}, "untuned"));
    MISER_TRY(check_judged());
    observer_.note(score().verdict.sentence());
    const Levers levers(space, traits, goal_.slo, *current_.run);
    tuning_.passed_over = levers.passed_over(start);
    for (int round = 1; round <= kMostRounds; ++round) {
      MISER_TRY(search(levers));
      MISER_ASSIGN(const bool settled, confirm(round == kMostRounds));
      if (settled) break;
    }
    if (score().met()) {
      tuning_.stop = Tuning::Stop::met;
    } else {
      MISER_TRY(fall_short(levers));
    }
    tuning_.elapsed_ms = testbed_.elapsed_ms();
    return std::move(tuning_);
  }

 private:
  SloScore score() const { return score_of(*current_.run, goal_.slo); }
  const Config& untuned() const { return tuning_.trials.front().config; }
  bool has_time() const { return testbed_.elapsed_ms() < goal_.time_budget_ms; }
  bool allows(const Quality& quality) const { return quality.loss() <= goal_.max_quality_loss.value_or(0) + 1e-9; }
  static bool is_kept_loss(const Pass& pass) {
    return pass.decision == Pass::Decision::kept && pass.proposal.change.lossy;
  }

  Result<Trial> measure(const Config& config, const Slice& slice, std::string_view label) {
    MISER_ASSIGN(Trial trial, testbed_.measure(config, slice, label));
    if (std::ranges::count(tuning_.trials, trial.name, &Trial::name) == 0) tuning_.trials.push_back(trial);
    return trial;
  }

  Status check_judged() const {
    const std::vector<run::Record>& records = current_.run->requests;
    const auto is_rejected = [](const run::Record& record) { return record.outcome == run::Outcome::http; };
    if (std::ranges::all_of(records, is_rejected)) return invalid("every request failed: {}", records.back().error);
    const run::Verdict verdict = run::judge(*current_.run, current_.run->main_phase, goal_.slo.tentatively());
    if (!verdict.met) return invalid("{}", verdict.sentence());
    return {};
  }

  isolate::Diagnosis diagnose() const {
    isolate::Diagnosis diagnosis = isolate::diagnose(*current_.run, goal_.slo.tentatively());
    if (diagnosis.cause != isolate::Cause::none) return diagnosis;
    // The target allows as many refusals as there were, but a tuning allows none.
    run::Slo strict = goal_.slo.tentatively();
    strict.errors = 0;
    return isolate::diagnose(*current_.run, strict);
  }

  bool blames_application(const isolate::Diagnosis& diagnosis) const {
    return has_application_ && own_time_explains(current_, diagnosis, goal_.slo);
  }

  // It goes by the quicker requests, since a slow model makes the others wait inside the application too.
  bool is_beyond_levers(const isolate::Diagnosis& diagnosis) const {
    return blames_application(diagnosis) && own_time(*current_.run, kQuickerPercentile) > diagnosis.allowed;
  }

  Status search(const Levers& levers) {
    while (!score().met() && has_time() && tuning_.passes.size() < kMostPasses) {
      const isolate::Diagnosis diagnosis = diagnose();
      if (is_beyond_levers(diagnosis)) break;
      Proposer proposer(testbed_, levers, ruled_out_, current_, goal_.slo);
      MISER_ASSIGN(std::optional<Proposal> proposal, proposer.exact(diagnosis));
      // No answer is made worse for a wait that passing the stream on would end.
      if (!proposal && goal_.max_quality_loss && !holding_explains(current_, diagnosis)) {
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
    MISER_ASSIGN(const run::Run earlier, testbed_.simulate(current_.config, current_.slice, current_));
    MISER_ASSIGN(const run::Run later, testbed_.simulate(current_.config, current_.slice, trial));
    const SloScore then = score_of(earlier, goal_.slo);
    const SloScore now = score_of(later, goal_.slo);
    const auto figure = [&](const SloScore& each) { return each.figure(pass.diagnosis.limit).value_or(0); };
    if (then.refused > 0 || now.refused > 0 || pass.diagnosis.limit == "errors" || figure(then) == 0) return 0;
    pass.unchanged_ms = figure(score()) * figure(now) / figure(then);
    return now.distance - then.distance;
  }

  Result<bool> helped(Pass& pass, const Trial& trial) {
    const SloScore before = score();
    const SloScore after = score_of(*trial.run, goal_.slo);
    if (after.met()) return true;
    if (pass.proposal.cause == isolate::Cause::none) return after.goodput > (1 + kLeastRealGain) * before.goodput;
    MISER_ASSIGN(const double machine, drift(pass, trial));
    return after.distance <= before.distance + machine - kLeastRealGain;
  }

  Status attempt(Pass pass) {
    observer_.begun(pass);
    const Change& change = pass.proposal.change;
    const Config config = change.applied_to(current_.config);
    Result<Trial> trial = measure(config, current_.slice, change.lever);
    if (!trial.ok() && trial.error().kind != ErrorKind::usage) return trial.error();
    MISER_ASSIGN(const bool has_helped, trial.ok() ? helped(pass, *trial) : false);
    if (!trial.ok()) {
      pass.decision = Pass::Decision::rejected;
      pass.rejection = trial.error().message;
    } else if (pass.after = *trial; never_acted(change, *trial)) {
      pass.decision = Pass::Decision::never_acted;
    } else if (!has_helped) {
      pass.decision = Pass::Decision::no_gain;
    } else if (change.lossy) {
      MISER_ASSIGN(const Quality quality, testbed_.quality(untuned(), config, current_.slice));
      pass.quality = quality;
      if (!allows(quality)) pass.decision = Pass::Decision::over_budget;
    }
    if (pass.decision == Pass::Decision::kept) {
      current_ = *trial;
    } else if (pass.decision == Pass::Decision::over_budget) {
      ruled_out_.cost_too_much(change);
    } else {
      ruled_out_.did_not_help(change);
    }
    observer_.ended(tuning_.passes.emplace_back(std::move(pass)));
    return {};
  }

  // Runs the config on unseen requests. False if tuning must go on, which it then does on those requests.
  Result<bool> confirm(bool is_last) {
    const bool was_met = score().met();
    const bool was_missed = score().judged() == false;
    const std::vector<Confirmation>& earlier = tuning_.confirmations;
    const bool is_new = current_.config != (earlier.empty() ? untuned() : earlier.back().trial.config);
    if (!is_new && (was_missed || !earlier.empty())) return true;

    Slice slice = {current_.slice.skip + current_.slice.requests, goal_.confirm_requests};
    const int64_t left = goal_.conversations ? *goal_.conversations - slice.skip : slice.requests;
    if (left >= std::min(slice.requests, kFewestUnseen)) slice.requests = std::min(slice.requests, left);
    // A short file starts again for the verdict on speed, but quality is still judged on what is unseen.
    const Slice for_quality = slice;
    slice.requests = std::max(slice.requests, std::min(goal_.confirm_requests, goal_.verdict_requests));
    Confirmation& confirmation = tuning_.confirmations.emplace_back(
        Confirmation{.wrapped = slice.requests > left, .repeated = testbed_.seen_before(slice)});
    observer_.note(fmt::format("confirming on {} {} requests", slice.requests,
                               confirmation.unseen()                     ? "unseen"
                               : confirmation.repeated == slice.requests ? "repeated"
                                                                         : "partly repeated"));
    const Trial tuned = current_;
    MISER_ASSIGN(current_, measure(current_.config, slice, "confirmation"));
    observer_.note(score().verdict.sentence());
    confirmation.trial = current_;

    if (std::ranges::any_of(tuning_.passes, is_kept_loss)) {
      MISER_ASSIGN(const Quality quality, testbed_.quality(untuned(), current_.config, for_quality));
      confirmation.quality = quality;
      confirmation.within_budget = allows(quality);
    }
    if (confirmation.within_budget && was_missed && score().met()) {
      confirmation.missed = tuned;
      // The confirmation settles a miss that may have been chance. Easier requests do not undo a clear one.
      if (score().judged() != true || score_of(*tuned.run, goal_.slo).clearly_missed()) current_ = tuned;
    }
    if (confirmation.within_budget) return score().met() || !was_met;
    MISER_TRY(withdraw(is_last));
    return false;
  }

  // Goes back to before the latest lossy change. With no round left to check the others, to before the first.
  Status withdraw(bool all) {
    std::vector<Pass>& passes = tuning_.passes;
    const auto from = all ? std::ranges::find_if(passes, is_kept_loss)
                          : std::find_if(passes.rbegin(), passes.rend(), is_kept_loss).base() - 1;
    observer_.note(
        fmt::format("on these requests the quality is over budget, so {} is undone", from->proposal.change.text()));
    ruled_out_.cost_too_much(from->proposal.change);
    for (Pass& pass : std::span(from, passes.end())) {
      if (pass.decision == Pass::Decision::kept) pass.decision = Pass::Decision::withdrawn;
    }
    MISER_ASSIGN(current_, measure(from->before.config, current_.slice, "undone"));
    return {};
  }

  Status fall_short(const Levers& levers) {
    tuning_.stop = has_time() ? Tuning::Stop::no_lever : Tuning::Stop::time_budget;
    const isolate::Diagnosis diagnosis = diagnose();
    if (has_time() && blames_application(diagnosis)) tuning_.stop = Tuning::Stop::application;
    const bool is_held = holding_explains(current_, diagnosis);
    if (tuning_.stop == Tuning::Stop::no_lever && is_held) tuning_.stop = Tuning::Stop::held_stream;
    if (!goal_.max_quality_loss && has_time() && !is_beyond_levers(diagnosis) && !is_held) {
      Proposer proposer(testbed_, levers, ruled_out_, current_, goal_.slo);
      MISER_ASSIGN(tuning_.hint, proposer.lossy(diagnosis));
      tuning_.simulations += proposer.simulations();
    }
    if (!testbed_.simulates()) return {};
    // What did nothing for the slowest requests may still do something for the rest.
    ruled_out_ = {};
    while (!score().met() && has_time() && tuning_.passes.size() < kMostPasses) {
      Proposer proposer(testbed_, levers, ruled_out_, current_, goal_.slo);
      MISER_ASSIGN(const std::optional<Proposal> proposal, proposer.for_goodput());
      tuning_.simulations += proposer.simulations();
      if (!proposal) break;
      MISER_TRY(attempt({*proposal, diagnose(), current_}));
    }
    if (score().judged() != false) {
      MISER_TRY(confirm(true));
    }
    if (score().met()) {
      tuning_.stop = Tuning::Stop::met;
      tuning_.hint.reset();
      return {};
    }
    const auto try_for_real = [this](const Slice& slice) -> Result<std::optional<Trial>> {
      if (!has_time()) return std::nullopt;
      observer_.note(fmt::format("checking that one machine holds {} of the load", run::format_share(slice.pace)));
      MISER_ASSIGN(Trial trial, measure(current_.config, slice, "capacity"));
      return trial;
    };
    MISER_ASSIGN(tuning_.capacity, plan_capacity(testbed_, current_, goal_.slo, try_for_real));
    return {};
  }

  Testbed& testbed_;
  const Goal& goal_;
  const Observer& observer_;
  Tuning tuning_;
  Trial& current_;
  RuledOut ruled_out_;
  bool has_application_ = false;
};

}  // namespace

Result<Tuning> tune(Testbed& testbed, const SettingSpace& space, const Traits& traits, const Config& start,
                    const Goal& goal, const Observer& observer) {
  return Tuner(testbed, goal, observer).run(space, traits, start);
}

}  // namespace miser::tune
