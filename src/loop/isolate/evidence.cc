#include <algorithm>
#include <cmath>

#include "core/base/words.h"
#include "core/run/units.h"
#include "core/run/usage.h"
#include "loop/isolate/replay.h"

namespace miser::isolate {
namespace {

using run::format_ms;
using run::format_share;

// The sentences for each cause. All but `errors` and `rate_limit` need the finding's budget.
class EvidenceWriter {
 public:
  explicit EvidenceWriter(const Finding& finding)
      : finding_(finding),
        budget_(*finding.budget),
        slow_(budget_.slow()),
        records_(budget_.slow_records()),
        occupancy_(finding.attribution.occupancy),
        waits_(finding.attribution.waits) {}

  std::vector<std::string> on(Cause cause) {
    overview(cause);
    if (cause == Cause::network) network();
    if (cause == Cause::application) application();
    if (cause == Cause::queue) queue();
    if (cause == Cause::cold_start) cold_start();
    if (cause == Cause::prefill) prefill();
    if (cause == Cause::decode) decode();
    if (cause == Cause::batching) batching();
    if (cause == Cause::client) client();
    if (cause == Cause::jitter) jitter();
    if (cause == Cause::unknown) unknown();
    if (const double hits = waits_.unstated().cache_hits; hits > 0) {
      say("About {} of the requests were too fast for their prompts, so a cache that the endpoint does not report "
          "served all or part of them. The fit is that of the others.",
          format_share(hits));
    }
    if (finding_.diagnosis.prompt) prompts(*finding_.diagnosis.prompt);
    return std::move(sentences_);
  }

 private:
  template <class... Args>
  void say(fmt::format_string<Args...> sentence, Args&&... args) {
    sentences_.push_back(fmt::format(sentence, std::forward<Args>(args)...));
  }

  bool matters(Activity item) const { return slow_[item] >= 0.1 * slow_.total(); }

  // Over the requests that succeeded in the probe of this name.
  run::Ms probed(std::string_view probe, run::Metric metric) const {
    run::Records records;
    for (const run::Record& record : finding_.run().requests) {
      if (finding_.run().phases[static_cast<size_t>(record.phase)].name == probe) records.push_back(&record);
    }
    return run::median(run::sample_of(metric, records).values());
  }

  void overview(Cause cause) {
    say("{} of {} {} {}; they take {} on average, of which {} is {}.", budget_.slow_count(), budget_.values().size(),
        budget_.limit().metric == run::Metric::itl ? "gaps" : "requests",
        budget_.missed() ? (budget_.unanswered_records().empty() ? "are over the limit" : "miss the limit")
                         : "are at or beyond the percentile",
        format_ms(slow_.total()), format_ms(budget_.share(cause) * slow_.total()), name(cause));
    const double backlog = budget_.share(cause) * slow_.total() - slow_.of(cause);
    if (const run::Records records = budget_.unanswered_records(); !records.empty()) return unanswered(records);
    if (backlog < 0.05 * slow_.total()) return;
    say("{} of that is waiting behind the {} of other requests. It is not counted as queue, because these requests "
        "would miss the limit even alone.",
        format_ms(backlog), cause == Cause::prefill ? "prompts" : "replies");
  }

  void unanswered(const run::Records& records) {
    const auto cut_off = std::ranges::count(records, "length", &run::Record::finish_reason);
    say("{} replies ended without an answer, after {} at the median{}. They held only reasoning, and count as misses "
        "however soon they ended.",
        records.size(), format_ms(run::median(run::sample_of(run::Metric::total, records).values())),
        cut_off > 0 ? fmt::format("; {} had reached their token limit", cut_off) : "");
  }

  void network() {
    if (matters(Activity::round_trip)) {
      say("A request that needs no model takes {} there and back.", format_ms(slow_[Activity::round_trip]));
    }
    if (matters(Activity::set_up)) {
      const auto opened =
          std::ranges::count_if(records_, [](const run::Record* each) { return !each->connection.reused; });
      say("{} of the {} slow requests opened a connection; DNS, TCP and TLS cost {} a request.", opened,
          records_.size(), format_ms(slow_[Activity::set_up]));
    }
    if (!matters(Activity::buffering)) return;
    if (const auto burst = finding_.attribution.step_times.buffer()) {
      say("Chunks arrive in lumps of {:.0f}, so something on the way buffers the stream; it holds them for {}.", *burst,
          format_ms(slow_[Activity::buffering]));
    } else {
      say("Tokens that were already written reach the client {} late.", format_ms(slow_[Activity::buffering]));
    }
  }

