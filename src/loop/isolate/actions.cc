#include <algorithm>
#include <bit>
#include <cmath>
#include <utility>
#include <vector>

#include "core/run/units.h"
#include "core/run/usage.h"
#include "loop/isolate/levers.h"
#include "loop/isolate/replay.h"

namespace miser::isolate {
namespace {

constexpr size_t kMostActions = 5;
constexpr double kLeastGain = 0.03;  // of the figure

// The share of some work that a lever removes. It is a range where the run cannot show how well the lever will work.
struct Effect {
  Effect(double exactly) : worst(exactly), likely(exactly), best(exactly) {}  // NOLINT(google-explicit-constructor)
  Effect(double least, double usual, double most) : worst(least), likely(usual), best(most) {}

  double worst, likely, best;
};

struct Changes {
  Change worst, likely, best;
};

Changes exactly(const Change& change) { return {change, change, change}; }

Changes removing(std::initializer_list<Activity> activities, Effect effect) {
  Changes changes;
  for (const Activity activity : activities) {
    changes.worst.removed[activity] = effect.worst;
    changes.likely.removed[activity] = effect.likely;
    changes.best.removed[activity] = effect.best;
  }
  return changes;
}

// Streams stall while other requests' prompts are prefilled.
Changes less_prefill(Effect effect) { return removing({Activity::prefill, Activity::stall}, effect); }
Changes less_decode(Effect effect) { return removing({Activity::decode, Activity::reasoning}, effect); }

// Prefill is not quite proportional to its tokens: a forward pass stays, and attention grows with the context.
Changes fewer_tokens(double share) { return less_prefill({0.8 * share, share, std::min(1.15 * share, 1.0)}); }

int power_of_two_over(double count) {
  return static_cast<int>(std::bit_ceil(static_cast<uint32_t>(std::clamp(count, 1.0, 0x1p20))));
}

// Offers every lever that applies, and keeps those that would move the figure most.
class ActionRanker {
 public:
  explicit ActionRanker(const Finding& finding)
      : finding_(finding),
        budget_(*finding.budget),
        replay_(*finding.replay),
        metric_(budget_.limit().metric),
        endpoint_(finding.run().endpoint) {}

  std::vector<Action> advise() {
    if (2 * budget_.unanswered_records().size() > budget_.slow_count()) {
      return {advised_lever("less_reasoning")
                  .action_for(endpoint_,
                              "Turn reasoning off, lower its budget, or raise max_tokens, so that the answer begins.")};
    }
    path();
    warmth();
    capacity();
    if (endpoint_.api == "tensors") tensors();
    if (finding_.diagnosis.prompt) prompts(*finding_.diagnosis.prompt);
    if (endpoint_.api != "embeddings" && endpoint_.api != "tensors") replies();
    if (metric_ == run::Metric::itl) stalls();
    if (budget_.share(Cause::jitter) > 0) hedge();
    offer("smaller_model",
          removing({Activity::prefill, Activity::stall, Activity::decode, Activity::reasoning}, {0.3, 0.5, 0.55}),
          "Use a model of half the size, or hardware of twice the speed.");

    std::ranges::stable_sort(offers_, std::greater(), &Offer::rank);
    std::vector<Action> actions;
    if (offers_.empty() || is_hidden()) actions.push_back(look_inside());
    for (auto& [action, changes, rank] : offers_) {
      if (actions.size() == kMostActions) break;
      action.predicted = replay_.predict(changes.worst, changes.likely, changes.best);
      if (budget_.given_up() > 0) action = {action.lever, action.advice, action.setting};
      actions.push_back(std::move(action));
    }
    return actions;
  }

 private:
  struct Offer {
    Action action;
    Changes changes;
    double rank = 0;
  };

  // Returns the action if it gains enough to be kept.
  Action* offer(std::string_view lever, const Changes& changes, std::string advice, int value = 0) {
    const double gain = budget_.figure() - replay_.figure(changes.likely);
    return gain > kLeastGain * budget_.figure() ? keep(lever, changes, std::move(advice), gain, value) : nullptr;
  }

