#include "app/models/model_settings.h"

#include <algorithm>

#include "core/base/log.h"
#include "core/base/setting_table.h"
#include "core/base/time.h"
#include "core/base/words.h"
#include "engine/compute/cpu/cpu_backend.h"
#include "engine/compute/cuda/cuda_backend.h"
#include "engine/compute/op_suite/op_suite.h"
#include "engine/compute/reference/reference_backend.h"
#include "engine/runner/engine.h"

namespace miser::app {
namespace {

constexpr Setting kMaxSequences{
    .name = "max-sequences",
    .type = takes::integer("N", 1, 1024),
    .preset = "64",
    .help = "The most sequences that run at once; others wait. A lower --step-tokens lowers it too."};
constexpr Setting kThreads{.name = "threads",
                           .type = takes::integer("N", 1, 1024),
                           .help =
                               "The most threads that compute, up to one for each CPU. Without it, the physical cores "
                               "that the affinity mask and the CPU quota allow."};
constexpr Setting kIsa{.name = "isa",
                       .type = takes::text("NAME"),
                       .preset = "auto",
                       .help =
                           "The instruction set of the kernels, such as avx2; auto takes the fastest that the CPU has. "
                           "With reference, slow plain loops run on one thread."};
constexpr Setting kDevice{.name = "device",
                          .type = takes::choice("NAME", "cpu|cuda"),
                          .preset = "cpu",
                          .help =
                              "Where language models run. cuda takes dense models, and needs a build with CUDA and an "
                              "NVIDIA GPU."};

const SettingTable<model::Options> kModelTable = {
    {MISER_FIELD(quant, weights::type_named), &kQuant},
    {MISER_FIELD(kv, compute::kv_type_named), &kKv},
    {MISER_FIELD(context),
     {.name = "ctx",
      .type = takes::integer("TOKENS", 2, 1 << 24),
      .help = "The most tokens in one sequence, prompt and reply together. Without it, the model's own context, or as "
              "much of that as the KV memory holds."}},
    {MISER_FIELD(kv_memory),
     {.name = "kv-memory",
      .type = takes::bytes(1),
      .help = "The most memory for the KV cache, which on a CPU takes it only as needed. Without it, half of what is "
              "available once the weights are loaded, divided among the models."}},
    {MISER_FIELD(snapshot_memory),
     {.name = "snapshot-memory",
      .type = takes::bytes(),
      .help = "For a model with recurrent layers, the part of the KV memory for the snapshots from which a cached "
              "prefix goes on. Without it, up to a quarter."}},
    {MISER_FIELD(max_sequences), &kMaxSequences},
    {MISER_FIELD(step_tokens),
     {.name = "step-tokens",
      .type = takes::integer("TOKENS", 1, 16384),
      .preset = "512",
      .help = "The most tokens in one step. Below it, a step is sized by the time that it will take."}},
    &kDevice,
    &kThreads,
    &kIsa,
};

const SettingTable<runner::Options> kEngineTable = {
    &kChatTemplate,
    {MISER_FIELD(cache),
     {.name = "prefix-cache",
      .type = takes::toggle(),
      .preset = "true",
      .help = "Keep computed prompts and replies in the KV memory, and reuse them for prompts that begin alike."}},
    {MISER_FIELD(prefill_next_turn),
     {.name = "prefill-next-turn",
      .type = takes::toggle(),
      .preset = "true",
      .help = "While the model is idle, prefill what a chat's next prompt will have before the new message."}},
    {MISER_FIELD(speculate), &kSpeculate},
    &kDraft,
    &kDraftQuant,
    {MISER_FIELD(generic_tools),
     {.name = "generic-tools",
      .type = takes::toggle(),
      .preset = "false",
      .help = "Describe tools and read calls in miser's own format, even if the chat template has one."}},
    {MISER_FIELD(parse_control_tokens),
     {.name = "parse-control-tokens",
      .type = takes::toggle(),
      .preset = "false",
      .help = "Let a control token typed in a message act as one, as transformers does. For comparisons only: it lets "
              "a message forge other turns."}},
};

constexpr std::string_view kReferenceIsa = "reference";

int count(const Settings& settings, const Setting& setting) { return static_cast<int>(settings.integer(setting)); }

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

}  // namespace

SettingList model_settings() { return kModelTable.settings(); }

SettingList engine_settings() { return base::concat({model_settings(), kEngineTable.settings()}); }

SettingList backend_settings() { return {&kThreads, &kIsa}; }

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

Result<std::unique_ptr<compute::Backend>> open_device(const Settings& settings) {
  return uses_cuda(settings) ? open_cuda(settings) : make_backend(settings);
}

bool uses_cuda(const Settings& settings) { return settings.text(kDevice) == "cuda"; }

const std::string& isa_name(const Settings& settings) { return settings.text(kIsa); }

base::CpuAllowance chosen_threads(const Settings& settings) {
  if (settings.text(kIsa) == kReferenceIsa) return {1, "the reference back end has no more"};
  if (!settings.has(kThreads)) return base::cpu_allowance();
  const int asked = count(settings, kThreads);
  const auto cpus = static_cast<int>(base::allowed_cpus().size());
  if (cpus == 0 || asked <= cpus) return {asked, "as set"};
  return {cpus, fmt::format("one for each CPU in the affinity mask, in place of {}", asked)};
}

int thread_count(const Settings& settings) { return chosen_threads(settings).threads; }

model::Options model_options(const Settings& settings) {
  model::Options options = *kModelTable.read(settings);
  options.max_sequences = std::min(options.max_sequences, options.step_tokens);
  options.step_outputs = options.max_sequences;
  return options;
}

void apply_engine_settings(const Settings& settings, runner::Options& options, api::ExecutorLimits& limits) {
  options.schedule.max_sequences = count(settings, kMaxSequences);
  options = *kEngineTable.read(settings, options);
  const model::Options sizes = model_options(settings);
  limits.step_tokens = sizes.step_tokens;
  limits.step_outputs = sizes.step_outputs + 2 * api::kMaxDraftTokens;
}

}  // namespace miser::app