  void stages() {
    constexpr size_t kMostStages = 5;
    std::vector<std::string> stages;
    for (const run::Stage& stage : mean_stages(records_)) {
      if (stages.size() < kMostStages) stages.push_back(fmt::format("{} {}", stage.name, format_ms(stage.ms)));
    }
    if (stages.empty()) return;
    say("The endpoint names these stages: {}.", base::join(stages, ", "));
    if (!stages_overlap(records_)) return;
    say("Their sum is more than there was time for, so they overlap. Together they count as {}.",
        format_ms(slow_[Activity::stages]));
  }

  void unknown() {
    if (const run::Ms drift = waits_.drift()) {
      return say("A few words, sent alone, waited {} longer after the load than before it.", format_ms(drift));
    }
    if (std::ranges::all_of(records_, [](const run::Record* each) { return each->chunks.empty(); })) {
      return say("The slow requests had no reply when the client hung up, and nothing shows that they were queued.");
    }
    stages();
    say("{} lies outside anything that the endpoint reports, and grows with neither the load nor the text that was "
        "sent. "
        "It may be the application's own work, or the prefill of text that the application adds.",
        format_ms(slow_[Activity::unexplained]));
  }

  void jitter() {
    if (matters(Activity::frozen)) {
      say("The endpoint froze {} times, for up to {}. It let no request in, and then their waits ended together, at a "
          "moment that no reply's end explains.",
          waits_.holds().count, format_ms(waits_.holds().ms));
      if (!matters(Activity::jitter)) return;
    }
    if (waits_.unstated().unsteady)
      say("No part of the delay is steady: it varies widely on both sides of its median.");
    const auto firsts = run::describe(run::sample_of(run::Metric::ttft, finding_.records));
    if (firsts && firsts->p95.value > 0.5 * slow_[Activity::jitter]) {
      say("The first token takes {} at the median and {} at p95. Neither the prompt nor the number of open requests "
          "explains the difference.",
          format_ms(firsts->p50.value), format_ms(firsts->p95.value));
    }
    int alone = 0;
    int slow = 0;
    for (const run::Record& record : finding_.run().requests) {
      if (!run::succeeded(record) || occupancy_.idle_before(record) <= 0) continue;
      ++alone;
      slow += waits_.of(record)[Activity::jitter] > 0.3 * waits_.of(record).total() ? 1 : 0;
    }
    if (slow > 0 && !waits_.unstated().unsteady)
      say("{} of the {} requests that had the endpoint to themselves were slow too.", slow, alone);
  }

  void application() {
    if (matters(Activity::stages)) stages();
    if (!matters(Activity::fixed_delay)) return;
    say("{} is spent beyond the round trip of {} and {}.", format_ms(slow_[Activity::fixed_delay]),
        format_ms(slow_[Activity::round_trip]),
        waits_.prefill_stated() ? "outside the times that the server states"
                                : "grows with neither the prompt nor the load");
    if (const run::Ms first = probed("short", run::Metric::ttft)) {
      say("Even a few words, sent alone, wait {} for their first token.", format_ms(first));
    }
  }

  // Counts the requests that waited long and got their first token just after another request ended, which suggests a
  // wait for a slot.
  int64_t handed_a_slot() const {
    const double slack = 2 * loaded_step(finding_) + kSameStepMs;
    return std::ranges::count_if(records_, [&](const run::Record* record) {
      const Breakdown& wait = waits_.of(*record);
      const run::Ms end = occupancy_.last_end(first_of(*record));
      return end > record->sent && first_of(*record) - *end <= 1.5 * wait[Activity::prefill] + slack;
    });
  }

