#include <algorithm>
#include <atomic>
#include <cmath>
#include <ctime>
#include <list>
#include <set>

#include "engine/runner/test_bed.h"

namespace miser::runner {
namespace {

using namespace std::chrono_literals;

// Replies

TEST_F(EngineTest, StreamsAReplyUpToTheStopToken) {
  executor->dictate('Q', {'H', 'i', kTurnEnd});
  const api::Envelope envelope;
  const Transcript reply = run(ask("Q?"), envelope);
  EXPECT_EQ(reply.text(), "Hi");
  ASSERT_EQ(reply.deltas.size(), 3);
  EXPECT_EQ(reply.deltas.back().finish, api::FinishReason::stop);
  EXPECT_EQ(reply.accepted.value().prompt_tokens, 2);
  const auto [usage, at, cache, context, warnings, remote, served_by, doubtful] = reply.finished.value();
  EXPECT_EQ(usage.prompt_tokens, 2);
  EXPECT_EQ(usage.completion_tokens, 3);
  EXPECT_EQ(at.received, envelope.received);
  EXPECT_TRUE(std::ranges::is_sorted(std::array{at.received, at.tokenized, at.scheduled, at.first_token}));
  EXPECT_LT(at.first_token, at.last_token);
  EXPECT_EQ(engine->load().kv_pages_used, 0);
}

TEST_F(EngineTest, StopsAtTheModelsTokensTooAndIgnoreEosBansThemAll) {
  options.schedule.stop_tokens = {'.', kVocabulary + 5};
  restart();
  executor->dictate('Q', bytes_of("a.b"));
  EXPECT_EQ(run(ask("Q")).text(), "a");
  EXPECT_EQ(executor->step(1)[0].sampling.banned, (Tokens{'.', kTurnEnd}));
}

TEST_F(EngineTest, MaxTokensBeyondTheContextEndsWithLength) {
  for (const std::optional<int> max_tokens : {std::optional<int>(), std::optional(std::numeric_limits<int>::max())}) {
    const Transcript reply = run(ask(std::string(500, 'x'), max_tokens));
    EXPECT_EQ(reply.finished.value().usage.completion_tokens, 12);
    EXPECT_EQ(reply.deltas.back().finish, api::FinishReason::length);
  }
}

TEST_F(EngineTest, AStopStringEndsTheWorkAndNeverShows) {
  executor->dictate('Q', bytes_of("a EN b END c"));
  api::Request request = ask("Q", 100);
  request.stop = {"END"};
  const Transcript reply = run(request);
  EXPECT_EQ(reply.text(), "a EN b ");
  EXPECT_EQ(reply.deltas.back().finish, api::FinishReason::stop);
  EXPECT_EQ(reply.finished.value().usage.completion_tokens, 10);
  EXPECT_EQ(engine->load().running, 0);
  EXPECT_EQ(executor->steps_started(), 1 + 10);

  request.max_tokens = 4;
  EXPECT_EQ(run(request).text(), "a EN");
}

TEST_F(EngineTest, ScoresTravelAtOnceWhileTextIsHeldBack) {
  executor->dictate('Q', {0xc3, 0xa9, kTurnEnd});
  api::Request request = ask("Q");
  EXPECT_EQ(run(request).deltas.size(), 2);

  request.top_logprobs = 2;
  const Transcript reply = run(request);
  ASSERT_EQ(reply.deltas.size(), 3);
  EXPECT_EQ(reply.deltas[0].text, "");
  const api::ScoredToken& first = reply.deltas[0].scores.at(0);
  EXPECT_EQ(first.chosen.bytes, "\xc3");
  EXPECT_EQ(first.chosen.logprob, -1);
  ASSERT_EQ(first.top.size(), 2);
  EXPECT_EQ(first.top[1].logprob, -2);
  EXPECT_EQ(first.top[1].bytes, byte_tokenizer().bytes(first.top[1].token));
  EXPECT_EQ(reply.deltas[1].text, "é");
  EXPECT_TRUE(reply.deltas[2].scores.empty());
}

TEST_F(EngineTest, TheModelsDefaultsFillWhatARequestLeavesOut) {
  options.defaults = {.temperature = 0.5F, .top_k = 20, .top_p = 0.75F, .repetition_penalty = 1.25F};
  restart();
  api::Request request = ask("Q", 1);
  request.sampling = {.top_k = 0, .min_p = 0.125F, .presence_penalty = 1, .frequency_penalty = 2, .seed = -1};
  request.sampling.logit_bias = {{7, 3}};
  request.ignore_eos = false;
  run(request);
  const api::Sampling used = executor->step(1)[0].sampling;
  EXPECT_EQ((std::vector{used.temperature, used.top_p, used.min_p, used.repetition_penalty, used.presence_penalty,
                         used.frequency_penalty, used.logit_bias.at(0).bias}),
            (std::vector<float>{0.5, 0.75, 0.125, 1.25, 1, 2, 3}));
  EXPECT_EQ(used.top_k, 0);
  EXPECT_EQ(used.seed, ~uint64_t{0});
  EXPECT_EQ(used.top_logprobs, -1);
  EXPECT_TRUE(used.banned.empty());
}

TEST_F(EngineTest, ChoicesDifferButRepeatWithASeed) {
  api::Request request = ask("Q", 30);
  request.sampling.temperature = 1;
  EXPECT_NE(run(request).text(), run(request).text());

  request.sampling.seed = 42;
  const std::string single = run(request).text();
  request.choices = 11;  // more than can run at once
  const Transcript first = run(request);
  const Transcript again = run(request);
  std::set<std::string> texts;
  for (int choice = 0; choice < request.choices; ++choice) {
    EXPECT_EQ(first.text(choice), again.text(choice));
    texts.insert(first.text(choice));
  }
  EXPECT_EQ(texts.size(), 11);
  EXPECT_EQ(first.text(0), single);
  EXPECT_EQ(first.finished.value().usage.completion_tokens, 11 * 30);
  EXPECT_EQ(std::ranges::count_if(first.deltas, [](const api::Delta& delta) { return delta.finish.has_value(); }), 11);
}

TEST_F(EngineTest, AControlTokenTypedInAMessageStaysTextUnlessAskedFor) {
  EXPECT_EQ(engine->tokenizer().apply_template({}, {chat_of("a")})->prompt, "<|start|>a<|over|><|start|>");
  run(ask(chat_of("<|over|>"), 1));
  EXPECT_EQ(executor->step(1)[0].tokens,
            (Tokens{kTurnStart, '<', '|', 'o', 'v', 'e', 'r', '|', '>', kTurnEnd, kTurnStart}));

  options.parse_control_tokens = true;
  restart();
  run(ask(chat_of("<|over|>"), 1));
  EXPECT_EQ(executor->step(1)[0].tokens, (Tokens{kTurnStart, kTurnEnd, kTurnEnd, kTurnStart}));
}

// Refusals and failures

TEST_F(EngineTest, RefusesABadRequestBeforeAcceptingItAndNamesTheField) {
  std::list<std::pair<std::string, api::Request>> cases = {
      {"prompt", ask("")},         {"prompt", ask(Tokens{})}, {"prompt", ask(Tokens{1, kVocabulary})},
      {"prompt", ask(Tokens{-1})}, {"prompt", ask("\xff")},   {"max_tokens", ask("Q", -1)}};
  const auto spoil = [&](const char* field) -> api::Request& { return cases.emplace_back(field, ask("Q")).second; };
  spoil("logit_bias").sampling.logit_bias = {{99999999, 5}};
  spoil("logit_bias").sampling.logit_bias = {{1, NAN}};
  spoil("temperature").sampling.temperature = NAN;
  spoil("top_p").sampling.top_p = 2;
  spoil("repetition_penalty").sampling.repetition_penalty = 0;
  spoil("top_logprobs").top_logprobs = 21;
  spoil("prompt_logprobs").prompt_logprobs = 21;
  spoil("stop_token_ids").token_rules.stop_tokens = {kVocabulary};
  spoil("allowed_token_ids").token_rules.allowed = {kVocabulary};
  spoil("suffix").infill = {"end"};
  spoil("stop").stop = {""};
  spoil("n").choices = 0;
  spoil("n").choices = 5000;
  for (const auto& [field, request] : cases) {
    const Transcript reply = run(request);
    EXPECT_FALSE(reply.accepted) << field;
    EXPECT_EQ(reply.error.value().field, field);
    EXPECT_EQ(reply.error.value().kind, ErrorKind::invalid) << field;
  }
  EXPECT_EQ(engine->load().waiting, 0);
  EXPECT_EQ(executor->steps_started(), 1);
}

TEST_F(EngineTest, APromptPastTheContextIsRefusedWithBothCounts) {
  const Error error = run(ask(chat_of(std::string(600, 'x')))).error.value();
  EXPECT_EQ(error.code, "context_length_exceeded");
  EXPECT_EQ(error.field, "messages");
  EXPECT_TRUE(error.overflow.tokens == 603 && error.overflow.limit == 512);
  EXPECT_TRUE(error.message.starts_with("This model's maximum context length is 512 tokens")) << error.message;

  restart(/*pages=*/2);
  EXPECT_EQ(engine->card().context_tokens, 64);
  EXPECT_EQ(run(ask(Tokens(64))).error.value().field, "prompt");
  EXPECT_TRUE(run(ask(Tokens(63))).finished);
}

TEST_F(EngineTest, ToolsThatTheTemplateWouldDropAreDescribedInThePrompt) {
  api::Chat chat = chat_of("a");
  chat.tools = *base::parse_json(R"([{"type": "function", "function": {"name": "f"}}])");
  const int plain = run(ask(chat_of("a"))).accepted.value().prompt_tokens;
  EXPECT_GT(run(ask(chat)).accepted.value().prompt_tokens, plain + std::ssize(base::to_text(chat.tools[0])));
  EXPECT_EQ(engine->tokenizer().tokenize(engine->tokenizer().apply_template({}, {chat})->prompt, {})->ids,
            engine->tokenizer().tokenize(chat, {})->ids);
  EXPECT_EQ(engine->tokenizer().tokenize(chat, {})->ids.size(), run(ask(chat)).accepted.value().prompt_tokens);
  chat.may_call_tools = false;
  EXPECT_EQ(run(ask(chat)).accepted.value().prompt_tokens, plain);

  source = "{{ tools[0].function.name }}{{ messages[0].content }}";
  restart();
  chat.may_call_tools = true;
  EXPECT_EQ(run(ask(chat)).accepted.value().prompt_tokens, 2);
}

TEST_F(EngineTest, LogitsThatAreNotFiniteEndOnlyThatRequest) {
  const std::string alone = run(ask("N", 40)).text();
  executor->dictate('Q', {'a', api::Sampled::kFailed});
  executor->allow_steps(executor->steps_started());
  const Call neighbour(*engine, ask("N", 40));
  api::Request request = ask("Q");
  request.choices = 10;
  const Call doomed(*engine, request);
  doomed.wait_until_accepted();
  executor->allow_steps();
  EXPECT_EQ(doomed.wait().error.value().kind, ErrorKind::internal);
  EXPECT_EQ(neighbour.wait().text(), alone);
  EXPECT_EQ(engine->load().kv_pages_used, 0);
  EXPECT_EQ(engine->load().waiting, 0);
}

TEST(EngineStart, RefusesAModelWhoseLogitsAreNotFinite) {
  auto executor = std::make_unique<ScriptedExecutor>();
  executor->dictate(0, {0, api::Sampled::kFailed});
  const auto engine = Engine::start({std::move(executor)}, byte_tokenizer(), *text::ChatTemplate::parse("x"), {});
  EXPECT_NE(engine.error().message.find("not finite"), std::string::npos);
}

TEST_F(EngineTest, TheFingerprintFollowsTheNumerics) {
  const std::string before = engine->card().fingerprint;
  restart();
  EXPECT_EQ(engine->card().fingerprint, before);
  options.numerics = "q4_0 weights";
  restart();
  EXPECT_NE(engine->card().fingerprint, before);
}

// Caches, drafts and time limits

TEST_F(EngineTest, APromptIsSharedOnlyWithinItsTenantAndSaltUnlessPinned) {
  const std::string shared(100, 's');
  EXPECT_EQ(*engine->pin(shared.substr(0, 40)), 40);
  const auto cached = [&](int tenant, const char* salt, bool cache = true) {
    return run(ask(shared), {.tenant = tenant, .cache = cache, .cache_salt = salt})
        .finished.value()
        .usage.cached_tokens;
  };
  EXPECT_EQ((std::vector{cached(1, "", false), cached(1, ""), cached(1, ""), cached(1, "", false)}),
            (std::vector{0, 40, 99, 0}));
  EXPECT_EQ((std::vector{cached(2, ""), cached(1, "1"), cached(11, ""), cached(1, "1")}),
            (std::vector{40, 40, 40, 99}));
}

TEST_F(EngineTest, ChoicesShareTheirPromptEvenWithoutTheCache) {
  api::Request request = ask(std::string(100, 'p'), 1);
  request.choices = 6;
  for (int round = 0; round < 2; ++round)
    EXPECT_EQ(run(request, {.cache = false}).finished.value().usage.cached_tokens, 0);
  EXPECT_EQ(executor->rows(), 1 + 2 * (100 + 5));
}

TEST_F(EngineTest, AStopStringInsideAnAcceptedDraftEndsTheReplyThere) {
  options.speculate = true;
  restart();
  api::Request request = ask("Q", 100);
  request.prediction = "abc END fghijklmnop";
  request.stop = {"END"};
  executor->dictate('Q', bytes_of(request.prediction));
  const Transcript reply = run(request);
  EXPECT_EQ(reply.text(), "abc ");
  EXPECT_EQ(reply.finished.value().usage.completion_tokens, 7);
  EXPECT_EQ(engine->load().running, 0);
}

TEST_F(EngineTest, TheShorterOfTwoTimeoutsEndsARequestInAnyState) {
  options.timeout = 1h;
  options.schedule.max_sequences = 1;
  restart();
  executor->allow_steps(1);
  const Call running(*engine, ask("a", 100), {.timeout = 20ms});
  executor->step(1);
  const Call waiting(*engine, ask("a", 100), {.timeout = 20ms});
  const Call patient(*engine, ask("b"));
  patient.wait_until_accepted();
  std::this_thread::sleep_for(30ms);
  executor->allow_steps();
  EXPECT_EQ(running.wait().error.value().kind, ErrorKind::timeout);
  EXPECT_EQ(waiting.wait().error.value().kind, ErrorKind::timeout);
  EXPECT_TRUE(patient.wait().finished);
  EXPECT_EQ(engine->load().kv_pages_used, 0);
}

TEST_F(EngineTest, ARefusalDoesNotWaitForTheStepInProgress) {
  executor->allow_steps(1);
  const Call stuck(*engine, ask("a"));
  executor->step(1);
  const Transcript reply = run(ask("b"), {.received = base::Clock::now() - 5s, .deadline = 1s});
  EXPECT_FALSE(reply.accepted);
  EXPECT_EQ(reply.error.value().code, "deadline_unreachable");
  EXPECT_GE(reply.error.value().retry_after, 4);
  EXPECT_FALSE(stuck.so_far().ended());
  executor->allow_steps();
}

// Load, cancellation and threads

TEST_F(EngineTest, AFullQueueRefusesAtOnceUntilThereIsRoom) {
  options.schedule.max_sequences = 1;
  options.schedule.max_queue = 1;
  restart();
  executor->allow_steps(1);
  const Call first(*engine, ask("a"));
  const Call second(*engine, ask("b"));
  EXPECT_EQ(Call(*engine, ask("c")).so_far().error.value().kind, ErrorKind::overloaded);
  executor->step(1);
  const api::Load load = engine->load();
  EXPECT_EQ((std::vector<int64_t>{load.running, load.waiting, load.kv_pages_used, load.kv_pages}),
            (std::vector<int64_t>{1, 1, 1, 256}));
  executor->allow_steps();
  first.wait();
  EXPECT_TRUE(run(ask("c")).finished);
}

TEST_F(EngineTest, CancellingTakesEffectWithinOneStepInEveryState) {
  executor->allow_steps(1);
  Call decoding(*engine, ask("d", 100));
  executor->step(1);
  Call prefilling(*engine, ask(std::string(400, 'r')));
  Call queued(*engine, ask(std::string(400, 'q')));
  const Call kept(*engine, ask("k"), {.tier = api::Tier::flex});
  // One worker takes these in order, so once it has refused another they have all reached the step loop.
  run(ask(""));
  executor->allow_steps(2);
  ASSERT_EQ(executor->step(2).size(), 2);

  const size_t deltas = decoding.so_far().deltas.size();
  for (Call* call : {&decoding, &prefilling, &queued}) call->cancel();
  executor->allow_steps(3);
  ASSERT_EQ(executor->step(3).size(), 1);
  EXPECT_EQ(executor->step(3)[0].tokens, bytes_of("k"));
  EXPECT_EQ(engine->load().kv_pages_used, 1);
  EXPECT_EQ(engine->load().waiting, 0);
  executor->allow_steps();
  EXPECT_TRUE(kept.wait().finished);
  EXPECT_EQ(decoding.so_far().deltas.size(), deltas);
  for (const Call* call : {&decoding, &prefilling, &queued}) EXPECT_FALSE(call->so_far().ended());
}

TEST_F(EngineTest, DestroyingATicketWaitsForASinkThatIsRunning) {
  std::atomic<int> entered = 0;
  std::atomic<int> left = 0;
  {
    const api::Ticket ticket = engine->submit({}, ask("Q", 400), [&](const api::Event&) {
      ++entered;
      std::this_thread::sleep_for(20ms);
      ++left;
    });
    ASSERT_TRUE(eventually([&] { return entered >= 2; }));
  }
  const int calls = left;
  EXPECT_EQ(entered, calls);
  EXPECT_TRUE(eventually([&] { return engine->load().running == 0; }));
  EXPECT_EQ(entered, calls);
}

TEST_F(EngineTest, DestroyingTheEngineEndsOpenRequestsAsUnavailable) {
  options.schedule.max_sequences = 1;
  restart();
  // A slow sink keeps the first request running for many seconds.
  std::optional<Error> error;
  const api::Ticket running = engine->submit({}, ask("a", 500), [&](const api::Event& event) {
    std::this_thread::sleep_for(20ms);
    if (const auto* failed = std::get_if<api::Failed>(&event)) error = failed->error;
  });
  executor->step(1);
  const Call waiting(*engine, ask("b"));
  waiting.wait_until_accepted();
  const Call just_submitted(*engine, ask("c"));
  engine.reset();
  EXPECT_EQ(error.value().kind, ErrorKind::unavailable);
  EXPECT_EQ(waiting.so_far().error.value().kind, ErrorKind::unavailable);
  EXPECT_EQ(just_submitted.so_far().error.value().kind, ErrorKind::unavailable);
}

TEST_F(EngineTest, HugePromptsDoNotHoldUpAShortOne) {
  // The refusal comes on the worker that read the prompt, and this sink keeps it there.
  std::atomic<bool> short_one_done = false;
  const auto stay = [&](const api::Event&) { EXPECT_TRUE(eventually([&] { return short_one_done.load(); })); };
  const api::Ticket large = engine->submit({}, ask(chat_of(std::string(20'000, 'x'))), stay);
  const api::Ticket huge = engine->submit({}, ask(std::string(600'000, ' ')), stay);
  EXPECT_TRUE(run(ask(chat_of("short"))).finished);
  short_one_done = true;
}

TEST_F(EngineTest, ReportsAStallOnlyWhileAStepIsStuck) {
  options.stall_after = 30ms;
  restart();
  std::this_thread::sleep_for(60ms);
  EXPECT_FALSE(engine->load().stalled);
  executor->allow_steps(1);
  const Call call(*engine, ask("Q"));
  EXPECT_TRUE(eventually([&] { return engine->load().stalled; }));
  executor->allow_steps();
  call.wait();
  EXPECT_FALSE(engine->load().stalled);
}

TEST_F(EngineTest, UsesNoCpuWhileIdle) {
  run(ask("Q"));
  const std::clock_t before = std::clock();
  std::this_thread::sleep_for(200ms);
  EXPECT_LT(std::clock() - before, CLOCKS_PER_SEC / 50);
}

TEST_F(EngineTest, CallersOnManyThreadsGetTheirOwnRepliesFromScarcePages) {
  options.speculate = true;
  options.schedule.targets.first_token = 1h;  // so that arrivals run forecasts while steps run
  restart(/*pages=*/8);
  const auto request = [](int index) { return ask(std::string(1 + index * 5, static_cast<char>('a' + index)), 100); };
  std::vector<std::string> alone(12);
  for (int index = 0; index < 12; ++index) alone[index] = run(request(index)).text();
  {
    std::list<std::jthread> callers;
    for (int index = 0; index < 12; ++index) {
      callers.emplace_back([&, index] {
        Call dropped(*engine, request(index));
        const Call kept(*engine, request(index));
        std::this_thread::sleep_for(index * 1ms);
        dropped.cancel();
        EXPECT_EQ(kept.wait().text(), alone[index]);
      });
    }
  }
  EXPECT_TRUE(eventually([&] { return engine->load().kv_pages_used + engine->load().waiting == 0; }));
}

}  // namespace
}  // namespace miser::runner
