#include "core/run/units.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <utility>

#include "core/base/words.h"

namespace miser::run {

std::optional<double> parse_duration(std::string_view text) {
  static constexpr std::array<std::pair<std::string_view, double>, 6> kUnits = {
      {{"us", 1e-3}, {"ms", 1}, {"s", 1e3}, {"m", 60e3}, {"min", 60e3}, {"h", 3600e3}}};
  text = base::trimmed(text);
  if (text == "0") return 0;
  const size_t digits = text.find_last_of("0123456789.") + 1;
  const auto number = base::parse_number<double>(text.substr(0, digits));
  const std::string unit = base::lower_case(base::trimmed(text.substr(digits)));
  for (const auto& [spelling, ms] : kUnits) {
    if (unit == spelling && number && *number >= 0 && std::isfinite(*number * ms)) return *number * ms;
  }
  return std::nullopt;
}

std::string format_number(std::optional<double> value) {
  if (!value) return "-";
  if (*value == 0 || !std::isfinite(*value)) return fmt::format("{}", *value + 0.0);
  const int decimals = std::clamp(2 - static_cast<int>(std::floor(std::log10(std::abs(*value)))), 0, 12);
  std::string text = fmt::format("{:.{}f}", *value, decimals);
  if (decimals > 0) text.erase(text.find_last_not_of('0') + 1);
  if (text.back() == '.') text.pop_back();
  return text;
}

std::string format_ms(std::optional<double> ms) {
  if (!ms) return "-";
  if (std::abs(*ms) >= 120e3) return format_number(*ms / 60e3) + " min";
  if (std::abs(*ms) >= 999.5) return format_number(*ms / 1e3) + " s";
  return format_number(std::abs(*ms) < 1 ? std::round(*ms * 100) / 100 : *ms) + " ms";
}

std::string format_share(std::optional<double> share) {
  if (!share) return "-";
  const double percent = 100 * *share;
  // Neither a rare event nor a rare exception may round away.
  const bool rare = std::abs(percent) < 0.1 || (percent > 99.5 && percent < 100);
  const double scale = std::abs(percent) < 10 ? 10 : 1;
  return format_number(rare ? percent : std::round(percent * scale) / scale) + "%";
}

}  // namespace miser::run
