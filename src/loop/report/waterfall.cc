#include "loop/report/waterfall.h"

#include <algorithm>
#include <span>

#include "loop/report/phrases.h"

namespace miser::report {
namespace {

using run::Metric;
using run::Segment;

// How far the scale goes past the first token before decode is cut off.
constexpr double kRoomForDecode = 1.5;

Waterfall::Group mean_group(std::string title, std::span<const run::Record* const> records,
                            const run::Splitter& splitter, const run::Summary& summary) {
  Waterfall::Group group{std::move(title)};
  for (const run::Record* record : records) {
    const run::Split split = splitter.split(*record);
    for (size_t i = 0; i < group.bars.size(); ++i) {
      run::Ms& mean = group.bars[i].ms;
      if (split.ms[i]) mean = mean.value_or(0) + *split.ms[i] / static_cast<double>(records.size());
      group.bars[i].source = summary.segments[i].source;
    }
  }
  return group;
}

// Chooses the bars and the scale, once the groups are known.
Waterfall finished(Waterfall chart, bool streamed) {
  double longest = 0;
  double longest_wait = 0;
  for (const Waterfall::Group& group : chart.groups) {
    double sum = 0;
    for (const Waterfall::Bar& bar : group.bars) sum += bar.ms.value_or(0);
    longest = std::max(longest, sum);
    longest_wait = std::max(longest_wait, sum - group[Segment::decode].ms.value_or(0));
  }
  for (const Segment segment : run::kSegments) {
    const auto took_time = [segment](const auto& group) { return group[segment].ms > 0; };
    if (std::ranges::any_of(chart.groups, took_time)) chart.segments.push_back(segment);
  }
  Focus& focus = chart.focus;
  const bool about_the_wait = streamed && focus.metric == Metric::ttft && focus.allowed && longest_wait > 0;
  chart.span = about_the_wait ? std::min(longest, kRoomForDecode * longest_wait) : longest;
  // A target far beyond the requests would leave no room for them.
  if (focus.metric == Metric::itl || focus.metric == Metric::tpot || focus.allowed > 2 * chart.span) focus.allowed = {};
  chart.span = std::max(chart.span, focus.allowed.value_or(0));
  return chart;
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

Waterfall waterfall_of(const run::Run& run, const run::Splitter& splitter, const run::Summary& summary) {
  Waterfall chart{.focus = focus_of(summary, run.endpoint.streamed)};
  const run::Records order = ranked(run::records_of(run, summary.phase), chart.focus);
  if (order.empty()) return chart;

  const size_t skipped = order.size() * 2 / 5;
  chart.groups.push_back(mean_group(order.size() == 1 ? "the one request" : "a typical request",
                                    std::span(order).subspan(skipped, order.size() - 2 * skipped), splitter, summary));
  const run::Limit limit{chart.focus.metric, chart.focus.percentile, chart.focus.allowed.value_or(0)};
  const auto first_miss =
      std::ranges::partition_point(order, [&](const auto* record) { return !limit.missed_by(*record); });
  if (chart.focus.allowed && first_miss != order.begin() && first_miss != order.end()) {
    const std::span misses(first_miss, order.end());
    std::string title =
        misses.size() == 1 ? "the one that misses" : "the " + grouped(std::ssize(misses)) + " that miss";
    if (summary.target->limits.size() > 1) title += fmt::format(" {}", name(limit.metric));
    chart.groups.push_back(mean_group(title, misses, splitter, summary));
  } else if (order.size() > 1) {
    const auto slowest = std::span(order).last((order.size() + 19) / 20);
    chart.groups.push_back(
        mean_group(slowest.size() == 1 ? "the slowest" : "the slowest 5%", slowest, splitter, summary));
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
    for (size_t i = 0; i < group.bars.size(); ++i) {
      if (const auto& [ms, source] = summary->segments[i]; ms) group.bars[i] = {ms->mean, source};
    }
  }
  return finished(std::move(chart), streamed);
}

}  // namespace miser::report
