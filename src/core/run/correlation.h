#pragma once

#include <cstddef>
#include <span>

// How much the values of a series follow one another, as the latencies in a queue or a slow spell do.
namespace miser::run {

// 0 if the series does not vary.
double autocorrelation(std::span<const double> series, size_t lag);

// How many values in a row are worth one independent value: 1 + twice the sum of the autocorrelations, up to the first
// lag at which they are only noise.
double correlation_time(std::span<const double> series);

}  // namespace miser::run
