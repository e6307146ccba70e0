#include "app/models/local_model.h"

#include <algorithm>
#include <future>
#include <optional>
#include <utility>

#include "app/common_settings.h"
#include "app/models/model_settings.h"
#include "app/progress.h"
#include "core/base/hash.h"
#include "core/base/log.h"
#include "core/base/machine.h"
#include "core/base/time.h"
#include "core/base/words.h"
#include "engine/weights/identity.h"

namespace miser::app {
namespace {

constexpr double kDraftKvShare = 0.25;  // of what its model gets

runner::Options engine_options(runner::Options options, const std::string& name, const model::Description& model,
                               const std::string& identity) {
  options.name = name;
  options.numerics = fmt::format("miser {}, {} of {} parameters, {}, {}", MISER_VERSION, model.family, model.parameters,
                                 model.numerics, identity);
  options.defaults = model.generation.sampling;
  options.schedule.stop_tokens = model.generation.stop_tokens;
  return options;
}

// What every loader starts from.
struct OpenedModel {
  std::unique_ptr<compute::Backend> backend;
  std::string name;
  base::TimePoint found;  // the load time leaves out any download
  weights::Checkpoint checkpoint;
  std::string stamp;  // of its files, from before they were opened
};

Result<OpenedModel> open_source(std::string_view model, const Settings& settings, bool may_pool = false) {
  // First, so that a mistyped --isa does not cost a download.
  MISER_ASSIGN(auto backend, open_device(settings));
  MISER_ASSIGN(hub::LocalModel local, find_model(model, hub::Need::everything));
  const base::TimePoint found = base::Clock::now();
  std::string stamp = weights::file_stamp(local.path);
  MISER_ASSIGN(auto checkpoint, weights::Checkpoint::open(local.path));
  if (!may_pool && model::pools(checkpoint)) {
    return invalid("{} is an encoder, which generates no text; `miser serve` runs it", local.name);
  }
  return OpenedModel{std::move(backend), std::move(local.name), found, std::move(checkpoint), std::move(stamp)};
}

// The files are hashed while the tokenizer and the weights load.
std::future<Result<std::string>> start_hashing(const OpenedModel& source, const Settings& settings) {
  return std::async(std::launch::async, weights::content_hash, std::cref(source.checkpoint), thread_count(settings));
}

// Call it once the model is loaded. --ctx decides where a reply is cut, and for some models the rotary scaling.
Result<std::string> identity_of(const OpenedModel& source, std::future<Result<std::string>> hashing,
                                const model::Options& options) {
  MISER_ASSIGN(const std::string content, hashing.get());
  if (weights::file_stamp(source.checkpoint.path()) != source.stamp)
    return invalid("{} changed while it was being loaded", source.checkpoint.path());
  return fmt::format("content {}, context {}", content, options.context.value_or(0));
}

void log_loaded(const OpenedModel& source, const model::Model& model, const Settings& settings) {
  const model::Description& description = model.description();
  const double seconds = base::to_seconds(base::Clock::now() - source.found);
  if (description.head) {
    base::log("loaded {} in {:.2f} s: {}, inputs of up to {} tokens", source.name, seconds, description.numerics,
              model.limits().context);
    for (const std::string& note : description.notes) base::log("{}: {}", source.name, note);
    return;
  }
  const base::CpuAllowance cpu = chosen_threads(settings);
  base::log("loaded {} in {:.2f} s: {}, {} thread{} ({}), context {}, up to {} of KV memory", source.name, seconds,
            description.numerics, cpu.threads, cpu.threads == 1 ? "" : "s", cpu.reason, model.limits().context,
            base::format_bytes(description.kv_bytes));
  for (const std::string& note : description.notes) base::log_line(note);
}

// The text-only Gemma 3 models have no row for their tokenizer's image token.
int trailing_control_tokens(const text::Tokenizer& tokenizer) {
  int count = 0;
  while (count < tokenizer.size() && tokenizer.is_control(tokenizer.size() - 1 - count)) ++count;
  return count;
}

Result<OpenedModel> open_draft(const text::Tokenizer& tokenizer, const Settings& settings) {
  if (!settings.toggle(kSpeculate)) return failure(ErrorKind::usage, "--draft has no use with --no-speculate");
  MISER_ASSIGN(OpenedModel source, open_source(settings.text(kDraft), settings, true));
  if (model::pools(source.checkpoint))
    return failure(ErrorKind::usage, "--draft {} is an encoder, which generates no text", source.name);
  MISER_ASSIGN(const text::Tokenizer own, text::Tokenizer::load(source.checkpoint));
  for (api::TokenId token = 0; token < std::max(own.size(), tokenizer.size()); ++token) {
    if (own.bytes(token) == tokenizer.bytes(token)) continue;
    return failure(ErrorKind::usage, "--draft {} has another vocabulary than the model: token {} differs", source.name,
                   token);
  }
  return source;
}

// Its context may be shorter than the model's, and then it drafts from excerpts.
Result<std::unique_ptr<model::Model>> load_draft(OpenedModel source, model::Options options, const Settings& settings) {
  options.quant = weights::type_named(settings.text(kDraftQuant));
  options.context.reset();
  options.snapshot_memory.reset();
  options.kv_share *= kDraftKvShare;
  if (options.kv_memory)
    options.kv_memory = static_cast<int64_t>(static_cast<double>(*options.kv_memory) * kDraftKvShare);
  auto loaded = model::Model::load(source.checkpoint, std::move(source.backend), options);
  if (!loaded.ok()) return loaded.error().within("--draft");
  log_loaded(source, **loaded, settings);
  return loaded;
}

}  // namespace

Result<std::unique_ptr<model::Model>> load_model(std::string_view model, const Settings& settings) {
  MISER_ASSIGN(OpenedModel source, open_source(model, settings));
  MISER_ASSIGN(auto loaded, model::Model::load(source.checkpoint, std::move(source.backend), model_options(settings)));
  log_loaded(source, *loaded, settings);
  return loaded;
}

Result<std::unique_ptr<runner::Engine>> load_engine(std::string_view model, const Settings& settings,
                                                    const runner::Options& service, const Loading& loading) {
  MISER_ASSIGN(OpenedModel source, open_source(model, settings, loading.may_pool));
  const bool generates = !model::pools(source.checkpoint);
  auto hashing = loading.hashed ? start_hashing(source, settings) : std::future<Result<std::string>>();
  // The quick parts first: a fault in one of them should not wait for the weights.
  MISER_ASSIGN(text::Tokenizer tokenizer, text::Tokenizer::load(source.checkpoint));
  std::optional<text::ChatTemplate> chat_template;
  if (generates) {
    MISER_ASSIGN(chat_template, text::ChatTemplate::load(source.checkpoint, settings.text_or_empty(kChatTemplate)));
  }
  std::optional<OpenedModel> draft;
  if (generates && settings.has(kDraft)) {
    MISER_ASSIGN(draft, open_draft(tokenizer, settings));
  }

  runner::Options running = service;
  api::ExecutorLimits limits;
  apply_engine_settings(settings, running, limits);
  // Settings for the other kind of model must not move this one's fingerprint.
  running.truncate_inputs &= !generates;
  running.generic_tools &= generates;
  running.parse_control_tokens &= generates;

  model::Options options = model_options(settings);
  options.vocabulary = tokenizer.size();
  options.spare_tokens = generates ? trailing_control_tokens(tokenizer) : 0;
  options.step_outputs = limits.step_outputs;
  options.draft_layers = running.speculate && !draft;
  if (draft && model::is_assistant(draft->checkpoint)) options.assistant = &draft->checkpoint;
  const bool has_draft_model = draft && options.assistant == nullptr;
  options.kv_share /= loading.kv_sharers * (has_draft_model ? 1 + kDraftKvShare : 1);
  MISER_ASSIGN(auto loaded, model::Model::load(source.checkpoint, std::move(source.backend), options));
  std::string identity;
  if (loading.hashed) {
    MISER_ASSIGN(identity, identity_of(source, std::move(hashing), options));
    if (chat_template) identity += ", template " + base::stable_hash(chat_template->source());
  }
  const model::Model& facts = *loaded;
  runner::Engine::Models both = {.layers = loaded->draft_layers()};
  both.main = std::move(loaded);
  if (loading.wrap) both.main = loading.wrap(std::move(both.main));
  if (has_draft_model) {
    options.spare_tokens -= tokenizer.size() - facts.limits().vocabulary;
    options.vocabulary = facts.limits().vocabulary;
    MISER_ASSIGN(both.draft, load_draft(*std::move(draft), options, settings));
  }
  using Purpose = runner::Engine::Purpose;
  auto engine =
      runner::Engine::start(std::move(both), std::move(tokenizer),
                            chat_template ? Purpose(*chat_template) : Purpose(facts.description().head.value()),
                            engine_options(running, source.name, facts.description(), identity));
  if (!engine.ok()) return engine.error().within(source.name);

  if (loading.quiet) return engine;
  log_loaded(source, facts, settings);
  if (chat_template && chat_template->problem())
    base::log("chats will be refused: {}", chat_template->problem()->message);
  return engine;
}

Result<hub::LocalModel> find_model(std::string_view model, hub::Need need) {
  ProgressBar bar;
  return hub::resolve(model, need, bar.callback());
}

}  // namespace miser::app
