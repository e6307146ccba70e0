#include "engine/compute/cpu/sampler.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>

#include "engine/compute/cpu/workspace.h"
#include "engine/compute/random.h"

namespace miser::compute {
namespace {

constexpr float kLowestScore = kExcluded / 2;

constexpr auto kBetter = [](const auto& a, const auto& b) {
  return a.score > b.score || (a.score == b.score && a.token < b.token);
};
constexpr auto kAddWeight = [](double sum, const auto& candidate) { return sum + candidate.weight; };

}  // namespace

void Sampler::reserve(int tokens) {
  if (tokens <= std::ssize(counts_)) return;
  maxima_.resize(divide_up(tokens, kLogitRun));
  masses_.resize(maxima_.size());
  masked_.resize(maxima_.size() * kLogitRun);
  counts_.resize(tokens);
  candidates_.reserve(tokens);
  ranking_.reserve(tokens);
  changes_.reserve(size_t{3} * tokens);  // a penalty, a bias and a ban each
}

bool Sampler::open(float* logits, int tokens) {
  logits_ = logits;
  tokens_ = tokens;
  runs_ = static_cast<int>(divide_up(tokens, kLogitRun));
  changes_.clear();
  std::fill(logits + tokens, logits + int64_t{runs_} * kLogitRun, kExcluded);
  return kernels_->run_maxima(logits, runs_, maxima_.data());
}

api::Sampled Sampler::sample(const Row& row) {
  const api::Sampling& sampling = *row.sequence->sampling;
  if (const api::TokenId* const given = row.given()) return score_given(*given, sampling.prompt_logprobs);
  adjust(row);
  float* const unmasked = logits_;
  row.mask() == nullptr ? refresh_changed_runs() : use_masked_copy(row.mask());
  api::Sampled result;
  result.chosen.token = draw(sampling, uniform_draw(sampling, row.position + 1));
  logits_ = unmasked;
  std::for_each(changes_.rbegin(), changes_.rend(), [&](Change changed) { logits_[changed.token] = changed.logit; });
  if (sampling.top_logprobs >= 0) {
    if (row.mask() != nullptr) kernels_->run_maxima(logits_, runs_, maxima_.data());
    refresh_changed_runs();
    score(sampling.top_logprobs, result);
  }
  return result;
}

api::Sampled Sampler::score_given(api::TokenId token, int top_count) {
  api::Sampled result = {.chosen = {token}, .rank = 1};
  refresh_changed_runs();
  score(top_count, result);
  const auto is_likelier = [logit = logits_[token]](float other) { return other > logit; };
  for (int run = 0; run < runs_; ++run) {
    const float* const first = logits_ + int64_t{run} * kLogitRun;
    if (is_likelier(maxima_[run]))
      result.rank += static_cast<int>(std::count_if(first, first + kLogitRun, is_likelier));
  }
  return result;
}

void Sampler::use_masked_copy(api::TokenMask mask) {
  constexpr int kWord = 64;
  for (int first = 0; first < runs_ * kLogitRun; first += kWord) {
    const uint64_t allowed = first < tokens_ ? mask[first / kWord] : 0;
    const float* const from = logits_ + first;
    float* const to = masked_.data() + first;
    // Nearly every word is almost full or almost empty.
    if (allowed != 0 && std::popcount(allowed) > kWord / 2) {
      std::copy_n(from, kWord, to);
      for (uint64_t rest = ~allowed; rest != 0; rest &= rest - 1) to[std::countr_zero(rest)] = kExcluded;
    } else {
      std::fill_n(to, kWord, kExcluded);
      for (uint64_t rest = allowed; rest != 0; rest &= rest - 1)
        to[std::countr_zero(rest)] = from[std::countr_zero(rest)];
    }
  }
  logits_ = masked_.data();
  kernels_->run_maxima(logits_, runs_, maxima_.data());
  max_ = *std::max_element(maxima_.begin(), maxima_.begin() + runs_);
}

void Sampler::refresh_changed_runs() {
  if (std::ssize(changes_) > runs_) {
    kernels_->run_maxima(logits_, runs_, maxima_.data());
  } else {
    for (const Change& changed : changes_) {
      const int64_t run = changed.token / kLogitRun;
      kernels_->run_maxima(logits_ + run * kLogitRun, 1, &maxima_[run]);
    }
  }
  max_ = *std::max_element(maxima_.begin(), maxima_.begin() + runs_);
}

void Sampler::change(api::TokenId token, float score) {
  changes_.push_back({token, logits_[token]});
  logits_[token] = std::clamp(score, kExcluded, -kExcluded);
}

void Sampler::adjust(const Row& row) {
  const api::Sampling& sampling = *row.sequence->sampling;
  changes_.clear();
  if (sampling.repetition_penalty != 1 || sampling.presence_penalty != 0 || sampling.frequency_penalty != 0) {
    const auto history = row.history();
    // Bit 0 says that a token occurs at all; the other bits count it in the reply.
    for (int position = row.first_penalized(); position < std::ssize(history); ++position) {
      int& count = counts_[history[position]];
      count = (count | 1) + (position >= row.sequence->prompt_tokens ? 2 : 0);
    }
    for (const api::TokenId token : history.subspan(row.first_penalized())) {
      const int count = std::exchange(counts_[token], 0);
      if (count == 0) continue;
      float score = logits_[token];
      score = score > 0 ? score / sampling.repetition_penalty : score * sampling.repetition_penalty;
      if (count > 1) score -= sampling.presence_penalty + sampling.frequency_penalty * static_cast<float>(count >> 1);
      change(token, score);
    }
  }
  for (const api::TokenBias& bias : sampling.logit_bias) change(bias.token, logits_[bias.token] + bias.bias);
  for (const api::TokenId token : sampling.banned) change(token, kExcluded);
}

float Sampler::weight(float score) const { return std::exp((score - max_) * sharpness_); }

double Sampler::total_weight() {
  kernels_->run_masses(logits_, runs_, max_, sharpness_, masses_.data());
  return std::accumulate(masses_.begin(), masses_.begin() + runs_, 0.0);
}

api::TokenId Sampler::draw(const api::Sampling& sampling, double uniform) {
  if (sampling.temperature == 0 || max_ < kLowestScore) {
    collect(max_);
    return candidates_[0].token;
  }
  sharpness_ = 1 / std::max(sampling.temperature, 1e-30F);
  const float lowest = std::max(kLowestScore, max_ + std::log(sampling.min_p) / sharpness_);
  if (sampling.top_k > 0 && sampling.top_k < tokens_) {
    collect_top(sampling.top_k);
    const double total = weigh_candidates();
    if (sampling.top_p < 1) keep_nucleus(sampling.top_p * total);
    std::erase_if(candidates_, [&](const Candidate& candidate) { return candidate.score < lowest; });
  } else if (sampling.top_p < 1) {
    collect_nucleus(sampling.top_p * total_weight(), lowest);
  } else if (sampling.min_p > 0) {
    collect(lowest);
    weigh_candidates();
  } else {
    return draw_from_all(uniform);
  }
  double left = uniform * std::accumulate(candidates_.begin(), candidates_.end(), 0.0, kAddWeight);
  for (const Candidate& candidate : candidates_) {
    left -= candidate.weight;
    if (left < 0) return candidate.token;
  }
  return std::ranges::min(candidates_, kBetter).token;
}

api::TokenId Sampler::draw_from_all(double uniform) {
  double left = uniform * total_weight();
  int run = 0;
  for (int next = 0; next < runs_; ++next) {
    if (masses_[next] == 0) continue;
    run = next;
    if (left < masses_[run]) break;
    left -= masses_[run];
  }
  const float* const scores = logits_ + int64_t{run} * kLogitRun;
  for (int i = 0; i < kLogitRun; ++i) {
    left -= weight(scores[i]);
    if (left < 0) return run * kLogitRun + i;
  }
  // Rounding left a sliver of the run's mass over.
  return run * kLogitRun + static_cast<int>(std::max_element(scores, scores + kLogitRun) - scores);
}

void Sampler::collect(float lowest) {
  candidates_.clear();
  for (int run = 0; run < runs_; ++run) {
    if (maxima_[run] < lowest) continue;
    for (int token = run * kLogitRun; token < std::min(tokens_, (run + 1) * kLogitRun); ++token) {
      if (logits_[token] >= lowest) candidates_.push_back({token, logits_[token], 0});
    }
  }
}

void Sampler::collect_top(int count) {
  // At least `count` tokens are as good as the maximum of the run that ranks there.
  float lowest = kLowestScore;
  if (count <= runs_) {
    std::copy_n(maxima_.begin(), runs_, masses_.begin());
    std::nth_element(masses_.begin(), masses_.begin() + count - 1, masses_.begin() + runs_, std::greater());
    lowest = std::max(lowest, masses_[count - 1]);
  }
  collect(lowest);
  if (std::ssize(candidates_) <= count) return;
  ranking_ = candidates_;
  std::nth_element(ranking_.begin(), ranking_.begin() + count - 1, ranking_.end(), kBetter);
  keep_as_good_as(ranking_[count - 1]);
}

// Looks ever further below the best score, until it has found enough of the mass.
void Sampler::collect_nucleus(double mass, float lowest) {
  for (const float depth : {3.0F, 6.0F, 10.0F, 16.0F, 60.0F}) {
    const float floor = std::max(lowest, max_ - depth / sharpness_);
    collect(floor);
    if (weigh_candidates() >= mass || floor == lowest) break;
  }
  keep_nucleus(mass);
}

double Sampler::weigh_candidates() {
  for (Candidate& candidate : candidates_) candidate.weight = weight(candidate.score);
  return std::accumulate(candidates_.begin(), candidates_.end(), 0.0, kAddWeight);
}

// Keeps the fewest best candidates whose weights reach `mass`, by halving the range in which the last one lies.
void Sampler::keep_nucleus(double mass) {
  ranking_ = candidates_;
  auto begin = ranking_.begin();
  auto end = ranking_.end();
  while (end - begin > 1) {
    const auto middle = begin + (end - begin) / 2;
    std::nth_element(begin, middle, end, kBetter);
    const double better_half = std::accumulate(begin, middle, 0.0, kAddWeight);
    if (better_half >= mass) {
      end = middle;
    } else {
      mass -= better_half;
      begin = middle;
    }
  }
  keep_as_good_as(*begin);
}

void Sampler::keep_as_good_as(Candidate last) {
  std::erase_if(candidates_, [&](const Candidate& candidate) { return kBetter(last, candidate); });
}

void Sampler::score(int top_count, api::Sampled& result) {
  sharpness_ = 1;
  const double log_total = std::log(total_weight());
  const auto scored = [&](api::TokenId token) {
    return api::TokenLogprob{token, static_cast<float>(logits_[token] - max_ - log_total)};
  };
  result.chosen = scored(result.chosen.token);
  if (top_count == 0) return;
  collect_top(top_count);
  std::ranges::sort(candidates_, kBetter);
  for (const Candidate& candidate : candidates_) result.top[result.top_count++] = scored(candidate.token);
}

}  // namespace miser::compute
