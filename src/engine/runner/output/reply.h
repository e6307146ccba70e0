#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "core/base/result.h"
#include "core/base/time.h"
#include "engine/runner/input/input_processor.h"
#include "engine/runner/input/pooling_inputs.h"
#include "engine/schedule/device/open_requests.h"
#include "engine/schedule/prefill_queue.h"
#include "engine/schedule/scheduler.h"
#include "engine/text/grammar/guide.h"
#include "engine/text/stop_filter.h"
#include "engine/text/text_stream.h"
#include "engine/text/tokenizer.h"

namespace miser::runner {

// Turns one request's sampled tokens into events: it detokenizes, finds reasoning, tool calls and stop strings, and
// advances the grammar. A worker uses it up to accept(), and then the step loop.
class Reply : public schedule::Responder {
 public:
  explicit Reply(Responder responder) : Responder(std::move(responder)) {}

  // The tokenizer, and the InputProcessor that prepared the request, must outlive the reply.
  void prepare(const api::Envelope& envelope, const api::Request& request, const PreparedRequest& prepared,
               const text::Tokenizer& tokenizer);
  void accept();

  text::grammar::Guide* guide(int choice) { return choices_[choice].guide.get(); }  // nullptr without a grammar
  const TokenFilter* filter() const { return filter_.get(); }

  const std::shared_ptr<NextTurn>& next_turn() const { return next_turn_; }  // it has seen every delta. May be null

  void add_prompt_score(int choice, const api::Sampled& scored);

  // What a choice's next token adds. Its `finish` is set if the choice is over, perhaps through a stop string or
  // because its grammar is complete.
  Result<api::Delta> add_token(int choice, const schedule::SequenceOutput& output, base::TimePoint now);

  void count_drafts(const schedule::SequenceOutput& output, bool predicted);

  // Sends the delta unless it is empty, and Finished after the last one.
  void send_delta(api::Delta delta);

 private:
  struct ChoiceState {
    text::TextStream text;
    text::ReplyParser parser;
    text::StopFilter stops;
    std::unique_ptr<text::grammar::Guide> guide;
    std::vector<api::ScoredToken> prompt_scores;  // until its first delta
    std::vector<api::TokenId> history;            // its tokens, if there is a filter
    int tokens = 0;
  };

  api::ScoredToken score(const api::Sampled& sampled) const;
  void warn_once(std::string_view warning);

  const text::Tokenizer* tokenizer_ = nullptr;
  std::vector<ChoiceState> choices_;
  bool sends_every_token_ = false;  // even one without text, for its key's limit
  bool wants_scores_ = false;
  bool wants_text_ = true;  // false for max_tokens 0
  bool keeps_stop_ = false;
  int min_tokens_ = 0;
  std::vector<api::TokenId> stop_tokens_;
  std::shared_ptr<const TokenFilter> filter_;
  std::shared_ptr<NextTurn> next_turn_;
  api::Finished finished_;
};

// Collects the vectors of a request to an embedder, a reranker or a classifier, and sends them once all are there.
// A worker uses it up to accept(), and then the step loop.
class PooledReply : public schedule::Responder {
 public:
  // The model's load counts a request's texts, which are not known before accept().
  explicit PooledReply(Responder responder) : Responder(std::move(responder)) { set_open_sequences(0); }

  void prepare(const api::Encoding& request, const PoolingInputs& inputs);
  void accept();
  void add(const schedule::SequenceOutput& output, base::TimePoint now);

 private:
  std::optional<int> dimensions_;
  std::vector<size_t> ends_;  // as in PoolingInputs
  std::vector<std::vector<float>> vectors_;
  api::Finished finished_;
};

// What a caller is told in place of a reply, with when to try again.
Error explain(const schedule::Refusal& refusal);

Error timed_out(base::Seconds timeout);

}  // namespace miser::runner
