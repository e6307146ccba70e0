#include "engine/runner/output/reply.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

namespace miser::runner {
namespace {

double euclidean_length(std::span<const float> vector) {
  return std::sqrt(std::inner_product(vector.begin(), vector.end(), vector.begin(), 0.0));
}

// Keeps the first dimensions, scaled to the whole vector's length, as Matryoshka embeddings need.
void keep_dimensions(std::vector<float>& vector, int dimensions) {
  const double factor =
      euclidean_length(vector) / std::max(euclidean_length(std::span(vector).first(dimensions)), 1e-12);
  vector.resize(dimensions);
  for (float& value : vector) value = static_cast<float>(value * factor);
}

}  // namespace

void Reply::prepare(const api::Envelope& envelope, const api::Request& request, const PreparedRequest& prepared,
                    const text::Tokenizer& tokenizer) {
  const ReplyPlan& plan = prepared.reply;
  tokenizer_ = &tokenizer;
  for (int i = 0; i < request.choices; ++i) {
    choices_.push_back({text::TextStream(tokenizer, plan.start, plan.shown), text::ReplyParser(plan.outline),
                        text::StopFilter(request.stop)});
    if (plan.grammar)
      choices_.back().guide =
          std::make_unique<text::grammar::Guide>(plan.grammar, *plan.index, plan.reasoning_budget, plan.begun);
    if (request.prompt_logprobs) add_prompt_score(i, {.chosen = {prepared.jobs[i].prompt.front()}});
  }
  wants_text_ = request.max_tokens != 0;
  keeps_stop_ = request.token_rules.keep_stop;
  min_tokens_ = request.token_rules.min_tokens;
  stop_tokens_ = prepared.stop_tokens;
  filter_ = prepared.filter;
  next_turn_ = prepared.next_turn;
  sends_every_token_ = envelope.account && envelope.account->tokens;
  wants_scores_ = request.top_logprobs.has_value();
  finished_.warnings = plan.warnings;
  finished_.timeline.received = envelope.received;
  finished_.usage.prompt_tokens = static_cast<int>(prepared.jobs[0].prompt.size());
}

void Reply::accept() {
  finished_.timeline.tokenized = base::Clock::now();
  send(api::Accepted{finished_.usage.prompt_tokens});
}

void Reply::add_prompt_score(int choice, const api::Sampled& scored) {
  choices_[choice].prompt_scores.push_back(score(scored));
}

Result<api::Delta> Reply::add_token(int choice, const schedule::SequenceOutput& output, base::TimePoint now) {
  // The first choice to have a token is the one that prefilled the prompt.
  if (finished_.timeline.first_token == base::TimePoint()) {
    finished_.usage.cached_tokens = output.cached;
    finished_.timeline.scheduled = output.scheduled;
    finished_.timeline.first_token = now;
  }
  finished_.timeline.last_token = now;

  using enum api::FinishReason;
  api::Delta delta;
  delta.choice = choice;
  auto& [text, parser, stops, guide, prompt_scores, history, tokens] = choices_[choice];
  if (!prompt_scores.empty())
    delta.prompt_scores = std::make_shared<std::vector<api::ScoredToken>>(std::exchange(prompt_scores, {}));
  if (!wants_text_) {
    delta.finish = length;
    return delta;
  }
  ++finished_.usage.completion_tokens;
  const bool may_stop = ++tokens > min_tokens_;
  const api::TokenId token = output.sampled->chosen.token;
  if (guide && guide->gave_up())
    return invalid("the grammar is too ambiguous: it reads the reply in so many ways that one token takes too long");
  if (filter_) {
    if (!filter_->allows(history, guide ? guide->mask(guide->cursor()) : nullptr, token))
      return invalid(
          "bad_words, allowed_token_ids, logit_bias or min_tokens forbids all that the reply could say next");
    history.push_back(token);
  }
  bool complete = output.ending == schedule::Ending::stop_token;
  const bool told_to_stop = !complete && std::ranges::count(stop_tokens_, token) > 0;
  if (!complete && !told_to_stop) {
    if (guide && !guide->accept(token))
      return invalid("the model's vocabulary cannot spell what the reply must say next");
    const bool was_reasoning = parser.reasoning();
    parser.push(text.push(token), delta);
    finished_.usage.reasoning_tokens += was_reasoning || parser.reasoning() ? 1 : 0;
    if (wants_scores_) delta.scores.push_back(score(*output.sampled));
    complete = guide && guide->done(guide->cursor());
  }
  const bool ends = complete || told_to_stop || output.ending != schedule::Ending::none;
  if (ends) {
    parser.push(text.finish(), delta);
    parser.finish(delta);
  }
  // Stop strings see only the answer. In the reasoning one would leave no answer, and in a call half of its arguments.
  delta.text = stops.push(std::move(delta.text), may_stop);
  if (ends || !delta.calls.empty()) delta.text += stops.finish();
  if (stops.stopped()) {
    delta.calls.clear();
    delta.stop = stops.stop();
    if (keeps_stop_) delta.text += delta.stop;
    delta.finish = stop;
  } else if (ends && parser.calls() > 0) {
    delta.finish = complete ? tool_calls : length;
  } else if (ends) {
    delta.finish = complete || told_to_stop ? stop : length;
  } else {
    return delta;
  }
  if (tokens < min_tokens_)
    warn_once(complete ? "min_tokens was not reached, since the reply's required form was complete"
                       : "min_tokens was not reached, since the reply was cut off by a limit");
  return delta;
}

void Reply::warn_once(std::string_view warning) {
  if (std::ranges::count(finished_.warnings, warning) == 0) finished_.warnings.emplace_back(warning);
}

void Reply::count_drafts(const schedule::SequenceOutput& output, bool predicted) {
  const api::Drafts drafts = {output.drafts, output.was_drafted ? 1 : 0};
  finished_.usage.drafts.add(drafts);
  if (predicted) finished_.usage.predicted.add(drafts);
}

api::ScoredToken Reply::score(const api::Sampled& sampled) const {
  const auto spell = [this](const api::TokenLogprob& entry) {
    return api::TokenScore{entry.token, std::string(tokenizer_->bytes(entry.token)), entry.logprob};
  };
  api::ScoredToken scored{spell(sampled.chosen), {}, sampled.rank};
  scored.top.reserve(sampled.top_count);
  for (int rank = 0; rank < sampled.top_count; ++rank) scored.top.push_back(spell(sampled.top[rank]));
  return scored;
}

void Reply::send_delta(api::Delta delta) {
  if (next_turn_) next_turn_->add(delta);
  if (abandoned() || (delta.empty() && !sends_every_token_)) return;
  if (delta.finish) set_open_sequences(open_sequences() - 1);
  send(std::move(delta));
  if (open_sequences() == 0) finish(finished_);
}

void PooledReply::prepare(const api::Encoding& request, const PoolingInputs& inputs) {
  dimensions_ = request.dimensions;
  ends_ = inputs.ends;
  vectors_.resize(inputs.texts.size());
  finished_.usage.prompt_tokens = inputs.tokens;
  finished_.timeline.received = received();
  finished_.warnings = inputs.warnings;
}

void PooledReply::accept() {
  set_open_sequences(static_cast<int>(vectors_.size()));
  finished_.timeline.tokenized = base::Clock::now();
  send(api::Accepted{finished_.usage.prompt_tokens});
}

void PooledReply::add(const schedule::SequenceOutput& output, base::TimePoint now) {
  if (abandoned()) return;
  if (!std::ranges::all_of(output.pooled, [](float value) { return std::isfinite(value); }))
    return fail(failure(ErrorKind::internal, "the model's results for this request were not finite"));
  std::vector<float>& vector = vectors_[output.input];
  vector.assign(output.pooled.begin(), output.pooled.end());
  if (dimensions_) keep_dimensions(vector, *dimensions_);
  finished_.usage.cached_tokens += output.cached;
  set_open_sequences(open_sequences() - 1);
  if (output.ending == schedule::Ending::none) return;

  // An input that was split into windows gets the score of its best one.
  api::Encoded encoded;
  encoded.rows.reserve(ends_.size());
  for (auto from = vectors_.begin(); const size_t end : ends_) {
    const auto to = vectors_.begin() + static_cast<std::ptrdiff_t>(end);
    encoded.rows.push_back(std::move(*std::max_element(std::exchange(from, to), to)));
  }
  finished_.timeline.scheduled = output.scheduled;
  finished_.timeline.first_token = finished_.timeline.last_token = now;
  send(std::move(encoded));
  finish(std::move(finished_));
}

Error explain(const schedule::Refusal& refusal) {
  using Reason = schedule::Refusal::Reason;
  const auto late = [&](std::string_view what, std::string_view limit, const char* field, const char* code) {
    return Error{ErrorKind::overloaded,
                 fmt::format("{} about {:.0f} ms, but {} is {:.0f} ms", what, 1000 * refusal.expected.count(), limit,
                             1000 * refusal.allowed.count()),
                 field, code, schedule::retry_after_seconds(refusal.expected - refusal.allowed)};
  };
  switch (refusal.reason) {
    case Reason::deadline:
      return late("the first token would take", "deadline_ms", "deadline_ms", "deadline_unreachable");
    case Reason::target:
      return late("the server is busy: the first token would take", "its target", "", "target_unreachable");
    case Reason::queue_delay:
      return late("the server is busy: the wait in its queue is", "the longest allowed", "", "queue_delay");
    case Reason::queue_full:
      return {ErrorKind::overloaded, "the queue is full, or this tier's or key's share of it is", "", "queue_full"};
    case Reason::too_long:
      break;
  }
  // The InputProcessor has refused every other prompt that is too long.
  return failure(ErrorKind::usage,
                 "pinning it would leave less KV memory than one full context, or needs a snapshot that there is no "
                 "room for: raise --kv-memory or lower --ctx");
}

Error timed_out(base::Seconds timeout) {
  return {ErrorKind::timeout, fmt::format("the reply was not finished within {:.0f} ms", 1000 * timeout.count()), "",
          "timeout"};
}

}  // namespace miser::runner
