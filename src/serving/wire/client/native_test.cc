#include "serving/wire/client/native.h"

#include <gtest/gtest.h>

namespace miser::wire {
namespace {

// Objects compare whatever their members' order.
nlohmann::json unordered(const Json& value) { return nlohmann::json::parse(base::to_text(value)); }
nlohmann::json unordered(const char* text) { return nlohmann::json::parse(text); }

Json agent_chat() {
  return *base::parse_json(R"({"model": "m", "max_tokens": 5, "stream": true, "stream_options": {"include_usage": true},
    "temperature": 0, "seed": 3, "stop": "x", "own_field": 1, "reasoning_effort": "low", "parallel_tool_calls": false,
    "tool_choice": {"type": "function", "function": {"name": "f"}},
    "tools": [{"type": "function", "function": {"name": "f", "description": "d"}}],
    "response_format": {"type": "json_schema", "json_schema": {"name": "n", "schema": {"type": "object"}}},
    "messages": [{"role": "system", "content": "s"},
      {"role": "user", "content": [{"type": "text", "text": "u"},
                                   {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}]},
      {"role": "assistant", "content": "", "tool_calls": [{"id": "1", "function": {"name": "f", "arguments": "{\"a\":1}"}},
                                                          {"id": "2", "function": {"name": "f", "arguments": "{}"}}]},
      {"role": "tool", "tool_call_id": "1", "content": "r"},
      {"role": "tool", "tool_call_id": "2", "content": [{"type": "text", "text": "t"}]}]})");
}

TEST(NativeBody, OfMessages) {
  const NativeBody native = *messages_body(agent_chat(), {});
  EXPECT_EQ(unordered(native.body), unordered(R"({"model": "m", "max_tokens": 5, "stream": true, "temperature": 0,
    "stop_sequences": ["x"], "own_field": 1, "system": "s", "thinking": {"type": "adaptive"},
    "output_config": {"effort": "low", "format": {"type": "json_schema", "schema": {"type": "object"}}},
    "tool_choice": {"type": "tool", "name": "f", "disable_parallel_tool_use": true},
    "tools": [{"name": "f", "description": "d", "input_schema": {"type": "object"}}],
    "messages": [{"role": "user", "content": [{"type": "text", "text": "u"},
        {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}]},
      {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "f", "input": {"a": 1}},
                                        {"type": "tool_use", "id": "2", "name": "f", "input": {}}]},
      {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": "r"},
                                   {"type": "tool_result", "tool_use_id": "2", "content": "t"}]}]})"));
  EXPECT_EQ(native.warnings, std::vector<std::string>{"the Messages API has no seed"});
}

TEST(NativeBody, OfResponses) {
  const NativeBody native = *responses_body(agent_chat(), {});
  EXPECT_EQ(unordered(native.body), unordered(R"({"model": "m", "max_output_tokens": 5, "stream": true, "store": false,
    "temperature": 0, "own_field": 1, "reasoning": {"effort": "low"}, "parallel_tool_calls": false,
    "text": {"format": {"type": "json_schema", "name": "n", "schema": {"type": "object"}}},
    "tool_choice": {"type": "function", "name": "f"},
    "tools": [{"type": "function", "name": "f", "description": "d", "parameters": null, "strict": false}],
    "input": [{"type": "message", "role": "system", "content": "s"},
      {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "u"},
        {"type": "input_image", "image_url": "data:image/png;base64,AAAA", "detail": "auto"}]},
      {"type": "function_call", "call_id": "1", "name": "f", "arguments": "{\"a\":1}"},
      {"type": "function_call", "call_id": "2", "name": "f", "arguments": "{}"},
      {"type": "function_call_output", "call_id": "1", "output": "r"},
      {"type": "function_call_output", "call_id": "2", "output": "t"}]})"));
  EXPECT_EQ(native.warnings.size(), 2U);
  EXPECT_EQ(responses_body(agent_chat(), {&provider_named("openai")})->body["max_output_tokens"], 16);
}

TEST(NativeBody, AThinkingBudgetFitsAnthropicsBounds) {
  const auto sent = [](const char* members, const char* provider = "anthropic") {
    const NativeBody native = *messages_body(*base::parse_json(members), {&provider_named(provider)});
    return fmt::format("{} {} {}", native.body["max_tokens"].dump(), native.body["thinking"].value("budget_tokens", 0),
                       native.warnings.size());
  };
  EXPECT_EQ(sent(R"({"thinking_token_budget": 8000})"), "12096 8000 1");
  EXPECT_EQ(sent(R"({"thinking_token_budget": 8000, "max_tokens": 9000})"), "9000 8000 0");
  EXPECT_EQ(sent(R"({"thinking_token_budget": 8000, "max_tokens": 2000})"), "2000 1999 1");
  EXPECT_EQ(sent(R"({"thinking_token_budget": 5, "max_tokens": 2000})"), "2000 1024 1");
  EXPECT_EQ(sent(R"({"thinking_token_budget": 5, "max_tokens": 20})"), "20 0 1");
  EXPECT_EQ(sent(R"({"thinking_token_budget": 5, "max_tokens": 20})", "miser"), "20 5 0");
}

TEST(NativeBody, AChatsCacheMarksReachMessages) {
  const Json chat = *base::parse_json(R"({"max_tokens": 5, "cache_control": 1,
    "tools": [{"function": {"name": "f"}, "cache_control": 2}],
    "messages": [{"role": "system", "content": [{"type": "text", "text": "s", "cache_control": 3}]},
      {"role": "user", "content": "u", "cache_control": 4},
      {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "f"}, "cache_control": 5}]},
      {"role": "tool", "tool_call_id": "1", "content": [{"type": "text", "text": "r", "cache_control": 6}]}]})");
  const Json body = messages_body(chat, {})->body;
  int mark = 0;
  for (const std::string place :
       {"", "/tools/0", "/system/0", "/messages/0/content/0", "/messages/1/content/0", "/messages/2/content/0"})
    EXPECT_EQ(body.value(Json::json_pointer(place + "/cache_control"), 0), ++mark) << place;
  EXPECT_EQ(responses_body(chat, {})->warnings.at(0), "the Responses API has no cache_control");
}

TEST(NativeBody, WhatWouldChangeTheQuestionIsRefused) {
  for (const char* members : {R"({"n": 2})", R"({"tools": [{"type": "custom"}]})",
                              R"({"messages": [{"role": "user", "content": [{"type": "input_audio"}]}]})"}) {
    const Json chat = *base::parse_json(members);
    EXPECT_EQ(messages_body(chat, {}).error().code, "unsupported_parameter") << members;
    EXPECT_EQ(responses_body(chat, {}).error().code, "unsupported_parameter") << members;
  }
}

TEST(NativeBody, OnlyMiserKeepsItsSaltThroughAnotherApi) {
  for (const auto api : {ChunkReader::Format::messages, ChunkReader::Format::responses}) {
    EXPECT_EQ(provider_through(api, provider_named("miser")).separation, Separation::cache_salt);
    EXPECT_EQ(provider_through(api, provider_named("vllm")).separation, Separation::none);
  }
}

}  // namespace
}  // namespace miser::wire
