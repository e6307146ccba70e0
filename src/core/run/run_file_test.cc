#include "core/run/run_file.h"

#include <gtest/gtest.h>

#include <cmath>

#include "core/run/summary_json.h"
#include "core/run/test_runs.h"

namespace miser::run {
namespace {

// As version 1 wrote it. It must always open: never edit it.
constexpr std::string_view kVersion1 = R"({"format":"miser-run","version":1,"summary":{"requests":2},
"started":"2025-03-01T12:00:00Z","miser_version":"0.1.0",
"endpoint":{"url":"http://127.0.0.1:8080","api":"chat","model":"m","streamed":true,"server":"vllm","slots":4,
"round_trips_ms":[0.25,0.3]},"settings":{"rate":["2"],"seed":["7"]},"workload_hash":"9f2c","slo":"voice",
"prices":{"input":0.15,"cached":0.075,"output":0.6,"hourly":null},"stopped":"interrupt","client_cpu_ms":12.5,
"client_stall_ms":0.75,"phases":[{"kind":"probe","name":"short","rate":null,"concurrency":1,"start_ms":0,
"sending_end_ms":0},{"kind":"load","name":"","rate":2,"concurrency":null,"start_ms":100,"sending_end_ms":600}],
"main_phase":1,"metrics":[{"at_ms":90,"values":{"kv_usage":0.125}}],"requests":[
{"phase":1,"conversation":3,"turn":1,"tag":"rag","excerpt":"Où \"ça\"?","outcome":"ok","status":200,"error":"",
"error_code":"",
"finish_reason":"stop","planned_ms":100,"sent_ms":100.05,"headers_ms":120,"first_answer_ms":151.5,"ended_ms":162.001,
"connection":{"reused":false,"dns_ms":0.1,"connect_ms":0.2,"tls_ms":3},
"prompt_bytes":{"system":1,"history":2,"documents":3,"tools":4,"question":5,"repeated":6},
"tokens":{"prompt":40,"cached":16,"output":4,"reasoning":1,"planned_prompt":38,"planned_output":5,"estimated":true},
"server":{"load_ms":0.5,"queue_ms":2,"prefill_ms":20,"decode_ms":19,"total_ms":42,
"stages":[{"name":"retrieval","duration_ms":9}]},"score":0.5,"chunks_ms":[141,151.5,161],"chunk_tokens":[1,2,1]},
{"phase":1,"conversation":4,"turn":0,"tag":"","excerpt":"","outcome":"refused","status":429,"error":"busy",
"error_code":"queue_full",
"finish_reason":"","planned_ms":600,"sent_ms":600,"headers_ms":null,"first_answer_ms":null,"ended_ms":601,
"connection":{"reused":true,"dns_ms":null,"connect_ms":null,"tls_ms":null},
"prompt_bytes":{"system":0,"history":0,"documents":0,"tools":0,"question":9,"repeated":0},
"tokens":{"prompt":null,"cached":null,"output":null,"reasoning":null,"planned_prompt":null,"planned_output":null,
"estimated":false},"server":{"load_ms":null,"queue_ms":null,"prefill_ms":null,"decode_ms":null,"total_ms":null,
"stages":[]},"score":null,"chunks_ms":[],"chunk_tokens":null}]})";

std::string replaced(std::string_view old_text, std::string_view new_text) {
  std::string text(kVersion1);
  return text.replace(text.find(old_text), old_text.size(), new_text);
}

std::string problem_with(std::string_view text) {
  const Result<Run> run = parse_run(text);
  return run.ok() ? "none" : run.error().message;
}

TEST(RunFile, OpensVersion1) {
  const auto run = *parse_run(kVersion1);
  EXPECT_EQ(run.endpoint.slots, 4);
  EXPECT_EQ(run.settings.at("seed"), std::vector<std::string>{"7"});
  const Record& record = run.requests.at(0);
  EXPECT_EQ(record.excerpt, "Où \"ça\"?");
  EXPECT_EQ(ttft(record), 41);
  EXPECT_EQ(record.chunks.at(1).tokens, 2);
  EXPECT_EQ(record.server.stages.at(0).ms, 9);
  EXPECT_EQ(summarize(run).errors, 1);
}

TEST(RunFile, WritesBackEveryValueThatItRead) {
  const Json stored = base::parse_json(kVersion1)->flatten();
  const Json written = base::parse_json(to_json(*parse_run(kVersion1)))->flatten();
  for (const auto& [pointer, value] : stored.items())
    EXPECT_EQ(written.value(pointer, Json("absent")), value) << pointer;
}

