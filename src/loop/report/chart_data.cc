#include "loop/report/chart_data.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <numbers>
#include <numeric>
#include <set>
#include <span>

#include "core/run/summary_json.h"
#include "loop/isolate/finding.h"
#include "loop/report/cell.h"
#include "loop/report/plain_text.h"

namespace miser::report {
namespace {

using run::Metric;
using run::Segment;

// How far the scale goes past the first token before decode is cut off.
constexpr double kRoomForDecode = 1.5;

// A larger group's bars are the means of this many requests, spread evenly from its fastest to its slowest.
constexpr size_t kMostInAMean = 5000;

constexpr std::array<std::string_view, 11> kRows = {"client",  "network",    "application", "unknown",
                                                    "jitter",  "cold_start", "load",        "queue",
                                                    "prefill", "decode",     "batching"};

Waterfall::Group mean_group(std::string title, std::span<const run::Record* const> records,
                            const isolate::Attribution& attribution, const run::Summary& summary, Metric focus) {
  using isolate::Cause;
  isolate::Breakdown mean;
  const size_t count = std::min(records.size(), kMostInAMean);
  for (size_t i = 0; i < count; ++i) {
    const run::Record& record = *records[(2 * i + 1) * records.size() / (2 * count)];
    mean.add(attribution.seen_by(focus, record), 1 / static_cast<double>(count));
  }
  constexpr std::array<std::pair<Cause, Segment>, 7> kSegmentOf = {{{Cause::client, Segment::client},
                                                                    {Cause::network, Segment::network},
                                                                    {Cause::application, Segment::application},
                                                                    {Cause::cold_start, Segment::load},
                                                                    {Cause::queue, Segment::queue},
                                                                    {Cause::prefill, Segment::prefill},
                                                                    {Cause::decode, Segment::decode}}};
  Waterfall::Group group{std::move(title)};
  for (const Cause cause : {Cause::unknown, Cause::jitter, Cause::batching}) {
    group.bars[name(cause)] = {mean.of(cause), run::Source::inferred};
  }
  for (const auto& [cause, segment] : kSegmentOf) {
    const run::SegmentSummary& stated = summary[segment];
    const bool is_stated = stated.ms && stated.ms->max >= 0.9 * mean.of(cause);
    group.bars[name(cause)] = {mean.of(cause), is_stated ? stated.source : run::Source::inferred};
  }
  return group;
}

// Chooses the bars and the scale, once the groups are known.
Waterfall finished(Waterfall chart, bool streamed) {
  double longest = 0;
  double longest_wait = 0;
  for (const Waterfall::Group& group : chart.groups) {
    double sum = 0;
    for (const auto& [row, bar] : group.bars) sum += bar.ms.value_or(0);
    longest = std::max(longest, sum);
    longest_wait = std::max(longest_wait, sum - group["decode"].ms.value_or(0) - group["batching"].ms.value_or(0));
  }
  for (const std::string_view row : kRows) {
    // Every run has a little of these, which would only crowd the chart.
    const double least =
        row == "unknown" || row == "jitter" || row == "batching" || row == "cold_start" ? 0.01 * longest_wait : 0;
    const auto took_time = [&](const auto& group) { return group[row].ms > least; };
    if (std::ranges::any_of(chart.groups, took_time)) chart.rows.push_back(row);
  }
  Focus& focus = chart.focus;
  const bool about_the_wait = streamed && focus.metric == Metric::ttft && focus.allowed && longest_wait > 0;
  chart.span = about_the_wait ? std::min(longest, kRoomForDecode * longest_wait) : longest;
  // A target far beyond the requests would leave no room for them.
  if (focus.metric == Metric::itl || focus.metric == Metric::tpot || focus.allowed > 2 * chart.span) focus.allowed = {};
  chart.span = std::max(chart.span, focus.allowed.value_or(0));
  return chart;
}

using run::Metric;
using run::or_null;
using Indices = std::vector<size_t>;

constexpr int kCurveSteps = 80;
constexpr size_t kTimeBuckets = 300;
constexpr int kLoadBuckets = 12;
constexpr size_t kHoverTextWidth = 120;

// To the microsecond, which keeps the page small.
Json rounded(std::optional<double> value) { return value ? Json(std::round(*value * 1000) / 1000) : Json(); }

// Keeps `count` evenly spaced indices. They are jittered, or a periodic workload could show only one kind of request.
void keep_evenly(std::set<size_t>& kept, const Indices& from, size_t count) {
  count = std::min(count, from.size());
  for (size_t i = 0; i < count; ++i) {
    const size_t begin = i * from.size() / count;
    const size_t end = (i + 1) * from.size() / count;
    const double jitter = std::fmod(static_cast<double>(i) * std::numbers::phi, 1);
    kept.insert(from[begin + static_cast<size_t>(jitter * static_cast<double>(end - begin))]);
  }
}

template <class Value>
void keep_highest(std::set<size_t>& kept, const run::Run& run, size_t count, Value value_of) {
  std::vector<std::pair<run::Ms, size_t>> values;
  for (size_t i = 0; i < run.requests.size(); ++i) {
    if (run::succeeded(run.requests[i])) values.emplace_back(value_of(run.requests[i]), i);
  }
  const auto end = values.begin() + static_cast<ptrdiff_t>(std::min(count, values.size()));
  std::ranges::partial_sort(values, end, std::greater());
  for (auto value = values.begin(); value != end; ++value) kept.insert(value->second);
}

// Points that are evenly spaced on the chart's axis, on which p90, p99 and p99.9 are equally far apart.
Json curve_points(std::vector<double> values) {
  std::ranges::sort(values);
  const double last_nines = std::log10(static_cast<double>(std::max<size_t>(values.size(), 100)));
  Json points = Json::array();
  for (int step = 0; step <= kCurveSteps; ++step) {
    const double p = std::round(1e6 * (1 - std::pow(10, -std::min(last_nines, 4.0) * step / kCurveSteps))) / 1e4;
    points.push_back({p, rounded(run::percentile_of_sorted(values, p))});
  }
  return points;
}

Json estimate_data(double p, const run::Estimate& estimate) {
  return {{"p", p}, {"ms", rounded(estimate.value)}, {"low", rounded(estimate.low)}, {"high", rounded(estimate.high)}};
}

std::string_view mark_kind(const run::Record& record, const std::optional<run::Verdict>& target) {
  if (run::failed(record)) return "failed";
  if (!run::succeeded(record)) return "stopped";
  return target && !target->slo.admits(record) ? "missed" : "ok";
}

Json mark_data(const run::Run& run, size_t index, const run::Splitter& splitter, const run::Summary& summary,
               const Focus& focus) {
  const run::Record& record = run.requests[index];
  Json mark = {{"n", index + 1},
               {"phase", record.phase},
               {"kind", mark_kind(record, summary.target)},
               {"at", rounded(record.planned)},
               {"ttft", rounded(run::ttft(record))},
               {"total", rounded(run::total(record))},
               {"focus", rounded(run::value_of(focus.metric, record, focus.percentile))},
               {"read", rounded(run::prefill_tokens(record))},
               {"output", or_null(record.tokens.output)},
               {"tag", clipped(record.tag, kHoverTextWidth)},
               {"text", clipped(record.error.empty() ? record.excerpt : record.error, kHoverTextWidth)}};
  if (!run::succeeded(record)) {
    mark["outcome"] = name(record.outcome);
    return mark;
  }
  for (const run::Ms& ms : splitter.split(record).ms) mark["split"].push_back(rounded(ms));
  return mark;
}

// The most requests that were open at once, in equal stretches of time from 0 to `end`.
Json open_requests(const run::Run& run, double end) {
  std::vector<std::pair<double, int>> events;
  for (const run::Record& record : run.requests) events.insert(events.end(), {{record.sent, 1}, {record.ended, -1}});
  std::ranges::sort(events);
  std::vector<int> most(kTimeBuckets);
  auto next = events.begin();
  int open = 0;
  for (size_t i = 0; i < kTimeBuckets; ++i) {
    most[i] = open;
    for (; next != events.end() && next->first <= end * static_cast<double>(i + 1) / kTimeBuckets; ++next) {
      most[i] = std::max(most[i], open += next->second);
    }
  }
  return most;
}

// Whether points lie above both medians, or below both, more often than by chance: by two standard deviations.
bool rise_together(const std::vector<run::Point>& points) {
  const auto median_of = [&](double run::Point::* field) {
    std::vector<double> values(points.size());
    std::ranges::transform(points, values.begin(), field);
    return run::median(std::move(values)).value_or(0);
  };
  const run::Point middle{median_of(&run::Point::x), median_of(&run::Point::y)};
  double lead = 0;
  double off_centre = 0;
  for (const run::Point& point : points) {
    const double product = (point.x - middle.x) * (point.y - middle.y);
    if (product == 0) continue;
    lead += std::copysign(1, product);
    ++off_centre;
  }
  return lead > 2 * std::sqrt(off_centre);
}

Json prompt_fit(const run::Records& records) {
  std::vector<run::Point> points;
  for (const run::Record* record : records) {
    const run::Ms first = run::ttft(*record);
    if (run::succeeded(*record) && first) points.push_back({run::prefill_tokens(*record), *first});
  }
  // Prompts of nearly one length say nothing of the slope.
  const auto [shortest, longest] = std::ranges::minmax_element(points, {}, &run::Point::x);
  if (!rise_together(points) || longest->x <= 1.2 * shortest->x) return nullptr;
  const auto line = run::fit_line(points);
  return line && line->slope > 0 ? Json{{"intercept", line->intercept}, {"slope", line->slope}} : Json();
}

struct LoadGroup {
  double load = 0;
  std::string name;
  run::Records records;
  std::optional<bool> met;
};

struct Loads {
  std::string_view from;
  std::string_view axis;
  std::vector<LoadGroup> groups;
};

void add_phase(Loads& loads, const run::Run& run, int index, std::string_view prefix, std::optional<bool> met) {
  const run::Phase& phase = run.phases[static_cast<size_t>(index)];
  if (!phase.rate && !phase.concurrency) return;
  const std::string_view axis = phase.rate ? "Requests a second" : "Clients";
  if (!loads.groups.empty() && axis != loads.axis) return;
  loads.axis = axis;
  loads.groups.push_back({.load = phase.rate ? *phase.rate : *phase.concurrency,
                          .name = printable(prefix) + load_text(phase.rate, phase.concurrency),
                          .records = run::records_of(run, index),
                          .met = met});
}

bool varies(const Loads& loads) {
  return std::ranges::adjacent_find(loads.groups, std::not_equal_to(), &LoadGroup::load) != loads.groups.end();
}

Loads loads_by_concurrency(const run::Records& records, const run::Splitter& splitter) {
  std::map<int, run::Records> by_open;
  for (const run::Record* record : records) {
    if (run::succeeded(*record)) by_open[splitter.split(*record).others + 1].push_back(record);
  }
  Loads loads{"requests", "Requests in flight"};
  if (by_open.empty()) return loads;
  const int stride = (by_open.rbegin()->first - by_open.begin()->first) / kLoadBuckets + 1;
  for (auto level = by_open.begin(); level != by_open.end();) {
    const int low = level->first;
    int high = low;
    LoadGroup& group = loads.groups.emplace_back();
    for (; level != by_open.end() && level->first < low + stride; ++level) {
      high = level->first;
      group.records.insert(group.records.end(), level->second.begin(), level->second.end());
    }
    std::ranges::sort(group.records);
    group.load = (low + high) / 2.0;
    group.name = low == high ? fmt::format("{} in flight", low) : fmt::format("{} to {} in flight", low, high);
  }
  return loads;
}

Loads loads_of(const Report& report, const Assessment& assessment, const run::Splitter& splitter) {
  const run::Run& run = assessment.named->run;
  Loads steps{"sweep"};
  for (const run::SweepStep& step : assessment.summary.sweep) add_phase(steps, run, step.phase, "", step.met);
  if (varies(steps)) return steps;
  Loads runs{"runs"};
  for (const auto& [named, summary, diagnosis] : report.runs) {
    add_phase(runs, named->run, summary.phase, named->name + ", ", summary.target ? summary.target->met : std::nullopt);
  }
  if (varies(runs)) return runs;
  return loads_by_concurrency(run::records_of(run, assessment.summary.phase), splitter);
}

}  // namespace

run::Records ranked(const run::Records& records, const Focus& focus) {
  std::vector<std::pair<double, const run::Record*>> values;
  for (const run::Record* record : records) {
    if (!run::succeeded(*record)) continue;
    if (const run::Ms value = run::value_of(focus.metric, *record, focus.percentile))
      values.emplace_back(*value, record);
  }
  std::ranges::sort(values);
  run::Records order;
  order.reserve(values.size());
  for (const auto& [value, record] : values) order.push_back(record);
  return order;
}

Waterfall waterfall_of(const run::Run& run, const run::Summary& summary) {
  Waterfall chart{.focus = focus_of(summary, run.endpoint.streamed)};
  const run::Records order = ranked(run::records_of(run, summary.phase), chart.focus);
  if (order.empty()) return chart;

  const isolate::Attribution attribution(run);
  const auto add = [&](std::string title, std::span<const run::Record* const> records) {
    chart.groups.push_back(mean_group(std::move(title), records, attribution, summary, chart.focus.metric));
  };
  const size_t skipped = order.size() * 2 / 5;
  add(order.size() == 1 ? "the one request" : "a typical request",
      std::span(order).subspan(skipped, order.size() - 2 * skipped));
  const run::Limit limit{chart.focus.metric, chart.focus.percentile, chart.focus.allowed.value_or(0)};
  const auto first_miss =
      std::ranges::partition_point(order, [&](const auto* record) { return !limit.missed_by(*record); });
  if (chart.focus.allowed && first_miss != order.begin() && first_miss != order.end()) {
    const std::span misses(first_miss, order.end());
    std::string title =
        misses.size() == 1 ? "the one that misses" : "the " + grouped(std::ssize(misses)) + " that miss";
    if (summary.target->limits.size() > 1) title += fmt::format(" {}", name(limit.metric));
    add(title, misses);
  } else if (order.size() > 1) {
    const auto slowest = std::span(order).last((order.size() + 19) / 20);
    add(slowest.size() == 1 ? "the slowest" : "the slowest 5%", slowest);
  }
  return finished(std::move(chart), run.endpoint.streamed);
}

Waterfall waterfall_of(const reassess::Comparison& comparison) {
  const bool streamed = comparison.before[Metric::itl] && comparison.after[Metric::itl];
  Waterfall chart{.focus = focus_of(comparison.before, streamed)};
  if (comparison.before.successes == 0 || comparison.after.successes == 0) return chart;
  for (const run::Summary* summary : {&comparison.before, &comparison.after}) {
    Waterfall::Group& group = chart.groups.emplace_back();
    group.title = summary == &comparison.before ? "before, on average" : "after, on average";
    for (const Segment segment : run::kSegments) {
      if (const auto& [ms, source] = (*summary)[segment]; ms) group.bars[name(segment)] = {ms->mean, source};
    }
  }
  return finished(std::move(chart), streamed);
}

Indices thinned(const run::Run& run, const Focus& focus, size_t budget) {
  Indices all(run.requests.size());
  std::iota(all.begin(), all.end(), 0);
  if (all.size() <= budget) return all;
  std::set<size_t> kept;
  const size_t few = budget / 20;
  keep_highest(kept, run, few,
               [&](const auto& record) { return run::value_of(focus.metric, record, focus.percentile); });
  keep_highest(kept, run, few, run::ttft);
  keep_highest(kept, run, few, run::total);
  keep_highest(kept, run, few / 4, run::prefill_tokens);
  Indices failures;
  Indices preliminary;
  for (const size_t i : all) {
    const run::Record& record = run.requests[i];
    if (run::failed(record)) failures.push_back(i);
    if (run.phases[static_cast<size_t>(record.phase)].kind != run::Phase::Kind::load) preliminary.push_back(i);
  }
  keep_evenly(kept, failures, 2 * few);
  keep_evenly(kept, preliminary, few);
  std::erase_if(all, [&](size_t i) { return kept.contains(i); });
  keep_evenly(kept, all, budget - kept.size());
  return {kept.begin(), kept.end()};
}

Json waterfall_data(const Waterfall& chart) {
  Json groups = Json::array();
  for (const Waterfall::Group& group : chart.groups) {
    Json bars = Json::array();
    for (const std::string_view row : chart.rows) {
      const auto [ms, source] = group[row];
      bars.push_back({{"segment", row}, {"caveat", caveat(source)}, {"ms", rounded(ms)}});
    }
    groups.push_back({{"title", group.title}, {"bars", std::move(bars)}});
  }
  return {{"groups", std::move(groups)},
          {"span", chart.span},
          {"metric", label(chart.focus.metric)},
          {"allowed", or_null(chart.focus.allowed)}};
}

Json percentile_data(std::span<const Curve> curves) {
  const Curve& last = curves.back();
  Json charts = Json::array();
  for (const Metric metric : metrics_to_show(*last.summary, last.run->endpoint.streamed)) {
    Json chart = {{"metric", name(metric)}, {"label", label(metric)}, {"limits", Json::array()}};
    for (const run::Limit& limit :
         last.summary->target ? last.summary->target->slo.limits : std::vector<run::Limit>()) {
      if (limit.metric == metric) chart["limits"].push_back({{"p", limit.percentile}, {"ms", limit.ms}});
    }
    for (const Curve& curve : curves) {
      const run::Spread& spread = (*curve.summary)[metric];
      if (!spread) continue;
      const run::Sample sample = run::sample_of(metric, run::records_of(*curve.run, curve.summary->phase));
      chart["curves"].push_back(
          {{"name", curve.name},
           {"points", curve_points(sample.values())},
           {"estimates",
            {estimate_data(50, spread->p50), estimate_data(95, spread->p95), estimate_data(99, spread->p99)}}});
    }
    charts.push_back(std::move(chart));
  }
  return charts;
}

Json request_data(const run::Run& run, const run::Splitter& splitter, const run::Summary& summary, const Focus& focus,
                  size_t budget) {
  Json marks = Json::array();
  for (const size_t i : thinned(run, focus, budget)) marks.push_back(mark_data(run, i, splitter, summary, focus));
  Json phases = Json::array();
  for (const run::Phase& phase : run.phases) {
    const bool is_load = phase.kind == run::Phase::Kind::load;
    phases.push_back(
        {{"kind", name(phase.kind)},
         {"name", is_load ? load_text(phase.rate, phase.concurrency) : clipped(phase.name, kHoverTextWidth)},
         {"start", rounded(phase.start)}});
  }
  double end = 0;
  for (const run::Record& record : run.requests) end = std::max(end, record.ended);
  return {{"count", run.requests.size()},
          {"marks", std::move(marks)},
          {"phases", std::move(phases)},
          {"phase", summary.phase},
          {"end", rounded(end)},
          {"open", open_requests(run, end)},
          {"cached", summary.cached_share > 0},
          {"estimated", summary.tokens_estimated},
          {"fit", prompt_fit(run::records_of(run, summary.phase))}};
}

Json load_data(const Report& report, const Assessment& assessment, const run::Splitter& splitter, const Focus& focus) {
  Loads loads = loads_of(report, assessment, splitter);
  std::ranges::stable_sort(loads.groups, {}, &LoadGroup::load);
  Json points = Json::array();
  for (const LoadGroup& group : loads.groups) {
    const run::Sample sample = run::sample_of(focus.metric, group.records);
    const auto tail = run::estimate(sample, focus.percentile);
    points.push_back({{"load", group.load},
                      {"name", group.name},
                      {"requests", group.records.size()},
                      {"median", rounded(run::median(sample.values()))},
                      {"tail", tail ? estimate_data(focus.percentile, *tail) : Json()},
                      {"met", or_null(group.met)}});
  }
  return {{"from", loads.from}, {"axis", loads.axis}, {"points", std::move(points)}};
}

}  // namespace miser::report
