#include <gtest/gtest.h>

#include "loop/traces/formats/reading.h"
#include "loop/traces/formats/stored_sketch.h"
#include "loop/traces/test_spans.h"

namespace miser::traces {
namespace {

struct ReadSpan : Span {
  std::string input_text;
  std::string output_text;
};

ReadSpan read_span(const Json& attributes, const Json& more = Json::object(), int kind = 1) {
  ReadSpan read;
  Reading reading = {.sink = [&](SpanRecord&& record) {
    read = {record.linked.span, std::string(record.input_text), std::string(record.output_text)};
  }};
  EXPECT_TRUE(read_json(otlp_lines({{"span", "", 0, 1000, attributes, kind, "app", "t", more}}), reading).ok());
  EXPECT_EQ(reading.spans, 1);
  return read;
}

Json events(std::initializer_list<std::tuple<std::string, double, Json>> all) {
  Json list = Json::array();
  for (const auto& [name, at, attributes] : all) {
    list.push_back(
        {{"name", name}, {"timeUnixNano", test_nanoseconds(at)}, {"attributes", test_attributes(attributes)}});
  }
  return {{"events", list}};
}

TEST(Conventions, CompleteNamesThatManySpansShare) {
  EXPECT_EQ(read_span({{"http.target", "/ask?key=1"}}, {{"name", "POST"}}, 2).name, "POST /ask");
  EXPECT_EQ(read_span({{"http.target", "/ask"}}, {{"name", "POST"}}, 3).name, "POST");
  EXPECT_EQ(read_span({{"haystack.component.name", "ranker"}}, {{"name", "haystack.component.run"}}).name,
            "haystack.component.run ranker");
}

TEST(Conventions, GiveOneModelCallUnderEveryName) {
  const std::vector<ReadSpan> spans = {
      read_span(
          {{"gen_ai.operation.name", "chat"},
           {"gen_ai.request.model", "m"},
           {"gen_ai.response.model", "m-2025"},
           {"gen_ai.usage.input_tokens", 100},
           {"gen_ai.usage.cache_read.input_tokens", 64},
           {"gen_ai.usage.output_tokens", 20},
           {"gen_ai.response.time_to_first_chunk", 0.25},
           {"gen_ai.system_instructions", R"([{"type": "text", "content": "Be brief."}])"},
           {"gen_ai.input.messages", R"([{"role": "user", "parts": [{"type": "text", "content": "Why?"}]}])"},
           {"gen_ai.output.messages", R"([{"role": "assistant", "parts": [{"type": "text", "content": "So."}]}])"}}),
      read_span({{"openinference.span.kind", "LLM"},
                 {"llm.model_name", "m"},
                 {"llm.token_count.prompt", 100},
                 {"llm.token_count.prompt_details.cache_read", 64},
                 {"llm.token_count.completion", 20},
                 {"input.value", R"({"messages": "passed over"})"},
                 {"llm.input_messages.10.message.content", "Why?"},
                 {"llm.input_messages.9.message.role", "system"},
                 {"llm.input_messages.9.message.contents.0.message_content.text", "Be brief."},
                 {"llm.output_messages.0.message.content", "So."}},
                events({{"First Token Stream Event", 250, {}}})),
      read_span({{"llm.request.type", "chat"},
                 {"gen_ai.request.model", "m"},
                 {"gen_ai.usage.prompt_tokens", 36},
                 {"gen_ai.usage.cache_read_input_tokens", 64},
                 {"gen_ai.usage.completion_tokens", 20},
                 {"gen_ai.prompt.0.content", "Be brief."},
                 {"gen_ai.prompt.1.content", "Why?"},
                 {"gen_ai.completion.0.content", "So."}},
                events({{"llm.content.completion.chunk", 250, {}}, {"llm.content.completion.chunk", 300, {}}})),
      read_span({{"ai.operationId", "ai.streamText.doStream"},
                 {"ai.model.id", "m"},
                 {"ai.usage.inputTokens", 100},
                 {"ai.usage.cachedInputTokens", 64},
                 {"ai.usage.outputTokens", 20},
                 {"ai.response.msToFirstChunk", 250.0},
                 {"ai.prompt.messages", R"([{"role": "system", "content": "Be brief."},
                                            {"role": "user", "content": [{"type": "text", "text": "Why?"}]}])"},
                 {"ai.response.text", "So."}}),
      read_span({{"langfuse.observation.type", "generation"},
                 {"langfuse.observation.model.name", "m"},
                 {"langfuse.observation.usage_details", R"({"input": 36, "input_cache_read": 64, "output": 20})"},
                 {"langfuse.observation.completion_start_time", "\"2023-11-14T22:13:20.250Z\""}},
                events({{"gen_ai.system.message", 0, {{"content", "Be brief."}}},
                        {"gen_ai.user.message", 0, {{"content", "Why?"}}},
                        {"gen_ai.choice", 999, {{"message", R"({"role": "assistant", "content": "So."})"}}}}))};
  for (const ReadSpan& span : spans) {
    SCOPED_TRACE(&span - spans.data());
    EXPECT_EQ(span.kind, SpanKind::model);
    EXPECT_EQ(span.call.model, "m");
    EXPECT_EQ(span.call.prompt_tokens, 100);
    EXPECT_EQ(span.call.cached_tokens, 64);
    EXPECT_EQ(span.call.output_tokens, 20);
    EXPECT_EQ(span.call.reasoning_tokens, std::nullopt);
    EXPECT_EQ(span.call.first_token, 250);
    EXPECT_EQ(span.call.streamed, true);
    EXPECT_EQ(span.input_text, "Be brief.\nWhy?");
    EXPECT_EQ(span.output_text, "So.");
    EXPECT_EQ(span.input.digest, sketch_of("Be brief.\nWhy?").digest);
  }
}

TEST(Conventions, NameTheKinds) {
  EXPECT_EQ(read_span({{"openinference.span.kind", "RETRIEVER"}}).kind, SpanKind::retrieval);
  EXPECT_EQ(read_span({{"traceloop.span.kind", "task"}}).kind, SpanKind::chain);
  EXPECT_EQ(read_span({{"ai.operationId", "ai.streamText"}, {"ai.model.id", "m"}}).kind, SpanKind::chain);
  EXPECT_EQ(read_span({{"ai.operationId", "ai.embedMany.doEmbed"}}).kind, SpanKind::embedding);
  EXPECT_EQ(read_span({{"gen_ai.operation.name", "new"}, {"traceloop.span.kind", "tool"}}).kind, SpanKind::tool);
  EXPECT_EQ(read_span({{"db.system", "qdrant"}}).kind, SpanKind::retrieval);
  EXPECT_EQ(read_span({{"http.method", "POST"}}, Json::object(), 3).kind, SpanKind::http);
  EXPECT_EQ(read_span({{"http.method", "POST"}}, Json::object(), 2).kind, SpanKind::other);
  // An agent's span repeats the sum of its calls' tokens.
  const ReadSpan agent = read_span({{"gen_ai.operation.name", "invoke_agent"}, {"gen_ai.usage.input_tokens", 9}});
  EXPECT_EQ(agent.call.prompt_tokens, std::nullopt);
}

TEST(Conventions, TakeTheTimesOfVllmsSpanWithoutCallingItStreamed) {
  const ReadSpan span = read_span({{"gen_ai.latency.time_in_queue", 0.5},
                                   {"gen_ai.latency.time_in_model_prefill", 0.125},
                                   {"gen_ai.latency.time_to_first_token", 0.625}},
                                  Json::object(), 2);
  EXPECT_EQ(span.kind, SpanKind::model);
  EXPECT_EQ(std::tie(span.call.queue, span.call.prefill, span.call.first_token), std::tuple(500, 125, 625));
  EXPECT_EQ(span.call.streamed, std::nullopt);
}

TEST(Conventions, LeaveOutWhatCannotBeTrue) {
  const ReadSpan span = read_span({{"gen_ai.operation.name", "chat"},
                                   {"gen_ai.usage.input_tokens", 0},
                                   {"gen_ai.usage.output_tokens", 0},
                                   {"gen_ai.response.time_to_first_chunk", 250},
                                   {"llm.invocation_parameters", R"({"stream": false, "_type": "openai-chat"})"},
                                   {"input.value", "__REDACTED__"},
                                   {"gen_ai.tool.definitions", "a tool"}});
  EXPECT_FALSE(span.call.prompt_tokens || span.call.output_tokens || span.call.first_token || span.call.streamed);
  EXPECT_EQ(span.input.bytes, 0u);
  EXPECT_EQ(read_span({{"llm.invocation_parameters", R"({"stream": false})"}}).call.streamed, false);
}

TEST(Conventions, DoNotTrustWhatIsLeftAfterTheSdksLimits) {
  const Json call = {{"openinference.span.kind", "LLM"},
                     {"llm.input_messages.70.message.content", "the end"},
                     {"input.value", "all of it"}};
  Json more = events({{"gen_ai.content.completion.chunk", 700, {}}});
  EXPECT_EQ(read_span(call, more).call.first_token, 700);
  more.update({{"droppedEventsCount", 200}, {"droppedAttributesCount", 20}});
  const ReadSpan span = read_span(call, more);
  EXPECT_EQ(span.call.first_token, std::nullopt);
  EXPECT_EQ(span.call.streamed, true);
  EXPECT_EQ(span.input_text, "all of it");
}

TEST(Texts, UnwrapLangchainsToolMessage) {
  const char* message = R"({"type": "tool", "data": {"content": "Sunny.", "name": "weather", "tool_call_id": "c1"}})";
  EXPECT_EQ(read_span({{"output.value", message}}).output_text, "Sunny.");
}

TEST(Conventions, FindFailuresAndTheirStatus) {
  EXPECT_TRUE(read_span({{"http.response.status_code", 404}}, Json::object(), 3).failed);
  EXPECT_FALSE(read_span({{"http.response.status_code", 404}}, Json::object(), 2).failed);
  EXPECT_EQ(read_span({{"error.type", "503"}}).http_status, 503);
  Json limited = events({{"exception", 5, {{"exception.type", "openai.RateLimitError"}}}});
  EXPECT_FALSE(read_span({}, limited).failed);
  limited["status"] = {{"code", 2}};
  EXPECT_EQ(read_span({}, limited).http_status, 429);
}

TEST(Texts, PutToolsFirstAndLeaveOutTheIdsOfCalls) {
  const ReadSpan span =
      read_span({{"openinference.span.kind", "LLM"},
                 {"input.value", R"({"model": "m", "messages": [{"role": "user", "content": "Hi"}, {"role": "assistant",
          "tool_calls": [{"id": "c1", "type": "function", "function": {"arguments": "{\"id\": 7}", "name": "find"}}]},
          {"role": "tool", "tool_call_id": "c1", "content": "seven"}], "tools": [{"name": "find"}]})"},
                 {"output.value",
                  R"({"id": "r", "choices": [{"finish_reason": "stop", "message": {"role": "a", "content": "7"}}]})"}});
  EXPECT_EQ(span.input_text, "name: find\nHi\nfind\nid: 7\nseven");
  EXPECT_EQ(span.output_text, "7");
}

