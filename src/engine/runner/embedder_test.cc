// Models that pool, in the engine with its threads.
#include <future>

#include "engine/runner/test_bed.h"

namespace miser::runner {
namespace {

using namespace std::chrono_literals;

class Embedder : public testing::Test {
 protected:
  void SetUp() override {
    api::ExecutorLimits limits = {.vocabulary = kVocabulary, .context = 128, .step_tokens = 128, .step_outputs = 4};
    limits.page_groups = {{.pages = 32}};
    limits.pooled_size = 2;
    auto owned = std::make_unique<ScriptedExecutor>(limits);
    executor = owned.get();
    engine = *Engine::start({std::move(owned)}, byte_tokenizer(), api::Head{.dimensions = 2},
                            {.schedule = {.max_queue = 0}, .warm_up = schedule::WarmUp::one_token});
  }
  void TearDown() override {
    if (engine) executor->allow_steps();
  }

  static api::Encoding texts(int count) {
    api::Encoding encoding;
    for (int i = 0; i < count; ++i) encoding.inputs.push_back({std::string(70, 'x') + std::to_string(i)});
    return encoding;
  }

  ScriptedExecutor* executor = nullptr;
  std::unique_ptr<Engine> engine;
};

TEST_F(Embedder, EachInputGetsItsOwnVectorAndSharesAPrefixOnlyWithinItsTenant) {
  const api::Encoding request = texts(10);
  for (const auto& [tenant, cached] : {std::pair(1, 9 * 70), {1, 10 * 70}, {2, 9 * 70}}) {
    const Transcript reply = Call(*engine, request, {.tenant = tenant}).wait();
    ASSERT_EQ(reply.vectors.size(), 10);
    for (size_t i = 0; i < 10; ++i)
      EXPECT_EQ(reply.vectors[i][0], executor->next_token(bytes_of(request.inputs[i].text), {}));
    EXPECT_EQ(reply.accepted.value().prompt_tokens, 710);
    EXPECT_EQ(reply.finished.value().usage.cached_tokens, cached);
  }
  EXPECT_EQ(Call(*engine, ask("Q")).wait().error.value().code, "wrong_model");
}

TEST_F(Embedder, ARequestTakesOnePlaceAndEndsWhenItIsCancelledOrTimesOut) {
  executor->allow_steps(1);
  Call cancelled(*engine, texts(100));
  executor->step(1);
  const Call hasty(*engine, texts(1), {.timeout = 1ms});
  const Call kept(*engine, texts(1));
  const Call last(*engine, texts(1));
  const api::Load load = engine->load();
  EXPECT_EQ(load.running + load.waiting, 103);
  EXPECT_EQ(Call(*engine, texts(1)).wait().error.value().code, "queue_full");

  cancelled.cancel();
  std::this_thread::sleep_for(2ms);
  executor->allow_steps();
  EXPECT_EQ(hasty.wait().error.value().code, "timeout");
  EXPECT_TRUE(kept.wait().finished && last.wait().finished);
  EXPECT_TRUE(eventually([&] { return engine->load().waiting == 0 && engine->load().kv_pages_used == 0; }));
  EXPECT_LT(executor->rows(), 300);
}

TEST(WarmUp, WaitsForItsTurnOnTheDeviceButNotForEver) {
  const auto device = std::make_shared<schedule::Device>();
  schedule::Device::Client other(device);
  for (const bool is_released : {true, false}) {
    ASSERT_TRUE(other.acquire({.tier = api::Tier::standard}));
    ScriptedExecutor executor;
    auto cost = std::async(std::launch::async, [&] {
      return schedule::warm_up(executor, schedule::WarmUp::one_token, base::Clock::now, device);
    });
    EXPECT_EQ(cost.wait_for(100ms), std::future_status::timeout);
    if (is_released) {
      other.release();
      other.set_idle();
    }
    EXPECT_TRUE(cost.get());
  }
}

}  // namespace
}  // namespace miser::runner
