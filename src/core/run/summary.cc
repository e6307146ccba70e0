#include "core/run/summary.h"

#include <algorithm>
#include <cmath>
#include <string>
#include <vector>

#include "core/base/words.h"
#include "core/run/units.h"
#include "core/run/usage.h"

namespace miser::run {
namespace {

using Sentences = std::vector<std::string>;

template <class... Args>
void say(Sentences& sentences, fmt::format_string<Args...> sentence, Args&&... args) {
  sentences.push_back(fmt::format(sentence, std::forward<Args>(args)...));
}

// Names the lowest percentile that has no upper bound; the higher ones have none either.
void warn_of_small_sample(const Spread& spread, std::string_view values, Sentences& out) {
  if (!spread) return;
  for (const auto& [p, estimate] : {std::pair{50, spread->p50}, {95, spread->p95}, {99, spread->p99}}) {
    if (estimate.high) continue;
    const std::string_view which = p == 50 ? "any percentile" : p == 95 ? "p95 or p99" : "p99";
    if (spread->count < values_needed(p)) {
      say(out, "The sample is too small to bound {}: it has {} {}, and p{} needs {}.", which, spread->count, values, p,
          values_needed(p));
    } else {
      say(out, "The sample is too small to bound {}: the slowest of its {} {} came together, so they count as few.",
          which, spread->count, values);
    }
    return;
  }
}

void warn_of_target(const Verdict& verdict, Sentences& out) {
  for (const LimitVerdict& each : verdict.limits) {
    const Limit& limit = each.limit;
    if (each.too_few()) continue;
    if (!each.met) say(out, "No reply has a value for {}, so {} is not judged.", name(limit.metric), limit.text());
    if (!each.observed) continue;
    const auto& [value, low, high] = *each.observed;
    if (value <= limit.ms ? high && *high > limit.ms : low && *low <= limit.ms) {
      say(out, "The limit {} lies within the 95% interval of {}, so another run may give the other verdict.",
          limit.text(), limit.name());
    }
  }
}

void warn_of_load(const Summary& summary, const Run& run, Sentences& out) {
  if (!run.stopped.empty()) {
    const std::string_view reason = run.stopped == "max_cost" ? "it reached its cost limit"
                                    : run.stopped == "errors" ? "too many requests failed"
                                                              : "it was interrupted";
    say(out, "The run ended early because {}.", reason);
  }
  if (summary.interrupted > 0) {
    say(out, "{} open requests were cut off and are not in the percentiles, which may be too low.",
        summary.interrupted);
  }
  if (summary.errors > 0 && summary.successes > 0) {
    say(out, "{} of {} requests failed; the percentiles describe the others.", summary.errors, summary.requests);
  }
  const Spread& first = summary[Metric::ttft];
  if (summary.lag && first && summary.lag->p99.value > std::max(5.0, 0.05 * first->p99.value)) {
    say(out, "The client sent late, by {} at p99, and that is part of every latency.",
        format_ms(summary.lag->p99.value));
  }
  if (first && run.client_stall.value_or(0) > std::max(20.0, 0.1 * first->p99.value)) {
    say(out, "The client stalled for up to {}, so some times are too long.", format_ms(run.client_stall));
  }
  if (summary.successes > 0 && summary.throughput && !summary.throughput->steady) {
    say(out, "The run was too short to reach a steady state, so throughput includes its ramp-up and drain.");
  }
}

void warn_of_replies(const Summary& summary, const Records& records, Sentences& out) {
  int unanswered = 0;
  int hiding = 0;
  double tokens = 0;
  double chunks = 0;
  for (const Record* record : records) {
    if (!succeeded(*record) || record->chunks.empty()) continue;
    unanswered += record->first_answer ? 0 : 1;
    if (record->chunks.size() < 2 || !record->tokens.output) continue;
    hiding += hidden_tokens(*record) > 0 ? 1 : 0;
    tokens += *record->tokens.output - hidden_tokens(*record);
    chunks += static_cast<double>(record->chunks.size());
  }
  if (unanswered > 0) {
    say(out, "{} replies ended while still reasoning, or blank, and have no ttfa; --max-tokens allows longer ones.",
        unanswered);
  }
  if (hiding > 0) {
    say(out, "{} replies had reasoning that was not streamed: it is in ttft, and not in tpot or tokens a second.",
        hiding);
  }
  if (tokens > 1.5 * chunks) {
    say(out, "Chunks held {} tokens on average, so itl is the gap between chunks; tpot is the time per token.",
        format_number(tokens / chunks));
  }
  if (summary.tokens_estimated) say(out, "The server gave no usage, so token counts are estimates.");
  for (const auto& [what, lengths] :
       {std::pair{"Prompts", summary.prompt_length}, {"Replies", summary.output_length}}) {
    // A chat template adds a few dozen tokens to any prompt.
    const double allowed = 0.2 * lengths.planned.value_or(0) + (what[0] == 'P' ? 50 : 1);
    if (!lengths.planned || !lengths.actual || std::abs(*lengths.actual - *lengths.planned) <= allowed) continue;
    say(out, "{} had {} tokens on average, where {} were planned.", what, format_number(lengths.actual),
        format_number(lengths.planned));
  }
}

void warn_of_scores(const Accuracy& accuracy, const Run& run, Sentences& out) {
  if (accuracy.failed > 0) say(out, "{} scored requests failed, and count as wrong.", accuracy.failed);
  if (accuracy.cut_off > 0) {
    say(out, "{} of {} scored replies were cut off at their token limit.", accuracy.cut_off, accuracy.requests);
  }
  if (run.salted_prompts) {
    say(out,
        "The server takes no cache_salt, so each prompt began with six random words, which can change an answer; "
        "--salt off or `miser eval` sends them as they are.");
  }
}

// Warnings about a summary's figures, as sentences. `records` are its phase's, and `impossible` of them had server
// times longer than the client measured.
Sentences warnings_about(const Summary& summary, const Run& run, const Records& records, int impossible) {
  Sentences out;
  if (summary.successes == 0) say(out, "No request succeeded, so no latency was measured.");
  warn_of_load(summary, run, out);
  warn_of_small_sample(summary[Metric::ttft], "requests", out);
  warn_of_small_sample(summary[Metric::itl], "token gaps", out);
  if (summary.target && summary.successes > 0) warn_of_target(*summary.target, out);
  warn_of_replies(summary, records, out);
  if (summary.accuracy) warn_of_scores(*summary.accuracy, run, out);
  if (impossible > 0) {
    say(out, "For {} requests the server stated more time than the client saw; its times were cut to fit.", impossible);
  }
  if (!run.endpoint.streamed && summary.output_length.actual > 1.0 && !summary[Segment::decode].ms) {
    say(out, "Replies were not streamed and hardly differ in length, so prefill includes decode.");
  }
  return out;
}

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
    ErrorCount& of_kind =
        kind == kinds.end() ? kinds.emplace_back(ErrorCount{.kind = record->outcome, .example = record->error}) : *kind;
    ++of_kind.count;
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
    const SegmentTimes split = splitter.split(*record);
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
  const auto hits = counter_rise(run, "cache_hits", window_around(successes));
  const auto queries = counter_rise(run, "cache_queries", window_around(successes));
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

SweepStep step_of(const Run& run, int phase, const std::optional<Slo>& slo) {
  const Records records = records_of(run, phase);
  return {.phase = phase,
          .rate = run.phases[phase].rate,
          .concurrency = run.phases[phase].concurrency,
          .requests = static_cast<int>(records.size()),
          .errors = static_cast<int>(std::ranges::count_if(records, [](const Record* each) { return failed(*each); })),
          .ttft = describe(sample_of(Metric::ttft, records)),
          .ttfa = describe(sample_of(Metric::ttfa, records)),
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
    const SweepStep& step = summary.sweep.emplace_back(step_of(run, phase, slo));
    if (step.met == true) summary.max_rate = std::max(summary.max_rate, step.rate);
  }
  std::ranges::stable_sort(summary.sweep, {},
                           [](const SweepStep& step) { return std::pair(step.rate, step.concurrency); });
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
  summary.server_memory_bytes = highest_sample(run, "memory_bytes", window_around(records));
  summary.kv_usage = highest_sample(run, "kv_usage", window_around(records));

  summary.cold = cold_of(run);
  add_sweep(run, slo, summary);
  if (slo) summary.target = judge(records, *slo);
  summary.warnings = warnings_about(summary, run, records, impossible);
  return summary;
}

Summary summarize(const Run& run) { return summarize(run, run.main_phase, slo_of(run)); }

}  // namespace miser::run
