#pragma once

#include <array>
#include <memory>

#include "core/api/service.h"
#include "core/api/step.h"
#include "core/base/work_queue.h"
#include "engine/runner/intake.h"
#include "engine/runner/options.h"
#include "engine/runner/reply.h"
#include "engine/runner/step_loop.h"
#include "engine/text/chat_template.h"
#include "engine/text/tokenizer.h"

namespace miser::runner {

// Answers requests from a local model. A worker thread renders, tokenizes and checks a request, and hands it to the
// one thread that runs steps. Destroying the engine ends open requests with an `unavailable` error; Tickets may
// outlive it.
class Engine final : public api::Service {
 public:
  // Runs one short step first, and refuses a model whose logits are not finite.
  static Result<std::unique_ptr<Engine>> start(std::unique_ptr<api::Executor> executor, text::Tokenizer tokenizer,
                                               text::ChatTemplate chat_template, Options options);

  const api::ModelCard& card() const override { return card_; }
  api::Load load() const override;
  api::Ticket submit(api::Request request, api::Sink sink) override;

  Result<std::vector<api::TokenId>> tokenize(std::string_view text) const override;
  Result<std::string> detokenize(std::span<const api::TokenId> tokens) const override;
  Result<std::string> apply_template(const api::Chat& chat) const override;

 private:
  // Prompts of very different sizes never share a worker, so a huge one cannot hold up a short one.
  static constexpr std::array<size_t, 2> kWorkerPromptBytes = {size_t{16} << 10, size_t{512} << 10};

  Engine(std::unique_ptr<api::Executor> executor, text::Tokenizer tokenizer, text::ChatTemplate chat_template,
         const Options& options);

  Status reserve(int sequences);
  base::WorkQueue& worker_for(const api::Prompt& prompt);
  void take_in(const api::Request& request, const std::shared_ptr<Reply>& reply);

  // Threads stop in the reverse of this order, each before what it uses.
  std::unique_ptr<api::Executor> executor_;
  text::Tokenizer tokenizer_;
  std::shared_ptr<Tally> tally_ = std::make_shared<Tally>();
  StepLoop loop_;
  Intake intake_;
  api::ModelCard card_;
  int max_open_;
  std::array<base::WorkQueue, kWorkerPromptBytes.size() + 1> workers_;
};

}  // namespace miser::runner
