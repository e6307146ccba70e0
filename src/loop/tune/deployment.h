#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "core/api/step.h"
#include "engine/runner/input/input_processor.h"
#include "engine/schedule/step_cost.h"
#include "loop/measure/plan.h"
#include "loop/measure/workload/workload.h"
#include "loop/tune/config.h"
#include "serving/policy/context/context_policy.h"

// The servers that tuning starts from a Config, with the same code that `miser serve` and `miser edge` run.
namespace miser::tune {

using Tokens = std::vector<api::TokenId>;
using Steps = std::vector<schedule::TimedStep>;

// Wraps a model to time its steps, and for teacher forcing. SequenceStep::given cannot do the latter, because it scores
// raw logits, while a reply's tokens are chosen after penalties, bias and a grammar's mask.
class InstrumentedExecutor final : public api::Executor {
 public:
  explicit InstrumentedExecutor(std::unique_ptr<api::Executor> model) : model_(std::move(model)) {}

  const api::ExecutorLimits& limits() const override { return model_->limits(); }
  void run(const api::StepPlan& plan, api::StepResult& result) override;

  // Since the last call. A step's time includes the engine's own work just before it.
  Steps take_steps();

  // Replaces the first sampled tokens of the request that has this seed by `forced`.
  void force(uint64_t seed, Tokens forced);
  // The tokens that the model itself chose at the first `count` positions of that reply.
  Tokens take_choices(uint64_t seed, size_t count);

 private:
  struct ForcedReply {
    Tokens forced;
    Tokens chosen;
  };

  void apply_forcing(const api::SequenceStep& step, std::span<api::Sampled> outputs);

  std::unique_ptr<api::Executor> model_;
  base::TimePoint last_end_;
  std::mutex mutex_;  // guards the rest
  Steps steps_;
  std::map<uint64_t, ForcedReply> forced_;
};

// A server in this process. It stops when this is destroyed.
struct Deployment {
  std::string url;
  std::shared_ptr<api::Service> service;                    // behind the routes, with its policies
  const runner::InputProcessor* input_processor = nullptr;  // these two: only of miser's own engine
  InstrumentedExecutor* executor = nullptr;
  std::vector<std::shared_ptr<api::Service>> models;  // all that it serves
  // How many replies at `url` came from the response cache.
  std::shared_ptr<std::atomic<int64_t>> reused = std::make_shared<std::atomic<int64_t>>(0);
  std::shared_ptr<void> server;
};

inline bool is_greedy(const api::Request& request, const api::ModelCard& model) {
  return request.sampling.temperature ? request.sampling.temperature == 0 : model.greedy;
}

// A config's options, as the simulator needs them.
struct ServerOptions {
  runner::Options engine;
  api::ExecutorLimits limits;  // only those of a step
  policy::ContextPolicy::Options context;
  bool response_cache = false;
  bool cache_sampled = false;
  std::vector<api::Prompt> warm;
};

// Turns configs of one kind of server into running or simulated servers.
struct ServerFactory {
  SettingSpace space{{}};
  std::function<Result<Deployment>(const Config&)> deploy;
  // Empty where nothing can be simulated.
  std::function<Result<ServerOptions>(const Config&, const std::string& model_name)> server_options;
  // Fills in what lets `miser measure --like` repeat a run.
  std::function<void(run::Run&, const measure::Workload&, const measure::Load&)> describe;
};

}  // namespace miser::tune