  Action* keep(std::string_view lever, const Changes& changes, std::string advice, double gain, int value = 0) {
    const Lever& known = advised_lever(lever);
    // The gain of a lever that costs something counts half in the ranking.
    offers_.push_back({known.action_for(endpoint_, std::move(advice), value, budget_.limit().text()), changes,
                       known.tradeoff == Tradeoff::none ? gain : gain / 2});
    offers_.back().action.gain_ms = gain;
    return &offers_.back().action;
  }

  // Whether the run shows neither where the cause's time goes nor a lever against it.
  bool is_hidden() const {
    const Cause cause = finding_.diagnosis.cause;
    const auto ends_jitter = [](const Offer& each) {
      return each.action.lever == "hedge" || each.action.lever == "end_freezes";
    };
    return cause == Cause::unknown || (cause == Cause::jitter && std::ranges::none_of(offers_, ends_jitter));
  }

  Action look_inside() const {
    if (finding_.attribution.waits.drift())
      return {"look_inside", "Measure again when the endpoint's speed is steady."};
    return {"look_inside",
            "Look inside the application: give miser its traces (--watch receives them), or put `miser edge` between "
            "it and its "
            "model and read /miser/diagnosis."};
  }

  // Each hedge is another request to pay for, so it takes the longest delay that does nearly as well as the shortest.
  void hedge() {
    std::vector<double> firsts = run::sample_of(run::Metric::ttft, finding_.records).values();
    if (firsts.empty()) return;
    std::ranges::sort(firsts);
    const auto after = [&](double p) { return Change{.hedge_after = std::ceil(run::percentile_of_sorted(firsts, p))}; };
    double p = 50;
    // A later hedge must keep most of the gain.
    const double soonest = replay_.figure(after(p));
    const double enough =
        std::max(std::min(1.1 * soonest, soonest + 0.2 * (budget_.figure() - soonest)), 0.8 * budget_.limit().ms);
    const bool gains = budget_.figure() - soonest > kLeastGain * budget_.figure();
    for (const double later : {70, 80, 85, 90}) p = gains && replay_.figure(after(later)) <= enough ? later : p;
    const double delay = *after(p).hedge_after;
    const std::string advice = fmt::format(
        "Send a request a second time if it has no first token after {}, and cancel the slower. That adds "
        "about {:.0f}% more requests, and helps only if the second is not slow for the same reason.",
        run::format_ms(delay), 100 - p);
    Action* action = offer("hedge", exactly(after(p)), advice);
    if (action == nullptr && finding_.diagnosis.cause == Cause::jitter) {
      // Both attempts may be slow too often for the percentile to move, though far fewer requests miss.
      const double missed = replay_.missed_share({});
      const double left = replay_.missed_share(after(p));
      if (left >= 0.5 * missed) return;
      action = keep("hedge", exactly(after(p)),
                    fmt::format("{} It cuts the misses from {} to about {}, which is too little for {}.", advice,
                                run::format_share(missed), run::format_share(left), budget_.limit().name()),
                    std::max(budget_.figure() - replay_.figure(after(p)), 0.0));
    }
    if (action == nullptr) return;
    action->setting =
        fmt::format("miser edge URL --hedge-after {:.0f}ms --hedge-budget {:.2f}", delay, (110 - p) / 100);
  }

  void stages() {
    const run::Records slow = budget_.slow_records();
    const std::vector<run::Stage> stages = mean_stages(slow);
    if (stages.empty()) return;
    if (stages_overlap(slow)) {
      offer("shorten_stage", removing({Activity::stages}, 0.5),
            "Halve all the stages. They overlap, so shortening one alone gains little.");
      return;
    }
    double all = 0;
    for (const run::Stage& stage : stages) all += stage.ms;
    offer("shorten_stage", removing({Activity::stages}, all > 0 ? stages.front().ms / all / 2 : 0),
          fmt::format("Halve the stage {}, or cache its results.", stages.front().name));
  }

