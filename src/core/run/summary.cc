#include "core/run/summary.h"

#include <algorithm>

#include "core/run/readings.h"
#include "core/run/warnings.h"

namespace miser::run {
namespace {

// Stage names can hold ids, and then no two are alike.
constexpr size_t kMostStages = 32;

template <class Value>
Spread spread_of(const Records& records, Value value) {
  Sample sample;
  for (const Record* record : records) sample.add(value(*record));
  return describe(sample);
}

template <class Condition>
Records records_where(const Run& run, Condition condition) {
  Records records;
  for (const Record& record : run.requests) {
    if (condition(record)) records.push_back(&record);
  }
  return records;
}

void count_outcomes(const Records& records, Summary& summary) {
  summary.requests = static_cast<int>(records.size());
  for (const Record* record : records) {
    summary.successes += succeeded(*record) ? 1 : 0;
    summary.cancelled += record->outcome == Outcome::cancelled ? 1 : 0;
    summary.interrupted += record->outcome == Outcome::interrupted ? 1 : 0;
    if (!failed(*record)) continue;
    ++summary.errors;
    auto& kinds = summary.errors_by_kind;
    const auto kind = std::ranges::find(kinds, record->outcome, &ErrorCount::kind);
    ++(kind == kinds.end() ? kinds.emplace_back(ErrorCount{record->outcome, 0, record->error}) : *kind).count;
  }
  std::ranges::stable_sort(summary.errors_by_kind, std::greater(), &ErrorCount::count);
  const int finished = summary.successes + summary.errors;
  if (finished > 0) summary.error_rate = static_cast<double>(summary.errors) / finished;
}

// Returns how many requests had impossible server times.
int add_segments(const Run& run, const Records& successes, Summary& summary) {
  const Splitter splitter(run);
  std::array<Sample, kSegments.size()> samples;
  std::array<std::array<int, 4>, kSegments.size()> sources = {};
  int impossible = 0;
  for (const Record* record : successes) {
    const Split split = splitter.split(*record);
    impossible += split.impossible ? 1 : 0;
    for (size_t i = 0; i < kSegments.size(); ++i) {
      samples[i].add(split.ms[i]);
      if (split.ms[i]) ++sources[i][static_cast<size_t>(split.sources[i])];
    }
  }
  for (size_t i = 0; i < kSegments.size(); ++i) {
    const auto commonest = std::ranges::max_element(sources[i]) - sources[i].begin();
    summary.segments[i] = {describe(samples[i]), static_cast<Source>(commonest)};
  }
  return impossible;
}

std::vector<StageSummary> stages_of(const Records& successes) {
  std::vector<std::pair<std::string, Sample>> samples;
  for (const Record* record : successes) {
    for (const Stage& stage : record->server.stages) {
      auto sample = std::ranges::find_if(samples, [&](const auto& each) { return each.first == stage.name; });
      if (sample == samples.end() && samples.size() < kMostStages) sample = samples.insert(sample, {stage.name, {}});
      if (sample != samples.end()) sample->second.add(stage.ms);
    }
  }
  std::vector<StageSummary> stages;
  stages.reserve(samples.size());
  for (const auto& [stage, sample] : samples) stages.push_back({stage, *describe(sample)});
  return stages;
}

void add_network(const Run& run, Summary& summary) {
  const Records all = records_where(run, [](const Record&) { return true; });
  summary.dns = spread_of(all, [](const Record& record) { return record.connection.dns; });
  summary.connect = spread_of(all, [](const Record& record) { return record.connection.connect; });
  summary.tls = spread_of(all, [](const Record& record) { return record.connection.tls; });
  Sample trips;
  for (const double trip : run.endpoint.round_trips_ms) trips.add(trip);
  summary.round_trip = describe(trips);
}

struct Tally {
  std::optional<int64_t> sum;
  std::optional<double> mean;
};

Tally tally(const Records& records, std::optional<int> Tokens::* field) {
  int64_t sum = 0;
  double count = 0;
  for (const Record* record : records) {
    sum += (record->tokens.*field).value_or(0);
    count += record->tokens.*field ? 1 : 0;
  }
  return count == 0 ? Tally{} : Tally{sum, static_cast<double>(sum) / count};
}

void add_tokens(const Run& run, const Records& successes, Summary& summary) {
  const Tally prompt = tally(successes, &Tokens::prompt);
  const Tally output = tally(successes, &Tokens::output);
  summary.prompt_tokens = prompt.sum;
  summary.output_tokens = output.sum;
  summary.reasoning_tokens = tally(successes, &Tokens::reasoning).sum;
  summary.tokens_estimated = std::ranges::any_of(successes, [](const Record* each) { return each->tokens.estimated; });
  summary.prompt_length = {tally(successes, &Tokens::planned_prompt).mean, prompt.mean};
  summary.output_length = {tally(successes, &Tokens::planned_output).mean, output.mean};

  // Some servers leave the count out when it is 0, so it is a share of all the prompts.
  const auto cached = tally(successes, &Tokens::cached).sum;
  const auto hits = counter_rise(run, "cache_hits", span_of(successes));
  const auto queries = counter_rise(run, "cache_queries", span_of(successes));
  if (cached && prompt.sum > 0) {
    summary.cached_share = std::min(1.0, static_cast<double>(*cached) / static_cast<double>(*prompt.sum));
  } else if (hits && queries > 0.0) {
    summary.cached_share = std::min(1.0, *hits / *queries);
  }
}

std::optional<ColdSummary> cold_of(const Run& run) {
  const Records cold =
      records_where(run, [&](const Record& record) { return run.phases[record.phase].kind == Phase::Kind::cold; });
  if (cold.empty()) return std::nullopt;
  return ColdSummary{.requests = static_cast<int>(cold.size()),
                     .first_ttft = succeeded(*cold.front()) ? ttft(*cold.front()) : std::nullopt,
                     .ttft = describe(sample_of(Metric::ttft, cold)),
                     .total = describe(sample_of(Metric::total, cold))};
}

Step step_of(const Run& run, int phase, const std::optional<Slo>& slo) {
  const Records records = records_of(run, phase);
  return {.phase = phase,
          .rate = run.phases[phase].rate,
          .concurrency = run.phases[phase].concurrency,
          .requests = static_cast<int>(records.size()),
          .errors = static_cast<int>(std::ranges::count_if(records, [](const Record* each) { return failed(*each); })),
          .ttft = describe(sample_of(Metric::ttft, records)),
          .itl = describe(sample_of(Metric::itl, records)),
          .total = describe(sample_of(Metric::total, records)),
          .throughput = throughput_of(run.phases[phase], records, slo),
          .met = !slo                            ? std::nullopt
                 : run.phases[phase].unsustained ? false
                                                 : judge(records, *slo).met};
}

void add_sweep(const Run& run, const std::optional<Slo>& slo, Summary& summary) {
  if (std::ranges::count(run.phases, Phase::Kind::load, &Phase::kind) < 2) return;
  for (int phase = 0; phase < std::ssize(run.phases); ++phase) {
    if (run.phases[phase].kind != Phase::Kind::load) continue;
    const Step& step = summary.sweep.emplace_back(step_of(run, phase, slo));
    if (step.met == true) summary.max_rate = std::max(summary.max_rate, step.rate);
  }
  std::ranges::stable_sort(summary.sweep, {}, [](const Step& step) { return std::pair(step.rate, step.concurrency); });
}

}  // namespace

Summary summarize(const Run& run, int phase, const std::optional<Slo>& slo) {
  Summary summary{.phase = phase};
  const Records records = records_of(run, phase);
  const Records successes =
      records_where(run, [&](const Record& record) { return record.phase == phase && succeeded(record); });
  count_outcomes(records, summary);
  for (const Metric metric : kMetrics)
    summary.metrics[static_cast<size_t>(metric)] = describe(sample_of(metric, records));
  const int impossible = add_segments(run, successes, summary);
  summary.stages = stages_of(successes);
  add_network(run, summary);
  summary.lag = spread_of(records, lag);
  add_tokens(run, successes, summary);

  if (!records.empty()) summary.throughput = throughput_of(run.phases[phase], records, slo);
  summary.cost = cost_of(records, run.prices);
  summary.accuracy = accuracy_of(records);
  summary.server_memory_bytes = highest_reading(run, "memory_bytes", span_of(records));
  summary.kv_usage = highest_reading(run, "kv_usage", span_of(records));

  summary.cold = cold_of(run);
  add_sweep(run, slo, summary);
  if (slo) summary.target = judge(records, *slo);
  summary.warnings = warnings_about(summary, run, records, impossible);
  return summary;
}

Summary summarize(const Run& run) { return summarize(run, run.main_phase, slo_of(run)); }

}  // namespace miser::run
