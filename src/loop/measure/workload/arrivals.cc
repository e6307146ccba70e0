#include "loop/measure/workload/arrivals.h"

// g++ 12 warns falsely of date's reader of seconds.
#pragma GCC diagnostic push
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <date/date.h>
#pragma GCC diagnostic pop

#include <algorithm>
#include <array>
#include <chrono>
#include <cmath>
#include <limits>
#include <sstream>

#include "core/base/words.h"

namespace miser::measure {
namespace {

constexpr double kNoTime = std::numeric_limits<double>::quiet_NaN();
constexpr double kMostMicroseconds = 1e18;
constexpr double kMinuteMicroseconds = 60e6;

// Whether `text` starts like `pattern`, in which 9 stands for any digit.
bool starts_like(std::string_view text, std::string_view pattern) {
  const auto alike = [](char wanted, char c) { return wanted == '9' ? c >= '0' && c <= '9' : wanted == c; };
  return std::ranges::equal(pattern, text.substr(0, pattern.size()), alike);
}

// A date and time, cut into the parts that are read apart.
struct WrittenMoment {
  std::string day;     // with one space between its parts
  std::string minute;  // and the zone, as "18:15 +0100"
  double seconds = 0;  // which may be a leap second, or have any number of decimals
  bool dotted = false;

  static std::optional<WrittenMoment> of(std::string text);

  double read_as(std::initializer_list<const char*> day_formats) const {
    for (const std::string format : day_formats) {
      std::istringstream in(day + " " + minute);
      date::sys_time<std::chrono::minutes> time;
      // The library also takes a short year, and would then misread 01/02/24.
      if (!date::from_stream(in, (format + " %R %z").c_str(), time) || in.peek() != EOF ||
          time < date::sys_days(date::year(1900) / 1 / 1))
        continue;
      return static_cast<double>(time.time_since_epoch().count()) * kMinuteMicroseconds + std::round(seconds * 1e6);
    }
    return kNoTime;
  }