TEST(Texts, KeepAllOfAToolsArguments) {
  const Json arguments = {
      {"kvlistValue", {{"values", test_attributes({{"role", "admin"}, {"text", "Hi"}, {"id", 7}})}}}};
  const ReadSpan span =
      read_span({{"gen_ai.operation.name", "execute_tool"}, {"gen_ai.tool.call.arguments", arguments}});
  EXPECT_EQ(span.input_text, "role: admin\ntext: Hi\nid: 7");
}

TEST(Texts, TakeDocumentsWithoutTheirScores) {
  const ReadSpan span = read_span({{"openinference.span.kind", "RETRIEVER"},
                                   {"input.value", "[not JSON]"},
                                   {"retrieval.documents.1.document.content", "Two."},
                                   {"retrieval.documents.0.document.id", "d0"},
                                   {"retrieval.documents.0.document.content", "One."}});
  EXPECT_EQ(span.input_text, "[not JSON]");
  EXPECT_EQ(span.output_text, "One.\nTwo.");
}

TEST(StoredSketch, ComparesAsTheTextWould) {
  const std::string part = "the keeper lit the lamp at dusk and wound the clock", whole = "Once " + part + " again.";
  const std::optional<TextSketch> read = parse_sketch(sketch_text(sketch_of(whole)));
  ASSERT_TRUE(read);
  EXPECT_EQ(sketch_text(*read), sketch_text(sketch_of(whole)));
  EXPECT_EQ(share_found(sketch_of(part), *read), 1);
  TextSketch cut = *read;
  cut.hashes.resize(cut.prefix_count + cut.sample_count);
  EXPECT_FALSE(parse_sketch(sketch_text(cut)));
}

}  // namespace
}  // namespace miser::traces
