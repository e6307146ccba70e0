#include "loop/measure/traffic.h"

#include <algorithm>
#include <cmath>
#include <memory>

#include "core/api/request.h"
#include "core/base/words.h"
#include "core/run/timing.h"
#include "core/run/units.h"
#include "loop/measure/schedule.h"
#include "loop/measure/spending.h"

namespace miser::measure {
namespace {

// The clients of a closed loop join one by one, since one thread cannot send for all of them at the same moment.
constexpr double kJoinEveryMs = 0.5;
// Without it, a closed loop would hammer an endpoint that fails at once.
constexpr double kPauseAfterFailureMs = 100;

class Traffic {
 public:
  Traffic(Recorder& recorder, const Workload& workload, const Load& load, int number, const KeepSending& keep_sending)
      : recorder_(recorder),
        workload_(workload),
        load_(load),
        keep_sending_(keep_sending),
        stream_{.number = number},
        seed_(workload.options().seed + workload.options().skip),
        for_verdict_(requests_for_verdict(load, workload)),
        requests_(std::max(load.requests.value_or(kMaxRequests), for_verdict_)) {
    if (load.kind == Load::Kind::open) arrivals_ = arrival_times(load, seed_, requests_);
  }

  run::Phase* send() {
    start_ = recorder_.begin(phase(), load_.requests ? std::optional(requests_) : std::nullopt, load_.duration);
    if (closed()) {
      for (int i = 0; i < load_.concurrency; ++i) plan_conversation(start_ + i * kJoinEveryMs);
    } else {
      plan_arrival();
    }
    return recorder_.end();
  }

 private:
  struct User {
    Conversation conversation;
    int index = 0;
    int64_t turns_left = 0;
  };
  using UserPointer = std::shared_ptr<User>;

  bool closed() const { return load_.kind == Load::Kind::closed; }

  // A miss must be clear even if every request that is still open is in time.
  bool awaits_verdict() const {
    if (!load_.until_judged || sent_ >= for_verdict_) return false;
    for (size_t i = 0; i < misses_.size(); ++i) {
      const double percentile = load_.until_judged->limits[i].percentile;
      if (run::is_clearly_over(misses_[i], static_cast<size_t>(sent_), percentile)) return false;
    }
    return true;
  }

  bool too_late(double planned) const {
    return load_.duration && planned >= start_ + *load_.duration && !awaits_verdict();
  }

  void end_if_all_sent() {
    if (sent_ >= load_.requests.value_or(kMaxRequests) && !awaits_verdict()) recorder_.end_sending();
  }

  // Counts misses as they come, since judging all records again would delay the time stamps of open replies.
  void count_misses(const run::Record& record) {
    if (!load_.until_judged || sent_ >= for_verdict_) return;
    const std::vector<run::Limit>& limits = load_.until_judged->limits;
    misses_.resize(limits.size());
    for (size_t i = 0; i < limits.size(); ++i) {
      if (limits[i].metric != run::Metric::itl && limits[i].missed_by(record)) ++misses_[i];
    }
  }

  run::Phase phase() const {
    if (closed()) return {.concurrency = load_.concurrency};
    if (load_.kind == Load::Kind::open) return {.rate = mean_rate(load_)};
    const double span = workload_.arrival_ms(requests_ - 1) * load_.time_scale;
    return {.rate = span > 0 ? std::optional(1000 * static_cast<double>(requests_ - 1) / span) : std::nullopt};
  }

  UserPointer next_user() {
    Conversation conversation = workload_.conversation(stream_, users_);
    const int turns = conversation.turns();
    return std::make_shared<User>(User{std::move(conversation), users_++, turns});
  }

  // A conversation takes one arrival for each of its turns, and starts at the first. Its prompt is made beforehand.
  void plan_arrival() {
    if (allotted_ == requests_) return;
    const bool replay = load_.kind == Load::Kind::replay;
    const double planned =
        start_ + (replay ? workload_.arrival_ms(users_) * load_.time_scale : arrivals_[static_cast<size_t>(allotted_)]);
    const UserPointer user = next_user();
    user->turns_left = std::min(user->turns_left, requests_ - allotted_);
    allotted_ += user->turns_left;
    recorder_.at(planned, [this, user, planned, turn = next_turn(*user, {})] {
      speak(user, turn, planned);
      recorder_.at(recorder_.now(), [this] { plan_arrival(); });  // lets the request leave first
    });
  }

  void plan_conversation(double planned) {
    if (too_late(planned)) return;
    recorder_.at(planned, [this, planned] {
      if (users_ == load_.conversations) return;
      const UserPointer user = next_user();
      speak(user, next_turn(*user, {}), planned);
    });
  }

