#pragma once

// How a local model runs: on which back end, at what precision, and within which sizes.

#include <memory>
#include <string>
#include <vector>

#include "core/base/machine.h"
#include "core/base/result.h"
#include "core/base/settings.h"
#include "engine/model/model.h"
#include "engine/runner/options.h"

namespace miser::app {

inline constexpr Setting kQuant{
    .name = "quant",
    .type = takes::choice("TYPE", "q8_0|q6_k|q5_k|q4_k|q4_0|none"),
    .preset = "q8_0",
    .help = "What unquantised weights become as they load. Quantised files run as they are."};
inline constexpr Setting kKv{
    .name = "kv",
    .type = takes::choice("TYPE", "auto|f16|q16|q8"),
    .preset = "auto",
    .help = "The precision of the KV cache. auto is whichever of f16 and q16 is faster with the instruction set."};
inline constexpr Setting kChatTemplate{.name = "chat-template",
                                       .type = takes::text("FILE"),
                                       .help = "A Jinja chat template to use in place of the model's own."};
inline constexpr Setting kSpeculate{
    .name = "speculate",
    .type = takes::toggle(),
    .preset = "true",
    .help = "Draft tokens and check several in one step, when that is faster. On the CPU it never changes a reply."};
inline constexpr Setting kDraft{.name = "draft",
                                .type = takes::text("MODEL"),
                                .help =
                                    "A much smaller model with the same vocabulary, or a Gemma 4 model's assistant, to "
                                    "draft with. Without it, drafts come from the prompt, the prediction, earlier "
                                    "replies and the model's MTP layer."};

inline constexpr Setting kDraftQuant{.name = "draft-quant",
                                     .type = kQuant.type,
                                     .preset = "q4_0",
                                     .help = "What a draft model's unquantised weights become as they load."};

// What load_model() reads.
SettingList model_settings();
// What load_engine() reads: those, and the ones about prompts, caching and speculation.
SettingList engine_settings();
// What make_backend() reads: threads and isa.
SettingList backend_settings();

// For the CPU.
Result<std::unique_ptr<compute::Backend>> make_backend(const Settings& settings);
// For --device. A GPU first has to pass a self-test, once in a process.
Result<std::unique_ptr<compute::Backend>> open_device(const Settings& settings);
// --device cuda
bool uses_cuda(const Settings& settings);
// --isa, which may be "auto".
const std::string& isa_name(const Settings& settings);
// --threads, or else what the machine allows.
base::CpuAllowance chosen_threads(const Settings& settings);
int thread_count(const Settings& settings);

model::Options model_options(const Settings& settings);
// Sets the options and the limits that these settings decide, whatever the model.
void apply_engine_settings(const Settings& settings, runner::Options& options, api::ExecutorLimits& limits);

}  // namespace miser::app
