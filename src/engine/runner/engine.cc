#include "engine/runner/engine.h"

#include <algorithm>
#include <functional>
#include <new>
#include <utility>

namespace miser::runner {
namespace {

// One token through the whole model, which also brings in the weights and starts the back end's threads.
Status warm_up(api::Executor& executor) {
  schedule::Scheduler scheduler(executor.limits(), {});
  if (!scheduler.add({}, {.prompt = {0}, .max_tokens = 1, .sampling = {}})) {
    return invalid("a context of {} tokens has no room for a prompt and a reply", scheduler.context());
  }
  api::StepResult result;
  executor.run(scheduler.plan(base::Clock::now()), result);
  if (scheduler.commit(result).front().ending == schedule::Ending::failed) {
    return invalid("the model's logits are not finite: its weights are damaged");
  }
  return {};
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

Result<std::unique_ptr<Engine>> Engine::start(std::unique_ptr<api::Executor> executor, text::Tokenizer tokenizer,
                                              text::ChatTemplate chat_template, Options options) {
  MISER_TRY(warm_up(*executor));
  options.schedule.stop_tokens =
      all_stop_tokens(std::move(options.schedule.stop_tokens), tokenizer, executor->limits().vocabulary);
  return std::unique_ptr<Engine>(
      new Engine(std::move(executor), std::move(tokenizer), std::move(chat_template), options));
}

Engine::Engine(std::unique_ptr<api::Executor> executor, text::Tokenizer tokenizer, text::ChatTemplate chat_template,
               const Options& options)
    : executor_(std::move(executor)),
      tokenizer_(std::move(tokenizer)),
      loop_(*executor_, options, *tally_),
      intake_(tokenizer_, std::move(chat_template), options,
              {.vocabulary = executor_->limits().vocabulary, .context = loop_.context()}),
      card_{options.name, loop_.context(), fmt::format("fp_{:016x}", std::hash<std::string>()(options.numerics))},
      max_open_(loop_.max_running() + options.max_queue) {}

api::Load Engine::load() const { return loop_.load(); }

api::Ticket Engine::submit(api::Request request, api::Sink sink) {
  if (const Status reserved = reserve(request.choices); !reserved.ok()) {
    sink(api::Failed{reserved.error()});
    return {};
  }
  if (request.received == base::TimePoint()) request.received = base::Clock::now();
  auto channel = std::make_shared<Channel>(std::move(sink));
  auto reply = std::make_shared<Reply>(channel, request.choices, *tally_);
  base::WorkQueue& worker = worker_for(request.prompt);
  worker.post([this, request = std::move(request), reply = std::move(reply)] { take_in(request, reply); });
  return api::Ticket([channel = std::move(channel), tally = tally_] {
    if (channel->close()) tally->any_abandoned = true;
  });
}

Status Engine::reserve(int sequences) {
  if (sequences < 1 || sequences > max_open_) {
    return invalid_field("n", "must be from 1 to {}, not {}", max_open_, sequences);
  }
  int open = tally_->open_sequences;
  do {
    if (open + sequences > max_open_) {
      return failure(ErrorKind::overloaded, "the queue is full: {} sequences are running or waiting, of at most {}",
                     open, max_open_);
    }
  } while (!tally_->open_sequences.compare_exchange_weak(open, open + sequences));
  return {};
}

base::WorkQueue& Engine::worker_for(const api::Prompt& prompt) {
  const size_t bytes = prompt_bytes(prompt, kWorkerPromptBytes.back());
  return workers_[std::ranges::upper_bound(kWorkerPromptBytes, bytes) - kWorkerPromptBytes.begin()];
}

void Engine::take_in(const api::Request& request, const std::shared_ptr<Reply>& reply) {
  if (reply->abandoned()) return;
  try {
    Result<std::vector<schedule::Job>> jobs = intake_.jobs_for(request);
    if (!jobs.ok()) return reply->fail(jobs.error());
    reply->accept(request, static_cast<int>(jobs->front().prompt.size()), tokenizer_);
    loop_.add(reply, *std::move(jobs));
  } catch (const std::bad_alloc&) {
    reply->fail(failure(ErrorKind::unavailable, "there is not enough memory to read this prompt"));
  }
}

Result<std::vector<api::TokenId>> Engine::tokenize(std::string_view text) const { return tokenizer_.encode(text); }

Result<std::string> Engine::detokenize(std::span<const api::TokenId> tokens) const { return tokenizer_.decode(tokens); }

Result<std::string> Engine::apply_template(const api::Chat& chat) const {
  MISER_ASSIGN(text::MarkedText prompt, intake_.render(chat));
  return std::move(prompt.text);
}

}  // namespace miser::runner
