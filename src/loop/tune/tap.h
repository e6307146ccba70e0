#pragma once

#include <map>
#include <memory>
#include <mutex>

#include "core/api/step.h"
#include "engine/schedule/step_cost.h"

namespace miser::tune {

using Tokens = std::vector<api::TokenId>;
using Steps = std::vector<schedule::TimedStep>;

// Stands between an engine and its model. It times the steps, and can make a reply follow given tokens.
class Tap final : public api::Executor {
 public:
  explicit Tap(std::unique_ptr<api::Executor> model) : model_(std::move(model)) {}

  const api::ExecutorLimits& limits() const override { return model_->limits(); }
  void run(const api::StepPlan& plan, api::StepResult& result) override;

  // Since the last call. A step's time includes the engine's own work just before it.
  Steps take_steps();

  // The request with this seed goes on with `forced`, whatever the model chooses, for as long as that lasts.
  void follow(uint64_t seed, Tokens forced);
  // What the model chose at each of the first `count` places of that reply.
  Tokens take_choices(uint64_t seed, size_t count);

 private:
  struct Followed {
    Tokens forced;
    Tokens chosen;
  };

  void steer(const api::SequenceStep& step, std::span<api::Sampled> outputs);

  std::unique_ptr<api::Executor> model_;
  base::TimePoint last_end_;
  std::mutex mutex_;  // guards the rest
  Steps steps_;
  std::map<uint64_t, Followed> followed_;
};

}  // namespace miser::tune
