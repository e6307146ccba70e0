#include "core/run/readings.h"

#include <algorithm>

namespace miser::run {
namespace {

std::vector<double> readings_around(const Run& run, std::string_view key, Span span) {
  std::vector<double> values;
  for (const MetricsSample& sample : run.metrics) {
    const auto found = sample.values.find(key);
    if (found == sample.values.end()) continue;
    if (sample.at <= span.start) values.clear();
    values.push_back(found->second);
    if (sample.at >= span.end) break;
  }
  return values;
}

}  // namespace

Span span_of(const Records& records) {
  if (records.empty()) return {};
  Span span{records.front()->planned, records.front()->planned};
  for (const Record* record : records)
    span = {std::min(span.start, record->planned), std::max(span.end, record->ended)};
  return span;
}

std::optional<double> counter_rise(const Run& run, std::string_view counter, Span span) {
  const std::vector<double> values = readings_around(run, counter, span);
  if (values.size() < 2 || !std::ranges::is_sorted(values)) return std::nullopt;
  return values.back() - values.front();
}

std::optional<double> highest_reading(const Run& run, std::string_view gauge, Span span) {
  return percentile(readings_around(run, gauge, span), 100);
}

}  // namespace miser::run
