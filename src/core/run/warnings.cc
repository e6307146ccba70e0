#include "core/run/warnings.h"

#include <algorithm>
#include <cmath>

#include "core/base/words.h"
#include "core/run/units.h"

namespace miser::run {
namespace {

using Sentences = std::vector<std::string>;

template <class... Args>
void say(Sentences& sentences, fmt::format_string<Args...> sentence, Args&&... args) {
  sentences.push_back(fmt::format(sentence, std::forward<Args>(args)...));
}

// Names the lowest percentile that has no upper bound; the higher ones have none either.
void warn_of_small_sample(const Spread& spread, std::string_view values, Sentences& out) {
  if (!spread) return;
  for (const auto& [p, estimate] : {std::pair{50, spread->p50}, {95, spread->p95}, {99, spread->p99}}) {
    if (estimate.high) continue;
    const std::string_view which = p == 50 ? "any percentile" : p == 95 ? "p95 or p99" : "p99";
    if (spread->count < values_needed(p)) {
      say(out, "The sample is too small to bound {}: it has {} {}, and p{} needs {}.", which, spread->count, values, p,
          values_needed(p));
    } else {
      say(out, "The sample is too small to bound {}: the slowest of its {} {} came together, so they count as few.",
          which, spread->count, values);
    }
    return;
  }
}

void warn_of_target(const Verdict& verdict, Sentences& out) {
  for (const LimitVerdict& each : verdict.limits) {
    const Limit& limit = each.limit;
    if (!each.met) say(out, "No reply has a value for {}, so {} is not judged.", name(limit.metric), limit.text());
    if (!each.observed) continue;
    const auto& [value, low, high] = *each.observed;
    if (value <= limit.ms ? high && *high > limit.ms : low && *low <= limit.ms) {
      say(out, "The limit {} lies within the 95% interval of {}, so another run may give the other verdict.",
          limit.text(), limit.name());
    }
  }
}

void warn_of_load(const Summary& summary, const Run& run, Sentences& out) {
  if (!run.stopped.empty()) {
    const std::string_view reason = run.stopped == "max_cost" ? "it reached its cost limit"
                                    : run.stopped == "errors" ? "too many requests failed"
                                                              : "it was interrupted";
    say(out, "The run ended early because {}.", reason);
  }
  if (summary.interrupted > 0) {
    say(out, "{} open requests were cut off and are not in the percentiles, which may be too low.",
        summary.interrupted);
  }
  if (summary.errors > 0 && summary.successes > 0) {
    say(out, "{} of {} requests failed; the percentiles describe the others.", summary.errors, summary.requests);
  }
  const Spread& first = summary[Metric::ttft];
  if (summary.lag && first && summary.lag->p99.value > std::max(5.0, 0.05 * first->p99.value)) {
    say(out, "The client sent late, by {} at p99, and that is part of every latency.",
        format_ms(summary.lag->p99.value));
  }
  if (first && run.client_stall.value_or(0) > std::max(20.0, 0.1 * first->p99.value)) {
    say(out, "The client stalled for up to {}, so some times are too long.", format_ms(run.client_stall));
  }
  if (summary.successes > 0 && summary.throughput && !summary.throughput->steady) {
    say(out, "The run was too short to reach a steady state, so throughput includes its ramp-up and drain.");
  }
}

void warn_of_replies(const Summary& summary, const Records& records, Sentences& out) {
  int unanswered = 0;
  int hiding = 0;
  double tokens = 0;
  double chunks = 0;
  for (const Record* record : records) {
    if (!succeeded(*record) || record->chunks.empty()) continue;
    unanswered += record->first_answer ? 0 : 1;
    if (record->chunks.size() < 2 || !record->tokens.output) continue;
    hiding += hidden_tokens(*record) > 0 ? 1 : 0;
    tokens += *record->tokens.output - hidden_tokens(*record);
    chunks += static_cast<double>(record->chunks.size());
  }
  if (unanswered > 0) say(out, "{} replies ended while still reasoning, and have no ttfa.", unanswered);
  if (hiding > 0) {
    say(out, "{} replies had reasoning that was not streamed: it is in ttft, and not in tpot or tokens a second.",
        hiding);
  }
  if (tokens > 1.5 * chunks) {
    say(out, "Chunks held {} tokens on average, so itl is the gap between chunks; tpot is the time per token.",
        format_number(tokens / chunks));
  }
  if (summary.tokens_estimated) say(out, "The server gave no usage, so token counts are estimates.");
  for (const auto& [what, lengths] :
       {std::pair{"Prompts", summary.prompt_length}, {"Replies", summary.output_length}}) {
    // A chat template adds a few dozen tokens to any prompt.
    const double allowed = 0.2 * lengths.planned.value_or(0) + (what[0] == 'P' ? 50 : 1);
    if (!lengths.planned || !lengths.actual || std::abs(*lengths.actual - *lengths.planned) <= allowed) continue;
    say(out, "{} had {} tokens on average, where {} were planned.", what, format_number(lengths.actual),
        format_number(lengths.planned));
  }
}

void warn_of_scores(const Accuracy& accuracy, const Run& run, Sentences& out) {
  if (accuracy.failed > 0) say(out, "{} scored requests failed, and count as wrong.", accuracy.failed);
  if (accuracy.cut_off > 0) {
    say(out, "{} of {} scored replies were cut off at their token limit.", accuracy.cut_off, accuracy.requests);
  }
  if (run.salted_prompts) {
    say(out,
        "The server takes no cache_salt, so each prompt began with six random words, which can change an answer; "
        "--salt off or `miser eval` sends them as they are.");
  }
}

}  // namespace

Sentences warnings_about(const Summary& summary, const Run& run, const Records& records, int impossible) {
  Sentences out;
  if (summary.successes == 0) say(out, "No request succeeded, so no latency was measured.");
  warn_of_load(summary, run, out);
  warn_of_small_sample(summary[Metric::ttft], "requests", out);
  warn_of_small_sample(summary[Metric::itl], "token gaps", out);
  if (summary.target && summary.successes > 0) warn_of_target(*summary.target, out);
  warn_of_replies(summary, records, out);
  if (summary.accuracy) warn_of_scores(*summary.accuracy, run, out);
  if (impossible > 0) {
    say(out, "For {} requests the server stated more time than the client saw; its times were cut to fit.", impossible);
  }
  if (!run.endpoint.streamed && summary.output_length.actual > 1.0 && !summary[Segment::decode].ms) {
    say(out, "Replies were not streamed and hardly differ in length, so prefill includes decode.");
  }
  return out;
}

}  // namespace miser::run
