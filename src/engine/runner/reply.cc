#include "engine/runner/reply.h"

#include <utility>

#include "engine/runner/refusal.h"

namespace miser::runner {

Reply::Reply(std::shared_ptr<api::Channel> channel, int choices, Tally& tally)
    : channel_(std::move(channel)), tally_(&tally), open_choices_(choices) {}

Reply::~Reply() {
  release(open_choices_);
  if (!abandoned()) fail(shutting_down());
}

void Reply::prepare(const api::Request& request, const ReplyPlan& plan, const text::Tokenizer& tokenizer) {
  for (int i = 0; i < request.choices; ++i) {
    choices_.push_back(
        {text::TextStream(tokenizer, request.stop, plan.start, plan.shown), text::ReplyParser(plan.outline)});
    if (plan.grammar)
      choices_.back().guide = std::make_unique<text::grammar::Guide>(plan.grammar, *plan.index, plan.reasoning_budget);
  }
  tokenizer_ = &tokenizer;
  wants_scores_ = request.top_logprobs.has_value();
  finished_.warnings = plan.warnings;
  finished_.timeline.received = request.received;
}

void Reply::accept(int prompt_tokens) {
  finished_.usage.prompt_tokens = prompt_tokens;
  finished_.timeline.tokenized = base::Clock::now();
  channel_->send(api::Accepted{prompt_tokens});
}

Result<api::Delta> Reply::read(int choice, const schedule::Progress& progress, base::TimePoint now) {
  // The first choice to have a token is the one that read the prompt.
  if (finished_.usage.completion_tokens++ == 0) {
    finished_.usage.cached_tokens = progress.cached;
    finished_.timeline.scheduled = progress.scheduled;
    finished_.timeline.first_token = now;
  }
  finished_.timeline.last_token = now;

  api::Delta delta;
  delta.choice = choice;
  auto& [text, parser, guide] = choices_[choice];
  bool complete = progress.ending == schedule::Ending::stop_token;
  if (!complete) {
    const api::TokenId token = progress.sampled->chosen.token;
    if (guide && !guide->accept(token))
      return invalid("the model's vocabulary cannot spell what the reply must say next");
    const bool was_reasoning = parser.reasoning();
    parser.push(text.push(token), delta);
    finished_.usage.reasoning_tokens += was_reasoning || parser.reasoning() ? 1 : 0;
    if (wants_scores_) delta.scores.push_back(score(*progress.sampled));
    complete = guide && guide->done(guide->cursor());
  }
  if (!complete && progress.ending == schedule::Ending::none && !text.stopped()) return delta;
  parser.push(text.finish(), delta);
  parser.finish(delta);
  delta.stop = text.stop();
  using enum api::FinishReason;
  delta.finish = text.stopped() ? stop : !complete ? length : parser.calls() > 0 ? tool_calls : stop;
  return delta;
}

void Reply::count_drafts(const schedule::Progress& progress, bool predicted) {
  const api::Drafts drafts = {progress.drafts, progress.was_drafted ? 1 : 0};
  finished_.usage.drafts.add(drafts);
  if (predicted) finished_.usage.predicted.add(drafts);
}

api::ScoredToken Reply::score(const api::Sampled& sampled) const {
  const auto spell = [this](const api::TokenLogprob& entry) {
    return api::TokenScore{entry.token, std::string(tokenizer_->bytes(entry.token)), entry.logprob};
  };
  api::ScoredToken scored{spell(sampled.chosen), {}};
  scored.top.reserve(sampled.top_count);
  for (int rank = 0; rank < sampled.top_count; ++rank) scored.top.push_back(spell(sampled.top[rank]));
  return scored;
}

void Reply::send(api::Delta delta) {
  if (abandoned() || delta.empty()) return;
  if (delta.finish) release(1);
  channel_->send(std::move(delta));
  if (open_choices_ == 0) end(finished_);
}

void Reply::fail(Error error) {
  release(open_choices_);
  end(api::Failed{std::move(error)});
  tally_->any_abandoned = true;  // its other choices may still be running
}

void Reply::release(int choices) {
  open_choices_ -= choices;
  tally_->open_sequences -= choices;
}

void Reply::end(api::Event ending) {
  channel_->send(std::move(ending));
  channel_->close();
}

}  // namespace miser::runner
