#include "serving/server/event_merger.h"

#include <algorithm>

namespace miser::server {

void EventMerger::add(size_t prompt, api::Event event) {
  if (!ended_) std::visit([this, prompt](auto& held) { this->on(prompt, std::move(held)); }, event);
}

void EventMerger::fail(Error error) {
  if (!std::exchange(ended_, true)) sink_(api::Failed{std::move(error)});
}

void EventMerger::on(size_t /*prompt*/, api::Accepted accepted) {
  prompt_tokens_ += accepted.prompt_tokens;
  if (++accepted_ < prompts_) return;
  sink_(api::Accepted{prompt_tokens_});
  for (api::Delta& delta : std::exchange(early_, {})) sink_(std::move(delta));
}

void EventMerger::on(size_t prompt, api::Delta delta) {
  delta.choice += static_cast<int>(prompt) * choices_each_;
  if (accepted_ < prompts_) {
    early_.push_back(std::move(delta));
  } else {
    sink_(std::move(delta));
  }
}

void EventMerger::on(size_t /*prompt*/, const api::Finished& finished) {
  if (finished_++ == 0) total_.timeline = finished.timeline;
  total_.usage.prompt_tokens += finished.usage.prompt_tokens;
  total_.usage.cached_tokens += finished.usage.cached_tokens;
  total_.usage.completion_tokens += finished.usage.completion_tokens;
  total_.usage.drafts.add(finished.usage.drafts);
  total_.usage.predicted.add(finished.usage.predicted);
  // The earliest of each moment keeps them in order.
  for (const auto moment : {&api::Timeline::tokenized, &api::Timeline::scheduled, &api::Timeline::first_token}) {
    total_.timeline.*moment = std::min(total_.timeline.*moment, finished.timeline.*moment);
  }
  total_.timeline.last_token = std::max(total_.timeline.last_token, finished.timeline.last_token);
  if (finished_ < prompts_) return;
  ended_ = true;
  sink_(total_);
}

void EventMerger::on(size_t prompt, api::Failed failed) {
  if (prompts_ > 1 && failed.error.field == "prompt") {
    failed.error.field = fmt::format("prompt[{}]", prompt);
    failed.error = failed.error.within(failed.error.field);
  }
  fail(std::move(failed.error));
}

}  // namespace miser::server