  void queue() {
    const run::Run& run = finding_.run();
    if (matters(Activity::throttled)) {
      say("The queue is that of a rate limit: {} waiting requests were let in evenly, {} apart or {} a second, "
          "whenever "
          "the other replies ended. Less work would not shorten it.",
          waits_.holds().count, format_ms(waits_.holds().ms), run::format_number(1000 / waits_.holds().ms));
    }
    if (matters(Activity::behind_decode) && run.endpoint.streamed && (!finding_.replay || finding_.replay->slots())) {
      say("Up to {:.0f} requests were open at once, but at most {} received tokens{}. For {} of the {} slow ones, the "
          "first token followed the end of another reply.",
          most_open(finding_), occupancy_.most_streams(),
          run.endpoint.slots ? fmt::format(" (slots, by the server's word: {})", *run.endpoint.slots) : "",
          handed_a_slot(), records_.size());
    }
    if (matters(Activity::behind_other_traffic)) {
      say("{} of the wait came while no other request of this run was open, so the server has other work.",
          format_ms(slow_[Activity::behind_other_traffic]));
    }
    queue_roots();
    if (const run::Ms alone = probed("alone", budget_.limit().metric)) {
      say("Sent one at a time, the workload's requests have a median {} of {}.", run::name(budget_.limit().metric),
          format_ms(alone));
    }
    if (const auto waiting = run::highest_sample(run, "waiting", run::window_around(finding_.records)); waiting > 0) {
      say("/metrics showed up to {:.0f} requests waiting.", *waiting);
    }
    if (short_of_kv_memory(finding_)) say("/metrics showed a full KV cache or preempted requests.");
  }

  void queue_roots() {
    const double queue = slow_.of(Cause::queue);
    if (slow_[Activity::behind_prefill] >= 0.5 * queue) {
      say("The queue comes from slow prompts: {} of the wait passed while the server read those of other requests.",
          format_share(slow_[Activity::behind_prefill] / queue));
    } else if (slow_[Activity::behind_decode] >= 0.5 * queue &&
               (!finding_.replay || finding_.replay->accounts_for_waits())) {
      std::vector<double> served;
      for (const run::Record* each : finding_.records) {
        if (run::succeeded(*each)) served.push_back(run::total(*each) - waits_.of(*each).of(Cause::queue));
      }
      say("The queue comes from replies: {} of the wait passed while others were written. Without waiting, a request "
          "takes {} from start to end.",
          format_share(slow_[Activity::behind_decode] / queue), format_ms(run::median(served)));
    }
  }

  void cold_start() {
    const run::Record* first = nullptr;
    std::vector<double> warm;
    for (const run::Record& record : finding_.run().requests) {
      if (!run::succeeded(record) || record.chunks.empty()) continue;
      if (!first) first = &record;
      if (waits_.of(record)[Activity::cold] < 0.1 * *run::ttft(record)) warm.push_back(*run::ttft(record));
    }
    if (first && waits_.of(*first)[Activity::cold] > 0) {
      say("The run's first request waited {} for its first token.", format_ms(run::ttft(*first)));
    }
    if (const Holds& holds = waits_.holds(); holds.kind == Holds::Kind::new_instance) {
      say("{} requests waited about {} each, and they are the ones that found no idle instance: more were open than "
          "ever, or than lately. Others were served at once meanwhile, so it is no queue.",
          holds.count, format_ms(holds.ms));
    } else if (const run::Ms idle = waits_.cold_after()) {
      say("Requests are slow after the server has been idle for {} or more.", format_ms(idle));
    }
    if (!warm.empty()) say("On a warm server, the median first token takes {}.", format_ms(run::median(warm)));
    if (std::ranges::any_of(records_, [](const run::Record* record) { return record->server.load > 0; })) {
      say("The server itself states time for loading the model.");
    }
  }

  void prefill() {
    if (finding_.run().endpoint.api == "tensors") {
      std::vector<double> runs;
      for (const run::Record* record : records_) runs.push_back(waits_.of(*record)[Activity::prefill]);
      return say("One run of the model takes {} for these requests.", format_ms(run::median(std::move(runs))));
    }
    const double per_token = waits_.ms_per_prompt_token();
    double tokens = 0;
    for (const run::Record* record : records_)
      tokens += waits_.prefilled_tokens(*record) / static_cast<double>(records_.size());
    if (per_token > 0) {
      say("{} {} tokens a second, and the slow requests bring {:.0f} each.",
          waits_.prefill_stated()          ? "By its own times, the server reads"
          : waits_.unstated().prompts_vary ? "The wait grows with the prompt: the server reads about"
                                           : "The server seems to read about",
          run::format_number(1000 / per_token), tokens);
    }
    if (const run::Ms first = probed("short", run::Metric::ttft)) {
      say("A few words, sent alone, get their first token in {}.", format_ms(first));
    }
  }

  void prompts(const PromptTokens& prompt) {
    say("A prompt has {:.0f} tokens: {:.0f} of system text, {:.0f} of history, {:.0f} of documents, {:.0f} of tools "
        "and {:.0f} of the question.",
        prompt.total(), prompt.system, prompt.history, prompt.documents, prompt.tools, prompt.question);
    const std::string cached =
        prompt.cached             ? fmt::format("{} came from the cache", format_share(*prompt.cached / prompt.total()))
        : waits_.seems_to_cache() ? "the times suggest that the server caches it"
                                  : "the server does not say what it cached";
    say("{} of it repeats the start of an earlier prompt, and {}.", format_share(prompt.repeated / prompt.total()),
        cached);
  }

