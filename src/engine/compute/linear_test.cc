#include <cfloat>
#include <cmath>
#include <filesystem>
#include <thread>

#include "engine/compute/test_support.h"
#include "engine/weights/blocks.h"

namespace miser::compute {
namespace {

using weights::TensorType;

class Linear : public OpTest {
 protected:
  static std::vector<weights::TypeFacts> types() {
    std::vector<weights::TypeFacts> all(weights::all_types().begin(), weights::all_types().end());
    std::erase_if(all, [](const weights::TypeFacts& facts) { return is_cuda() && facts.type == TensorType::f32; });
    return all;
  }

  static std::vector<Floats> multiply(Backend& backend, std::span<const WeightSource> parts,
                                      const std::vector<Floats>& inputs, bool gated = false) {
    int width = 0;
    for (const WeightSource& part : gated ? parts.first(1) : parts) width += static_cast<int>(part.tensor.rows);
    const Matrix weights = gated ? *backend.load_gated(parts[0], parts[1]) : *backend.load_matrix(parts);
    const Buffer in = buffer_of(backend, inputs);
    const Buffer out = buffer_of(backend, std::vector(inputs.size(), Floats(width, NAN)));
    const std::vector<api::TokenId> tokens(inputs.size());
    step(backend, {.tokens = tokens}, [&] {
      if (gated) return backend.gated_linear(in, weights, Activation::silu, out);
      backend.linear(in, weights, std::nullopt, out);
    });
    return rows_of(backend, out, inputs.size(), width);
  }

