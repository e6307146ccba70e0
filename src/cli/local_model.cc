#include "cli/local_model.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "cli/find_model.h"
#include "core/base/log.h"
#include "core/base/machine.h"
#include "core/base/time.h"
#include "core/base/words.h"
#include "engine/compute/cpu/cpu_backend.h"
#include "engine/compute/cuda/cuda_backend.h"
#include "engine/compute/op_suite/op_suite.h"
#include "engine/compute/reference/reference_backend.h"

namespace miser::cli {
namespace {

using base::Setting;
using base::Settings;
using Kind = Setting::Kind;

constexpr Setting kQuant{
    .name = "quant",
    .kind = Kind::choice,
    .unit = "TYPE",
    .preset = "q8_0",
    .choices = "q8_0|q6_k|q5_k|q4_k|q4_0|none",
    .help = "What unquantised weights become as they load. Quantised files run as they are.",
};
constexpr Setting kKv{
    .name = "kv",
    .kind = Kind::choice,
    .unit = "TYPE",
    .preset = "auto",
    .choices = "auto|f16|q16|q8",
    .help = "The precision of the KV cache. auto is whichever of f16 and q16 is faster with the instruction set.",
};
constexpr Setting kContext{
    .name = "ctx",
    .kind = Kind::integer,
    .unit = "TOKENS",
    .min = 2,
    .max = 1 << 24,
    .help =
        "The most tokens in one sequence, prompt and reply together. Without it, the model's own context, or as "
        "much of that as the KV memory holds.",
};
constexpr Setting kKvMemory{
    .name = "kv-memory",
    .kind = Kind::bytes,
    .unit = "BYTES",
    .min = 1,
    .help =
        "The most memory for the KV cache, which takes it only as needed. Without it, half of what is available "
        "once the weights are loaded, divided among the models.",
};
constexpr Setting kSnapshotMemory{
    .name = "snapshot-memory",
    .kind = Kind::bytes,
    .unit = "BYTES",
    .min = 0,
    .help =
        "For a model with recurrent layers, the part of the KV memory for the snapshots from which a cached prefix "
        "goes on. Without it, up to a quarter.",
};
constexpr Setting kMaxSequences{
    .name = "max-sequences",
    .kind = Kind::integer,
    .unit = "N",
    .preset = "64",
    .min = 1,
    .max = 1024,
    .help = "The most sequences that run at once; others wait. A lower --step-tokens lowers it too.",
};
constexpr Setting kStepTokens{
    .name = "step-tokens",
    .kind = Kind::integer,
    .unit = "TOKENS",
    .preset = "512",
    .min = 1,
    .max = 16384,
    .help = "The most tokens in one step. Below it, a step is sized by the time that it will take.",
};
constexpr Setting kThreads{
    .name = "threads",
    .kind = Kind::integer,
    .unit = "N",
    .min = 1,
    .max = 1024,
    .help = "Threads that compute. Without it, the physical cores that the affinity mask and the CPU quota allow.",
};
constexpr Setting kIsa{
    .name = "isa",
    .unit = "NAME",
    .preset = "auto",
    .help =
        "The instruction set of the kernels, such as avx2; auto takes the fastest that the CPU has. With "
        "reference, slow plain loops run on one thread.",
};
constexpr Setting kDevice{
    .name = "device",
    .kind = Kind::choice,
    .unit = "NAME",
    .preset = "cpu",
    .choices = "cpu|cuda",
    .help =
        "Where language models run. cuda takes dense models, and needs a build with CUDA and an NVIDIA GPU. That back "
        "end has not yet run on a GPU.",
};
constexpr Setting kChatTemplate{
    .name = "chat-template",
    .unit = "FILE",
    .help = "A Jinja chat template to use in place of the model's own.",
};
constexpr Setting kPrefixCache{
    .name = "prefix-cache",
    .kind = Kind::toggle,
    .preset = "true",
    .help = "Keep computed prompts and replies in the KV memory, and reuse them for prompts that begin alike.",
};
constexpr Setting kSpeculate{
    .name = "speculate",
    .kind = Kind::toggle,
    .preset = "true",
    .help = "Guess tokens and check several in one step, when that is faster. On the CPU it never changes a reply.",
};
constexpr Setting kDraft{
    .name = "draft",
    .unit = "MODEL",
    .help =
        "A much smaller model with the same vocabulary, to guess with. Without it, guesses come only from the "
        "prompt, the prediction and earlier replies.",
};
constexpr Setting kGenericTools{
    .name = "generic-tools",
    .kind = Kind::toggle,
    .preset = "false",
    .help = "Describe tools and read calls in miser's own format, even if the chat template has one.",
};
constexpr Setting kParseControlTokens{
    .name = "parse-control-tokens",
    .kind = Kind::toggle,
    .preset = "false",
    .help =
        "Let a control token typed in a message act as one, as transformers does. For comparisons only: it lets "
        "a message forge other turns.",
};

constexpr std::string_view kReferenceIsa = "reference";
constexpr double kDraftKvShare = 0.25;  // on top of the model's

int count(const Settings& settings, const Setting& setting) { return static_cast<int>(settings.integer(setting)); }

model::Options model_options(const Settings& settings) {
  model::Options options;
  options.quant = weights::type_named(settings.text(kQuant));  // "none" names no type
  options.kv = compute::kv_type_named(settings.text(kKv));
  if (settings.has(kContext)) options.context = count(settings, kContext);
  if (settings.has(kKvMemory)) options.kv_memory = settings.integer(kKvMemory);
  if (settings.has(kSnapshotMemory)) options.snapshot_memory = settings.integer(kSnapshotMemory);
  options.step_tokens = count(settings, kStepTokens);
  options.max_sequences = std::min(count(settings, kMaxSequences), options.step_tokens);
  options.step_outputs = options.max_sequences;
  return options;
}

runner::Options engine_options(runner::Options options, const std::string& name, const model::Description& model) {
  options.name = name;
  options.numerics =
      fmt::format("miser {}, {} of {} parameters, {}", MISER_VERSION, model.family, model.parameters, model.numerics);
  options.defaults = model.generation.sampling;
  options.schedule.stop_tokens = model.generation.stop_tokens;
  return options;
}

// On a back end of its own, which gives its memory back.
Status test_cuda(int threads) {
  const base::TimePoint start = base::Clock::now();
  MISER_ASSIGN(const auto backend, compute::make_cuda_backend(threads));
  MISER_ASSIGN(const int cases, compute::run_op_suite(*backend));
  base::log("{} passed the {} cases of its self-test in {:.2f} s", backend->name(), cases,
            base::to_seconds(base::Clock::now() - start));
  return {};
}

Result<std::unique_ptr<compute::Backend>> open_cuda(const Settings& settings) {
  if (settings.text(kIsa) != kIsa.preset) return failure(ErrorKind::usage, "--isa has no use with --device cuda");
  if (compute::kv_type_named(settings.text(kKv)).value_or(compute::KvType::f16) != compute::KvType::f16)
    return failure(ErrorKind::usage, "--device cuda has only --kv f16");
  static const Status tested = test_cuda(thread_count(settings));
  MISER_TRY(tested);
  return compute::make_cuda_backend(thread_count(settings));
}

// What both loaders start from.
struct Source {
  std::unique_ptr<compute::Backend> backend;
  std::string name;
  base::TimePoint found;  // the load time leaves out any download
  weights::Checkpoint checkpoint;
};

Result<Source> open_source(std::string_view model, const Settings& settings, bool may_be_encoder = false) {
  // First, so that a mistyped --isa does not cost a download.
  MISER_ASSIGN(auto backend, uses_cuda(settings) ? open_cuda(settings) : make_backend(settings));
  MISER_ASSIGN(hub::LocalModel local, find_model(model, hub::Need::everything));
  const base::TimePoint found = base::Clock::now();
  MISER_ASSIGN(auto checkpoint, weights::Checkpoint::open(local.path));
  if (!may_be_encoder && model::is_encoder(checkpoint)) {
    return invalid("{} is an encoder, which generates no text; `miser serve` runs it", local.name);
  }
  return Source{std::move(backend), std::move(local.name), found, std::move(checkpoint)};
}

void log_loaded(const Source& source, const model::Model& model, const Settings& settings) {
  const model::Description& description = model.description();
  const base::CpuAllowance cpu = chosen_threads(settings);

  base::log("loaded {} in {:.2f} s: {}, {} thread{} ({}), context {}, up to {} of KV memory", source.name,
            base::to_seconds(base::Clock::now() - source.found), description.numerics, cpu.threads,
            cpu.threads == 1 ? "" : "s", cpu.reason, model.limits().context, base::format_bytes(description.kv_bytes));
  for (const std::string& note : description.notes) base::log_line(note);
}

Result<Source> open_draft(const text::Tokenizer& tokenizer, const Settings& settings) {
  if (!settings.toggle(kSpeculate)) return failure(ErrorKind::usage, "--draft has no use with --no-speculate");
  MISER_ASSIGN(Source source, open_source(settings.text(kDraft), settings));
  MISER_ASSIGN(const text::Tokenizer own, text::Tokenizer::load(source.checkpoint));
  for (api::TokenId token = 0; token < std::max(own.size(), tokenizer.size()); ++token) {
    if (own.bytes(token) == tokenizer.bytes(token)) continue;
    return failure(ErrorKind::usage, "--draft {} has another vocabulary than the model: token {} differs", source.name,
                   token);
  }
  return source;
}

// Its context may be shorter than the model's, and then it guesses only that far.
Result<std::unique_ptr<model::Model>> load_draft(Source source, model::Options options, const Settings& settings) {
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

std::vector<const Setting*> model_settings() {
  return {&kQuant,        &kKv,         &kContext, &kKvMemory, &kSnapshotMemory,
          &kMaxSequences, &kStepTokens, &kDevice,  &kThreads,  &kIsa};
}

std::vector<const Setting*> engine_settings() {
  std::vector<const Setting*> settings = model_settings();
  settings.insert(settings.end(),
                  {&kChatTemplate, &kPrefixCache, &kSpeculate, &kDraft, &kGenericTools, &kParseControlTokens});
  return settings;
}

std::vector<const Setting*> backend_settings() { return {&kThreads, &kIsa}; }

Result<std::unique_ptr<compute::Backend>> make_backend(const Settings& settings) {
  const std::string& isa = settings.text(kIsa);
  if (isa == kReferenceIsa) return compute::make_reference_backend();
  std::vector<std::string> names = {"auto"};
  for (const std::string_view name : compute::usable_isas()) names.emplace_back(name);
  names.emplace_back(kReferenceIsa);
  if (std::ranges::count(names, isa) == 0) {
    return failure(ErrorKind::usage, "--isa must be one of {} on this CPU, not \"{}\"", base::join(names, ", "), isa);
  }
  return compute::make_cpu_backend(isa, thread_count(settings));
}

bool uses_cuda(const Settings& settings) { return settings.text(kDevice) == "cuda"; }

const std::string& isa_name(const base::Settings& settings) { return settings.text(kIsa); }

base::CpuAllowance chosen_threads(const Settings& settings) {
  if (settings.text(kIsa) == kReferenceIsa) return {1, "the reference back end has no more"};
  return settings.has(kThreads) ? base::CpuAllowance{count(settings, kThreads), "as set"} : base::cpu_allowance();
}

int thread_count(const Settings& settings) { return chosen_threads(settings).threads; }

Result<std::unique_ptr<model::Model>> load_model(std::string_view model, const Settings& settings) {
  MISER_ASSIGN(Source source, open_source(model, settings));
  MISER_ASSIGN(auto loaded, model::Model::load(source.checkpoint, std::move(source.backend), model_options(settings)));
  log_loaded(source, *loaded, settings);
  return loaded;
}

void apply_engine_settings(const Settings& settings, runner::Options& options, api::ExecutorLimits& limits) {
  options.schedule.max_sequences = count(settings, kMaxSequences);
  options.cache = settings.toggle(kPrefixCache);
  options.speculate = settings.toggle(kSpeculate);
  options.generic_tools = settings.toggle(kGenericTools);
  options.parse_control_tokens = settings.toggle(kParseControlTokens);
  const model::Options sizes = model_options(settings);
  limits.step_tokens = sizes.step_tokens;
  limits.step_outputs = sizes.step_outputs + 2 * schedule::kMaxDraft;
}

Result<std::unique_ptr<runner::Engine>> load_engine(std::string_view model, const Settings& settings,
                                                    const runner::Options& service, const Loading& loading) {
  MISER_ASSIGN(Source source, open_source(model, settings));
  // The quick parts first: a fault in one of them should not wait for the weights.
  MISER_ASSIGN(text::Tokenizer tokenizer, text::Tokenizer::load(source.checkpoint));
  const std::string template_path = settings.has(kChatTemplate) ? settings.text(kChatTemplate) : "";
  MISER_ASSIGN(const auto chat_template, text::ChatTemplate::load(source.checkpoint, template_path));

  std::optional<Source> draft;
  if (settings.has(kDraft)) {
    MISER_ASSIGN(draft, open_draft(tokenizer, settings));
  }

  runner::Options running = service;
  api::ExecutorLimits limits;
  apply_engine_settings(settings, running, limits);
  model::Options options = model_options(settings);
  options.vocabulary = tokenizer.size();
  // The text-only Gemma 3 models have no row for their tokenizer's image token.
  while (options.spare_tokens < tokenizer.size() && tokenizer.is_control(tokenizer.size() - 1 - options.spare_tokens))
    ++options.spare_tokens;
  options.step_outputs = limits.step_outputs;
  options.kv_share /= loading.models;
  MISER_ASSIGN(auto loaded, model::Model::load(source.checkpoint, std::move(source.backend), options));
  const model::Model& facts = *loaded;
  runner::Engine::Models both = {std::move(loaded)};
  if (loading.wrap) both.main = loading.wrap(std::move(both.main));
  if (draft) {
    options.spare_tokens -= tokenizer.size() - facts.limits().vocabulary;
    options.vocabulary = facts.limits().vocabulary;
    MISER_ASSIGN(both.draft, load_draft(*std::move(draft), options, settings));
  }
  auto engine = runner::Engine::start(std::move(both), std::move(tokenizer), chat_template,
                                      engine_options(running, source.name, facts.description()));
  if (!engine.ok()) return engine.error().within(source.name);

  if (loading.quiet) return engine;
  log_loaded(source, facts, settings);
  if (const auto& problem = chat_template.problem()) base::log("chats will be refused: {}", problem->message);
  return engine;
}

Result<std::shared_ptr<api::Service>> load_encoder(std::string_view model, const Settings& settings,
                                                   const runner::Options& service) {
  MISER_ASSIGN(Source source, open_source(model, settings, true));
  MISER_ASSIGN(text::Tokenizer tokenizer, text::Tokenizer::load(source.checkpoint));
  model::Options options = model_options(settings);
  options.vocabulary = tokenizer.size();
  MISER_ASSIGN(auto encoder, model::Encoder::load(source.checkpoint, std::move(source.backend), options));
  const model::Description description = encoder->description();
  auto engine = runner::EncoderEngine::start(std::move(encoder), std::move(tokenizer),
                                             engine_options(service, source.name, description));
  if (!engine.ok()) return engine.error().within(source.name);
  base::log("loaded {} in {:.2f} s: {}, inputs of up to {} tokens", source.name,
            base::to_seconds(base::Clock::now() - source.found), description.numerics,
            (*engine)->card().context_tokens);
  for (const std::string& note : description.notes) base::log("{}: {}", source.name, note);
  return *std::move(engine);
}

}  // namespace miser::cli
