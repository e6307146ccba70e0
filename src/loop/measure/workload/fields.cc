#include "loop/measure/workload/fields.h"

#include <algorithm>
#include <chrono>
#include <cmath>

#include "core/base/words.h"
#include "loop/measure/workload/options.h"

namespace miser::measure {
namespace {

bool is_decimal_digit(char c) { return c >= '0' && c <= '9'; }

// Whether `text` starts like `pattern`, in which 9 stands for any digit.
bool starts_like(std::string_view text, std::string_view pattern) {
  const auto alike = [](char wanted, char c) { return wanted == '9' ? is_decimal_digit(c) : wanted == c; };
  return std::ranges::equal(pattern, text.substr(0, pattern.size()), alike);
}

// "1,234,567" without its commas. Any other text stays as it is.
std::string ungrouped(std::string text) {
  const size_t first = text.find(',');
  if (first == 0 || first > 3 || text[0] == '0') return text;
  for (size_t at = first; at < text.size(); at += 4) {
    if (!starts_like(std::string_view(text).substr(at), ",999")) return text;
  }
  std::erase(text, ',');
  return text;
}

// "", "Z", "UTC", "+01", "+0100" or "+01:00".
std::optional<std::chrono::minutes> zone_offset(std::string zone) {
  if (zone.empty() || zone == "Z" || zone == "UTC") return std::chrono::minutes(0);
  std::erase(zone, ':');
  if (zone.size() == 3) zone += "00";
  if (zone.size() != 5 || (!starts_like(zone, "+9999") && !starts_like(zone, "-9999"))) return std::nullopt;
  const int digits = base::parse_number<int>(zone.substr(1)).value_or(0);
  return std::chrono::minutes((zone[0] == '-' ? -1 : 1) * (digits / 100 * 60 + digits % 100));
}

std::optional<int64_t> iso_microseconds(std::string text) {
  namespace chrono = std::chrono;
  constexpr std::string_view kPattern = "9999-99-99 99:99:99";
  if (text.size() > 10 && text[10] == 'T') text[10] = ' ';
  std::ranges::replace(text, '/', '-');
  std::ranges::replace(text, ',', '.');
  if (!starts_like(text, kPattern)) return std::nullopt;
  const auto at = [&](size_t start, size_t size = 2) {
    return base::parse_number<int>(text.substr(start, size)).value_or(0);
  };
  const size_t zone = std::min(text.find_first_not_of(".0123456789", kPattern.size()), text.size());
  const auto second = base::parse_number<double>(text.substr(17, zone - 17));
  const auto offset = zone_offset(std::string(base::trimmed(text.substr(zone))));
  const chrono::year_month_day date = chrono::year(at(0, 4)) / at(5) / at(8);
  if (!date.ok() || at(11) > 23 || at(14) > 59 || !second || *second >= 61 || !offset) return std::nullopt;
  const auto minute = chrono::sys_days(date) + chrono::hours(at(11)) + chrono::minutes(at(14)) - *offset;
  return chrono::microseconds(minute.time_since_epoch()).count() + std::llround(*second * 1e6);
}

}  // namespace

std::string plain_name(std::string_view name) {
  std::string plain = base::lower_case(name);
  std::erase_if(plain, [](char c) { return (c < 'a' || c > 'z') && !is_decimal_digit(c); });
  return plain;
}

Error Field::must_be(std::string_view what) const {
  return invalid("{} must be {}, not {}", name, what, base::excerpt(*value));
}

Result<std::string> Field::text() const {
  if (value == nullptr) return std::string();
  if (!value->is_string()) return must_be("a string");
  return value->get<std::string>();
}

std::optional<double> Field::number() const {
  if (value->is_number()) return value->get<double>();
  if (!value->is_string()) return std::nullopt;
  return base::parse_number<double>(ungrouped(value->get<std::string>()));
}

Result<int> Field::tokens() const {
  if (value == nullptr) return 0;
  const double count = number().value_or(-1);
  // Elsewhere, "2.000" is two thousand.
  const std::string_view spelling = value->is_string() ? value->get_ref<const std::string&>() : std::string_view();
  const bool ambiguous = spelling.ends_with(".000");
  if (count >= 0 && count <= kMaxPlannedTokens && count == std::floor(count) && !ambiguous)
    return static_cast<int>(count);
  return must_be(fmt::format("a whole number from 0 to {}", kMaxPlannedTokens));
}

Result<int64_t> Field::moment(double unit_ms) const {
  constexpr double kMostMicroseconds = 1e18;
  std::optional<double> count;
  if (value->is_number()) count = value->get<double>();
  if (value->is_string()) {
    std::string text = value->get<std::string>();
    if (const auto date = iso_microseconds(text)) return *date;
    if (ungrouped(text) != text) return must_be("written without a comma that could also group thousands");
    std::ranges::replace(text, ',', '.');
    count = base::parse_number<double>(text);
  }
  if (count && std::abs(*count * unit_ms * 1000) < kMostMicroseconds) return std::llround(*count * unit_ms * 1000);
  return must_be("a number, or a time such as 2023-11-16 18:15:46.68");
}

Fields::Fields(const Json& object) {
  if (!object.is_object()) return;
  for (const auto& [name, value] : object.get_ref<const Json::object_t&>()) {
    if (!value.is_null()) fields_.emplace_back(plain_name(name), Field{name, &value});
  }
}

Field Fields::find(Names names) const {
  for (const std::string_view name : names) {
    for (const auto& [plain, field] : fields_) {
      if (plain == name) return field;
    }
  }
  return {};
}

}  // namespace miser::measure
