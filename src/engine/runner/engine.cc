#include "engine/runner/engine.h"

#include <algorithm>
#include <future>
#include <new>
#include <utility>

#include "engine/runner/input/pooling_inputs.h"
#include "engine/runner/output/masker.h"
#include "engine/runner/output/reply.h"

namespace miser::runner {
namespace {

// Up to here, tokenizing an embedder's inputs takes less time than handing them to a worker.
constexpr size_t kInlineEncodingBytes = 2048;

constexpr int kDiskWorkers = 4;

Result<schedule::StepCost> warm_up(api::Executor& executor, std::string_view name, const Options& options) {
  const api::ExecutorLimits& limits = executor.limits();
  const int context = std::min(limits.context, schedule::PagePool(limits.page_groups).capacity());
  if (limits.generates() && context < 2)
    return invalid("a context of {} tokens has no room for a prompt and a reply", context);
  if (const auto cost = schedule::warm_up(executor, options.warm_up, base::Clock::now, options.device)) return *cost;
  return invalid("the {}'s {} are not finite: its weights are damaged", name,
                 limits.generates() ? "logits" : "results");
}

std::vector<api::TokenId> all_stop_tokens(std::vector<api::TokenId> tokens, const text::Tokenizer& tokenizer,
                                          int vocabulary) {
  tokens.insert(tokens.end(), tokenizer.stop_tokens().begin(), tokenizer.stop_tokens().end());
  std::erase_if(tokens, [&](api::TokenId token) { return token < 0 || token >= vocabulary; });
  std::ranges::sort(tokens);
  tokens.erase(std::unique(tokens.begin(), tokens.end()), tokens.end());
  return tokens;
}

}  // namespace

Result<std::unique_ptr<Engine>> Engine::start(Models models, text::Tokenizer tokenizer, Purpose purpose,
                                              Options options) {
  MISER_CHECK(models.main->limits().generates() == std::holds_alternative<text::ChatTemplate>(purpose));
  if (options.cache_files && models.main->limits().page_memory == nullptr)
    return failure(ErrorKind::usage, "--cache-dir cannot be used with this back end");
  std::unique_ptr<schedule::DraftModel> draft;
  if (models.draft) {
    MISER_CHECK(models.draft->limits().vocabulary <= models.main->limits().vocabulary);
    MISER_ASSIGN(const schedule::StepCost draft_cost, warm_up(*models.draft, "draft model", options));
    draft = std::make_unique<schedule::DraftModel>(*models.draft, draft_cost);
  }
  MISER_ASSIGN(const schedule::StepCost cost, warm_up(*models.main, "model", options));
  std::unique_ptr<schedule::LayerDrafter> layers;
  if (models.layers != nullptr) {
    const auto layers_cost = schedule::LayerDrafter::warm_up(*models.main, *models.layers, base::Clock::now);
    if (!layers_cost)
      return invalid(
          "the draft layers' logits are not finite: their weights are damaged, and --no-speculate leaves them out");
    layers = std::make_unique<schedule::LayerDrafter>(*models.layers, *layers_cost);
  }
  options.schedule.stop_tokens =
      all_stop_tokens(std::move(options.schedule.stop_tokens), tokenizer, models.main->limits().vocabulary);
  return std::unique_ptr<Engine>(new Engine(std::move(models), cost, std::move(draft), std::move(layers),
                                            std::move(tokenizer), std::move(purpose), std::move(options)));
}

Engine::Engine(Models models, const schedule::StepCost& cost, std::unique_ptr<schedule::DraftModel> draft,
               std::unique_ptr<schedule::LayerDrafter> layers, text::Tokenizer tokenizer, Purpose purpose,
               Options options)
    : options_(std::move(options)),
      models_(std::move(models)),
      draft_(std::move(draft)),
      layers_(std::move(layers)),
      tokenizer_(std::move(tokenizer)),
      loop_(*models_.main, cost, draft_.get(), layers_.get(), options_),
      card_{.name = options_.name, .context_tokens = loop_.context(), .fingerprint = options_.fingerprint()},
      token_time_(cost(schedule::StepShape::decodes(1, 1))) {
  if (auto* const head = std::get_if<api::Head>(&purpose)) {
    card_.encoder = std::move(*head);
    return;
  }
  if (options_.cache_files) disk_workers_.emplace(kDiskWorkers);
  card_.greedy = options_.defaults.temperature == 0;
  const InputProcessor::Limits limits = {.vocabulary = models_.main->limits().vocabulary, .context = loop_.context()};
  input_processor_.emplace(tokenizer_, std::get<text::ChatTemplate>(std::move(purpose)), options_, limits);
}

Result<int> Engine::pin(const api::Prompt& prompt) {
  if (!options_.cache) return failure(ErrorKind::usage, "it cannot be pinned while the prefix cache is off");
  std::promise<Result<int>> pinned;
  std::future<Result<int>> result = pinned.get_future();
  const auto sink = [&](const api::Event& event) {
    if (const auto* failed = std::get_if<api::Failed>(&event)) pinned.set_value(failed->error);
    if (const auto* done = std::get_if<api::Finished>(&event)) {
      // Snapshots of a pinned prompt are at the ends of pages.
      const int unit = models_.main->limits().states > 0 ? api::kPageTokens : 1;
      pinned.set_value(done->usage.prompt_tokens / unit * unit);
    }
  };
  const api::Ticket ticket = generate({}, {.prompt = prompt, .max_tokens = 1, .speculate = false}, sink, true);
  return result.get();
}

api::Ticket Engine::submit(api::Envelope envelope, api::Task task, api::Sink sink) {
  if (auto* const request = std::get_if<api::Request>(&task); request != nullptr && card_.generates())
    return generate(std::move(envelope), std::move(*request), std::move(sink), false);
  if (auto* const request = std::get_if<api::Encoding>(&task); request != nullptr && card_.encoder) {
    const size_t bytes = api::task_bytes(task, kWorkerBytes.back());
    return encode(std::move(envelope), std::move(*request), bytes, std::move(sink));
  }
  return api::refuse(sink, api::wrong_model(card_));
}

base::WorkQueue& Engine::workers_for(size_t bytes, bool has_grammar) {
  if (bytes < kWorkerBytes.back() && has_grammar) return grammar_workers_;
  return workers_[std::ranges::upper_bound(kWorkerBytes, bytes) - kWorkerBytes.begin()];
}

api::Ticket Engine::generate(api::Envelope envelope, api::Request request, api::Sink sink, bool pinned) {
  if (request.choices < 1 || request.choices > loop_.queue_places())
    return api::refuse(sink, invalid_field("n", "must be from 1 to {}, not {}", loop_.queue_places(), request.choices));
  std::optional<schedule::Responder> responder = loop_.requests().open(envelope, request.choices, sink);
  if (!responder) return api::refuse(sink, explain({schedule::Refusal::Reason::queue_full}));
  if (pinned) responder->remove_timeout();
  const auto reply = std::make_shared<Reply>(*std::move(responder));

  const auto* const chat = std::get_if<api::Chat>(&request.prompt);
  const bool has_grammar = request.output.holds_text() || (chat != nullptr && !chat->tools.empty());
  base::WorkQueue& workers = workers_for(api::request_bytes(request, kWorkerBytes.back()), has_grammar);
  auto work = [this, envelope = std::move(envelope), request = std::move(request), reply, pinned] {
    if (const Status added = prepare_and_add(envelope, request, reply, pinned); !added.ok()) reply->fail(added.error());
  };
  workers.post_for(reply->owner(), std::move(work), reply->is_wanted());
  return reply->ticket();
}

Status Engine::prepare_and_add(const api::Envelope& envelope, const api::Request& request,
                               const std::shared_ptr<Reply>& reply, bool pinned) {
  Result<PreparedRequest> prepared = failure(ErrorKind::unavailable, "there is not enough memory to read this prompt");
  try {
    prepared = input_processor_->prepare(envelope, request);
  } catch (const std::bad_alloc&) {
    return prepared.error();
  }
  MISER_TRY(prepared);
  schedule::Job& first = prepared->jobs[0];
  if (pinned) {
    first.scope = schedule::PrefixTree::kPinned;
    if (!first.disk_scope.empty()) first.disk_scope = first.scope;
    prepared->next_turn = nullptr;
  }
  reply->prepare(envelope, request, *prepared, tokenizer_);
  // The first mask is made here, so that the step loop need not wait for it.
  for (int choice = 0; choice < request.choices; ++choice) {
    constexpr size_t kBytesOfWaitingGuide = size_t{64} << 10;
    if (auto* const guide = reply->guide(choice)) make_mask_in_job(*guide, kBytesOfWaitingGuide);
  }
  if (!base::checkpoint()) return base::job_unwanted();
  // A prompt that is to be scored is computed whole.
  if (first.disk_scope.empty() || request.prompt_logprobs) return loop_.add(reply, *std::move(prepared));

  auto load = [this, reply, loading = std::make_shared<PreparedRequest>(*std::move(prepared))] {
    loop_.load_from_disk(loading->jobs[0]);
    if (const Status added = loop_.add(reply, std::move(*loading)); !added.ok()) reply->fail(added.error());
  };
  disk_workers_->post_for(reply->owner(), std::move(load), reply->is_wanted());
  return {};
}

api::Ticket Engine::encode(api::Envelope envelope, api::Encoding request, size_t bytes, api::Sink sink) {
  std::optional<schedule::Responder> responder = loop_.requests().open(envelope, 1, sink);
  if (!responder) return api::refuse(sink, explain({schedule::Refusal::Reason::queue_full}));
  const auto reply = std::make_shared<PooledReply>(*std::move(responder));
  auto work = [this, envelope = std::move(envelope), request = std::move(request), reply] {
    if (const Status added = prepare_and_add(envelope, request, reply); !added.ok()) reply->fail(added.error());
  };
  if (bytes <= kInlineEncodingBytes) {
    work();
  } else {
    workers_for(bytes, false).post_for(reply->owner(), std::move(work), reply->is_wanted());
  }
  return reply->ticket();
}

Status Engine::prepare_and_add(const api::Envelope& envelope, const api::Encoding& request,
                               const std::shared_ptr<PooledReply>& reply) {
  const PoolingLimits limits = {.context = loop_.context(),
                                .vocabulary = models_.main->limits().vocabulary,
                                .dimensions = card_.encoder->dimensions,
                                .truncate = options_.truncate_inputs,
                                .cuts_start = card_.encoder->cuts_start};
  MISER_ASSIGN(PoolingInputs inputs, pooling_inputs(request, tokenizer_, limits));
  reply->prepare(request, inputs);
  schedule::Job job = job_for(envelope, options_);
  job.inputs = std::move(inputs.texts);
  return loop_.add(reply, std::move(job));
}

Result<api::Tokenized> Engine::tokenize(const api::Prompt& prompt, api::TokenizeOptions options) const {
  const auto* const chat = std::get_if<api::Chat>(&prompt);
  if (chat == nullptr || !input_processor_) return tokenize_text(tokenizer_, prompt, options);
  MISER_ASSIGN(std::vector<api::TokenId> tokens, input_processor_->encode_chat(*chat));
  return tokenize_text(tokenizer_, std::move(tokens), options);
}

Result<std::string> Engine::detokenize(std::span<const api::TokenId> tokens) const { return tokenizer_.decode(tokens); }

Result<api::Rendering> Engine::apply_template(const api::Envelope& /*envelope*/, const api::Request& request) const {
  if (!input_processor_) return api::wrong_model(card_);
  MISER_ASSIGN(ChatPrompter::Prompt prompt, input_processor_->render(std::get<api::Chat>(request.prompt)));
  return api::Rendering{.prompt = std::move(prompt.text.text), .warnings = std::move(prompt.warnings)};
}

}  // namespace miser::runner
