#pragma once

#include <limits>
#include <vector>

#include "engine/compute/cpu/kernels.h"
#include "engine/compute/rows.h"

namespace miser::compute {

// The score of banned tokens and of padding. It is finite, so that only a broken model looks broken.
inline constexpr float kExcluded = std::numeric_limits<float>::lowest();

// Samples as api::Sampling defines it, without sorting the vocabulary. One vector pass finds the largest logit of each
// run of kLogitRun, and the rest skips every run that cannot matter. One thread uses a Sampler.
class Sampler {
 public:
  explicit Sampler(const Kernels& kernels) : kernels_(&kernels) {}

  void reserve(int tokens);

  // Starts on a row of logits, which has room for whole runs. False if one is not finite.
  bool open(float* logits, int tokens);

  // Replaces the logits of the best tokens by logit_of(token).
  template <class LogitOf>
  void rescore_best(int count, const LogitOf& logit_of) {
    collect_top(count);
    for (const Candidate& candidate : candidates_) change(candidate.token, logit_of(candidate.token));
    refresh_changed_runs();
  }

  // Leaves the logits as it found them.
  api::Sampled sample(const Row& row);

 private:
  struct Candidate {
    api::TokenId token;
    float score;
    float weight;  // in proportion to its probability
  };

  struct Change {
    api::TokenId token;
    float logit;
  };

  api::Sampled score_given(api::TokenId token, int top_count);
  void adjust(const Row& row);
  void use_masked_copy(api::TokenMask mask);
  void refresh_changed_runs();
  void change(api::TokenId token, float score);
  api::TokenId draw(const api::Sampling& sampling, double uniform);
  api::TokenId draw_from_all(double uniform);
  void collect(float lowest);
  void collect_top(int count);
  void collect_nucleus(double mass, float lowest);
  double weigh_candidates();
  void keep_nucleus(double mass);
  void keep_as_good_as(Candidate last);
  double total_weight();
  float weight(float score) const;
  void score(int top_count, api::Sampled& result);

  const Kernels* kernels_;
  float* logits_ = nullptr;
  int tokens_ = 0;
  int runs_ = 0;
  float max_ = 0;
  float sharpness_ = 1;  // 1 / temperature
  std::vector<float> maxima_;
  std::vector<float> masses_;
  std::vector<float> masked_;
  std::vector<int> counts_;            // by token; all 0 between samples
  std::vector<Candidate> candidates_;  // by ascending token
  std::vector<Candidate> ranking_;
  std::vector<Change> changes_;
};

}  // namespace miser::compute
