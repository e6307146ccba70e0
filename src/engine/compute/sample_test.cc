#include <cmath>

#include "engine/compute/test_support.h"

namespace miser::compute {
namespace {

class Sample : public OpTest {
 protected:
  // One sample after each of the last `count` tokens, all from the same logits. The head is padded with a huge logit.
  static std::vector<api::Sampled> draw(Backend& backend, Floats logits, const api::Sampling& sampling, int count,
                                        std::vector<api::TokenId> tokens = {},
                                        std::span<const api::TokenMask> masks = {}) {
    const auto vocabulary = static_cast<int>(logits.size());
    const auto prompt_tokens = static_cast<int>(tokens.size() / 2);
    tokens.resize(tokens.size() + count);
    logits.push_back(1e9);
    const Buffer buffer = buffer_of(backend, std::vector(count, logits));
    const api::SequenceStep sequence = {.tokens = tokens,
                                        .computed = static_cast<int>(tokens.size()) - count,
                                        .outputs = count,
                                        .prompt_tokens = prompt_tokens,
                                        .sampling = &sampling,
                                        .masks = masks};
    const api::StepResult result = step(backend, sequence, [&] {
      backend.keep_output_rows({});
      backend.sample(buffer, vocabulary, 0);
    });
    logits.pop_back();
    if (!std::isnan(logits[0])) {
      EXPECT_EQ(rows_of(backend, buffer, 1, vocabulary)[0], logits);
    }
    return result.outputs;
  }
};

TEST_P(Sample, EachOutputKeepsToItsOwnMaskAndIsScoredWithoutIt) {
  Floats logits(200);
  for (size_t token = 0; token < logits.size(); ++token) logits[token] = 0.01F * static_cast<float>(token);
  const std::array<uint64_t, 4> few = {0b110, 0, 1, 0};
  const std::array<uint64_t, 4> most = {~uint64_t{0}, ~uint64_t{0}, ~uint64_t{0}, ~uint64_t{0xC0}};
  const std::array<api::TokenMask, 3> masks = {few.data(), nullptr, most.data()};
  const auto greedy = draw(*tested(), logits, {.temperature = 0, .banned = {128}, .top_logprobs = 1}, 3, {}, masks);
  for (size_t i = 0; i < masks.size(); ++i) {
    EXPECT_EQ(greedy[i].chosen.token, (std::array{2, 199, 197})[i]);
    EXPECT_EQ(greedy[i].top[0].token, 199);
    EXPECT_EQ(greedy[i].top[0].logprob, greedy[1].chosen.logprob);
  }
  for (uint64_t seed = 0; seed < 50; ++seed) {
    const api::Sampling sampling = {.top_p = seed % 2 == 0 ? 1 : 0.9F, .seed = seed};
    const auto expected = draw(*make_reference_backend(), logits, sampling, 3, {}, masks);
    const auto drawn = draw(*tested(), logits, sampling, 3, {}, masks);
    for (size_t i = 0; i < masks.size(); ++i) EXPECT_EQ(drawn[i].chosen.token, expected[i].chosen.token);
  }
}

TEST_P(Sample, DrawsWhatTheReferenceDraws) {
  const std::vector<api::Sampling> settings = {
      {.temperature = 0, .top_logprobs = 20},
      {.temperature = 1e-38F},
      {.temperature = 1.3F, .top_logprobs = 0},
      {.top_k = 1},
      {.top_k = 5, .top_p = 0.6F},
      {.top_k = 400, .min_p = 0.05F},
      {.top_k = 5000},
      {.temperature = 2, .top_p = 0.9F},
      {.top_p = 0},
      {.top_p = 0.95F, .min_p = 0.1F},
      {.min_p = 0.02F},
      {.min_p = 1},
      {.temperature = 0, .repetition_penalty = 1.7F, .top_logprobs = 3},
      {.temperature = 0.5F, .presence_penalty = -2, .frequency_penalty = 0.7F},
      {.logit_bias = {{3, 9}, {1299, 8}, {7, 100}}, .banned = {7}, .top_logprobs = 2},
  };
  for (size_t i = 0; i < settings.size(); ++i) {
    Floats logits = normal(1300, 2);
    for (float& logit : logits) logit = std::round(logit * 4) / 4;  // with ties
    std::vector<api::TokenId> history(600);
    for (api::TokenId& token : history) token = static_cast<api::TokenId>(random_() % 500);
    api::Sampling sampling = settings[i];
    sampling.seed = i;
    const auto found = draw(*tested(), logits, sampling, 12, history);
    const auto expected = draw(*make_reference_backend(), logits, sampling, 12, history);
    for (size_t n = 0; n < expected.size(); ++n) {
      ASSERT_EQ(found[n].chosen.token, expected[n].chosen.token) << "settings " << i;
      ASSERT_NEAR(found[n].chosen.logprob, expected[n].chosen.logprob, 1e-5);
      ASSERT_EQ(found[n].top_count, std::max(0, sampling.top_logprobs));
      for (int rank = 0; rank < found[n].top_count; ++rank) {
        ASSERT_EQ(found[n].top[rank].token, expected[n].top[rank].token);
        ASSERT_NEAR(found[n].top[rank].logprob, expected[n].top[rank].logprob, 1e-5);
      }
    }
  }
}

TEST_P(Sample, AnExcerptDrawsAsItsWholeTextDoes) {
  const Floats logits = normal(500);
  const auto whole = draw(*tested(), logits, {.seed = 3}, 8, std::vector<api::TokenId>(40));
  const auto excerpt = draw(*tested(), logits, {.seed = 3, .position_offset = 30}, 8, std::vector<api::TokenId>(10));
  for (size_t i = 0; i < whole.size(); ++i) EXPECT_EQ(excerpt[i].chosen.token, whole[i].chosen.token);
}

TEST_P(Sample, FollowsTheDistribution) {
  constexpr int kDraws = 4000;
  const Floats odds = {0.5F, 0.05F, 0.3F, 0.15F};
  Floats logits;
  for (const float odd : odds) logits.push_back(std::log(odd));
  std::vector<int> counts(odds.size());
  for (const api::Sampled& sampled : draw(*tested(), logits, {.seed = 5}, kDraws)) ++counts[sampled.chosen.token];
  for (size_t i = 0; i < odds.size(); ++i) {
    EXPECT_NEAR(counts[i], kDraws * odds[i], 4 * std::sqrt(kDraws * odds[i] * (1 - odds[i])));
  }
}

TEST_P(Sample, BrokenLogitsFailInsteadOfGivingAToken) {
  for (const float broken : {NAN, INFINITY}) {
    EXPECT_EQ(draw(*tested(), {broken, 1, 2}, {}, 1)[0].chosen.token, api::Sampled::kFailed);
  }
}

TEST_P(Sample, AbsurdPenaltiesStillGiveAToken) {
  for (const float penalty : {1e-44F, 3e38F}) {
    for (const api::Sampling& sampling : {api::Sampling{.repetition_penalty = penalty},
                                          {.top_k = 2, .repetition_penalty = penalty},
                                          {.top_p = 0.5F, .repetition_penalty = penalty, .banned = {0, 1, 2}}}) {
      const api::TokenId token = draw(*tested(), {-5, 7, -2}, sampling, 1, {0, 1, 2})[0].chosen.token;
      EXPECT_TRUE(token >= 0 && token < 3) << token;
    }
  }
}

MISER_FOR_EACH_SUBJECT(Sample);

}  // namespace
}  // namespace miser::compute
