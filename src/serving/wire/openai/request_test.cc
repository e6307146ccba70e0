#include "serving/wire/openai/request.h"

#include <gtest/gtest.h>

#include "serving/wire/llama_server/text_calls.h"

namespace miser::wire {
namespace {

// Of two equal keys the last wins, so `fields` can replace the defaults.
Result<GenerationCall> chat(const std::string& fields) {
  return parse_generation(Endpoint::chat, R"({"messages":[{"role":"user","content":"Hi"}],)" + fields + "}", {});
}

Result<GenerationCall> completion(const std::string& fields) {
  return parse_generation(Endpoint::completions, R"({"prompt":"Once",)" + fields + "}", {});
}

api::Request only(const Result<GenerationCall>& call) {
  if (!call.ok()) throw std::runtime_error(call.error().message);
  EXPECT_EQ(call->requests.size(), 1U);
  return call->requests.front();
}

api::Chat conversation(const std::string& fields) { return std::get<api::Chat>(only(chat(fields)).prompt); }

struct Refusal {
  std::string fields;
  std::string path;
  std::string shown;  // part of the message
};

void expect_refusals(Result<GenerationCall> (*parse)(const std::string&), const std::vector<Refusal>& cases,
                     const std::string& code = "") {
  for (const auto& [fields, path, shown] : cases) {
    const auto call = parse(fields);
    ASSERT_FALSE(call.ok()) << fields;
    EXPECT_EQ(call.error().field, path);
    EXPECT_EQ(call.error().code, code) << fields;
    EXPECT_TRUE(call.error().message.starts_with(path)) << call.error().message;
    EXPECT_NE(call.error().message.find(shown), std::string::npos) << call.error().message;
  }
}

TEST(OpenAiRequest, ReadsEveryOption) {
  const auto call = chat(R"("model":"m","temperature":0.5,"top_k":40.0,"top_p":0.25,"min_p":0.125,"n":3,
      "repetition_penalty":1.5,"presence_penalty":-1,"frequency_penalty":2,"seed":-9223372036854775808,
      "logit_bias":{"7":-100,"0":1.5},"stop":["a","b"],"ignore_eos":true,"logprobs":true,"top_logprobs":4,
      "max_completion_tokens":5,"max_tokens":50,"stream":true,"stream_options":{"include_usage":true})");
  const api::Request request = only(call);
  const api::SamplingOptions& sampling = request.sampling;
  EXPECT_EQ(call->model, "m");
  EXPECT_TRUE(sampling.temperature == 0.5F && sampling.top_k == 40 && sampling.top_p == 0.25F);
  EXPECT_TRUE(sampling.min_p == 0.125F && sampling.repetition_penalty == 1.5F);
  EXPECT_TRUE(sampling.presence_penalty == -1.0F && sampling.frequency_penalty == 2.0F);
  EXPECT_EQ(sampling.seed, INT64_MIN);
  ASSERT_EQ(sampling.logit_bias.size(), 2U);
  EXPECT_TRUE(sampling.logit_bias[0].token == 7 && sampling.logit_bias[0].bias == -100);
  EXPECT_EQ(request.stop, (std::vector<std::string>{"a", "b"}));
  EXPECT_TRUE(request.choices == 3 && request.max_tokens == 5 && request.top_logprobs == 4 && request.ignore_eos);
  EXPECT_TRUE(call->form.choices == 3 && call->form.stream && call->form.include_usage && call->form.logprobs);
  EXPECT_TRUE(request.unknown.empty());
  EXPECT_EQ(only(chat(R"("top_k":-1)")).sampling.top_k, 0);
  EXPECT_EQ(only(chat(R"("stop":"x")")).stop, std::vector<std::string>{"x"});
  EXPECT_EQ(only(chat(R"("logprobs":true)")).top_logprobs, 0);
}

TEST(OpenAiRequest, NullMeansAbsent) {
  std::string fields = R"("never_heard_of":null)";
  for (const char* key : {"model",
                          "temperature",
                          "seed",
                          "n",
                          "stop",
                          "max_tokens",
                          "logit_bias",
                          "logprobs",
                          "stream",
                          "stream_options",
                          "tools",
                          "tool_choice",
                          "functions",
                          "response_format",
                          "audio",
                          "store",
                          "service_tier",
                          "deadline_ms",
                          "prediction",
                          "metadata",
                          "chat_template_kwargs"}) {
    fields += fmt::format(R"(,"{}":null)", key);
  }
  const api::Request request = only(chat(fields));
  EXPECT_FALSE(request.sampling.temperature || request.sampling.seed || request.max_tokens || request.top_logprobs);
  EXPECT_TRUE(request.unknown.empty() && request.stop.empty());
  EXPECT_TRUE(std::get<api::Chat>(request.prompt).tools.is_null());
}

TEST(OpenAiRequest, ReadsUrgencyAndReuse) {
  const auto call = chat(R"("service_tier":"flex","deadline_ms":20.5,"timeout_ms":3000,"speculate":false,
      "cache_prompt":false,"cache_salt":"s","prediction":{"type":"content","content":[{"type":"text","text":"x"}]})");
  const api::Request request = only(call);
  const api::Envelope& envelope = call->envelope;
  EXPECT_EQ(envelope.tier, api::Tier::flex);
  EXPECT_EQ(envelope.deadline, std::chrono::microseconds(20'500));
  EXPECT_EQ(envelope.timeout, std::chrono::seconds(3));
  EXPECT_FALSE(envelope.cache || request.speculate);
  EXPECT_EQ(envelope.cache_salt + request.prediction, "sx");
}

TEST(OpenAiRequest, KeepsOnlyUnknownFieldsForUpstreams) {
  const api::Request request = only(chat(R"("zeta":[1],"user":"u","metadata":{"a":"b"},"store":false,"speculate":true,
      "cache_prompt":false,"cache_salt":"s","prompt_cache_key":"k","prediction":{"type":"content","content":"x"},
      "response_format":{"type":"text"},"modalities":["text"],"service_tier":"auto","alpha":{"b":2})"));
  EXPECT_EQ(base::to_text(request.unknown), R"({"zeta":[1],"alpha":{"b":2}})");
}

TEST(OpenAiRequest, BringsMessagesIntoOneForm) {
  const api::Chat got = conversation(R"("messages":[
      {"role":"developer","content":[{"type":"text","text":"a"},{"type":"text","text":"b"}],"name":"dev"},
      {"role":"assistant","reasoning":"hm","refusal":null,"extra":1,"tool_calls":[
        {"id":"c1","function":{"name":"f","arguments":"{\"z\":1,\"a\":[2]}"}},{"function":{"name":"g","arguments":""}}]},
      {"role":"tool","tool_call_id":"c1","content":[{"type":"text","text":"ok"}]}],
      "chat_template_kwargs":{"enable_thinking":false},"add_generation_prompt":false)");
  EXPECT_EQ(base::to_text(got.messages),
            R"([{"role":"developer","content":"a\nb","name":"dev"},)"
            R"({"role":"assistant","content":null,"reasoning_content":"hm","tool_calls":[)"
            R"({"id":"c1","type":"function","function":{"name":"f","arguments":{"z":1,"a":[2]}}},)"
            R"({"type":"function","function":{"name":"g","arguments":{}}}],"extra":1},)"
            R"({"role":"tool","content":"ok","tool_call_id":"c1"}])");
  EXPECT_EQ(base::to_text(got.template_options), R"({"enable_thinking":false})");
  EXPECT_FALSE(got.add_generation_prompt);
}

TEST(OpenAiRequest, ToolsKeepTheirOrderAndLoseTheirNulls) {
  const api::Chat got = conversation(R"("tool_choice":"none","tools":[
      {"function":{"parameters":{"default":null},"description":null,"name":"f"},"type":"function"}])");
  EXPECT_EQ(base::to_text(got.tools), R"([{"function":{"parameters":{"default":null},"name":"f"},"type":"function"}])");
  EXPECT_FALSE(got.may_call_tools);
  EXPECT_TRUE(conversation(R"("tools":[])").tools.is_null());
}

TEST(OpenAiRequest, ErrorsNameThePathAndTheValue) {
  expect_refusals(chat, {
                            {R"("temperature":"hot")", "temperature", R"("hot")"},
                            {R"("temperature":2.5)", "temperature", "from 0 to 2, not 2.5"},
                            {R"("max_tokens":-3)", "max_tokens", "not -3"},
                            {R"("max_completion_tokens":1.5)", "max_completion_tokens", "1.5"},
                            {R"("n":129)", "n", "129"},
                            {R"("seed":9223372036854775808)", "seed", "9223372036854775808"},
                            {R"("seed":1e300)", "seed", "1e+300"},
                            {R"("repetition_penalty":0)", "repetition_penalty", "not 0"},
                            {R"("logit_bias":{"cat":1})", "logit_bias", "cat"},
                            {R"("logit_bias":{"5":101})", "logit_bias.5", "101"},
                            {R"("stop":3)", "stop", "not 3"},
                            {R"("stop":["a",null])", "stop[1]", "null"},
                            {R"("stop":)" + base::to_text(std::vector<std::string>(1025, "a")), "stop", "at most 1024"},
                            {R"("min_tokens":9,"max_tokens":8)", "min_tokens", "more than max_tokens"},
                            {R"("stop_token_ids":["a"])", "stop_token_ids[0]", "a token id"},
                            {R"("bad_words":[3])", "bad_words[0]", "not 3"},
                            {R"("logit_bias":[[5]])", "logit_bias[0]", "a token id and its bias"},
                            {R"("prompt_logprobs":21)", "prompt_logprobs", "21"},
                            {R"("top_logprobs":3,"logprobs":false)", "top_logprobs", "logprobs to be true"},
                            {R"("stream_options":{"include_usage":1})", "stream_options.include_usage", "not 1"},
                            {R"("model":7)", "model", "not 7"},
                            {R"("cache_salt":[])", "cache_salt", "[]"},
                            {R"("deadline_ms":0)", "deadline_ms", "0"},
                            {R"("timeout_ms":"30s")", "timeout_ms", "30s"},
                            {R"("service_tier":"gold")", "service_tier", "gold"},
                            {R"("prediction":{"type":"content"})", "prediction.content", "required"},
                            {R"("chat_template_kwargs":{"messages":[]})", "chat_template_kwargs.messages", "top level"},
                            {R"("messages":null)", "messages", "required"},
                            {R"("messages":[])", "messages", "at least one"},
                            {R"("messages":["hi"])", "messages[0]", R"("hi")"},
                            {R"("messages":[{"role":"king","content":""}])", "messages[0].role", "king"},
                            {R"("messages":[{"role":"user"}])", "messages[0].content", "required"},
                            {R"("messages":[{"role":"user","content":{}}])", "messages[0].content", "{}"},
                            {R"("tools":[{"type":"function"}])", "tools[0].function", "required"},
                            {R"("tools":[3])", "tools[0]", "not 3"},
                            {R"("tool_choice":"some")", "tool_choice", "some"},
                            {R"("tool_choice":"required")", "tool_choice", "no tools"},
                            {R"("tool_choice":{"type":"function","function":{"name":"f"}})",
                             "tool_choice.function.name", "one of the tools"},
                            {R"("response_format":{"type":"json_schema","json_schema":{}})",
                             "response_format.json_schema.schema", "required"},
                            {R"("response_format":{"type":"json_object"},"choice":["a"])", "choice",
                             "together with response_format"},
                            {R"("choice":["a",""])", "choice[1]", "empty"},
                            {R"("reasoning_effort":3)", "reasoning_effort", "not 3"},
                        });
}

TEST(OpenAiRequest, RefusesWhatItCannotHonour) {
  expect_refusals(
      chat,
      {
          {R"("messages":[{"role":"user","content":[{"type":"image_url"}]}])", "messages[0].content[0].type", "image"},
          {R"("messages":[{"role":"user","content":"What?","images":["AAAA"]}])", "messages[0].images", "image"},
          {R"("modalities":["text","audio"])", "modalities[1]", "audio"},
          {R"("audio":{})", "audio", "{}"},
          {R"("web_search_options":{})", "web_search_options", "{}"},
      },
      "unsupported_parameter");
  expect_refusals(completion, {{R"("echo":true,"suffix":"end")", "echo", "suffix"}}, "unsupported_parameter");
}

TEST(OpenAiRequest, WarnsOfWhatItLeavesOut) {
  const std::pair<std::string, std::string> cases[] = {
      {R"("mirostat":2)", "mirostat"},
      {R"("stream_options":{"continuous_usage_stats":true})", "stream_options.continuous_usage_stats"},
      {R"("verbosity":"low")", "verbosity"},
      {R"("store":true)", "store"},
      {R"("reasoning_effort":"ultra")", "reasoning_effort"},
      {R"("tools":[{"type":"web_search"}])", "tools[0]"},
      {R"("messages":[{"role":"user","content":[{"type":"image_url"}]},{"role":"user","content":"Go on"}])",
       "messages[0].content[0]"},
      {R"("messages":[{"role":"tool","content":[{"type":"image_url"}]}])", "messages[0].content[0]"},
  };
  for (const auto& [fields, path] : cases) {
    const auto call = chat(fields);
    ASSERT_TRUE(call.ok()) << call.error().message;
    ASSERT_EQ(call->form.warnings.size(), 1U) << fields;
    EXPECT_TRUE(call->form.warnings[0].starts_with(path + " ")) << call->form.warnings[0];
  }
  EXPECT_TRUE(chat(R"("user":"u","store":false,"stop":"","grammar":"","mirostat":null)")->form.warnings.empty());
  Json many = Json::object();
  for (int i = 0; i < 1000; ++i) many[std::to_string(i)] = i;
  const std::string members = base::to_text(many);
  EXPECT_EQ(chat(members.substr(1, members.size() - 2))->form.warnings.size(), 17U);
}

TEST(OpenAiRequest, ReadsTheSpellingsOfOtherServers) {
  const api::Request request = only(chat(R"("n_predict":7,"repeat_penalty":1.5,"repeat_last_n":64,"seed":-1,
      "stop":["","a"],"logit_bias":[[5,1.5],[6,false]],"thinking_token_budget":-1)"));
  EXPECT_TRUE(request.max_tokens == 7 && request.sampling.repetition_penalty == 1.5F);
  EXPECT_TRUE(request.sampling.penalty_window == 64 && !request.sampling.seed && !request.output.reasoning_budget);
  EXPECT_EQ(request.stop, std::vector<std::string>{"a"});
  EXPECT_TRUE(request.sampling.logit_bias.at(0).bias == 1.5F && request.token_rules.banned == std::vector{6});
  EXPECT_FALSE(only(chat(R"("max_tokens":-1)")).max_tokens);
  EXPECT_FALSE(only(completion(R"("n_predict":-1)")).max_tokens);
  EXPECT_EQ(only(completion(R"("min_tokens":40)")).max_tokens, 40);
  EXPECT_EQ(only(chat(R"("max_tokens":9007199254740991)")).max_tokens, INT32_MAX);
}

TEST(OpenAiRequest, AToolsSchemaIsFoundUnderOtherKeys) {
  for (const char* tool : {R"({"type":"function","function":{"name":"f","input_schema":{"a":1}}})",
                           R"({"type":"function","function":{"name":"f"},"parameters":{"a":1}})"}) {
    EXPECT_EQ(base::to_text(conversation(fmt::format(R"("tools":[{}])", tool)).tools),
              R"([{"type":"function","function":{"name":"f","parameters":{"a":1}}}])");
  }
}

TEST(OpenAiRequest, ATextFileIsRead) {
  const api::Chat got = conversation(R"("messages":[{"role":"user","content":[
      {"type":"file","file":{"filename":"a.txt","file_data":"data:text/plain;base64,SGk="}}]}])");
  EXPECT_EQ(got.messages[0]["content"], "<document>\nfilename: a.txt\nHi\n</document>");
}

TEST(OpenAiRequest, NoOldMessageEndsAConversation) {
  const api::Chat got = conversation(R"("messages":[
      {"role":"user","content":["a",{"type":"image_url"},{"type":"file"},{"type":"input_text","text":"\ud83d"}]},
      {"role":"assistant","content":[{"type":"thinking","thinking":[{"type":"text","text":"hm"}]}],
       "function_call":{"name":"f","arguments":"{\"cut"}},
      {"role":"function","name":"f","content":{"ok":true}},
      {"role":"tool","content":null}])");
  EXPECT_EQ(base::to_text(got.messages),
            R"([{"role":"user","content":"a\n[image omitted]\n[attachment omitted]\n�"},)"
            R"({"role":"assistant","content":"","reasoning_content":"hm","tool_calls":[)"
            R"({"type":"function","function":{"name":"f","arguments":"{\"cut"}}]},)"
            R"({"role":"tool","content":"{\"ok\":true}","name":"f"},{"role":"tool","content":""}])");
}

