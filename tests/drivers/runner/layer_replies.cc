// layer_replies runs the scheduler over a model with draft layers, two sequences at a time. It reads JSON:
//
//   {"model": PATH, "assistant": PATH, "mtp": BOOL, "backend": "auto", "quant": "q8_0", "context": 400,
//    "step_tokens": 48, "round_microseconds": 500, "logits": FILE,
//    "jobs": [{"prompt": IDS, "max_tokens": N, "after_steps": N, "flex": BOOL, "cache": BOOL, "speculate": BOOL,
//              "guesses": IDS}]}
//
// The layers always run, but a job's `guesses`, one for each token of its reply, replace their samples. On the virtual
// clock a step takes 20 ms and 0.5 ms for each row, and a round of drafts `round_microseconds`. If that is null, the
// clock is real. It writes:
//
//   {"preemptions": N, "rounds": N, "allocating_rounds": N, "drafted": [{"tokens": IDS, "computed": N}],
//    "replies": [{"tokens": IDS, "logprobs": [NUMBER], "cached": N, "drafts": N, "accepted": N, "first_token": SECONDS,
//                 "last_token": SECONDS}]}
//
// With `logits`, `drafted` has an entry for each of the layers' samples, and that file their float32 logits.

#include <fstream>
#include <iostream>

#include "core/base/count_allocations.h"
#include "core/base/json.h"
#include "engine/compute/cpu/cpu_backend.h"
#include "engine/compute/reference/reference_backend.h"
#include "engine/model/model.h"
#include "engine/schedule/calibration.h"
#include "engine/schedule/draft/speculator.h"
#include "engine/schedule/scheduler.h"

namespace miser {
namespace {

using std::chrono::microseconds;
using Tokens = std::vector<api::TokenId>;

Result<std::unique_ptr<model::Model>> load(const Json& given) {
  MISER_ASSIGN(const auto checkpoint, weights::Checkpoint::open(given["model"]));
  std::optional<weights::Checkpoint> assistant;
  if (given.contains("assistant")) {
    MISER_ASSIGN(assistant, weights::Checkpoint::open(given["assistant"]));
  }
  const std::string name = given.value("backend", "auto");
  MISER_ASSIGN(auto backend,
               name == "reference" ? compute::make_reference_backend() : compute::make_cpu_backend(name, 2));
  return model::Model::load(checkpoint, std::move(backend),
                            {.quant = weights::type_named(given.value("quant", "q8_0")),
                             .context = given.value("context", 400),
                             .max_sequences = 2,
                             .step_tokens = given.value("step_tokens", 48),
                             .draft_layers = given.value("mtp", false),
                             .assistant = assistant ? &*assistant : nullptr});
}

// Passes everything on to the model and its layers, and keeps the clock.
class Watched final : public api::Executor, public api::DraftLayers {
 public:
  Watched(model::Model& model, const Json& given) : model_(model) {
    const Json round = given.value("round_microseconds", Json(500));
    if (!round.is_null()) round_time_ = microseconds(round.get<int>());
    if (given.contains("logits")) logits_.open(given["logits"].get<std::string>(), std::ios::binary);
  }

  base::TimePoint now() const { return round_time_ ? virtual_now_ : base::Clock::now(); }

  const api::ExecutorLimits& limits() const override { return model_.limits(); }
  int reach(const api::SequenceStep& sequence) const override { return model_.draft_layers()->reach(sequence); }

  void run(const api::StepPlan& plan, api::StepResult& result) override {
    model_.run(plan, result);
    virtual_now_ += microseconds(500) * (40 + schedule::StepShape::of(plan).rows);
  }

  void draft(const api::StepPlan& plan, api::StepResult& result) override {
    result.outputs.reserve(plan.sequences.size());
    const size_t before = base::allocated_bytes;
    model_.draft_layers()->draft(plan, result);
    virtual_now_ += round_time_.value_or(microseconds());
    if (guesses.empty()) return;  // the warm-up
    ++rounds;
    allocating_rounds += base::allocated_bytes > before ? 1 : 0;
    for (int i = 0; const api::SequenceStep& step : plan.sequences) {
      if (logits_.is_open()) record(step, i);
      const Tokens& own = guesses[static_cast<size_t>(step.id)];
      if (!own.empty()) result.outputs[i].chosen.token = own.at(step.tokens.size() - step.prompt_tokens);
      ++i;
    }
  }

