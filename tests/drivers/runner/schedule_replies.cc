// schedule_replies MODEL [DRAFT [CONTEXT]] runs the scheduler over real models, two sequences at a time. The clock is
// virtual and further rows are nearly free, so every machine makes the same choices. It reads and writes JSON:
//
//   [{"prompt": IDS, "max_tokens": N, "after_steps": N, "flex": BOOL, "cache": BOOL, "prediction": IDS}]
//   {"preemptions": N, "replies": [{"tokens": IDS, "logprobs": [NUMBER], "cached": N, "drafts": N, "accepted": N}]}
//
// Only a job with a prediction, which may be empty, is speculated. A job may have a "temperature". CONTEXT is the
// draft model's.

#include <iostream>

#include "core/base/json.h"
#include "engine/compute/cpu/cpu_backend.h"
#include "engine/model/model.h"
#include "engine/schedule/calibration.h"
#include "engine/schedule/draft/speculator.h"
#include "engine/schedule/scheduler.h"

namespace miser {
namespace {

using Tokens = std::vector<api::TokenId>;

constexpr int kContext = 400;

base::TimePoint now{std::chrono::hours(1)};

struct TimedModel final : api::Executor {
  std::unique_ptr<model::Model> model;
  std::chrono::microseconds row_time{};
  schedule::StepCost cost;

  const api::ExecutorLimits& limits() const override { return model->limits(); }

  void run(const api::StepPlan& plan, api::StepResult& result) override {
    model->run(plan, result);
    now += row_time * (40 + schedule::StepShape::of(plan).rows);
  }

  Status load(const std::string& path, int row_microseconds, int context = kContext) {
    MISER_ASSIGN(const auto checkpoint, weights::Checkpoint::open(path));
    MISER_ASSIGN(auto backend, compute::make_cpu_backend("auto", 2));
    MISER_ASSIGN(model,
                 model::Model::load(
                     checkpoint, std::move(backend),
                     {.quant = weights::TensorType::q8_0, .context = context, .max_sequences = 2, .step_tokens = 48}));
    row_time = std::chrono::microseconds(row_microseconds);
    cost = schedule::warm_up(*this, schedule::WarmUp::calibrate, [] { return now; }).value();
    return {};
  }
};

void add_job(const Json& given, api::SequenceId id, schedule::Scheduler& scheduler, schedule::Speculator& speculator) {
  const schedule::Job job = {
      .prompt = given["prompt"].get<Tokens>(),
      .max_tokens = given["max_tokens"],
      .sampling = {.temperature = given.value("temperature", 1.0F), .seed = 1, .top_logprobs = 0},
      .tier = given.value("flex", false) ? api::Tier::flex : api::Tier::standard,
      .scope = given.value("cache", false) ? "all" : "",
      .received = now};
  MISER_CHECK(!scheduler.add(id, job, now));
  if (given.contains("prediction"))
    speculator.add(id, schedule::Speculator::sources(job, given["prediction"].get<Tokens>(), false));
}

void note(const schedule::SequenceOutput& progress, Json& reply) {
  reply["tokens"].push_back(progress.sampled->chosen.token);
  reply["logprobs"].push_back(progress.sampled->chosen.logprob);
  reply["cached"] = progress.cached;
  reply["drafts"] = reply.value("drafts", 0) + progress.drafts;
  reply["accepted"] = reply.value("accepted", 0) + (progress.was_drafted ? 1 : 0);
}

Status run(std::span<char*> paths) {
  TimedModel main;
  TimedModel small;
  std::optional<schedule::DraftModel> draft;
  MISER_TRY(main.load(paths[0], 500));
  if (paths.size() > 1) {
    MISER_TRY(small.load(paths[1], 10, paths.size() > 2 ? std::stoi(paths[2]) : kContext));
    draft.emplace(small, small.cost, [] { return now; });
  }
  schedule::Scheduler scheduler(main.limits(), {.max_sequences = 2}, main.cost);
  schedule::Speculator speculator(draft ? &*draft : nullptr);
  const Json jobs = Json::parse(std::cin);
  Json replies = Json::array();
  api::StepResult result;
  for (int step = 0; replies.size() < jobs.size() || !scheduler.idle(); ++step) {
    while (replies.size() < jobs.size() && jobs[replies.size()].value("after_steps", 0) <= step) {
      add_job(jobs[replies.size()], api::SequenceId{replies.size()}, scheduler, speculator);
      replies.push_back(Json::object());
    }
    if (scheduler.idle()) continue;
    speculator.propose(scheduler.sequences_to_draft(), scheduler.latency());
    main.run(scheduler.plan(now), result);
    for (const schedule::SequenceOutput& progress : scheduler.commit(result, now)) {
      note(progress, replies[static_cast<size_t>(progress.id)]);
      speculator.observe(progress.id, progress.sampled->chosen.token);
      if (progress.ending != schedule::Ending::none) speculator.end(progress.id);
    }
    MISER_CHECK(scheduler.audit());
  }
  std::cout << Json{{"preemptions", scheduler.preemptions()}, {"replies", replies}} << '\n';
  return {};
}

}  // namespace
}  // namespace miser

int main(int count, char** words) try {
  MISER_CHECK(count >= 2);
  const miser::Status status = miser::run(std::span(words, count).subspan(1));
  if (!status.ok()) std::cerr << status.error().message << '\n';
  return status.ok() ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 2;
}
