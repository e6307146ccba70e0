#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "core/run/summary.h"
#include "loop/report/table.h"

// How the report names things.
namespace miser::report {

// "first token"
std::string_view label(run::Metric metric);

// "inferred", "/metrics", or nothing for a time that was taken request by request.
std::string_view caveat(run::Source source);

// "1 request", "12,800 requests"
std::string counted(int64_t count, std::string_view noun);
// "12,800"
std::string grouped(int64_t count);

// "4 requests/s" or "8 clients"; empty if the phase had neither.
std::string load_text(std::optional<double> rate, std::optional<int> concurrency);

// "1.24 s", with its interval in the same unit as the note: "(0.98–1.41)". A side without a bound is "?".
Cell estimate_cell(const run::Estimate& estimate);

// "met", "missed" or "not measured"
Cell met_cell(std::optional<bool> met);

}  // namespace miser::report
