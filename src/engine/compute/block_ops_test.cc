#include <cfloat>
#include <cmath>
#include <deque>

#include "engine/compute/test_support.h"

// Gates, norms, MoE and delta nets against the reference, at sizes that fill no vector.
namespace miser::compute {
namespace {

class BlockOps : public OpTest {
 protected:
  static constexpr int kRows = 70;

  Rows random_rows(int width) { return normal_rows(kRows, width); }

  WeightSource matrix(int rows, int cols) {
    const Floats& values = kept_.emplace_back(normal(size_t{1} * rows * cols, 1 / std::sqrt(static_cast<float>(cols))));
    return {{"w", weights::TensorType::f32, rows, cols, std::as_bytes(std::span(values))}};
  }

  // enqueue(backend, in, out) runs on both back ends. Results are about 1, and come of sums of at most 100 floats.
  template <class Enqueue>
  void expect_as_reference(const std::vector<Floats>& inputs, int width, const Enqueue& enqueue) {
    const auto run = [&](Backend& backend) {
      const Buffer in = buffer_of(backend, inputs);
      const Buffer out = *backend.create_buffer(kRows, width);
      step(backend, {.tokens = tokens_}, [&] { enqueue(backend, in, out); });
      return rows_of(backend, out, kRows, width);
    };
    const std::vector<Floats> found = run(*tested());
    const std::vector<Floats> expected = run(*make_reference_backend());
    for (int r = 0; r < kRows; ++r) {
      for (int i = 0; i < width; ++i)
        ASSERT_NEAR(found[r][i], expected[r][i], 100 * FLT_EPSILON * (1 + std::abs(expected[r][i]))) << r << " " << i;
    }
  }

