#include "loop/measure/client/reply_reader.h"

#include <gtest/gtest.h>

#include "core/run/kept_text.h"
#include "loop/measure/client/test_reading.h"

namespace miser::measure {
namespace {

using run::Outcome;
using namespace test_reading;

void expect_times(const run::ServerTimes& times, run::Ms queue, run::Ms prefill, run::Ms decode, run::Ms total) {
  EXPECT_EQ(std::tie(times.queue, times.prefill, times.decode, times.total), std::tie(queue, prefill, decode, total));
}

TEST_F(Reading, ARoleOrAnEmptyChunkIsNotTheFirstToken) {
  const Reply reply = read({delta(R"("role":"assistant","content":"")"), ": ping\n\n", event(R"({"choices":[]})"),
                            delta(R"("content":null,"tool_calls":[])"), word("Hi"), finished(), event("[DONE]")});
  EXPECT_EQ(reply.record.outcome, Outcome::ok);
  EXPECT_EQ(moments(reply), std::vector<double>{50});
  EXPECT_EQ(reply.record.ended, 70);
  EXPECT_EQ(reply.text, "Hi");
}

TEST_F(Reading, ReasoningUnderEitherNameIsTheFirstTokenButNotTheAnswer) {
  for (const char* member : {R"("reasoning":"hm")", R"("reasoning_content":"hm")", R"("content":"<think>")"}) {
    const bool tagged = std::string_view(member).starts_with("\"content");
    const Reply reply = read({delta(member), word(tagged ? "</think>\\n" : "\\n"), word("Yes"), finished()});
    EXPECT_EQ(moments(reply), (std::vector<double>{10, 20, 30})) << member;
    EXPECT_EQ(reply.record.first_answer, 30) << member;
    EXPECT_EQ(reply.text, "Yes") << member;
  }
}

TEST_F(Reading, AReplyThatEndsWhileReasoningHasNoFirstAnswer) {
  for (const char* member : {R"("reasoning":"hm")", R"("content":"<think>hm")"}) {
    const run::Record record = read({delta(member), finished("length")}).record;
    EXPECT_EQ(record.outcome, Outcome::ok);
    EXPECT_EQ(record.first_answer, std::nullopt);
  }
}

TEST_F(Reading, WhatCannotBeSeenIsNoAnswer) {
  for (const char* blank : {" \\n", "\u00A0", "\u200B", "\u3000", "\u2060", "\u3164"}) {
    EXPECT_EQ(read({word(blank), word("Hi"), finished()}).record.first_answer, 20) << blank;
    EXPECT_EQ(read({word(blank), word("<think>hm</think>"), word("Hi"), finished()}).record.first_answer, 30) << blank;
    EXPECT_EQ(read({word(blank), finished()}).record.first_answer, std::nullopt) << blank;
  }
}

TEST_F(Reading, AToolCallIsAnAnswer) {
  const Reply reply = read({delta(R"("tool_calls":[{"function":{"name":"f","arguments":""}}])"), finished()});
  EXPECT_EQ(reply.record.first_answer, 10);
}

TEST_F(Reading, WithoutUsageTheCountAddsNothingForEachChunk) {
  const run::Tokens tokens = read({word("ab"), word("cd"), word("ef"), word("gh"), finished()}).record.tokens;
  EXPECT_EQ(tokens.output, 2);
  EXPECT_EQ(tokens.prompt, 3);
  EXPECT_TRUE(tokens.estimated);
}

TEST_F(Reading, TheCountDoesNotDependOnHowTheTextWasCut) {
  EXPECT_EQ(read({word("a"), word("bcdefg"), word("hi"), finished()}).record.tokens.output,
            read({word("abcdefghi"), finished()}).record.tokens.output);
}

TEST_F(Reading, UsageIsFoundWhereverItIs) {
  const std::string in_choice = event(R"({"choices":[{"finish_reason":"stop")" + used(7) + "}]}");
  const std::string groq = event(R"({"x_groq":{"id":1)" + used(7) + "}}");
  for (const Pieces& pieces : {Pieces{word("a"), word("b", used(7)), finished()},
                               Pieces{word("a"), finished(), event(R"({"choices":[])" + used(7) + "}")},
                               Pieces{word("a", R"(,"usage":null)"), in_choice}, Pieces{word("a"), finished(), groq}}) {
    const run::Record record = read(pieces).record;
    EXPECT_EQ(record.tokens.prompt, 9);
    EXPECT_EQ(record.tokens.output, 7);
    EXPECT_FALSE(record.tokens.estimated);
    EXPECT_EQ(record.chunks.back().tokens, 0);
  }
}

TEST_F(Reading, UsageOnEveryChunkGivesEachItsTokens) {
  const run::Record record = read({word("a", used(1)), word("", used(2)), word("b", used(4)), finished()}).record;
  ASSERT_EQ(record.chunks.size(), 2U);
  EXPECT_EQ(record.chunks[0].tokens, 1);
  EXPECT_EQ(record.chunks[1].tokens, 3);
}

TEST_F(Reading, CachedAndHiddenReasoningTokensAreKept) {
  const run::Tokens tokens = stating(R"("usage":{"prompt_tokens":90,"completion_tokens":50,)"
                                     R"("prompt_tokens_details":{"cached_tokens":64},)"
                                     R"("completion_tokens_details":{"reasoning_tokens":49}})")
                                 .tokens;
  EXPECT_TRUE(tokens.cached == 64 && tokens.reasoning == 49 && tokens.output == 50);
}

TEST_F(Reading, AnErrorInsideA200FailsTheRequestAndEarnsNoTokens) {
  call.max_tokens = 100;
  for (const std::string& error :
       {event(R"({"error":{"message":"oom"}})"), event(R"({"error":"oom"})"), "event: error\n" + event("oom"),
        std::string("error: {\"code\":500,\"message\":\"oom\"}\n\n"), std::string("{\"error\":\"oom\"}\n\n"),
        event(R"({"detail":"oom"})"), event(R"({"statusCode":500,"message":"oom"})"),
        event(R"({"object":"error","message":"oom"})"), event(R"({"x_groq":{"error":"oom"}})")}) {
    const run::Record record = read({word("a"), error, word("b"), finished("length"), event("[DONE]")}).record;
    EXPECT_EQ(record.outcome, Outcome::stream) << error;
    EXPECT_EQ(record.error, "the server reported an error: oom");
    EXPECT_EQ(record.tokens.output, 1);
  }
  EXPECT_EQ(read({word("a", R"(,"error":null)"), finished()}).record.outcome, Outcome::ok);
}

TEST_F(Reading, AFailedEndingIsNamedInARunWithoutText) {
  run::Record record = read({word("a"), finished("failed")}).record;
  run::drop_error_text(record);
  EXPECT_EQ(record.error, R"(the server reported an error: its finish_reason is "failed")");
}

TEST_F(Reading, A200WithoutOutputIsAFailure) {
  for (const Pieces& pieces : {Pieces{event("[DONE]")}, Pieces{word(""), finished()}, Pieces{R"({"choices":[]})"}}) {
    EXPECT_EQ(read(pieces).record.outcome, Outcome::empty) << pieces[0];
  }
  EXPECT_NE(read({}).record.outcome, Outcome::ok);
}

TEST_F(Reading, AStreamNeedsAnEnding) {
  const Fault reset{Outcome::truncated, "reset"};
  EXPECT_EQ(read({word("a")}).record.outcome, Outcome::truncated);
  EXPECT_EQ(read({word("a"), R"(data: {"choi)"}).record.outcome, Outcome::truncated);
  EXPECT_EQ(read({word("a")}, reset).record.error, "reset");
  EXPECT_EQ(read({word("a"), "data: [DONE]"}).record.outcome, Outcome::ok);
  EXPECT_EQ(read({word("a"), finished()}, reset).record.outcome, Outcome::ok);
}

TEST_F(Reading, CharactersSplitAcrossReadsComeOutWhole) {
  Pieces bytes;
  for (const char byte : "\xEF\xBB\xBF" + word("né") + word("日本🙂") + finished()) bytes.emplace_back(1, byte);
  const Reply reply = read(bytes);
  EXPECT_EQ(reply.record.outcome, Outcome::ok);
  EXPECT_EQ(reply.text, "né日本🙂");
}

TEST_F(Reading, AWholeReplyIsOneChunkHoweverItIsLaidOut) {
  head.headers["content-type"] = "application/json";
  call.cancel_after_chunks = 1;
  const std::string choices = R"("choices":[{"message":{"content":"Hi"}}])";
  for (const Pieces& pieces : {Pieces{"\n", "{" + choices, "}"}, Pieces{"{\r\n", choices, "\r\n}\r\n"},
                               Pieces{"\xEF\xBB\xBF{", choices, "}\n"}}) {
    const Reply reply = read(pieces);
    EXPECT_EQ(reply.record.outcome, Outcome::ok);
    EXPECT_EQ(moments(reply), std::vector<double>{30});
  }
}

TEST_F(Reading, AnEmbeddingIsOutputWithoutTokens) {
  target.api = Api::embeddings;
  const run::Record record = read({R"({"data":[{"embedding":[0.5]}],"usage":{"prompt_tokens":4}})"}).record;
  EXPECT_TRUE(record.outcome == Outcome::ok && record.tokens.prompt == 4 && !record.tokens.output);
  EXPECT_EQ(read({R"({"data":[{"embedding":[]}]})"}).record.outcome, Outcome::empty);
}

TEST_F(Reading, WhatIsNotJsonIsQuoted) {
  EXPECT_EQ(read({word("a"), event("oops")}).record.error, "the reply is not JSON: oops");
  EXPECT_EQ(read({event(std::string(5000, '['))}).record.outcome, Outcome::malformed);
  const Reply page = read({"\n<!DOC", "TYPE html><title>Hello</title>"});
  EXPECT_TRUE(page.hopeless && page.record.error.find("web page") != std::string::npos);
}

TEST_F(Reading, StatusesBecomeOutcomesAndSentences) {
  const auto refusal = [this](int status, const char* body) {
    head.status = status;
    return read({body});
  };
  EXPECT_EQ(refusal(429, "slow down").record.outcome, Outcome::refused);
  EXPECT_EQ(refusal(429, R"({"error":{"message":"busy","code":"queue_full"}})").record.error_code, "queue_full");
  EXPECT_EQ(refusal(429, R"({"error":{"message":"busy","code":429}})").record.error_code, "");
  EXPECT_EQ(refusal(503, "").record.outcome, Outcome::refused);
  EXPECT_EQ(refusal(500, R"({"detail":"it\nbroke"})").record.error, "HTTP 500: it broke");
  EXPECT_FALSE(refusal(400, R"({"error":"too long for the model"})").hopeless);
  EXPECT_EQ(refusal(401, "").record.error, "the server wants a key; give one with --api-key (HTTP 401)");
  target.model = "tiny";
  EXPECT_EQ(refusal(404, R"({"error":{"message":"unknown model"}})").record.error,
            R"(the server has no model "tiny"; it has small, large (HTTP 404: unknown model))");
}

TEST_F(Reading, CancellingStopsAtTheChunk) {
  call.cancel_after_chunks = 2;
  const Reply reply = read({word("a"), word("b") + word("c"), finished()});
  EXPECT_EQ(reply.record.outcome, Outcome::cancelled);
  EXPECT_EQ(reply.text, "ab");
  EXPECT_EQ(reply.record.ended, 20);
}

TEST_F(Reading, APointerFindsTheTextInEventsLinesAndWholeReplies) {
  const std::string a = R"({"out":[{"a/b":"x"}]})";
  customise("/out/0/a~1b", "text/html");
  EXPECT_EQ(moments(read({event(R"({"sources":[]})"), event(a), event(a), event("END")})), (std::vector{20.0, 30.0}));
  EXPECT_EQ(moments(read({a + "\n", a + "\r\n", a})), (std::vector{10.0, 20.0, 30.0}));
  EXPECT_EQ(read({a}).text, "x");
  EXPECT_EQ(read({R"({"out":[{"a/b":0.93}]})"}).record.outcome, Outcome::ok);
  EXPECT_EQ(read({R"({"other":1})"}).record.error, "the reply has nothing at /out/0/a~1b");
}

TEST_F(Reading, WithoutAPointerPlainTextAndAudioAreOutput) {
  customise("", "text/plain");
  EXPECT_EQ(read({"Hello", " there"}).record.chunks.size(), 2U);
  EXPECT_EQ(read({event("Hello"), event(" there")}).text, "Hello there");
  customise("", "audio/wav");
  EXPECT_EQ(read({"RIFF"}).record.tokens.output, std::nullopt);
}

TEST_F(Reading, LlamaCppAndMiserTimings) {
  const std::string llama = R"("timings":{"cache_n":5,"prompt_n":3,"prompt_ms":14,"predicted_n":2,"predicted_ms":20)";
  const run::Record record = stating(llama + "}");
  expect_times(record.server, {}, 14, 20, {});
  EXPECT_TRUE(record.tokens.prompt == 8 && record.tokens.cached == 5 && record.tokens.output == 2);
  expect_times(stating(llama + R"(,"tokenize_ms":1,"queue_ms":2,"total_ms":38})").server, 2, 15, 20, 38);
}

TEST_F(Reading, VllmFirstTokenTimeIsPrefill) {
  expect_times(stating(R"("metrics":{"queue_time_ms":3,"time_to_first_token_ms":40,"generation_time_ms":null})").server,
               3, 40, {}, {});
}

TEST_F(Reading, SglangMoments) {
  const run::Record record =
      stating(R"("meta_info":{"queue_time":0.5,"request_received_ts":100,"forward_entry_time":100.5,)"
              R"("prefill_finished_time":100.75,"request_finished_ts":102,"completion_tokens":6,"cached_tokens":2})");
  expect_times(record.server, 500, 250, 1250, 2000);
  EXPECT_TRUE(record.tokens.output == 6 && record.tokens.cached == 2);
}

TEST_F(Reading, GroqAndCerebrasSeconds) {
  const std::string times = R"({"queue_time":0.5,"prompt_time":0.25,"completion_time":1,"total_time":)";
  expect_times(stating(R"("x_groq":{"usage":)" + times + "1.25}}").server, 500, 250, 1000, 1750);
  expect_times(stating(R"("time_info":)" + times + "2}").server, 500, 250, 1000, 2000);
}

TEST_F(Reading, OllamaNanosecondsAndItsEndMark) {
  customise("/response", "application/x-ndjson");
  const std::string line = "{\"response\":\"a\",\"done\":false}\n";
  const run::Record record =
      read({line, R"({"response":"","done":true,"load_duration":1000000,"prompt_eval_duration":2000000,)"
                  R"("eval_duration":4000000,"total_duration":8000000,"prompt_eval_count":5,"eval_count":3})"})
          .record;
  expect_times(record.server, {}, 2, 4, 8);
  EXPECT_TRUE(record.server.load == 1 && record.tokens.prompt == 5 && record.tokens.output == 3);
  EXPECT_EQ(read({line, line}).record.outcome, Outcome::truncated);
}

TEST_F(Reading, TgiAndOpenAiHeadersCountOnlyForWholeReplies) {
  const Pieces whole = {R"({"choices":[{"text":"a"}]})"};
  head.headers["openai-processing-ms"] = "90";
  expect_times(read(whole).record.server, {}, {}, {}, 90);
  expect_times(read({word("a"), finished()}).record.server, {}, {}, {}, {});
  head.headers = {{"x-queue-time", "4"}, {"x-total-time", "70"}, {"x-generated-tokens", "11"}};
  expect_times(read(whole).record.server, 4, {}, {}, 70);
  EXPECT_EQ(read(whole).record.tokens.output, 11);
}

TEST_F(Reading, ServerTimingGivesStages) {
  head.take_line(R"(Server-Timing: miss, retrieval;desc="a, \"b\";dur=9";dur=53.5)");
  head.take_line(R"(server-timing: rerank ; DUR="7", odd;dur=nan, back;dur=-1)");
  const std::vector<run::Stage> stages = read({word("a"), finished()}).record.server.stages;
  ASSERT_EQ(stages.size(), 2U);
  EXPECT_TRUE(stages[0].name == "retrieval" && stages[0].ms == 53.5 && stages[1].name == "rerank" && stages[1].ms == 7);
}

TEST_F(Reading, AbsurdFiguresAreLeftUnread) {
  const run::Record record = stating(R"("usage":{"completion_tokens":1e30},"timings":{"prompt_ms":-1,"queue_ms":"2"})");
  expect_times(record.server, {}, {}, {}, {});
  EXPECT_TRUE(record.tokens.estimated);
}

TEST_F(Reading, EchoedSecretsAreHidden) {
  target = {
      .url = "http://ann:p%40ss@127.0.0.1:1/v1?sig=a%2Fb-0123456", .key = "sk-0123456789", .headers = {"X-T: t0k"}};
  head.status = 500;
  EXPECT_EQ(read({"key sk-0123456 (t0k) p@ss, Basic YW5uOnBAc3M= a/b-0123456 planned"}).record.error,
            "HTTP 500: key *** (***) ***, Basic *** *** planned");
  const std::string cut = read({std::string(kMaxQuotedBytes - 5, 'x') + "sk-0123456789"}).record.error;
  EXPECT_TRUE(cut.ends_with("x***...")) << cut;
  head = {200, {{"server-timing", "t0k;dur=1"}}};
  const run::Record record = read({word("a"), finished("sk-0123456789")}).record;
  EXPECT_TRUE(record.finish_reason == "***" && record.server.stages.at(0).name == "***");
}

}  // namespace
}  // namespace miser::measure
