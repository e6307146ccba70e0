#include <algorithm>
#include <cctype>
#include <cmath>

#include "core/base/words.h"
#include "core/run/kept_text.h"
#include "core/run/units.h"
#include "loop/isolate/replay.h"

namespace miser::isolate {
namespace {

constexpr size_t kFewestRequests = 20;
constexpr size_t kFewestSlow = 3;
constexpr double kClearLead = 1.4;  // of the cause over the runner-up

std::string shell_word(const std::string& text) {
  const auto plain = [](unsigned char c) {
    return std::isalnum(c) || std::string_view("-_./:=,%@+").find(static_cast<char>(c)) != std::string_view::npos;
  };
  if (!text.empty() && std::ranges::all_of(text, plain)) return text;
  std::string word = "'";
  for (const char c : text) word += c == '\'' ? std::string("'\\''") : std::string(1, c);
  return word + "'";
}

// Collects the doubts, and changes the run's own settings into those of a run that would settle them.
class DoubtFinder {
 public:
  explicit DoubtFinder(const Finding& finding)
      : finding_(finding), diagnosis_(finding.diagnosis), settings_(finding.run().settings) {}

  Doubts examine() {
    unmeasured();
    if (finding_.budget && !finding_.budget->values().empty()) {
      sample_size(*finding_.budget);
      if (diagnosis_.cause != Cause::none) inference(*finding_.budget);
      if (diagnosis_.cause != Cause::none) experiments();
      if (diagnosis_.cause != Cause::none) given_up(*finding_.budget);
      drift(*finding_.budget);
    }
    close_second();
    if (sentences_.empty()) return {};
    std::string command = "miser isolate " + shell_word(finding_.run().endpoint.url);
    settings_.erase(std::string(run::kBodyFiles));
    if (const auto withheld = settings_.extract(std::string(run::kWithheld))) {
      sentences_.push_back(fmt::format("A run does not store secrets, so add {} to the command.",
                                       base::join(withheld.mapped(), " and ")));
    }
    settings_["slo"] = {finding_.verdict.slo.text()};
    for (const auto& [setting, values] : settings_) {
      for (const std::string& value : values)
        command += value == "true" ? " " + shell_word("--" + setting)
                                   : fmt::format(" {} {}", shell_word("--" + setting), shell_word(value));
    }
    return {std::move(sentences_), command};
  }

 private:
  void ask_for_requests(size_t count) {
    wanted_ = std::max({wanted_, count, 2 * finding_.records.size()});
    settings_.erase("duration");
    settings_["requests"] = {std::to_string(wanted_)};
  }

  bool rests_on(Activity item) const {
    const Breakdown& slow = finding_.budget->slow();
    return cause_of(item) == diagnosis_.cause && slow[item] >= 0.5 * slow.of(diagnosis_.cause);
  }

  void unmeasured() {
    if (!finding_.run().stopped.empty() && !is_failure(diagnosis_.cause)) {
      sentences_.push_back(fmt::format("The run was stopped early ({}).", finding_.run().stopped));
    }
    if (diagnosis_.cause == Cause::none && !finding_.run().phases.empty() && finding_.phase().unsustained) {
      sentences_.emplace_back("The queue was still growing, so a longer load may miss the target.");
    }
    for (const run::LimitVerdict& limit : finding_.verdict.limits) {
      if (limit.met || limit.too_few() || is_failure(diagnosis_.cause)) continue;
      sentences_.push_back(
          fmt::format("{} was not measured: {}.", limit.limit.name(),
                      finding_.verdict.error_rate ? "no reply came in more than one chunk" : "no request finished"));
      settings_.erase("no-stream");
    }
  }

  void sample_size(const LimitBudget& budget) {
    const run::Limit& limit = budget.limit();
    const size_t requests = finding_.records.size();
    const size_t enough = limit.metric == run::Metric::itl ? 5 * kFewestRequests
                                                           : 2 * run::values_needed(std::min(limit.percentile, 99.9));
    const auto observed = run::estimate(run::sample_of(limit.metric, finding_.records), limit.percentile);
    const bool may_flip = observed && (budget.missed() ? observed->low.value_or(0) <= limit.ms
                                                       : observed->high.value_or(2 * observed->value) > limit.ms);
    // The interval is that of the successes, so it says nothing where the others decide.
    const bool misses_clearly_unanswered =
        budget.missed() && observed && observed->value <= limit.ms &&
        run::is_clearly_over(budget.slow_count(), budget.values().size(), limit.percentile);
    if (requests < kFewestRequests || (budget.missed() && budget.slow_count() < kFewestSlow)) {
      sentences_.push_back(
          fmt::format("The sample is small: {} requests, and {} slow values.", requests, budget.slow_count()));
    } else if (may_flip && !misses_clearly_unanswered) {
      sentences_.push_back(
          fmt::format("With {} requests, {} could lie on either side of its limit.", requests, limit.name()));
    } else {
      return;
    }
    ask_for_requests(enough);
  }

