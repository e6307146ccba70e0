#include "loop/measure/budget.h"

#include <cmath>

#include "core/run/usage.h"

namespace miser::measure {

run::Tokens planned_tokens(const Turn& turn) {
  return {.prompt = turn.prompt_tokens, .output = turn.call.max_tokens.value_or(0)};
}

std::optional<double> Budget::reserve(run::Tokens planned, double now) {
  if (counted_prompts_ > planned_prompts_ && planned_prompts_ > 0) {
    const double likely = planned.prompt.value_or(0) * counted_prompts_ / planned_prompts_;
    planned.prompt = static_cast<int>(std::ceil(std::fmin(likely, 1e9)));
  }
  const double cost = run::token_cost(planned, prices_).value_or(0);
  if (limit_ && spent(now).value_or(0) + reserved_ + cost > *limit_) return std::nullopt;
  reserved_ += cost;
  return cost;
}

void Budget::settle(double reserved, const run::Tokens& planned, const run::Record& record) {
  using run::Outcome;
  reserved_ -= reserved;
  const Outcome outcome = record.outcome;
  if (outcome == Outcome::connection || outcome == Outcome::refused || outcome == Outcome::http) return;
  // An endpoint may go on to the end of a reply that nobody reads, and bill it.
  const double counted = run::token_cost(record.tokens, prices_).value_or(0);
  settled_ += outcome == Outcome::ok ? counted : std::fmax(counted, reserved);
  if (record.tokens.estimated || !record.tokens.prompt) return;
  planned_prompts_ += planned.prompt.value_or(0);
  counted_prompts_ += *record.tokens.prompt;
}

std::optional<double> Budget::spent(double now) const {
  if (!prices_.input && !prices_.output && !prices_.hourly) return std::nullopt;
  return settled_ + prices_.hourly.value_or(0) * now / 3600e3;
}

}  // namespace miser::measure
