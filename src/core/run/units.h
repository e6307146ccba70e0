#pragma once

#include <optional>
#include <string>

// Durations and shares as people read them.
namespace miser::run {

// Three significant digits: "0.42 ms", "88.2 ms", "1.24 s", "2.5 min". "-" if it was not measured.
std::string format_ms(std::optional<double> ms);

// A share from 0 to 1, as "0.4%" or "62%". "-" if it was not measured.
std::string format_share(std::optional<double> share);

// At least three significant digits and no exponent: "0.00125", "3.9", "12800". "-" if it was not measured.
std::string format_number(std::optional<double> value);

}  // namespace miser::run