  void given_up(const LimitBudget& budget) {
    const size_t cancelled = budget.given_up();
    if (cancelled == 0) return;
    sentences_.push_back(
        fmt::format("{} of the slow requests were cancelled, so the run does not show how long they would have waited.",
                    cancelled));
    settings_.erase("cancel");
    settings_.erase("cancel-after");
  }

  void close_second() {
    const Share* const second = diagnosis_.runner_up();
    if (!second || diagnosis_.cause == Cause::none || diagnosis_.shares[0].share >= kClearLead * second->share) return;
    sentences_.push_back(
        fmt::format("The runner-up is close: {} has {}.", name(second->cause), run::format_share(second->share)));
    ask_for_requests(0);
  }

  // Any run of isolate on a URL has probes, so those need no setting.
  void inference(const LimitBudget& budget) {
    const Waits& waits = finding_.attribution.waits;

    const Cause cause = diagnosis_.cause;
    const auto& phases = finding_.run().phases;
    const bool probed = std::ranges::count(phases, "lengths", &run::Phase::name) > 0;
    if (!waits.prefill_stated() && !waits.unstated().prompts_vary &&
        (cause == Cause::prefill || rests_on(Activity::fixed_delay))) {
      sentences_.emplace_back("The prompts are all of one length, so reading them cannot be told from a fixed delay.");
    }
    if (!probed && diagnosis_.inferred && finding_.records.size() == budget.slow_count() &&
        rests_on(Activity::fixed_delay)) {
      sentences_.emplace_back("No request was fast, so a queue that never empties would look the same.");
    }
    if (rests_on(Activity::behind_other_traffic) && diagnosis_.inferred) {
      sentences_.emplace_back(
          "The server does not state its queue, and a stage of varying length before the model would look the same. "
          "Measure again while it has no other traffic.");
    }
    if (cause == Cause::batching && explained_stalls(finding_) < 0.5) {
      sentences_.emplace_back(
          "Most stalls met no prompt of this run; they may come from other traffic or from pauses of the server.");
      for (const char* load : {"rate", "sweep", "time-scale", "arrival", "burstiness", "ramp-to"})
        settings_.erase(load);
      settings_["concurrency"] = {"1"};
    }
    if (rests_on(Activity::buffering) && waits.unstated().per_output_token > 0) {
      sentences_.emplace_back(
          "The buffer holds whole replies, which hides any queue behind it. Measure again without it.");
    }
    if (const run::Ms stall = finding_.run().client_stall; cause != Cause::client && stall > 0.5 * budget.limit().ms) {
      sentences_.push_back(
          fmt::format("The load generator stood still for up to {}, which counts as the server's time. Measure again "
                      "from an idle machine.",
                      run::format_ms(stall)));
    }
    const bool whole = !finding_.run().endpoint.streamed && finding_.run().endpoint.api != "embeddings" &&
                       finding_.run().endpoint.api != "tensors";
    if (whole && !waits.prefill_stated() && cause != Cause::network && cause != Cause::client &&
        (!probed || cause == Cause::queue)) {
      sentences_.emplace_back(
          "Replies came whole and without the server's times, so waiting, reading and writing are told apart by a fit "
          "alone.");
      settings_.erase("no-stream");
    }
  }