  std::vector<api::TokenId> tokens_ = std::vector<api::TokenId>(kRows);
  std::deque<Floats> kept_;
};

TEST_P(BlockOps, GatesScalesAndNormsWorkOnSomeColumns) {
  const Floats weight = normal(7);
  for (const Activation activation : {Activation::silu, Activation::gelu_tanh, Activation::sigmoid}) {
    expect_as_reference(random_rows(43), 21, [&](Backend& backend, Buffer in, Buffer out) {
      backend.scale(in.first(21), 4);
      backend.gate(in.first(21), activation, in.columns(22, 21), out);
      backend.gate(in.columns(21, 1), activation, out, out);
      backend.rms_norm(in.first(21), {backend.load_vector(weight), 0.1F}, in.first(21));
      backend.add(in.first(21), std::nullopt, out);
      backend.add(in.columns(22, 7), Norm{backend.load_vector(weight), 0.1F}, out.columns(3, 7));
    });
  }
}

TEST_P(BlockOps, AHadamardTransformWorksAloneAndAfterALayerNorm) {
  MISER_CPU_ONLY;
  const Floats weight = normal(75);
  const Floats bias = normal(75);
  for (const bool normalizes : {false, true}) {
    expect_as_reference(random_rows(75), 75, [&](Backend& backend, Buffer in, Buffer out) {
      if (normalizes) backend.layer_norm(in, {backend.load_vector(weight), 0.1F}, backend.load_vector(bias));
      backend.hadamard(in, out);
      backend.add(in, std::nullopt, out);
    });
  }
}

TEST_P(BlockOps, ExpertsAreChosenAndWeighed) {
  MISER_CPU_ONLY;
  std::vector<GatedSource> experts(5);
  for (GatedSource& expert : experts) expert = {matrix(19, 37), matrix(19, 37), matrix(37, 19)};
  const Floats scales = normal(5);
  std::vector<Floats> inputs = random_rows(42);
  std::fill(inputs[0].begin() + 37, inputs[0].end(), 1.0F);  // equal scores
  for (const bool renormalizes : {true, false}) {
    expect_as_reference(inputs, 37, [&](Backend& backend, Buffer in, Buffer out) {
      backend.moe(in.first(37), in.columns(37, 5),
                  {*backend.load_experts(experts), 3, renormalizes, backend.load_vector(scales),
                   renormalizes ? Activation::silu : Activation::gelu_tanh},
                  out);
    });
  }
}

TEST_P(BlockOps, AClusteredHeadScoresTheBestClustersAsAWholeOneDoes) {
  MISER_CPU_ONLY;
  constexpr int kSize = 37;
  constexpr int kTokens = 5 * kSize;
  std::vector<WeightSource> parts(5);
  for (WeightSource& part : parts) part = {matrix(kSize, 64).tensor, weights::TensorType::q8_0};
  Floats order(kTokens);
  for (int i = 0; i < kTokens; ++i) order[i] = static_cast<float>(i * 7 % kTokens);
  const Rows scores = {{0, 3, -1, 2, 1}, {1, 1, 1, 1, 1}};
  const std::array<std::array<bool, 5>, 2> chosen = {{{false, true, false, true, false}, {true, true}}};

  const auto backend = tested();
  const ClusteredHead head = {*backend->load_matrix(parts), backend->load_vector(order), 2};
  const Buffer in = buffer_of(*backend, normal_rows(2, 64));
  const Buffer scored = buffer_of(*backend, scores);
  const Buffer sorted = *backend->create_buffer(2, kTokens);
  const Buffer logits = *backend->create_buffer(2, kTokens);
  step(*backend, {.tokens = std::span(tokens_).first(2)}, [&] {
    backend->clustered_head(in, scored, head, sorted, logits);
    backend->linear(in, head.weights, std::nullopt, sorted);
  });
  const Rows found = rows_of(*backend, logits, 2, kTokens);
  const Rows whole = rows_of(*backend, sorted, 2, kTokens);
  for (int r = 0; r < 2; ++r) {
    for (int i = 0; i < kTokens; ++i)
      ASSERT_EQ(found[r][i * 7 % kTokens], chosen[r][i / kSize] ? whole[r][i] : ClusteredHead::kUnscored)
          << r << " " << i;
  }
}

TEST_P(BlockOps, ARecurrenceFollowsTheDeltaRule) {
  MISER_CPU_ONLY;
  for (const StateShape& shape : {StateShape{2, 4, 21, 45, 4}, StateShape{2, 4, 16, 64, 1, true}}) {
    const Floats convolution = normal(size_t{1} * shape.taps * shape.convolved_width());
    const Floats rates = {-0.01F, -0.3F, -3, -100};
    const Floats biases = normal(4);
    const Floats weight = normal(shape.value_size);
    expect_as_reference(random_rows(shape.input_width()), shape.value_width(),
                        [&](Backend& backend, Buffer in, Buffer out) {
                          backend.delta_net(in,
                                            {*backend.create_states(shape, 1, 0),
                                             backend.load_vector(convolution),
                                             backend.load_vector(rates),
                                             backend.load_vector(biases),
                                             {backend.load_vector(weight), 0.01F}},
                                            out);
                        });
  }
}

TEST_P(BlockOps, ACapKeepsALogitThatIsNotFiniteVisible) {
  const auto backend = tested();
  const Buffer logits = buffer_of(*backend, {{1, -500, 90}, {1, INFINITY, 2}});
  const api::Sampling greedy = {.temperature = 0};
  const api::StepResult result =
      step(*backend, {.tokens = std::span(tokens_).first(2), .outputs = 2, .sampling = &greedy},
           [&] { backend->sample(logits, 3, 30); });
  const Floats capped = rows_of(*backend, logits, 1, 3)[0];
  for (int i = 0; const float logit : {1.0F, -500.0F, 90.0F})
    EXPECT_NEAR(capped[i++], 30 * std::tanh(logit / 30), 4 * 30 * FLT_EPSILON);
  EXPECT_EQ(result.outputs[0].chosen.token, 2);
  EXPECT_EQ(result.outputs[1].chosen.token, api::Sampled::kFailed);
}

MISER_FOR_EACH_SUBJECT(BlockOps);

}  // namespace
}  // namespace miser::compute