  std::vector<Tokens> guesses;  // by job
  int rounds = 0;
  int allocating_rounds = 0;
  Json drafted = Json::array();

 private:
  void record(const api::SequenceStep& step, int output) {
    drafted.push_back({{"tokens", Tokens(step.tokens.begin(), step.tokens.end())}, {"computed", step.computed}});
    std::vector<float> row(limits().vocabulary);
    model_.read_draft_logits(output, row);
    logits_.write(reinterpret_cast<const char*>(row.data()), std::ssize(row) * std::streamsize{sizeof(float)});
  }

  model::Model& model_;
  std::optional<microseconds> round_time_;
  base::TimePoint virtual_now_{std::chrono::hours(1)};
  std::ofstream logits_;
};

schedule::Job job_of(const Json& given, base::TimePoint now) {
  return {.prompt = given["prompt"].get<Tokens>(),
          .max_tokens = given["max_tokens"],
          .sampling = {.seed = 1, .top_logprobs = 0},
          .tier = given.value("flex", false) ? api::Tier::flex : api::Tier::standard,
          .scope = given.value("cache", false) ? "all" : "",
          .received = now};
}

void note(const schedule::SequenceOutput& output, base::TimePoint now, Json& reply) {
  reply["tokens"].push_back(output.sampled->chosen.token);
  reply["logprobs"].push_back(output.sampled->chosen.logprob);
  reply["cached"] = output.cached;
  reply["drafts"] = reply.value("drafts", 0) + output.drafts;
  reply["accepted"] = reply.value("accepted", 0) + (output.was_drafted ? 1 : 0);
  const double seconds = base::to_seconds(now - output.scheduled);
  reply["first_token"] = reply.value("first_token", seconds);
  reply["last_token"] = seconds;
}

Status run(const Json& given) {
  MISER_ASSIGN(const auto model, load(given));
  Watched watched(*model, given);
  const auto clock = [&] { return watched.now(); };
  schedule::Scheduler scheduler(watched.limits(), {.max_sequences = 2},
                                schedule::warm_up(watched, schedule::WarmUp::calibrate, clock).value());
  schedule::Speculator speculator;
  std::optional<schedule::LayerDrafter> drafter;
  if (model->draft_layers() != nullptr)
    speculator.use_layers(
        &drafter.emplace(watched, schedule::LayerDrafter::warm_up(watched, watched, clock).value(), clock));

  const Json& jobs = given["jobs"];
  Json replies = Json::array();
  api::StepResult result;
  for (int step = 0; replies.size() < jobs.size() || !scheduler.idle(); ++step) {
    while (replies.size() < jobs.size() && jobs[replies.size()].value("after_steps", 0) <= step) {
      const Json& next = jobs[replies.size()];
      const api::SequenceId id{replies.size()};
      const schedule::Job job = job_of(next, clock());
      MISER_CHECK(!scheduler.add(id, job, clock()));
      if (next.value("speculate", true)) speculator.add(id, schedule::Speculator::sources(job, {}, false));
      watched.guesses.push_back(next.value("guesses", Tokens()));
      replies.push_back(Json::object());
    }
    if (scheduler.idle()) continue;
    speculator.propose(scheduler.sequences_to_draft(), scheduler.latency());
    watched.run(scheduler.plan(clock()), result);
    for (const schedule::SequenceOutput& output : scheduler.commit(result, clock())) {
      note(output, clock(), replies[static_cast<size_t>(output.id)]);
      speculator.observe(output.id, output.sampled->chosen.token);
      if (output.ending != schedule::Ending::none) speculator.end(output.id);
    }
  }
  std::cout << Json{{"preemptions", scheduler.preemptions()},
                    {"rounds", watched.rounds},
                    {"allocating_rounds", watched.allocating_rounds},
                    {"drafted", watched.drafted},
                    {"replies", replies}}
            << '\n';
  return {};
}

}  // namespace
}  // namespace miser

int main() try {
  const miser::Status status = miser::run(miser::Json::parse(std::cin));
  if (!status.ok()) std::cerr << status.error().message << '\n';
  return status.ok() ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 2;
}
