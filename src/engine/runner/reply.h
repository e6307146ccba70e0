#pragma once

#include <atomic>
#include <memory>
#include <vector>

#include "core/api/channel.h"
#include "core/api/service.h"
#include "engine/runner/reply_planner.h"
#include "engine/schedule/scheduler.h"
#include "engine/text/grammar/guide.h"
#include "engine/text/text_stream.h"
#include "engine/text/tokenizer.h"

namespace miser::runner {

// What the engine's threads and its callers' Tickets tell each other without a lock.
struct Tally {
  std::atomic<int> open_sequences = 0;      // submitted and not ended
  std::atomic<bool> any_abandoned = false;  // a reply has lost its reader since the step loop last looked
};

// One request's way back: sampled tokens in, events out. A worker uses it up to accept(), and then the step loop.
// One that is destroyed before its ending sends `unavailable`, so every request ends exactly once.
class Reply {
 public:
  // Takes over `choices` of the tally's open sequences, and gives each back before the reader hears of its end.
  Reply(std::shared_ptr<api::Channel> channel, int choices, Tally& tally);
  Reply(const Reply&) = delete;
  Reply& operator=(const Reply&) = delete;
  ~Reply();

  // Nobody is listening: it was cancelled, or it has ended.
  bool abandoned() const { return channel_->closed(); }

  // The tokenizer, and the planner of the plan, must outlive the reply.
  void prepare(const api::Request& request, const ReplyPlan& plan, const text::Tokenizer& tokenizer);
  void accept(int prompt_tokens);

  text::grammar::Guide* guide(int choice) { return choices_[choice].guide.get(); }  // nullptr if it is free

  // What a choice's next token adds. Its `finish` is set if the choice is over, perhaps through a stop string or
  // because its grammar is complete.
  Result<api::Delta> read(int choice, const schedule::Progress& progress, base::TimePoint now);

  void count_drafts(const schedule::Progress& progress, bool predicted);

  // Sends the delta unless it is empty, and Finished after the last one.
  void send(api::Delta delta);

  void fail(Error error);

 private:
  struct Choice {
    text::TextStream text;
    text::ReplyParser parser;
    std::unique_ptr<text::grammar::Guide> guide;
  };

  api::ScoredToken score(const api::Sampled& sampled) const;
  void release(int choices);
  void end(api::Event ending);

  std::shared_ptr<api::Channel> channel_;
  Tally* tally_;
  int open_choices_;
  const text::Tokenizer* tokenizer_ = nullptr;
  std::vector<Choice> choices_;
  bool wants_scores_ = false;
  api::Finished finished_;
};

}  // namespace miser::runner
