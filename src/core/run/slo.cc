#include "core/run/slo.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <utility>
#include <vector>

#include "core/base/words.h"
#include "core/run/units.h"

namespace miser::run {
namespace {

struct Preset {
  std::string_view name;
  double ttfa_p95 = 0;
};
constexpr std::array kPresets = {Preset{"instant", 300}, Preset{"voice", 800}, Preset{"chat", 1000}};

// A later limit replaces an earlier one of the same name, so that a list can adjust a preset.
void put_limit(Slo& slo, const Limit& limit) {
  const auto same = std::ranges::find(slo.limits, limit.name(), &Limit::name);
  Limit& slot = same == slo.limits.end() ? slo.limits.emplace_back() : *same;
  slot = limit;
}

Result<double> parse_error_share(std::string_view value) {
  const bool is_percent = value.ends_with('%');
  const auto number = base::parse_number<double>(base::trimmed(value.substr(0, value.size() - (is_percent ? 1 : 0))));
  // A bare 1 could mean 1% or all.
  if (!number || !(*number >= 0 && (is_percent ? *number <= 100 : *number < 1))) {
    return invalid("the share of errors must be from 0% to 100%, as in errors=1%");
  }
  return is_percent ? *number / 100 : *number;
}

Result<Limit> parse_limit(std::string_view key, std::string_view value) {
  const std::string_view word = key.substr(0, key.find('.'));
  const auto metric = std::ranges::find(kMetrics, word, [](Metric each) { return name(each); });
  if (metric == kMetrics.end()) return invalid("the metric must be ttft, ttfa, itl, tpot, total or errors");
  const std::string_view rest = key.substr(word.size());
  const auto p = rest.starts_with(".p") ? base::parse_number<double>(rest.substr(2)) : std::nullopt;
  if (!p || !(*p > 0 && *p <= 100)) return invalid("it needs a percentile up to 100, as in {}.p95", word);
  const auto ms = base::parse_duration(value);
  if (!ms || *ms == 0) return invalid("the limit must be a time above 0 with a unit, such as 600ms or 3s");
  return Limit{*metric, *p, *ms};
}

Status add_item(Slo& slo, const std::string& item) {
  const size_t equals = item.find('=');
  if (equals == std::string::npos) {
    const auto preset = std::ranges::find(kPresets, item, &Preset::name);
    if (preset == kPresets.end()) return invalid("it must be instant, voice, chat, or a limit such as ttft.p95=600ms");
    put_limit(slo, {.metric = Metric::ttfa, .ms = preset->ttfa_p95});
    return {};
  }
  const std::string_view key = base::trimmed(std::string_view(item).substr(0, equals));
  const std::string_view value = base::trimmed(std::string_view(item).substr(equals + 1));
  if (key == "errors") {
    MISER_ASSIGN(slo.errors, parse_error_share(value));
    return {};
  }
  MISER_ASSIGN(const Limit limit, parse_limit(key, value));
  put_limit(slo, limit);
  return {};
}

bool was_cut_off(const Record& record) { return !succeeded(record) && !failed(record); }

// The first tokens that came in time to requests which the client then cut off. They count whenever the late ones do,
// or cancelling would raise the share of misses.
std::vector<double> cut_off_in_time(const Limit& limit, const Records& records) {
  std::vector<double> values;
  if (limit.metric != Metric::ttft && limit.metric != Metric::ttfa) return values;
  for (const Record* record : records) {
    const Ms value = was_cut_off(*record) ? value_of(limit.metric, *record) : std::nullopt;
    if (value && *value <= limit.ms) values.push_back(*value);
  }
  return values;
}

// Whether the request misses the limit without having a latency, so that it counts as an infinite one.
bool waits_endlessly(const Limit& limit, const Record& record) {
  if (was_cut_off(record)) {
    const bool counts_from_send = limit.metric != Metric::itl && limit.metric != Metric::tpot;
    return counts_from_send && value_of(limit.metric, record).value_or(total(record)) > limit.ms;
  }
  return failed(record) || (succeeded(record) && limit.metric == Metric::ttfa && !record.first_answer);
}

LimitVerdict judge_as_measured(const Limit& limit, const Records& records) {
  const Sample sample = sample_of(limit.metric, records);
  LimitVerdict verdict{.limit = limit, .observed = estimate(sample, limit.percentile)};
  const auto lost = std::ranges::count_if(records, [&](const Record* each) { return waits_endlessly(limit, *each); });
  std::vector<double> values = lost > 0 ? cut_off_in_time(limit, records) : std::vector<double>();
  values.insert(values.end(), sample.values().begin(), sample.values().end());
  const auto count = static_cast<double>(values.size());
  // A failed request counts for the average number of values that a successful one has.
  const double each_has =
      sample.empty() ? 1 : static_cast<double>(sample.values().size()) / static_cast<double>(sample.groups());
  const double endless = static_cast<double>(lost) * each_has;
  const bool few_are_lost = lost == 0 || 100 * endless / (count + endless) <= 100 - limit.percentile + 1e-9;
  const auto lacks_it = [&](const Record* each) { return succeeded(*each) && !waits_endlessly(limit, *each); };
  if (sample.empty() && (few_are_lost || std::ranges::any_of(records, lacks_it))) return verdict;
  const auto late = std::ranges::count_if(values, [&](double value) { return value > limit.ms; });
  verdict.missed_share = (static_cast<double>(late) + endless) / (count + endless);
  verdict.values = static_cast<size_t>(std::llround(count + endless));
  const double p = std::min(100.0, limit.percentile * (count + endless - 1) / std::max(1.0, count - 1));
  verdict.met = few_are_lost && verdict.observed->value <= limit.ms &&
                (lost == 0 || *percentile(std::move(values), p) <= limit.ms);
  return verdict;
}

LimitVerdict judge_limit(const Limit& limit, const Records& records) {
  LimitVerdict verdict = judge_as_measured(limit, records);
  if (verdict.values >= limit.values_needed()) return verdict;
  const auto over = static_cast<size_t>(std::llround(verdict.missed_share * static_cast<double>(verdict.values)));
  if (verdict.met == true || !is_clearly_over(over, verdict.values, limit.percentile)) verdict.met.reset();
  return verdict;
}

std::string clause_of(const LimitVerdict& verdict) {
  const Limit& limit = verdict.limit;
  if (verdict.too_few()) {
    return fmt::format("{} takes at least {} {}, and there {} {}", limit.name(), limit.values_needed(),
                       limit.metric == Metric::itl ? "token gaps" : "requests", verdict.values == 1 ? "was" : "were",
                       verdict.values);
  }
  if (!verdict.met) return fmt::format("{} could not be measured", limit.name());
  if (!*verdict.met && (!verdict.observed || verdict.observed->value <= limit.ms)) {
    return fmt::format("{} is over {} once unanswered requests count as misses", limit.name(), format_ms(limit.ms));
  }
  return fmt::format("{} is {}, {} {}", limit.name(), format_ms(verdict.observed->value),
                     *verdict.met ? "within" : "over", format_ms(limit.ms));
}

}  // namespace

std::string Limit::name() const { return fmt::format("{}.p{}", run::name(metric), percentile); }

std::string Limit::text() const {
  const bool in_seconds = std::fmod(ms, 1000) == 0;
  return fmt::format("{}={:.12g}{}", name(), in_seconds ? ms / 1000 : ms, in_seconds ? "s" : "ms");
}

size_t Limit::values_needed() const { return values_to_bound_above(percentile < 100 ? percentile : 95); }

bool Limit::missed_by(const Record& record) const {
  return waits_endlessly(*this, record) || (succeeded(record) && value_of(metric, record, percentile).value_or(0) > ms);
}

Result<Slo> Slo::parse(std::string_view text) {
  const std::vector<std::string> items = base::split(text, ',');
  if (items.empty()) return failure(ErrorKind::usage, "the SLO is empty; give one such as chat or ttft.p95=600ms");
  Slo slo;
  for (const std::string& item : items) {
    if (const Status added = add_item(slo, base::lower_case(item)); !added.ok()) {
      return failure(ErrorKind::usage, "cannot read \"{}\" in the SLO: {}", item, added.error().message);
    }
  }
  return slo;
}

Slo Slo::chat() { return *parse("chat"); }

int64_t Slo::requests_needed(double cancel_share) const {
  double needed = 1;
  for (const Limit& limit : limits) {
    if (limit.metric != Metric::itl) needed = std::max(needed, static_cast<double>(limit.values_needed()));
  }
  // The share that is cancelled holds only to within a few requests.
  if (cancel_share > 0 && cancel_share < 1) needed = (needed + 3) / (1 - cancel_share);
  return std::llround(std::min(std::ceil(needed), 1e18));
}

std::string Slo::text() const {
  std::string result;
  for (const Limit& limit : limits) result += limit.text() + ",";
  return fmt::format("{}errors={:.12g}%", result, 100 * errors);
}

bool Slo::admits(const Record& record) const {
  return succeeded(record) && std::ranges::none_of(limits, [&](const Limit& limit) { return limit.missed_by(record); });
}

std::optional<Slo> slo_of(const Run& run) {
  // Runs of 0.1.0 spell a preset out as ttft, but their settings have its name.
  const auto given = run.settings.find("slo");
  const bool is_preset = !run.slo.empty() && given != run.settings.end() && given->second.size() == 1 &&
                         std::ranges::count(kPresets, given->second.front(), &Preset::name) > 0;
  const Result<Slo> slo = Slo::parse(is_preset ? given->second.front() : run.slo);
  return slo.ok() ? std::optional(*slo) : std::nullopt;
}

std::string Verdict::sentence() const {
  if (!met && !error_rate) return "Target not judged: no request finished.";
  std::vector<std::string> clauses;
  if (!errors_met || limits.empty()) {
    clauses.push_back(fmt::format("{} of the requests failed, {} {}", format_share(error_rate),
                                  errors_met ? "within" : "over", format_share(slo.errors)));
  }
  for (const LimitVerdict& limit : limits) {
    if (limit.met == met) clauses.push_back(clause_of(limit));
  }
  return fmt::format("Target {}: {}.", !met ? "not judged" : *met ? "met" : "missed", base::join(clauses, "; "));
}

Verdict judge(const Records& records, const Slo& slo) {
  Verdict verdict{.slo = slo};
  const auto errors = std::ranges::count_if(records, [](const Record* record) { return failed(*record); });
  const auto successes = std::ranges::count_if(records, [](const Record* record) { return succeeded(*record); });
  if (errors + successes > 0)
    verdict.error_rate = static_cast<double>(errors) / static_cast<double>(errors + successes);
  verdict.errors_met = verdict.error_rate.value_or(0) <= slo.errors + 1e-12;
  for (const Limit& limit : slo.limits) {
    verdict.limits.push_back(slo.tentative ? judge_as_measured(limit, records) : judge_limit(limit, records));
  }

  const auto any_is = [&](std::optional<bool> met) {
    return std::ranges::any_of(verdict.limits, [&](const LimitVerdict& limit) { return limit.met == met; });
  };
  if (!verdict.errors_met || any_is(false)) {
    verdict.met = false;
  } else if (verdict.error_rate && !any_is(std::nullopt)) {
    verdict.met = true;
  }
  return verdict;
}

Verdict judge(const Run& run, int phase, const Slo& slo) { return judge(records_of(run, phase), slo); }

}  // namespace miser::run
