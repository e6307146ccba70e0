#include "loop/reassess/comparison.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <functional>
#include <map>
#include <string_view>
#include <tuple>
#include <unordered_map>
#include <unordered_set>

#include "core/run/correlation.h"
#include "core/run/kept_text.h"
#include "core/run/units.h"
#include "loop/reassess/delivery.h"
#include "loop/reassess/outliers.h"
#include "loop/reassess/significance.h"

namespace miser::reassess {
namespace {

using run::Phase;
using run::Record;

bool is_same_load(const Phase& a, const Phase& b) {
  return a.concurrency == b.concurrency && a.rate.has_value() == b.rate.has_value() &&
         std::abs(a.rate.value_or(0) - b.rate.value_or(0)) <= 0.01 * a.rate.value_or(0);
}

double load_of(const Phase& phase) { return phase.rate.value_or(phase.concurrency.value_or(0)); }

// Picks the highest common load that one of the runs sustained, since a difference shows most there, or else the
// lowest.
std::pair<int, int> phases_to_compare(const run::Run& before, const run::Run& after) {
  std::pair best = {before.main_phase, after.main_phase};
  if (is_same_load(before.phases[best.first], after.phases[best.second])) return best;
  const double borne = std::max(load_of(before.phases[best.first]), load_of(after.phases[best.second]));
  std::optional<double> best_merit;
  for (int a = 0; a < std::ssize(before.phases); ++a) {
    for (int b = 0; b < std::ssize(after.phases); ++b) {
      const Phase& first = before.phases[a];
      const Phase& second = after.phases[b];
      if (first.kind != Phase::Kind::load || second.kind != Phase::Kind::load || !is_same_load(first, second)) continue;
      const double merit = load_of(first) <= 1.01 * borne ? load_of(first) : -load_of(first);
      if (best_merit && merit <= *best_merit) continue;
      best_merit = merit;
      best = {a, b};
    }
  }
  return best;
}

// A prompt's history is left out: it may hold the model's own replies.
auto identity_of(const Record& record) {
  return std::tuple(record.conversation, record.turn, record.prompt.question, record.prompt.documents,
                    record.tokens.planned_output, run::prompt_digest(record));
}

void pair_up(RunPair& runs) {
  std::multimap<decltype(identity_of(Record())), const Record*> unpaired;
  for (const Record* record : runs.after.records) unpaired.emplace(identity_of(*record), record);
  for (const Record* record : runs.before.records) {
    const auto match = unpaired.lower_bound(identity_of(*record));
    if (match == unpaired.end() || match->first != identity_of(*record)) continue;
    runs.pairs.emplace_back(record, match->second);
    unpaired.erase(match);
  }
  const auto [fewer, more] = std::minmax({runs.before.records.size(), runs.after.records.size()});
  if (5 * runs.pairs.size() < 4 * fewer || 2 * runs.pairs.size() < more) runs.pairs.clear();
}

// A later turn is sent when the one before has ended, so only first turns keep to a schedule.
bool have_same_arrivals(const RunPair& runs) {
  if (runs.pairs.empty() || !runs.same_load()) return false;
  if (runs.before.run.phases[runs.before.phase].concurrency) return true;
  const double offset = runs.pairs.front().second->planned - runs.pairs.front().first->planned;
  return std::ranges::all_of(runs.pairs, [offset](const auto& pair) {
    return pair.first->turn > 0 || std::abs(pair.second->planned - pair.first->planned - offset) < 1;
  });
}

using run::Metric;
using run::Record;
using run::Sample;
using run::Segment;

// The fraction of the smallest reported change that the tests ignore as drift.
constexpr double kDrift = 0.4;

// A tail that moved by this share is also tested by how many requests moved with it.
constexpr double kWideChange = 0.5;

constexpr std::string_view kUnqueued = "ttft_unqueued";

// A request's values of one figure; none if it has none.
using Values = std::function<std::vector<double>(const Record&)>;

std::vector<double> listed(std::optional<double> value) { return value ? std::vector{*value} : std::vector<double>{}; }

std::vector<double> values_of(Metric metric, const Record& record) {
  return metric == Metric::itl ? run::gaps(record) : listed(run::value_of(metric, record));
}

// One figure's values in both runs: all of them, and those of the pairs that have it in both.
class Samples {
 public:
  Samples(const RunPair& runs, const Values& values) {
    for (const Record* record : runs.before.records) before.add_group(values(*record));
    for (const Record* record : runs.after.records) after.add_group(values(*record));
    for (const auto& [first, second] : runs.pairs) {
      const std::array both = {values(*first), values(*second)};
      if (both[0].empty() || both[1].empty()) continue;
      paired_[0].add_group(both[0]);
      paired_[1].add_group(both[1]);
    }
  }

