#include "engine/runner/test_bed.h"

namespace miser::runner {
namespace {

class IdlePrefillTest : public EngineTest {
 protected:
  // Leaves `chat` with the reply and the user's next message.
  void take_a_turn(const std::string& said) {
    Tokens script = bytes_of(said);
    script.push_back(kTurnEnd);
    executor->dictate(kTurnStart, script);
    api::Request request = ask(chat, 100);
    request.ignore_eos = false;
    chat.messages.push_back({{"role", "assistant"}, {"content", run(request).text()}});
    chat.messages.push_back({{"role", "user"}, {"content", "Why?"}});
  }

  int uncached_tokens() const {
    const api::Usage usage = run(ask(chat, 1)).finished.value().usage;
    return usage.prompt_tokens - usage.cached_tokens;
  }

  api::Chat chat = chat_of("A question that is longer than one page of tokens");
};

constexpr int kNewTokens = 4 + 2;  // "Why?", and the marks that end it and open the reply

TEST_F(IdlePrefillTest, TheNextTurnComputesOnlyItsOwnMessage) {
  take_a_turn("Yes.");
  const int64_t steps = 1 + 4 + 1;  // the prompt, the reply and the opening
  ASSERT_TRUE(eventually([&] { return engine->load().steps == steps; }));
  EXPECT_EQ(engine->load().running, 0);
  EXPECT_EQ(uncached_tokens(), kNewTokens);
}

TEST_F(IdlePrefillTest, AReplyThatTheTemplateRewritesIsPrefilledAgain) {
  source =
      "{% for m in messages %}<|start|>{{ m.content | upper if m.role == 'assistant' else m.content }}<|over|>"
      "{% endfor %}<|start|>{{ '' if not add_generation_prompt else 'hm' }}";
  restart();
  take_a_turn("yes, indeed");
  ASSERT_TRUE(eventually([&] { return engine->load().steps == 1 + 11 + 1; }));
  EXPECT_EQ(uncached_tokens(), kNewTokens + 2);
}

TEST_F(IdlePrefillTest, ARequestInterruptsItEvenWithNoQueueAndItGoesOnAfterwards) {
  options.schedule = {.max_sequences = 1, .max_queue = 0};
  restart();
  constexpr size_t kStepsOfTurn = 1 + 1 + 4;  // with the warm-up
  executor->allow_steps(kStepsOfTurn);
  take_a_turn("Yes.");
  executor->step(kStepsOfTurn);
  EXPECT_EQ(engine->load().running, 0);
  const Call other(*engine, ask("other", 1));
  other.wait_until_accepted();
  executor->allow_steps();
  EXPECT_TRUE(other.wait().finished);
  EXPECT_EQ(executor->interruptions(), 1);
  ASSERT_TRUE(eventually([&] { return engine->load().steps == 1 + 4 + 1 + 1; }));
  EXPECT_EQ(uncached_tokens(), kNewTokens);
}

TEST_F(IdlePrefillTest, APromptThatIsPrefilledAheadGivesWayAndLeavesOneToken) {
  executor->allow_steps(1);
  const Call ahead(*engine, ask(chat, 0), {.tier = api::Tier::flex});
  executor->step(1);
  const Call other(*engine, ask("other", 1));
  other.wait_until_accepted();
  executor->allow_steps();
  EXPECT_EQ(ahead.wait().finished.value().usage.completion_tokens, 0);
  EXPECT_EQ(executor->interruptions(), 1);
  EXPECT_EQ(uncached_tokens(), 1);
}

}  // namespace
}  // namespace miser::runner