  void path() {
    offer("lighter_client", removing({Activity::lag}, 1),
          "Measure again from a machine with an idle core, or at a lower rate.");
    offer("reuse_connections", removing({Activity::set_up}, 1),
          "Keep connections open between requests, in the client, the proxy and the server.");
    offer("move_closer", removing({Activity::round_trip, Activity::set_up}, {0.5, 0.9, 1}),
          "Serve from nearer the users, or take the slow proxy out of the path.");
    // A burst shows how long its chunks were held only to within a step.
    const double step = 1 / (finding_.attribution.step_times.buffer().value_or(kLeastBuffer) - 1);
    offer("stop_buffering", removing({Activity::buffering}, {1 - step / 2, 1, 1 + 2 * step}),
          "Make the proxy pass each chunk on at once: turn off its compression and buffering (in nginx, "
          "proxy_buffering off).");
    stages();
    offer("shorten_application", removing({Activity::fixed_delay}, 0.5),
          "Halve the work before the model, such as retrieval, moderation or a gateway's checks.");
    offer("end_freezes", removing({Activity::frozen}, 1),
          "Find what pauses the endpoint, such as garbage collection, a periodic job or a reload, or send requests to "
          "another replica meanwhile.");
  }

  // The most requests that would have been open at once without their cold starts.
  int instances_needed() const {
    std::vector<std::pair<double, int>> changes;
    for (const run::Record* record : finding_.records) {
      changes.emplace_back(record->sent, 1);
      changes.emplace_back(record->ended - finding_.attribution.waits.of(*record)[Activity::cold], -1);
    }
    std::ranges::sort(changes);
    int open = 0;
    int most = 1;
    for (const auto& [moment, change] : changes) most = std::max(most, open += change);
    return most;
  }

  void warmth() {
    if (finding_.attribution.waits.holds().kind == Holds::Kind::new_instance) {
      offer("keep_warm", removing({Activity::cold}, 1),
            fmt::format("Keep warm capacity for {} requests at once, as provisioned concurrency or a minimum of "
                        "instances, or let one instance take several requests.",
                        instances_needed()));
    } else if (finding_.attribution.waits.cold_after()) {
      offer("keep_warm", removing({Activity::cold}, 1),
            "Keep the model loaded, and at least one replica up, while no requests come.");
    } else {
      offer("warm_up", removing({Activity::cold}, 1),
            "Load the model and send it a few requests before it takes traffic, and then keep it loaded.");
    }
  }

  void capacity() {
    if (const Holds& holds = finding_.attribution.waits.holds(); holds.kind == Holds::Kind::pace) {
      offer(
          "raise_rate_limit", exactly({.allowed_rate = 2}),
          fmt::format("Double the rate limit of about {} requests a second, spread the requests over two accounts, or "
                      "send half as many.",
                      run::format_number(1000 / holds.ms)));
    }
    const std::optional<int> slots = replay_.slots();
    const auto wanted =
        static_cast<int>(std::min<int64_t>(power_of_two_over(most_open(finding_)), int64_t{8} * slots.value_or(0)));
    if (short_of_kv_memory(finding_)) {
      const int running = std::max(finding_.attribution.occupancy.most_streams(), 1);
      offer("kv_memory", {{.slots = running * 3 / 2}, {.slots = 2 * running}, {.slots = 2 * running}},
            "Make room for twice the tokens in the KV cache, with more memory or 8-bit values.");
    } else if (slots && wanted > *slots && endpoint_.api != "tensors") {
      offer("more_slots", exactly({.slots = wanted}),
            fmt::format("Let {} requests run at once instead of {}; each stream may be slower.", wanted, *slots),
            wanted);
    }
    if (metric_ == run::Metric::itl || budget_.slow()[Activity::stall] + budget_.slow().of(Cause::queue) <= 0) return;
    Changes doubled = removing({Activity::stall}, 0.5);
    doubled.worst.replicas = doubled.likely.replicas = doubled.best.replicas = 2;
    offer("add_replica", doubled, "Double the replicas or the reserved capacity, or halve the load.");
  }