  bool complete() const { return !before.empty() && !after.empty(); }
  size_t fewest_requests() const { return std::min(before.groups(), after.groups()); }

  Contrast contrast(bool rose) const {
    const bool paired = 2 * paired_[0].groups() > fewest_requests();
    const Sample& first = paired ? paired_[0] : before;
    const Sample& second = paired ? paired_[1] : after;
    return {rose ? first : second, rose ? second : first, paired};
  }

  Sample before;
  Sample after;

 private:
  std::array<Sample, 2> paired_;
};

bool is_large(const Check& check, double share, double amount) {
  const double change = std::abs(check.after - check.before);
  return change > 0 && change >= amount && change >= share * std::min(check.before, check.after);
}

class Checker {
 public:
  Checker(const RunPair& runs, const run::Summary& before, const run::Summary& after)
      : runs_(runs), before_(before), after_(after) {
    if (before[Metric::ttft] && after[Metric::ttft]) {
      usual_ttft_ = std::min(before[Metric::ttft]->p50.value, after[Metric::ttft]->p50.value);
    }
    for (const ComparedRun* compared : {&runs.before, &runs.after}) {
      const run::Splitter splitter(compared->run);
      for (const Record* record : compared->records) {
        if (run::succeeded(*record)) splits_[record] = splitter.split(*record);
      }
      learn_queue_drift(*compared);
    }
  }

  std::vector<Check> run() && {
    for (const Metric metric : run::kMetrics) check_metric(metric);
    check_outliers();
    check_unqueued();
    check_segments();
    const size_t times = checks_.size();
    check_errors();
    check_cost();
    const std::optional<run::AccuracyChange> accuracy = compare_scores();
    // There are many more latency checks than others, so each kind gets its own share of the significance level.
    correct(std::span(checks_).first(times), accuracy ? 0.5 : 0.7);
    correct(std::span(checks_).subspan(times), accuracy ? 0.1 : 0.3);
    if (accuracy) check_quality(*accuracy, 0.4);
    for (Check& check : checks_) decide(check);
    return std::move(checks_);
  }

 private:
  // p99 takes a sample that can bound it, unless the target asks for it.
  std::vector<double> percentiles_of(Metric metric, const Samples& samples) const {
    std::vector<double> all = {50, 95};
    if (std::min(samples.before.values().size(), samples.after.values().size()) >= run::values_needed(99)) {
      all.push_back(99);
    }
    for (const run::Limit& limit : after_.target ? after_.target->slo.limits : std::vector<run::Limit>()) {
      const bool stands_for = limit.metric == metric || (limit.metric == Metric::ttfa && metric == Metric::ttft);
      if (stands_for && std::ranges::count(all, limit.percentile) == 0) all.push_back(limit.percentile);
    }
    std::ranges::sort(all);
    return all;
  }

  // If the queue never empties, the whole run is correlated and the block test finds nothing. A large change is still
  // significant: in simulated queues, the log ratio of two equal runs has at most these standard deviations.
  double p_value_by_size(const Check& check, const Samples& samples, double base) const {
    const double deviation = runs_.same_arrivals ? 0.25 : 0.8;
    if (samples.fewest_requests() < 2 * kFewestRequests) return 1;
    const double sign = check.after > check.before ? 1 : -1;
    const auto log_ratio = [&](double first, double second) {
      return sign * std::log((second + base) / (first + base));
    };
    const double of_medians = log_ratio(*run::median(samples.before.values()), *run::median(samples.after.values()));
    return normal_p_value(std::min(of_medians, log_ratio(check.before, check.after)) / deviation);
  }