  // An activation is off by at most `rounding` times the largest of its block. Beyond that, each block adds a few float
  // roundings of its largest product.
  static void expect_like_reference(const WeightSource& source, const std::vector<Floats>& inputs, double rounding) {
    SCOPED_TRACE(weights::facts(source.type).name);
    const auto found = multiply(*tested(), {&source, 1}, inputs);
    const auto expected = multiply(*make_reference_backend(), {&source, 1}, inputs);
    const auto peak = [](std::span<const float> block) {
      return std::abs(std::ranges::max(block, {}, [](float value) { return std::abs(value); }));
    };
    Floats row(source.tensor.cols);
    for (int64_t i = 0; i < source.tensor.rows; ++i) {
      weights::dequantize(source.type, source.tensor.row(i), row);
      for (size_t t = 0; t < inputs.size(); ++t) {
        double bound = 0;
        for (size_t at = 0; at < row.size(); at += 32) {
          const size_t size = std::min<size_t>(32, row.size() - at);
          const double weight = peak({&row[at], size});
          // The zero code is taken off in floats, which round even if every weight is 0. Here it is worth about 1.
          const double range = weights::is_quantized(source.type) ? std::max(weight, 1.0) : weight;
          bound += 32 * (rounding * weight + 4 * FLT_EPSILON * range) * peak({&inputs[t][at], size});
        }
        ASSERT_NEAR(found[t][i], expected[t][i], bound) << "token " << t << ", output " << i;
      }
    }
  }
};

TEST_P(Linear, EveryTypeMatchesTheReferenceAtOddSizes) {
  for (const weights::TypeFacts& facts : types()) {
    const int cols = facts.block_weights == 256 ? 512 : 96;
    for (const int tokens : {1, 7}) expect_like_reference(matrix(facts.type, 37, cols), exact_inputs(tokens, cols), 0);
  }
  // A GPU rounds the inputs of floats too, to the 8 bits of bf16.
  expect_like_reference(matrix(TensorType::bf16, 1, 13), {normal(13)}, is_cuda() ? 0x1p-8 : 0);
}

TEST_P(Linear, ExtremeValuesDoNotSaturate) {
  Floats alternating(256, 1e6F);
  for (size_t i = 0; i < alternating.size(); i += 2) alternating[i] = -1e6F;
  const std::vector<Floats> inputs = {Floats(256, 1), Floats(256, -1e-20F), Floats(256, 0), alternating, normal(256)};
  for (const weights::TypeFacts& facts : types()) {
    if (is_cuda() && facts.type == TensorType::f16) continue;  // the next test's
    // Half a step, where 127 steps may have to span two neighbours' sum.
    for (const uint8_t fill : {0x00, 0x7f, 0x80, 0xff})
      expect_like_reference(matrix(facts.type, 3, 256, fill), inputs, 1 / 127.0);
  }
}

TEST_P(Linear, AnInputBeyondTheRangeOfF16IsRightOrElseShows) {
  const std::array parts = {matrix(TensorType::f16, 1, 32)};
  const float found = multiply(*tested(), parts, {Floats(32, 1e6F)})[0][0];
  EXPECT_EQ(std::isfinite(found), !is_cuda());
}

TEST_P(Linear, ANanReachesTheOutputOfItsOwnRowOnly) {
  std::vector<Floats> inputs = {normal(64), normal(64)};
  inputs[0][41] = NAN;
  const auto found = multiply(*tested(), std::array{matrix(TensorType::q8_0, 1, 64)}, inputs);
  EXPECT_TRUE(std::isnan(found[0][0]));
  EXPECT_TRUE(std::isfinite(found[1][0]));
}

TEST_P(Linear, ARowIsTheSameInAnyBatchAndOnAnyThreads) {
  MISER_CPU_ONLY;
  for (const weights::TypeFacts& facts : types()) {
    const std::array parts = {matrix(facts.type, 40, 256)};
    std::vector<Floats> inputs(131);
    for (Floats& row : inputs) row = normal(256);
    const auto together = multiply(*tested(3), parts, inputs);
    for (const int count : {1, 2, 3, 4, 5, 6, 7, 8, 9, 11}) {
      EXPECT_EQ(multiply(*tested(1), parts, {inputs.end() - count, inputs.end()}),
                std::vector(together.end() - count, together.end()))
          << facts.name << ", " << count << " tokens";
    }
  }
}

TEST_P(Linear, StackedPartsOfMixedTypesEqualSeparateOnes) {
  const std::array parts = {matrix(TensorType::q4_k, 19, 256), matrix(TensorType::q4_k, 33, 256),
                            matrix(TensorType::q6_k, 5, 256), matrix(TensorType::f16, 8, 256)};
  const std::vector<Floats> inputs = {normal(256)};
  Floats separate;
  for (const WeightSource& part : parts)
    std::ranges::copy(multiply(*tested(), {&part, 1}, inputs)[0], std::back_inserter(separate));
  EXPECT_EQ(multiply(*tested(), parts, inputs)[0], separate);
}

TEST_P(Linear, TheGateMultipliesBySilu) {
  for (const auto up_type : {TensorType::q4_0, TensorType::q8_0}) {
    const std::array parts = {matrix(TensorType::q4_0, 21, 64), matrix(up_type, 21, 64)};
    const std::vector<Floats> inputs = {normal(64), normal(64, 300)};
    const auto plain = multiply(*tested(), parts, inputs);
    const auto gated = multiply(*tested(), parts, inputs, true);
    for (size_t t = 0; t < inputs.size(); ++t) {
      for (size_t i = 0; i < 21; ++i) {
        const double expected = plain[t][i] / (1 + std::exp(-double{plain[t][i]})) * plain[t][21 + i];
        EXPECT_NEAR(gated[t][i], expected, 8 * FLT_EPSILON * std::abs(expected) + 1e-20);
      }
    }
  }
}

TEST_P(Linear, BackEndsShareOnePoolAndMayLoadAndRunAtOnce) {
  MISER_CPU_ONLY;
  const std::array parts = {matrix(TensorType::q8_0, 512, 256)};
  const std::vector<Floats> inputs = {normal(256), normal(256)};
  const auto count_threads = [] { return std::distance(std::filesystem::directory_iterator("/proc/self/task"), {}); };
  const auto first = tested(3);
  const auto expected = multiply(*first, parts, inputs);
  const auto threads = count_threads();
  const std::array others = {tested(3), tested(3), tested(3)};
  EXPECT_LE(count_threads(), threads);

  std::vector<std::jthread> callers;
  for (const auto& backend : others) {
    callers.emplace_back([&, own = backend.get()] {
      for (int round = 0; round < 30; ++round) EXPECT_EQ(multiply(*own, parts, inputs), expected);
    });
  }
  callers.clear();
  // A thread that has been joined may be listed for a moment longer.
  for (int tries = 0; tries < 1000 && count_threads() > threads; ++tries)
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  EXPECT_LE(count_threads(), threads);
}

TEST_P(Linear, AddsBiasAndResidual) {
  const std::array parts = {matrix(TensorType::q8_0, 35, 64)};
  const std::vector<Floats> inputs = {normal(64)};
  const Floats bias = normal(35);
  Floats expected = normal(35);
  const auto backend = tested();
  const Buffer sum = buffer_of(*backend, {expected});
  const Buffer in = buffer_of(*backend, inputs);
  const Matrix weights = *backend->load_matrix(parts);
  const Vector offsets = backend->load_vector(bias);
  step(*backend, {.tokens = std::array{0}}, [&] { backend->add_linear(in, weights, offsets, sum); });
  const Floats product = multiply(*tested(), parts, inputs)[0];
  for (size_t i = 0; i < expected.size(); ++i) expected[i] += product[i] + bias[i];
  EXPECT_EQ(rows_of(*backend, sum, 1, 35)[0], expected);
}

TEST_P(Linear, RepackingLosesNothing) {
  const std::array tokens = {0, 36, 15, 16, 31, 32};
  const auto embed = [&](Backend& backend, const WeightSource& source) {
    const Matrix table = *backend.load_matrix({&source, 1});
    const Buffer out = *backend.create_buffer(tokens.size(), 512);
    step(backend, {.tokens = tokens}, [&] { backend.embed(table, out); });
    return rows_of(backend, out, tokens.size(), 512);
  };
  std::vector<WeightSource> sources;
  for (const weights::TypeFacts& facts : types()) sources.push_back(matrix(facts.type, 37, 512));
  sources.push_back({matrix(TensorType::bf16, 37, 512).tensor, TensorType::q8_0});
  for (const WeightSource& source : sources) {
    EXPECT_EQ(embed(*tested(), source), embed(*make_reference_backend(), source)) << weights::facts(source.type).name;
  }
}

TEST_P(Linear, TheBestLogitIsFreeOfActivationRounding) {
  MISER_CPU_ONLY;
  const std::array parts = {matrix(TensorType::q8_0, 300, 64)};
  const std::vector<Floats> inputs = {normal(64)};
  const auto backend = tested();
  const Matrix head = *backend->load_matrix(parts);
  const Buffer in = buffer_of(*backend, inputs);
  const Buffer logits = *backend->create_buffer(1, 300);
  const api::Sampling greedy = {.temperature = 0};
  const api::StepResult result = step(*backend, {.tokens = std::array{0}, .outputs = 1, .sampling = &greedy}, [&] {
    backend->keep_output_rows({in});
    backend->linear(in, head, std::nullopt, logits);
    backend->sample(logits, 300, 0);
  });
  const Floats exact = multiply(*make_reference_backend(), parts, inputs)[0];
  const auto best = std::ranges::max_element(exact) - exact.begin();
  const double rounding = 8 * FLT_EPSILON * exact[best];
  EXPECT_EQ(result.outputs[0].chosen.token, best);
  EXPECT_NEAR(rows_of(*backend, logits, 1, 300)[0][best], exact[best], rounding);
  EXPECT_GT(std::abs(multiply(*tested(), parts, inputs)[0][best] - exact[best]), rounding);
}

TEST_P(Linear, AHeadWithAShortlistScoresItsTokensAsBeforeAndLeavesFarOnesOut) {
  MISER_CPU_ONLY;
  constexpr int kTokens = 300;
  const std::array parts = {matrix(TensorType::q8_0, kTokens, 64)};
  const auto backend = tested();
  const Matrix head = *backend->load_matrix(parts);
  const Buffer in = buffer_of(*backend, {normal(64), normal(64)});
  const Buffer logits = *backend->create_buffer(2, kTokens);
  const api::Sampling sampling = {.temperature = 0, .logit_bias = {{100, 1e6}}, .banned = {5}, .top_logprobs = 0};
  const std::array token = {0};
  api::StepResult result;
  const auto logits_with = [&](api::TokenMask first, api::TokenMask second, float cap = 0) {
    api::StepPlan plan;
    for (const api::TokenMask shortlist : {first, second})
      plan.sequences.push_back({.tokens = token, .outputs = 1, .sampling = &sampling, .shortlist = shortlist});
    backend->begin(plan);
    backend->keep_output_rows({in});
    backend->linear(in, head, std::nullopt, logits);
    backend->sample(logits, kTokens, cap);
    backend->finish(result);
    return rows_of(*backend, logits, 2, kTokens);
  };
  const std::array<uint64_t, 5> low = {1 << 5, uint64_t{1} << (100 - 64)};
  const std::array<uint64_t, 5> high = {0, 0, 0, 0, uint64_t{1} << (299 - 256)};
  const auto whole = logits_with(nullptr, nullptr);
  EXPECT_EQ(logits_with(low.data(), nullptr), whole);

  const auto cut = logits_with(low.data(), high.data());
  for (const auto& [row, listed] : {std::pair(0, 5), {0, 100}, {1, 299}}) {
    // Other tokens are the best now, and so are scored again without rounding.
    EXPECT_NEAR(cut[row][listed], whole[row][listed], 0.02 * std::ranges::max(whole[row])) << listed;
  }
  for (const int far : {32, 95, 128, 287}) EXPECT_EQ(cut[0][far], -FLT_MAX) << far;
  EXPECT_EQ(result.outputs[0].chosen.token, 100);
  EXPECT_TRUE(std::isfinite(result.outputs[0].chosen.logprob));
  EXPECT_FLOAT_EQ(logits_with(low.data(), high.data(), 30)[0][32], -30);
  EXPECT_EQ(result.outputs[0].chosen.token, 100);
}

TEST_P(Linear, NormMatchesTheReference) {
  const std::vector<Floats> inputs = {normal(77), normal(77, 1e4), Floats(77)};
  const Floats weight = normal(77);
  const auto normalize = [&](Backend& backend) {
    const Buffer in = buffer_of(backend, inputs);
    const Buffer out = buffer_of(backend, inputs);
    const Norm norm = {backend.load_vector(weight), 0.01F};
    step(backend, {.tokens = std::array{0, 0, 0}}, [&] { backend.rms_norm(in, norm, out); });
    return rows_of(backend, out, 3, 77);
  };
  const auto found = normalize(*tested());
  const auto expected = normalize(*make_reference_backend());
  for (size_t t = 0; t < 3; ++t) {
    for (size_t i = 0; i < 77; ++i)
      EXPECT_NEAR(found[t][i], expected[t][i], 8 * FLT_EPSILON * std::abs(expected[t][i]));
  }
}

MISER_FOR_EACH_SUBJECT(Linear);

TEST(ChooseIsa, AnUnknownOrMissingSetIsAnErrorThatListsTheOthers) {
  EXPECT_NE(choose_isa("mmx").error().message.find("portable"), std::string::npos);
  for (const Isa& isa : built_isas()) EXPECT_EQ(choose_isa(isa.name).ok(), isa.usable) << isa.name;
  EXPECT_EQ(choose_isa("auto")->name, usable_isas()[0]);
}

}  // namespace
}  // namespace miser::compute
