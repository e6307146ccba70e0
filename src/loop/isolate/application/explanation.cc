#include "loop/isolate/application/explanation.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "core/run/statistics.h"
#include "core/run/units.h"
#include "loop/isolate/application/blocking.h"

namespace miser::isolate::application {
namespace {

using run::format_ms;
using run::format_share;

constexpr std::string_view kProbeTheModel = "miser isolate MODEL_SERVER_URL";
constexpr size_t kFewRequests = 20;

class Explainer {
 public:
  Explainer(const Subject& subject, const Budget& budget, Diagnosis& diagnosis)
      : subject_(subject),
        requests_(subject.requests),
        leader_(budget.leader()),
        largest_(budget.items.front().cost),
        node_(requests_.nodes[leader_.node]),
        resource_(subject.resource_of(leader_.node)),
        diagnosis_(diagnosis) {}

  void explain_failures() {
    const auto failed = std::ranges::count_if(subject_.members, &Request::failed);
    say("{} of the {} requests failed, and {} of the failures began in {}{}.", failed, subject_.members.size(),
        format_share(leader_.cost.share), stage(), leader_.cost.cause == Cause::rate_limit ? ", with a 429" : "");
  }

  void explain_time() {
    say("In the slow requests, {} on the critical path is {} in {}{}; in the faster half it is {}.",
        format_ms(leader_.cost.ms), name(leader_.cost.cause), stage(),
        leader_.cost.span == stage() ? "" : fmt::format(" (the span {})", leader_.cost.span),
        format_ms(leader_.cost.typical_ms));
    switch (leader_.cost.cause) {
      case Cause::application:
        if (node_.role == Role::retried) {
          explain_retries();
        } else if (node_.role == Role::call) {
          say("That is the model's time, but it comes from how many calls the application makes one after another.");
        } else {
          explain_own_time();
        }
        break;
      case Cause::prefill:
      case Cause::decode:
        explain_tokens();
        break;
      case Cause::queue:
        explain_queue();
        break;
      case Cause::cold_start:
        explain_cold();
        break;
      case Cause::jitter:
        explain_jitter();
        break;
      case Cause::rate_limit:
        explain_retries();
        break;
      case Cause::unknown:
        explain_unknown();
        break;
      default:
        explain_network();
    }
    explain_delivery();
    explain_background();
    doubt_coverage();
    doubt_blocking();
    doubt_margin();
  }

 private:
  template <class... Args>
  void say(fmt::format_string<Args...> sentence, Args&&... args) {
    diagnosis_.evidence.push_back(fmt::format(sentence, std::forward<Args>(args)...));
  }
  template <class... Args>
  void doubt(fmt::format_string<Args...> sentence, Args&&... args) {
    diagnosis_.doubts.push_back(fmt::format(sentence, std::forward<Args>(args)...));
  }
  void settle_by_probing() { diagnosis_.next_run = kProbeTheModel; }

  const std::string& stage() const { return leader_.cost.stage; }
  const Call& call() const { return requests_.calls[node_.call]; }

  template <class Value>
  double median_of_stage(Value value) const {
    std::vector<double> values;
    for (const Visit& visit : resource_->visits) {
      if (requests_.stage(requests_.nodes[visit.node]) == leader_.stage) values.push_back(value(visit));
    }
    return *run::median(std::move(values));
  }

  // A steady load, such as a fixed number of clients, shows nothing of what load does.
  void doubt_steady_load() {
    if (!resource_ || resource_->slots || resource_->states_queue || resource_->ms_per_open > 0) return;
    const auto found_none = static_cast<size_t>(std::ranges::count(resource_->visits, 0, &Visit::open));
    if (resource_->alone >= 3 || 10 * found_none > resource_->visits.size()) return;
    std::vector<double> loads;
    for (const Visit& visit : resource_->visits) loads.push_back(visit.open + 1);
    if (*run::percentile(loads, 90) >= 1.5 * *run::percentile(loads, 10)) return;
    doubt(
        "Calls of {} ran under a steady load, so a slowdown that all of them share cannot be told from their own time. "
        "Record some requests one at a time.",
        stage());
  }