  // In an open loop, a queue amplifies any drift in service time, the more so the more one request's wait carries over
  // to the next. A different arrival schedule gives a different queue altogether.
  void learn_queue_drift(const ComparedRun& compared) {
    const double share_of_queue = runs_.same_arrivals ? 0.3 : 1;
    std::vector<double> waits;
    for (const Record* record : compared.records) {
      if (run::succeeded(*record)) waits.push_back(splits_.at(record)[Segment::queue].value_or(0));
    }
    if (waits.empty() || compared.run.phases[compared.phase].concurrency) return;
    const double share = share_of_queue / 2 * std::max(0.0, run::autocorrelation(waits, 1));
    queue_drift_.body += share * *run::mean(waits);
    queue_drift_.tail += share * *run::percentile(waits, 95);
  }

  // How much the client's own lag can move a percentile. A late client also reads late at both ends of a gap.
  double blur_of_client(double p) const {
    if (p <= 75 || !before_.lag || !after_.lag) return 0;
    const auto lag = [p](const run::Summary& summary) { return (p <= 95 ? summary.lag->p95 : summary.lag->p99).value; };
    return 2 * std::abs(lag(after_) - lag(before_));
  }

  // `least` is the smallest change in ms that counts. `base` is a larger figure against which the change must also be
  // noticeable.
  Check& check_time(std::string_view metric, const Samples& samples, double p, double least, double base) {
    Check check{.metric = std::string(metric),
                .statistic = fmt::format("p{}", p),
                .before = *run::percentile(samples.before.values(), p),
                .after = *run::percentile(samples.after.values(), p)};
    least = std::max(least, blur_of_client(p));
    check.large = is_large(check, kSmallestChange, least);
    Contrast contrast = samples.contrast(check.after > check.before);
    contrast.share_allowed = kDrift * kSmallestChange;
    contrast.amount_allowed = std::max(0.0, kDrift * (least - kSmallestChange * std::min(check.before, check.after)));
    const bool spread =
        p > 75 && is_large(check, kWideChange, least) && samples.fewest_requests() >= run::values_needed(90);
    const double by_spread = spread ? spread_p_value(contrast, p) : 1;
    if (metric == "queue" || metric == "ttft" || metric == "ttfa" || metric == "total") {
      contrast.amount_allowed += p <= 75 ? queue_drift_.body : queue_drift_.tail;
    }
    check.p_value =
        std::min({percentile_p_value(contrast, p), p_value_by_size(check, samples, base + least), by_spread});
    return checks_.emplace_back(std::move(check));
  }

  void check_metric(Metric metric) {
    const Samples samples(runs_, [&](const Record& record) {
      if (!run::succeeded(record)) return std::vector<double>();
      return runs_.same_delivery ? values_of(metric, record) : values_of(metric, in_bursts(record));
    });
    if (!samples.complete()) return;
    const auto is_ttft = [](const Sample& sample, const ComparedRun& compared) {
      return sample.values() == run::sample_of(Metric::ttft, compared.records).values();
    };
    if (metric == Metric::ttfa && is_ttft(samples.before, runs_.before) && is_ttft(samples.after, runs_.after)) return;
    for (const double p : percentiles_of(metric, samples)) {
      // Timers and schedulers blur a single moment by a millisecond; a typical token's time is known far better.
      const bool is_fine = p <= 50 && (metric == Metric::tpot || metric == Metric::itl);
      check_time(name(metric), samples, p, is_fine ? 0.1 : 1, 0);
    }
  }

  // A late first token makes the later times late too, and is then checked only once.
  void check_outliers() {
    std::optional<Check> earlier;
    for (const Metric metric : {Metric::ttft, Metric::ttfa, Metric::total}) {
      const std::optional<Check> check = outlier_check(runs_, metric);
      if (!check || (earlier && earlier->before == check->before && earlier->after == check->after)) continue;
      earlier = checks_.emplace_back(*check);
    }
  }

  // Where the server does not state its queue, the requests that hardly waited in either run show what else changed.
  void check_unqueued() {
    const run::SegmentSummary& queue = after_[Segment::queue];
    if (!queue.ms || queue.source == run::Source::server || queue.ms->mean < kSmallestChange * usual_ttft_) return;
    const auto hardly_waited = [this](const Record* record) {
      return run::succeeded(*record) && splits_.at(record)[Segment::queue] < 0.25 * run::ttft(*record).value_or(0);
    };
    std::unordered_set<const Record*> chosen;
    for (const auto& [first, second] : runs_.pairs) {
      if (hardly_waited(first) && hardly_waited(second)) chosen.insert({first, second});
    }
    const Samples samples(runs_, [&](const Record& record) {
      return listed(chosen.contains(&record) ? run::ttft(record) : std::nullopt);
    });
    if (samples.fewest_requests() >= 2 * kFewestRequests) check_time(kUnqueued, samples, 50, 1, 0);
    if (samples.fewest_requests() >= run::values_needed(95)) check_time(kUnqueued, samples, 95, 1, 0);
  }

