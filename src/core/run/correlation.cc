#include "core/run/correlation.h"

#include <cmath>

#include "core/run/statistics.h"

namespace miser::run {

double autocorrelation(std::span<const double> series, size_t lag) {
  const double centre = mean(series).value_or(0);
  double products = 0;
  double squares = 0;
  for (size_t i = 0; i < series.size(); ++i) {
    squares += (series[i] - centre) * (series[i] - centre);
    if (i >= lag) products += (series[i] - centre) * (series[i - lag] - centre);
  }
  return squares > 0 && std::isfinite(squares) ? products / squares : 0;
}

double correlation_time(std::span<const double> series) {
  const double noise = 1.5 / std::sqrt(static_cast<double>(series.size()));
  double time = 1;
  for (size_t lag = 1; lag < series.size() / 2; ++lag) {
    const double at_lag = autocorrelation(series, lag);
    if (at_lag <= noise) break;
    time += 2 * at_lag;
  }
  return time;
}

}  // namespace miser::run