  void prompts(const PromptTokens& prompt) {
    const double cached = prompt.cached.value_or(finding_.attribution.waits.seems_to_cache() ? prompt.repeated : 0);
    const double prefilled = std::max(prompt.total() - cached, 1.0);
    const bool always_caches = model_server(endpoint_) == "miser" || model_server(endpoint_) == "sglang" ||
                               model_server(endpoint_) == "ollama";
    offer("prefix_cache", fewer_tokens(std::max(prompt.repeated - cached, 0.0) / prefilled),
          fmt::format("{}: {:.0f} tokens of each prompt repeat an earlier one and are read again.",
                      always_caches ? "Give the prefix cache more memory, and send a conversation to one replica"
                                    : "Cache prompt prefixes",
                      prompt.repeated - cached));
    if (model_server(endpoint_) == "miser") earlier_prefill(prompt, cached, prefilled);
    const double constant = prompt.tools + prompt.system;
    const double unshared = std::max(constant - std::max(prompt.repeated, cached), 0.0) / prefilled;
    offer("stable_prefix", less_prefill({0, unshared / 2, unshared}),
          "Start every prompt with the same tools and system text, and put what varies after them, so that a cache can "
          "hold them.");

    // In the order of a prompt, since a cache covers its start.
    double covered = cached;
    const auto trim = [&](std::string_view lever, double tokens, std::string_view what, std::string_view how) {
      const double uncached = std::max(tokens - std::exchange(covered, std::max(covered - tokens, 0.0)), 0.0);
      offer(lever, fewer_tokens(uncached / prefilled / 2),
            fmt::format("Halve the {:.0f} tokens of {}: {}.", tokens, what, how));
    };
    trim("trim_tools", prompt.tools, "tools", "offer only those that a request may need");
    trim("trim_system", prompt.system, "system text", "drop examples and repeated rules");
    trim("trim_history", prompt.history, "history", "keep the latest turns and a summary");
    trim("trim_documents", prompt.documents, "documents", "retrieve fewer or shorter passages");
    trim("trim_question", prompt.question, "the last message", "send only what the answer needs");
  }

  // A cache that hits at all is on, so what repeats and misses was evicted, or went to another replica.
  void earlier_prefill(const PromptTokens& prompt, double cached, double prefilled) {
    if (cached <= 0) return;
    const double evicted = std::max(prompt.repeated - cached, 0.0) / prefilled;
    if (run::highest_sample(finding_.run(), "disk_pages", run::window_around(finding_.records)) == 0) {
      offer("disk_cache", less_prefill({0, 0.8 * evicted, 0.95 * evicted}),
            "Keep the prefix cache on disk too, so that it outlasts eviction and restarts.");
    }
    if (prompt.history <= 0) return;
    const double typed = std::min(prompt.question / prefilled, 1.0);
    offer("prefill_ahead", removing({Activity::prefill}, {0, typed / 2, typed}),
          "While the user types or speaks, send the conversation so far with max_tokens: 0, so that it is prefilled "
          "before the message is sent.");
  }

  void tensors() {
    if (budget_.share(Cause::queue) > 0) {
      offer("larger_batches", less_prefill({0, 0.15, 0.5}),
            "Let more requests share a run, if the model's first dimension is open.");
    }
    offer("quantize_graph", less_prefill({0, 0.4, 0.65}),
          "Quantise the model to 8 bits with ONNX Runtime's tools, and check the quality.");
    offer("smaller_inputs", less_prefill({0.3, 0.45, 0.6}),
          "Halve the inputs, such as an image's area or a sequence's length.");
  }

  void replies() {
    const bool per_token = metric_ == run::Metric::itl || metric_ == run::Metric::tpot;
    offer("quantize", less_decode({0.1, 0.35, 0.5}), "Use weights of half the bits, and check the quality.");
    if (model_server(endpoint_) != "ollama" && metric_ != run::Metric::itl) {
      offer("speculate", less_decode({0, 0.15, 0.5}),
            model_server(endpoint_) == "miser"
                ? "Let a model of a tenth the size draft tokens."
                : "Turn on speculative decoding, which helps most where replies quote their prompts.");
    }
    if (!per_token) {
      offer("shorter_replies", removing({Activity::decode}, 0.5),
            "Halve the replies: ask for brevity, and lower max_tokens.");
      offer("less_reasoning", removing({Activity::reasoning}, 1), "Turn reasoning off, or lower its budget.");
    }
    if (!endpoint_.streamed && metric_ != run::Metric::total) {
      offer("stream", exactly({.streams = true}), "Stream the reply.");
    }
    if (per_token) fewer_slots();
  }

