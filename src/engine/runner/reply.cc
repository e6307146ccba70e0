#include "engine/runner/reply.h"

#include <utility>

namespace miser::runner {

Reply::Reply(std::shared_ptr<api::Channel> channel, int choices, Tally& tally)
    : channel_(std::move(channel)), tally_(&tally), open_choices_(choices) {}

Reply::~Reply() {
  release(open_choices_);
  if (!abandoned()) fail({ErrorKind::unavailable, "the model is shutting down"});
}

void Reply::accept(const api::Request& request, int prompt_tokens, const text::Tokenizer& tokenizer) {
  using Start = text::TextStream::Start;
  const auto* chat = std::get_if<api::Chat>(&request.prompt);
  const Start start = chat != nullptr && chat->add_generation_prompt ? Start::message : Start::continuation;
  texts_.assign(request.choices, text::TextStream(tokenizer, request.stop, start));
  tokenizer_ = &tokenizer;
  wants_scores_ = request.top_logprobs.has_value();
  finished_.usage.prompt_tokens = prompt_tokens;
  finished_.timeline.received = request.received;
  finished_.timeline.tokenized = base::Clock::now();
  channel_->send(api::Accepted{prompt_tokens});
}

api::Delta Reply::read(int choice, const schedule::Progress& progress, base::TimePoint now) {
  // The first choice to have a token is the one that read the prompt.
  if (finished_.usage.completion_tokens++ == 0) {
    finished_.usage.cached_tokens = progress.cached;
    finished_.timeline.scheduled = progress.scheduled;
    finished_.timeline.first_token = now;
  }
  finished_.timeline.last_token = now;

  api::Delta delta;
  delta.choice = choice;
  text::TextStream& text = texts_[choice];
  const bool is_stop_token = progress.ending == schedule::Ending::stop_token;
  if (!is_stop_token) {
    delta.text = text.push(progress.sampled->chosen.token);
    if (wants_scores_) delta.scores.push_back(score(*progress.sampled));
  }
  if (progress.ending != schedule::Ending::none || text.stopped()) {
    delta.text += text.finish();
    delta.finish = is_stop_token || text.stopped() ? api::FinishReason::stop : api::FinishReason::length;
  }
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
  if (abandoned() || (delta.text.empty() && delta.scores.empty() && !delta.finish)) return;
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