  void explain_own_time() {
    const Request& request = *std::prev(std::ranges::upper_bound(requests_.all, leader_.node, {}, &Request::first));
    const auto index = static_cast<int>(leader_.node - request.first);
    double longest = 0;
    std::string place;
    const Node* before = nullptr;
    double covered = request.timeline[index].start;
    const auto offer = [&](double until, const Node* after) {
      if (until - covered <= longest || (!before && !after)) return;
      longest = until - covered;
      place = after ? "before " + requests_.path(*after).name : "after " + requests_.path(*before).name;
    };
    for (int i = index + 1; i < request.size(); ++i) {
      if (request.timeline[i].parent != index || !request.timeline[i].awaited) continue;
      offer(request.timeline[i].start, &requests_.node(request, i));
      covered = std::max(covered, request.timeline[i].end);
      before = &requests_.node(request, i);
    }
    offer(request.timeline[index].end, nullptr);
    if (!place.empty()) say("No child span covers that time. Its longest stretch comes {}.", place);
    if (requests_.calls.empty() && std::ranges::none_of(subject_.members, &Request::lost_its_calls)) {
      doubt("No span is marked as a call to a model, so a model's time would count as the application's.");
    }
    doubt_steady_load();
  }

  void explain_tokens() {
    if (!resource_) return;
    const TokenFit& fit = resource_->fit;
    const bool is_prefill = leader_.cost.cause == Cause::prefill;
    const size_t term = is_prefill ? TokenFit::kPrompt : TokenFit::kOutput;
    const double tokens =
        median_of_stage([&](const Visit& visit) { return visit.head.amounts[term] + visit.tail.amounts[term]; });
    if (is_prefill) {
      say("Its median prompt has {:.0f} tokens, {:.0f} of them not cached, and 1,000 take {}.",
          median_of_stage([](const Visit& visit) { return visit.prompt; }), tokens, format_ms(1000 * fit.ms[term]));
    } else if (resource_->knows_outputs) {
      const double reasoning = median_of_stage([&](const Visit& visit) {
        return requests_.calls[requests_.nodes[visit.node].call].reasoning_tokens.value_or(0);
      });
      say("Its median reply has {:.0f} tokens{}, and each takes {}.", tokens,
          reasoning > 0 ? fmt::format(", {:.0f} of them reasoning", reasoning) : "", format_ms(fit.ms[term]));
    }
    if (!is_prefill && resource_->infers_reasoning) {
      doubt(
          "The spans of {} count far more output tokens than their text has, and the rest was taken for reasoning. "
          "Text "
          "that the recorder cut short would look the same.",
          stage());
    }
    const bool measured =
        is_prefill ? call().prefill.has_value() : call().first_token && !(call().reasoning_tokens > 0);
    if (!measured && fit.errors[term] > 0.25 * fit.ms[term]) {
      doubt("The {} of {} vary too little in length to tell {} from {}, so the split rests on the usual proportions.",
            is_prefill ? "prompts" : "replies", stage(), name(leader_.cost.cause),
            call().first_token ? "a fixed delay"
            : is_prefill       ? "decode or a fixed delay"
                               : "prefill or a fixed delay");
      settle_by_probing();
    } else if (!measured && !(resource_->knows_prompts && resource_->knows_outputs)) {
      doubt("The spans of {} lack token counts for their {}.", stage(),
            resource_->knows_prompts ? "replies" : "prompts");
      settle_by_probing();
    }
    doubt_steady_load();
  }

  void explain_network() {
    if (node_.role != Role::caller) return say("That is the time between the client's span and the server's.");
    std::vector<double> held;
    for (const Measured& each : subject_.slow()) held.push_back(each.request->lag_outside);
    if (subject_.awaits_first_token() && *run::median(held) > 0.5 * leader_.cost.ms) {
      return say("The application sends its first token {} before the client has it.", format_ms(run::median(held)));
    }
    say("The client waits that long before the root span begins or after it ends: for the network, a proxy, or "
        "middleware that has no span.");
    doubt_steady_load();
  }

  void explain_queue() {
    if (node_.role == Role::caller) say("Requests wait before their root span begins, as for a web server's workers.");
    if (resource_->states_queue) say("The server's own spans state that wait.");
    if (resource_->slots) {
      say("A call waits when {} {} open, and goes on just as one ends; up to {} were open at once.", *resource_->slots,
          *resource_->slots == 1 ? "other is" : "others are",
          std::ranges::max(resource_->visits, {}, &Visit::open).open + 1);
    }
    if (resource_->ms_per_open <= 0) return;
    say("A call takes {} longer for each other that is open when it starts.", format_ms(resource_->ms_per_open));
    if (!resource_->slots && !resource_->states_queue && !resource_->follows_arrivals) {
      doubt("The slow calls did not follow bursts of arrivals. A slow spell of {} would also leave more calls open.",
            stage());
      if (resource_->is_model) settle_by_probing();
    }
  }