TEST(RunFile, ReadsWhatItWroteWhateverTheServerSaid) {
  Record record = test_record({.at = 0.0004});
  record.error = std::string("\xFF\0</script>\n", 12);
  record.tokens = {.prompt = -3, .output = 2'000'000'000};
  record.server = {.load = NAN, .queue = 1e300, .prefill = -0.25};
  const std::string path = testing::TempDir() + "run_file_test.json";
  ASSERT_TRUE(write_run(path, test_run({record})).ok());
  const Record read = read_run(path)->requests.at(0);
  std::remove(path.c_str());
  EXPECT_EQ(read.error, "\uFFFD" + record.error.substr(1));
  EXPECT_EQ(read.planned, 0);
  EXPECT_FALSE(read.server.load);
  EXPECT_EQ(read.server.prefill, -0.25);
}

TEST(RunFile, PassesOverUnknownKeysAndAByteOrderMark) {
  EXPECT_EQ(problem_with(replaced("\"turn\":1", "\"later\":{\"a\":[1]},\"turn\":1.0")), "none");
  EXPECT_EQ(problem_with("\xEF\xBB\xBF" + std::string(kVersion1) + "\r\n"), "none");
}

TEST(RunFile, NamesWhatIsWrong) {
  const std::vector<std::array<std::string_view, 3>> cases = {
      {"miser-run", "other", "not a run file"},
      {"\"version\":1", "\"version\":2", "has version 2, and this miser reads version 1; use a newer miser"},
      {"\"version\":1", "\"version\":\"1\"", "version must be a whole number"},
      {"\"sent_ms\":600", "\"sent_ms\":\"soon\"", "requests[1].sent_ms must be a number, not \"soon\""},
      {"\"sent_ms\":600,", "", "requests[1].sent_ms is missing"},
      {"\"ended_ms\":601", "\"ended_ms\":1e300", "requests[1].ended_ms must be a time of at most"},
      {"\"prompt\":40", "\"prompt\":-1", "requests[0].tokens.prompt must be a whole number from 0"},
      {"\"refused\"", "\"lost\"", "requests[1].outcome must be one of ok, cancelled"},
      {"{\"phase\":1", "{\"phase\":2", "requests[0].phase is 2, but the last phase is 1"},
      {"\"main_phase\":1", "\"main_phase\":2", "main_phase is 2"},
      {"[141,151.5,161]", "[141,171,161]", "requests[0].chunks_ms must not go back in time"},
      {"[141,151.5,161]", "[41,151.5,161]", "starts before planned_ms"},
      {"[141,151.5,161]", "[141,null,161]", "requests[0].chunks_ms[1] must be a number, not null"},
      {"[1,2,1]", "[1,2]", "chunk_tokens has 2 items for 3 chunks"},
      {"[\"7\"]", "7", "settings.seed must be a list"},
      {"\"voice\"", "\"quick\"", "\"quick\" in the SLO"},
  };
  for (const auto& [old_text, new_text, expected] : cases) {
    const std::string problem = problem_with(replaced(old_text, new_text));
    EXPECT_NE(problem.find(expected), std::string::npos) << problem;
  }
  EXPECT_EQ(problem_with(" \n"), "the file is empty");
  EXPECT_TRUE(problem_with("[1]").starts_with("not a run file"));
  EXPECT_TRUE(problem_with(std::string(5000, '[') + std::string(5000, ']')).starts_with("nested more than"));
  EXPECT_EQ(read_run("/no/such/run.json").error().kind, ErrorKind::not_found);
}

TEST(RunFile, SaysThatItIsCutShortWhereverItEnds) {
  for (size_t size = 20; size < kVersion1.size(); ++size) {
    ASSERT_TRUE(problem_with(kVersion1.substr(0, size)).starts_with("the run file is cut short")) << size;
  }
}

TEST(RunFile, SummarisesWhateverItAccepts) {
  const Json stored = *base::parse_json(kVersion1);
  const Json leaves = stored.flatten();
  int accepted = 0;
  for (const auto& leaf : leaves.items()) {
    for (const Json& value : {Json(), Json(0), Json(-1e12), Json(1e9), Json(1e308), Json(false)}) {
      Json edited = stored;
      edited[Json::json_pointer(leaf.key())] = value;
      const auto run = parse_run(base::to_text(edited));
      if (!run.ok()) continue;
      ++accepted;
      EXPECT_EQ(problem_with(to_json(*run)), "none") << leaf.key() << " = " << value;
    }
  }
  EXPECT_GT(accepted, 200);
}

}  // namespace
}  // namespace miser::run
