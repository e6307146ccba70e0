#pragma once

#include <array>
#include <memory>
#include <optional>
#include <variant>

#include "core/api/service.h"
#include "core/api/step.h"
#include "core/base/work_queue.h"
#include "engine/runner/input/input_processor.h"
#include "engine/runner/options.h"
#include "engine/runner/step_loop.h"
#include "engine/text/chat_template.h"
#include "engine/text/tokenizer.h"

namespace miser::runner {

// Serves a local model, whether it generates text or pools each input into a vector. A request's way:
//
//   submit()        takes its places in the queue           the caller's thread
//   input/          renders, tokenizes and checks it        a worker
//   StepLoop::add   admits or refuses it                    that worker
//   StepLoop::step  schedules, runs and commits its steps   the loop's thread
//   output/         turns tokens or vectors into events     the loop's thread
//
// Destroying the engine ends open requests with an `unavailable` error. Tickets may outlive it.
class Engine final : public api::Service, private api::TokenizerService {
 public:
  struct Models {
    std::unique_ptr<api::Executor> main;
    std::unique_ptr<api::Executor> draft;  // of the same vocabulary, or nullptr
    api::DraftLayers* layers = nullptr;    // of the main model, in place of `draft`
  };
  // A model that generates has a chat template, and one that pools has a head.
  using Purpose = std::variant<text::ChatTemplate, api::Head>;

  // Warms the models up, and refuses one whose outputs are not finite.
  static Result<std::unique_ptr<Engine>> start(Models models, text::Tokenizer tokenizer, Purpose purpose,
                                               Options options);

  // These three are for a model that generates.
  // Prefills the prompt and keeps it for every tenant, for good. Returns how many of its tokens are kept.
  // Only before the first submit().
  Result<int> pin(const api::Prompt& prompt);
  // Of one decode at the start of its context, as measured in the warm-up.
  base::Seconds token_time() const { return token_time_; }
  const InputProcessor& input_processor() const { return *input_processor_; }

  const api::ModelCard& card() const override { return card_; }
  api::Load load() const override { return loop_.load(); }
  api::Ticket submit(api::Envelope envelope, api::Task task, api::Sink sink) override;
  const api::TokenizerService& tokenizer() const override { return *this; }

 private:
  // Requests of very different sizes never share a worker, so a huge one cannot hold up a short one of the same
  // tenant. Nor can a grammar that is slow to compile.
  static constexpr std::array<size_t, 2> kWorkerBytes = {size_t{16} << 10, size_t{512} << 10};

  Engine(Models models, const schedule::StepCost& cost, std::unique_ptr<schedule::DraftModel> draft,
         std::unique_ptr<schedule::LayerDrafter> layers, text::Tokenizer tokenizer, Purpose purpose, Options options);

  api::Ticket generate(api::Envelope envelope, api::Request request, api::Sink sink, bool pinned);
  api::Ticket encode(api::Envelope envelope, api::Encoding request, size_t bytes, api::Sink sink);
  Status prepare_and_add(const api::Envelope& envelope, const api::Request& request,
                         const std::shared_ptr<Reply>& reply, bool pinned);
  Status prepare_and_add(const api::Envelope& envelope, const api::Encoding& request,
                         const std::shared_ptr<PooledReply>& reply);
  base::WorkQueue& workers_for(size_t bytes, bool has_grammar);

  Result<api::Tokenized> tokenize(const api::Prompt& prompt, api::TokenizeOptions options) const override;
  Result<std::string> detokenize(std::span<const api::TokenId> tokens) const override;
  Result<api::Rendering> apply_template(const api::Envelope& envelope, const api::Request& request) const override;

  // Threads stop in the reverse of this order, each before what it uses.
  const Options options_;
  Models models_;
  std::unique_ptr<schedule::DraftModel> draft_;
  std::unique_ptr<schedule::LayerDrafter> layers_;
  text::Tokenizer tokenizer_;
  std::optional<InputProcessor> input_processor_;  // if the model generates
  StepLoop loop_;
  api::ModelCard card_;
  base::Seconds token_time_;
  std::optional<base::WorkQueue> disk_workers_;  // they wait for cache files, so that no tokenizing has to
  std::array<base::WorkQueue, kWorkerBytes.size() + 1> workers_;
  base::WorkQueue grammar_workers_{2};
};

}  // namespace miser::runner
