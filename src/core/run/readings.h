#pragma once

#include <optional>
#include <string_view>

#include "core/run/timing.h"

// What the server's /metrics said while some requests were open.
namespace miser::run {

struct Span {
  double start = 0;
  double end = 0;
};

// From the first planned send to the last ending.
Span span_of(const Records& records);

// Between the readings on either side of the span, or the nearest within it. Empty if the counter was reset.
std::optional<double> counter_rise(const Run& run, std::string_view counter, Span span);

// Among those same readings.
std::optional<double> highest_reading(const Run& run, std::string_view gauge, Span span);

}  // namespace miser::run
