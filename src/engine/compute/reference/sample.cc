#include "engine/compute/reference/sample.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

#include "engine/compute/random.h"

namespace miser::compute {
namespace {

std::vector<api::TokenId> best_first(std::span<const float> scores) {
  std::vector<api::TokenId> order(scores.size());
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(), [&](api::TokenId a, api::TokenId b) { return scores[a] > scores[b]; });
  return order;
}

std::vector<float> adjusted(std::span<const float> logits, const Row& row) {
  const api::Sampling& sampling = *row.sequence->sampling;
  std::vector<bool> seen(logits.size());
  std::vector<int> in_reply(logits.size());
  for (int position = row.first_penalized(); position <= row.position; ++position) {
    const api::TokenId token = row.history()[position];
    seen[token] = true;
    if (position >= row.sequence->prompt_tokens) ++in_reply[token];
  }
  std::vector<float> scores(logits.begin(), logits.end());
  for (size_t token = 0; token < scores.size(); ++token) {
    float& score = scores[token];
    if (seen[token]) score = score > 0 ? score / sampling.repetition_penalty : score * sampling.repetition_penalty;
    if (in_reply[token] > 0) {
      score -= sampling.presence_penalty + sampling.frequency_penalty * static_cast<float>(in_reply[token]);
    }
  }
  for (const api::TokenBias& bias : sampling.logit_bias) scores[bias.token] += bias.bias;
  for (const api::TokenId token : sampling.banned) scores[token] = -INFINITY;
  for (size_t token = 0; token < scores.size() && row.mask() != nullptr; ++token) {
    if ((row.mask()[token / 64] >> (token % 64) & 1) == 0) scores[token] = -INFINITY;
  }
  return scores;
}

api::TokenId draw(std::span<const float> scores, const Row& row) {
  const api::Sampling& sampling = *row.sequence->sampling;
  std::vector<api::TokenId> order = best_first(scores);
  if (sampling.temperature == 0) return order[0];
  const double best = scores[order[0]];
  const auto weight = [&](api::TokenId token) { return std::exp((scores[token] - best) / sampling.temperature); };
  const auto mass = [&](const std::vector<api::TokenId>& tokens) {
    return std::transform_reduce(tokens.begin(), tokens.end(), 0.0, std::plus(), weight);
  };

  if (sampling.top_k > 0) order.resize(std::min<size_t>(order.size(), sampling.top_k));
  std::vector<api::TokenId> kept;
  double wanted = sampling.top_p * mass(order);
  for (const api::TokenId token : order) {
    if (!kept.empty() && (wanted <= 0 || weight(token) < sampling.min_p)) break;
    kept.push_back(token);
    wanted -= weight(token);
  }

  std::sort(kept.begin(), kept.end());
  double left = uniform_draw(sampling, row.position + 1) * mass(kept);
  for (const api::TokenId token : kept) {
    left -= weight(token);
    if (left < 0) return token;
  }
  return order[0];
}

}  // namespace

api::Sampled reference_sample(std::span<const float> logits, const Row& row) {
  api::Sampled result;
  if (!std::all_of(logits.begin(), logits.end(), [](float logit) { return std::isfinite(logit); })) {
    result.chosen.token = api::Sampled::kFailed;
    return result;
  }
  const api::TokenId* const given = row.given();
  result.chosen.token = given != nullptr ? *given : draw(adjusted(logits, row), row);
  if (given != nullptr)
    result.rank =
        1 + static_cast<int>(std::ranges::count_if(logits, [&](float logit) { return logit > logits[*given]; }));
  const int wanted = given != nullptr ? row.sequence->sampling->prompt_logprobs : row.sequence->sampling->top_logprobs;
  if (wanted < 0) return result;

  const std::vector<api::TokenId> order = best_first(logits);
  const double best = logits[order[0]];
  double total = 0;
  for (const float logit : logits) total += std::exp(logit - best);
  const auto scored = [&](api::TokenId token) {
    return api::TokenLogprob{token, static_cast<float>(logits[token] - best - std::log(total))};
  };
  result.chosen = scored(result.chosen.token);
  result.top_count = std::min(wanted, static_cast<int>(order.size()));
  std::transform(order.begin(), order.begin() + result.top_count, result.top.begin(), scored);
  return result;
}

}  // namespace miser::compute