  void check_segments() {
    const double least = std::max(1.0, 0.01 * usual_ttft_);
    for (const Segment segment : run::kSegments) {
      const run::SegmentSummary& first = before_[segment];
      const run::SegmentSummary& second = after_[segment];
      if (segment == Segment::client || !first.ms || !second.ms) continue;
      if (segment == Segment::decode && !runs_.same_delivery) continue;
      if (std::max(first.ms->p95.value, second.ms->p95.value) < least) continue;
      const Samples samples(runs_, [&](const Record& record) {
        return listed(run::succeeded(record) ? splits_.at(&record)[segment] : std::nullopt);
      });
      // The round trip is measured once for a whole run.
      const bool inferred = segment == Segment::network || first.source != second.source ||
                            first.source == run::Source::metrics || first.source == run::Source::inferred;
      for (const double p : {50, 95}) check_time(name(segment), samples, p, least, usual_ttft_).inferred = inferred;
    }
  }

  void check_mean(Check check, const Values& values, double share, double amount) {
    const Samples samples(runs_, values);
    if (!samples.complete()) return;
    check.before = *run::mean(samples.before.values());
    check.after = *run::mean(samples.after.values());
    check.large = is_large(check, share, amount);
    const Contrast contrast = samples.contrast(check.after > check.before);
    check.p_value = check.unit == Unit::share ? rate_p_value(contrast) : mean_p_value(contrast);
    checks_.push_back(std::move(check));
  }

  void check_errors() {
    const Values values = [](const Record& record) {
      return listed(run::failed(record) ? 1 : run::succeeded(record) ? std::optional(0.0) : std::nullopt);
    };
    check_mean({.metric = "errors", .statistic = "rate", .unit = Unit::share}, values, kSmallestChange, 0.001);
  }

  // Each success is charged for its own tokens, and for all other costs since the previous success.
  void check_cost() {
    std::unordered_map<const Record*, double> costs;
    for (const auto& [compared, summary] : {std::pair{&runs_.before, &before_}, {&runs_.after, &after_}}) {
      if (!summary->cost || !summary->cost->per_request) return;
      run::Records successes = compared->records;
      std::erase_if(successes, [](const Record* record) { return !run::succeeded(*record); });
      double rest = summary->cost->total;
      for (const Record* record : successes) {
        rest -= costs[record] = run::token_cost(record->tokens, compared->run.prices).value_or(0);
      }
      const double start = successes.front()->planned;
      const double span = successes.back()->planned - start;
      double previous = start;
      for (const Record* record : successes) {
        const double share = span > 0 ? (record->planned - previous) / span : 1 / static_cast<double>(successes.size());
        costs[record] += rest * share;
        previous = record->planned;
      }
    }
    const Values values = [&](const Record& record) {
      return listed(run::succeeded(record) ? std::optional(costs.at(&record)) : std::nullopt);
    };
    check_mean({.metric = "cost", .statistic = "mean", .unit = Unit::money}, values, kSmallestChange, 0);
  }

  // Scores that name no task can be paired only as their requests are.
  std::optional<run::AccuracyChange> compare_scores() const {
    if (!runs_.same_scorer()) return std::nullopt;
    const bool has_tasks =
        std::ranges::any_of(runs_.before.records, [](const Record* each) { return each->task.has_value(); });
    if (has_tasks || runs_.pairs.empty()) return run::compare_accuracy(runs_.before.records, runs_.after.records);
    std::array<run::Records, 2> reference_replies;
    for (const auto& [first, second] : runs_.pairs) {
      reference_replies[0].push_back(first);
      reference_replies[1].push_back(second);
    }
    return run::compare_accuracy(reference_replies[0], reference_replies[1], true);
  }

