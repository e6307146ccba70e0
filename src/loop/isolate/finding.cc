#include "loop/isolate/finding.h"

#include <algorithm>

#include "core/run/usage.h"

namespace miser::isolate {
namespace {

// Beyond this many gaps between chunks, only a sample of the requests is used.
constexpr size_t kMostGaps = 200'000;

}  // namespace

Breakdown Attribution::whole(const run::Record& record) const {
  Breakdown parts = waits.of(record);
  for (const Breakdown& gap : step_times.gaps(record)) parts.add(gap);
  return parts;
}

Breakdown Attribution::seen_by(run::Metric metric, const run::Record& record) const {
  Breakdown parts = whole(record);
  if (metric == run::Metric::itl) return parts;
  double delaying = 0;
  if (metric == run::Metric::ttft) delaying = waits.of(record)[Activity::buffering];
  if (metric == run::Metric::ttfa) delaying = until_answer(record)[Activity::buffering];
  parts[Activity::decode] += std::exchange(parts[Activity::buffering], delaying) - delaying;
  parts[Activity::fixed_delay] += std::max(run::total(record) - parts.total(), 0.0);
  return parts;
}

Breakdown Attribution::until_answer(const run::Record& record) const {
  Breakdown parts = waits.of(record);
  if (record.chunks.empty() || record.first_answer == record.chunks.front().at) return parts;
  const std::vector<Breakdown> gaps = step_times.gaps(record);
  for (size_t i = 0; i < gaps.size(); ++i) {
    if (!record.first_answer || record.chunks[i].at < *record.first_answer) parts.add(gaps[i]);
  }
  // The tokens before the answer had to be decoded whether or not a buffer held them. Only the buffering of the last
  // burst delays the answer.
  const double burst = step_times.buffer().value_or(1) * step_times.step(1).value_or(parts.total());
  const double decoded = std::max(parts[Activity::buffering] - burst, 0.0);
  parts[Activity::buffering] -= decoded;
  parts[Activity::reasoning] += decoded;
  return parts;
}

LimitBudget::LimitBudget(const Attribution& attribution, const run::Records& records, const run::Limit& limit)
    : limit_(limit) {
  size_t gaps = 0;
  for (const run::Record* record : records) gaps += record->chunks.size();
  const size_t stride = limit.metric == run::Metric::itl ? gaps / kMostGaps + 1 : 1;
  for (size_t i = 0; i < records.size(); i += stride) add_values(attribution, *records[i]);
  std::vector<double> totals;
  totals.reserve(values_.size());
  for (const Value& value : values_) totals.push_back(rank_of(value));
  figure_ = run::percentile(std::move(totals), limit_.percentile).value_or(0);
  share_out();
}

void LimitBudget::add_values(const Attribution& attribution, const run::Record& record) {
  using enum run::Metric;
  const run::Metric metric = limit_.metric;
  if (!run::succeeded(record) && (run::failed(record) || !limit_.missed_by(record))) return;
  if (metric == ttft) return values_.push_back({&record, 0, attribution.waits.of(record)});
  if (metric == total) return values_.push_back({&record, 0, attribution.seen_by(total, record)});
  if (metric == ttfa) {
    return values_.push_back({.record = &record,
                              .parts = attribution.until_answer(record),
                              .unanswered = run::succeeded(record) && !record.first_answer && !record.chunks.empty()});
  }

  Breakdown parts;
  const std::vector<Breakdown> gaps = attribution.step_times.gaps(record);
  for (size_t i = 0; i < gaps.size(); ++i) {
    if (metric == itl) values_.push_back({&record, i + 1, gaps[i]});
    parts.add(gaps[i]);
  }
  if (metric == itl) return;
  parts.move(Activity::buffering, Activity::decode);
  if (const run::Ms each = run::tpot(record); each && parts.total() > 0) {
    values_.emplace_back(Value{&record}).parts.add(parts, *each / parts.total());
  }
}

void LimitBudget::share_out() {
  double weights = 0;
  double sum = 0;
  Breakdown fractions;
  for (Value& value : values_) {
    const double ms = value.parts.total();
    const double rank = rank_of(value);
    value.slow = ms > 0 && (missed() ? rank > limit_.ms : rank >= figure_);
    if (!value.slow) continue;
    // The target ignores values beyond its percentile, so each of those is capped at the percentile.
    const double weight = missed() ? std::min(rank, figure_) - limit_.ms : 1;
    ++slow_count_;
    sum += ms;
    weights += weight;
    fractions.add(value.parts, weight / ms);

    Breakdown charged = value.parts;
    if (value.unanswered) (charged = {})[Activity::reasoning] = ms;
    if (charged[Activity::prefill] > limit_.ms) charged.move(Activity::behind_prefill, Activity::prefill);
    if (charged.of(Cause::decode) > limit_.ms) charged.move(Activity::behind_decode, Activity::decode);
    for (size_t i = 0; i < shares_.size(); ++i) shares_[i] += charged.of(static_cast<Cause>(i)) * weight / ms;
  }
  if (slow_count_ == 0) return;
  slow_.add(fractions, sum / static_cast<double>(slow_count_) / weights);
  for (double& share : shares_) share /= weights;
}

run::Records LimitBudget::slow_records() const {
  run::Records records;
  for (const Value& value : values_) {
    if (value.slow && (records.empty() || records.back() != value.record)) records.push_back(value.record);
  }
  return records;
}

size_t LimitBudget::given_up() const {
  const auto cancelled = std::ranges::count(slow_records(), run::Outcome::cancelled, &run::Record::outcome);
  const double forgiven = (1 - limit_.percentile / 100) * static_cast<double>(values_.size());
  return static_cast<double>(cancelled) > forgiven ? static_cast<size_t>(cancelled) : 0;
}

run::Records LimitBudget::unanswered_records() const {
  run::Records records;
  for (const Value& value : values_) {
    if (value.unanswered) records.push_back(value.record);
  }
  return records;
}

std::optional<PromptTokens> mean_prompt_tokens(const run::Records& records) {
  PromptTokens split;
  const auto count = static_cast<double>(records.size());
  for (const run::Record* record : records) {
    const run::PromptShape& bytes = record->prompt;
    const double tokens = prompt_tokens(*record) / count;
    const auto part = [&](int64_t size) {
      return tokens * static_cast<double>(size) / static_cast<double>(std::max<int64_t>(bytes.total(), 1));
    };
    split.system += part(bytes.system);
    split.history += part(bytes.history);
    split.documents += part(bytes.documents);
    split.tools += part(bytes.tools);
    split.question += bytes.total() > 0 ? part(bytes.question) : tokens;
    split.repeated += repeated_tokens(*record) / count;
    if (record->tokens.cached) split.cached = split.cached.value_or(0) + *record->tokens.cached / count;
  }
  return split.total() > 0 ? std::optional(split) : std::nullopt;
}

double most_open(const Finding& finding) {
  int most = 0;
  for (const run::Record* record : finding.records) {
    most = std::max(most, finding.attribution.occupancy.open_at(record->sent));
  }
  return most;
}

bool short_of_kv_memory(const Finding& finding) {
  const run::TimeWindow span = run::window_around(finding.records);
  return run::highest_sample(finding.run(), "kv_usage", span) >= 0.95 ||
         run::counter_rise(finding.run(), "preemptions", span) > 0;
}

std::vector<run::Stage> mean_stages(const run::Records& records) {
  std::map<std::string, double> means;
  for (const run::Record* record : records) {
    for (const run::Stage& stage : record->server.stages) {
      if (run::is_own(stage)) means[stage.name] += stage.ms / static_cast<double>(records.size());
    }
  }
  std::vector<run::Stage> stages;
  stages.reserve(means.size());
  for (const auto& [stage, ms] : means) stages.push_back({stage, ms});
  std::ranges::stable_sort(stages, std::greater(), &run::Stage::ms);
  return stages;
}

bool stages_overlap(const run::Records& records) {
  const auto overlap = [](const run::Record* record) { return run::own_stages(*record).overlap; };
  return 2 * std::ranges::count_if(records, overlap) > std::ssize(records);
}

double loaded_step(const Finding& finding) {
  const Attribution& attribution = finding.attribution;
  std::vector<double> steps;
  for (const run::Record* record : finding.budget->slow_records()) {
    const int streams = attribution.occupancy.streams_at((first_of(*record) + record->ended) / 2);
    steps.push_back(attribution.step_times.step(streams).value_or(0));
  }
  return run::median(std::move(steps)).value_or(0);
}

double explained_stalls(const Finding& finding) {
  const Attribution& attribution = finding.attribution;
  double stalled = 0;
  double explained = 0;
  for (const run::Record* record : finding.budget->slow_records()) {
    const std::vector<Breakdown> gaps = attribution.step_times.gaps(*record);
    for (size_t i = 0; i < gaps.size(); ++i) {
      stalled += gaps[i][Activity::stall];
      const bool prompt_open = attribution.occupancy.waiting_within(record->chunks[i].at, record->chunks[i + 1].at) > 0;
      explained += prompt_open ? gaps[i][Activity::stall] : 0;
    }
  }
  return stalled > 0 ? explained / stalled : 0;
}

bool rate_limited(const run::Record& record, const run::Endpoint& endpoint) {
  // miser and TGI also answer 429 when they are full, and OpenAI when an account has no credit.
  constexpr std::array<std::string_view, 7> kOtherRefusals = {
      "queue_full",       "queue_delay", "deadline_unreachable", "target_unreachable",
      "memory_exhausted", "overloaded",  "insufficient_quota"};
  return run::failed(record) && record.status == 429 && endpoint.server != "tgi" &&
         std::ranges::count(kOtherRefusals, record.error_code) == 0;
}

std::vector<run::Records> failures_by_kind(const run::Records& records) {
  std::vector<run::Records> kinds(run::kOutcomes.size());
  for (const run::Record* record : records) {
    if (run::failed(*record)) kinds[static_cast<size_t>(record->outcome)].push_back(record);
  }
  std::erase_if(kinds, [](const run::Records& kind) { return kind.empty(); });
  std::ranges::stable_sort(kinds, std::greater(), [](const run::Records& kind) { return kind.size(); });
  return kinds;
}

}  // namespace miser::isolate
