#pragma once

#include <memory>
#include <string_view>
#include <vector>

#include "core/base/machine.h"
#include "core/base/result.h"
#include "core/base/settings.h"
#include "engine/model/model.h"
#include "engine/runner/encoder_engine.h"
#include "engine/runner/engine.h"

// Turns MODEL and its settings into something that runs. Both loaders download what is missing and log one line.
namespace miser::cli {

// What load_model() reads: quant, kv, ctx, kv-memory, max-sequences, step-tokens, device, threads and isa.
std::vector<const base::Setting*> model_settings();

// What load_engine() reads: those, and chat-template, prefix-cache, speculate, draft, generic-tools and
// parse-control-tokens.
std::vector<const base::Setting*> engine_settings();

// What make_backend() reads: threads and isa. It makes one for the CPU.
std::vector<const base::Setting*> backend_settings();
Result<std::unique_ptr<compute::Backend>> make_backend(const base::Settings& settings);

// --threads, or else what the machine allows.
base::CpuAllowance chosen_threads(const base::Settings& settings);
int thread_count(const base::Settings& settings);

// --device cuda
bool uses_cuda(const base::Settings& settings);

// --isa, which may be "auto".
const std::string& isa_name(const base::Settings& settings);

// The bare model, for a caller that plans its own steps.
Result<std::unique_ptr<model::Model>> load_model(std::string_view model, const base::Settings& settings);

// Sets the options and the limits that these settings decide, whatever the model.
void apply_engine_settings(const base::Settings& settings, runner::Options& options, api::ExecutorLimits& limits);

struct Loading {
  int models = 1;  // that share the machine's memory
  bool quiet = false;
  // Gets the model before the engine does, and returns what the engine is to run.
  std::function<std::unique_ptr<api::Executor>(std::unique_ptr<api::Executor>)> wrap;
};

// Warmed up and ready for requests. `model` may be "alias=MODEL". `service` has the options that are not the model's or
// these settings' to decide.
Result<std::unique_ptr<runner::Engine>> load_engine(std::string_view model, const base::Settings& settings,
                                                    const runner::Options& service, const Loading& loading = {});

// The same for a BERT-like model.
Result<std::shared_ptr<api::Service>> load_encoder(std::string_view model, const base::Settings& settings,
                                                   const runner::Options& service);

}  // namespace miser::cli
