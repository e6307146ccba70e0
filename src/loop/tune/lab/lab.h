#pragma once

#include <map>
#include <optional>
#include <vector>

#include "loop/measure/client/target.h"
#include "loop/measure/measure.h"
#include "loop/tune/application/application_run.h"
#include "loop/tune/deployment.h"
#include "loop/tune/lab/journal.h"
#include "loop/tune/search/levers.h"
#include "loop/tune/sim/model.h"
#include "loop/tune/sim/simulator.h"
#include "loop/tune/testbed.h"

namespace miser::tune {

// What stays the same through a tuning.
struct Experiment {
  ServerFactory factory;
  measure::Workload workload;
  measure::Target target;  // without its URL
  measure::Plan plan;      // without its number of requests
  measure::Watcher watcher;
  Journal& journal;
  std::optional<Application> application;  // gets the load in place of the servers

  // The simulator and teacher forcing need miser's own engine, and must know its prompts in advance.
  bool knows_engine() const { return factory.server_options && !application; }

  measure::Plan plan_for(const Slice& slice) const {
    measure::Plan sliced = plan;
    sliced.load = slice.applied_to(plan.load);
    return sliced;
  }

  Status go_on() const {
    if (!watcher.stop()) return {};
    return failure(ErrorKind::unavailable, "interrupted; the same command goes on from here");
  }
};

struct WholeReply {
  std::string text;
  api::Usage usage;
  std::optional<Error> error;
};

// Submits them all at once, and waits for the replies, or for the user to interrupt.
Result<std::vector<WholeReply>> ask_all(api::Service& service, std::vector<api::Submission> requests,
                                        const Experiment& experiment);

// Asks both configs the slice's questions, greedily and at no particular rate. Every answer goes into the journal,
// and is never asked for twice.
Result<Quality> compare_quality(const Config& untuned, const Config& config, const Slice& slice,
                                const Experiment& experiment);

// Stores the scores of a run's greedy replies, so that compare_quality() need not ask for them again. Of an
// application, call it only if all its model calls were greedy.
Status keep_scores(const Trial& trial, const api::ModelCard& model, const Experiment& experiment);

// What the simulator needs of one model at one precision.
struct Profile {
  CallPreparer preparer;
  api::ExecutorLimits limits;
  Steps steps;  // of many shapes

  base::Seconds token_time() const {
    return schedule::StepCost::fitted(steps, limits.expert_share)(schedule::StepShape::decodes(1, 1));
  }
};

// The Testbed of real servers. Each run starts a new server, so it finds no cache warm.
class Lab final : public Testbed {
 public:
  explicit Lab(Experiment experiment) : experiment_(std::move(experiment)) {}

  // Must be called first. Fits the workload to the model's tokenizer, and finds what the levers could act on. Of an
  // application that takes the untuned run, whose model calls show it.
  Result<Traits> survey(const Config& start, const std::vector<std::string>& other_models, const Slice& slice);

  Result<Trial> measure(const Config& config, const Slice& slice, std::string_view label) override;
  bool simulates() const override { return experiment_.knows_engine(); }
  Result<run::Run> simulate(const Config& config, const Slice& slice, const Trial& basis) override;
  Result<Quality> quality(const Config& untuned, const Config& config, const Slice& slice) override;

  int64_t seen_before(const Slice& slice) const override;

  // Includes the time that the runs recalled from the journal once took.
  double elapsed_ms() const override { return recalled_ms_ + base::to_ms(base::Clock::now() - start_); }

 private:
  Result<Traits> survey_unsimulated(const Config& start, const Slice& slice);
  Result<Traits> survey_engine(const Config& start, const Slice& slice);
  Result<Traits> survey_application(const Config& start, const Slice& slice);
  Result<Profile*> profile_of(const Config& config);
  Result<schedule::StepCost> cost_of(const Config& config, const Trial& basis);
  Result<Json> run_anew(const Config& config, const Slice& slice, std::string_view label);

  Experiment experiment_;
  base::TimePoint start_ = base::Clock::now();
  double recalled_ms_ = 0;
  std::map<std::string, Trial> trials_;
  std::map<std::string, Profile> profiles_;      // by Config::speed_key()
  std::map<std::string, ReplyLibrary> replies_;  // by the key of the unrestricted config
};

}  // namespace miser::tune
