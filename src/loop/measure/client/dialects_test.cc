// Replies of Messages, Responses and Ollama, and of applications' own routes.

#include <gtest/gtest.h>

#include "loop/measure/client/test_reading.h"

namespace miser::measure {
namespace {

using namespace test_reading;
using namespace std::string_literals;
using run::Outcome;
using Moments = std::vector<double>;

std::string named(std::string_view type, std::string_view data) {
  return fmt::format("event: {}\n{}", type, event(data));
}
std::string typed(std::string_view type, std::string_view members = "") {
  return named(type, fmt::format(R"({{"type":"{}"{}{}}})", type, members.empty() ? "" : ",", members));
}

const Pieces kMessagesStream = {
    typed("message_start",
          R"("message":{"role":"assistant","content":[],"usage":{"input_tokens":5,"cache_read_input_tokens":80,)"
          R"("cache_creation_input_tokens":15,"output_tokens":1}})"),
    typed("content_block_start", R"("index":0,"content_block":{"type":"thinking","thinking":"","signature":""})"),
    typed("content_block_delta", R"("index":0,"delta":{"type":"thinking_delta","thinking":"hm"})"),
    typed("content_block_delta", R"("index":0,"delta":{"type":"signature_delta","signature":"abc"})") + typed("ping"),
    typed("content_block_delta", R"("index":1,"delta":{"type":"text_delta","text":"Hi"})"),
    typed("message_delta", R"("delta":{"stop_reason":"max_tokens"},"usage":{"output_tokens":30,)"
                           R"("output_tokens_details":{"thinking_tokens":20}})") +
        typed("message_stop")};

const Pieces kResponsesStream = {
    typed("response.created", R"("response":{"status":"in_progress","error":null,"output":[],"usage":null})"),
    typed("response.output_item.added", R"("output_index":0,"item":{"type":"reasoning","summary":[]})"),
    typed("response.reasoning_summary_text.delta", R"("output_index":0,"delta":"hm")"),
    typed("response.output_item.added", R"("output_index":1,"item":{"type":"message","content":[]})"),
    typed("response.output_text.delta", R"("output_index":1,"delta":"Hi")"),
    typed("response.output_text.done", R"("output_index":1,"text":"Hi")") +
        typed("response.output_item.done", R"("output_index":1,"item":{"type":"message","content":[{"text":"Hi"}]})") +
        typed(
            "response.incomplete",
            R"("response":{"incomplete_details":{"reason":"max_output_tokens"},)"
            R"("output":[{"type":"message","content":[{"text":"Hi"}]}],"usage":{"input_tokens":100,"output_tokens":30,)"
            R"("input_tokens_details":{"cached_tokens":80},"output_tokens_details":{"reasoning_tokens":20}}})")};

const Pieces kOllamaStream = {
    R"({"message":{"role":"assistant","content":""},"done":false})"s + "\n",
    "\n",
    R"({"message":{"content":"","thinking":"hm"},"done":false})"s + "\n",
    "\n",
    R"({"message":{"content":"Hi"},"done":false})"s + "\n",
    R"({"message":{"content":""},"done":true,"done_reason":"length","prompt_eval_count":100,"eval_count":30})"};

struct Spoken {
  Api api;
  const Pieces& stream;
  std::string pointer;
  std::vector<std::string> errors;
};

const Spoken kDialects[] = {
    {Api::messages,
     kMessagesStream,
     "/delta/text",
     {typed("error", R"("error":{"type":"api_error","message":"oom"})")}},
    {Api::responses,
     kResponsesStream,
     "/delta",
     {typed("response.failed", R"("response":{"error":{"code":"server_error","message":"oom"}})"),
      event(R"({"type":"error","code":null,"message":"oom"})")}},
    {Api::ollama, kOllamaStream, "/message/content", {"{\"error\":\"oom\"}\n"}}};

class Dialects : public Reading {
 protected:
  // As that API, and as an application's route that passes it on, with and without a pointer.
  void for_each_reading(const std::function<void(const Spoken&)>& check) {
    for (const Spoken& dialect : kDialects) {
      for (int way = 0; way < 3; ++way) {
        SCOPED_TRACE(fmt::format("{}, way {}", name_of(dialect.api), way));
        customise(way == 2 ? dialect.pointer : "",
                  dialect.api == Api::ollama ? "application/x-ndjson" : "text/event-stream");
        if (way == 0) target.api = dialect.api;
        check(dialect);
      }
    }
  }