  Turn next_turn(User& user, std::string_view reply) const {
    Turn turn = user.conversation.next(reply);
    --user.turns_left;
    turn.record.conversation = user.index;
    plan_cancel(load_, seed_, turn);
    return turn;
  }

  void speak(const UserPointer& user, const Turn& turn, double planned) {
    recorder_.send(turn, planned, [this, user](const Reply& reply) { hear(user, reply); });
    ++sent_;
    end_if_all_sent();
  }

  void hear(const UserPointer& user, const Reply& reply) {
    const run::Record& record = reply.record;
    if (keep_sending_ && !keep_sending_(record)) recorder_.end_sending();
    count_misses(record);
    end_if_all_sent();
    const double thought = think_time(load_, seed_, record.conversation, record.turn);
    const double planned = record.ended + std::max(thought, run::failed(record) ? kPauseAfterFailureMs : 0);
    if (user->turns_left == 0) {
      if (closed()) plan_conversation(planned);
    } else if (!too_late(planned)) {
      recorder_.at(planned, [this, user, planned, text = reply.text] { speak(user, next_turn(*user, text), planned); });
    }
  }

  Recorder& recorder_;
  const Workload& workload_;
  const Load& load_;
  const KeepSending& keep_sending_;
  Stream stream_;
  uint64_t seed_;
  int64_t for_verdict_;
  int64_t requests_;  // at most
  std::vector<double> arrivals_;
  double start_ = 0;
  int users_ = 0;
  int64_t allotted_ = 0;
  int64_t sent_ = 0;
  std::vector<size_t> misses_;  // by limit
};

using PhaseKind = run::Phase::Kind;

constexpr double kSeriesMs = 8000;
constexpr int kColdRequests = 3;
constexpr int kShortPromptTokens = 8;
constexpr int kShortReplyTokens = 16;
constexpr int kShortProbes = 8;
constexpr int kProbedLengths = 4;
constexpr int kLengthRounds = 2;
constexpr int kLeastLongPromptTokens = 256;  // less would not show a slope
constexpr int kAloneProbes = 6;
constexpr int kIdleProbes = 2;
constexpr int kRepeatedProbes = 3;
constexpr int kLongReplyTokens = 64;

enum ProbeNumber { kShortNumber, kLengthsNumber, kAloneNumber, kIdleNumber, kRepliesNumber, kAfterLoadNumber };

std::vector<Turn> first_turns(const Workload& workload, Stream stream, int count) {
  std::vector<Turn> turns;
  turns.reserve(static_cast<size_t>(count));
  for (int i = 0; i < count; ++i) turns.push_back(workload.conversation(stream, i).next());
  return turns;
}

std::vector<Turn> short_turns(const Workload& workload, int number, int count, int reply_tokens = kShortReplyTokens) {
  std::vector<Turn> turns;
  turns.reserve(static_cast<size_t>(count));
  for (int i = 0; i < count; ++i) {
    turns.push_back(workload.probe({PhaseKind::probe, number}, i, kShortPromptTokens, reply_tokens));
  }
  return turns;
}

// The longest goes first, so that even a series that is cut short spans the workload.
std::vector<Turn> length_turns(const Workload& workload, std::optional<int> context) {
  int longest = std::max(kLeastLongPromptTokens, sample_workload(workload).long_prompt_tokens);
  if (context) longest = std::min(longest, *context * 3 / 4);
  std::vector<Turn> turns;
  for (int i = 0; i < kProbedLengths * kLengthRounds; ++i) {
    const int tokens = std::max(kShortPromptTokens, longest >> (i % kProbedLengths));
    turns.push_back(workload.probe({PhaseKind::probe, kLengthsNumber}, i, tokens, 2));
  }
  return turns;
}

constexpr size_t kFewestForGrowth = 9;
constexpr double kEasySlowdown = 1.3;

double three_digits(double rate) {
  return base::parse_number<double>(fmt::format("{:.3g}", std::clamp(rate, kMinRate, kMaxRate))).value_or(rate);
}

using Latencies = std::span<const run::Point>;  // against the planned time, in its order

double percentile_of(Latencies latencies, double p) {
  std::vector<double> values;
  for (const run::Point& point : latencies) values.push_back(point.y);
  return run::percentile(std::move(values), p).value_or(0);
}

// Each third is slower than the one before, and even the fastest of the last are slower than a typical early one.
bool rises(Latencies all) {
  const size_t third = all.size() / 3;
  const double least = kLeastGrowth * (all.back().x - all.front().x) / 3;
  const double early = percentile_of(all.first(third), 50);
  const double middle = percentile_of(all.subspan(third, third), 50);
  return middle > early && percentile_of(all.last(third), 50) > middle + least &&
         percentile_of(all.last(third), 10) > early + 2 * least;
}

// Random arrivals can hide a rising latency, but an overload still ends in a backlog. That is either one that never
// clears in the last third, or one larger than chance, which moves a queue by about the square root of the number of
// requests.
bool leaves_backlog(Latencies all) {
  const double span = all.back().x - all.front().x;
  const double early = percentile_of(all.first(std::max<size_t>(3, all.size() / 10)), 50);
  const double backlog = percentile_of(all.last(std::max<size_t>(3, all.size() / 20)), 50) - early;
  const bool stayed = percentile_of(all.last(all.size() / 3), 5) - early > kLeastGrowth / 2 * span;
  const double chance = 0.8 * span / std::sqrt(static_cast<double>(all.size()));
  return backlog > kLeastGrowth * span && (backlog > chance || (stayed && backlog > 2 * kLeastGrowth * span));
}

// Ends a step once it has twice the misses that all its requests together are allowed.
KeepSending stop_when_hopeless(const run::Slo& slo, int64_t requests) {
  const auto most = [requests](double share) { return std::max(3.0, 2 * share * static_cast<double>(requests)); };
  return [&slo, most, misses = std::vector<int>(slo.limits.size()), errors = 0](const run::Record& record) mutable {
    bool hopeful = !run::failed(record) || ++errors <= most(slo.errors);
    for (size_t i = 0; i < misses.size(); ++i) {
      const run::Limit& limit = slo.limits[i];
      // The limit on gaps applies to those of all requests together, so more single requests may miss it.
      const double share = std::max(1 - limit.percentile / 100, limit.metric == run::Metric::itl ? 0.25 : 0);
      if (limit.missed_by(record) && ++misses[i] > most(share)) hopeful = false;
    }
    return hopeful;
  };
}

// Unless the user sized it: 100 requests or a minute, but at least 10 s, 20 requests and five conversations end to end.
Load step_of(Load load, double rate, double conversation_ms) {
  load.kind = Load::Kind::open;
  load.rate = rate;
  if (load.requests) return load;
  const double ms = load.duration.value_or(
      std::max({std::min(100'000 / rate, kDefaultDurationMs), 10'000.0, 20'000 / rate, 5 * conversation_ms}));
  load.requests = std::clamp<int64_t>(std::llround(rate * ms / 1000), 1, kMaxRequests / 20);
  load.duration = 1000 * static_cast<double>(*load.requests) / rate;
  return load;
}

std::string outcome_of(const run::Phase& phase, const run::Verdict& verdict) {
  if (phase.unsustained && verdict.met.value_or(false))
    return "Within the target so far, but the queue was still growing.";
  return verdict.sentence();
}

int best_phase(std::span<const TestedRate> tested, int first_phase) {
  const auto best = std::ranges::max_element(tested, {}, [](const TestedRate& t) { return t.met ? t.rate : -t.rate; });
  return first_phase + static_cast<int>(best - tested.begin());
}

}  // namespace

run::Phase* send_load(Recorder& recorder, const Workload& workload, const Load& load, int number,
                      const KeepSending& keep_sending) {
  return Traffic(recorder, workload, load, number, keep_sending).send();
}

Series cold_series(const Plan& plan, const Workload& workload) {
  return {{.kind = PhaseKind::cold},
          first_turns(workload, {PhaseKind::cold}, plan.cold_requests.value_or(kColdRequests)),
          static_cast<size_t>(plan.cold_requests.value_or(1))};
}

Series calibration_series(const Workload& workload) {
  Series series{{PhaseKind::probe, "calibration"}};
  for (Call& call : workload.calibration_calls()) {
    const auto tokens = static_cast<int>(call.prompt_bytes() / api::kBytesPerToken);
    series.turns.push_back({.call = std::move(call), .prompt_tokens = tokens});
  }
  return series;
}

std::vector<Series> probe_series(const Workload& workload, std::optional<int> context, bool whole_replies) {
  std::vector<Series> all = {
      {{PhaseKind::probe, "short"}, short_turns(workload, kShortNumber, kShortProbes), 3},
      {{PhaseKind::probe, "lengths"}, length_turns(workload, context), kProbedLengths},
  };
  if (whole_replies) {
    all.push_back(
        {{PhaseKind::probe, "replies"}, short_turns(workload, kRepliesNumber, kRepeatedProbes, kLongReplyTokens)});
  }
  all.push_back(
      {{PhaseKind::probe, "alone"}, first_turns(workload, {PhaseKind::probe, kAloneNumber}, kAloneProbes), 2});
  return all;
}

Series after_load_series(const Workload& workload) {
  return {{PhaseKind::probe, "after_load"}, short_turns(workload, kAfterLoadNumber, kRepeatedProbes), kRepeatedProbes};
}

Series idle_series(const Plan& plan, const Workload& workload) {
  const int count = plan.idle_ms > 0 ? kIdleProbes : 0;
  return {{PhaseKind::probe, "after_idle"}, short_turns(workload, kIdleNumber, count), 1, plan.idle_ms};
}

void send_series(Recorder& recorder, const Series& series) {
  const double start = recorder.begin(series.phase, std::ssize(series.turns));
  for (size_t i = 0; i < series.turns.size() && (i < series.fewest || recorder.now() - start < kSeriesMs); ++i) {
    if (series.pause_ms > 0) recorder.pause(series.pause_ms);
    Turn turn = series.turns[i];
    turn.record.conversation = static_cast<int>(i);
    recorder.ask(turn);
  }
  recorder.end();
}

std::optional<double> next_rate(std::span<const TestedRate> tested) {
  const TestedRate* highest_met = nullptr;
  for (const TestedRate& trial : tested) {
    if (trial.met && (highest_met == nullptr || trial.rate > highest_met->rate)) highest_met = &trial;
  }
  const double low = highest_met != nullptr ? highest_met->rate : 0;
  std::optional<double> high;
  for (const TestedRate& trial : tested) {
    if (!trial.met && trial.rate > low) high = std::min(trial.rate, high.value_or(trial.rate));
  }
  if (!high) {
    if (highest_met == nullptr || low >= kMaxRate) return std::nullopt;
    return three_digits(low * (highest_met->easy ? 4 : 2));
  }
  if (highest_met == nullptr) {
    return *high * 7 > tested.front().rate && *high > kMinRate ? std::optional(three_digits(*high / 2)) : std::nullopt;
  }
  return *high > low * kSweepResolution ? std::optional(three_digits(std::sqrt(low * *high))) : std::nullopt;
}

bool queue_is_growing(const run::Records& records) {
  // A server that admits every request has no queue but decodes more slowly, which shows in the time of a reply of
  // fixed length.
  std::vector<double> lengths;
  for (const run::Record* record : records) {
    if (run::succeeded(*record)) lengths.push_back(record->tokens.output.value_or(0));
  }
  const double length = run::mean(lengths).value_or(0);
  std::vector<run::Point> firsts;
  std::vector<run::Point> wholes;
  for (const run::Record* record : records) {
    const run::Ms first = run::ttft(*record);
    if (!run::succeeded(*record) || !first) continue;
    firsts.push_back({record->planned, *first});
    wholes.push_back({record->planned, *first + run::tpot(*record).value_or(0) * length});
  }
  return firsts.size() >= kFewestForGrowth && (rises(firsts) || leaves_backlog(firsts) || rises(wholes));
}

void sweep(Recorder& recorder, const Workload& workload, const Plan& plan, double request_ms, const Watcher& watcher) {
  MISER_CHECK(plan.slo.has_value());
  const run::Slo slo = plan.slo.value_or(run::Slo());
  const std::vector<double>& given = plan.load.sweep_rates;
  const double first_rate = given.empty() ? three_digits(1000 / request_ms) : given.front();
  const double turns = sample_workload(workload).turns;
  const double conversation_ms = turns * 1000 / first_rate + (turns - 1) * plan.load.think_ms;
  run::Run& run = recorder.run();
  const auto first_phase = static_cast<int>(run.phases.size());

  std::vector<TestedRate> tested;
  for (std::optional<double> rate = first_rate; rate;) {
    if (tested.size() == given.size() + kMaxSweepSteps) {
      watcher.note(fmt::format("the sweep ends after {} steps, before it has found the limit", tested.size()));
      break;
    }
    recorder.await_idle_server();
    const Load step = step_of(plan.load, *rate, conversation_ms);
    const auto number = static_cast<int>(tested.size());
    const int64_t most = std::max(step.requests.value_or(0), requests_for_verdict(step, workload));
    run::Phase* phase = send_load(recorder, workload, step, number, stop_when_hopeless(slo, most));
    if (phase == nullptr) break;

    const run::Records records = run::records_of(run, first_phase + number);
    const run::Verdict verdict = run::judge(records, slo);
    const run::Ms total = run::median(run::sample_of(run::Metric::total, records).values());
    phase->unsustained = recorder.stopped() || queue_is_growing(records);
    if (recorder.stopped()) break;
    tested.push_back({.rate = *rate,
                      .met = run::judge(records, slo.tentatively()).met.value_or(false) && !phase->unsustained,
                      .easy = total && *total < request_ms * kEasySlowdown});
    watcher.note(fmt::format("step {}, {} requests at {} a second: {}", tested.size(), records.size(),
                             run::format_number(*rate), outcome_of(*phase, verdict)));
    rate = tested.size() < given.size() ? given[tested.size()] : next_rate(tested);
  }
  if (first_phase < std::ssize(run.phases)) run.main_phase = best_phase(tested, first_phase);
}

}  // namespace miser::measure