  void explain_cold() {
    if (resource_->cold_after) {
      say("{} calls were slow that came first or after {} or more without one; few others were.", resource_->cold,
          format_ms(resource_->cold_after));
    } else {
      say("The first call was slow, with those that arrived meanwhile; no later one was as slow.");
    }
  }

  void explain_jitter() {
    say("That time follows neither the prompt, the reply, the calls open at once, nor the idle time before.");
    if (!resource_->knows_prompts) {
      doubt("The spans of {} have no prompt lengths, so long prompts would look the same.", stage());
    } else if (!call().shows_attempts) {
      doubt(
          "The spans of {} have no HTTP spans below them, so a retry inside the SDK would look the same. Instrument "
          "the HTTP client.",
          stage());
    }
    settle_by_probing();
  }

  void explain_retries() {
    const auto struck = std::ranges::count_if(subject_.members, [&](const Request* request) {
      return std::ranges::count(
                 std::span(requests_.nodes).subspan(request->first, static_cast<size_t>(request->size())), node_.role,
                 &Node::role) > 0;
    });
    say("{} of the {} requests had an attempt that {}; the time is those attempts and the back-off after them.", struck,
        subject_.members.size(), node_.role == Role::throttled ? "got a 429" : "failed");
  }

  void explain_unknown() {
    if (resource_ && (resource_->knows_outputs || call().first_token) && resource_->knows_prompts) {
      doubt(
          "Each call of {} takes about {} that its tokens do not explain. The network, a proxy, the provider's own "
          "queue or hidden reasoning would all look like that.",
          stage(), format_ms(median_of_stage([&](const Visit& visit) {
            return subject_.costs.parts[visit.node][Part::fixed];
          })));
    } else {
      doubt(
          "The spans of {} lack the token counts that would divide their time. Record gen_ai.usage.input_tokens and "
          "output_tokens; a stream needs include_usage for that.",
          stage());
    }
    settle_by_probing();
  }

  void explain_delivery() {
    if (!subject_.awaits_first_token()) return;
    const auto slow = subject_.slow();
    const auto most_are = [&](auto test) {
      return 2 * static_cast<size_t>(
                     std::ranges::count_if(slow, [&](const Measured& each) { return test(*each.request); })) >
             slow.size();
    };
    const auto delivered = [&](Delivery how) {
      return most_are([&](const Request& each) { return each.delivery == how; });
    };
    if (delivered(Delivery::whole))
      say("The reply is not streamed to the user, so its first token comes at the request's end.");
    if (delivered(Delivery::unrecorded)) {
      doubt(
          "The traces record neither first-token times nor whether the reply is streamed, so the request's end was "
          "taken. Record gen_ai.response.time_to_first_chunk, or judge total.");
    }
    if (delivered(Delivery::estimated)) {
      doubt(
          "The reply is streamed, but no first-token time is recorded, so it was estimated from the token counts. "
          "Record gen_ai.response.time_to_first_chunk.");
    }
    const auto reply_of = [&](const Request& each) -> const Node& { return requests_.node(each, each.reply); };
    if (most_are([](const Request& each) { return each.reply_guessed; })) {
      const Request& one =
          *std::ranges::find_if(slow, [](const Measured& each) { return each.request->reply_guessed; })->request;
      doubt(
          "The traces do not show which call's text the user gets; {} was taken. Add a first_token event to the root "
          "span.",
          requests_.stages.name(requests_.stage(reply_of(one))));
    }
    if (most_are([&](const Request& each) {
          return each.reply >= 0 && requests_.calls[reply_of(each).call].first_token_at_end;
        })) {
      doubt(
          "The model's span gives its end as the first token's time. If the call is streamed, that record is wrong, or "
          "a proxy holds the stream back.");
    }
    if (most_are([](const Request& each) { return each.shown_before_calls; })) {
      doubt(
          "The first chunk is sent before the model is called, so it is no part of the answer. Send such a notice as "
          "an "
          "event of its own, as \"event: status\".");
      withhold_met("the first chunk comes before the model's reply");
    }
    const auto may_be_held = [](const Request& each) {
      const traces::Interval& root = each.timeline[0];
      return each.reply >= 0 && each.streams() && !each.delivery_seen &&
             root.end - each.timeline[each.reply].end > 0.1 * (root.end - root.start);
    };
    if (most_are(may_be_held)) {
      doubt(
          "More work follows the model's streamed reply. If the reply is held back for it, the user waits longer than "
          "shown.");
    }
  }

