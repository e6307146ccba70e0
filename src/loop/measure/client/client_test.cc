#include "loop/measure/client/client.h"

#include <gtest/gtest.h>

#include "core/net/http_server.h"
#include "loop/measure/client/metrics.h"

namespace miser::measure {
namespace {

using run::Outcome;
using Values = decltype(run::MetricsSample::values);
using Pages = std::map<std::string, std::string>;  // by path

constexpr std::string_view kWord = "data: {\"choices\":[{\"delta\":{\"content\":\"word\"}}]}\n\n";

// Answers a GET from `pages`, and a POST with `opening`, after which it stays silent.
class StalledServer {
 public:
  explicit StalledServer(const Pages& pages, const std::string& opening = std::string(kWord)) {
    server_->start([pages, opening](const net::IncomingRequest& request, const auto& responder) {
      if (pages.contains(request.path)) return responder->send(200, "application/json", pages.at(request.path));
      if (request.method == "GET") return responder->send(404, "text/plain", "");
      responder->begin("text/event-stream");
      responder->write(opening);
    });
  }

  Target target(const std::string& model = "") const { return {.url = server_->url(), .model = model}; }

 private:
  std::unique_ptr<net::HttpServer> server_ = *net::HttpServer::listen({});
};

std::string listing(std::string_view owner, std::string_view id = "m") {
  return fmt::format(R"({{"data":[{{"id":"{}","owned_by":"{}","max_model_len":4096}}]}})", id, owner);
}

run::Record record_of(const Target& target, const Call& call, std::optional<double> interrupt_at = {}) {
  const std::unique_ptr<Client> client = *Client::open(target, {});
  std::vector<Reply> replies;
  client->start(call, {.turn = 3}, [&](Reply reply) { replies.push_back(std::move(reply)); });
  if (interrupt_at) client->at(*interrupt_at, [&] { client->interrupt(); });
  client->run();
  EXPECT_EQ(replies.size(), 1U);
  EXPECT_EQ(replies.at(0).record.turn, 3);
  return replies.at(0).record;
}

TEST(Client, ASilentStreamTimesOut) {
  const StalledServer server(Pages{});
  Target target = server.target();
  target.timeout_ms = 300;
  const run::Record record = record_of(target, {});
  EXPECT_EQ(record.outcome, Outcome::timeout);
  EXPECT_GE(record.ended - record.sent, 300);
}

TEST(Client, HangsUpWhenTheCallOrTheUserSays) {
  const StalledServer server(Pages{});
  const run::Record record = record_of(server.target(), {.cancel_after_chunks = 1});
  EXPECT_TRUE(record.outcome == Outcome::cancelled && record.tokens.output == 1 && record.tokens.estimated);
  EXPECT_EQ(record_of(server.target(), {.cancel_after_ms = 20}).outcome, Outcome::cancelled);
  EXPECT_EQ(record_of(server.target(), {}, 20).outcome, Outcome::interrupted);
}

TEST(Client, AStreamEndsAtItsEndMarkThoughTheBodyStaysOpen) {
  const StalledServer server(
      Pages{}, std::string(kWord) + "data: {\"choices\":[{\"finish_reason\":\"stop\"}]}\n\ndata: [DONE]\n\n");
  const run::Record record = record_of(server.target(), {});
  EXPECT_EQ(record.outcome, Outcome::ok);
  EXPECT_EQ(record.ended, record.chunks.at(0).at);
}

TEST(Client, ScrapesMetrics) {
  const StalledServer server(Pages{{"/metrics", "tgi_queue_size 4\n"}});
  const std::unique_ptr<Client> client = *Client::open(server.target(), {});
  Values values;
  client->scrape([&](std::optional<run::MetricsSample> sample) { values = sample.value().values; });
  client->run();
  EXPECT_EQ(values, (Values{{"waiting", 4}}));
}

TEST(Metrics, EachServersNamesBecomeTheCommonOnes) {
  EXPECT_EQ(
      read_metrics("# HELP vllm:num_requests_waiting 9\r\n"
                   "vllm:num_requests_waiting{engine=\"0\",model_name=\"a} b\"} 2.0\r\n"
                   "vllm:num_requests_waiting{engine=\"1\"} 3 1700000000\n"
                   "vllm:kv_cache_usage_perc{engine=\"0\"} 0.5\nvllm:kv_cache_usage_perc{engine=\"1\"} 0.25\n"
                   "vllm:prefix_cache_hits_total 7\nvllm:num_requests_running NaN\n"
                   "vllm:request_queue_time_seconds_bucket{le=\"1\"} 8\nvllm:request_queue_time_seconds_sum 1.5\n"
                   "process_resident_memory_bytes 1.2e+09")
          .values,
      (Values{{"waiting", 5}, {"kv_usage", 0.5}, {"cache_hits", 7}, {"queue_seconds", 1.5}, {"memory_bytes", 1.2e9}}));
  EXPECT_EQ(read_metrics("llamacpp:requests_deferred 2\nsglang:num_running_reqs{a=\"b\"} 1\n"
                         "tgi_batch_forward_duration_sum{method=\"decode\"} 9\n"
                         "tgi_batch_forward_duration_sum{method=\"prefill\"} 3\n")
                .values,
            (Values{{"waiting", 2}, {"running", 1}, {"prefill_seconds", 3}}));
}

TEST(Discovery, RecognisesEachServerAndWhatItTakes) {
  struct Case {
    std::string owner, path, page, server;
    bool cache_salt = false, ignore_eos = false;
    std::optional<int> slots;
  };
  for (const Case& known :
       std::vector<Case>{{"miser", "/", "", "miser", true, true},
                         {"vllm", "/version", R"({"version":"0.11.2"})", "vllm", true, true},
                         {"vllm", "/version", R"({"version":"0.8.5"})", "vllm", false, true},
                         {"sglang", "/get_server_info", R"({"max_running_requests":8})", "sglang", false, true, 8},
                         {"llamacpp", "/props", R"({"total_slots":2})", "llama.cpp", false, true, 2},
                         {"library", "/api/version", R"({"version":"0.12.0"})", "ollama"},
                         {"someone", "/info", R"({"router":"text-generation-router"})", "tgi"},
                         {"someone", "/props", "[1]", ""}}) {
    const StalledServer server(Pages{{"/v1/models", listing(known.owner)}, {known.path, known.page}});
    const ServerFacts facts = *discover(server.target());
    EXPECT_EQ(std::tie(facts.endpoint.server, facts.dialect.cache_salt, facts.dialect.ignore_eos, facts.endpoint.slots),
              std::tie(known.server, known.cache_salt, known.ignore_eos, known.slots));
    EXPECT_TRUE(facts.endpoint.model == "m" && facts.context == 4096 && !facts.has_metrics) << known.owner;
    EXPECT_FALSE(facts.endpoint.round_trips_ms.empty());
  }
}

TEST(Discovery, RefusesAModelThatLlamaServerWouldAcceptButLacks) {
  const StalledServer server(Pages{{"/v1/models", listing("llamacpp", "/models/smol.gguf")}});
  EXPECT_EQ(discover(server.target("qwen")).error().message,
            R"(the server has no model "qwen"; it has /models/smol.gguf)");
  EXPECT_TRUE(discover(server.target("smol")).ok());
}

TEST(Discovery, LeavesTheChoiceAmongAHostedApisModelsToTheUser) {
  const StalledServer server(Pages{{"/v1/models", R"({"data":[{"id":"a"},{"id":"b"}]})"}});
  EXPECT_EQ(discover(server.target()).error().message, "name a model with --model; the server has a, b");
  EXPECT_TRUE(discover(server.target("an-alias")).ok());
}

TEST(Discovery, GivesUpWhenTold) {
  const std::unique_ptr<net::HttpServer> never_started = *net::HttpServer::listen({});
  int asked = 0;
  EXPECT_EQ(discover({.url = never_started->url()}, [&] { return ++asked > 3; }).error().message,
            "interrupted before the first request");
}

}  // namespace
}  // namespace miser::measure