  // No country writes the month first with dots.
  double unambiguous() const {
    if (starts_like(day, "9999")) return read_as({"%Y %m %d"});
    return dotted ? read_as({"%d %m %Y", "%d %b %Y"}) : read_as({"%d %b %Y", "%b %d %Y", "%a %d %b %Y", "%a %b %d %Y"});
  }
};

std::optional<WrittenMoment> WrittenMoment::of(std::string text) {
  constexpr size_t kLongest = 80;
  constexpr size_t kLogDayBytes = 11;  // of 02/Jan/2027:10:00:00
  if (text.size() > kLongest) return std::nullopt;
  // Langfuse quotes a date twice, and Kibana has an @ before the time.
  std::erase_if(text, [](char c) { return c == '"' || c == '[' || c == ']' || c == '@'; });
  if (starts_like(text, "99/") && text.find(':') == kLogDayBytes) text[kLogDayBytes] = ' ';
  const size_t colon = text.find(':');
  if (colon == std::string::npos || colon == 0 || !starts_like(text.substr(colon), ":99")) return std::nullopt;
  const size_t before = text.find_last_not_of("0123456789", colon - 1);
  if (before == std::string::npos || (text[before] != ' ' && text[before] != 'T')) return std::nullopt;
  std::optional<int> hour = base::parse_number<int>(text.substr(before + 1, colon - before - 1));

  WrittenMoment moment{.day = text.substr(0, before), .dotted = text.find('.') < before};
  std::ranges::replace_if(moment.day, [](char c) { return c == '-' || c == '/' || c == '.' || c == ','; }, ' ');
  moment.day = base::join(base::split(moment.day, ' '), " ");

  std::string rest = base::lower_case(text.substr(colon + 3));
  if (starts_like(rest, ":99")) {
    std::ranges::replace(rest, ',', '.');
    const size_t end = std::min(rest.find_first_not_of(".0123456789", 1), rest.size());
    moment.seconds = base::parse_number<double>(rest.substr(1, end - 1)).value_or(kNoTime);
    rest.erase(0, end);
  }
  std::string_view zone = base::trimmed(rest);
  if (zone.starts_with("am") || zone.starts_with("pm")) {
    hour = hour >= 1 && hour <= 12 ? std::optional(*hour % 12 + (zone[0] == 'p' ? 12 : 0)) : std::nullopt;
    zone = base::trimmed(zone.substr(2));
  }
  if (zone.starts_with("utc") || zone.starts_with("gmt")) zone.remove_prefix(3);
  std::string offset(zone.empty() || zone == "z" ? "+00" : zone);
  std::erase(offset, ':');
  if (!hour || !(moment.seconds < 61) || offset.find_first_of("+-") != 0) return std::nullopt;
  moment.minute = fmt::format("{}{} {}", *hour, text.substr(colon, 3), offset);
  return moment;
}

// As in offset_ms, offsetMs or "Time (ms)".
std::optional<TimeForm> unit_in_name(const std::string& name) {
  const std::string plain = plain_name(name);
  if (plain == "offsetms" || plain == "timestampms" || name.ends_with("Ms")) return TimeForm::milliseconds;
  std::string words = base::lower_case(name);
  std::ranges::replace_if(words, [](char c) { return c < 'a' || c > 'z'; }, ' ');
  const std::vector<std::string> parts = base::split(words, ' ');
  const std::string last = parts.empty() ? "" : parts.back();
  if (last == "ms" || last == "us") return last == "ms" ? TimeForm::milliseconds : TimeForm::microseconds;
  return last == "ns" ? std::optional(TimeForm::nanoseconds) : std::nullopt;
}

// Such as 1.7989E+12, which a spreadsheet saves in place of a long number.
bool is_rounded_by_spreadsheet(std::string_view text, double value) {
  constexpr size_t kLongestMantissa = 7;
  return value >= 1e9 && text.find("E+") <= kLongestMantissa;
}

}  // namespace

std::string ungrouped(std::string text) {
  const size_t first = text.find(',');
  if (first == 0 || first > 3 || text[0] == '0') return text;
  for (size_t at = first; at < text.size(); at += 4) {
    if (!starts_like(std::string_view(text).substr(at), ",999")) return text;
  }
  std::erase(text, ',');
  return text;
}

std::optional<double> parse_moment(std::string_view text) {
  const std::optional<WrittenMoment> written = WrittenMoment::of(std::string(text));
  const double time = written ? written->unambiguous() : kNoTime;
  return std::isnan(time) ? std::nullopt : std::optional(time);
}

void ArrivalColumn::add(const Field& time, std::string session, TimeForm usual) {
  Kind kind = Kind::number;
  double value = time.value().is_number() ? time.value().get<double>() : kNoTime;
  double swapped = kNoTime;
  std::string text = time.value().is_string() ? time.value().get<std::string>() : "";
  if (const std::optional<WrittenMoment> written = WrittenMoment::of(text)) {
    value = written->unambiguous();
    kind = std::isnan(value) ? Kind::either_order : Kind::moment;
    if (kind == Kind::either_order) {
      value = written->read_as({"%m %d %Y"});
      swapped = written->read_as({"%d %m %Y"});
    }
  } else if (!text.empty()) {
    // With one comma, it may be a decimal mark.
    if (std::ranges::count(text, ',') == 1 && ungrouped(text) != text)
      return time.expected("written without a comma that could also group thousands");
    text = ungrouped(text);
    std::ranges::replace(text, ',', '.');
    value = base::parse_number<double>(text).value_or(kNoTime);
    if (is_rounded_by_spreadsheet(text, value))
      return time.expected("written with all its digits, which a spreadsheet has rounded away here");
  }
  if (!std::isfinite(value) && std::isnan(swapped))
    return time.expected("a number, or a time such as 2023-11-16 18:15:46.68");
  if (times_.empty()) std::tie(kind_, usual_, name_) = std::tie(kind, usual, time.path());
  if (kind != kind_) return time.expected("written in the same way as the times before it");
  if (kind == Kind::either_order) day_first_.push_back(swapped);
  times_.push_back({sessions_.try_emplace(std::move(session), sessions_.size()).first->second, value});
}

// A count since 1970 shows its unit by its size. A spreadsheet counts days since 1900, which could also be seconds.
Result<TimeForm> ArrivalColumn::unit_of_numbers(std::vector<std::string>& notes) const {
  constexpr double kEarliest = 1.2e9, kLatest = 2.6e9;          // seconds: the years 2008 and 2052
  constexpr double kEarliestDay = 39'500, kLatestDay = 55'500;  // likewise
  constexpr std::array kUnits = {"seconds", "milliseconds", "microseconds", "nanoseconds"};
  const auto [first, last] = std::ranges::minmax(times_, {}, &EntryTime::microseconds);
  const double least = first.microseconds, most = last.microseconds;
  for (size_t unit = 0; unit < kUnits.size(); ++unit) {
    const double per_second = std::pow(1000, unit);
    if (least < kEarliest * per_second || most > kLatest * per_second) continue;
    notes.push_back(fmt::format("{} is read as {} since 1970.", name_, kUnits[unit]));
    return static_cast<TimeForm>(unit);
  }
  const auto has_fraction = [](const EntryTime& time) { return time.microseconds != std::floor(time.microseconds); };
  if (least < kEarliestDay || most > kLatestDay || std::ranges::none_of(times_, has_fraction)) return usual_;
  if (most - least >= 1) {
    return invalid(
        "{0} may count seconds, or days as a spreadsheet does; give --column 'time={0}:s' or 'time={0}:days'", name_);
  }
  notes.push_back(fmt::format("{0} is read as a spreadsheet's days; --column 'time={0}:s' reads seconds.", name_));
  return TimeForm::days;
}

// The order matters only if both readings are dates, and they give different gaps.
Status ArrivalColumn::choose_order() {
  bool month_first = chosen_ != TimeForm::day_first;
  bool day_first = chosen_ != TimeForm::month_first;
  bool same_gaps = true;
  for (size_t i = 0; i < times_.size(); ++i) {
    month_first &= !std::isnan(times_[i].microseconds);
    day_first &= !std::isnan(day_first_[i]);
    same_gaps &= times_[i].microseconds - times_[0].microseconds == day_first_[i] - day_first_[0];
  }
  if (!month_first && !day_first) return invalid("the dates of {} do not all have the day in the same place", name_);
  if (month_first && day_first && !same_gaps) {
    return invalid("{0} may have the day or the month first; give --column 'time={0}:dmy' or 'time={0}:mdy'", name_);
  }
  for (size_t i = 0; !month_first && i < times_.size(); ++i) times_[i].microseconds = day_first_[i];
  return {};
}

Result<std::vector<EntryTime>> ArrivalColumn::finish(std::vector<std::string>& notes) && {
  constexpr std::array kUnitMicroseconds = {1e6, 1e3, 1.0, 1e-3, 86'400e6};  // by TimeForm
  if (times_.empty()) return std::move(times_);
  if (chosen_ && (*chosen_ <= TimeForm::days) != (kind_ == Kind::number)) {
    return invalid("{} holds {}, which do not have the form that --column gives it", name_,
                   kind_ == Kind::number ? "numbers" : "dates");
  }
  if (kind_ == Kind::either_order) MISER_TRY(choose_order());
  if (kind_ != Kind::number) {
    const auto is_whole = [](const EntryTime& time) { return std::fmod(time.microseconds, kMinuteMicroseconds) == 0; };
    if (times_.size() > 2 && std::ranges::all_of(times_, is_whole))
      notes.push_back(fmt::format("{} has no seconds, so the requests of each minute arrive at once.", name_));
    return std::move(times_);
  }
  if (!chosen_) chosen_ = unit_in_name(name_);
  MISER_ASSIGN(const TimeForm unit, chosen_ ? Result<TimeForm>(*chosen_) : unit_of_numbers(notes));
  for (EntryTime& time : times_) {
    const double written = std::exchange(time.microseconds, 0);
    time.microseconds = std::round(written * kUnitMicroseconds[static_cast<size_t>(unit)]);
    if (std::abs(time.microseconds) >= kMostMicroseconds)
      return invalid("{} has {:g}, which is no time", name_, written);
    if (unit == TimeForm::days) time.microseconds = std::round(time.microseconds / 1000) * 1000;  // all that it keeps
  }
  return std::move(times_);
}

}  // namespace miser::measure