  // A run may pass through half its streams only while they start or end, when steps are not typical. So the step is
  // also read off the line between one stream and the most.
  void fewer_slots() {
    const StepTimes& steps = finding_.attribution.step_times;
    const int most = finding_.attribution.occupancy.most_streams();
    if (most < 2 || loaded_step(finding_) <= 0) return;
    const int half = most / 2;
    const double alone = *steps.step(1);
    const double full = *steps.step(most);
    const double on_line = alone + (full - alone) * (half - 1) / (most - 1);
    const double likely = std::min(on_line, *steps.step(half));
    if (likely >= (1 - kLeastGain) * full) return;
    offer(
        "fewer_slots",
        {{.longest_step = (on_line + full) / 2}, {.longest_step = likely}, {.longest_step = (3 * likely + alone) / 4}},
        fmt::format("Run at most {} requests at once; first tokens will wait longer unless replicas are added.", half),
        half);
  }

  // The largest piece of a prompt that fits into a gap beside the step itself.
  void stalls() {
    constexpr int kLeastChunk = 16;
    constexpr int kUsualChunk = 128;
    const double room = std::max(budget_.limit().ms - loaded_step(finding_), 0.0);
    const double per_token = finding_.attribution.waits.ms_per_prompt_token();
    const int least = model_server(endpoint_) == "llama.cpp" ? 2 * kLeastChunk : kLeastChunk;  // it raises a lower one
    const int tokens = per_token > 0 ? std::max(power_of_two_over(room / per_token) / 2, least) : kUsualChunk;
    const double stall = std::max(budget_.figure() - loaded_step(finding_), 1e-9);
    const double left = per_token > 0 ? std::min(tokens * per_token / stall, 1.0) : 0.5;
    offer("prompt_chunk", removing({Activity::stall}, {std::max(1 - 1.5 * left, 0.0), 1 - left, 1 - 0.7 * left}),
          fmt::format(
              "Read prompts in pieces of {} tokens between the steps of running streams; first tokens will come a "
              "little later.",
              tokens),
          tokens);
    offer("separate_prefill", removing({Activity::stall}, {0.7, 0.9, 1}),
          "Send long prompts to a replica of their own.");
  }

  const Finding& finding_;
  const LimitBudget& budget_;
  const Replay& replay_;
  const run::Metric metric_;
  const run::Endpoint& endpoint_;
  std::vector<Offer> offers_;
};

// miser refuses a request that would be late however long its queue may grow.
bool refused_as_late(const run::Record* record) {
  const std::string& code = record->error_code;
  return code == "deadline_unreachable" || code == "target_unreachable" || code == "queue_delay";
}

std::vector<Action> actions_on_errors(const Finding& finding) {
  std::vector<Action> actions;
  const auto add = [&](const std::string& lever, const char* advice) {
    if (std::ranges::count(actions, lever, &Action::lever) > 0) return;
    const int queue = power_of_two_over(8 * most_open(finding));
    actions.push_back(advised_lever(lever).action_for(finding.run().endpoint, advice, queue));
  };
  for (const run::Records& kind : failures_by_kind(finding.records)) {
    const run::Outcome outcome = kind.front()->outcome;
    const auto limited = std::ranges::count_if(
        kind, [&](const run::Record* record) { return rate_limited(*record, finding.run().endpoint); });
    if (2 * limited > std::ssize(kind)) {
      add("raise_rate_limit",
          "Ask for a higher rate limit, spread the requests over several accounts or providers, or send fewer "
          "requests and tokens. More replicas and retries do not help.");
      continue;
    }
    if (outcome == run::Outcome::refused && !std::ranges::all_of(kind, refused_as_late)) {
      add("longer_queue", "Raise the server's queue length, if waiting is better than a refusal.");
    }
    if (outcome == run::Outcome::refused || outcome == run::Outcome::timeout) {
      add("add_replica", "Add replicas or reserved capacity, or lower the load.");
    } else if (outcome == run::Outcome::connection || outcome == run::Outcome::truncated) {
      add("fix_connections", "Look for restarts of the server, and for time or connection limits in the proxy.");
    } else {
      add("fix_errors", "Find the first error in the server's log and fix it, then measure again.");
    }
  }
  return actions;
}

}  // namespace

std::vector<Action> actions_for(const Finding& finding) {
  return finding.budget ? ActionRanker(finding).advise() : actions_on_errors(finding);
}

}  // namespace miser::isolate