TEST(OpenAiRequest, CompletionsTakeEveryFormOfPrompt) {
  using Ids = std::vector<api::TokenId>;
  EXPECT_EQ(only(completion(R"("best_of":1,"suffix":"")")).max_tokens, 16);
  EXPECT_EQ(std::get<std::string>(only(completion(R"("prompt":["a"])")).prompt), "a");
  EXPECT_EQ(std::get<Ids>(only(completion(R"("prompt":[1,2])")).prompt), (Ids{1, 2}));
  const auto several = completion(R"("prompt":[[3],"b"],"max_tokens":2,"extra":1)");
  ASSERT_EQ(several->requests.size(), 2U);
  EXPECT_EQ(std::get<Ids>(several->requests[0].prompt), Ids{3});
  EXPECT_EQ(std::get<std::string>(several->requests[1].prompt), "b");
  for (const api::Request& request : several->requests)
    EXPECT_TRUE(request.max_tokens == 2 && !request.unknown.empty());

  const std::string nine = R"("prompt":)" + base::to_text(std::vector<std::string>(9, "a"));
  expect_refusals(completion, {{R"("prompt":[])", "prompt", "[]"},
                               {R"("prompt":5)", "prompt", "not 5"},
                               {R"("prompt":[1,-2])", "prompt[1]", "-2"},
                               {R"("prompt":[[1],[2,"x"]])", "prompt[1][1]", R"("x")"},
                               {R"("logprobs":true)", "logprobs", "true"},
                               {nine + R"(,"n":128)", "prompt", "1024 choices"},
                               {nine + R"(,"x":")" + std::string(1 << 20, 'a') + '"', "prompt", "other fields"}});
}

TEST(OpenAiRequest, ARelayedPromptIsReadWholeOrRefused) {
  const auto relayed = [](const std::string& prompt) {
    return parse_generation(Endpoint::completions, R"({"temperature":7,"prompt":)" + prompt + "}", {},
                            [](const auto&) { return true; });
  };
  EXPECT_EQ(only(relayed("[1,2]")).beyond->field, "temperature");
  const auto cut = relayed(R"([1,"a"])");
  ASSERT_FALSE(cut.ok());
  EXPECT_EQ(cut.error().field, "prompt[1]");
}

TEST(OpenAiRequest, TheBodyMustBeAnObject) {
  for (const char* body : {"", "{", "[]", "null", "{\"prompt\":\"\xff\"}"}) {
    const auto call = parse_generation(Endpoint::completions, body, {});
    ASSERT_FALSE(call.ok()) << body;
    EXPECT_TRUE(call.error().message.starts_with("the request's body")) << call.error().message;
  }
}

TEST(TextCalls, RenderingTakesToolsThatGenerationRefuses) {
  const auto call = parse_apply_template(R"({"messages":[{"role":"user","content":"Hi"}],"tool_choice":"required",
      "tools":[{"type":"function","function":{"name":"f","strict":true}}],"response_format":{"type":"json_object"}})");
  ASSERT_TRUE(call.ok()) << call.error().message;
  const auto& chat = std::get<api::Chat>(call->input.request.prompt);
  EXPECT_TRUE(chat.may_call_tools && chat.tools.size() == 1);
}

TEST(TextCalls, NameTheirFields) {
  EXPECT_EQ(parse_tokenize("{}").error().field, "content");
  EXPECT_EQ(parse_tokenize(R"({"content":"a","add_special":1})").error().field, "add_special");
  EXPECT_EQ(parse_detokenize(R"({"tokens":[1,4294967297]})").error().field, "tokens[1]");
  EXPECT_TRUE(parse_detokenize(R"({"tokens":[]})").ok());
}

}  // namespace
}  // namespace miser::wire
