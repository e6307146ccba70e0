#pragma once

#include <map>

#include "loop/tune/lab/experiment.h"
#include "loop/tune/lab/profile.h"
#include "loop/tune/sim/replies.h"
#include "loop/tune/traits.h"

namespace miser::tune {

// The Bench of real servers. Each run has a new one, so none finds what another left in a cache.
class Lab final : public Bench {
 public:
  explicit Lab(Experiment experiment) : experiment_(std::move(experiment)) {}

  // First of all. Fits the workload to the model's tokenizer, and finds out what levers could take hold of.
  Result<Traits> survey(const Config& start, const std::vector<std::string>& other_models, const Slice& slice);

  Result<Trial> measure(const Config& config, const Slice& slice, std::string_view label) override;
  bool simulates() const override { return static_cast<bool>(experiment_.site.blueprint); }
  Result<run::Run> simulate(const Config& config, const Slice& slice, const Trial& basis) override;
  Result<Quality> quality(const Config& untuned, const Config& config, const Slice& slice) override;

  // Includes the time that the runs recalled from the journal once took.
  double elapsed_ms() const override { return recalled_ms_ + base::to_ms(base::Clock::now() - start_); }

 private:
  Result<Traits> survey_unsimulated(const Config& start, const Slice& slice);
  Result<Profile*> profile_of(const Config& config);
  Result<schedule::StepCost> cost_of(const Config& config, const Trial& basis);
  Result<Json> run_anew(const Config& config, const Slice& slice, std::string_view label);

  Experiment experiment_;
  base::TimePoint start_ = base::Clock::now();
  double recalled_ms_ = 0;
  std::map<std::string, Trial> trials_;
  std::map<std::string, Profile> profiles_;  // by Config::speed_key()
  std::map<std::string, Replies> replies_;   // by the key of the unhindered config
};

}  // namespace miser::tune
