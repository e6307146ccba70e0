#include <algorithm>
#include <array>
#include <cmath>

#include "core/run/units.h"
#include "loop/tune/search/lever_parts.h"

namespace miser::tune {
namespace {

constexpr double kLongTail = 3;  // the slowest first tokens over the median

Ladder predicted_balance(const Levers::Facts& /*facts*/, const Config& config) {
  if (config.list("upstream").size() < 2) return {};
  return {setting("balance", "predicted", "A request goes where its first token is predicted to come soonest.")};
}

Ladder hedging(const Levers::Facts& facts, const Config& /*config*/) {
  if (facts.slow_first_ms < kLongTail * facts.median_first_ms) return {};
  const double ms = std::ceil(2 * facts.median_first_ms);
  Ladder ladder;
  for (const double budget : {0.1, 0.3}) {
    ladder.push_back(setting(
        "hedge-after", fmt::format("{}ms", ms),
        fmt::format(
            "Up to {} of the requests are sent again once their first token is {} late, and the slower is cancelled.",
            run::format_share(budget), run::format_ms(ms))));
    ladder.back().values["hedge-budget"] = {fmt::format("{}", budget)};
  }
  return ladder;
}

Ladder keeping_warm(const Levers::Facts& /*facts*/, const Config& /*config*/) {
  return {setting("keep-warm", "30s",
                  "An idle upstream is asked for a token now and then, so that it keeps its model loaded.")};
}

// From the least that the small model answers to all of it.
Ladder cascade(const Levers::Facts& facts, const Config& config) {
  const std::vector<std::string>& small = facts.traits.small_upstreams;
  if (small.empty()) return {};
  std::vector<std::string> upstreams = config.list("upstream");
  if (std::ranges::count(upstreams, small.front()) == 0) upstreams.insert(upstreams.end(), small.begin(), small.end());
  Ladder ladder;
  for (const std::string_view option : {" confidence=0.8", " confidence=0.5", ""}) {
    ladder.push_back(setting("route", fmt::format("{0}=small>{0}{1}", config.model, option),
                             option.empty() ? "The small model answers."
                                            : "The small model answers first, and the large one where it is unsure."));
    ladder.back().values["upstream"] = upstreams;
  }
  return ladder;
}

Ladder batch_size(const Levers::Facts& /*facts*/, const Config& config) {
  const double rows = config.number("max-batch").value_or(1);
  return {setting("max-batch", rows < 32 ? 32 : 4 * rows, "More requests share a run, and its fixed cost."),
          setting("max-batch", 1, "Each request runs alone, so none waits for the others of its run.")};
}

Ladder no_window(const Levers::Facts& /*facts*/, const Config& config) {
  if (config.list("batch-window").empty()) return {};
  return {
      {.values = {{"batch-window", {}}}, .effect = "No request waits for company unless the traffic makes that pay."}};
}

Ladder all_threads(const Levers::Facts& /*facts*/, const Config& config) {
  if (config.list("threads").empty()) return {};
  return {{.values = {{"threads", {}}}, .effect = "A run uses every core."}};
}

constexpr unsigned kAnyWait =
    kPrefill | kQueue | kBatching | bit_of(isolate::Cause::network) | bit_of(isolate::Cause::application);

constexpr std::array kUnsimulated = {
    Lever{"keep_warm", Levers::Kind::exact, kCold, keeping_warm, "upstream"},
    Lever{"balance", Levers::Kind::exact, kAnyWait, predicted_balance, "upstream"},
    Lever{"hedge", Levers::Kind::exact, kAnyWait | kCold, hedging, "upstream"},
    Lever{"cascade", Levers::Kind::lossy, kPrefill | kQueue | kDecode, cascade, "upstream"},
    Lever{"batch_window", Levers::Kind::exact, kAnyWait | kCold, no_window, "max-batch"},
    Lever{"threads", Levers::Kind::exact, kAnyWait, all_threads, "max-batch"},
    Lever{"max_batch", Levers::Kind::exact, kQueue | kBatching, batch_size, "max-batch"},
};

}  // namespace

std::span<const Lever> unsimulated_levers() { return kUnsimulated; }

}  // namespace miser::tune