  void explain_background() {
    const CallPath* longest = nullptr;
    for (int i = 0; i < static_cast<int>(requests_.stages.path_count()); ++i) {
      const CallPath& path = requests_.stages.path(i);
      if (path.outlives_requests() && (!longest || path.ms > longest->ms)) longest = &path;
    }
    if (!longest) return;
    say("{} often goes on after its request has ended, so it counts only where something waited for it.",
        longest->name);
    const auto is_covered = [](const Measured& each) {
      return each.request->reply >= 0 || each.request->from_caller();
    };
    if (std::ranges::none_of(subject_.slow(), is_covered) && !requests_.calls.empty()) {
      doubt(
          "The root span ends before the model's reply does. If the user waits for that reply, the root span should "
          "cover it.");
      withhold_met("the root spans do not cover the replies");
    }
  }

  void withhold_met(std::string_view why) {
    if (diagnosis_.target_met != true) return;
    diagnosis_.target_met.reset();
    diagnosis_.evidence.front() = fmt::format("Target not judged: {}.", why);
  }

  // The requests that were judged may not be all that users waited for.
  void doubt_coverage() {
    if (!subject_.lost_parent.empty()) {
      doubt(
          "The model calls have no parent span, yet they begin in or right after {}. The trace's context is lost on "
          "the "
          "way, as in a generator or a thread, so the time before each call is not counted.",
          subject_.lost_parent);
      withhold_met("the model calls lie outside their requests' traces");
    }
    const auto count = static_cast<double>(subject_.members.size());
    if (const auto lost = std::ranges::count_if(subject_.members, &Request::lost_its_calls);
        static_cast<double>(lost) > subject_.verdict.slo.errors * count) {
      doubt("In {} of the {} requests every call to a model failed, although the root span shows no error.", lost,
            subject_.members.size());
      withhold_met("too many requests got no reply from their model");
    }
    const auto left_out = static_cast<double>(requests_.left_out);
    if (!subject_.members.front()->from_caller() &&
        left_out > (1 - subject_.limit->percentile / 100) * (left_out + static_cast<double>(requests_.all.size()))) {
      doubt("{} traces were left out for lack of a whole root span, and they may be the slow ones.",
            requests_.left_out);
      withhold_met("too many traces are incomplete");
    }
    if (diagnosis_.target_met == true && !subject_.unjudged.empty()) {
      doubt("That is the verdict on {}. There is none yet on {}{}.", subject_.endpoint, subject_.unjudged.front(),
            subject_.unjudged.size() > 1 ? fmt::format(" and {} more", subject_.unjudged.size() - 1) : "");
    }
  }

  void doubt_blocking() {
    if (diagnosis_.cause == Cause::none) return;
    if (const std::optional<int> blocking = find_blocking_stage(requests_)) {
      doubt(
          "No other request moves while {} runs, so it seems to block the event loop. The waits that are charged to "
          "other "
          "stages may come from it: run it in a thread.",
          requests_.stages.name(*blocking));
    }
  }

  void doubt_margin() {
    if (diagnosis_.cause == Cause::none) return;
    if (const Share* second = diagnosis_.runner_up(); second && second->share > 0.75 * diagnosis_.shares[0].share) {
      doubt("The runner-up, {}, is close: {} against {}.", name(second->cause), format_share(second->share),
            format_share(diagnosis_.shares[0].share));
    }
    if (largest_.share > leader_.cost.share) {
      doubt("No one stage has most of that cause. The largest single cost is {} in {}, with {}.", name(largest_.cause),
            largest_.stage, format_share(largest_.share));
    }
    if (subject_.ranked.size() < kFewRequests) {
      doubt("There are only {} requests, too few to tell a pattern from chance.", subject_.ranked.size());
    } else if (!subject_.verdict.met) {
      doubt("With {} requests, {} could lie on either side of its limit.", subject_.ranked.size(),
            subject_.limit->name());
    }
  }

  const Subject& subject_;
  const Requests& requests_;
  const BudgetItem& leader_;
  const StageCost& largest_;  // of any cause
  const Node& node_;
  const Resource* resource_;
  Diagnosis& diagnosis_;
};

}  // namespace

void explain(const Subject& subject, const Budget& budget, bool of_failures, Diagnosis& diagnosis) {
  if (budget.shares.empty()) return;
  Explainer explainer(subject, budget, diagnosis);
  if (of_failures) {
    explainer.explain_failures();
  } else {
    explainer.explain_time();
  }
}

}  // namespace miser::isolate::application