  // The moment of the answer, after checking its text and that nothing but reasoning came before.
  double answered(const Pieces& pieces, size_t reasoning_chunks = 0) const {
    const Reply reply = read(pieces);
    EXPECT_EQ(reply.record.outcome, Outcome::ok) << reply.record.error;
    EXPECT_EQ(reply.text, "Hi");
    EXPECT_EQ(reply.record.chunks.size(), reasoning_chunks + 1);
    return reply.record.first_answer.value_or(-1);
  }
};

TEST_F(Dialects, OnlyReasoningAndTextAreTokens) {
  for_each_reading([&](const Spoken& dialect) {
    const Reply reply = read(dialect.stream);
    const run::Tokens& tokens = reply.record.tokens;
    EXPECT_EQ(moments(reply), (Moments{30, 50}));
    EXPECT_EQ(answered(dialect.stream, 1), 50);
    EXPECT_EQ(reply.record.finish_reason, "length");
    EXPECT_TRUE(tokens.prompt == 100 && tokens.output == 30 && !tokens.estimated);
    EXPECT_TRUE(dialect.api == Api::ollama || (tokens.cached == 80 && tokens.reasoning == 20));
  });
}

TEST_F(Dialects, AStreamThatFailsOrStopsIsAnError) {
  for_each_reading([&](const Spoken& dialect) {
    const Pieces start(dialect.stream.begin(), dialect.stream.end() - 1);
    EXPECT_EQ(read(start).record.outcome, Outcome::truncated);
    for (const std::string& error : dialect.errors) {
      Pieces pieces = start;
      pieces.push_back(error);
      EXPECT_EQ(read(pieces).record.outcome, Outcome::stream);
      EXPECT_EQ(read(pieces).record.error, "the server reported an error: oom");
    }
  });
  target = {.url = target.url, .api = Api::ollama};
  EXPECT_EQ(read({kOllamaStream[4]}).record.outcome, Outcome::truncated);
}

TEST_F(Dialects, AnOverloadBeforeAnyOutputIsARefusal) {
  target.api = Api::messages;
  EXPECT_EQ(read({kMessagesStream[0], typed("error", R"("error":{"type":"overloaded_error"})")}).record.outcome,
            Outcome::refused);
  target.api = Api::responses;
  const run::Record record =
      read({kResponsesStream[0], typed("response.failed", R"("response":{"error":{"code":"rate_limit_exceeded"}})")})
          .record;
  EXPECT_TRUE(record.outcome == Outcome::refused && record.error_code == "rate_limit_exceeded");
  EXPECT_EQ(read({kResponsesStream[4], typed("response.failed")}).record.outcome, Outcome::stream);
}

TEST_F(Dialects, ACallIsAnAnswerUnlessTheProviderRunsIt) {
  target.api = Api::messages;
  const auto block = [](const char* type) {
    return typed("content_block_start",
                 fmt::format(R"("index":0,"content_block":{{"type":"{}","name":"f","input":{{}}}})", type)) +
           typed("content_block_delta", R"("index":0,"delta":{"type":"input_json_delta","partial_json":"{}"})");
  };
  EXPECT_EQ(read({block("tool_use"), kMessagesStream[5]}).record.first_answer, 10);
  EXPECT_EQ(answered({block("server_tool_use"), kMessagesStream[4], kMessagesStream[5]}), 20);
  target.api = Api::responses;
  const auto item = [](const char* type) {
    return typed("response.output_item.added",
                 fmt::format(R"("output_index":0,"item":{{"type":"{}","name":"f"}})", type));
  };
  const run::Record record = read({item("function_call"), typed("response.completed")}).record;
  EXPECT_TRUE(record.first_answer == 10 && record.finish_reason == "tool_calls");
  EXPECT_EQ(answered({item("web_search_call"), kResponsesStream[4], kResponsesStream[5]}), 20);
}

TEST_F(Dialects, AResponseWithoutDeltasCountsOnce) {
  target.api = Api::responses;
  EXPECT_EQ(answered({kResponsesStream[0], kResponsesStream[5]}), 20);
}

TEST_F(Dialects, CommentaryIsNotTheAnswer) {
  target.api = Api::responses;
  const auto message = [](int index, const char* phase, const char* text) {
    return typed("response.output_item.added",
                 fmt::format(R"("output_index":{},"item":{{"type":"message","phase":"{}"}})", index, phase)) +
           typed("response.output_text.delta", fmt::format(R"("output_index":{},"delta":"{}")", index, text));
  };
  EXPECT_EQ(answered({message(0, "commentary", "Looking."), message(1, "final_answer", "Hi"), kResponsesStream[5]}, 1),
            20);
}

TEST_F(Dialects, AnEndMarkDoesNotMakeAFailedReplyWhole) {
  target.api = Api::responses;
  EXPECT_EQ(
      read({kResponsesStream[4], typed("response.completed", R"("response":{"status":"failed"})")}).record.outcome,
      Outcome::stream);
  EXPECT_EQ(read({kResponsesStream[4], event("[DONE]")}).record.outcome, Outcome::truncated);
  target.api = Api::messages;
  EXPECT_EQ(read({kMessagesStream[4], typed("message_stop")}).record.outcome, Outcome::truncated);
}

TEST_F(Dialects, ReasoningInTheTextIsToldByAnyOfItsTags) {
  for (const auto& [opening, closing] :
       {std::pair("<thinking>", "</thinking>"), std::pair("[THINK]", "[/THINK]"),
        std::pair("<|channel|>analysis", "<|channel|>final<|message|>"), std::pair("<reasoning>", "</reasoning>"),
        std::pair("<thought>", "</thought>"), std::pair("<|channel>thought", "<channel|>"),
        std::pair("<seed:think>", "</seed:think>"), std::pair("◁think▷", "◁/think▷"),
        std::pair("<think>a</think> <think>b", "</think>"), std::pair("The template opened it.", "</think>")})
    EXPECT_EQ(answered({word(opening), word(closing), word("Hi"), finished()}, 2), 30) << opening;
  EXPECT_EQ(read({word("Write <think>"), word("</think> tags"), finished()}).record.first_answer, 10);
  EXPECT_EQ(read({word(" "), word("Hi"), finished()}).record.first_answer, 20);
  customise("", "text/plain");
  EXPECT_EQ(moments(read({"<think>", "hm</think>", "Hi"})), (Moments{10, 20, 30}));
  EXPECT_EQ(answered({"<think>", "hm</think>", "Hi"}, 2), 30);
}

TEST_F(Dialects, WhatAnApplicationSendsAheadIsNoToken) {
  customise("", "text/event-stream");
  for (const std::string& ahead :
       {named("sources", R"([{"text":"a passage"}])"), named("metadata", R"({"run_id":"1"})"),
        named("status", "Searching"), event(R"({"sources":[{"text":"a"}]})"),
        event(R"({"type":"status","content":"Searching"})"), event(R"({"status":"searching","message":"One moment"})"),
        event(R"({"input":"the question"})"), event("[1]"), event(R"({"role":"assistant","content":""})"),
        delta(R"("role":"assistant")"), typed("message_start"), typed("tool_result", R"("error":"it will try again")"),
        event(R"({"event":"on_prompt_end","data":{"output":"the prompt"}})")}) {
    for (const std::string& answer :
         {event("Hi"), event(R"("Hi")"), event(R"({"token":"Hi"})"), named("token", R"({"data":"Hi"})"), word("Hi"),
          event(R"({"event":"on_chat_model_stream","data":{"chunk":{"content":"Hi"}}})"),
          named("messages", R"([{"content":"Hi"},{}])"),
          event(R"({"candidates":[{"content":{"parts":[{"text":"Hi"}]}}]})")})
      EXPECT_EQ(answered({ahead, answer, named("done", R"({"answer":"Hi"})")}), 20) << ahead << answer;
  }
}

TEST_F(Dialects, AnAnswerMayHaveAnUnknownShapeOrComeOnlyAtTheEnd) {
  customise("", "text/event-stream");
  const std::string sources = event(R"({"sources":["a"]})");
  EXPECT_EQ(moments(read({sources, event(R"({"t":"a"})"), event(R"({"t":"b"})"), named("end", "{}")})),
            (Moments{20, 30}));
  EXPECT_EQ(answered({sources, typed("done", R"("answer":"Hi")")}), 20);
  EXPECT_EQ(moments(read({event(R"({"t":"a"})"), event("[END]")})), Moments{10});
  EXPECT_EQ(read({event("a"), event("[ERROR] oom")}).record.outcome, Outcome::stream);
  EXPECT_EQ(read({event("4"), event(" 2.50")}).text, "4 2.50");
  const run::Record record = read({sources, named("done", "done")}).record;
  EXPECT_TRUE(record.outcome == Outcome::empty && record.chunks.empty());
  customise("", "application/json");
  EXPECT_EQ(read({R"({"spam":true,"reasoning":"It sells pills."})"}).record.first_answer, 10);
  EXPECT_EQ(read({R"({"documents":["a search's whole reply"]})"}).record.outcome, Outcome::ok);
}

TEST_F(Dialects, APointerDoesNotMakeATokenOfWhatComesAhead) {
  customise("/data", "text/event-stream");
  const std::string token = typed("token", R"("data":"Hi")");
  EXPECT_EQ(answered({typed("sources", R"("data":["a"])"), typed("status", R"("data":"wait")"), token}), 30);
  EXPECT_EQ(answered({event(R"({"data":["a"]})"), typed("thinking", R"("data":"hm")"), token}, 1), 30);
  customise("/choices/0/delta", "text/event-stream");
  EXPECT_EQ(answered({delta(R"("role":"assistant")"), word("Hi")}), 20);
  customise("/sources", "text/event-stream");
  EXPECT_EQ(moments(read({typed("sources", R"("sources":["a"])"), token})), Moments{10});
}

TEST_F(Dialects, VercelsStreams) {
  const auto part = [](std::string_view members) { return event(fmt::format("{{{}}}", members)); };
  const Pieces start = {part(R"("type":"start")") + part(R"("type":"data-weather","data":"sunny")"),
                        part(R"("type":"reasoning-delta","id":"0","delta":"hm")"),
                        part(R"("type":"text-start","id":"1")"), part(R"("type":"text-delta","id":"1","delta":"Hi")")};
  const auto then = [](Pieces pieces, std::string last) {
    pieces.push_back(std::move(last));
    return pieces;
  };
  for (const char* pointer : {"", "/delta"}) {
    customise(pointer, "text/event-stream");
    EXPECT_EQ(answered(then(start, part(R"("type":"finish")") + event("[DONE]")), 1), 40);
    EXPECT_EQ(read(then(start, part(R"("type":"error","errorText":"oom")"))).record.error,
              "the server reported an error: oom");
    for (const std::string& end : {part(R"("type":"abort")"), part(R"("type":"finish","finishReason":"error")"),
                                   named("error", "oom"), named("run_failed", "oom"), part(R"("status":"failed")")})
      EXPECT_EQ(read(then(start, end)).record.outcome, Outcome::stream) << end;
  }
  customise("", "text/plain; charset=utf-8");
  const Pieces lines = {"f:{\"messageId\":\"1\"}\nh:{\"url\":\"u\"}\n", "g:\"hm\"\n", "0:\"H", "i\"\n"};
  const Pieces whole = then(lines, R"(d:{"finishReason":"stop","usage":{"promptTokens":7,"completionTokens":3}})");
  EXPECT_EQ(answered(whole, 1), 40);
  EXPECT_EQ(read(whole).record.tokens.output, 3);
  EXPECT_EQ(read(then(lines, "3:\"oom\"\n")).record.error, "the server reported an error: oom");
}

TEST_F(Dialects, PlainTextMayBeginWithJson) {
  customise("", "text/plain");
  EXPECT_EQ(answered({"{\"sources\":[\"}\"]}\n", "Hi"}), 20);
  EXPECT_EQ(answered({R"({"sources":[]})", R"({"token":"Hi"})"}), 20);
  EXPECT_EQ(read({"{\"token\":\"a\"}\n", "{\"error\":\"oom\"}\n"}).record.outcome, Outcome::stream);
  EXPECT_EQ(read({R"({"error":"oom"})"}).record.outcome, Outcome::stream);
  for (const Pieces& text :
       {Pieces{"{\"city\":", "\"Oslo\"}"}, Pieces{"a", ": first"}, Pieces{"d", "og"}, Pieces{"{x}", "y"}}) {
    EXPECT_EQ(moments(read(text)), (Moments{10, 20})) << text[0];
    EXPECT_EQ(read(text).text, text[0] + text[1]);
  }
}

TEST_F(Dialects, AnAudioHeaderIsNoSound) {
  const auto page = [](char position, const std::string& packet) {
    return "OggS\0\0"s + position + std::string(19, '\0') + '\1' + static_cast<char>(packet.size()) + packet;
  };
  const std::string wav =
      "RIFF\xFF\xFF\xFF\xFFWAVEfmt \x10\0\0\0"s + std::string(16, '\1') + "LIST\3\0\0\0abc\0data\xFF\xFF\xFF\xFF"s;
  for (const auto& [header, sound] : std::vector<std::pair<std::string, std::string>>{
           {wav, "\1\2"},
           {"ID3\4\0\0\0\0\1\0"s + std::string(128, 'x'), "\xFF\xFB"},
           {"fLaC\0\0\0\2ab\x81\0\0\1c"s, "\xFF\xF8"},
           {page(0, "OpusHead") + page(0, "OpusTags"), page(9, "sound")}}) {
    for (const char* type : {"audio/any", ""}) {
      customise("", type);
      EXPECT_EQ(moments(read({header.substr(0, 2), header.substr(2), sound, sound})), (Moments{30, 40})) << header;
      EXPECT_EQ(moments(read({header + sound})), Moments{10});
      EXPECT_EQ(read({header}).record.outcome, Outcome::empty);
    }
  }
  customise("", "audio/pcm");
  EXPECT_EQ(moments(read({"R", "aw"})), (Moments{10, 20}));
}

TEST_F(Dialects, ARefusalKeepsItsWaitAndTheLimitThatRanOut) {
  const auto refusal = [this](const std::vector<std::string>& lines, int status = 429) {
    head = {status};
    for (const std::string& line : lines) head.take_line(line);
    const run::Record record = read({"no"}).record;
    EXPECT_EQ(record.outcome, Outcome::refused);
    return fmt::format("{} {}", record.retry_after.value_or(-1), record.rate_limit);
  };
  EXPECT_EQ(refusal({}), "-1 ");
  EXPECT_EQ(refusal({"Retry-After: 2", "x-ratelimit-limit-requests: 60", "x-ratelimit-remaining-requests: 59",
                     "x-ratelimit-limit-tokens: 30000", "x-ratelimit-remaining-tokens: 120"}),
            "2000 30000 tokens");
  EXPECT_EQ(refusal({"retry-after: 1", "retry-after-ms: 250", "anthropic-ratelimit-requests-limit: 50",
                     "anthropic-ratelimit-requests-remaining: 0", "anthropic-ratelimit-input-tokens-limit: 9"}),
            "250 50 requests a minute");
  EXPECT_EQ(refusal({"retry-after: soon", "x-ratelimit-limit-requests-day: 14400"}), "-1 14400 requests a day");
  EXPECT_EQ(refusal({"Retry-After: Sat, 02 Jan 2027 10:00:30 GMT", "Date: Sat, 02 Jan 2027 10:00:00 GMT",
                     "X-RateLimit-Limit: 5"},
                    529),
            "30000 ");
}

}  // namespace
}  // namespace miser::measure