  // Whether the load, the one thing that a run always varies, really explains the waits or really does not.
  void experiments() {
    const Waits& waits = finding_.attribution.waits;
    const double effect = waits.unstated().load_effect;
    const bool unstated_queue = diagnosis_.cause == Cause::queue && waits.unstated().queues() && !waits.queue_stated();
    if (diagnosis_.cause == Cause::unknown) {
      sentences_.emplace_back(
          waits.drift() ? "The endpoint's speed changed during the run, which hides what the load did to it."
                        : "No run from outside can divide that time; traces or a gateway behind the application can.");
    } else if (unstated_queue && effect < ServiceTime::kCertainEffect) {
      sentences_.emplace_back("The wait grows with the load only a little beyond chance, so it may be jitter.");
      ask_for_requests(0);
    } else if (unstated_queue && (!finding_.replay->accounts_for_waits() ||
                                  (finding_.run().endpoint.streamed && finding_.replay->explained() < 0.2))) {
      sentences_.emplace_back(
          "The wait is longer when more requests are open, but no number of slots explains it. Other people's traffic, "
          "a rate limit or slow spells of the endpoint would look the same, and less work may not shorten it.");
    } else if (rests_on(Activity::frozen)) {
      sentences_.emplace_back(
          "Slow requests come in spells. Bursts of other people's requests, a rate limit that is renewed at intervals, "
          "or a server that goes cold after a short pause would look like a freeze.");
    } else if (diagnosis_.cause == Cause::jitter && jitter_follows_prompts()) {
      sentences_.emplace_back(
          "The variation grows with the prompt, so it may be prefill, of which a cache that the endpoint does not "
          "report saves a varying part.");
    } else if (diagnosis_.cause == Cause::jitter && effect > ServiceTime::kQueueEffect / 2) {
      sentences_.emplace_back("The wait may grow with the load, though not beyond chance, so it may be a queue.");
      ask_for_requests(0);
    } else if (diagnosis_.cause == Cause::jitter && comes_in_spells()) {
      sentences_.emplace_back(
          "Slow requests come in spells, as in a queue of other people's requests. A hedge sent to the same place "
          "would be slow too.");
    }
  }

  bool jitter_follows_prompts() const {
    std::vector<run::Point> by_prompt;
    for (const run::Record& record : finding_.run().requests) {
      if (run::succeeded(record))
        by_prompt.push_back({prompt_tokens(record), finding_.attribution.waits.of(record)[Activity::jitter]});
    }
    run::Trend trend;
    trend.add(by_prompt);
    return trend.z() > ServiceTime::kQueueEffect;
  }

  bool comes_in_spells() const {
    const auto jitter = [&](size_t i) { return finding_.attribution.waits.of(*finding_.records[i])[Activity::jitter]; };
    std::vector<run::Point> neighbours;
    for (size_t i = 1; i < finding_.records.size(); ++i) neighbours.push_back({jitter(i - 1), jitter(i)});
    run::Trend trend;
    trend.add(neighbours);
    return trend.z() > ServiceTime::kCertainEffect;
  }

  // A queue or a cold start is expected to change along the run; nothing else is.
  void drift(const LimitBudget& budget) {
    constexpr double kLeastDrift = 1.3;
    std::vector<run::Point> by_time;
    for (const LimitBudget::Value& value : budget.values()) {
      const double own = value.parts.total() - value.parts.of(Cause::queue) - value.parts[Activity::cold];
      if (value.record->turn == 0) by_time.push_back({value.record->planned, own});
    }
    const size_t third = by_time.size() / 3;
    if (3 * third < kFewestRequests) return;
    const auto median_from = [&](size_t first) {
      std::vector<double> values;
      for (size_t i = first; i < first + third; ++i) values.push_back(by_time[i].y);
      return *run::median(std::move(values));
    };
    const double early = median_from(0);
    const double late = median_from(by_time.size() - third);
    run::Trend trend;
    trend.add(by_time);
    const bool matters = std::abs(late - early) > 0.1 * budget.limit().ms;
    if (!matters || std::abs(trend.z()) < ServiceTime::kCertainEffect ||
        std::max(early, late) < kLeastDrift * std::min(early, late))
      return;
    sentences_.push_back(
        fmt::format("The endpoint drifted: apart from any queue, the median {} was {} in the first third of the load "
                    "and {} in the last.",
                    run::name(budget.limit().metric), run::format_ms(early), run::format_ms(late)));
  }

  const Finding& finding_;
  const Diagnosis& diagnosis_;
  std::map<std::string, std::vector<std::string>, std::less<>> settings_;
  std::vector<std::string> sentences_;
  size_t wanted_ = 0;  // requests
};

}  // namespace

Doubts doubts_about(const Finding& finding) { return DoubtFinder(finding).examine(); }

}  // namespace miser::isolate