  void decode() {
    const double step = loaded_step(finding_);
    const run::Ms alone = finding_.attribution.step_times.step(1);
    if (step > 0)
      say("Chunks come at a steady {} apart, and {} apart for a stream alone.", format_ms(step), format_ms(alone));
    std::vector<double> lengths;
    for (const run::Record* record : records_) {
      if (record->tokens.output) lengths.push_back(*record->tokens.output);
    }
    const run::Metric metric = budget_.limit().metric;
    if (!lengths.empty() && metric != run::Metric::itl && metric != run::Metric::tpot) {
      say("The slow requests have replies of {:.0f} tokens on average.", *run::mean(lengths));
    }
    if (matters(Activity::reasoning) && budget_.unanswered_records().empty())
      say("{} goes to reasoning before the answer.", format_ms(slow_[Activity::reasoning]));
    if (!finding_.run().endpoint.streamed)
      say("Replies are not streamed, so nothing arrives before the last token is written.");
  }

  void batching() {
    const auto gaps = run::describe(run::sample_of(run::Metric::itl, finding_.records));
    if (gaps) {
      say("The median gap is {}, but p99 is {} and the longest {}.", format_ms(gaps->p50.value),
          format_ms(gaps->p99.value), format_ms(gaps->max));
    }
    say("{} of the stalled time passed while another request of this run waited for its first token.",
        format_share(explained_stalls(finding_)));
    if (short_of_kv_memory(finding_)) say("/metrics showed a full KV cache or preempted requests.");
  }

  void client() {
    std::vector<double> lags;
    for (const run::Record* record : finding_.records) lags.push_back(run::lag(*record));
    say("Requests left {} after their planned time at the median, and {} at p95. That is not the server's time.",
        format_ms(run::median(lags)), format_ms(run::percentile(lags, 95)));
    if (const run::Ms stall = finding_.run().client_stall)
      say("The load generator stood still for up to {}.", format_ms(stall));
  }

  const Finding& finding_;
  const LimitBudget& budget_;
  const Breakdown& slow_;
  const run::Records records_;  // the slow ones
  const Occupancy& occupancy_;
  const Waits& waits_;
  std::vector<std::string> sentences_;
};

std::string on_rate_limit(const Finding& finding, const run::Record& first) {
  double served = 0;
  double tokens = 0;
  for (const run::Record* record : finding.records) {
    if (!run::succeeded(*record)) continue;
    ++served;
    tokens += prompt_tokens(*record) + record->tokens.output.value_or(0);
  }
  std::string sentence =
      fmt::format("The first 429 came {} into the load, and {:.0f} requests with {:.0f} tokens got through in {}.",
                  format_ms(first.sent - finding.records.front()->planned), served, tokens,
                  format_ms(finding.records.back()->sent - finding.records.front()->planned));
  if (!first.rate_limit.empty()) sentence += fmt::format(" Its headers give the limit as {}.", first.rate_limit);
  if (first.retry_after) sentence += fmt::format(" It asked for a pause of {}.", format_ms(first.retry_after));
  return sentence;
}

std::vector<std::string> evidence_of_errors(const Finding& finding) {
  std::vector<std::string> sentences;
  for (const run::Records& kind : failures_by_kind(finding.records)) {
    const run::Record& first = *kind.front();
    sentences.push_back(fmt::format("{} of {} requests ended as \"{}\"{}{}", kind.size(), finding.records.size(),
                                    run::name(first.outcome),
                                    first.error.empty() ? "." : ". The first: ", first.error));
  }
  const auto limited = std::ranges::find_if(
      finding.records, [&](const run::Record* record) { return rate_limited(*record, finding.run().endpoint); });
  if (limited != finding.records.end()) sentences.push_back(on_rate_limit(finding, **limited));
  sentences.push_back(fmt::format("Up to {:.0f} requests were open at once.", most_open(finding)));
  return sentences;
}

}  // namespace

std::vector<std::string> evidence_for(Cause cause, const Finding& finding) {
  return finding.budget ? EvidenceWriter(finding).on(cause) : evidence_of_errors(finding);
}

}  // namespace miser::isolate