  // Its p-values are corrected among themselves already.
  void check_quality(const run::AccuracyChange& accuracy, double share) {
    const auto add = [&](const run::ScoreChange& change, std::optional<std::string> tag) {
      checks_.push_back({.metric = "quality",
                         .statistic = "mean",
                         .unit = Unit::score,
                         .before = change.before.mean,
                         .after = change.after.mean,
                         .p_value = change.large() ? std::min(1.0, change.p_value / share) : 1,
                         .large = change.large(),
                         .tag = std::move(tag),
                         .interval = change.interval});
    };
    add(accuracy.overall, std::nullopt);
    for (const run::ScoreChange& change : accuracy.tags) add(change, change.after.tag);
  }

  // A check that found no large change cannot raise a false alarm, and so does not count against the others.
  static void correct(std::span<Check> checks, double share) {
    std::vector<double*> p_values;
    for (Check& check : checks) {
      check.p_value = check.large ? std::min(1.0, check.p_value / share) : 1;
      if (check.large && !check.inferred) p_values.push_back(&check.p_value);
    }
    run::correct_for_count(p_values);
  }

  // An inferred segment has the same error in all requests, which no test on them can detect. It therefore only locates
  // a significant change of the first token, and is never more significant than that change.
  void decide(Check& check) const {
    const auto rose = [](const Check& each) { return each.after > each.before; };
    if (check.inferred) {
      double of_ttft = 1;
      for (const Check& other : checks_) {
        const bool is_evidence = other.metric == "ttft" || (other.metric == kUnqueued && check.metric != "queue");
        if (is_evidence && other.large && rose(other) == rose(check)) of_ttft = std::min(of_ttft, other.p_value);
      }
      check.p_value = std::clamp(check.p_value, of_ttft, 1.0);
    }
    if (!check.large || check.p_value > kFalseAlarms) return;
    check.direction = rose(check) == (check.unit == Unit::score) ? Direction::better : Direction::worse;
  }

  const RunPair& runs_;
  const run::Summary& before_;
  const run::Summary& after_;
  double usual_ttft_ = 0;                                        // the lower median
  std::unordered_map<const Record*, run::SegmentTimes> splits_;  // of the successes
  struct {
    double body = 0;
    double tail = 0;
  } queue_drift_;
  std::vector<Check> checks_;
};

}  // namespace

bool RunPair::same_load() const { return is_same_load(before.run.phases[before.phase], after.run.phases[after.phase]); }

bool RunPair::same_scorer() const {
  return before.run.scorer == after.run.scorer || before.run.scorer.empty() || after.run.scorer.empty();
}

RunPair pair_runs(const run::Run& before, const run::Run& after) {
  const auto [first, second] = phases_to_compare(before, after);
  RunPair runs{.before = {before, first, run::records_of(before, first)},
               .after = {after, second, run::records_of(after, second)}};
  pair_up(runs);
  runs.same_arrivals = have_same_arrivals(runs);
  runs.same_delivery =
      before.endpoint.streamed == after.endpoint.streamed && arrive_alike(runs.before.records, runs.after.records);
  return runs;
}

std::string_view name(Direction direction) {
  constexpr std::array<std::string_view, 3> kNames = {"same", "better", "worse"};
  return kNames[static_cast<size_t>(direction)];
}

std::optional<double> Check::relative() const { return before > 0 ? std::optional(after / before - 1) : std::nullopt; }

std::string Check::format(double value) const {
  if (unit == Unit::ms) return run::format_ms(value);
  return unit == Unit::share ? run::format_share(value) : run::format_number(value);
}

std::string Check::text() const {
  const std::string figure = unit == Unit::ms ? fmt::format("{}.{}", metric, statistic)
                             : over_ms
                                 ? fmt::format("the share of requests with {} over {}", metric, run::format_ms(over_ms))
                             : unit == Unit::share ? "the error rate"
                             : unit == Unit::money ? "the cost per request"
                             : !tag                ? metric
                             : tag->empty()        ? "quality without a tag"
                                                   : "quality in " + *tag;
  if (before == after) return fmt::format("{} stayed at {}", figure, format(before));
  const bool has_ratio = unit != Unit::share && relative() && *relative() < 100;
  return fmt::format("{} {}{} from {} to {}", figure, after > before ? "rose" : "fell",
                     has_ratio ? fmt::format(" {},", run::format_share(std::abs(*relative()))) : "", format(before),
                     format(after));
}

std::vector<Check> make_checks(const RunPair& runs, const run::Summary& before, const run::Summary& after) {
  return Checker(runs, before, after).run();
}

}  // namespace miser::reassess
