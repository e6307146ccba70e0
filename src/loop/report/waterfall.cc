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
                            const run::Splitter& splitter) {
  Waterfall::Group group{std::move(title)};
  for (const run::Record* record : records) {
    const run::Split split = splitter.split(*record);
    for (size_t i = 0; i < group.ms.size(); ++i) {
      if (split.ms[i]) group.ms[i] = group.ms[i].value_or(0) + *split.ms[i] / static_cast<double>(records.size());
    }
  }
  return group;
}

// Chooses the bars and the scale, once the groups are known.
Waterfall finished(Waterfall chart, std::initializer_list<const run::Summary*> summaries, bool streamed) {
  double longest = 0;
  double longest_wait = 0;
  for (const Waterfall::Group& group : chart.groups) {
    double sum = 0;
    for (const run::Ms& ms : group.ms) sum += ms.value_or(0);
    longest = std::max(longest, sum);
    longest_wait = std::max(longest_wait, sum - group.ms[static_cast<size_t>(Segment::decode)].value_or(0));
  }
  for (const Segment segment : run::kSegments) {
    const auto took_time = [segment](const auto& group) { return group.ms[static_cast<size_t>(segment)] > 0; };
    if (std::ranges::none_of(chart.groups, took_time)) continue;
    Waterfall::Bar& bar = chart.bars.emplace_back(Waterfall::Bar{segment});
    for (const run::Summary* summary : summaries) bar.source = std::max(bar.source, (*summary)[segment].source);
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
  run::Records records = run::records_of(run, summary.phase);
  const run::Records order = ranked(records, chart.focus);
  if (order.empty()) return chart;

  const size_t skipped = order.size() * 2 / 5;
  chart.groups.push_back(mean_group(order.size() == 1 ? "the one request" : "a typical request",
                                    std::span(order).subspan(skipped, order.size() - 2 * skipped), splitter));
  std::erase_if(records, [&](const run::Record* record) {
    return !run::succeeded(*record) || !summary.target || summary.target->slo.admits(*record);
  });
  if (order.size() > 1 && !records.empty()) {
    const auto title =
        records.size() == 1 ? "the one that misses" : "the " + grouped(std::ssize(records)) + " that miss";
    chart.groups.push_back(mean_group(title, records, splitter));
  } else if (order.size() > 1) {
    const auto slowest = std::span(order).last((order.size() + 19) / 20);
    chart.groups.push_back(mean_group(slowest.size() == 1 ? "the slowest" : "the slowest 5%", slowest, splitter));
  }
  return finished(std::move(chart), {&summary}, run.endpoint.streamed);
}

Waterfall waterfall_of(const reassess::Comparison& comparison) {
  const bool streamed = comparison.before[Metric::itl] && comparison.after[Metric::itl];
  Waterfall chart{.focus = focus_of(comparison.before, streamed)};
  if (comparison.before.successes == 0 || comparison.after.successes == 0) return chart;
  for (const run::Summary* summary : {&comparison.before, &comparison.after}) {
    Waterfall::Group& group = chart.groups.emplace_back();
    group.title = summary == &comparison.before ? "before, on average" : "after, on average";
    for (size_t i = 0; i < group.ms.size(); ++i) {
      if (const run::Spread& ms = summary->segments[i].ms) group.ms[i] = ms->mean;
    }
  }
  return finished(std::move(chart), {&comparison.before, &comparison.after}, streamed);
}

}  // namespace miser::report
