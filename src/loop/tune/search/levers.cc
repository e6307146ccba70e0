#include "loop/tune/search/levers.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <map>
#include <set>
#include <utility>

#include "core/base/words.h"
#include "core/run/timing.h"
#include "core/run/units.h"

namespace miser::tune {
namespace {

using Facts = Levers::Facts;
using isolate::Cause;

constexpr double kUnlimitedGapMs = 250;  // the gap between tokens that is allowed if the target sets none
constexpr double kSlowestDraft = 0.35;   // of the model's time for a token
constexpr double kLongTail = 3;          // the slowest first tokens over the median

Change setting(std::string name, const auto& value, std::string effect) {
  return {.values = {{std::move(name), {fmt::format("{}", value)}}}, .effect = std::move(effect)};
}

Ladder numbers(const Facts& facts, const char* name, const std::vector<int>& values, fmt::format_string<int> effect) {
  Ladder ladder;
  for (int value : values) {
    if (facts.space.allows(name, value)) ladder.push_back(setting(name, value, fmt::format(effect, int{value})));
  }
  return ladder;
}

std::vector<int> shares_of(int whole, std::initializer_list<double> shares) {
  std::vector<int> parts;
  for (const double share : shares) {
    const auto part = static_cast<int>(share * whole);
    if (parts.empty() || part != parts.back()) parts.push_back(part);
  }
  return parts;
}

bool limits_gaps(const run::Limit& limit) {
  return limit.metric == run::Metric::itl || limit.metric == run::Metric::tpot;
}

// The server's own targets, with these in place of those of their kinds.
Change server_targets(const Config& config, const std::vector<run::Limit>& limits, std::string effect) {
  std::vector<std::string> texts;
  if (const Result<run::Slo> own = run::Slo::parse(config.text("slo")); own.ok()) {
    for (const run::Limit& old : own->limits) {
      if (std::ranges::count(limits, limits_gaps(old), limits_gaps) == 0) texts.push_back(old.text());
    }
  }
  for (const run::Limit& limit : limits) texts.push_back(limit.text());
  return setting("slo", base::join(texts, ","), std::move(effect));
}

Ladder prefix_cache(const Facts&, const Config&) {
  return {setting("prefix-cache", true, "Prompts that begin alike share the work on that beginning.")};
}

Ladder warm_prompts(const Facts& facts, const Config& config) {
  std::vector<std::string> files = config.list("warm");
  const std::string& file = facts.traits.warm_file;
  if (file.empty() || !config.on("prefix-cache") || std::ranges::count(files, file) > 0) return {};
  files.push_back(file);
  return {{.values = {{"warm", files}}, .effect = "The shared instructions are computed before the first request."}};
}

Ladder response_cache(const Facts& facts, const Config&) {
  const bool is_simulated = !facts.space.has("upstream") && !facts.traits.application;
  if (!is_simulated && !facts.traits.repeats) return {};
  return {setting("response-cache", true, "A repeated greedy or seeded request gets the stored reply.")};
}

Ladder speculation(const Facts&, const Config&) {
  return {setting("speculate", true, "Draft tokens are checked several to a step.")};
}

Ladder draft_model(const Facts& facts, const Config& config) {
  Ladder ladder;
  for (const Traits::Model& model : facts.traits.models) {
    if (!config.on("speculate") || !model.may_draft || model.time > kSlowestDraft || model.operand == config.model)
      continue;
    ladder.insert(ladder.begin(), setting("draft", model.operand.substr(model.operand.find('=') + 1),
                                          "A smaller model drafts tokens, which this one checks."));
  }
  return ladder;
}

Ladder max_sequences(const Facts& facts, const Config&) {
  return numbers(facts, "max-sequences", {64, 256, 32, 16, 8, 4, 2, 1}, "Up to {} requests run at once.");
}

// Decode and prefill share each step. A shorter step narrows the gaps between tokens and delays first tokens.
Ladder step_budget(const Facts& facts, const Config& config) {
  const auto given = std::ranges::find_if(facts.slo.limits, limits_gaps);
  const bool limited = given != facts.slo.limits.end();
  const std::vector<double> gaps =
      limited ? std::vector{given->ms, 0.8 * given->ms, 0.6 * given->ms} : std::vector{kUnlimitedGapMs};
  Ladder ladder;
  for (const double gap : gaps) {
    run::Limit limit = limited ? *given : run::Limit{run::Metric::itl, 99};
    limit.ms = std::ceil(gap);
    ladder.push_back(
        server_targets(config, {limit},
                       fmt::format("Each step reads as much of the prompts as leaves streams a token every {}.",
                                   run::format_ms(limit.ms))));
  }
  return ladder;
}

Ladder step_tokens(const Facts& facts, const Config&) {
  return numbers(facts, "step-tokens", {512, 128, 64, 32, 16, 8}, "A step has at most {} tokens.");
}

Ladder deadlines(const Facts& facts, const Config& config) {
  std::vector<run::Limit> limits = facts.slo.limits;
  std::erase_if(limits, limits_gaps);
  if (limits.empty()) return {};
  return {server_targets(config, limits, "The server orders its work by the target, and refuses what would be late.")};
}

Ladder no_refusals(const Facts& facts, const Config& config) {
  Change change = setting("max-queue", facts.space["max-queue"].preset, "Requests wait instead of being refused.");
  if (config.number("max-queue") >= base::parse_number<double>(facts.space["max-queue"].preset)) change.values.clear();
  for (const char* name : {"max-queue-delay", "slo", "reply-timeout"}) {
    if (!config.list(name).empty()) change.values[name] = {};
  }
  return {change};
}

Ladder priority_share(const Facts& facts, const Config&) {
  const std::string effect = "This share of the server is kept for the service tier `priority`.";
  if (!facts.traits.priorities) return {setting("priority-share", 0, "No part of the server is kept idle.")};
  return {setting("priority-share", 0, effect), setting("priority-share", 0.25, effect),
          setting("priority-share", 0.5, effect)};
}

Ladder with_delimiter(Ladder ladder, const Facts& facts) {
  if (facts.traits.delimiter.empty()) return ladder;
  for (Change& change : ladder) change.values["document-delimiter"] = {facts.traits.delimiter};
  return ladder;
}

Ladder drop_repeats(const Facts& facts, const Config&) {
  if (!facts.traits.history) return {};
  return with_delimiter({setting("drop-repeats", true, "Passages that a chat already holds are left out.")}, facts);
}

Ladder keep_documents(const Facts& facts, const Config&) {
  std::vector<int> counts;
  for (int count = facts.traits.documents; count > 1;) counts.push_back(count = (count + 1) / 2);
  return with_delimiter(
      numbers(facts, "keep-documents", counts, "A prompt keeps the most relevant {} of its documents."), facts);
}

Ladder prompt_budget(const Facts& facts, const Config&) {
  if (!facts.traits.history) return {};
  return numbers(
      facts, "prompt-budget",
      shares_of(facts.traits.context > 0 ? std::min(facts.longest_prompt, facts.traits.context) : facts.longest_prompt,
                {0.75, 0.5, 0.25}),
      "A chat's oldest turns are dropped until its prompt has at most {} tokens.");
}

Ladder output_cap(const Facts& facts, const Config&) {
  return numbers(facts, "output-cap", shares_of(facts.longest_reply, {0.85, 0.7, 0.5, 0.35, 0.25}),
                 "Replies end after {} tokens.");
}

Ladder kv_precision(const Facts&, const Config& config) {
  if (config.text("device") == "cuda") return {};
  return {setting("kv", "q8", "The KV cache has 8 bits a value.")};
}

// The declaration lists the types from the most bits to the fewest, and then `none`.
Ladder quantize(const Facts& facts, const Config&) {
  Ladder ladder;
  for (const std::string& type : base::split(facts.space["quant"].type.choices, '|')) {
    if (type != "none")
      ladder.push_back(setting("quant", type, "Weights have fewer bits, so each token reads less memory."));
  }
  return ladder;
}

Ladder smaller_model(const Facts& facts, const Config& config) {
  Ladder ladder;
  for (const Traits::Model& model : facts.traits.models) {
    if (model.time >= 1) continue;
    ladder.push_back({.model = model.operand, .effect = "A faster model answers under the same name."});
    if (!config.list("draft").empty()) ladder.back().values["draft"] = {};
  }
  return ladder;
}

// The rest are for a gateway or an ONNX model. They cannot be simulated, so each is offered only where it may help.

Ladder predicted_balance(const Facts&, const Config& config) {
  if (config.list("upstream").size() < 2) return {};
  return {setting("balance", "predicted", "A request goes where its first token is predicted to come soonest.")};
}

Ladder hedging(const Facts& facts, const Config&) {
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

Ladder keeping_warm(const Facts&, const Config&) {
  return {setting("keep-warm", "30s",
                  "An idle upstream is asked for a token now and then, so that it keeps its model loaded.")};
}

// Each rung lets the small model answer more of the requests.
Ladder cascade(const Facts& facts, const Config& config) {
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

Ladder batch_size(const Facts&, const Config& config) {
  const double rows = config.number("max-batch").value_or(1);
  return {setting("max-batch", rows < 32 ? 32 : 4 * rows, "More requests share a run, and its fixed cost."),
          setting("max-batch", 1, "Each request runs alone, so none waits for the others of its run.")};
}

Ladder no_window(const Facts&, const Config& config) {
  if (config.list("batch-window").empty()) return {};
  return {
      {.values = {{"batch-window", {}}}, .effect = "No request waits for company unless the traffic makes that pay."}};
}

Ladder all_threads(const Facts&, const Config& config) {
  if (config.list("threads").empty()) return {};
  return {{.values = {{"threads", {}}}, .effect = "A run uses every core."}};
}

// How tuning pulls a lever of isolate/levers.h.
struct LadderMaker {
  std::string_view lever;
  Ladder (*make)(const Facts&, const Config&);
  std::string_view needs;  // a setting that only the kinds of server with this lever have
};

// In the order in which they are tried.
constexpr auto kLadderMakers = std::to_array<LadderMaker>({
    {"prefix_cache", prefix_cache, "quant"},
    {"warm_prompts", warm_prompts, "quant"},
    {"response_cache", response_cache, "response-cache"},
    {"speculation", speculation, "quant"},
    {"draft_model", draft_model, "quant"},
    {"no_refusals", no_refusals, "threads"},
    {"step_budget", step_budget, "quant"},
    {"max_sequences", max_sequences, "quant"},
    {"step_tokens", step_tokens, "quant"},
    {"priority_share", priority_share, "quant"},
    {"deadlines", deadlines, "quant"},
    {"drop_repeats", drop_repeats, "drop-repeats"},
    {"keep_documents", keep_documents, "keep-documents"},
    {"prompt_budget", prompt_budget, "prompt-budget"},
    {"output_cap", output_cap, "output-cap"},
    {"kv_precision", kv_precision, "quant"},
    {"quantize", quantize, "quant"},
    {"smaller_model", smaller_model, "quant"},
    {"keep_warm", keeping_warm, "upstream"},
    {"balance", predicted_balance, "upstream"},
    {"hedge", hedging, "upstream"},
    {"cascade", cascade, "upstream"},
    {"batch_window", no_window, "max-batch"},
    {"threads", all_threads, "max-batch"},
    {"max_batch", batch_size, "max-batch"},
});

}  // namespace

Levers::Levers(SettingSpace space, Traits traits, run::Slo slo, const run::Run& untuned)
    : facts_{traits.application.value_or(extents_of(untuned.requests, traits.context)), std::move(space),
             std::move(traits), std::move(slo)} {}

std::vector<Levers::PassedOver> Levers::passed_over(const Config& config) const {
  if (facts_.traits.repeats || !facts_.traits.unstored_repeats || !config.values.contains("response-cache")) return {};
  return {PassedOver{"response_cache",
                     "Requests to the model repeat, but the cache stores none of their replies. It takes those with a "
                     "temperature of 0 or a seed that do not opt out; --response-cache-sampled adds the sampled ones, "
                     "so that a repeat gets the same sample."}};
}

std::vector<Ladder> Levers::against(std::optional<Cause> cause, Tradeoff tradeoff, const Config& config) const {
  // No lever reaches an application's own stages, or the way to it.
  if (facts_.traits.application && (cause == Cause::application || cause == Cause::network)) return {};
  const bool exact = tradeoff == Tradeoff::none;
  // A server refuses requests when its queue is too long, so what shortens the queue also helps against errors.
  const auto answers = [&](Cause each) {
    return !cause || cause == Cause::unknown || each == cause || (each == Cause::queue && isolate::is_failure(*cause));
  };
  std::vector<Ladder> all;
  for (const LadderMaker& maker : kLadderMakers) {
    const isolate::Lever& lever = isolate::tuned_lever(maker.lever);
    if (!facts_.space.has(maker.needs) || lever.tradeoff != tradeoff || std::ranges::none_of(lever.causes, answers))
      continue;
    Ladder ladder = maker.make(facts_, config);
    for (int rung = 0; Change & change : ladder) {
      change.lever = lever.tuning_id;
      change.rung = rung++;
      change.lossy = !exact;
    }
    // A lossy lever never returns to a milder rung than the one in force.
    const auto is_in_force = [&](const Change& change) { return change.applied_to(config) == config; };
    const auto current = std::ranges::find_if(ladder, is_in_force);
    if (current != ladder.end()) ladder.erase(exact ? current : ladder.begin(), current + 1);
    if (!ladder.empty()) all.push_back(std::move(ladder));
  }
  return all;
}

}  // namespace miser::tune
